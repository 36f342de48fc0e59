"""Warm-up, which adapts the metric, the step size and the trajectory length."""
