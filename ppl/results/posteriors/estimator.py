"""The conditional normalising flow of neural posterior estimation (NPE).

Given an observation, it turns standard normal noise into draws from the posterior.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl.errors import DataError
from ppl.results.posteriors.scaling import Scaling, is_unlike
from ppl.runtime.compilation import jit
from ppl.runtime.types import AnyArray, PyTree

# Saved fits hold weights for exactly this architecture, so it must not change.
_LAYERS, _WIDTH = 4, 64
_CHUNK = 1024  # Draws are made this many at a time, so that any number needs only one compilation.

# The matrices and biases of a layer's network, each stacked over the layers.
Weights = Sequence[AnyArray]


@functools.cache
def _layer(dimension: int, features: int) -> tuple[PyTree, PyTree]:
    """Build a masked autoregressive layer (Papamakarios et al., 2017) to use as a template.

    The result is cached, so the first call must be made outside any JAX trace.

    Returns:
        The layer split into two pytrees: its trainable arrays, and everything else.
    """
    import equinox
    from flowjax.bijections import MaskedAutoregressive

    from ppl.results.posteriors.splines import ShiftedSpline

    with jax.enable_x64(False):
        layer = MaskedAutoregressive(
            jax.random.key(0),
            transformer=ShiftedSpline(),
            dim=dimension,
            cond_dim=features,
            nn_width=max(_WIDTH, 4 * dimension),
            nn_depth=2,
            nn_activation=jax.nn.silu,
        )
    return equinox.partition(layer, equinox.is_inexact_array)


def _layer_with(weights: Weights, dimension: int, features: int) -> PyTree:
    """Return the template layer with the weights of one layer put into it."""
    import equinox

    template, rest = _layer(dimension, features)
    return equinox.combine(jax.tree.unflatten(jax.tree.structure(template), weights), rest)


def identity_weights(dimension: int, features: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return random initial weights whose output layers are zero, so the flow is the identity."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(_layer(dimension, features)[0])]
    sds = [shape[-1] ** -0.5 if len(shape) == 2 else 0.3 for shape in shapes[:-2]] + [0, 0]
    pairs = zip(sds, shapes, strict=True)
    return [rng.normal(0, sd, (_LAYERS, *shape)).astype(np.float32) for sd, shape in pairs]


def to_noise(weights: Weights, point: AnyArray, features: AnyArray) -> tuple[jax.Array, jax.Array]:
    """Return the standard normal noise that the flow maps to a point, and its log density there."""

    def step(x: jax.Array, layer_weights: Weights) -> tuple[jax.Array, jax.Array]:
        layer = _layer_with(layer_weights, len(point), len(features))
        x, log_det = layer.transform_and_log_det(x, features)
        return x[::-1], log_det

    noise, log_dets = jax.lax.scan(step, jnp.asarray(point), list(weights))
    return noise, log_dets.sum() + jax.scipy.stats.norm.logpdf(noise).sum()


@jit
def _from_noise(weights: Weights, noise: AnyArray, features: AnyArray) -> jax.Array:
    """Map rows of standard normal noise to points. It is the inverse of `to_noise`."""

    def step(x: jax.Array, layer_weights: Weights) -> tuple[jax.Array, None]:
        layer = _layer_with(layer_weights, x.shape[1], len(features))
        return jax.vmap(lambda row: layer.inverse(row[::-1], features))(x), None

    return jax.lax.scan(step, jnp.asarray(noise), list(weights), reverse=True)[0]


class Estimator(NamedTuple):
    """A trained flow, with the transformations that come before and after it.

    The data and the latents are standardised, and the latents are regressed linearly on the data.
    The flow models the whitened residuals of that regression.
    """

    data_scaling: Scaling
    latent_scaling: Scaling
    slopes: np.ndarray  # the regression's coefficients, with the intercepts in the last row
    factor: np.ndarray  # the Cholesky factor of the residuals' covariance
    present: np.ndarray  # True for the entries of the observation that are not missing
    examples: np.ndarray  # some standardised simulations, for detecting extrapolation
    weights: Weights

    def centre(self, features: np.ndarray) -> np.ndarray:
        """Return the regression's prediction of the standardised latents."""
        return features @ self.slopes[:-1] + self.slopes[-1]

    def features(self, observation: np.ndarray) -> np.ndarray:
        """Return the standardised entries of an observation, without the missing ones."""
        return self.data_scaling.forward(observation[self.present])

    def is_extrapolating(self, observation: np.ndarray) -> bool:
        """Return whether the observation is far from all of the stored simulations."""
        distances = np.linalg.norm(self.examples - self.features(observation), axis=1)
        return is_unlike(self.examples, distances.min())

    def points(self, observation: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
        """Return `n` draws of the unconstrained latents given an observation, one in each row."""
        features, dimension = self.features(observation), len(self.factor)
        template = jax.tree.leaves(_layer(dimension, len(features))[0])
        if [x.shape for x in template] != [x.shape[1:] for x in self.weights]:
            raise DataError("This fit's flow does not suit the installed FlowJAX. Fit it again.")
        noise = rng.standard_normal((-(-n // _CHUNK), _CHUNK, dimension), np.float32)
        with jax.enable_x64(False):
            parts = [_from_noise(self.weights, x, features.astype(np.float32)) for x in noise]
        residuals = np.concatenate([np.asarray(part, float) for part in parts])[:n]
        return self.latent_scaling.inverse(self.centre(features) + residuals @ self.factor.T)

    def state(self) -> dict[str, object]:
        scalings = {name: getattr(self, name)._asdict() for name in self._fields[:2]}
        return {**self._asdict(), **scalings, "weights": list(self.weights)}

    @classmethod
    def from_state(cls, state: Mapping[str, PyTree]) -> "Estimator":
        return cls(**{**state, **{name: Scaling(**state[name]) for name in cls._fields[:2]}})
