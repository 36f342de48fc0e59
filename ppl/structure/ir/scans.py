"""Rewriting a scan to expose the dependencies of each step.

In a hidden Markov model the carry is the previous element of `xs`, so no loop is needed. Shifting
the body's results by one step gives the carry for all steps at once, and the scan becomes a `vmap`.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ppl.runtime import internals
from ppl.runtime.internals import ClosedJaxpr, Equation
from ppl.runtime.types import AnyArray
from ppl.structure.ir import primitives

LOOP = "recurrent_scan"  # the name of the call that holds a loop which cannot be rewritten


def in_parallel(equation: Equation, operands: Sequence[AnyArray]) -> list[AnyArray]:
    """Compute a scan's results, looping only for parts of the carry that depend on themselves."""
    scan = _Scan(equation, operands)
    # Sorting by the number of dependencies gives a topological order, apart from cycles.
    for part in sorted(scan.carry, key=lambda part: len(scan.needs[part] | {part})):
        scan.find_history(part)
    results = scan.all_steps()
    last = 0 if scan.reverse else -1
    return [result[last] for result in results[: len(scan.carry)]] + results[len(scan.carry) :]


class _Scan:
    """A scan's operands, identified by position: the constants, the carry, and then `xs`."""

    def __init__(self, equation: Equation, operands: Sequence[AnyArray]) -> None:
        self.body, self.operands = equation.params["jaxpr"], operands
        self.length, self.reverse = equation.params["length"], equation.params["reverse"]
        constants, carried = internals.scan_layout(equation.params)
        self.carry = range(constants, constants + carried)
        self.needs = _needs(self.body, self.carry)
        self.histories = dict(list(enumerate(operands))[self.carry.stop :])

    def find_history(self, part: int) -> None:
        """Record the value of a part of the carry at the start of every step."""
        if part in self.needs[part]:
            self.histories[part] = self._loop(part)
            return
        after = self.all_steps()[part - self.carry.start]
        start = jnp.asarray(self.operands[part], after.dtype)[None]
        pieces = [after[1:], start] if self.reverse else [start, after[:-1]]
        self.histories[part] = jnp.concatenate(pieces)

    def all_steps(self) -> list[AnyArray]:
        """Run all steps at once. A result is valid only if the histories it needs are known."""
        positions = range(len(self.operands))
        return jax.vmap(
            lambda *arguments: primitives.retrace(self.body, arguments),
            in_axes=tuple(0 if position in self.histories else None for position in positions),
            axis_size=self.length,
        )(*[self.histories.get(position, self.operands[position]) for position in positions])

    def _loop(self, part: int) -> AnyArray:
        # Replace the operands that this part never reads with zeros, so that it does not appear to
        # depend on them.
        operands = [
            operand if position in self.needs[part] else jnp.zeros_like(operand)
            for position, operand in enumerate(self.operands)
        ]
        start, stop = self.carry.start, self.carry.stop

        def step(carry: list[AnyArray], xs: list[AnyArray]) -> tuple[list[AnyArray], AnyArray]:
            results = primitives.retrace(self.body, [*operands[:start], *carry, *xs])
            return results[: len(carry)], carry[part - start]

        def recurrent_scan() -> tuple[list[AnyArray], AnyArray]:
            return lax.scan(step, operands[start:stop], operands[stop:], self.length, self.reverse)

        return jax.jit(recurrent_scan)()[1]


def _needs(body: ClosedJaxpr, carry: range) -> dict[int, set[int]]:
    """For each part of the carry, the operands that it reads over any number of steps."""
    results = _dependencies(body)
    needs = {part: set(results[part - carry.start]) for part in carry}
    for through in carry:  # Warshall's transitive closure
        for part in carry:
            if through in needs[part]:
                needs[part] |= needs[through]
    return needs


def _dependencies(closed: ClosedJaxpr) -> list[frozenset[int]]:
    """For each result of a jaxpr, the positions of the operands on which it may depend.

    Unlike `blocks.dependents`, this treats a call with a custom derivative as reading all of its
    operands, because its derivative rule may read those that its value does not.
    """

    def step(equation: Equation, needs: Sequence[frozenset[int]]) -> list[frozenset[int]]:
        if equation.primitive.name in primitives.CALLS:
            return internals.interpret(
                primitives.body(equation), needs, step, lambda *_: frozenset()
            )
        return [frozenset().union(*needs)] * len(equation.outvars)

    operands = [frozenset([position]) for position in range(len(closed.in_avals))]
    return internals.interpret(closed, operands, step, lambda *_: frozenset())
