"""Statistics of several elements at once, such as the neighbours on a chain."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ppl.errors import StructureError
from ppl.structure.conjugacy.families import Slot, key_of
from ppl.structure.conjugacy.terms import Statistic, Term
from ppl.structure.graphs.graph import SiteLayout
from ppl.structure.ir import expressions as ex
from ppl.structure.ir.evaluation import Evaluator

_MOST_ENTRIES = 2**26


class Tuples:
    """An array of statistics for each way in which terms read two or more elements of some sites.

    `ids[key]` has a row for each tuple, and a column for each of `sites[key]`. The last `trailing`
    coordinates of a read, such as a state, do not identify an element. They become the array's last
    axes.
    """

    def __init__(
        self, layouts: Mapping[str, SiteLayout], terms: Sequence[Term], trailing: int
    ) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.ids: dict[str, np.ndarray] = {}
        self.sites: dict[str, list[str]] = {}
        self._slots: dict[tuple[Statistic, ...], Slot] = {}
        for term in terms:
            reads = term.of(layouts)
            if len(reads) > 1 and tuple(reads) not in self._slots:
                self._add(reads, layouts, trailing)

    def slot(self, statistics: list[Statistic]) -> Slot:
        return self._slots[tuple(statistics)]

    def _add(
        self, reads: list[Statistic], layouts: Mapping[str, SiteLayout], trailing: int
    ) -> None:
        offsets = [
            ex.flat_position(x.position[: len(x.position) - trailing], layouts[x.site].shape)
            for x in reads
        ]
        rows = ex.in_order(frozenset().union(*(offset.free for offset in offsets)))
        states = [x.position[-1] for x in reads if trailing]
        position = (*rows, *states)
        shape = tuple(index.size for index in position if isinstance(index, ex.Index))
        if not all(offset.is_static for offset in offsets):
            raise StructureError("Which of its elements are coupled depends on another site.")
        if math.prod(shape) > _MOST_ENTRIES:
            raise StructureError(f"One term couples its elements in {math.prod(shape):,} ways.")
        static, key = Evaluator({}), key_of(next(iter(layouts)), f"tuple {len(self.ids)}")
        columns = [
            layouts[read.site].start + static(offset).expanded(rows).ravel()
            for read, offset in zip(reads, offsets, strict=True)
        ]
        self.shapes[key], self.ids[key] = shape, np.stack(columns, 1).astype(int)
        self.sites[key] = [read.site for read in reads]
        self._slots[tuple(reads)] = Slot(key, position)
