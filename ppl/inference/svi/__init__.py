"""Stochastic variational inference."""

from ppl.inference.svi.amortised import load, log_predictive
from ppl.inference.svi.api import fit
from ppl.inference.svi.functional import Functions, State, build
from ppl.inference.svi.objectives import ELBO, IWAE

__all__ = ["ELBO", "IWAE", "Functions", "State", "build", "fit", "load", "log_predictive"]
