"""Keeping NaN and inf in rows that are left out from spoiling gradients.

A mask drops such a row from the value, but the gradient of slope × x is still 0 × NaN. So where
data meet a latent in arithmetic, their non-finite entries are replaced. Everything computed from
the data alone, such as the mask itself, still sees them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppl.runtime import internals
from ppl.runtime.internals import Equation
from ppl.runtime.jaxpr.blocks import POINTWISE

_ARITHMETIC = {"add", "sub", "mul", "div", "pow", "dot_general", "concatenate", "stack"}


# Applies an equation to operands, of which the flagged ones depend on the latents.
Rule = Callable[[Any, list[Any], list[bool]], list[Any]]


def shielded(function: Callable[[Any], Any], latents: Any) -> Any:
    """Call `function(latents)`, replacing the non-finite data that it combines with them."""
    return _call(function, latents, _replacing)


def poisoned(function: Callable[[Any], Any], latents: Any) -> Any:
    """As `shielded`, with NaN in every result that the replaced data may reach.

    A choice that depends on the latents counts as taking all its branches.
    """
    return _call(function, latents, _poisoning)


def _call(function: Callable[[Any], Any], latents: Any, rule: Rule) -> Any:
    closed, shapes = jax.make_jaxpr(lambda x: function(x), return_shape=True)(latents)
    leaves = jax.tree.leaves(latents)
    results = _run(closed, leaves, [True] * len(leaves), rule)
    return jax.tree.unflatten(jax.tree.structure(shapes), _unmarked(results))


def _run(closed: Any, arguments: Sequence[Any], is_latent: Sequence[bool], rule: Rule) -> list[Any]:
    def step(equation: Equation, pairs: list[tuple[Any, bool]]) -> list[tuple[Any, bool]]:
        operands, flags = [x for x, _ in pairs], [flag for _, flag in pairs]
        return [(result, any(flags)) for result in _apply(equation, operands, flags, rule)]

    inputs = list(zip(arguments, is_latent, strict=True))
    return [x for x, _ in internals.interpret(closed, inputs, step, lambda x, _: (x, False))]


def _apply(equation: Any, operands: list[Any], flags: list[bool], rule: Rule) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    if not any(flags):
        return internals.bind(equation.primitive, operands, params)
    if name == "jit":
        return _run(params["jaxpr"], operands, flags, rule)
    if name == "scan":
        return _scan(params, _unmarked(operands), flags, rule)
    return rule(equation, operands, flags)


def _replacing(equation: Any, operands: list[Any], flags: list[bool], by: float = 1) -> list[Any]:
    if equation.primitive.name in _ARITHMETIC:
        operands = [x if flag else _filled(x, by) for x, flag in zip(operands, flags, strict=True)]
    return internals.bind(equation.primitive, operands, equation.params)


def _filled(data: Any, by: float) -> Any:
    return jnp.where(jnp.isfinite(data), data, by) if _is_float(data) else data


def _is_float(value: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(value), jnp.floating)


class _Marked(NamedTuple):
    """Booleans or integers, which cannot hold NaN, with the entries that NaN has reached."""

    value: Any
    reached: Any


def _unmarked(values: list[Any]) -> list[Any]:
    return [x.value if isinstance(x, _Marked) else x for x in values]


def _poisoning(equation: Any, operands: list[Any], flags: list[bool]) -> list[Any]:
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


def _scan(params: dict[str, Any], operands: list[Any], flags: list[bool], rule: Rule) -> list[Any]:
    shared, carried = internals.scan_layout(params)
    split = shared + carried
    flags = [*flags[:shared], *[True] * carried, *flags[split:]]

    def step(carry: list[Any], sliced: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _unmarked(_run(params["jaxpr"], operands[:shared] + carry + sliced, flags, rule))
        return results[:carried], results[carried:]

    start, sliced = operands[shared:split], operands[split:]
    carry, stacked = jax.lax.scan(step, start, sliced, params["length"], params["reverse"])
    return carry + stacked
