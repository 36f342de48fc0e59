"""Looking inside distributions that are made from others."""

from collections.abc import Iterable
from typing import TypeVar

from ppl.distributions.base import Distribution, Independent

_Part = TypeVar("_Part")


def parts_of(distribution: object, kind: type[_Part]) -> list[_Part]:
    """Return every distribution of the class `kind` within this one, which may be itself."""
    if isinstance(distribution, kind):
        return [distribution]
    inner: Iterable[object] = (
        vars(distribution).values() if isinstance(distribution, Distribution) else ()
    )
    inner = distribution if isinstance(distribution, list | tuple) else inner
    nested = (part for part in inner if isinstance(part, Distribution | list | tuple))
    return [found for part in nested for found in parts_of(part, kind)]


def unwrapped(distribution: Distribution) -> Distribution:
    """Return the distribution without any `.independent` wrappers around it."""
    while isinstance(distribution, Independent):
        distribution = distribution.base
    return distribution


def is_made_from(distribution: Distribution, kind: type) -> bool:
    """Return whether this is a `kind`, or a reshaping, transformation or limiting of one."""
    inner = distribution._wrapped
    return isinstance(distribution, kind) or (inner is not None and is_made_from(inner, kind))
