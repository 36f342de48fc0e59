"""Finding the scope of each factor: the variables that each row of a term reads.

Scopes are computed from the data, and never from the model's plates.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ppl.errors import StructureError
from ppl.numerics.unique_rows import label_rows
from ppl.structure.graphs.graph import SiteLayout
from ppl.structure.ir import expressions as ex
from ppl.structure.ir.evaluation import Evaluator, Labelled, combine, joint_indices
from ppl.structure.ir.expressions import Expression, Index, Variable

MOST_STATES = 2**22  # in the table of one factor
MOST_READS = 2**26  # of variables by all the rows of one term
_MOST_PATTERNS = 64  # With more patterns of reads, rows are grouped by shape alone.

_ALWAYS = Labelled(np.asarray(True))


class Scope(NamedTuple):
    """A group of `rows` of a term whose factors all have the same shape.

    Row i reads `variables[i]`. One read can refer to several variables, as `z[j]` does inside a sum
    over j. `slots[read][i, j]` is the column of `variables` that it refers to at the j-th value of
    its own indices, or -1 where its value does not matter.
    """

    rows: np.ndarray
    variables: np.ndarray
    slots: Mapping[Variable, np.ndarray]


class TooWide(StructureError):
    """A factor would be too large. `read` is the one that covers most variables."""

    def __init__(self, read: Variable, count: int) -> None:
        super().__init__(f"A term reads {count} elements of {read.site!r}.")
        self.read, self.count = read, count


def read_ids(
    expression: Expression,
    outer: Sequence[Index],
    sites: Mapping[str, SiteLayout],
    static: Evaluator,
) -> dict[Variable, Labelled]:
    """The variable id of each read, or -1 where a mask or a zero weight makes it irrelevant."""
    ids = {}
    relevant = relevance(expression, static)
    for read in ex.in_order(expression.variables):
        mask = any_but(relevant[read], {*outer, *read.free})
        ids[read] = variable_ids(read, sites, static)
        if not mask.values.all() and _fit_together(mask, ids[read]):
            ids[read] = combine(lambda is_read, id_: np.where(is_read, id_, -1), mask, ids[read])
    return ids


def _fit_together(*arrays: Labelled) -> bool:
    """Whether the arrays' broadcast is small enough. Callers ignore a mask that is too large."""
    return math.prod(index.size for index in joint_indices(arrays)) <= MOST_READS


def variable_ids(read: Variable, sites: Mapping[str, SiteLayout], static: Evaluator) -> Labelled:
    """Return the id of the variable that a read refers to, at each value of its indices."""
    layout = sites[read.site]
    offsets = static(ex.flat_position(read.arguments, layout.shape))
    return Labelled(np.asarray(layout.start + offsets.values), offsets.indices)


def any_but(mask: Labelled, kept: set[Index] | frozenset[Index]) -> Labelled:
    """Whether a mask holds for any value of its indices that are not `kept`."""
    axes = tuple(axis for axis, index in enumerate(mask.indices) if index not in kept)
    return Labelled(np.asarray(mask.values.any(axes)), tuple(i for i in mask.indices if i in kept))


def relevance(expression: Expression, static: Evaluator) -> dict[Expression, Labelled]:
    """For each node, return a mask of where its value can affect the whole expression."""
    masks = {expression: _ALWAYS}
    for node in reversed(list(ex.walk(expression))):
        for position, argument in enumerate(node.arguments):
            if not argument.variables:
                continue
            mask, allowed = masks[node], _argument_mask(node, position, static)
            if allowed is not None and _fit_together(mask, allowed):
                mask = combine(np.logical_and, mask, allowed)
            if argument in masks:
                fits = _fit_together(mask, masks[argument])
                mask = combine(np.logical_or, mask, masks[argument]) if fits else _ALWAYS
            masks[argument] = _ALWAYS if mask.values.all() else mask
    return masks


def _argument_mask(node: Expression, position: int, static: Evaluator) -> Labelled | None:
    """Return a data-only mask of where an argument affects `node`, or None for everywhere."""
    if not isinstance(node, ex.Pointwise):
        return None
    name, arguments = node.detail.name, node.arguments
    if name == "select_n" and position and arguments[0].is_static:
        which = static(arguments[0])
        allowed = np.clip(which.values.astype(int), 0, len(arguments) - 2) == position - 1
    elif name in ("mul", "and") and arguments[1 - position].is_static:
        which = static(arguments[1 - position])
        allowed = which.values != 0
    else:
        return None
    return None if allowed.all() else Labelled(np.asarray(allowed), which.indices)


def own_indices(ids: Labelled, rows: Sequence[Index]) -> tuple[Index, ...]:
    """The indices that a read runs over within one row."""
    return tuple(index for index in joint_indices([ids]) if index not in rows)


def find_scopes(
    ids: Mapping[Variable, Labelled], rows: Sequence[Index], cardinalities: np.ndarray
) -> Iterator[Scope]:
    """Group the rows of a term, in C order of the indices `rows`, by the shape of their factors."""
    count = math.prod(index.size for index in rows)
    widths = {read: math.prod(i.size for i in own_indices(x, rows)) for read, x in ids.items()}
    _check_reads(ids, rows, count * sum(widths.values()), widths)
    blocks = [x.expanded([*rows, *own_indices(x, rows)]).reshape(count, -1) for x in ids.values()]
    variables, slots = _number_slots(np.concatenate([np.zeros((count, 0), int), *blocks], axis=1))
    shapes = np.where(variables < 0, 1, cardinalities[variables])
    if max(variables.shape[1], np.log2(shapes).sum(1).max()) > math.log2(MOST_STATES):
        raise TooWide(max(widths, key=widths.__getitem__), variables.shape[1])
    groups = label_rows(np.where(variables < 0, 0, shapes))
    if slots.shape[1] <= _MOST_PATTERNS:
        finer = label_rows(np.column_stack([groups, slots + 1]))
        groups = finer if finer.max() < _MOST_PATTERNS else groups
    order = np.argsort(groups, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        arity = (variables[members[0]] >= 0).sum()
        columns = np.split(slots[members], np.cumsum(list(widths.values()))[:-1], axis=1)
        yield Scope(members, variables[members, :arity], dict(zip(ids, columns, strict=False)))


def _check_reads(
    ids: Mapping[Variable, Labelled],
    rows: Sequence[Index],
    total: int,
    widths: Mapping[Variable, int],
) -> None:
    """Raise `TooWide` early, from the first row and the sizes, before allocating every row."""
    for read, labelled in ids.items():
        first = labelled.values[tuple(0 if i in rows else slice(None) for i in labelled.indices)]
        distinct = len(np.unique(first[first >= 0]))
        if distinct > math.log2(MOST_STATES):
            raise TooWide(read, distinct)
    if total > MOST_READS:
        widest = max(widths, key=widths.__getitem__)
        raise TooWide(widest, widths[widest])


def _number_slots(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's distinct ids in order of appearance, and each entry's index among them."""
    slots = np.full(ids.shape, -1, np.int8)
    waiting, columns = ids >= 0, [np.zeros((len(ids), 0), int)]
    most = math.log2(MOST_STATES) + 1  # A row with more variables is too wide anyway.
    while waiting.any() and len(columns) <= most:
        first = np.take_along_axis(ids, waiting.argmax(1)[:, None], 1)
        columns.append(np.where(waiting.any(1, keepdims=True), first, -1))
        same = waiting & (ids == first)
        slots[same] = len(columns) - 2
        waiting &= ~same
    return np.concatenate(columns, axis=1), slots
