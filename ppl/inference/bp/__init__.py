"""Loopy belief propagation, for models whose latents are all finite or all linear-Gaussian."""

from ppl.inference.bp.api import fit, most_probable

__all__ = ["fit", "most_probable"]
