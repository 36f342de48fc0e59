"""Keeping NaN and inf in rows that are left out from spoiling gradients.

A mask drops such a row from the value, but the gradient of coefficient × x is still 0 × NaN. So
where data meet a latent in arithmetic, their non-finite entries are replaced. Everything computed
from the data alone, such as the mask itself, still sees them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ppl.runtime import internals
from ppl.runtime.internals import ClosedJaxpr, Equation, Params
from ppl.runtime.jaxpr.blocks import POINTWISE
from ppl.runtime.types import AnyArray, PyTree

_ARITHMETIC = {"add", "sub", "mul", "div", "pow", "dot_general", "concatenate", "stack"}


class _Marked(NamedTuple):
    """Booleans or integers, which cannot hold NaN, with the entries that NaN has reached."""

    value: ArrayLike
    reached: jax.Array


Value = ArrayLike | _Marked
# Applies an equation to operands, of which the flagged ones depend on the latents.
Rule = Callable[[Equation, Sequence[Value], list[bool]], Sequence[Value]]


def shielded(function: Callable[[PyTree], PyTree], latents: PyTree) -> PyTree:
    """Call `function(latents)`, replacing the non-finite data that it combines with them."""
    return _call(function, latents, _replacing)


def poisoned(function: Callable[[PyTree], PyTree], latents: PyTree) -> PyTree:
    """As `shielded`, with NaN in every result that the replaced data may reach.

    A choice that depends on the latents counts as taking all its branches.
    """
    return _call(function, latents, _propagating_nan)


def _call(function: Callable[[PyTree], PyTree], latents: PyTree, rule: Rule) -> PyTree:
    closed, shapes = jax.make_jaxpr(lambda x: function(x), return_shape=True)(latents)
    leaves = jax.tree.leaves(latents)
    results = _run(closed, leaves, [True] * len(leaves), rule)
    return jax.tree.unflatten(jax.tree.structure(shapes), _unmarked(results))


def _run(
    closed: ClosedJaxpr, arguments: Sequence[Value], is_latent: Sequence[bool], rule: Rule
) -> Sequence[Value]:
    def step(equation: Equation, pairs: list[tuple[Value, bool]]) -> list[tuple[Value, bool]]:
        operands, flags = [x for x, _ in pairs], [flag for _, flag in pairs]
        return [(result, any(flags)) for result in _apply(equation, operands, flags, rule)]

    inputs = list(zip(arguments, is_latent, strict=True))
    return [x for x, _ in internals.interpret(closed, inputs, step, lambda x, _: (x, False))]


def _apply(
    equation: Equation, operands: Sequence[Value], flags: list[bool], rule: Rule
) -> Sequence[Value]:
    name, params = equation.primitive.name, equation.params
    if not any(flags):
        return internals.bind(equation.primitive, _unmarked(operands), params)
    if name == "jit":
        return _run(params["jaxpr"], operands, flags, rule)
    if name == "scan":
        return _scan(params, _unmarked(operands), flags, rule)
    return rule(equation, operands, flags)


def _replacing(
    equation: Equation, operands: Sequence[Value], flags: list[bool], by: float = 1
) -> Sequence[AnyArray]:
    values = _unmarked(operands)
    if equation.primitive.name in _ARITHMETIC:
        values = [x if flag else _filled(x, by) for x, flag in zip(values, flags, strict=True)]
    return internals.bind(equation.primitive, values, equation.params)


def _filled(data: ArrayLike, by: float) -> ArrayLike:
    return jnp.where(jnp.isfinite(data), data, by) if _is_float(data) else data


def _is_float(value: ArrayLike) -> bool:
    return jnp.issubdtype(jnp.result_type(value), jnp.floating)


def _unmarked(values: Sequence[Value]) -> list[ArrayLike]:
    return [x.value if isinstance(x, _Marked) else x for x in values]


def _propagating_nan(
    equation: Equation, operands: Sequence[Value], flags: list[bool]
) -> Sequence[Value]:
    name, values = equation.primitive.name, _unmarked(operands)
    results = _replacing(equation, values, flags, by=jnp.nan)
    if name not in POINTWISE or (name == "select_n" and not flags[0]):
        return results
    marks = [x.reached for x in operands if isinstance(x, _Marked)]
    if name == "select_n" or not _is_float(results[0]):
        pairs = zip(values, flags, strict=True)
        marks += [jnp.isnan(x) for x, flag in pairs if flag and _is_float(x)]
    if not marks:
        return results
    (result,), reached = results, functools.reduce(jnp.logical_or, marks)
    return [jnp.where(reached, jnp.nan, result) if _is_float(result) else _Marked(result, reached)]


def _scan(
    params: Params, operands: list[ArrayLike], flags: list[bool], rule: Rule
) -> Sequence[Value]:
    shared, carried = internals.scan_layout(params)
    split = shared + carried
    flags = [*flags[:shared], *[True] * carried, *flags[split:]]

    def step(
        carry: list[ArrayLike], sliced: list[ArrayLike]
    ) -> tuple[list[ArrayLike], list[ArrayLike]]:
        results = _unmarked(_run(params["jaxpr"], operands[:shared] + carry + sliced, flags, rule))
        return results[:carried], results[carried:]

    start, sliced = operands[shared:split], operands[split:]
    carry, stacked = jax.lax.scan(step, start, sliced, params["length"], params["reverse"])
    return carry + stacked
