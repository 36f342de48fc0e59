"""The supports of distributions that are put together from others."""

import functools
from collections.abc import Sequence

import numpy as np

from ppl.distributions import constraints
from ppl.distributions.arrays import is_concrete, namespace
from ppl.distributions.constraint import Bound
from ppl.distributions.constraints import Constraint


def hull(supports: Sequence[Constraint], axis: int | None = None) -> Constraint:
    """The least box that holds all the supports, and all their members along a batch `axis`."""

    def extreme(side: int, name: str) -> Bound | None:
        ends = [support.bounds[side] for support in supports]
        if any(is_endless(end) for end in ends):
            return None
        xp, *ends = namespace(*ends)
        end = functools.reduce(getattr(xp, f"{name}imum"), ends)
        return end if axis is None or end.ndim < -axis else getattr(xp, name)(end, axis)

    box = kind_of(supports)(extreme(0, "min"), extreme(1, "max"))
    return constraints.independent(box, supports[0].event_dim)


def kind_of(supports: Sequence[Constraint]) -> type[constraints.Interval]:
    """The class of interval that can stand for all the supports."""
    if all(support.is_discrete for support in supports):
        return constraints.IntegerInterval
    has_atoms = any(
        support.is_discrete or isinstance(constraints.elementwise(support), constraints.WithAtoms)
        for support in supports
    )
    return constraints.WithAtoms if has_atoms else constraints.Interval


def is_endless(bound: Bound) -> bool:
    """Say whether a bound is known to be no limit at all."""
    return is_concrete(bound) and bool(np.all(np.isinf(np.asarray(bound))))
