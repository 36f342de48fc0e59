"""Leaving out the data that a model never reads, before a fit is saved or pickled."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from ppl.errors import DataError
from ppl.runtime.types import PyTree
from ppl.tracing.data.binding import Data
from ppl.tracing.frozen.site_inputs import input_digests
from ppl.tracing.problem import Problem

Path = tuple[Hashable, ...]  # an argument's name, and then keys and positions within it

# Arguments of these types are always kept, because a prediction may need them.
_SETTINGS = (type(None), bool, int, float)
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor"
_OTHER_USES = """
    array bool call contains eq float ge getitem gt index int invert iter le len lt ne neg str
"""


class _AbsentAttribute(DataError, AttributeError):
    """A `DataError` that is also an `AttributeError`, so that `hasattr` returns False."""


class Unread:
    """A placeholder for a part of the data that was left out.

    Any use of it raises a `DataError`.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def _value(self) -> Any:
        raise DataError(
            f"{self._name} was not stored with this fit, as the fitted model did not read it. Pass "
            "it with the new data, or give the fitted data again: ppl.load(path, model, data=data)."
        )

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        try:
            return getattr(self._value(), attribute)
        except DataError as error:
            raise _AbsentAttribute(str(error)) from None

    @property
    def __jax_array__(self) -> Any:  # JAX looks this up on anything that is not an array
        return self._value().__jax_array__

    def __hash__(self) -> int:
        return hash(self._value())

    def __repr__(self) -> str:
        return f"<{self._name}, not kept>"


def _forwarding_method(method: str) -> Callable[..., object]:
    """Make a special method that forwards to the placeholder's value."""
    return lambda self, *given, **named: getattr(self._value(), method)(*given, **named)


for _use in (*_OTHER_USES.split(), *(side + x for x in _OPERATORS.split() for side in ("", "r"))):
    setattr(Unread, f"__{_use}__", _forwarding_method(f"__{_use}__"))


class _UseRecorder(Unread):
    """A proxy that behaves like the value as far as it can, and records that it was used."""

    def __init__(self, value: object, path: Path, used: set[Path]) -> None:
        super().__init__(_name_of(path))
        self._hidden, self._path, self._used = value, path, used

    def _value(self) -> Any:
        self._used.add(self._path)
        return self._hidden


def without_unread(problems: Sequence[Problem]) -> Data:
    """Return the data with an `Unread` in place of each part that none of the problems reads.

    The problems are a model and, if it has one, its guide. A part is left out only if their traced
    programs are the same without it.
    """
    data = problems[0].data
    fitted = [input_digests(problem) for problem in problems]

    def is_same_on(other: Data) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"):
                return [input_digests(replace(x, data=other)) for x in problems] == fitted
        except Exception:  # a model that needs a missing part may raise any error
            return False

    def find_unread(known: list[Path], doubtful: list[Path]) -> list[Path]:
        """Return the `known` unread paths, and those of the `doubtful` that are unread too.

        It tries leaving out all of them at once. If the program changes and no proxy shows why, it
        tries each half in turn.
        """
        if not doubtful:
            return known
        used: set[Path] = set()
        proxied = _replaced(data, {*known, *doubtful}, lambda path, x: _UseRecorder(x, path, used))
        is_same = is_same_on(proxied)
        if not used.isdisjoint(doubtful):
            return find_unread(known, [path for path in doubtful if path not in used])
        if is_same and not used:
            return known + doubtful
        half = len(doubtful) // 2
        return find_unread(find_unread(known, doubtful[:half]), doubtful[half:]) if half else known

    parts = _parts(data)
    candidates = [path for path, x in parts.items() if not isinstance(x, (*_SETTINGS, Unread))]
    return _left_out(data, set(find_unread([], candidates)))


def masked_like(kept: Data, data: Data) -> Data:
    """Leave out of `data` the same parts that were left out of `kept`."""
    return _left_out(data, {path for path, x in _parts(kept).items() if isinstance(x, Unread)})


def _left_out(data: Data, paths: set[Path]) -> Data:
    absent = _replaced(data, paths, lambda path, _: Unread(_name_of(path)))
    return absent if paths else data


def _name_of(path: Path) -> str:
    return f"{path[0]}{''.join(f'[{key!r}]' for key in path[1:])}"


def _parts(data: Data) -> dict[Path, object]:
    parts: dict[Path, object] = {}
    _mapped(dict(data.arguments), (), parts.setdefault)
    return parts


def _replaced(data: Data, paths: set[Path], stand_in: Callable[[Path, object], object]) -> Data:
    def change(path: Path, part: object) -> object:
        return stand_in(path, part) if path in paths else part

    return replace(data, arguments=_mapped(dict(data.arguments), (), change))


def _mapped(value: PyTree, path: Path, change: Callable[[Path, object], object]) -> PyTree:
    """Like `jax.tree.map_with_path`, but it keeps the order of a dict's keys."""
    if type(value) is dict:
        return {key: _mapped(part, (*path, key), change) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(part, (*path, i), change) for i, part in enumerate(value))
    return change(path, value)
