"""Tracing, compiling and running array code. This package knows nothing about models."""
