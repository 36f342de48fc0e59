"""Proving that each entry of a latent changes the terms of only one coefficient."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.blocks import POINTWISE, Block, Loop, Operation
from ppl.runtime.jaxpr.moves import find_move
from ppl.structure.shrinkage import FEWEST_LOCALS
from ppl.structure.shrinkage.terms import Terms

# The owner of an entry of an array is the one entry of a site that affects it, or one of these.
_NONE, _MANY = -1, -2
Owners = dict[int, np.ndarray]  # by slot; a slot that is left out has no owners


class Summand(NamedTuple):
    """An array whose entries, times a weight, are added to the log density."""

    slot: int
    weight: float


class Variance(NamedTuple):
    """What the prior variances of a site of coefficients are computed from, entry by entry."""

    size: int
    parts: Sequence[tuple[int, tuple[int, ...]]]  # slots, and the shapes they are broadcast to


class Locals(NamedTuple):
    """The local sites and their summands, each with the first of its run of coefficients."""

    sites: dict[str, int]
    summands: dict[int, int]  # by slot


def find_summands(terms: Terms, totals: Iterable[int]) -> list[Summand]:
    """Split the sum of some scalars into the arrays that it is the weighted sum of."""
    weights = defaultdict[int, float](float)
    for slot in totals:
        weights[slot] += 1
    for slot, operation in reversed(terms.producers.items()):
        if slot in weights and slot in terms.varying and terms.size(slot) == 1:
            parts = _added(terms, operation)
            weight = weights.pop(slot) if parts else 0.0
            for source, factor in parts:
                weights[source] += weight * factor
    return [Summand(*pair) for pair in weights.items()]


def _added(terms: Terms, operation: Operation) -> list[Summand]:
    """The operands that a scalar is the weighted sum of, or none if it is no such sum."""
    name, (*first, last) = operation.name, operation.inputs
    if name in ("add", "sub", "neg", "reduce_sum", "reshape", "squeeze", "broadcast_in_dim"):
        sign = -1 if name in ("sub", "neg") else 1
        return [*(Summand(slot, 1) for slot in first), Summand(last, sign)]
    if name == "mul" and not terms.varying.issuperset(operation.inputs):
        data, source = (*first, last) if last in terms.varying else (last, *first)
        return [Summand(source, terms.data(data).item())]
    return []


def find_locals(
    terms: Terms,
    names: Sequence[str],
    variances: Sequence[Variance],
    added: Sequence[Summand],
    others: Sequence[int],
) -> Locals:
    """Find which of some sites are local.

    Args:
        terms: The model.
        names: The sites to try, in the model's order.
        variances: Those of the coefficients, in the order that numbers them.
        added: The log density, without the coefficients' priors and the likelihood.
        others: The slots that no local site may affect.
    """
    read = [slot for variance in variances for slot, _ in variance.parts]
    block = blocks.leading_to(terms.block, [*read, *(x.slot for x in added), *others])
    found = Locals({}, {})
    # A site may reach a variance only through the prior of a later one, as in the horseshoe+.
    for name in reversed(names):
        size = terms.size(terms.free[name])
        if size < FEWEST_LOCALS:
            continue
        owners, entries = _find_owners(terms, block, terms.free[name]), np.arange(size)
        own = [x.slot for x in added if x.slot in owners]
        starts = {found.summands[slot] for slot in own if slot in found.summands}
        of_variances = np.concatenate([_of_variance(x, owners) for x in variances])
        columns = np.flatnonzero(of_variances != _NONE)
        starts.update(columns[:1].tolist())
        is_run = np.array_equal(of_variances[columns], entries) and np.ptp(columns) < size
        if (
            len(starts) == 1
            and (is_run or not columns.size)
            and all(np.array_equal(owners[slot].ravel(), entries) for slot in own)
            and owners.keys().isdisjoint(others)
        ):
            found.sites[name] = start = starts.pop()
            found.summands.update(dict.fromkeys(own, start))
    return found


def _of_variance(variance: Variance, owners: Owners) -> np.ndarray:
    parts = [
        np.broadcast_to(owners[slot], shape).ravel() if shape else np.array(_MANY)
        for slot, shape in variance.parts
        if slot in owners
    ]
    return _merged(parts, (variance.size,))


def _find_owners(terms: Terms, block: Block, source: int) -> Owners:
    owners = {source: np.arange(terms.size(source)).reshape(terms.shape(source))}
    for step in block.steps:
        reads = {*step.inputs, *(step.body.reads() if isinstance(step, Loop) else ())}
        if not reads.isdisjoint(owners):
            for slot in step.outputs:
                found = _of_result(terms, step, slot, owners)
                if (found != _NONE).any():
                    owners[slot] = found
    return owners


def _of_result(
    terms: Terms, step: Operation | Loop, slot: int, owners: Mapping[int, np.ndarray]
) -> np.ndarray:
    def known(source: int) -> np.ndarray | None:
        return None if source in terms.varying else terms.data(source)

    if isinstance(step, Operation) and step.name in POINTWISE:
        return _merged([owners[x] for x in step.inputs if x in owners], terms.shape(slot))
    if isinstance(step, Operation) and (move := find_move(step, slot, terms.types, known)):
        parts = [owners.get(x, np.full(terms.size(x), _NONE)).ravel() for x in move.operands]
        return np.concatenate(parts)[move.positions]
    return np.full(terms.shape(slot), _MANY)


def _merged(parts: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """The owners of a function of some arrays, entry by entry."""
    merged = np.full(shape, _NONE)
    for part in parts:
        agree = (part == _NONE) | (part == merged)
        merged = np.where(merged == _NONE, part, np.where(agree, merged, _MANY))
    return merged
