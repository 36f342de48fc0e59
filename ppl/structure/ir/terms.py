"""Splits a log density into terms that each read as few variables as possible."""

import enum
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from jax import lax

from ppl.structure.ir import expressions as ex
from ppl.structure.ir.expressions import Expression, Index
from ppl.structure.ir.recursion import Steps, recurse

_MOST_PRODUCTS = 256  # a product of sums with more terms than this is left whole


class Term(NamedTuple):
    """The sum of `expression` over `indices`."""

    indices: tuple[Index, ...]
    expression: Expression


class Expand(enum.IntEnum):
    """How far products are expanded. Each level finds more structure, at some numerical risk."""

    CONSTANT_FACTORS = enum.auto()
    SINGLE_FACTORS = enum.auto()  # an infinity times a sum can turn into NaN
    PRODUCTS_OF_SUMS = enum.auto()  # the terms of a square can cancel


def split(expression: Expression, expand: Expand) -> list[Term]:
    """Write `expression` as a sum of terms."""

    def step(node: Expression) -> Steps[list[Term]]:
        whole = [Term((), node)]
        is_bound = any(not variable.free <= node.free for variable in node.variables)
        if len(node.variables) <= 1 and not is_bound:
            return whole
        terms = yield from _parts(node, expand)
        if terms is None:
            return whole
        terms = _merged(terms)
        gains_nothing = any(
            not term.indices and term.expression.variables == node.variables for term in terms
        )
        return whole if gains_nothing else terms

    return recurse(step, expression, {})


def _parts(node: Expression, expand: Expand) -> Steps[list[Term] | None]:
    if isinstance(node, ex.Sum):
        return [_summed(term, node.detail) for term in (yield node.arguments[0])]
    if not isinstance(node, ex.Pointwise) or node.dtype.kind not in "if":
        return None
    operation, (first, *rest) = node.detail, node.arguments
    expands_variables = expand > Expand.CONSTANT_FACTORS

    def mapped(terms: Iterable[Term], function: Callable[[Expression], Expression]) -> list[Term]:
        return [Term(term.indices, function(term.expression)) for term in terms]

    match operation.name:
        case "add":
            return (yield first) + (yield rest[0])
        case "sub":
            return (yield first) + mapped((yield rest[0]), lambda x: ex.apply(lax.neg, x))
        case "neg" | "convert_element_type" if np.can_cast(first.dtype, node.dtype, "same_kind"):
            return mapped((yield first), lambda x: ex.pointwise(operation, [x]))
        case "div" if node.dtype.kind == "f" and (expands_variables or not rest[0].variables):
            return mapped((yield first), lambda x: ex.pointwise(operation, [x, *rest]))
        case "mul" if expands_variables or not (first.variables and rest[0].variables):
            return _products(node.dtype, (yield first), (yield rest[0]), expand)
        case "integer_pow" | "square" if operation.variant in (2, None):
            return _products(node.dtype, (yield first), (yield first), expand)
        case "select_n":
            terms = []
            for number, case in enumerate(rest):
                zeros = [ex.literal(0, node.dtype)] * len(rest)
                for term in (yield case):
                    cases = [*zeros[:number], term.expression, *zeros[number + 1 :]]
                    terms.append(Term(term.indices, ex.select(first, cases)))
            return terms
    return None


def _summed(term: Term, index: Index) -> Term:
    # Rename the index, because the same sum may occur elsewhere in the term.
    fresh = Index(index.size)
    return Term((fresh, *term.indices), ex.substitute(term.expression, {index: fresh}))


def _products(
    dtype: np.dtype, left: list[Term], right: list[Term], expand: Expand
) -> list[Term] | None:
    are_sums = all(len(terms) > 1 or any(term.indices for term in terms) for terms in (left, right))
    if are_sums and (expand < Expand.PRODUCTS_OF_SUMS or len(left) * len(right) > _MOST_PRODUCTS):
        return None
    products = []
    for a in left:
        for b in right:
            fresh = {index: Index(index.size) for index in b.indices if index in a.indices}
            indices = (*a.indices, *(fresh.get(index, index) for index in b.indices))
            factors = [a.expression, ex.substitute(b.expression, fresh)]
            products.append(Term(indices, ex.apply(lax.mul, *(ex.cast(x, dtype) for x in factors))))
    return products


def _merged(terms: list[Term]) -> list[Term]:
    """Add up the terms that read the same variables."""
    merged: dict[object, Term] = {}
    for term in terms:
        key = (term.indices, term.expression.variables)
        if key in merged:
            term = Term(term.indices, ex.apply(lax.add, merged[key].expression, term.expression))
        if not ex.is_literal(term.expression, 0):
            merged[key] = term
    return list(merged.values())
