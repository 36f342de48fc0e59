"""Testing whether a guide's `log_prob` is the density of the draws that its `sample` makes.

Where `sample` is one-to-one and small, the change of variables gives the density exactly. Otherwise
the test is statistical. Any two normalised densities q and r have E_q[r / (q + r)] = E_r[q / (q +
r)], which is the identity behind bridge sampling. Its terms lie between 0 and 1, so the rate of
false alarms has a bound that holds however heavy the tails are. Stein's identity and the mean of
the score have no such bound, and cannot see a wrong constant.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

from ppl.inference.guides.base import Guide, Params
from ppl.runtime.batching import map_rows_on_host
from ppl.runtime.precision import float_type
from ppl.tracing.survey import is_trainable

_MOST_COMPARED = 500  # the most coordinates for which the Jacobian of a draw is cheap
_TOLERANCE = 0.01  # nats
_ROUNDINGS = 16  # how many rounding errors a log density may have gathered
_FALSE_ALARM_RATE = 1e-6
_MOST_SHIFTED = 4  # arrays of parameters, each of which gives one comparison
_FEWEST_DRAWS, _MOST_DRAWS, _PILOT_DRAWS = 256, 2**14, 256
_ENTRIES = 2**19  # of all the draws together, where that leaves enough of them
_MOST_TESTED = 2**16  # coordinates
_STEP = 0.6  # how far a neighbouring distribution lies from the guide, over all coordinates
_BRIDGE_TOLERANCE = 0.002  # for rounding


class _Sampler(NamedTuple):
    """A distribution, as a function of the guide's noise and the log density claimed for it."""

    sample: Callable[[jax.Array], jax.Array]
    log_prob: Callable[[jax.Array], jax.Array]


def perturbed(params: Params, rng: np.random.Generator) -> Params:
    """Move the learnt parameters off their initial values, at which a mistake may vanish."""

    def moved(leaf: np.ndarray) -> np.ndarray:
        # Smaller changes keep a large matrix well conditioned.
        size = 0.3 / np.sqrt(max(leaf.shape) or 1) if leaf.ndim > 1 else 0.3
        change = size * rng.uniform(0.5, 1, leaf.shape) * rng.choice([-1, 1], leaf.shape)
        return (np.asarray(leaf) + change).astype(leaf.dtype)

    return jax.tree.map(lambda leaf: moved(leaf) if is_trainable(leaf) else leaf, params)


def density_mismatch(guide: Guide, params: Params, dimension: int, where: str) -> str | None:
    """Describe how `log_prob` disagrees with `sample` at these parameters, if it does.

    A density that is not finite shows nothing either way. `where` names the parameters.
    """
    name, size, rng = type(guide).__name__, guide.noise_size(dimension), np.random.default_rng(0)
    advice = "It must be normalised: check its constants and the Jacobian of each transformation."
    with np.errstate(all="ignore"):
        if size == dimension <= _MOST_COMPARED:
            if pair := _disagreement_with_jacobian(_sampler(guide, params), dimension, rng):
                return (
                    f"At {where}, {name}.log_prob gives {pair[0]:.6g} at a draw to which "
                    f"{name}.sample gives the log density {pair[1]:.6g}. {advice}"
                )
        elif max(size, dimension) <= _MOST_TESTED and _fails_bridge(guide, params, dimension, rng):
            return (
                f"At {where}, {name}.log_prob is not the density of the draws of {name}.sample, by "
                f"a test that a correct guide fails less than once in a million times. {advice}"
            )
    return None


def as_traced(params: Params) -> Params:
    """Convert the learnt parameters to JAX arrays, as a guide's methods get them during the fit."""
    return jax.tree.map(lambda x: jnp.asarray(x) if is_trainable(x) else x, params)


def _sampler(guide: Guide, params: Params) -> _Sampler:
    return _Sampler(
        lambda noise: jnp.asarray(guide.sample(as_traced(params), noise)),
        lambda x: jnp.asarray(guide.log_prob(as_traced(params), x), float),
    )


