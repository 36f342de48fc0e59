"""Deriving factor graphs and Gaussian graphs from a traced model."""
