"""Symbolic derivatives of index expressions that are polynomials in their variables."""

from typing import NamedTuple

import numpy as np
from jax import lax

from ppl.structure.ir import expressions as ex
from ppl.structure.ir.expressions import Expression, Index, Variable
from ppl.structure.ir.recursion import Steps, each, recurse

_WEIGHT = np.dtype(np.float32)


class Partial(NamedTuple):
    """A term of a differential: `derivative` times the change in `read`, summed over `indices`."""

    read: Variable
    indices: tuple[Index, ...]
    derivative: Expression


def beyond_quadratic(expression: Expression) -> Expression | None:
    """The first node that is not a polynomial of degree two at most, if there is one."""
    degrees: dict[Expression, float] = {}
    for node in ex.walk(expression):
        degrees[node] = _degree(node, [degrees.get(argument, 0) for argument in node.arguments])
        if degrees[node] > 2:
            return node
    return None


def _degree(node: Expression, degrees: list[float]) -> float:
    if not node.variables or isinstance(node, Variable):
        return bool(node.variables)
    if isinstance(node, ex.Sum) or _is_cumulative_sum(node):
        return degrees[0]
    if not isinstance(node, ex.Pointwise) or node.dtype.kind != "f":
        return np.inf
    match node.detail.name:
        case "add" | "sub" | "neg" | "convert_element_type" | "select_n":
            return max(degrees)  # a condition is not a float, so it has degree 0 here
        case "mul":
            return sum(degrees)
        case "div" if not degrees[1]:
            return degrees[0]
    power = _power(node)
    return np.inf if power is None else power * degrees[0]


def _is_cumulative_sum(node: Expression) -> bool:
    return isinstance(node, ex.Core) and node.detail.call.name == "cumsum"


def _power(node: Expression) -> int | None:
    """The exponent, if the node is a first or second power."""
    name, exponent = node.detail.name, node.detail.variant
    if name == "pow" and isinstance(node.arguments[1], ex.Literal):
        exponent = node.arguments[1].detail.item()
    if name in ("pow", "integer_pow") and exponent in (1, 2):
        return int(exponent)
    return 2 if name == "square" else None


def differentiate(expression: Expression) -> list[Partial]:
    """The differential of an expression that is at most quadratic."""

    def step(node: Expression) -> Steps[list[Partial]]:
        if not node.variables:
            return []
        if isinstance(node, Variable):
            return [Partial(node, (), ex.literal(1, node.dtype))]
        if isinstance(node, ex.Sum):
            return [_summed(partial, node.detail) for partial in (yield node.arguments[0])]
        if isinstance(node, ex.Core):
            return (yield ex.running_sum(node, node.operands[0]))
        merged: dict[tuple[Variable, tuple[Index, ...]], Expression] = {}
        for position, partials in enumerate((yield from each(node.arguments))):
            for read, indices, inner in partials:
                derivative, key = _chain_rule(node, position, inner), (read, indices)
                merged[key] = (
                    ex.apply(lax.add, merged[key], derivative) if key in merged else derivative
                )
        return [Partial(*key, derivative) for key, derivative in merged.items()]

    return recurse(step, expression, {})


def _summed(partial: Partial, index: Index) -> Partial:
    if index not in partial.read.free:
        return partial._replace(derivative=ex.sum_over([index], partial.derivative))
    fresh = Index(index.size)  # the same sum may occur elsewhere in the derivative
    read, derivative = (
        ex.substitute(part, {index: fresh}) for part in (partial.read, partial.derivative)
    )
    return Partial(read, (fresh, *partial.indices), derivative)  # type: ignore[arg-type]


def _chain_rule(node: Expression, position: int, inner: Expression) -> Expression:
    """Return the derivative of a node, given the derivative `inner` of one of its arguments."""
    arguments = node.arguments
    match node.detail.name:
        case "add":
            return inner
        case "sub" | "neg":
            is_negated = position == len(arguments) - 1
            return ex.apply(lax.mul, inner, -1) if is_negated else inner
        case "convert_element_type":
            return ex.cast(inner, node.dtype)
        case "mul":
            return ex.cast(ex.apply(lax.mul, inner, arguments[1 - position]), node.dtype)
        case "div":  # Use a product, so that a sum of derivatives is one contraction.
            return ex.apply(lax.mul, inner, ex.apply(lax.div, 1, arguments[1]))
        case "select_n":
            cases = [ex.literal(0, node.dtype)] * (len(arguments) - 1)
            cases[position - 1] = inner
            return ex.select(arguments[0], cases)
    if _power(node) == 1:
        return inner
    return ex.apply(lax.mul, ex.apply(lax.mul, inner, 2), arguments[0])


def sparsity(expression: Expression) -> Expression:
    """Return a data-only expression that is zero only where `expression` is certainly zero."""

    def step(node: Expression) -> Steps[Expression]:
        name = node.detail.name if isinstance(node, ex.Pointwise) else None
        if isinstance(node, ex.Sum):
            return _is_nonzero(ex.sum_over([node.detail], (yield node.arguments[0])))
        if name in ("mul", "add", "sub"):
            parts = yield from each(node.arguments)
            return ex.apply(lax.mul if name == "mul" else lax.add, *parts)
        if name in ("neg", "convert_element_type"):
            return (yield node.arguments[0])
        if name == "select_n" and node.arguments[0].is_static:
            return ex.select(node.arguments[0], (yield from each(node.arguments[1:])))
        return _is_nonzero(node) if node.is_static else ex.literal(1, _WEIGHT)

    return recurse(step, expression, {})


def _is_nonzero(expression: Expression) -> Expression:
    return ex.cast(ex.apply(lax.ne, expression, 0), _WEIGHT)
