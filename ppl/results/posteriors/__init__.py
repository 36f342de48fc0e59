"""The kinds of posterior that a `Fit` can hold."""
