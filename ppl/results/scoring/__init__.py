"""Pointwise log likelihoods, and the leave-one-out scores that are computed from them."""
