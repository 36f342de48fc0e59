"""Modes beyond the prior's range, in a rugged density and on a small budget, against quadrature."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import ppl
from ppl import distributions as dist
from ppl.inference import laplace, mcmc, optimize
from ppl.inference.mode_search import approximations
from ppl.inference.mode_search.layout import Layout
from ppl.inference.mode_search.maxima import LocalMaximum
from ppl.inference.mode_search.rays import starts_along_rays
from ppl.numerics.metrics import LowRankMetric


def moments(log_density, values):
    weights = special.softmax(log_density)
    mean = (weights * values).sum()
    return mean, np.sqrt((weights * (values - mean) ** 2).sum())


def test_a_free_scale_does_not_hide_the_mode_at_the_data():
    y = -40 + np.random.default_rng(0).normal(size=400)

    def model():
        mean = ppl.sample("mean", dist.Normal(0, 1))
        ppl.observe("y", dist.Normal(mean, ppl.sample("scale", dist.HalfCauchy(2))), y)

    means, logs = np.meshgrid(np.linspace(-42, 5, 3000), np.linspace(-1, 5, 300))
    squares = len(y) * ((y.mean() - means) ** 2 + y.var())
    prior = stats.norm.logpdf(means) + stats.halfcauchy.logpdf(np.exp(logs), 0, 2) + logs
    mean, sd = moments(prior - len(y) * logs - squares / 2 / np.exp(2 * logs), means)
    for seed in range(3):
        assert optimize.fit(model, seed=seed).mean("mean") == pytest.approx(mean, abs=sd)


def conflicting(y):
    effects = ppl.sample("effects", dist.StudentT(20, jnp.zeros(len(y)), 0.25))
    ppl.observe("y", dist.StudentT(20, effects, 0.25), y)


@pytest.mark.long
def test_one_group_among_many_has_a_second_mode_at_its_data():
    y, grid = np.where(np.arange(12) == 7, -9.0, 0.1), np.linspace(-15, 6, 4001)
    logs = stats.t.logpdf(grid, 20, 0, 0.25) + stats.t.logpdf(y[7], 20, grid, 0.25)
    mean, sd = moments(logs, grid)
    fit = mcmc.fit(conflicting, {"y": y}, seed=0)
    assert fit.converged and fit.diagnostics["modes"] == 2
    # Four standard errors at the 400 effective draws of a converged fit.
    assert fit.mean("effects")[7] == pytest.approx(mean, abs=4 * sd / np.sqrt(400))


@pytest.mark.long
def test_an_approximation_is_not_converged_while_modes_keep_turning_up():
    with pytest.warns(ppl.ConvergenceWarning, match="'effects'.*kept finding new ones"):
        assert not laplace.fit(conflicting, {"y": np.full(6, 9.0)}, seed=0).converged


def wave(span, rows):
    rng = np.random.default_rng(1)
    times = rng.uniform(0, span, rows)
    y = np.cos(2 * np.pi * times / 6.1) + 0.6 * rng.normal(size=rows)

    def model():
        period = ppl.sample("period", dist.Uniform(2, 80))
        ppl.observe("y", dist.Normal(jnp.cos(2 * np.pi * times / period), 0.6), y)

    grid = np.linspace(2, 80, 40_001)
    squares = ((y - np.cos(2 * np.pi * times / grid[:, None])) ** 2).sum(1)
    return model, *moments(-squares / 2 / 0.6**2, grid)


@pytest.mark.long
def test_a_rugged_density_is_screened_for_its_narrow_main_mode():
    model, mean, sd = wave(400, 60)
    for seed in range(4):
        assert optimize.fit(model, seed=seed).mean("period") == pytest.approx(mean, abs=sd)


def test_a_costly_density_gets_a_reduced_search(monkeypatch):
    monkeypatch.setattr(approximations, "search_budget", lambda *_: 2000)
    model, mean, sd = wave(40, 200)
    for seed in range(3):
        assert optimize.fit(model, seed=seed).mean("period") == pytest.approx(mean, abs=sd)


def test_no_count_of_modes_is_reported_without_a_search(monkeypatch):
    def model():
        ppl.sample("x", dist.Normal(0, 1))

    assert laplace.fit(model, seed=0).diagnostics["modes"] == 1
    monkeypatch.setattr(approximations, "search_budget", lambda *_: 10)
    assert "modes" not in laplace.fit(model, seed=0).diagnostics


def test_the_scan_of_a_correlated_normal_takes_one_batch_and_starts_no_climb():
    precision, batches = np.array([[1.0, -1.9], [-1.9, 4.0]]), []

    def evaluate(x):
        batches.append(x)
        return -((x @ precision) * x).sum(1) / 2, -x @ precision

    peak = LocalMaximum(np.zeros(2), 0.0, np.zeros(2), LowRankMetric.diagonal(np.ones(2)))
    assert len(starts_along_rays(evaluate, peak, Layout([slice(0, 2)], []))) == 0
    assert len(batches) == 1
