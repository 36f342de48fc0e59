"""The checks that find mistakes in a model before it is fitted."""
