"""The metrics and the integrator that the checks and the search for modes share."""

import numpy as np
import pytest

from ppl.numerics.host_hmc import ChainStates, acceptance_probabilities, leapfrog
from ppl.numerics.host_metrics import BlockMetric, CholeskyMetric, ComposedMetric
from ppl.numerics.metrics import LowRankMetric

FACTOR, SCALES = np.array([[2.0, 0.0], [-1.0, 0.3]]), np.array([0.5, 4.0])
DENSE, DIAGONAL = CholeskyMetric(FACTOR), LowRankMetric.diagonal(SCALES)


@pytest.mark.parametrize(
    ("metric", "matrices"),
    [
        (DENSE, [FACTOR] * 2),
        (ComposedMetric(DENSE, DIAGONAL), [FACTOR * SCALES] * 2),
        (BlockMetric([DENSE, DIAGONAL]), [FACTOR, np.diag(SCALES)]),
    ],
)
def test_a_metric_acts_as_its_matrix(metric, matrices):
    rows = np.random.default_rng(0).normal(size=(2, 2))
    offsets = np.einsum("nij,nj->ni", matrices, rows)
    gradients = np.einsum("nji,nj->ni", matrices, rows)
    np.testing.assert_allclose(metric.unwhiten(rows), offsets)
    np.testing.assert_allclose(metric.whiten(offsets), rows)
    np.testing.assert_allclose(metric.whiten_gradients(rows), gradients)
    np.testing.assert_allclose(metric.unwhiten_gradients(gradients), rows)
    blocks = matrices if isinstance(metric, BlockMetric) else matrices[:1]
    assert metric.log_det == pytest.approx(np.linalg.slogdet(blocks)[1].sum())


def test_a_quarter_period_on_a_normal_ends_at_the_momentum():
    precision = np.linalg.inv(FACTOR @ FACTOR.T)

    def evaluate(x):
        return -np.sum(x @ precision * x, axis=1) / 2, -x @ precision

    positions, momenta = np.random.default_rng(0).normal(size=(2, 3, 2))
    start, sizes = ChainStates.at(evaluate, positions), np.full(3, np.pi / 2 / 200)
    end, log_ratios, _ = leapfrog(evaluate, start, momenta, DENSE, sizes, 200)
    np.testing.assert_allclose(end.positions, momenta @ FACTOR.T, atol=1e-3)
    np.testing.assert_allclose(acceptance_probabilities(log_ratios), 1, atol=1e-3)
