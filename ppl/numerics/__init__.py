"""Numerical methods on bare arrays. This package knows nothing about models."""
