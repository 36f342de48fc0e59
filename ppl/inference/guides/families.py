"""The guides that come with ppl.

Their learnt parameters are unitless shifts from the `Start`, so one learning rate suits a model in
any units. The start itself is kept among the parameters, but is not learnt.
"""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax.typing import ArrayLike

from ppl.errors import StructureError
from ppl.inference.guides import covariances
from ppl.inference.guides.base import Defaults, Guide, Params, Start
from ppl.inference.guides.covariances import Covariance
from ppl.inference.guides.steps import ControlVariate
from ppl.numerics.metrics import LowRankMetric
from ppl.runtime.limits import require_count

if TYPE_CHECKING:
    from ppl.inference.guides.couplings import Layers

_MOST_FULL_RANK = 2000  # coordinates
_MOST_FULL_RANK_PARTICLES = 256
_MOST_DENSE_FLOW = 256  # coordinates; with more, the flow's normal is diagonal
_FLOW_PARTICLES, _FLOW_RATE, _FLOW_GRADIENT_NORM = 32, 4e-3, 10.0


def _initial_location(start: Start) -> Params:
    return {"start": start, "loc": start.loc if start.metric is None else np.zeros_like(start.loc)}


def _initial_location_and_scale(start: Start) -> Params:
    return _initial_location(start) | {"scale": tuple(map(np.zeros_like, start.covariance.arrays))}


def _location(params: Params) -> np.ndarray:
    """Where the curvature is known, "loc" is a whitened shift. Otherwise it is the mean itself."""
    start, metric = params["start"], params["start"].metric
    if metric is None:
        return params["loc"]
    size = start.dimension
    latents_only = LowRankMetric(
        metric.scales[:size], metric.directions[:, :size], metric.stretches
    )
    return start.loc + latents_only.unwhiten(params["loc"])


def _covariance(params: Params) -> Covariance:
    start = params["start"]
    return start.covariance.shifted(params["scale"], is_guess=start.metric is None)


class _Normal(Guide):
    """A multivariate normal. A subclass chooses the form of its covariance in `defaults`."""

    is_verified = True

    def init(self, start: Start) -> Params:
        return _initial_location_and_scale(start)

    def sample(self, params: Params, noise: jax.Array) -> ArrayLike:
        return _location(params) + _covariance(params).offsets(noise[None])[0]

    def log_prob(self, params: Params, x: jax.Array) -> ArrayLike:
        return _covariance(params).log_density((x - _location(params))[None])[0]

    def as_normal(self, params: Params) -> tuple[ArrayLike, Covariance]:
        return _location(params), _covariance(params)

    def natural_step(
        self,
        mean: np.ndarray,
        covariance: Covariance,
        noise: np.ndarray,
        gradients: np.ndarray,
        control: ControlVariate,
        rate: float,
    ) -> tuple[np.ndarray, Covariance]:
        """Return the mean and covariance after one step. It runs in NumPy, or traced by JAX.

        Args:
            mean: The mean of the latents, followed by any unconstrained params of the model.
            covariance: The covariance of the latents.
            noise: The standard normals behind the draws, with a row for each draw.
            gradients: The gradient of the log density at each draw, in rows as long as `mean`.
            control: A quadratic approximation of the log density.
            rate: The learning rate, where 1 is a full step.
        """
        change = covariance.mean_step(noise, gradients.mean(axis=0), control.metric, rate)
        of_latents = gradients[:, : covariance.dimension]
        return mean + change, covariance.natural_step(noise, of_latents, control, rate)

    def describe(self, params: Params) -> Params:
        return {"loc": _location(params), "scale": _covariance(params).sd}


@dataclass(frozen=True)
class MeanField(_Normal):
    """Independent normals, one for each unconstrained coordinate.

    It is the cheapest family with a spread. It usually finds the means well, but understates the
    standard deviations of latents that are correlated.

    >>> from ppl.inference import guides
    >>> guides.MeanField()
    MeanField()
    """

    is_verified = True


