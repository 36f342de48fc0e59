"""A trained flow has an error of its own, so these allow it 0.1 posterior sd."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ppl
from benchmarks import two_moons
from ppl.inference import sbi
from ppl.inference.sbi import npe
from tests.inference.sbi import models

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def calls():
    return []


@pytest.fixture(scope="module")
def model(calls):
    return models.measured_by(lambda *inputs: calls.append(1) or models.in_numpy(*inputs))


@pytest.fixture(scope="module")
def fit(model):
    return sbi.fit(model, {"y": 2.0}, simulations=5000, seed=0)


def assert_near(draws, truth):
    levels = [0.1, 0.5, 0.9]
    slack = (0.1 + 4 * 1.7 / np.sqrt(len(draws))) * truth.std()
    np.testing.assert_allclose(np.quantile(draws, levels), truth.ppf(levels), atol=slack)


def test_a_conjugate_posterior_is_recovered(fit):
    assert_near(fit.sample(10_000, seed=0)["size"], models.posterior_given(2.0))
    assert fit.converged and fit.diagnostics["coverage"] == pytest.approx(0.9, abs=0.05)


def test_new_observations_are_answered_without_simulating(fit, calls):
    calls.clear()
    for y in (-1.0, 0.5):
        assert_near(fit.sample(10_000, {"y": y}, seed=0)["size"], models.posterior_given(y))
    assert not calls


def test_what_was_not_simulated_is_not_answered(fit):
    with pytest.raises(ppl.DataError, match="'prior_sd'"):
        fit.sample(10, {"y": 0.0, "prior_sd": 5.0})
    with pytest.raises(ppl.DataError, match="one observation at a time"):
        fit.sample(10, {"y": [0.0, 1.0]})
    with pytest.warns(ppl.DataWarning, match="extrapolation"):
        fit.sample(10, {"y": 40.0})


def test_a_saved_fit_keeps_its_estimator(fit, model, tmp_path):
    fit.save(tmp_path / "fit")
    assert str(ppl.load(tmp_path / "fit")) == str(fit)
    loaded = ppl.load(tmp_path / "fit", model)
    np.testing.assert_equal(*(each.sample(50, {"y": -1.0}, seed=0) for each in (loaded, fit)))


def test_discrete_and_bounded_latents():
    fit = sbi.fit(models.kind_and_share, {"y": [0.0, 7]}, seed=0)
    for observation in ([0.0, 7], [2.0, 1]):
        draws = fit.sample(10_000, {"y": observation}, seed=0)
        chances, share = models.kind_and_share_given(*observation)
        assert_near(draws["share"], share)
        np.testing.assert_allclose(np.bincount(draws["kind"]) / 10_000, chances, atol=0.07)


@pytest.mark.parametrize(("method", "worst"), [("npe", 0.65), ("abc", 0.70)])
def test_two_moons(method, worst):
    observation, rng = np.array([-0.64, 0.16]), np.random.default_rng(0)
    budget = two_moons.BUDGETS[method]
    fit = sbi.fit(two_moons.two_moons, observation, method=method, simulations=budget, seed=0)
    exact, draws = two_moons.exact_draws(observation, 1000, rng), fit.sample(1000, seed=0)
    assert two_moons.neighbour_score(exact, draws["theta"]) < worst


def test_a_flow_that_is_wrong_only_near_the_observation_is_flagged(monkeypatch):
    def bent(key, size):  # the data say little of a negative size, and much of a large one
        return size + jax.random.normal(key) * jnp.where(size > 1.5, 0.02, 0.5)

    monkeypatch.setattr(npe, "_RATE", 0.0)  # the flow stays a linear regression
    with pytest.warns(ppl.ConvergenceWarning, match="most like the observation.*'size'"):
        fit = sbi.fit(models.measured_by(bent), {"y": 2.6}, seed=0)
    assert not fit.converged and fit.diagnostics["coverage"] == pytest.approx(0.9, abs=0.05)
