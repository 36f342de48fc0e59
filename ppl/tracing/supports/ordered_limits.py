"""Finding the limits that factors put on ordered latents.

No distribution is both ordered and bounded, so such a prior is written with a factor, as in
`Uniform(0, 1).log_prob(cutpoints)`. The density then drops to zero inside the latent's support. Few
starting points would be valid, and every gradient-based engine would run into the edge. So the
limits are read from the traced program, and made part of the support.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np

from ppl.distributions import constraints
from ppl.distributions.restricted import Limits
from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.blocks import Traced
from ppl.runtime.jaxpr.evaluation import run_on_host
from ppl.tracing.problem import Problem, Values
from ppl.tracing.supports.limits import with_limits
from ppl.tracing.unknowns import UnknownParams, blank_latents

_COPIES = ("convert_element_type", "copy")
_KEEPS_MINUS_INFINITY = (*_COPIES, "add", "reduce_sum", "broadcast_in_dim")
_CONJUNCTIONS = (*_COPIES, "and", "reduce_and", "broadcast_in_dim")
_GREATER_FIRST = {"ge": True, "gt": True, "le": False, "lt": False}


def with_ordered_limits(problem: Problem) -> Problem:
    """Restrict each ordered latent to the range outside which some factor is -inf."""
    latents = problem.latents.values()
    vectors = [x.name for x in latents if x.event_dim == 1 and not x.discrete and all(x.axes)]
    ordered: list[str] = []
    if not vectors:
        return problem

    def terms(latents: Values, scalar: jax.Array) -> list[jax.Array]:
        run = problem.trace(latents, handler=functools.partial(UnknownParams, scalar=scalar))
        supports = {name: run[name].distribution.support for name in vectors}
        ordered.extend(k for k, x in supports.items() if isinstance(x, constraints.OrderedVector))
        return [run[name].log_prob for name in problem.of_kind("factor")]

    traced, _ = blocks.trace_block(terms, blank_latents(problem), 0.0)
    inputs = dict(zip(sorted(problem.latents), traced.block.inputs, strict=False))
    conditions, limits = _FinitenessConditions(traced), {}
    for name in ordered:
        low, high = conditions.range_of(inputs[name])
        if low > problem.sites[name].bounds[0] or high < np.inf:
            limits[name] = Limits(
                *(np.full(problem.sites[name].shape, x) for x in (low, high, 0.0))
            )
    return with_limits(problem, limits)


class _FinitenessConditions:
    """Finds the comparisons that must be true for a program's outputs to be finite."""

    def __init__(self, traced: Traced) -> None:
        self.traced = traced
        steps = (step for step in traced.block.steps if isinstance(step, blocks.Operation))
        self.producers = {slot: step for step in steps for slot in step.outputs}
        self.dependent = blocks.dependents(traced.block, traced.block.inputs)

    def range_of(self, latent: int) -> tuple[float, float]:
        """Return the range in which all the entries of a latent must lie.

        A tighter limit that applies to only some of the entries is not used.
        """
        low, high = -np.inf, np.inf
        for greater, less in (
            x for slot in self.traced.block.outputs for x in self._required_orderings(slot)
        ):
            if self._original(greater) == latent and less not in self.dependent:
                low = max(low, float(self._value(less).min(initial=np.inf)))
            if self._original(less) == latent and greater not in self.dependent:
                high = min(high, float(self._value(greater).max(initial=-np.inf)))
        return low, high

    def _required_orderings(self, slot: int) -> Iterator[tuple[int, ...]]:
        """Yield the orderings of slots, as (greater, less), needed for `slot` to be finite."""
        producer = self.producers.get(slot)
        if producer and producer.name in _KEEPS_MINUS_INFINITY:
            for operand in producer.inputs:
                yield from self._required_orderings(operand)
        elif producer and producer.name == "select_n" and self._is_never_finite(producer.inputs[1]):
            yield from self._conditions(producer.inputs[0])

    def _conditions(self, slot: int) -> Iterator[tuple[int, ...]]:
        """Yield the orderings of slots, as (greater, less), needed for `slot` to be true."""
        producer = self.producers.get(slot)
        if producer and producer.name in _CONJUNCTIONS:
            for operand in producer.inputs:
                yield from self._conditions(operand)
        elif producer and producer.name in _GREATER_FIRST:
            yield producer.inputs if _GREATER_FIRST[producer.name] else producer.inputs[::-1]

    def _is_never_finite(self, slot: int) -> bool:
        if slot not in self.dependent:
            return not np.isfinite(self._value(slot)).any()
        producer = self.producers.get(slot)
        if producer is None or producer.name not in ("select_n", "broadcast_in_dim", *_COPIES):
            return False
        return all(map(self._is_never_finite, producer.inputs[producer.name == "select_n" :]))

    def _original(self, slot: int) -> int:
        """Follow copies and casts between floating-point types back to the slot that they started
        from.
        """
        while (producer := self.producers.get(slot)) and producer.name in _COPIES:
            if self.traced.types[slot].dtype.kind != "f":
                break
            slot = producer.inputs[0]
        return slot

    def _value(self, slot: int) -> np.ndarray:
        work = blocks.prune(replace(self.traced.block, inputs=(), outputs=(slot,)))
        return np.asarray(run_on_host(work, self.traced.types, self.traced.constants, ())[0], float)
