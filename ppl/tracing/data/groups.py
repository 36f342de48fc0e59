"""Categorical data: columns of labels, stored as integer codes."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from jax.typing import ArrayLike

from ppl.effects.site import Label
from ppl.effects.stack import active_handlers
from ppl.errors import DataError, DataWarning, ModelError
from ppl.runtime.user_code.source import warn
from ppl.tracing.data import labels as label_rules
from ppl.tracing.data.arrays import DataArray, as_data_array
from ppl.tracing.data.frames import read_column

if TYPE_CHECKING:
    import pandas as pd

_WATCHER: ContextVar[Callable[["Groups"], "Groups"] | None] = ContextVar("watcher", default=None)
_WITH_GAPS: ContextVar[list["Groups"] | None] = ContextVar("groups with gaps", default=None)
_USES: ContextVar[list[tuple["Groups", bool]] | None] = ContextVar("uses of groups", default=None)
_Comparison = Callable[..., Any]
DATES_AS_NUMBERS = (
    "Count the time from a fixed date, as in (day - np.datetime64('2020-01-01')) / "
    "np.timedelta64(1, 'D'), or make labels of the dates with ppl.Groups."
)


class Groups:
    """A categorical variable: a column of labels, held as integer `codes` into its `levels`.

    Columns of strings and categorical columns arrive in a model as `Groups` by themselves. Wrap a
    column of integer IDs to get the same.

    Args:
        column: A label for each row.
        name: What messages call the variable. By default it is the column's own name.

    Raises:
        DataError: If the column cannot be read as labels.

    >>> import ppl
    >>> county = ppl.Groups(["Cook", "Anoka", "Cook"])
    >>> county.levels, county.codes.tolist()
    (('Anoka', 'Cook'), [1, 0, 1])
    """

    __array_ufunc__ = None  # makes `array * groups` raise our error, not NumPy's
    _codes: DataArray
    _levels: tuple[Label, ...]

    def __init__(self, column: object, *, name: str | None = None) -> None:
        self.name = name or getattr(column, "name", None) or "labels"
        self._row_index = row_index(column)
        if isinstance(column, Groups):
            self._codes, self._levels = column._codes, column._levels
        else:
            self._codes, self._levels = _encoded(self.name, column)
        if watcher := _WATCHER.get():
            with watching_groups(None):
                recoded = watcher(self)
            self._codes, self._levels = recoded._codes, recoded._levels

    @classmethod
    def from_codes(
        cls, codes: ArrayLike | Sequence[int], levels: Sequence[Label], *, name: str = "labels"
    ) -> "Groups":
        """Make groups from rows that are already coded.

        Args:
            codes: For each row, the 0-based position of its label in `levels`, or -1 if it has
                none.
            levels: The distinct labels.
            name: What messages call the variable.

        Returns:
            The `Groups`, with the levels in the order given.

        Raises:
            DataError: If a code is out of range.
        """
        with watching_groups(None):
            groups, codes = cls([], name=name), np.array(codes, np.int64)
        if codes.size and not -1 <= codes.min() <= codes.max() < len(levels):
            raise DataError(f"The codes of {name!r} must be from 0 to {len(levels) - 1}.")
        groups._codes, groups._levels = as_data_array(codes), tuple(levels)
        return groups

    @property
    def levels(self) -> tuple[Label, ...]:
        """The distinct labels. They are sorted, unless the column came with an order of its own."""
        if (uses := _USES.get()) is not None:
            uses.append((self, False))
        return self._levels

    @property
    def codes(self) -> DataArray:
        """For each row, the position of its label in `levels`.

        In a model, a row with no label has NaN, which `observe` takes as missing.
        """
        if not (active_handlers() and (self._codes < 0).any()):
            return self._complete_codes()
        if (noted := _WITH_GAPS.get()) is not None:
            noted.append(self)
        return as_data_array(np.where(self._codes < 0, np.nan, self._codes)).view(_CodesWithGaps)

    @property
    def has_gaps(self) -> bool:
        """Whether any row has no label."""
        return bool((self._codes < 0).any())

    def _complete_codes(self) -> DataArray:
        """Return the codes, and raise if any row has no label."""
        if (uses := _USES.get()) is not None:
            uses.append((self, True))
        if (self._codes < 0).any():  # checked only on use, as a model may ignore a column
            raise gap_error(repr(self.name), self._codes < 0)
        return self._codes

    @property
    def shape(self) -> tuple[int, ...]:
        return self._codes.shape

    def __len__(self) -> int:
        return len(self._codes)

    def __iter__(self) -> Iterator[Label]:
        return (self._levels[code] for code in self._complete_codes().tolist())

    def __eq__(self, label: object) -> Any:
        """Compare each row with one label. Two `Groups` are compared as wholes."""
        if isinstance(label, Groups):
            return self._levels == label._levels and np.array_equal(self._codes, label._codes)
        if not isinstance(label, Hashable):
            raise ModelError(
                f"{self.name!r} can be compared with one label, but not with {label!r:.80}. "
                "For several, join the comparisons with |."
            )
        if label in self._levels:
            return self._complete_codes() == self._levels.index(label)
        (code,) = label_rules.positions(repr(self.name), self._levels, [label])
        return self._complete_codes() == code

    def __ne__(self, label: object) -> Any:
        return np.logical_not(self == label)

    def __repr__(self) -> str:
        return f"Groups({self.name!r}, {len(self)} rows, {len(self._levels)} levels)"

    def _refuse_arithmetic(self, *_: object, **__: object) -> NoReturn:
        """Raise an error that explains why labels cannot be used as numbers."""
        if any(map(label_rules.is_date, self._levels[:1])):
            raise DataError(
                f"{self.name!r} holds dates, not numbers. Pass them as np.array(..., "
                f"'datetime64[us]'). {DATES_AS_NUMBERS}"
            )
        words = [level for level in self._levels if not _reads_as_number(level)]
        example = (words or self._levels or [""])[0]
        rows = np.argwhere(self._codes == (self._levels.index(example) if self._levels else 0))
        where = f" (row {rows[0][0]})" if len(rows) else ""
        raise ModelError(
            f"{self.name!r} holds labels such as {example!r}{where}, not numbers. Index with its "
            "`.codes`, as in effect[group.codes]. If it should hold numbers, convert the column "
            "first, and correct any entry that is text."
        )

    __array__ = __neg__ = _refuse_arithmetic
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = _refuse_arithmetic
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __rmatmul__ = _refuse_arithmetic


@contextlib.contextmanager
def unread_groups() -> Iterator[list[Groups]]:
    """Find the `Groups` whose levels the model reads without ever reading their rows.

    The list that this yields is filled when the `with` block ends.
    """
    uses: list[tuple[Groups, bool]] = []  # each with a flag: whether its rows were read
    token, unread = _USES.set(uses), list[Groups]()
    try:
        yield unread
    finally:
        _USES.reset(token)
        each = {(id(groups), by_row): (groups, by_row) for groups, by_row in uses}.values()
        read = [set(groups._levels) for groups, by_row in each if by_row]
        unread += [x for x, _ in each if not any(levels.issuperset(x._levels) for levels in read)]


def _compared_with_gaps(compare: _Comparison) -> _Comparison:
    """Wrap a comparison so that it raises if an integer is compared with a missing code."""

    def checked(codes: np.ndarray, other: object) -> np.ndarray:
        if isinstance(other, int) and (gaps := np.isnan(codes)).any():
            raise gap_error("A column", np.atleast_1d(gaps))
        return compare(codes, other)

    return checked


class _CodesWithGaps(DataArray):
    """Codes that hold NaN for the rows that have no label, which `observe` treats as missing.

    Comparisons raise, because `codes == 1` would silently be false for a missing label.
    """

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = (
        _compared_with_gaps(getattr(np.ndarray, f"__{name}__"))
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    )


def gap_error(column: str, gaps: np.ndarray) -> DataError:
    """Return the error for a column of labels that is used although some of them are missing."""
    return DataError(
        f"{column} has no label in row {np.argwhere(gaps)[0, 0]}. Drop such rows, give them a "
        "label such as 'unknown', or model the labels: "
        "codes = ppl.observe(name, dist.Categorical(probs), group.codes)."
    )


def row_index(column: object) -> "pd.Index | None":
    """Return the pandas index of a Series, a frame, or the source of a `Groups`, or else None."""
    if isinstance(column, Groups):
        return column._row_index
    index = getattr(column, "index", None)
    return index if hasattr(index, "equals") else None


def _reads_as_number(label: Label) -> bool:
    try:
        float(str(label))
    except (TypeError, ValueError):
        return False
    return True


def _encoded(name: str, column: object) -> tuple[DataArray, tuple[Label, ...]]:
    """Return the codes and the levels of a column. A missing label gets the code -1."""
    labels, order = read_column(column)
    if labels.ndim == 0:
        raise DataError(f"ppl.Groups takes a column of labels, but got {column!r:.80}.")
    entries = _as_python(labels.ravel())
    try:
        distinct = [entry for entry in set(entries) if entry is not None and entry == entry]
        spellings = order or _sorted(distinct)
    except TypeError:
        kinds = sorted({type(entry).__name__ for entry in entries if entry is not None})
        raise DataError(
            f"{name!r} mixes entries of type {' and '.join(kinds)}. Convert it to one type."
            if len(kinds) > 1
            else f"{name!r} holds entries of type {kinds[0]}, which are not numbers or labels."
        ) from None
    levels = tuple({label_rules.value_of(level): level for level in spellings}.values())
    numbers = dict(zip(distinct, label_rules.exact_positions(levels, distinct), strict=True))
    codes = np.array([numbers.get(entry, -1) for entry in entries], np.int64)
    return as_data_array(codes.reshape(labels.shape)), levels


def _as_python(labels: np.ndarray) -> list[Label]:
    """Convert labels to Python objects.

    `tolist` alone would turn nanosecond times into integers.
    """
    if labels.dtype.kind in "mM" and np.datetime_data(labels.dtype)[0] == "ns":
        coarse = labels.astype(f"{labels.dtype.char}8[us]")
        return coarse.tolist() if np.array_equal(coarse, labels, equal_nan=True) else list(labels)
    return labels.tolist()


def _sorted(labels: list[Any]) -> list[Label]:
    if all(map(label_rules.is_date, labels)):  # Python cannot order a date and a datetime.
        return sorted(labels, key=lambda label: (label_rules.value_of(label), str(label)))
    # An integer column with missing values is stored as floats, but its IDs are the same.
    return [int(x) if isinstance(x, float) and x.is_integer() else x for x in sorted(labels)]


def continuing(fitted: Groups, column: object) -> Groups:
    """Code a new column so that the fitted levels keep their codes, and unseen ones follow."""
    new = Groups(column, name=fitted.name)
    codes = label_rules.exact_positions(fitted.levels, new.levels)
    unseen = np.flatnonzero(codes < 0)
    in_use = (new.levels[i] for i in np.intersect1d(unseen, new._codes))
    label_rules.refuse_near_misses(f"In the fit, {fitted.name!r}", fitted.levels, in_use)
    codes[unseen] = len(fitted.levels) + np.arange(len(unseen))
    levels = (*fitted.levels, *(new.levels[i] for i in unseen))
    return Groups.from_codes(np.append(codes, -1)[np.asarray(new._codes)], levels, name=fitted.name)


@contextlib.contextmanager
def noting_gaps() -> Iterator[list[Groups]]:
    """Collect the `Groups` with missing labels whose codes are read, to name them in an error."""
    noted: list[Groups] = []
    token = _WITH_GAPS.set(noted)
    try:
        yield noted
    finally:
        _WITH_GAPS.reset(token)


@contextlib.contextmanager
def watching_groups(watcher: Callable[[Groups], Groups] | None) -> Iterator[None]:
    """Pass each `Groups` that the model itself creates through `watcher`, which may recode it.

    A prediction uses this to give such groups the codes that they had in the fit.
    """
    token = _WATCHER.set(watcher)
    try:
        yield
    finally:
        _WATCHER.reset(token)


def warn_of_lookalikes(name: str, labels: Sequence[Label]) -> None:
    """Warn if two labels differ only by leading or trailing spaces, which are hard to see."""
    seen: dict[str, str] = {}
    for label in labels:
        if isinstance(label, str) and seen.setdefault(label.strip(), label) != label:
            warn(
                f"{name!r} has the labels {seen[label.strip()]!r} and {label!r}, which count as "
                "two groups. If they are one, strip the spaces from the column.",
                DataWarning,
            )
            return
