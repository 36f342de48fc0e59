"""Warm-up: learning the metric, the step size and the trajectory length."""
