"""The user's Python functions: copying them, pickling them, and pointing at their lines."""
