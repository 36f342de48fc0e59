"""Saving and pickling a fit, and recognising its model when it is loaded."""
