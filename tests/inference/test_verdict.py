"""Pareto k-hat, against tails that are known."""

import re

import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.inference import guides, laplace, svi, vbem, vmp
from ppl.inference.coordinate import weights
from ppl.inference.core import pareto_k
from ppl.results import pareto
from tests.inference.accuracy.marks import far_off, may_be_far_off
from tests.structure.conjugacy import models


def correlated(rho):
    ppl.sample("x", dist.MultivariateNormal(np.zeros(2), np.array([[1, rho], [rho, 1]])))


def banana():
    x = ppl.sample("x", dist.Normal(0, 1))
    ppl.sample("y", dist.Normal(x**2, 0.5))


@pytest.mark.parametrize("shape", [0.2, 0.5, 0.9, 1.3])
def test_the_shape_of_a_pareto_tail_is_recovered(shape):
    log_weights = shape * np.random.default_rng(0).exponential(size=100_000)
    error = (1 + shape) / np.sqrt(3 * np.sqrt(100_000))
    assert pareto.pareto_k(log_weights) == pytest.approx(shape, abs=3 * error)


@pytest.mark.long
@pytest.mark.oldest
def test_it_agrees_with_arviz():
    psis = pytest.importorskip("arviz").__dict__.get("psislw") or pytest.skip("not in this ArviZ")
    log_weights = 2 * np.random.default_rng(0).normal(size=4000)
    assert pareto.pareto_k(log_weights) == pytest.approx(float(psis(log_weights)[1]), abs=0.01)


def test_degenerate_weights():
    rng = np.random.default_rng(0)
    assert pareto.pareto_k(np.zeros(1000)) == 0
    assert pareto.pareto_k(1e-9 * rng.standard_cauchy(1000)) == 0
    assert pareto.pareto_k(rng.integers(2, size=1000)) == 0
    assert pareto.pareto_k(np.append(np.zeros(999), 50)) == np.inf
    assert pareto.pareto_k(np.append(rng.normal(size=999), np.nan)) == np.inf


def test_a_mean_field_is_flagged_just_where_the_correlation_is_strong():
    """Its weights have the tail shape ρ, which finite draws understate a little."""
    weak = svi.fit(correlated, guides.MeanField(), {"rho": 0.2}, seed=0)
    with far_off():
        strong = svi.fit(correlated, guides.MeanField(), {"rho": 0.95}, seed=0)
    assert weak.diagnostics["pareto_k"] < 0.5 and "good" in str(weak)
    assert strong.diagnostics["pareto_k"] > 0.7 and "Do not trust" in str(strong)


@pytest.mark.parametrize(("df", "words"), [(3, "Do not trust"), (30, "only .* is misplaced")])
def test_thin_far_tails_are_told_from_a_wrong_bulk(df, words):
    q, grid = stats.truncnorm(-3.5, 3.5), np.linspace(-3.5, 3.5, 10_001)
    draws = q.ppf((np.arange(100_000) + 0.5) / 100_000)
    share = pareto.misplaced_mass(stats.t.logpdf(draws, df) - q.logpdf(draws))
    p = stats.t.pdf(grid, df) / (1 - 2 * stats.t.sf(3.5, df))
    assert share == pytest.approx(np.trapezoid(abs(p - q.pdf(grid)), grid) / 2, rel=1e-3)
    assert re.search(words, pareto.interpret({"pareto_k": 0.9, "misplaced_mass": share}))


def test_an_approximation_that_is_far_too_wide_is_not_called_good():
    def cubed():  # flat at the mode, where Laplace finds an sd of 1 in place of 0.29
        ppl.observe("y", dist.Normal(ppl.sample("x", dist.Normal(0, 1)) ** 3, 0.1), 0.0)

    with far_off():
        fit = laplace.fit(cubed, seed=0)
    assert fit.diagnostics["pareto_k"] < 0.5 and "misses that this is far off" in str(fit)
    assert "sds may be off" in pareto.interpret({**fit.diagnostics, "check_passed": None})


@pytest.mark.long
def test_a_family_that_holds_the_posterior_passes():
    for fit in (
        svi.fit(correlated, guides.FullRank(), {"rho": 0.95}, seed=0),
        svi.fit(correlated, guides.LowRank(1), {"rho": 0.95}, seed=0),
        laplace.fit(correlated, {"rho": 0.95}, seed=0),
    ):
        assert fit.diagnostics["pareto_k"] < 0.5


