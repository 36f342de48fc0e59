"""Which sites, and which of their elements, each term of a model reads."""
