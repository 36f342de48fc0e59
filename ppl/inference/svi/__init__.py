"""Stochastic variational inference."""

from ppl.inference.svi.amortised import load, log_predictive
from ppl.inference.svi.api import fit
from ppl.inference.svi.functional.functions import Functions, State, build
from ppl.inference.svi.objectives.options import ELBO, IWAE

__all__ = ["ELBO", "IWAE", "Functions", "State", "build", "fit", "load", "log_predictive"]
