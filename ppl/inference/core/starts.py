"""Initial points for samplers and optimisers."""

import functools
from collections.abc import Collection, Mapping
from typing import Generic, Protocol, TypeVar

import jax.numpy as jnp
import numpy as np

from ppl.distributions import Distribution, Flat, MultivariateNormal, Normal, constraints
from ppl.distributions.base import Independent
from ppl.distributions.bijectors import biject_to
from ppl.distributions.missing import Missing
from ppl.distributions.nesting import parts_of
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.errors import InferenceError, ModelError
from ppl.inference.core.reuse import once
from ppl.numerics.evaluation import Objective
from ppl.runtime.program import stage
from ppl.runtime.types import AnyArray, PyTree
from ppl.tracing.problem import Problem, Values
from ppl.tracing.unconstrained import Space

# The unconstrained values at which each prior is evaluated: dense within ±10, and sparse beyond.
_TAIL = 10 * 1.6 ** np.arange(1, 25)
_GRID = np.concatenate([-_TAIL[::-1], np.linspace(-10, 10, 41), _TAIL])
_MIDDLE = slice(len(_TAIL), -len(_TAIL))
_LARGEST_SITE = 10_000  # a larger site starts around 0, to spare the evaluations of its prior
_LARGEST_NORMAL = 200
# An equal share of the dispersed starts falls between each two neighbouring prior quantiles.
_PROBABILITIES = np.array([0.01, 0.08, 0.2, 0.35, 0.5, 0.65, 0.8, 0.92, 0.99])
# These stand in for the quantiles of a prior that has none, on the real line and elsewhere.
_DEFAULT_REAL_QUANTILES = np.array([-50, -12, -4, -1.5, 0, 1.5, 4, 12, 50])
_DEFAULT_BOUNDED_QUANTILES = np.linspace(-4, 4, len(_PROBABILITIES))
_RADIUS = 2.0
_ATTEMPTS = 100


class StartTarget(Protocol):
    """What `Starts` needs to know about a density."""

    @property
    def space(self) -> Space: ...

    def explain_non_finite(self, x: np.ndarray, params: Values | None, /) -> str:
        """Say why the log density or its gradient is not finite at `x`."""


TargetType = TypeVar("TargetType", bound=StartTarget)


def init_as_dict(init: object) -> dict[str, PyTree]:
    """Check that the `init` option is a mapping or None, and copy it."""
    if init is not None and not isinstance(init, Mapping):
        raise ModelError(f"init takes a mapping from site names to values, not {init!r:.60}.")
    return dict(init or {})


class Starts(Generic[TargetType]):
    """Random initial points in a box of unconstrained space, with the values of `init` put in.

    The box is ±2 around 0, as in Stan, but is moved and shrunk to fit an informative prior, because
    a stiff model often has spurious modes where its prior density is negligible.
    """

    def __init__(
        self, target: TargetType, init: Values | None = None, params: Values | None = None
    ) -> None:
        self.target, self.init, self.params = target, init_as_dict(init), params
        space = target.space
        self._profiles = (
            _prior_profiles(space.problem, tuple(space.shapes), params)
            if params
            else once(space.problem, _prior_profiles, tuple(space.shapes))
        )
        self.centre, self.radius = _prior_box(target.space, self._profiles)

    def draw(
        self, objective: Objective, rng: np.random.Generator
    ) -> tuple[np.ndarray, float, np.ndarray]:
        """Return a point at which the objective and its gradient are finite, and those two."""
        first = self.centre
        for attempt in range(_ATTEMPTS):
            # After a first few failures, try boxes both smaller and larger.
            factor = 1 if attempt < 10 else 10 ** rng.uniform(-1 - attempt / 10, attempt / 25)
            x = self.centre + factor * self.radius * rng.uniform(-1, 1, len(self.centre))
            x = self.target.space.with_values(x, self.init, self.params)
            first = first if attempt else x
            value, gradient = objective(x)
            if value > -np.inf:
                return x, value, gradient
            if set(self.init) >= set(self.target.space.shapes):
                break
        raise InferenceError(
            "No starting point has a finite log density and gradient. Correct the model, or give "
            "a start with init={name: value}. " + self.target.explain_non_finite(first, self.params)
        )

    def disperse(self, count: int, rng: np.random.Generator, tied: bool = False) -> np.ndarray:
        """A Latin hypercube of points over the whole range of the prior. It ignores `init`.

        If `tied`, all entries of a site lie at about one quantile. Independent entries would never
        come near a mode in which they are all high or all low.
        """
        columns = np.arange(len(self.centre))
        strata = rng.permuted(np.tile(np.arange(count)[:, None], len(columns)), axis=0)
        for part in self.target.space.slices.values() if tied else ():
            strata[:, part] = strata[:, part][:, :1]
        places = (strata + rng.random(strata.shape)) / count * (len(_PROBABILITIES) - 1)
        below = places.astype(int)
        low, high = self._quantiles[columns, below], self._quantiles[columns, below + 1]
        return low + (places - below) * (high - low)

    @functools.cached_property
    def _quantiles(self) -> np.ndarray:
        """Each coordinate's prior quantiles, with the earlier latents' coordinates held at 0."""
        space = self.target.space
        quantiles = np.empty((space.dimension, len(_PROBABILITIES)))
        for name, part in space.slices.items():
            is_real = not np.isfinite(space.problem.sites[name].bounds).any()
            if name not in self._profiles:
                quantiles[part] = _DEFAULT_REAL_QUANTILES if is_real else _DEFAULT_BOUNDED_QUANTILES
                continue
            # A coordinate that is a log or a logit is too extreme a start beyond ±10.
            cells = slice(None) if is_real else _MIDDLE
            quantiles[part] = _profile_quantiles(self._profiles[name][:, cells], _GRID[cells])
        return quantiles


