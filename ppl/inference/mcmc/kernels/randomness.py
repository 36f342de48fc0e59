"""Refusing a user's move whose random numbers would be the same at every transition.

A move is traced once and then compiled. So a number from `np.random`, or from a fixed key, becomes
a constant. The chain then has another stationary distribution, which no diagnostic can detect.
"""

import random
from collections.abc import Callable, Iterator

import jax
import numpy as np

from ppl.errors import ModelError
from ppl.runtime import internals
from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.blocks import Block, Operation, Slots, Traced
from ppl.runtime.jaxpr.digests import digest, traced_digests
from ppl.runtime.types import PyTree
from ppl.runtime.user_code.source import at

_DRAWS = frozenset(["random_bits", "random_gamma"])  # the primitives that make a key's numbers
_MOST_RETRACES = 10


class TracedMove:
    """The trace of `move(noise, *others)`, whose random numbers should all come from `noise`."""

    def __init__(self, move: Callable[..., PyTree], noise: PyTree, *others: PyTree) -> None:
        self._trace = lambda: blocks.trace_block(move, noise, *others)[0]
        before = _global_generators()
        self._traced = self._trace()
        self._used_global_generator = _global_generators() != before
        self._block = blocks.prune(self._traced.block)
        self._noise = self._block.inputs[: len(jax.tree.leaves(noise))]

    def require_fresh_numbers(
        self, what: str, fix: str, model: "Callable[[], TracedMove] | None" = None
    ) -> None:
        """Refuse random numbers that do not come from the noise.

        Args:
            what: The subject of the message, such as "The kernel MALA".
            fix: A sentence that says where to take random numbers from.
            model: Traces the model's density alone, if the move contains it. The move is not blamed
                for what the model does, which may be to draw fixed random features.
        """
        if self._varies() and not (model and model()._varies()):
            raise ModelError(
                f"{what} computes something else each time it is called with the same arguments, "
                "as it does if it uses np.random or random, or changes a Python variable. JAX "
                "traces it once, so every transition would reuse the same numbers, and the draws "
                f"would be wrong. {fix}"
            )
        if (draw := self._fixed_draw()) and not (model and model()._fixed_draw()):
            raise ModelError(
                f"{what} draws from a fixed key, such as jax.random.key(0), so the same numbers "
                f"would be reused, and the draws would be wrong. {fix}{at(draw.line)}"
            )

    def require_random(self, what: str, fix: str) -> None:
        """Refuse a move whose result does not depend on the noise."""
        if blocks.dependents(self._block, self._noise).isdisjoint(self._block.outputs):
            raise ModelError(
                f"{what} does not use the random numbers that it is given, so it cannot sample "
                f"the posterior. {fix}"
            )

    def _varies(self) -> bool:
        """Whether another trace gives another program."""
        first = traced_digests(self._traced, python_calls=False)

        def differs() -> bool:
            return traced_digests(self._trace(), python_calls=False) != first

        if differs():
            return True
        if not self._used_global_generator:
            return False
        # Two traces also agree if a discrete draw repeats, or if JAX has cached the function that
        # draws. The generator's use is no proof in itself, since another thread may have used it.
        for _ in range(_MOST_RETRACES):
            jax.clear_caches()
            if differs():
                jax.clear_caches()  # so that the next fit with this move is refused too
                return True
        return False

    def _fixed_draw(self) -> Operation | None:
        return next(_fixed_draws(self._traced, self._block, self._noise), None)


def _global_generators() -> str:
    """A hash of the states behind `np.random` and `random`."""
    return digest([np.random.get_state(legacy=False), hash(random.getstate())])


def _fixed_draws(traced: Traced, block: Block, noise: Slots) -> Iterator[Operation]:
    """Yield the operations that draw from a key that does not depend on the `noise`."""
    fresh = blocks.dependents(block, noise)
    for operation in block.operations():
        if _DRAWS.isdisjoint([operation.name, *internals.inner_primitives(operation.params)]):
            continue
        fixed = [traced.types[slot].dtype for slot in operation.inputs if slot not in fresh]
        has_fixed_key = any(jax.dtypes.issubdtype(x, jax.dtypes.prng_key) for x in fixed)
        if has_fixed_key or len(fixed) == len(operation.inputs):
            yield operation
        for body in blocks.bodies(traced, operation.params):  # of a while loop or a cond
            yield from _fixed_draws(traced, body, body.inputs)
