"""The base class of constraints."""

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
    """A set of values, such as the support of a distribution or the range of a parameter.

    Its bounds may depend on latents. Its `str` completes the phrase "must be" in messages. A
    subclass defines `check` and `feasible_like`. To serve as the support of a latent, it also needs
    an attribute `bijector`, which maps unconstrained numbers onto the set.

    Attributes:
        event_dim: The number of axes of one member of the set: 0 for numbers, 1 for vectors and 2
            for matrices.
        is_discrete: Whether the set contains only integers.

    >>> from ppl.distributions import constraints
    >>> constraints.simplex.event_dim, str(constraints.simplex)
    (1, 'non-negative and sum to 1')
    """

    event_dim: int = 0
    is_discrete: bool = False

    def check(self, value: ArrayInput) -> AnyArray:
        """Test which events are in the set. Calling the constraint does the same.

        Args:
            value: An array whose last `event_dim` axes make up one event.

        Returns:
            A boolean for each event. If nothing is traced, the test usually runs in NumPy.

        Raises:
            ModelError: If the subclass does not define this method.
        """
        raise ModelError(f"The constraint {type(self).__name__} defines no `check`.")

    def feasible_like(self, value: ArrayInput) -> AnyArray:
        """Return an arbitrary value that is in the set, for use as a placeholder.

        Args:
            value: An array, of which only the shape is used.

        Returns:
            An array of that shape, broadcast with the bounds of the set.

        Raises:
            ModelError: If the subclass does not define this method.
        """
        raise ModelError(f"The constraint {type(self).__name__} defines no `feasible_like`.")

    @property
    def bounds(self) -> tuple[Any, Any]:
        """The lower and upper bound of each entry, which are infinite where there is none."""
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


def broadcast_like(xp: ModuleType, point: ArrayInput, like: ArrayInput) -> AnyArray:
    """Broadcast `point` against the shape of `like`, using the array library `xp`."""
    return xp.broadcast_to(point, np.broadcast_shapes(np.shape(point), np.shape(like)))
