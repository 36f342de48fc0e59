"""The mathematics of warm-up gives the same answers in NumPy and under `jax.jit`."""

import jax
import numpy as np
import pytest

from ppl.inference import mcmc
from ppl.inference.mcmc.adaptation import chees
from ppl.inference.mcmc.adaptation import window as windows
from ppl.inference.mcmc.adaptation.base import Decision
from ppl.inference.mcmc.adaptation.window import Parameters, Window
from ppl.inference.mcmc.kernels.transition import STATS, Transitions
from ppl.numerics.metrics import LowRankMetric, most_directions, stack_metrics, unstack_metrics

pytestmark = pytest.mark.usefixtures("x64")
CHAINS, DRAWS = 3, 16


def correlated_window(dimension):
    """Independent draws of a normal with one long direction. The last chain never moves."""
    rng, root = np.random.default_rng(0), np.eye(dimension) + 20 / dimension
    z = rng.normal(size=(CHAINS, DRAWS, dimension))
    z[-1] = z[-1, :1]
    stats = rng.uniform(0.6, 1, (CHAINS, DRAWS, len(STATS)))
    stats[..., STATS.index("n_steps")] = rng.integers(1, 4, (CHAINS, DRAWS))
    return Transitions(np.concatenate([z @ root, -z @ np.linalg.inv(root), stats], axis=-1))


@pytest.mark.long
@pytest.mark.parametrize(
    ("dimension", "uses_gradients", "decision"),
    [
        (4, True, Decision("metric", pools=True)),
        (400, True, Decision("metric", pools=False)),  # of low rank, and padded under JAX
        (4, False, Decision("initial", pools=False)),
        (4, True, Decision("step size", pools=True, is_curved=True)),
    ],
)
def test_numpy_and_jitted_jax_agree_on_a_window(dimension, uses_gradients, decision):
    def end_window(parameters, transitions):
        window = Window.of(transitions, parameters.metric, uses_gradients)
        new = mcmc.ChEESAdaptation(0.8).end_window(parameters, window, None, decision)
        return new.metric, [
            new.log_step,
            new.trajectory_length,
            chees.trajectory_steps(new.trajectory_length, new.log_step, explores=True),
            windows.map_chains(LowRankMetric.covariance_times, new.metric, window.draws),
            windows.chains_agree(window, parameters.metric),
            windows.fisher_divergence(window, parameters.metric),
            windows.autocorrelation_time(window),
            windows.near_divergences(window),
        ]

    identity = stack_metrics([LowRankMetric.diagonal(np.ones(dimension))] * CHAINS)
    inputs = Parameters(np.array([-9.0, 0, 2]), identity, 4.0), correlated_window(dimension)
    (metric, on_host), (padded, jitted) = end_window(*inputs), jax.jit(end_window)(*inputs)
    assert not any(isinstance(x, jax.Array) for x in jax.tree.leaves((metric, on_host)))
    # With fewer draws than dimensions, a change in their last bit moves the metric by about 1e-4.
    tolerance = 1e-8 if dimension < DRAWS else 1e-3
    for found, wanted in zip(jitted, on_host, strict=True):
        size = np.abs(np.nan_to_num(wanted, posinf=0)).max()
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * size)
    if decision.stage != "step size":
        assert padded.stretches.shape == (CHAINS, most_directions(dimension))
        first, _, last = unstack_metrics(metric)
        assert len(first.stretches) > 0 and (len(last.stretches) > 0) == decision.pools
