"""Combining the supports of the distributions that a mixture or a chain is made from."""

import functools
from collections.abc import Sequence

import numpy as np

from ppl.distributions import constraints
from ppl.distributions.arrays import is_concrete, to_common_backend
from ppl.distributions.constraint import Bound
from ppl.distributions.constraints import Constraint


def bounding_box(supports: Sequence[Constraint], axis: int | None = None) -> Constraint:
    """Return the smallest interval for each entry that contains all the supports.

    Args:
        supports: Constraints with the same number of event axes.
        axis: A batch axis of the bounds, counted from the end. If it is given, the result also
            covers all the members along that axis.
    """

    def outermost(side: int, name: str) -> Bound | None:
        ends = [support.bounds[side] for support in supports]
        if any(is_unbounded(end) for end in ends):
            return None
        xp, *ends = to_common_backend(*ends)
        end = functools.reduce(getattr(xp, f"{name}imum"), ends)
        return end if axis is None or end.ndim < -axis else getattr(xp, name)(end, axis)

    box = interval_class(supports)(outermost(0, "min"), outermost(1, "max"))
    return constraints.independent(box, supports[0].event_dim)


def interval_class(supports: Sequence[Constraint]) -> type[constraints.Interval]:
    """Return the kind of interval that covers the supports: discrete, continuous or mixed."""
    if all(support.is_discrete for support in supports):
        return constraints.IntegerInterval
    has_atoms = any(
        support.is_discrete or isinstance(constraints.elementwise(support), constraints.WithAtoms)
        for support in supports
    )
    return constraints.WithAtoms if has_atoms else constraints.Interval


def is_unbounded(bound: Bound) -> bool:
    """Return whether a bound is known to be infinite in every entry."""
    return is_concrete(bound) and bool(np.all(np.isinf(np.asarray(bound))))
