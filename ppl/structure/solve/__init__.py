"""Exact solvers for the graphs of `ppl.structure.graphs.graph`.

A plan is made once from a graph's ids. Its methods take the numbers, and run in NumPy when given
NumPy arrays, with nothing to compile; given JAX arrays they can be traced and differentiated.
"""

from ppl.structure.solve.discrete import DiscretePlan, plan_discrete
from ppl.structure.solve.gaussian import GaussianPlan, plan_gaussian
from ppl.structure.solve.limits import MEMORY_LIMIT
from ppl.structure.solve.reduction import clamp, prune

__all__ = [
    "MEMORY_LIMIT",
    "DiscretePlan",
    "GaussianPlan",
    "clamp",
    "plan_discrete",
    "plan_gaussian",
    "prune",
]
