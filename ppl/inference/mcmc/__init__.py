"""Markov chain Monte Carlo: `fit`, the kernels that it takes, and the parts of a new kernel."""

from ppl.inference.mcmc.base import Kernel
from ppl.inference.mcmc.engine import fit
from ppl.inference.mcmc.external import External
from ppl.inference.mcmc.gibbs.kernel import Gibbs
from ppl.inference.mcmc.kernels import HMC, NUTS, ChEES, MetropolisHastings
from ppl.inference.mcmc.transition import Info, Noise, Point, Tuning, accept_or_reject

__all__ = [
    "HMC",
    "NUTS",
    "ChEES",
    "External",
    "Gibbs",
    "Info",
    "Kernel",
    "MetropolisHastings",
    "Noise",
    "Point",
    "Tuning",
    "accept_or_reject",
    "fit",
]