def test_laplace_is_flagged_on_a_banana_though_its_evidence_is_exact():
    with far_off():
        fit = laplace.fit(banana, seed=0)
    assert fit.log_evidence == pytest.approx(0, abs=1e-3) and fit.diagnostics["pareto_k"] > 0.7


@pytest.mark.long
def test_a_written_guide_is_judged():
    def guide(rho):
        scale = ppl.param("scale", np.ones(2), dist.constraints.positive)
        ppl.sample("x", dist.Normal(0, scale).independent(1))

    weak = svi.fit(correlated, guide, {"rho": 0.2}, seed=0)
    with far_off():
        strong = svi.fit(correlated, guide, {"rho": 0.95}, seed=0)
    assert weak.diagnostics["pareto_k"] < 0.5 < 0.7 < strong.diagnostics["pareto_k"]


def test_it_costs_nothing_until_it_is_read_and_is_saved(monkeypatch, tmp_path):
    calls, estimate = [], pareto.draw_log_weights
    monkeypatch.setattr(pareto, "draw_log_weights", lambda *x: calls.append(1) or estimate(*x))
    with far_off():
        fit = laplace.fit(banana, seed=0)
    assert "pareto_k" in fit.diagnostics and fit.diagnostics["starts"] and not calls
    fit.save(tmp_path / "fit.npz")
    assert ppl.load(tmp_path / "fit.npz").diagnostics["pareto_k"] == fit.diagnostics["pareto_k"]
    assert calls == [1]


def test_a_point_has_no_verdict_and_a_huge_model_says_that_it_has_none(monkeypatch):
    assert "pareto_k" not in svi.fit(banana, guides.Point(), seed=0).diagnostics
    monkeypatch.setattr(pareto_k, "_MOST_TERMS", 1)
    with far_off():
        assert "k-hat is not known" in str(laplace.fit(banana, seed=0))


def logistic():
    slopes = ppl.sample("slopes", dist.Normal(np.zeros(3), 1))
    scale = ppl.sample("scale", dist.LogNormal(0, 0.3))
    ppl.observe("y", dist.Bernoulli(logits=models.DESIGN @ slopes), models.GROUPS > 1)
    ppl.observe("z", dist.Normal(0, scale), models.OUTCOME)


def squared_scale():
    scale = ppl.sample("scale", dist.HalfNormal(2))
    mean = ppl.sample("mean", dist.Normal(0, 3))
    ppl.observe("y", dist.Normal(mean, 1 / scale), models.OUTCOME)


def mixture():
    means = ppl.sample("means", dist.Normal(np.zeros(2), 5))
    shares = ppl.sample("shares", dist.Dirichlet(np.ones(2)))
    ppl.observe("y", dist.Mixture(shares, dist.Normal(means, 1)), models.POINTS[:, 0])


@may_be_far_off
@pytest.mark.long
@pytest.mark.parametrize(
    "model",
    [models.gmm, models.hmm, models.local_level, mixture, logistic, squared_scale],
    ids=lambda model: model.__name__,
)
def test_the_log_weights_of_a_factorised_posterior_average_to_its_elbo(model, monkeypatch, x64):
    seen = []
    monkeypatch.setattr(
        weights, "pareto_diagnostics", lambda *given, cost: seen.append(given[1:]) or {}
    )
    fit = vbem.fit(model, restarts=1, seed=0)
    draws = pareto_k.log_weight_sampler(*seen[-1])(4096)
    slack = 3 * draws.std() / 64  # by which a bound from fresh draws is lowered
    assert draws.mean() == pytest.approx(fit.log_evidence, abs=4 * draws.std() / 64 + slack)


@pytest.mark.long
def test_closed_form_engines_are_judged_too():
    assert vmp.fit(models.scaled_regression, seed=0).diagnostics["pareto_k"] == 0
    with far_off():
        fit = vbem.fit(models.ppca, restarts=1, seed=0)
    assert fit.diagnostics["pareto_k"] > 0.7  # it misses the rotations
