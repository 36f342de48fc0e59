"""Reading data that are too large to hold, in parts that each resemble the whole."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Protocol

import jax
import numpy as np

from ppl.errors import DataError, DataWarning
from ppl.runtime.user_code.source import warn
from ppl.tracing.checks import rows
from ppl.tracing.data.binding import Data, bind, is_mapped
from ppl.tracing.data.groups import Groups
from ppl.tracing.data.stream import Stream

_NUMBERS, _ROWS = 2**22, 2**19  # in a part, at most
_RUN = 64  # neighbouring rows of a file that are read together
_LEAST_SHIFT, _SURE_SHIFT = 0.1, 8  # of a column's mean in a part: in sds, and in standard errors


class Parts(Protocol):
    """`size` rows, in `count` parts. The parts of a file are the same at every reading."""

    size: int
    count: int

    def length(self, number: int) -> int: ...

    def read(self, number: int) -> Data: ...

    def row(self, number: int, position: Any) -> Any:
        """Which row of the whole lies at this position of a part, or at each of an array."""


def parts_of(model: Callable[..., Any], data: Any) -> Parts | None:
    """The parts of a stream, or of data with large memory-mapped arrays. Otherwise None."""
    if isinstance(data, Stream):
        return StreamParts(model, data)
    if not is_mapped(data):
        return None
    parts = FileParts(bind(model, data, keep_mapped=True))
    return parts if parts.count > 2 else None


def _columns(data: Data) -> list[Any]:
    return [x for x in jax.tree.leaves(dict(data.arguments)) if getattr(x, "shape", ())]


def _count(size: int, columns: Iterable[Any]) -> int:
    width = sum(int(np.prod(column.shape[1:])) for column in columns)
    return -(-size // int(np.clip(_NUMBERS // max(width, 1), 2 * _RUN, _ROWS)))


class FileParts:
    """A part takes one run of rows from each stretch of the file, which may thus be sorted."""

    def __init__(self, data: Data) -> None:
        self._data = data
        self.size = max(len(x) for x in _columns(data) if isinstance(x, np.memmap))
        self.count = _count(self.size, (x for x in _columns(data) if len(x) == self.size))
        stretches = self.size // (self.count * _RUN or 1)
        self._shifts = np.random.default_rng(0).integers(self.count or 1, size=stretches)

    def _index(self, number: int) -> np.ndarray:
        count, stretches = self.count, len(self._shifts)
        runs = count * np.arange(stretches) + (self._shifts + number) % count
        rest = np.arange(stretches * count * _RUN + number, self.size, count)
        return np.append(_RUN * runs[:, None] + np.arange(_RUN), rest)

    def length(self, number: int) -> int:
        return len(range(number, self.size, self.count))

    def read(self, number: int) -> Data:
        return rows.taken(self._data, self.size, self._index(number)).converted()

    def row(self, number: int, position: Any) -> Any:
        return self._index(number)[position]


class StreamParts:
    """A part is the next so many rows. A first pass counts them, and finds their labels."""

    def __init__(self, model: Callable[..., Any], stream: Stream) -> None:
        self._model, self._source, self.size = model, stream.batches, int(stream.size)
        self._blank = Data({})  # with the first batch's order of the columns of each frame
        self._batches = self._opened()
        self._left: Data | None = next(self._batches, None)  # of the latest batch
        if self._left is None:
            raise self._too_short(0)
        self._like = self._left
        self.count, self._next = _count(self.size, _columns(self._like)), 0
        self._levels: dict[int, list[Any]] = {}  # by the column's place among the arguments
        self._only = self.read(0) if self.count == 1 else None
        if self._only is None:
            _warn_if_sorted(map(self.read, range(self.count)))

    def length(self, number: int) -> int:
        return self.row(number + 1, 0) - self.row(number, 0)

    def row(self, number: int, position: Any) -> Any:
        return number * self.size // self.count + position

    def read(self, number: int) -> Data:
        if self._next == self.count == 1:
            return self._only  # type: ignore[return-value]
        while self._next % self.count != number:
            self._pieces()
        return self._joined(self._pieces())

    def _opened(self) -> Iterator[Data]:
        for batch in self._source() if callable(self._source) else self._source:
            data = bind(self._model, batch, self._blank)
            self._blank = replace(data, arguments={})
            if len(lengths := {len(column) for column in _columns(data)}) != 1:
                raise DataError(
                    "All the arrays in a batch of a stream must have its rows along their first "
                    f"axis, but their lengths are {sorted(lengths)}. Give the model any other "
                    "array with functools.partial."
                )
            yield data

    def _pieces(self) -> list[Data]:
        """The batches, or ends of batches, that make up the next part."""
        is_endless = isinstance(self._source, Iterator)  # or else it cannot be read again
        if self._next == self.count:
            self._batches, self._next = self._batches if is_endless else self._opened(), 0
        pieces, wanted = [], self.length(self._next)
        while wanted:
            batch = self._left or next(self._batches, None)
            if batch is None:
                raise self._too_short(self.row(self._next + 1, -wanted))
            size = len(_columns(batch)[0])
            pieces.append(batch if size <= wanted else rows.taken(batch, size, slice(wanted)))
            self._left = None if size <= wanted else rows.taken(batch, size, slice(wanted, None))
            wanted = max(wanted - size, 0)
        self._next += 1
        if self._next == self.count and not (is_endless and self.count > 1):
            self._require_end(is_endless)
        return pieces

    def _require_end(self, may_repeat: bool) -> None:
        more = itertools.chain(filter(None, [self._left]), self._batches)
        if not may_repeat and any(len(_columns(batch)[0]) for batch in more):
            raise DataError(f"The stream has more rows than its size, {self.size:,}.")

    def _too_short(self, found: int) -> DataError:
        if not found and isinstance(self._source, Iterator):
            return DataError(
                "The stream's iterator is used up, but a fit reads it several times. Pass a "
                "function that makes it afresh: ppl.Stream(lambda: ..., size)."
            )
        return DataError(f"The stream has {found:,} rows, but its size is {self.size:,}.")

    def _joined(self, pieces: list[Data]) -> Data:
        like, structure = jax.tree.flatten(dict(self._like.arguments))
        each: Any = [jax.tree.flatten(dict(piece.arguments)) for piece in pieces]
        if any(x != structure or list(map(_kind, y)) != list(map(_kind, like)) for y, x in each):
            raise DataError(
                "The batches of a stream must differ only in their rows, but one has other "
                "columns or constants than the first, or labels where that has numbers."
            )
        columns = enumerate(zip(*(leaves for leaves, _ in each), strict=True))
        arguments = jax.tree.unflatten(structure, [self._column(*pair) for pair in columns])
        return replace(self._blank, arguments=arguments).converted()

    def _column(self, place: int, pieces: tuple[Any, ...]) -> Any:
        if not isinstance(pieces[0], Groups):
            return np.concatenate(pieces) if getattr(pieces[0], "shape", ()) else pieces[0]
        known = self._levels.get(place, pieces[0].levels)
        levels = self._levels[place] = rows.merged_levels([known, *(x.levels for x in pieces)])
        codes = np.concatenate([rows.recoded(x, x.levels, levels)._codes for x in pieces])
        return Groups.from_codes(codes, levels, name=pieces[0].name)


def _kind(leaf: Any) -> Any:
    """What is the same of an argument in all batches."""
    if getattr(leaf, "shape", ()):
        return isinstance(leaf, Groups), leaf.shape[1:]
    return str(leaf)


def _warn_if_sorted(parts: Iterator[Data]) -> None:
    """Compare the mean of each column in each part with that in the first."""
    first, warned = None, False
    for part in parts:
        arrays = {name: x.reshape(len(x), -1) for name, x in part.arrays() if x.ndim}
        numbers = {k: np.ma.masked_invalid(x) for k, x in arrays.items() if x.dtype.kind in "bif"}
        found = {name: (x.mean(axis=0), x.var(axis=0), len(x)) for name, x in numbers.items()}
        first = first or found
        for name, (mean, variance, size) in {} if warned else found.items():
            sd = np.sqrt((variance + first[name][1]) / 2)
            most = sd * max(_LEAST_SHIFT, _SURE_SHIFT * np.sqrt(2 / size)) + 1e-9 * abs(mean)
            if not warned and (warned := bool((abs(mean - first[name][0]) > most).any())):
                warn(
                    f"The stream's rows are not in random order: the mean of {name!r} shifts along "
                    "it. Minibatches come from neighbouring rows, so the fit may lean to some of "
                    "them. Shuffle the rows, or use memory-mapped arrays, which may be sorted.",
                    DataWarning,
                )
