import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.inference import sbi
from tests.inference.sbi import models


def abc(model, y=2.0, **options):
    return sbi.fit(model, {"y": y}, method="abc", **{"seed": 0} | options)


def with_global_state(key, size):
    return size + OWN_STREAM.normal()


OWN_STREAM = np.random.default_rng(0)


@pytest.mark.long
@pytest.mark.parametrize("function", [models.in_jax, models.in_numpy, with_global_state])
def test_a_conjugate_posterior_is_recovered(function):
    fit = abc(models.measured_by(function))
    models.assert_near(fit, "size", models.posterior_given(2.0))
    draws = fit.sample(5)
    np.testing.assert_array_equal(draws["twice"], 2 * draws["size"])
    assert fit.converged and fit.log_evidence is None and (np.diff(fit.history) >= 0).all()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*answer is rough")  # from so few simulations
def test_the_budget_is_kept():
    calls = []
    abc(models.measured_by(lambda *x: calls.append(1) or models.in_numpy(*x)), simulations=777)
    assert 777 <= len(calls) < 800  # a few more show whether JAX can trace it


@pytest.mark.long
def test_the_weights_undo_the_proposals():
    fits = [abc(models.measurement, seed=seed) for seed in range(10)]
    moments = np.array([(fit.mean("size"), fit.sd("size")) for fit in fits])
    errors = moments.std(0, ddof=1) / np.sqrt(len(fits))
    assert (abs(moments.mean(0) - [1, np.sqrt(0.5)]) < 4 * errors).all()


@pytest.mark.long
def test_discrete_and_bounded_latents():
    fit = abc(models.kind_and_share, [0.0, 7], simulations=40_000)
    chances, share = models.kind_and_share_given(0.0, 7)
    models.assert_near(fit, "share", share)
    error = np.sqrt(chances * (1 - chances) / fit.diagnostics["effective_particles"])
    assert (abs(fit.probs("kind") - chances) < 4.5 * error).all()


@pytest.mark.long
def test_rows_of_a_plate_are_simulated_apart_and_missing_ones_are_left_out():
    def model(y):
        size = ppl.sample("size", dist.Normal(0, 1))
        with ppl.plate("row", len(y)):
            ppl.observe("y", dist.Simulator(models.in_jax, size), y)

    with pytest.warns(ppl.DataWarning, match="1 of 4"):
        fit = abc(model, [1.0, 2.0, np.nan, 0.5])
    models.assert_near(fit, "size", stats.norm(3.5 / 4, 0.5))


@pytest.mark.long
def test_a_model_with_a_density_can_be_simulated_too():
    def model(y):
        ppl.observe("y", dist.Poisson(ppl.sample("rate", dist.Gamma(2, 1))), y)

    fit = abc(model, 5)
    assert fit.diagnostics["tolerance"] == 0
    models.assert_near(fit, "rate", stats.gamma(7, scale=0.5))


@pytest.mark.long
def test_data_with_no_noise_pin_the_latent():
    fit = abc(models.measured_by(lambda key, size: 3 * size), 1.5, simulations=2000)
    assert fit.converged and fit.mean("size") == pytest.approx(0.5)


@pytest.mark.long
def test_failures_are_counted_and_shape_the_posterior():
    def fragile(key, size):
        return jnp.where(size > 1, np.nan, models.in_jax(key, size))

    with pytest.warns(ppl.DataWarning, match=r"\d+ of 10,000 simulations failed"):
        fit = abc(models.measured_by(fragile))
    assert f"Failed simulations: {fit.diagnostics['failed_simulations']:,}" in str(fit)
    models.assert_near(fit, "size", stats.truncnorm(-np.inf, 0, 1, np.sqrt(0.5)))
    with pytest.raises(ppl.InferenceError, match="100 of 100 simulations failed"):
        abc(models.measured_by(lambda key, size: np.nan), simulations=100)


@pytest.mark.long
def test_an_observation_that_the_model_cannot_give_is_flagged():
    with pytest.warns(ppl.ConvergenceWarning, match="unlike any of the simulations"):
        assert not abc(models.measurement, 50.0).converged


@pytest.mark.long
def test_a_tolerance_that_is_too_wide_is_flagged():
    def model(y):
        spread = ppl.sample("spread", dist.LogNormal(0, 1))
        ppl.observe("y", dist.Simulator(lambda k, s: s * jax.random.normal(k, (50,)), spread), y)

    with pytest.warns(ppl.ConvergenceWarning, match="summaries"):
        abc(model, np.random.default_rng(0).normal(size=50))


@pytest.mark.long
def test_it_saves_predicts_and_refuses_new_observations(tmp_path):
    fit = abc(models.measurement)
    fit.save(tmp_path / "fit")
    loaded = ppl.load(tmp_path / "fit", models.measurement)
    assert str(loaded) == str(fit) == str(abc(models.measurement))
    predicted = loaded.predict(draws=4000, seed=0)["y"]
    assert predicted.var() == pytest.approx(1 + fit.sd("size") ** 2, rel=4.5 / np.sqrt(2000))
    with pytest.raises(ppl.InferenceError, match='method="npe"'):
        fit.sample(10, {"y": 0.0})


def raw_rows(y):
    spread = ppl.sample("spread", dist.LogNormal(0, 1))
    ppl.observe("y", dist.Simulator(lambda key, s: s * jax.random.normal(key, (5,)), spread), y)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::ppl.ConvergenceWarning")
def test_no_fit_that_is_half_an_sd_off_is_converged():
    grid = np.linspace(0.01, 20, 4000)
    for seed in range(12):
        y = np.random.default_rng(seed).normal(size=5) * [0.3, 1, 3][seed % 3]
        weights = stats.lognorm.pdf(grid, 1) * stats.norm.pdf(y[:, None], 0, grid).prod(0)
        mean = np.average(grid, weights=weights)
        sd = np.sqrt(np.average((grid - mean) ** 2, weights=weights))
        fit = abc(raw_rows, y, seed=seed)
        assert not fit.converged or abs(fit.mean("spread") - mean) < 0.5 * sd


@pytest.mark.long
def test_a_model_with_a_density_is_checked_against_it():
    def model(y):
        ppl.observe("y", dist.Normal(0, ppl.sample("spread", dist.LogNormal(0, 1))), y)

    with pytest.warns(ppl.ConvergenceWarning, match="'spread' has.*mcmc.fit"):
        assert not abc(model, np.random.default_rng(0).normal(size=50)).converged
