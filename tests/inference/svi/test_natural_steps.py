"""The steps of the normal guides, as pure functions on arrays."""

import jax
import numpy as np
import pytest

from ppl.inference import guides
from ppl.inference.core.gaussians import balanced_normals
from ppl.inference.guides.steps import ControlVariate
from ppl.numerics.metrics import LowRankMetric
from ppl.runtime.compilation import jit

LATENTS = 3


@pytest.mark.parametrize("params", [0, 1])
@pytest.mark.parametrize(
    "guide", [guides.MeanField(), guides.FullRank(), guides.LowRank(2)], ids=repr
)
def test_a_compiled_step_agrees_with_numpy(guide, params):
    rng, size = np.random.default_rng(0), LATENTS + params
    metric = LowRankMetric.from_root(np.eye(size) + 0.3 * rng.normal(size=(size, size)))
    start = guide.defaults(LATENTS).covariance(metric, LATENTS)
    noise = rng.normal(size=(8, start.noise_size))

    def step(mean, arrays, metric, weights, noise, gradients, rate):
        covariance, control = type(start)(*arrays), ControlVariate(LowRankMetric(**metric), weights)
        mean, after = guide.natural_step(mean, covariance, noise, gradients, control, rate)
        return mean, *after.arrays, covariance.entropy_estimates(noise, control)

    compiled = jit(step)
    for steepness in (0.1, 100):  # the second is steep enough that every step is clipped
        gradients = steepness * rng.normal(size=(8, size))
        weights = rng.uniform(0.5, 1.5, LATENTS)
        inputs = np.ones(size), start.arrays, vars(metric), weights, noise, gradients, 0.4
        with jax.enable_x64(True):
            for in_numpy, in_jax in zip(step(*inputs), compiled(*inputs), strict=True):
                assert isinstance(in_numpy, np.ndarray)
                np.testing.assert_allclose(in_jax, in_numpy, rtol=1e-10, atol=1e-12)


def test_steps_on_a_normal_density_reach_its_mean_and_covariance():
    guide, root = guides.FullRank(), np.array([[1.0, 0, 0], [0.8, 0.5, 0], [-1, 0.3, 2]])
    target, precision = np.array([1.0, -2, 3]), np.linalg.inv(root @ root.T)
    control = ControlVariate(LowRankMetric.diagonal(np.ones(LATENTS)))
    mean, covariance = (
        np.zeros(LATENTS),
        guide.defaults(LATENTS).covariance(control.metric, LATENTS),
    )
    noise = balanced_normals(np.random.default_rng(0), 16, LATENTS)
    for _ in range(200):
        gradients = (target - mean - covariance.offsets(noise)) @ precision
        mean, covariance = guide.natural_step(mean, covariance, noise, gradients, control, 0.4)
    np.testing.assert_allclose(mean, target, atol=1e-6)
    np.testing.assert_allclose(covariance.factor, root, atol=1e-6)
