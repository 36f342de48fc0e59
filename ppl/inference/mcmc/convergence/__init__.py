"""Deciding whether the chains can be trusted, and explaining why if they cannot."""
