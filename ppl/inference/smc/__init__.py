"""Tempered sequential Monte Carlo."""

from ppl.inference.smc.api import fit

__all__ = ["fit"]
