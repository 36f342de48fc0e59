"""A model's density with its field integrated out, or else in the field's standard coordinates."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ppl.numerics.backend import namespace
from ppl.runtime.program import stage
from ppl.runtime.types import AnyArray
from ppl.structure.fields.field import Conditional, Field, Sites
from ppl.tracing.unconstrained import Space


class FieldDensity:
    """The posterior on a vector of the hyperparameters, followed by the field's coordinates.

    An exact field has no coordinates: it is integrated out, and `restore` draws it. Otherwise this
    is the model's own density after a change of variables. So it is right for any `weights`, and
    only the ease of sampling it depends on them.

    Attributes:
        original: The model's own coordinates.
        model_density: The model's log density on those.
        hyperparameters: The layout of the first part of the vector.
        dimension: The length of the vector.
        noise_size: How many standard normals `restore` takes.
    """

    def __init__(
        self, field: Field, original: Space, log_density: Callable[[jax.Array], jax.Array]
    ) -> None:
        self.field, self.original, self.model_density = field, original, log_density
        self.hyperparameters = Space(original.problem, field.hyperparameters)
        self.noise_size = field.size if field.is_exact else 0
        self.dimension = self.hyperparameters.dimension + field.size - self.noise_size
        example = np.zeros(self.hyperparameters.dimension)
        self._factors = stage(lambda x: field.factors(self.hyperparameters.split(x)), example)

    def log_density(self, x: jax.Array, weights: AnyArray) -> jax.Array:
        given, coordinates = self._split(x, np.zeros(self.noise_size))
        conditional = self.field.given(self.field.factors(given), weights)
        sites = conditional.sites(conditional.variables(coordinates))
        if self.field.is_exact:
            # At its mean the field's gradient is zero, so the mean's derivative adds nothing.
            at_mean = self.model_density(self._join(given | jax.lax.stop_gradient(sites)))
            return at_mean + conditional.log_jacobian()
        spare = conditional.spare_log_density(coordinates[:, 0])
        return self.model_density(self._join(given | sites)) + conditional.log_jacobian() + spare

    def restore(self, x: jax.Array, noise: jax.Array, weights: AnyArray) -> jax.Array:
        """Return the model's own coordinates."""
        given, coordinates = self._split(x, noise)
        conditional = self.field.given(self.field.factors(given), weights)
        return self._join(given | conditional.sites(conditional.variables(coordinates)))

    def conditional(self, x: np.ndarray, weights: np.ndarray) -> Conditional:
        """The field's approximation in NumPy, at the hyperparameters with which `x` begins."""
        return self.field.given(self._factors.on_host(x[: self.hyperparameters.dimension]), weights)

    def convert(self, point: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The vector that corresponds to a point in the model's own coordinates."""
        sites = self.original.split(point)
        x = np.concatenate([sites[name].ravel() for name in self.hyperparameters.shapes])
        if self.field.is_exact:
            return x
        return np.append(x, self.conditional(x, weights).coordinates(sites))

    def point_at(self, x: np.ndarray, sites: Sites) -> np.ndarray:
        """The model's own coordinates, given the field and the hyperparameters that begin `x`."""
        given = self.hyperparameters.split(x[: self.hyperparameters.dimension])
        return np.asarray(self._join({**given, **sites}))

    def _split(self, x: jax.Array, noise: AnyArray) -> tuple[dict[str, jax.Array], jax.Array]:
        count = self.hyperparameters.dimension
        coordinates = jnp.asarray(noise) if self.field.is_exact else x[count:]
        return self.hyperparameters.split(x[:count]), coordinates[:, None]

    def _join(self, sites: Sites) -> jax.Array:
        return namespace(sites).concatenate([sites[name].ravel() for name in self.original.shapes])