@dataclass(frozen=True)
class FullRank(_Normal):
    """A multivariate normal with a full covariance matrix, which captures every correlation.

    Raises:
        StructureError: In `svi.fit`, if the model has over 2,000 unconstrained coordinates.

    >>> from ppl.inference import guides
    >>> guides.FullRank()
    FullRank()
    """

    is_verified = True

    def defaults(self, dimension: int) -> Defaults:
        if dimension > _MOST_FULL_RANK:
            raise StructureError(
                f"guides.FullRank() takes up to {_MOST_FULL_RANK:,} coordinates, but the model has "
                f"{dimension:,}. Use guides.LowRank(rank) or guides.MeanField()."
            )
        particles = np.clip(2 * (dimension // 4), Defaults.particles, _MOST_FULL_RANK_PARTICLES)
        return Defaults(particles=int(particles), covariance=covariances.Dense.matching)


@dataclass(frozen=True)
class LowRank(_Normal):
    """A normal whose covariance is a diagonal plus a matrix of low rank.

    It captures the strongest correlations where a full covariance would cost too much (Ong, Nott
    and Smith, 2018).

    Args:
        rank: The rank of that matrix, at least 1.

    Raises:
        ModelError: If `rank` is not a positive integer.

    >>> from ppl.inference import guides
    >>> guides.LowRank(5)
    LowRank(rank=5)
    """

    rank: int
    is_verified = True

    def __post_init__(self) -> None:
        require_count("rank", self.rank)

    def noise_size(self, dimension: int) -> int:
        return dimension + min(self.rank, dimension)

    def defaults(self, dimension: int) -> Defaults:
        return Defaults(covariance=functools.partial(covariances.LowRank.matching, rank=self.rank))


@dataclass(frozen=True)
class Flow(Guide):
    """A normalising flow, for a posterior that is curved, skewed or heavy-tailed.

    The flow transforms standard normal noise, and a normal's mean and covariance then move and
    scale the result (Rezende and Mohamed, 2015). It starts as the identity.

    >>> from ppl.inference import guides
    >>> guides.Flow()
    Flow()
    """

    is_verified = True

    def init(self, start: Start) -> Params:
        weights = _layers(start.dimension).identity(np.random.default_rng([1, 1, start.seed]))
        return _initial_location_and_scale(start) | {"flow": weights}

    def sample(self, params: Params, noise: jax.Array) -> ArrayLike:
        shaped = _layers(len(noise)).from_noise(params["flow"], noise)
        return _location(params) + _covariance(params).offsets(shaped[None])[0]

    def log_prob(self, params: Params, x: jax.Array) -> ArrayLike:
        covariance = _covariance(params)
        assert isinstance(covariance, covariances.Dense | covariances.Diagonal)  # see `defaults`
        shaped, log_det = covariance.whitened((x - _location(params))[None])
        return _layers(len(x)).log_density(params["flow"], shaped[0]) + log_det

    def defaults(self, dimension: int) -> Defaults:
        import optax

        clip = optax.clip_by_global_norm(_FLOW_GRADIENT_NORM)
        form = covariances.Dense if dimension <= _MOST_DENSE_FLOW else covariances.Diagonal
        optimizer = optax.chain(clip, optax.adam(_FLOW_RATE, b2=0.99))
        return Defaults(optimizer, _FLOW_PARTICLES, form.matching)


def _layers(dimension: int) -> "Layers":
    from ppl.inference.guides.couplings import layers_of  # FlowJAX is slow to import

    with jax.ensure_compile_time_eval():  # they are cached, so they must hold no tracers
        return layers_of(dimension)


@dataclass(frozen=True)
class Point(Guide):
    """A point mass, which `svi.fit` moves to the posterior mode.

    The mode is that of the model's own parameterisation, with no Jacobian term.

    >>> from ppl.inference import guides
    >>> guides.Point()
    Point()
    """

    is_verified = True
    is_point_mass = True

    def init(self, start: Start) -> Params:
        return _initial_location(start)

    def sample(self, params: Params, noise: jax.Array) -> ArrayLike:
        return _location(params)

    def log_prob(self, params: Params, x: jax.Array) -> ArrayLike:
        return 0.0

    def noise_size(self, dimension: int) -> int:
        return 0

    def describe(self, params: Params) -> Params:
        return {"loc": _location(params)}