def _disagreement_with_jacobian(
    guide: _Sampler, dimension: int, rng: np.random.Generator
) -> tuple[float, float] | None:
    """The claimed and the true log density at the worst of a few draws, if several are wrong."""

    def log_densities(noise: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        x = guide.sample(noise)
        claimed, gradient = jax.value_and_grad(guide.log_prob)(x)
        log_det = jnp.linalg.slogdet(jax.jacrev(guide.sample)(noise))[1]
        magnitude = jnp.abs(claimed) + jnp.abs(x * gradient).sum()  # x itself is rounded too
        return claimed, norm.logpdf(noise).sum() - log_det, magnitude

    noise = rng.normal(size=(8 if dimension <= 64 else 3, dimension))
    claimed, implied, magnitude = np.array(map_rows_on_host(log_densities, noise), float)
    excess = np.abs(claimed - implied) - _ROUNDINGS * np.finfo(float_type()).eps * magnitude
    if np.sum(excess > _TOLERANCE) < 2:
        return None
    worst = np.nanargmax(excess)
    return claimed[worst], implied[worst]


def _fails_bridge(guide: Guide, params: Params, dimension: int, rng: np.random.Generator) -> bool:
    """Whether the identity fails between the guide and any of a few distributions near it."""
    size, own = guide.noise_size(dimension), _sampler(guide, params)
    width = max(size, dimension)
    count = int(np.clip(_ENTRIES // width, _FEWEST_DRAWS, _MOST_DRAWS))
    pilot = map_rows_on_host(own.sample, rng.normal(size=(_PILOT_DRAWS, size)))
    noise = rng.standard_normal((count, width)).astype(float_type())
    low, centre, high = np.quantile(pilot, [0.16, 0.5, 0.84], axis=0).astype(float_type())
    others = [
        _normal(centre, (high - low) / 2),
        _stretched(own, centre, size),
        *(_on_first(_sampler(guide, x), size) for x in _shifted(params, rng)),
    ]
    own = _on_first(own, size)
    level = _FALSE_ALARM_RATE / (2 * len(others))  # a fit is tested before and after
    return any(_is_off_zero(_bridge_terms(own, other, noise), level) for other in others)


def _on_first(sampler: _Sampler, size: int) -> _Sampler:
    return sampler._replace(sample=lambda noise: sampler.sample(noise[:size]))


def _normal(loc: np.ndarray, scale: np.ndarray) -> _Sampler:
    """Independent normals. As their constant is known, they show a wrong one in the guide."""
    return _Sampler(
        lambda noise: loc + scale * noise[: len(loc)], lambda x: norm.logpdf(x, loc, scale).sum()
    )


def _stretched(guide: _Sampler, centre: np.ndarray, size: int) -> _Sampler:
    """A slightly wider copy of the guide, which shows a density of the wrong shape."""
    log_factor = _STEP / len(centre) ** 0.5
    factor = float(np.exp(log_factor))
    return _Sampler(
        lambda noise: centre + factor * (guide.sample(noise[:size]) - centre),
        lambda x: guide.log_prob(centre + (x - centre) / factor) - len(centre) * log_factor,
    )


def _shifted(params: Params, rng: np.random.Generator) -> Iterator[Params]:
    """The parameters with one array raised, which shows a missing term that depends on it."""
    leaves, structure = jax.tree.flatten(params)
    learnt = [i for i, leaf in enumerate(leaves) if is_trainable(leaf) and leaf.size]
    for i in rng.permutation(learnt)[:_MOST_SHIFTED]:
        raised = np.asarray(leaves[i]) + _STEP / leaves[i].size ** 0.5
        yield jax.tree.unflatten(structure, [*leaves[:i], raised, *leaves[i + 1 :]])


def _bridge_terms(q: _Sampler, r: _Sampler, noise: np.ndarray) -> np.ndarray:
    """For each row of noise, a number from -1 to 1 whose mean is 0 if both densities are right."""

    def term(noise: jax.Array) -> jax.Array:
        x, y = q.sample(noise), r.sample(noise)
        forward = jax.nn.sigmoid(r.log_prob(x) - q.log_prob(x))
        return forward - jax.nn.sigmoid(q.log_prob(y) - r.log_prob(y))

    return map_rows_on_host(term, noise).astype(float)


def _is_off_zero(terms: np.ndarray, level: float) -> bool:
    """Whether 0 lies outside the empirical Bernstein interval (Maurer and Pontil, 2009)."""
    n, log_term = len(terms), np.log(4 / level)
    radius = np.sqrt(2 * terms.var(ddof=1) * log_term / n) + 14 * log_term / (3 * (n - 1))
    return bool(abs(terms.mean()) > radius + _BRIDGE_TOLERANCE)
