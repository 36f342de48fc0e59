"""Guides that the user writes as functions, with `ppl.sample` and `ppl.param`."""
