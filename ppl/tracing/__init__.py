"""Tracing a model with its data, checking it, and turning it into pure functions."""
