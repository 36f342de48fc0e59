"""A conditional flow that maps an observation to its posterior."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl.errors import DataError
from ppl.results.posteriors.scaling import Scaling, is_unlike
from ppl.runtime.compilation import jit

# Saved fits hold weights for this very architecture.
_LAYERS, _WIDTH = 4, 64
_CHUNK = 1024

Weights = Sequence[Any]  # the matrices and biases of a layer's network, stacked over the layers


@functools.cache
def _layer(dimension: int, features: int) -> tuple[Any, Any]:
    """A masked autoregressive layer (Papamakarios et al., 2017): its weights, and all the rest.

    The first call must come from outside any trace.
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


def _layer_with(weights: Weights, dimension: int, features: int) -> Any:
    import equinox

    template, rest = _layer(dimension, features)
    return equinox.combine(jax.tree.unflatten(jax.tree.structure(template), weights), rest)


def identity_weights(dimension: int, features: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Random weights, but for zeros at the networks' outputs, so that the flow changes nothing."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(_layer(dimension, features)[0])]
    sds = [shape[-1] ** -0.5 if len(shape) == 2 else 0.3 for shape in shapes[:-2]] + [0, 0]
    pairs = zip(sds, shapes, strict=True)
    return [rng.normal(0, sd, (_LAYERS, *shape)).astype(np.float32) for sd, shape in pairs]


def to_noise(weights: Weights, point: Any, features: Any) -> tuple[jax.Array, jax.Array]:
    """The standard normal draw behind a point, and the point's log density."""

    def step(x: Any, own: Weights) -> tuple[Any, Any]:
        layer = _layer_with(own, len(point), len(features))
        x, log_det = layer.transform_and_log_det(x, features)
        return x[::-1], log_det

    noise, log_dets = jax.lax.scan(step, point, list(weights))
    return noise, log_dets.sum() + jax.scipy.stats.norm.logpdf(noise).sum()


@jit
def _from_noise(weights: Weights, noise: Any, features: Any) -> jax.Array:
    def step(x: Any, own: Weights) -> tuple[Any, None]:
        layer = _layer_with(own, x.shape[1], len(features))
        return jax.vmap(lambda row: layer.inverse(row[::-1], features))(x), None

    return jax.lax.scan(step, jnp.asarray(noise), list(weights), reverse=True)[0]


class Estimator(NamedTuple):
    """A flow, and what surrounds it. It models what a linear regression leaves unexplained."""

    data_scaling: Scaling
    latent_scaling: Scaling
    slopes: np.ndarray  # of the scaled latents on the scaled data, and last the intercepts
    factor: np.ndarray  # the Cholesky factor of the residuals' covariance
    present: np.ndarray  # which entries of the observation it reads
    examples: np.ndarray  # some scaled simulations
    weights: Weights

    def centre(self, features: np.ndarray) -> np.ndarray:
        return features @ self.slopes[:-1] + self.slopes[-1]

    def features(self, observation: np.ndarray) -> np.ndarray:
        return self.data_scaling.forward(observation[self.present])

    def is_extrapolating(self, observation: np.ndarray) -> bool:
        distances = np.linalg.norm(self.examples - self.features(observation), axis=1)
        return is_unlike(self.examples, distances.min())

    def points(self, observation: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
        """Draws of the latents' coordinates."""
        features, dimension = self.features(observation), len(self.factor)
        template = jax.tree.leaves(_layer(dimension, len(features))[0])
        if [x.shape for x in template] != [x.shape[1:] for x in self.weights]:
            raise DataError("This fit's flow does not suit the installed FlowJAX. Fit it again.")
        noise = rng.standard_normal((-(-n // _CHUNK), _CHUNK, dimension), np.float32)
        with jax.enable_x64(False):
            parts = [_from_noise(self.weights, x, features.astype(np.float32)) for x in noise]
        white = np.concatenate([np.asarray(part, float) for part in parts])[:n]
        return self.latent_scaling.inverse(self.centre(features) + white @ self.factor.T)

    def state(self) -> dict[str, Any]:
        scalings = {name: getattr(self, name)._asdict() for name in self._fields[:2]}
        return {**self._asdict(), **scalings, "weights": list(self.weights)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Estimator":
        return cls(**{**state, **{name: Scaling(**state[name]) for name in cls._fields[:2]}})
