"""Fits made from given draws, so that every expected value is known without a sampler."""

import numpy as np

import ppl
from ppl import distributions as dist
from ppl.results.fit import make_fit
from ppl.results.posteriors.kinds import Draws
from ppl.runtime.precision import precision
from ppl.tracing.preparation import prepare

N = 2000
ROWS = {"county": ["B", "A", "C", "A"], "floor": [0.0, 1.0, 0.0, 1.0], "y": [2.0, 0.0, 3.0, 1.0]}
LEVELS = np.array([10.0, 20.0, 30.0])


def radon(county, floor, y=None):
    mean = ppl.sample("mean", dist.Normal(0, 10))
    slope = ppl.sample("slope", dist.Normal(0, 10))
    with ppl.plate("county", county.levels):
        level = ppl.sample("level", dist.Normal(mean, 2))
    with ppl.plate("house", len(floor)):
        ppl.observe("y", dist.Normal(level[county.codes] + slope * floor, 0.5), y)


def fit_of(model, data, posterior, **fields):
    with precision(None):
        problem = prepare(model, data)
    defaults = {"method": "test", "seed": 0, "dtype": None, "converged": True, "diagnostics": {}}
    return make_fit(problem, posterior, **defaults | fields)


def fit_at(model, data, params=None, **values):
    """A fit whose every draw is at these values."""
    draws = {name: np.broadcast_to(x, (2, 5, *np.shape(x))) for name, x in values.items()}
    return fit_of(model, data, Draws(draws), params=params)


def radon_fit(model=radon, data=ROWS):
    return fit_at(model, data, mean=-5.0, slope=1.0, level=LEVELS)


def noisy_radon_fit(data=ROWS, **fields):
    rng = np.random.default_rng(0)
    shapes = {"mean": (), "slope": (), "level": (3,)}
    draws = {name: 1 + 0.1 * rng.normal(size=(2, 200, *shape)) for name, shape in shapes.items()}
    stats = {"diverging": rng.random((2, 200)) < 0.01}
    return fit_of(radon, data, Draws(draws, stats), **fields)


def assert_normal(draws, mean, sd):
    """Independent draws have this mean and sd, to within 4.5 standard errors."""
    scores = (draws - np.asarray(mean)) / np.asarray(sd)
    assert np.abs(scores.mean(0)).max() < 4.5 / np.sqrt(len(draws)), draws.mean(0)
    assert np.abs(scores.std(0) - 1).max() < 4.5 / np.sqrt(2 * len(draws)), draws.std(0)
