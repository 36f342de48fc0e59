"""Pointwise likelihoods, ArviZ and LOO."""

import numpy as np
import pytest
from scipy import special, stats

import ppl
from ppl import distributions as dist
from ppl import effects
from ppl.results.posteriors.kinds import Draws, Point
from tests.results.fits import ROWS, fit_at, fit_of, noisy_radon_fit, radon

Y = np.random.default_rng(0).normal(1, 1, 30)


def normal_mean(y, prior_sd):
    mean = ppl.sample("mean", dist.Normal(0, prior_sd))
    with ppl.plate("row", len(y)):
        ppl.observe("y", dist.Normal(mean, 1), y)


def exact_fit(y, prior_sd, **fields):
    precision = np.isfinite(y).sum() + prior_sd**-2
    draws = np.random.default_rng(1).normal(np.nansum(y) / precision, precision**-0.5, (4, 1000))
    return fit_of(normal_mean, (y, prior_sd), Draws({"mean": draws}), **fields)


def exact_loo(y, prior_sd):
    precision = len(y) - 1 + prior_sd**-2
    return stats.norm.logpdf(y, (y.sum() - y) / precision, np.sqrt(1 + 1 / precision))


@pytest.mark.long
def test_terms_of_fitted_and_of_held_out_rows():
    fit = noisy_radon_fit()
    level, slope = fit.draws["level"], fit.draws["slope"][..., None]
    expected = stats.norm.logpdf(ROWS["y"], level[..., [1, 0, 2, 0]] + slope * ROWS["floor"], 0.5)
    np.testing.assert_allclose(fit.log_likelihood()["y"], expected)
    held_out = fit.log_likelihood({"county": ["C", "C"], "floor": [0, 0], "y": [3, np.nan]})["y"]
    np.testing.assert_allclose(held_out, expected[..., [2, 2]] * [1, 0])


def test_an_unseen_group_is_scored_under_the_hierarchy():
    draws = {
        "mean": np.ones((4, 2000)),
        "slope": np.ones((4, 2000)),
        "level": np.ones((4, 2000, 3)),
    }
    terms = fit_of(radon, ROWS, Draws(draws)).log_likelihood((["Z"], [0], [2.0]))["y"]
    assert np.exp(terms).mean() == pytest.approx(stats.norm.pdf(2, 1, np.hypot(2, 0.5)), rel=0.07)


def test_a_rows_own_assignment_is_summed_out():
    def model(y):
        weight = ppl.sample("weight", dist.Beta(1, 1))
        with ppl.plate("row", len(y)):
            ppl.observe("y", dist.Normal(3 * ppl.sample("z", dist.Bernoulli(weight)), 1), y)

    y = np.array([0.5, 2.0])
    expected = special.logsumexp(stats.norm.logpdf(y[:, None], [0, 3]), 1, [0.75, 0.25])
    terms = fit_at(model, y, weight=0.25, z=[0, 1]).log_likelihood()["y"]
    np.testing.assert_allclose(terms, np.broadcast_to(expected, (2, 5, 2)))


@pytest.mark.long
def test_compare_agrees_with_exact_leave_one_out():
    table = ppl.compare({"tight": exact_fit(Y, 0.1), "wide": exact_fit(Y, 5)})
    wide, tight = exact_loo(Y, 5), exact_loo(Y, 0.1)
    assert table.index == ("wide", "tight")
    assert table["elpd"] == pytest.approx([wide.sum(), tight.sum()], abs=0.15)
    assert table["elpd_diff"] == pytest.approx([0, (wide - tight).sum()], abs=0.15)
    assert table["diff_se"][1] == pytest.approx(np.sqrt(30) * (wide - tight).std(), rel=0.02)


def test_missing_rows_are_left_out_of_loo():
    import arviz

    with pytest.warns(ppl.DataWarning):
        fit = exact_fit(np.insert(Y, [3, 7], np.nan), 5)
    table = ppl.compare({"gaps": fit, "dropped": exact_fit(Y, 5)})
    assert table["elpd_diff"] == pytest.approx(0, abs=1e-6)
    loo = arviz.loo(fit.to_arviz())
    assert loo.n_data_points == 30
    assert (loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo) == pytest.approx(
        table["elpd"][0], abs=0.01
    )


def test_compare_refuses_what_is_not_comparable():
    fit = exact_fit(Y, 5)
    for other, words in [
        (exact_fit(Y[1:], 5), "30 and 29 terms"),
        (exact_fit(np.exp(Y), 5), "observed value 0"),
        (exact_fit(Y[::-1], 5), "same order"),
        (fit_of(normal_mean, (Y, 5), Point({"mean": 1.0})), "point estimate"),
        ("a fit", "fits by name"),
    ]:
        with pytest.raises(ppl.Error, match=words):
            ppl.compare({"first": fit, "other": other})


def test_compare_warns_of_unreliable_estimates():
    with pytest.warns(ppl.ConvergenceWarning, match="unreliable for 1 of the observations in 'a'"):
        ppl.compare({"a": exact_fit(np.array([4.0]), 100)})
    with pytest.warns(ppl.ConvergenceWarning, match="'a' has not converged"):
        ppl.compare({"a": exact_fit(Y, 5, converged=False)})


def test_arviz_gets_labels_as_coordinates():
    import arviz

    fit = noisy_radon_fit()
    exported = fit.to_arviz(predictive=True)
    level = exported.posterior["level"].sel(county="B")
    np.testing.assert_array_equal(level, fit.draws["level"][..., 1])
    assert exported.log_likelihood["y"].dims == ("chain", "draw", "house")
    assert exported.posterior_predictive["y"].shape == (2, 200, 4)
    assert exported.observed_data["y"].values.tolist() == ROWS["y"]
    assert exported.sample_stats["diverging"].dtype == bool
    assert "level[B]" in arviz.summary(exported).index


def test_arviz_keeps_sites_whose_names_clash():
    def model():
        with ppl.plate("school", ["a", ("b", 1)]):
            ppl.sample("school", dist.Normal(0, 1))
        ppl.sample("draw", dist.Normal(0, 1))
        effects.scope(lambda: ppl.sample("x", dist.Normal(0, 1)), "part")()

    fit = fit_at(model, None, school=[1.0, 2], draw=3.0, **{"part/x": 4.0})
    posterior = fit.to_arviz().posterior
    assert set(posterior.data_vars) == {"school", "draw_", "part.x"}
    assert posterior["school"].sel(school_dim="a").mean() == 1
