"""Reading the values that a user gives for a site whose states have names."""

from collections.abc import Sequence

import jax
import numpy as np

from ppl.distributions.arrays import is_concrete
from ppl.errors import DataError, suggest
from ppl.runtime.types import AnyArray, PyTree


def encode_states(
    name: str, states: Sequence[object], value: PyTree, by_position: bool = False
) -> AnyArray:
    """Replace the names of a site's states by their positions, and missing entries by NaN.

    Args:
        name: The site's name, for messages.
        states: The names of its states.
        value: The names or numbers that the user gave.
        by_position: Whether numbers are always positions. If not, a number that is also the name of
            a state may mean that state.
    """
    if isinstance(value, jax.Array) or not is_concrete(value):
        return value
    given = np.asarray(value)
    if given.dtype.kind in "iuf":
        return given if by_position else _from_numbers(name, states, given)
    entries = np.asarray(value, object)
    missing = np.reshape([_is_missing(entry) for entry in entries.flat], entries.shape)
    if not missing.any():
        return _from_names(name, states, given)
    codes = np.full(entries.shape, np.nan)
    codes[~missing] = encode_states(name, states, entries[~missing].tolist(), by_position)
    return codes


def _is_missing(entry: object) -> bool:
    """Whether an entry is None, or does not equal itself, as with NaN and `pandas.NA`."""
    is_equal = entry == entry
    return entry is None or not (isinstance(is_equal, bool | np.bool_) and is_equal)


def _from_names(name: str, states: Sequence[object], given: np.ndarray) -> np.ndarray:
    positions = {str(state): number for number, state in enumerate(states)}
    if given.dtype == bool:  # match by name, as True may be listed before False
        positions = {state.capitalize(): number for state, number in positions.items()}
    texts, inverse = np.unique(given.astype(str), return_inverse=True)
    for text in texts.tolist():
        if text not in positions:
            raise DataError(f"Site {name!r} has no state {text!r}. {suggest(text, states)}")
    return np.array([positions[text] for text in texts.tolist()], int)[inverse].reshape(given.shape)


def _from_numbers(name: str, states: Sequence[object], given: np.ndarray) -> np.ndarray:
    """Read numbers as positions or as the names of states, and raise if they are ambiguous."""
    named = {_as_number(state): position for position, state in enumerate(states)}
    numbers = np.unique(given[~np.isnan(given)]).tolist()
    misread = [x for x in numbers if named.get(x, x) != x]
    if not misread:
        return given
    if not all(x in range(len(states)) for x in numbers) and all(x in named for x in numbers):
        codes = np.array([named.get(x, np.nan) for x in given.ravel().tolist()])
        return codes.reshape(given.shape)
    name_as_text = repr(str(states[named[misread[0]]]))
    raise DataError(
        f"Site {name!r} has the states {', '.join(map(str, states)):.80}, so {misread[0]:g} may "
        f"mean the state named {name_as_text} or the state at position {misread[0]:g}, counting "
        f"from 0. Give the state's name as text, such as {name_as_text}."
    )


def _as_number(state: object) -> float | None:
    try:
        return None if isinstance(state, bool | np.bool_) else float(str(state))
    except (TypeError, ValueError):
        return None
