"""When two labels are the same, and when one may be a misspelling of the other."""

import datetime
import numbers
import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from ppl.effects.site import Label
from ppl.errors import DataError

_DATES = (datetime.date, np.datetime64)
_DURATIONS = (datetime.timedelta, np.timedelta64)
_NANOSECONDS_PER_DAY = 86_400 * 10**9


def is_date(label: object) -> bool:
    return isinstance(label, _DATES)


def value_of(label: Label) -> Hashable:
    """Return a key that is equal for equal labels, whatever their Unicode form or time resolution.

    Numbers need no conversion, because Python already treats 7 and 7.0 as equal.
    """
    if isinstance(label, str):
        return unicodedata.normalize("NFC", label)
    if isinstance(label, _DATES + _DURATIONS):
        return _kind(label), _nanoseconds(label)
    return tuple(map(value_of, label)) if isinstance(label, tuple) else label


def _nanoseconds(time: Any) -> int:
    """Return a duration, or the time since 1970 in UTC, as a number of nanoseconds.

    The result is a Python integer, because NumPy's 64-bit count overflows after 292 years.
    """
    if hasattr(time, "to_numpy"):  # pandas keeps nanoseconds that Python's types lack
        time = time.to_numpy()
    elif isinstance(time, datetime.datetime) and time.tzinfo:
        time = time.astimezone(datetime.UTC).replace(tzinfo=None)
    time = np.datetime64(time) if is_date(time) else np.timedelta64(time)
    coarse = time.astype(f"{time.dtype.char}8[us]")
    rest = (time - coarse).astype("m8[ns]")
    return 1000 * int(coarse.astype(np.int64)) + int(rest.astype(np.int64))


def label_text(label: Label) -> str:
    """Format a label for display. A time at midnight is shown as its date alone."""
    if is_date(label) and not getattr(label, "tzinfo", None):
        days, rest = divmod(_nanoseconds(label), _NANOSECONDS_PER_DAY)
        return str(label if rest else np.datetime64(days, "D"))
    return str(label)


def _shown(label: Label) -> str:
    return label_text(label) if is_date(label) else repr(label)


def _kind(label: Label) -> str:
    if isinstance(label, _DATES + _DURATIONS):
        return "date" if is_date(label) else "duration"
    if isinstance(label, numbers.Number | np.bool_):
        return "number"
    return "text" if isinstance(label, str) else "other"


def _loose_key(label: Label) -> Hashable:
    """Return a key that is equal for labels that are probably the same but written differently.

    It ignores case, accents, spacing, leading zeros and the last digits of a float.
    """
    if isinstance(label, str):
        letters = unicodedata.normalize("NFKD", label).casefold()
        plain = re.sub("[\u0300-\u036f\u200b\ufeff]", "", letters)  # accents, invisible marks
        return re.sub(r"^0*(\d+)(\.0+)?$", r"\1", " ".join(plain.replace("_", " ").split()))
    if isinstance(label, float | np.floating) and abs(float(label)) < 1e4:
        return float(f"{label:.6g}")
    return value_of(label)


def positions(owner: str, known: Sequence[Label], labels: Sequence[Label]) -> np.ndarray:
    """Return the position of each of `labels` among the `known` labels, or -1 if it is new.

    A new label that has another type than the known ones, or nearly matches one of them, is
    probably a mistake. It raises a `DataError` that names the `owner` of the known labels.
    """
    found = exact_positions(known, labels)
    refuse_near_misses(owner, known, (labels[i] for i in np.flatnonzero(found < 0).tolist()))
    return found


def exact_positions(known: Sequence[Label], labels: Sequence[Label]) -> np.ndarray:
    """Like `positions`, but without the checks for mistakes."""
    places = {value_of(label): place for place, label in enumerate(known)}
    return np.array([places.get(value_of(label), -1) for label in labels], np.int64)


def refuse_near_misses(owner: str, known: Sequence[Label], unseen: Iterable[Label]) -> None:
    """Raise if an `unseen` label is probably one of the `known` labels, written another way."""
    if not (len(known) and (unseen := list(unseen))):
        return
    kinds, similar = set(map(_kind, known)), {_loose_key(label): label for label in known}
    # If the known labels differ only in spelling, as the genotypes "AA" and "Aa" do, then a near
    # match is no sign of a mistake.
    spelling_matters = len(similar) < len(known)
    for label in unseen:
        if _kind(label) not in kinds:
            raise DataError(
                f"{owner} has labels such as {_shown(known[0])}, but is now given "
                f"{_shown(label)}. Give labels of the same type, not their codes."
            )
        if not spelling_matters and _loose_key(label) in similar:
            raise DataError(
                f"{owner} has no label {label!r}, but has {similar[_loose_key(label)]!r}. "
                "If they are the same, write them alike. If not, give the new one a name of its "
                "own."
            )
