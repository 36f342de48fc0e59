"""The bijector protocol, and bijectors made of others."""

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
    """An invertible map from `domain` onto `codomain`.

    A subclass gives those two, `forward`, `inverse` and `log_det_jacobian`.

    >>> from ppl.distributions import bijectors
    >>> float(bijectors.Affine(1.0, 2.0)(3.0))
    7.0
    """

    domain: Constraint = constraints.real
    codomain: Constraint = constraints.real

    def forward(self, x: ArrayInput) -> Array:
        """Map a point of the domain into the codomain."""
        raise self._undefined("forward")

    def inverse(self, y: ArrayInput) -> Array:
        """Map a point of the codomain back."""
        raise self._undefined("inverse")

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        """log |det ∂forward/∂x|, one number for each event of `x`."""
        raise self._undefined("log_det_jacobian")

    def forward_shape(self, shape: Shape) -> Shape:
        """The shape that `forward` makes of this one."""
        return tuple(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        """The shape that `inverse` makes of this one."""
        return tuple(shape)

    @property
    def increasing(self) -> AnyArray | bool:
        """Where a scalar map rises rather than falls."""
        raise self._undefined("increasing")

    def image(self, support: Constraint) -> Constraint:
        """The set onto which `support` is mapped."""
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
    """y = x.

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
        rising: AnyArray | bool = True
        for part in self.parts:
            rising = rising == part.increasing
        return rising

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
            spare = event_dim - part.domain.event_dim
            total = total + sum_last(part.log_det_jacobian(x), spare)
            x, event_dim = part.forward(x), spare + part.codomain.event_dim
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
    """A bijector whose event takes in `axes` more trailing axes."""

    def __init__(self, base: Bijector, axes: int) -> None:
        super().__init__([base])
        self.axes = axes

    @property
    def domain(self) -> Constraint:  # type: ignore[override]
        return constraints.independent(self.parts[0].domain, self.axes)

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        return sum_last(self.parts[0].log_det_jacobian(x), self.axes)
