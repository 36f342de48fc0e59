"""Leaving out the data that a model never reads, before a fit is stored or sent away."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ppl.errors import DataError
from ppl.tracing.data.binding import Data
from ppl.tracing.frozen.site_inputs import input_digests
from ppl.tracing.problem import Problem

Path = tuple[Any, ...]  # an argument's name, and then keys and positions within it

_SETTINGS = (type(None), bool, int, float)  # are always kept, as predictions may come to need them
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor"
_OTHER_USES = """
    array bool call contains eq float ge getitem gt index int invert iter le len lt ne neg str
"""


class _AbsentAttribute(DataError, AttributeError):
    """An error for a model, and a plain "no" for `hasattr`."""


class Unread:
    """Stands where a part of the data was left out."""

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
    def __jax_array__(self) -> Any:  # JAX asks for this of whatever is not an array
        return self._value().__jax_array__

    def __hash__(self) -> int:
        return hash(self._value())

    def __repr__(self) -> str:
        return f"<{self._name}, not kept>"


def _passing_on(method: str) -> Callable[..., Any]:
    return lambda self, *given, **named: getattr(self._value(), method)(*given, **named)


for _use in (*_OTHER_USES.split(), *(side + x for x in _OPERATORS.split() for side in ("", "r"))):
    setattr(Unread, f"__{_use}__", _passing_on(f"__{_use}__"))


class _Spy(Unread):
    """Acts as the value, as far as it can, and notes that it was used."""

    def __init__(self, value: Any, path: Path, used: set[Path]) -> None:
        super().__init__(_name_of(path))
        self._hidden, self._path, self._used = value, path, used

    def _value(self) -> Any:
        self._used.add(self._path)
        return self._hidden


def without_unread(problems: Sequence[Problem]) -> Data:
    """The data of a model, and of its guide, with `Unread` for the parts that neither reads.

    A part is left out only if the traced programs are the same without it.
    """
    data = problems[0].data
    fitted = [input_digests(problem) for problem in problems]

    def is_same_on(other: Data) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"):
                return [input_digests(replace(x, data=other)) for x in problems] == fitted
        except Exception:  # the model may do anything with a part that it needs
            return False

    def spare(known: list[Path], doubtful: list[Path]) -> list[Path]:
        """The `known` paths, and those of the doubtful that can go along with them."""
        if not doubtful:
            return known
        used: set[Path] = set()
        spied = _replaced(data, {*known, *doubtful}, lambda path, x: _Spy(x, path, used))
        is_same = is_same_on(spied)
        if not used.isdisjoint(doubtful):
            return spare(known, [path for path in doubtful if path not in used])
        if is_same and not used:
            return known + doubtful
        half = len(doubtful) // 2
        return spare(spare(known, doubtful[:half]), doubtful[half:]) if half else known

    parts = _parts(data)
    candidates = [path for path, x in parts.items() if not isinstance(x, (*_SETTINGS, Unread))]
    return _left_out(data, set(spare([], candidates)))


def masked_like(kept: Data, data: Data) -> Data:
    """`data` without the parts that are left out of `kept`."""
    return _left_out(data, {path for path, x in _parts(kept).items() if isinstance(x, Unread)})


def _left_out(data: Data, paths: set[Path]) -> Data:
    absent = _replaced(data, paths, lambda path, _: Unread(_name_of(path)))
    return absent if paths else data


def _name_of(path: Path) -> str:
    return f"{path[0]}{''.join(f'[{key!r}]' for key in path[1:])}"


def _parts(data: Data) -> dict[Path, Any]:
    parts: dict[Path, Any] = {}
    _mapped(dict(data.arguments), (), parts.setdefault)
    return parts


def _replaced(data: Data, paths: set[Path], stand_in: Callable[[Path, Any], Any]) -> Data:
    def change(path: Path, part: Any) -> Any:
        return stand_in(path, part) if path in paths else part

    return replace(data, arguments=_mapped(dict(data.arguments), (), change))


def _mapped(value: Any, path: Path, change: Callable[[Path, Any], Any]) -> Any:
    """As `jax.tree.map_with_path`, which would sort the keys of a dict."""
    if type(value) is dict:
        return {key: _mapped(part, (*path, key), change) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(part, (*path, i), change) for i, part in enumerate(value))
    return change(path, value)
