"""The base class of bijectors, and bijectors that are made from others."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.distributions import constraints
from ppl.distributions.arrays import ArrayInput, as_float, describe, sum_last
from ppl.distributions.constraints import Constraint
from ppl.distributions.pytree import Pytree
from ppl.errors import ModelError
from ppl.runtime.types import AnyArray, Shape


class Bijector(Pytree):
    """The base class of bijectors, which are differentiable, invertible maps.

    A subclass defines `forward`, `inverse` and `log_det_jacobian`. Calling a bijector applies
    `forward`.

    Attributes:
        domain: The constraint on the input. By default it is the real line.
        codomain: The constraint on the output, with the same default.

    >>> from ppl.distributions import bijectors
    >>> float(bijectors.Affine(1.0, 2.0)(3.0))
    7.0
    """

    domain: Constraint = constraints.real
    codomain: Constraint = constraints.real

    def forward(self, x: ArrayInput) -> Array:
        """Apply the map.

        Args:
            x: Points of the domain.

        Returns:
            The corresponding points of the codomain.

        Raises:
            ModelError: If the subclass does not define this method.
        """
        raise self._undefined("forward")

    def inverse(self, y: ArrayInput) -> Array:
        """Apply the inverse map.

        Args:
            y: Points of the codomain.

        Returns:
            The corresponding points of the domain.

        Raises:
            ModelError: If the subclass does not define this method.
        """
        raise self._undefined("inverse")

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        """Compute the log of the absolute determinant of the Jacobian of `forward`.

        Args:
            x: Points of the domain.

        Returns:
            One number for each event of `x`.

        Raises:
            ModelError: If the subclass does not define this method.
        """
        raise self._undefined("log_det_jacobian")

    def forward_shape(self, shape: Shape) -> Shape:
        """Work out the shape of the result of `forward`.

        Args:
            shape: The shape of its argument.

        Returns:
            The shape of its result. By default it is the same.
        """
        return tuple(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        """Work out the shape of the result of `inverse`.

        Args:
            shape: The shape of its argument.

        Returns:
            The shape of its result. By default it is the same.
        """
        return tuple(shape)

    @property
    def increasing(self) -> AnyArray | bool:
        """For a map of single numbers, whether it is increasing. A transformed CDF needs this."""
        raise self._undefined("increasing")

    def image(self, support: Constraint) -> Constraint:
        """Work out the set onto which `forward` maps a given set.

        Args:
            support: A constraint, such as the support of a distribution.

        Returns:
            The constraint that the mapped values satisfy.

        Raises:
            ModelError: If the bijector cannot transform that set.
        """
        if constraints.elementwise(support) != constraints.elementwise(self.domain):
            raise ModelError(
                f"{self!r} maps values that are {self.domain}, but these are {support}."
            )
        return constraints.independent(self.codomain, support.event_dim - self.domain.event_dim)

    def __call__(self, x: ArrayInput) -> Array:
        return self.forward(x)

    def __repr__(self) -> str:
        shown = (describe(value) for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({', '.join(shown)})"

    def _undefined(self, what: str) -> ModelError:
        return ModelError(f"The bijector {type(self).__name__} defines no `{what}`.")


class Identity(Bijector):
    """The identity map, y = x.

    >>> from ppl.distributions import bijectors
    >>> float(bijectors.Identity()(3.0))
    3.0
    """

    increasing = True

    def forward(self, x: ArrayInput) -> Array:
        return as_float(x)

    def inverse(self, y: ArrayInput) -> Array:
        return as_float(y)

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        return jnp.zeros(np.shape(x))

    def image(self, support: Constraint) -> Constraint:
        return support


class Compose(Bijector):
    """A chain of bijectors.

    Args:
        parts: One or more bijectors, which are applied in the order given.

    Raises:
        ModelError: If `parts` is empty, or holds anything other than bijectors.

    >>> from ppl.distributions.bijectors import Affine, Compose, Exp
    >>> float(Compose([Exp(), Affine(1.0, 2.0)])(0.0))
    3.0
    """

    def __init__(self, parts: Sequence[Bijector]) -> None:
        self.parts = tuple(parts)
        if not self.parts or not all(isinstance(part, Bijector) for part in self.parts):
            raise ModelError(f"Expected one or more bijectors, but got {parts!r}.")

    @property
    def domain(self) -> Constraint:  # type: ignore[override]
        needed = 0
        for part in reversed(self.parts):
            needed = part.domain.event_dim + max(needed - part.codomain.event_dim, 0)
        first = self.parts[0].domain
        return constraints.independent(first, needed - first.event_dim)

    @property
    def codomain(self) -> Constraint:  # type: ignore[override]
        return self.image(self.domain)

    @property
    def increasing(self) -> AnyArray | bool:
        increasing: AnyArray | bool = True
        for part in self.parts:
            increasing = increasing == part.increasing
        return increasing

    def forward(self, x: ArrayInput) -> Array:
        y = self.parts[0].forward(x)
        for part in self.parts[1:]:
            y = part.forward(y)
        return y

    def inverse(self, y: ArrayInput) -> Array:
        x = self.parts[-1].inverse(y)
        for part in reversed(self.parts[:-1]):
            x = part.inverse(x)
        return x

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        total, event_dim = jnp.zeros(()), self.domain.event_dim
        for part in self.parts:
            extra_axes = event_dim - part.domain.event_dim
            total = total + sum_last(part.log_det_jacobian(x), extra_axes)
            x, event_dim = part.forward(x), extra_axes + part.codomain.event_dim
        return total

    def forward_shape(self, shape: Shape) -> Shape:
        for part in self.parts:
            shape = part.forward_shape(shape)
        return shape

    def inverse_shape(self, shape: Shape) -> Shape:
        for part in reversed(self.parts):
            shape = part.inverse_shape(shape)
        return shape

    def image(self, support: Constraint) -> Constraint:
        for part in self.parts:
            support = part.image(support)
        return support


class Independent(Compose):
    """A bijector that treats `axes` more trailing axes as one event, and sums its Jacobian."""

    def __init__(self, base: Bijector, axes: int) -> None:
        super().__init__([base])
        self.axes = axes

    @property
    def domain(self) -> Constraint:  # type: ignore[override]
        return constraints.independent(self.parts[0].domain, self.axes)

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        return sum_last(self.parts[0].log_det_jacobian(x), self.axes)