def _normalized(logs: np.ndarray) -> np.ndarray:
    weights = np.exp(logs - logs.max(1, keepdims=True, initial=-1e300))
    return weights / weights.sum(1, keepdims=True)


def _profile_quantiles(profile: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """The quantiles of each row of `profile`, which is a log density on `grid`."""
    edges = np.concatenate([grid[:1], (grid[1:] + grid[:-1]) / 2, grid[-1:]])
    masses = _normalized(profile + np.log(np.diff(edges)))
    totals = masses.cumsum(1)
    cells = (totals[:, None] < _PROBABILITIES[:, None]).sum(2)
    excess = np.take_along_axis(totals, cells, 1) - _PROBABILITIES
    return edges[cells + 1] - np.diff(edges)[cells] * excess / np.take_along_axis(masses, cells, 1)


def _prior_box(space: Space, profiles: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the half-width of the box of starts, for each coordinate."""
    centre, radius = np.zeros(space.dimension), np.full(space.dimension, _RADIUS)
    for name, profile in profiles.items():
        weights = _normalized(profile[:, _MIDDLE])
        mean = weights @ _GRID[_MIDDLE]
        sd = np.sqrt(np.maximum(weights @ _GRID[_MIDDLE] ** 2 - mean**2, 0))
        centre[space.slices[name]] = np.where(np.abs(mean) > sd, mean, 0)
        radius[space.slices[name]] = np.clip(2 * sd, 0.5, _RADIUS)
    return centre, radius


def _prior_profiles(
    problem: Problem, names: Collection[str], params: Values | None = None
) -> dict[str, np.ndarray]:
    """Each site's log prior on `_GRID`, of shape (coordinate, grid point), where available."""
    space = Space(problem, names)
    others = problem.probe_values() if len(space.shapes) < len(problem.latents) else {}
    given = {name: value for name, value in others.items() if name not in space.shapes}

    def profiles(x: AnyArray) -> dict[str, AnyArray]:
        run = space.trace(x, {**given, **(params or {})}, handler=_PriorProfile)
        return {n: run[n].notes["profile"] for n in space.shapes if "profile" in run[n].notes}

    origin = np.zeros(space.dimension)
    with np.errstate(all="ignore"):  # the ends of the grid overflow most bijectors
        found = stage(profiles, origin).on_host(origin)
    return {
        name: np.where(np.isfinite(x), x.astype(float), -1e300).reshape(-1, len(_GRID))
        for name, x in found.items()
    }


def _entrywise(prior: Distribution) -> Distribution:
    """The distribution of each entry of an event, where that is known."""
    if isinstance(prior, Missing):
        return prior.stand_in
    while isinstance(prior, Independent):
        prior = prior.base
    if isinstance(prior, MultivariateNormal) and np.prod(prior.shape()) <= _LARGEST_NORMAL:
        return Normal(prior.mean, jnp.sqrt(prior.variance))
    return prior


class _PriorProfile(Handler):
    """Records the log prior of each entry of a latent on a grid of unconstrained values."""

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind != "sample":
            return forward(request)
        prior = _entrywise(request.distribution)
        if parts_of(prior, Flat) or prior.event_shape:
            return forward(request)
        if type(prior.support) is constraints.Interval and np.prod(prior.shape()) <= _LARGEST_SITE:
            bijector, shape = biject_to(prior.support), _GRID.shape + prior.shape()
            grid = np.broadcast_to(_GRID.reshape(-1, *[1] * len(prior.shape())), shape)
            profile = prior.log_density(bijector(grid)) + bijector.log_det_jacobian(grid)
            profile = jnp.moveaxis(jnp.broadcast_to(profile, shape), 0, -1)
            request = request.replace(notes={"profile": profile})
        return forward(request)
