"""The image of a set of vectors or matrices under an entrywise map, such as a scaled simplex."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.distributions import constraints
from ppl.distributions.arrays import ArrayInput, broadcast, last_axes, sum_last
from ppl.distributions.bijectors.base import Bijector, Compose
from ppl.distributions.constraint import Bound
from ppl.distributions.constraints import Constraint
from ppl.runtime.types import AnyArray, Shape


class Image(Constraint):
    """The values `mapping(x)` for x in `base`. Their entries lie in the interval `entries`."""

    def __init__(self, base: Constraint, mapping: Bijector, entries: Constraint) -> None:
        self.base, self.mapping, self.entries = base, mapping, entries
        self.event_dim = base.event_dim

    @property
    def bounds(self) -> tuple[Bound, Bound]:
        return self.entries.bounds

    def check(self, value: ArrayInput) -> AnyArray:
        with jax.ensure_compile_time_eval():
            inside = self.entries.check(value).all(last_axes(self.event_dim))
            return inside & self.base.check(self.mapping.inverse(value))

    def feasible_like(self, value: ArrayInput) -> AnyArray:
        with jax.ensure_compile_time_eval():
            return self.mapping.forward(self.base.feasible_like(value))

    def __str__(self) -> str:
        return f"{self.mapping!r} of values that are {self.base}"


class OntoImage(Bijector):
    """Maps unconstrained numbers onto an `Image`: first onto its base, then through its mapping."""

    def __init__(self, codomain: Image, onto_base: Bijector) -> None:
        self.codomain: Image = codomain
        self._onto_base = onto_base

    @property
    def domain(self) -> Constraint:  # type: ignore[override]
        return self._onto_base.domain

    def forward(self, x: ArrayInput) -> Array:
        return self.codomain.mapping(self._onto_base(x))

    def inverse(self, y: ArrayInput) -> Array:
        return self._onto_base.inverse(self.codomain.mapping.inverse(y))

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        log_det = log_det_of_free_entries(
            self.codomain.mapping, self.codomain.base, self._onto_base(x)
        )
        return self._onto_base.log_det_jacobian(x) + log_det

    def forward_shape(self, shape: Shape) -> Shape:
        return self._onto_base.forward_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self._onto_base.inverse_shape(shape)


def log_det_of_free_entries(bijector: Bijector, support: Constraint, x: Array) -> Array:
    """Return the log Jacobian determinant of each event, over the entries that can vary freely."""
    if isinstance(bijector, Compose):
        total = jnp.zeros(())
        for part in bijector.parts:
            total, support, x = (
                total + log_det_of_free_entries(part, support, x),
                part.image(support),
                part(x),
            )
        return total
    terms = bijector.log_det_jacobian(x)
    if not bijector.domain.event_dim:
        terms = jnp.where(_free_entries(support, x.shape), broadcast(terms, x.shape), 0)
    return sum_last(terms, support.event_dim - bijector.domain.event_dim)


def _free_entries(support: Constraint, shape: Shape) -> np.ndarray:
    """Return a mask of the entries over which the density of an event is defined.

    The other entries are determined by these, as the last entry of a simplex is.
    """
    support = constraints.elementwise(support)
    if isinstance(support, Image):
        return _free_entries(support.base, shape)
    if hasattr(support, "free_entries"):
        return support.free_entries
    if support in (constraints.lower_cholesky, constraints.positive_definite):
        return np.tri(shape[-1], dtype=bool)
    if support == constraints.corr_cholesky:
        return np.tri(shape[-1], k=-1, dtype=bool)
    event = shape[len(shape) - support.event_dim :]
    if isinstance(support, constraints.Simplex | constraints.ZeroSum):
        return np.pad(np.ones(np.subtract(event, 1), bool), (0, 1))
    return np.ones(event, bool)
