"""The limits that factors put on ordered latents, as `Uniform(0, 1).log_prob(cutpoints)` does.

A family cannot be both ordered and bounded, so that is how such a prior is written. Left as they
are, the limits are walls that few starts lie within, and that every gradient engine runs into.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ppl.distributions import constraints
from ppl.distributions.restricted import Limits
from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.blocks import Traced
from ppl.runtime.jaxpr.evaluation import run_on_host
from ppl.tracing.problem import Problem
from ppl.tracing.supports.limits import with_limits
from ppl.tracing.unknowns import UnknownParams, blank_latents

_COPIES = ("convert_element_type", "copy")
_KEEPS_MINUS_INFINITY = (*_COPIES, "add", "reduce_sum", "broadcast_in_dim")
_NEEDS_ALL = (*_COPIES, "and", "reduce_and", "broadcast_in_dim")
_GREATER_FIRST = {"ge": True, "gt": True, "le": False, "lt": False}


def with_ordered_limits(problem: Problem) -> Problem:
    """Narrow each ordered latent to the range outside which some factor is -inf."""
    latents = problem.latents.values()
    vectors = [x.name for x in latents if x.event_dim == 1 and not x.discrete and all(x.axes)]
    ordered: list[str] = []
    if not vectors:
        return problem

    def terms(latents: Any, scalar: Any) -> list[Any]:
        run = problem.trace(latents, handler=functools.partial(UnknownParams, scalar=scalar))
        supports = {name: run[name].distribution.support for name in vectors}
        ordered.extend(k for k, x in supports.items() if isinstance(x, constraints.OrderedVector))
        return [run[name].log_prob for name in problem.of_kind("factor")]

    traced, _ = blocks.trace_block(terms, blank_latents(problem), 0.0)
    inputs = dict(zip(sorted(problem.latents), traced.block.inputs, strict=False))
    reader, limits = _Reader(traced), {}
    for name in ordered:
        low, high = reader.range_of(inputs[name])
        if low > problem.sites[name].bounds[0] or high < np.inf:
            limits[name] = Limits(
                *(np.full(problem.sites[name].shape, x) for x in (low, high, 0.0))
            )
    return with_limits(problem, limits)


class _Reader:
    """Reads off the comparisons that must hold if the outputs are to be finite."""

    def __init__(self, traced: Traced) -> None:
        self.traced = traced
        steps = (step for step in traced.block.steps if isinstance(step, blocks.Operation))
        self.makers = {slot: step for step in steps for slot in step.outputs}
        self.moving = blocks.dependents(traced.block, traced.block.inputs)

    def range_of(self, latent: int) -> tuple[float, float]:
        """The range that holds all its entries. A tighter limit on only some stays a wall."""
        low, high = -np.inf, np.inf
        for greater, less in (x for slot in self.traced.block.outputs for x in self._needs(slot)):
            if self._original(greater) == latent and less not in self.moving:
                low = max(low, float(self._value(less).min(initial=np.inf)))
            if self._original(less) == latent and greater not in self.moving:
                high = min(high, float(self._value(greater).max(initial=-np.inf)))
        return low, high

    def _needs(self, slot: int) -> Iterator[tuple[int, ...]]:
        """Pairs of slots, of which the first must be the greater if this one is to be finite."""
        maker = self.makers.get(slot)
        if maker and maker.name in _KEEPS_MINUS_INFINITY:
            for operand in maker.inputs:
                yield from self._needs(operand)
        elif maker and maker.name == "select_n" and self._is_never_finite(maker.inputs[1]):
            yield from self._conditions(maker.inputs[0])

    def _conditions(self, slot: int) -> Iterator[tuple[int, ...]]:
        maker = self.makers.get(slot)
        if maker and maker.name in _NEEDS_ALL:
            for operand in maker.inputs:
                yield from self._conditions(operand)
        elif maker and maker.name in _GREATER_FIRST:
            yield maker.inputs if _GREATER_FIRST[maker.name] else maker.inputs[::-1]

    def _is_never_finite(self, slot: int) -> bool:
        if slot not in self.moving:
            return not np.isfinite(self._value(slot)).any()
        maker = self.makers.get(slot)
        if maker is None or maker.name not in ("select_n", "broadcast_in_dim", *_COPIES):
            return False
        return all(map(self._is_never_finite, maker.inputs[maker.name == "select_n" :]))

    def _original(self, slot: int) -> int:
        """The slot of which this is a copy in floats."""
        while (maker := self.makers.get(slot)) and maker.name in _COPIES:
            if self.traced.types[slot].dtype.kind != "f":
                break
            slot = maker.inputs[0]
        return slot

    def _value(self, slot: int) -> np.ndarray:
        work = blocks.prune(replace(self.traced.block, inputs=(), outputs=(slot,)))
        return np.asarray(run_on_host(work, self.traced.types, self.traced.constants, ())[0], float)
