"""Passes that make a staged program quicker inside a fused loop. `fusion` applies them."""
