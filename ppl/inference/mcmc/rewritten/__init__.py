"""Sampling a posterior in better coordinates, or with some of its latents integrated out."""

from ppl.inference.mcmc.rewritten.base import RewrittenStarts, RewrittenTarget
from ppl.inference.mcmc.rewritten.choice import rewritten

__all__ = ["RewrittenStarts", "RewrittenTarget", "rewritten"]
