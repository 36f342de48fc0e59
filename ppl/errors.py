"""Exceptions and warnings. A message names the site, the offending value and the fix."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any


class Error(Exception):
    """The base of every error that ppl raises."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())


class ModelError(Error):
    """The model, its guide or the call that fits it contains a mistake."""


class DataError(Error):
    """The data or a file do not suit the model."""


class OtherRunError(DataError):
    """A checkpoint holds a different run from the one that was asked for."""


class StructureError(Error):
    """The engine or method does not apply to a model of this structure, though another may."""


class InferenceError(Error):
    """A run failed, or a fit cannot give the result that was asked of it.

    Attributes:
        fit: The last finite state of a failed run as a `Fit`, or None if there is none.
    """

    def __init__(self, message: str, fit: Any = None) -> None:
        super().__init__(message)
        self.fit = fit


class ConvergenceWarning(UserWarning):
    """The fit finished, but its results should not be trusted as they are."""


class DataWarning(UserWarning):
    """The data were used, but not all of them or not exactly as given."""


def suggest(name: object, known: Iterable[object]) -> str:
    """Return a sentence that offers the nearest of the `known` names, or else lists some."""
    names = [str(candidate) for candidate in known]
    nearest = difflib.get_close_matches(str(name), names, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    if not names:
        return "There are none to choose from."
    more = ", ..." if len(names) > 10 else ""
    return f"Choose from {', '.join(map(repr, names[:10]))}{more}."


def printable(text: str) -> str:
    """Spell out control characters, so that a label cannot break a line or control a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    """As `printable`, for a text of several lines."""
    return "\n".join(map(printable, text.split("\n")))


def listed(names: Sequence[str], most: int = 6) -> str:
    """Join the first few names for a message, and say how many more there are."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
