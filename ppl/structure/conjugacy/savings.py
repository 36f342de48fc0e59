"""Rewriting terms so that they have the same sum but need fewer passes over the rows."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ppl.runtime.precision import float_type
from ppl.structure.conjugacy.simplification import CENTRES, name_of
from ppl.structure.conjugacy.terms import Term
from ppl.structure.ir import expressions as ex
from ppl.structure.ir.expressions import Expression, Index

_MOST_INDICES = 4  # the most indices for which every permutation is tried
_LARGE = 2**16  # entries of a residual
_MOST_PARTS = 4


def merged(terms: Sequence[Term], symmetric: Collection[str]) -> list[Term]:
    """Add up the terms that differ only in their indices' names, as a'Pb and b'Pa do."""
    found: list[Term] = []
    for term in terms:
        same = next((i for i, x in enumerate(found) if _are_alike(term, x, symmetric)), None)
        if same is None:
            found.append(term)
        else:
            found[same] = replace(found[same], number=found[same].number + term.number)
    return found


def _are_alike(term: Term, other: Term, symmetric: Collection[str]) -> bool:
    def outline(x: Term) -> object:
        return len(x.factors), len(x.indices), Counter(y[:2] for y in x.statistics)

    def parts(x: Term, names: Mapping[Index, Index]) -> Counter[Hashable]:
        found: Counter[Hashable] = Counter(ex.substitute(factor, names) for factor in x.factors)
        for statistic in x.statistics:
            position: tuple[Any, ...] = tuple(ex.substitute(i, names) for i in statistic.position)
            if statistic.kind == "power" and statistic.site in symmetric:
                position = (*position[:-2], frozenset(position[-2:]))
            found[statistic._replace(position=position)] += 1
        return found

    if term.source != other.source or outline(term) != outline(other):
        return False
    own = [index for index in term.indices if index not in other.indices]
    others = [index for index in other.indices if index not in term.indices]
    return len(own) <= _MOST_INDICES and any(
        parts(term, dict(zip(own, order, strict=True))) == parts(other, {})
        for order in itertools.permutations(others)
        if [index.size for index in order] == [index.size for index in own]
    )


def opened(term: Term) -> list[Term]:
    """Multiply out the residual of a large term that is linear in it.

    Z'(X - ZW) becomes Z'X - (Z'Z)W, which needs no array of residuals. That loses about as many
    digits as the subtraction did, whereas multiplying out a square would lose twice as many.
    """
    residuals = [x for x in term.factors if name_of(x) == "add" and x.sites == CENTRES]
    is_linear = len(residuals) == 1 and sum(x.kind == "offset" for x in term.statistics) == 1
    if not is_linear or float_type() != np.float64:
        return [term]
    parts = list(itertools.islice(_summands(residuals[0]), _MOST_PARTS + 1))
    if len(parts) > _MOST_PARTS or math.prod(i.size for i in residuals[0].free) < _LARGE:
        return [term]
    others = tuple(factor for factor in term.factors if factor is not residuals[0])
    return [
        replace(term, indices=(*term.indices, *indices), factors=(*others, *_factors(part)))
        for indices, part in parts
    ]


def _summands(node: Expression) -> Iterator[tuple[tuple[Index, ...], Expression]]:
    """The parts of a sum, each with the further indices that it is summed over."""
    if name_of(node) == "add":
        for argument in node.arguments:
            yield from _summands(argument)
    elif isinstance(node, ex.Sum):
        fresh = Index(node.detail.size)
        for indices, part in _summands(ex.substitute(node.arguments[0], {node.detail: fresh})):
            yield (fresh, *indices), part
    else:
        yield (), node


def _factors(node: Expression) -> list[Expression]:
    if name_of(node) != "mul":
        return [node]
    return [factor for argument in node.arguments for factor in _factors(argument)]
