"""What every constraint can do."""

import math
from types import ModuleType
from typing import Any, TypeAlias

import jax
import numpy as np

from ppl.distributions.arrays import ArrayInput, is_concrete
from ppl.distributions.pytree import Pytree
from ppl.errors import ModelError
from ppl.runtime.types import AnyArray

# One end of a range: a number, or an array with a bound for each entry. It may be traced.
Bound: TypeAlias = AnyArray | float


class Constraint(Pytree):
    """A set of values, whose `str` reads after "must be". Its bounds may be traced."""

    event_dim: int = 0
    is_discrete: bool = False

    def check(self, value: ArrayInput) -> AnyArray:
        """Say which events of `value` are in the set. Concrete values need only NumPy."""
        raise ModelError(f"The constraint {type(self).__name__} defines no `check`.")

    def feasible_like(self, value: ArrayInput) -> AnyArray:
        """Return a point inside the set, with the shape of `value`."""
        raise ModelError(f"The constraint {type(self).__name__} defines no `feasible_like`.")

    @property
    def bounds(self) -> tuple[Any, Any]:
        """The lowest and highest that each entry can be; infinite where there is no limit."""
        return -math.inf, math.inf

    def __call__(self, value: ArrayInput) -> AnyArray:
        return self.check(value)

    def __str__(self) -> str:
        return f"in {type(self).__name__}"

    def __repr__(self) -> str:
        return f"<constraint: {self}>"

    def __eq__(self, other: object) -> bool:
        (mine, structure), (theirs, other_structure) = map(jax.tree.flatten, (self, other))
        return bool(structure == other_structure) and all(  # type: ignore[operator]
            a is b or (is_concrete(a, b) and np.array_equal(a, b))
            for a, b in zip(mine, theirs, strict=True)
        )

    def __hash__(self) -> int:
        return hash(type(self))


def filled(xp: ModuleType, point: ArrayInput, like: ArrayInput) -> AnyArray:
    return xp.broadcast_to(point, np.broadcast_shapes(np.shape(point), np.shape(like)))
