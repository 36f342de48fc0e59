"""When two labels are the same, and when one may be a misspelling of the other."""

import datetime
import numbers
import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from ppl.errors import DataError

_DATES = (datetime.date, np.datetime64)
_DURATIONS = (datetime.timedelta, np.timedelta64)
_NANOSECONDS_A_DAY = 86_400 * 10**9


def is_date(label: Any) -> bool:
    return isinstance(label, _DATES)


def value_of(label: Any) -> Hashable:
    """What a label means, whatever its Unicode form or its resolution in time.

    Python already takes 7 and 7.0 for the same.
    """
    if isinstance(label, str):
        return unicodedata.normalize("NFC", label)
    if isinstance(label, _DATES + _DURATIONS):
        return _kind(label), _nanoseconds(label)
    return tuple(map(value_of, label)) if isinstance(label, tuple) else label


def _nanoseconds(time: Any) -> int:
    """A duration, or the time since 1970 in UTC. NumPy's own count overflows after 292 years."""
    if hasattr(time, "to_numpy"):  # pandas keeps nanoseconds that Python's types lack
        time = time.to_numpy()
    elif isinstance(time, datetime.datetime) and time.tzinfo:
        time = time.astimezone(datetime.UTC).replace(tzinfo=None)
    time = np.datetime64(time) if is_date(time) else np.timedelta64(time)
    coarse = time.astype(f"{time.dtype.char}8[us]")
    rest = (time - coarse).astype("m8[ns]")
    return 1000 * int(coarse.astype(np.int64)) + int(rest.astype(np.int64))


def label_text(label: Any) -> str:
    """A label as it is shown. Midnight is shown as its date alone."""
    if is_date(label) and not getattr(label, "tzinfo", None):
        days, rest = divmod(_nanoseconds(label), _NANOSECONDS_A_DAY)
        return str(label if rest else np.datetime64(days, "D"))
    return str(label)


def _shown(label: Any) -> str:
    return label_text(label) if is_date(label) else repr(label)


def _kind(label: Any) -> str:
    if isinstance(label, _DATES + _DURATIONS):
        return "date" if is_date(label) else "duration"
    if isinstance(label, numbers.Number | np.bool_):
        return "number"
    return "text" if isinstance(label, str) else "other"


def _roughly(label: Any) -> Hashable:
    """What is left of a label without its case, accents, spacing, padding zeros or last digits."""
    if isinstance(label, str):
        letters = unicodedata.normalize("NFKD", label).casefold()
        plain = re.sub("[\u0300-\u036f\u200b\ufeff]", "", letters)  # accents and unseen marks
        return re.sub(r"^0*(\d+)(\.0+)?$", r"\1", " ".join(plain.replace("_", " ").split()))
    if isinstance(label, float | np.floating) and abs(float(label)) < 1e4:
        return float(f"{label:.6g}")
    return value_of(label)


def positions(owner: str, known: Sequence[Any], labels: Sequence[Any]) -> np.ndarray:
    """Where each of the `labels` is among the `known` ones, or -1 if it is new.

    A label of another type, or one that nearly matches, is an error that names the `owner`.
    """
    found = exact_positions(known, labels)
    refuse_near_misses(owner, known, (labels[i] for i in np.flatnonzero(found < 0).tolist()))
    return found


def exact_positions(known: Sequence[Any], labels: Sequence[Any]) -> np.ndarray:
    """As `positions`, with no checks."""
    places = {value_of(label): place for place, label in enumerate(known)}
    return np.array([places.get(value_of(label), -1) for label in labels], np.int64)


def refuse_near_misses(owner: str, known: Sequence[Any], unseen: Iterable[Any]) -> None:
    """Refuse `unseen` labels that are more likely the `known` ones, written another way."""
    if not (len(known) and (unseen := list(unseen))):
        return
    kinds, rough = set(map(_kind, known)), {_roughly(label): label for label in known}
    # Among genotypes such as "AA" and "Aa", the spelling is what tells the labels apart.
    spelling_counts = len(rough) < len(known)
    for label in unseen:
        if _kind(label) not in kinds:
            raise DataError(
                f"{owner} has labels such as {_shown(known[0])}, but is now given "
                f"{_shown(label)}. Give labels of the same type, not their codes."
            )
        if not spelling_counts and _roughly(label) in rough:
            raise DataError(
                f"{owner} has no label {label!r}, but has {rough[_roughly(label)]!r}. If they are "
                "the same, write them alike. If not, give the new one a name of its own."
            )
