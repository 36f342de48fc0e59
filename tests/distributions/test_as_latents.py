"""Supports that are easy to get wrong, explored by NUTS."""

import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.inference import mcmc


@pytest.mark.long
def test_nuts_explores_a_reflected_half_line_and_a_circle():
    def model():
        ppl.sample("minus", dist.Transformed(dist.HalfNormal(1), dist.bijectors.Affine(0, -1)))
        ppl.sample("angle", dist.VonMises(3.1, 4))

    fit = mcmc.fit(model, seed=0)
    assert fit.diagnostics["divergences"] == 0
    offset = fit.draws["angle"] - 3.1
    for draws, expected in [
        (fit.draws["minus"], -0.7979),
        (np.sin(offset), 0),
        (np.cos(offset), stats.vonmises(4).expect(np.cos)),
    ]:
        batches = draws.reshape(40, -1).mean(1)
        assert batches.mean() == pytest.approx(expected, abs=4 * stats.sem(batches))
