"""Inference from simulations alone, for models that have no density."""

from ppl.inference.sbi.api import fit

__all__ = ["fit"]
