"""Choosing an engine for a model: `ppl.fit` and `ppl.explain`."""
