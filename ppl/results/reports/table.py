"""A labelled table of numbers, for terminals, notebooks and pandas."""

import html
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from ppl.errors import printable, suggest
from ppl.results.posteriors.base import read_only_arrays
from ppl.results.reports.extras import require

if TYPE_CHECKING:
    import pandas

# A table with more rows than this shows only the first and last few rows of each block.
_MOST_ROWS = 200
_HEAD, _TAIL = 5, 2


class Table:
    """A table of numbers with named rows and columns. `table["mean"]` gives a column.

    A long table is printed only in part, but `to_pandas` gives all of it.

    Args:
        index: The name of each row.
        columns: The values of each column, by name.
        title: The line above the table.
        notes: The lines beneath it.
        blocks: The number of rows in each group that belongs together, such as a site's elements.
        decimals: The number of decimal places for the columns in which it is fixed.
    """

    def __init__(
        self,
        index: Sequence[str],
        columns: Mapping[str, ArrayLike],
        *,
        title: str,
        notes: Sequence[str] = (),
        blocks: Sequence[int] | None = None,
        decimals: Mapping[str, int] | None = None,
    ) -> None:
        self.index, self.columns = tuple(index), read_only_arrays(columns)
        self._title, self._notes = title, tuple(notes)
        self._blocks, self._decimals = blocks or [len(self.index)], decimals or {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "columns": dict(self.columns)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, columns=read_only_arrays(state["columns"]))

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, column: str) -> np.ndarray:
        if column not in self.columns:
            raise KeyError(f"There is no column {column!r}. {suggest(column, self.columns)}")
        return self.columns[column]

    def to_pandas(self) -> "pandas.DataFrame":
        """Return the whole table as a data frame, indexed by the names of the rows."""
        return require("pandas", "to_pandas").DataFrame(dict(self.columns), list(self.index))

    def __repr__(self) -> str:
        rows = [["", *self.columns], *self._cells()] if self.index else []
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in rows
        ]
        return "\n".join([printable(self._title), *lines, *map(printable, self._notes)])

    def _repr_html_(self) -> str:
        def tagged(tag: str, texts: Sequence[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        head = f"<thead><tr>{tagged('th', ['', *self.columns])}</tr></thead>"
        body = "".join(
            f"<tr>{tagged('th', x[:1])}{tagged('td', x[1:])}</tr>" for x in self._cells()
        )
        table = f"<table>{head}<tbody>{body}</tbody></table>"
        # The classes keep a notebook from reading the dollar signs in labels as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"{tagged('p', [self._title])}{table}{tagged('p', self._notes)}</div>"
        )

    def _cells(self) -> Iterator[list[str]]:
        """Yield the text of each row that is shown, and a line for each run that is left out."""
        previous = -1
        for row in [*self._shown_rows(), len(self)]:
            if row > previous + 1:
                yield [f"... {row - previous - 1:,} more", *[""] * len(self.columns)]
            if row < len(self):
                yield [
                    printable(self.index[row]),
                    *(self._format_number(c, row) for c in self.columns),
                ]
            previous = row

    def _shown_rows(self) -> Sequence[int]:
        if len(self) <= _MOST_ROWS:
            return range(len(self))
        ends = itertools.accumulate(self._blocks, initial=0)
        blocks = (range(*pair) for pair in itertools.pairwise(ends))
        rows = (row for block in blocks for row in sorted({*block[:_HEAD], *block[-_TAIL:]}))
        return list(itertools.islice(rows, _MOST_ROWS))

    def _format_number(self, column: str, row: int) -> str:
        value = float(self.columns[column][row])
        if not math.isfinite(value):
            return "" if math.isnan(value) else str(value)
        if column in self._decimals:
            return f"{value:.{self._decimals[column]}f}"
        # Show enough digits to resolve the row's sd, so that 1e9 + 0.3 does not show as 1e9.
        spread = float(self.columns["sd"][row]) if "sd" in self.columns else math.nan
        scale = spread if 1e-12 * abs(value) < spread < math.inf else abs(value) / 100 or 1
        places = 2 - math.floor(math.log10(scale))
        if -6 <= places <= 8 and abs(value) < 1e15:
            return f"{value:z.{max(places, 0)}f}"
        return f"{value:.{max(2, places + math.floor(math.log10(abs(value) or 1e-300)))}e}"
