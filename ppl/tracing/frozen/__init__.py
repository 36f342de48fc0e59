"""Keeping a fitted model as it was, whatever the user's program changes afterwards."""
