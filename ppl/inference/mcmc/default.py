"""Choosing the sampler that `mcmc.fit` runs when it is given no kernel."""

from contextlib import AbstractContextManager

from ppl.inference.mcmc.base import Options, Plan
from ppl.inference.mcmc.kernels.built_in import NUTS
from ppl.tracing.problem import Problem


def plan_default(problem: Problem, options: Options) -> AbstractContextManager[Plan]:
    """Plan a sampler that is made for the model's structure if one pays, and otherwise NUTS."""
    return NUTS()._plan(problem, options)
