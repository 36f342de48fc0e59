"""Label switching: which latents belong to a mixture's components, and how to relabel them."""

from ppl.inference.mixtures.relabelling import Relabeller

__all__ = ["Relabeller"]
