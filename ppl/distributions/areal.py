"""Priors for effects on a map, under which neighbouring areas are alike."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.distributions import constraints, linalg, special
from ppl.distributions.adjacency import read_graph, zero_sum_by_part
from ppl.distributions.arrays import ArrayInput, as_float, float_dtype, to_common_backend
from ppl.distributions.base import Distribution
from ppl.distributions.normal import NORMAL_ENTROPY
from ppl.distributions.sparse_sums import SparseSum, Triangle, constant
from ppl.runtime.types import AnyArray, Shape

_LARGEST_EIGENBASIS = 2500  # areas, beyond which a sparse solve is faster than a dense product


class _Areal(Distribution):
    """A centred normal vector with an entry for each area, which is `scale` times a standard one.

    A subclass describes the standard vector.
    """

    reparameterised = True
    scale: AnyArray

    def __init__(self, edges: ArrayInput, size: int, **parameters: ArrayInput) -> None:
        self.graph = read_graph(type(self).__name__, edges, size)
        super().__init__((), self.graph.size, **parameters)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.real_vector

    @property
    def _dimension(self) -> int:
        """The dimension of the support."""
        return self.graph.size

    def _standard_draw(self, key: Array, shape: Shape) -> Array:
        raise NotImplementedError

    def _standard_variance(self) -> Array:
        raise NotImplementedError

    def _standard_form(self, x: Array) -> tuple[Array, Array | float]:
        """Return xᵀ P x and log det P, where P is the precision of the standard vector."""
        raise NotImplementedError

    def _intrinsic_draw(self, key: Array, shape: Shape) -> Array:
        """Draw from the ICAR distribution with a scale of 1."""
        draws = self.graph.anchored.colour(np.ones(1), jax.random.normal(key, shape))
        for _ in range(2):  # the second pass removes the rounding error of a large mean
            draws -= self.graph.part_means(draws)
        return draws * constant(self.graph.scaling**-0.5)

    @property
    def _entry_scale(self) -> Array:
        return special.if_positive(as_float(self.scale))[..., None]

    def draw(self, key: Array, shape: Shape) -> Array:
        return self._entry_scale * self._standard_draw(key, shape + self.event_shape)

    def log_density(self, value: AnyArray) -> Array:
        (distance, log_det), scale = self._standard_form(as_float(value)), as_float(self.scale)
        normaliser = self._dimension * (jnp.log(scale) + special.LOG_SQRT_2PI) - 0.5 * log_det
        return -0.5 * distance / scale**2 - normaliser

    @property
    def mean(self) -> Array:
        return self._per_entry(0.0)

    @property
    def variance(self) -> Array:
        return self._per_entry(self._entry_scale**2 * self._standard_variance())

    def entropy(self) -> Array:
        _, log_det = self._standard_form(jnp.zeros(self.event_shape))
        each = jnp.log(as_float(self.scale)) + NORMAL_ENTROPY
        return self._per_event(self._dimension * each - 0.5 * log_det)


class ICAR(_Areal):
    """The intrinsic conditional autoregression, in which an area is near its neighbours' mean.

    The entries sum to zero in each connected part of the map, and each part is scaled so that the
    geometric mean of its variances is `scale²`. An area with no neighbours is an independent
    Normal(0, scale). These are the rules of Freni-Sterrantino, Ventrucci and Rue (2018).

    Args:
        edges: The pairs of neighbours, of shape (E, 2), with areas counted from 0. A pair that is
            repeated, in either order, counts once.
        size: The number of areas.
        scale: The typical standard deviation of an entry, which must be positive.

    Raises:
        ModelError: If `edges` has another shape or is traced, or a row is not two different areas.

    >>> from ppl import distributions as dist
    >>> [round(x, 2) for x in dist.ICAR([[0, 1], [1, 2]], 4, 1.0).variance.tolist()]
    [1.36, 0.54, 1.36, 1.0]
    """

    arg_constraints = {"scale": constraints.positive}

    def __init__(self, edges: ArrayInput, size: int, scale: ArrayInput) -> None:
        super().__init__(edges, size, scale=scale)

    @property
    def support(self) -> constraints.Constraint:
        return zero_sum_by_part(self.graph)

    @property
    def _dimension(self) -> int:
        return self.graph.rank

    def _standard_draw(self, key: Array, shape: Shape) -> Array:
        return self._intrinsic_draw(key, shape)

    def _standard_variance(self) -> Array:
        return constant(self.graph.variances)

    def _standard_form(self, x: Array) -> tuple[Array, float]:
        return self.graph.difference_form(x, scaled=True), self.graph.log_det


class CAR(_Areal):
    """The proper conditional autoregression, with precision `(D - correlation * W) / scale²`.

    W is the adjacency matrix, and D holds the numbers of neighbours. Given the others, an area with
    d neighbours is normal, with `correlation` times their mean as its mean, and with variance
    `scale² / d`. An area with no neighbours is an independent Normal(0, scale).

    Args:
        edges: The pairs of neighbours, of shape (E, 2), with areas counted from 0. A pair that is
            repeated, in either order, counts once.
        size: The number of areas.
        scale: The positive conditional standard deviation of an area with one neighbour.
        correlation: The strength of the dependence, strictly between -1 and 1. Neighbours are
            strongly correlated only if it is close to 1.

    Raises:
        ModelError: If `edges` has another shape or is traced, or a row is not two different areas.

    >>> from ppl import distributions as dist
    >>> [round(x, 2) for x in dist.CAR([[0, 1]], 3, 1.0, 0.5).variance.tolist()]
    [1.33, 1.33, 1.0]
    """

    arg_constraints = {
        "scale": constraints.positive,
        "correlation": constraints.open_interval(-1, 1),
    }
    correlation: AnyArray

    def __init__(
        self, edges: ArrayInput, size: int, scale: ArrayInput, correlation: ArrayInput
    ) -> None:
        super().__init__(edges, size, scale=scale, correlation=correlation)

    @property
    def _matrices(self) -> SparseSum:
        """The precisions at a correlation of 0 and of 1, between which it is linear."""
        structure = self.graph.structure()
        return SparseSum.of(Triangle.of_diagonal(structure.diagonal), structure)

    @property
    def _weights(self) -> AnyArray:
        xp, correlation = to_common_backend(self.correlation)
        correlation = xp.where(abs(correlation) < 1, correlation, np.nan)
        return xp.stack([1 - correlation, correlation], -1)

    def _standard_draw(self, key: Array, shape: Shape) -> Array:
        return self._matrices.colour(self._weights, jax.random.normal(key, shape))

    def _standard_variance(self) -> Array:
        return self._matrices.inverse_diagonal(self._weights)

    def _standard_form(self, x: Array) -> tuple[Array, Array]:
        matrices, correlation = self._matrices, as_float(self.correlation)
        apart, together = matrices.matrices[0].quadratic_form(x), self.graph.difference_form(x)
        return (1 - correlation) * apart + correlation * together, matrices.log_det(self._weights)


class BYM2(_Areal):
    """The sum of a spatial and an independent effect for each area (Riebler et al., 2016).

    The value is `scale * (sqrt(spatial_share) * u + sqrt(1 - spatial_share) * v)`, where u is an
    `ICAR` with a scale of 1, and v is standard normal. Its precision is dense, so its density costs
    more than an `ICAR`'s: a dense product for up to 2,500 areas, and a sparse factorisation beyond.

    Args:
        edges: The pairs of neighbours, of shape (E, 2), with areas counted from 0. A pair that is
            repeated, in either order, counts once.
        size: The number of areas.
        scale: The typical standard deviation of an entry, which must be positive.
        spatial_share: The fraction of the variance that is spatial, at least 0 and less than 1.

    Raises:
        ModelError: If `edges` has another shape or is traced, or a row is not two different areas.

    >>> from ppl import distributions as dist
    >>> [round(x, 2) for x in dist.BYM2([[0, 1], [1, 2]], 4, 1.0, 0.5).variance.tolist()]
    [1.18, 0.77, 1.18, 1.0]
    """

    arg_constraints = {
        "scale": constraints.positive,
        "spatial_share": constraints.Interval(0, 1, open_high=True),
    }
    spatial_share: AnyArray

    def __init__(
        self, edges: ArrayInput, size: int, scale: ArrayInput, spatial_share: ArrayInput
    ) -> None:
        super().__init__(edges, size, scale=scale, spatial_share=spatial_share)

    @property
    def _share(self) -> Array:
        share = as_float(self.spatial_share)
        return special.nan_unless((share >= 0) & (share <= 1), share)

    def _standard_draw(self, key: Array, shape: Shape) -> Array:
        share, (spatial_key, own_key) = self._share[..., None], jax.random.split(key)
        spatial, own = self._intrinsic_draw(spatial_key, shape), jax.random.normal(own_key, shape)
        return jnp.sqrt(share) * spatial + jnp.sqrt(1 - share) * own

    def _standard_variance(self) -> Array:
        share = self._share[..., None]
        return 1 - share + share * constant(self.graph.variances)

    def _standard_form(self, x: Array) -> tuple[Array, Array]:
        if self.graph.size > _LARGEST_EIGENBASIS:
            return self._form_by_sparse_solve(x)
        spatial, vectors = map(constant, self.graph.covariance_spectrum)
        share = self._share[..., None]
        variances = 1 - share + share * spatial
        return (linalg.matmul(x, vectors) ** 2 / variances).sum(-1), -jnp.log(variances).sum(-1)

    def _form_by_sparse_solve(self, x: Array) -> tuple[Array, Array]:
        # With R the scaled structure and s the share, the precision is R ((1 - s) R + s I)⁻¹ for
        # vectors that sum to zero in each part, and 1 / (1 - s) for the parts' means.
        graph, structure = self.graph, self.graph.structure(scaled=True)
        matrices = SparseSum.of(structure, Triangle.of_diagonal(np.ones(graph.size)))
        # R is singular, so the share must not be lost in rounding when it is added to R.
        least = float(100 * np.finfo(float_dtype()).eps * structure.diagonal.max())
        share, means = jnp.maximum(self._share, least), graph.part_means(x)
        centred = x - means
        solved, log_det = matrices.solve_with_log_det(jnp.stack([1 - share, share], -1), centred)
        distance = graph.difference_form(centred, solved, scaled=True)
        of_means = (graph.size - graph.rank) * (jnp.log(share) - jnp.log1p(-share))
        return distance + (means**2).sum(-1) / (1 - share), graph.log_det - log_det + of_means
