"""Hierarchies written in centred form, against quadrature."""

import logging

import jax
import numpy as np
import pytest
from scipy import special, stats

import ppl
from ppl import distributions as dist
from ppl.inference import mcmc
from ppl.inference.mcmc.run import ChainsRun
from ppl.results.diagnostics import mcse

pytestmark = pytest.mark.long
ESTIMATE = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERROR = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
TRIALS = np.array([0, 1, 2, 3, 5, 8, 20, 50, 200, 1000, 3000, 3000])
WINS = np.array([0, 1, 0, 2, 3, 2, 13, 22, 110, 480, 1530, 1440])


def schools(estimate=ESTIMATE):
    mu, tau = ppl.sample("mu", dist.Normal(0, 5)), ppl.sample("tau", dist.HalfCauchy(5))
    with ppl.plate("school", 8):
        ppl.observe("y", dist.Normal(ppl.sample("theta", dist.Normal(mu, tau)), ERROR), estimate)


def games(wins=WINS):
    tau = ppl.sample("tau", dist.HalfNormal(1))
    with ppl.plate("player", len(TRIALS)):
        skill = ppl.sample("skill", dist.Normal(0, tau))
        ppl.observe("wins", dist.Binomial(TRIALS, logits=skill), wins)


def assert_mean(draws, truth):
    assert (np.abs(draws.mean((0, 1)) - truth) < 4 * mcse(draws)).all()


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_centred_eight_schools(dtype):
    mu, tau = np.linspace(-15, 25, 200)[:, None, None], np.arange(0.02, 80, 0.04)[:, None]
    weight = stats.norm.pdf(ESTIMATE, mu, np.hypot(tau, ERROR)).prod(-1, keepdims=True)
    weight *= stats.norm.pdf(mu, 0, 5) * stats.halfcauchy.pdf(tau, 0, 5)
    weight /= weight.sum()
    variance = 1 / (tau**-2 + ERROR**-2)
    theta = variance * (mu / tau**2 + ESTIMATE / ERROR**2)
    fit = mcmc.fit(schools, seed=0, dtype=dtype)
    assert fit.diagnostics["rewrites"] == ("theta: integrated out, and drawn afterwards",)
    assert_mean(fit.draws["tau"], (weight * tau).sum())
    assert_mean(fit.draws["theta"], (weight * theta).sum((0, 1)))
    assert_mean(fit.draws["theta"] ** 2, (weight * (theta**2 + variance)).sum((0, 1)))
    assert fit.diagnostics["gradient_evaluations"] < 20 * fit.diagnostics["min_ess"]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_groups_with_little_data_and_with_much(dtype):
    tau, z = np.arange(0.001, 1.2, 0.002)[:, None, None], np.linspace(-6, 6, 601)[:, None]
    each = stats.norm.pdf(z) * stats.binom.pmf(WINS, TRIALS, special.expit(tau * z))
    weight = stats.halfnorm.pdf(tau.ravel()) * each.sum(1).prod(-1)
    weight /= weight.sum()
    fit = mcmc.fit(games, seed=0, dtype=dtype)
    assert fit.diagnostics["rewrites"] == ("skill: centred as far as its data allow",)
    assert_mean(fit.draws["tau"], weight @ tau.ravel())
    assert_mean(fit.draws["skill"], weight @ ((each * tau * z).sum(1) / each.sum(1)))
    assert fit.diagnostics["gradient_evaluations"] < 60 * fit.diagnostics["min_ess"]


def test_a_hierarchy_beside_finite_latents():
    def model():
        spread = ppl.sample("spread", dist.LogNormal(0, 1.5))
        ppl.sample("x", dist.Normal(0, spread).expand(9))
        ppl.observe("y", dist.Normal(ppl.sample("z", dist.Bernoulli(0.5)), 1), 1.0)

    fit = mcmc.fit(model, seed=0)
    assert_mean(np.log(fit.draws["spread"]) ** 2, 1.5**2)
    assert fit.probs("z")[1] == pytest.approx(special.expit(0.5))


def test_init_is_in_the_models_own_terms():
    start = {"tau": 2.0, "skill": np.linspace(-3, 3, 12)}
    with pytest.warns(ppl.ConvergenceWarning):
        fit = mcmc.fit(games, init=start, warmup=0, draws=1, kernel=mcmc.HMC(num_steps=1), seed=0)
    assert np.abs(fit.draws["skill"] - start["skill"]).mean() < 1


def test_a_resumed_run_keeps_its_coordinates(tmp_path, monkeypatch):
    advance, path = ChainsRun.advance, tmp_path / "run.npz"

    def stop_after_a_while(run, most):
        if run.step:
            raise MemoryError
        advance(run, most)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(ChainsRun, "advance", stop_after_a_while)
        mcmc.fit(games, seed=0, checkpoint=path)
    resumed = mcmc.fit(games, seed=0, checkpoint=path)
    np.testing.assert_array_equal(resumed.draws["skill"], mcmc.fit(games, seed=0).draws["skill"])


@pytest.mark.parametrize(("model", "data"), [(schools, ESTIMATE / 2), (games, TRIALS - WINS)])
def test_new_data_compile_nothing(model, data, caplog):
    mcmc.fit(model, seed=0)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        mcmc.fit(model, data, seed=0)
    assert "Compiling" not in caplog.text


def test_student_effects_of_unknown_tail_weight():
    trials = np.full(150, 4)
    rng = np.random.default_rng(0)
    wins = rng.binomial(trials, special.expit(rng.standard_t(4, 150)))

    def model():
        sd, df = ppl.sample("sd", dist.HalfNormal(2)), 1 + ppl.sample("df", dist.Gamma(2, 0.1))
        with ppl.plate("player", len(wins)):
            logits = sd * ppl.sample("raw", dist.StudentT(df, 0, 1))
            ppl.observe("wins", dist.Binomial(trials, logits=logits), wins)

    sd, log_df = np.linspace(0.1, 2.5, 60)[:, None], np.linspace(-4, 5.5, 60)
    raw = stats.t.ppf(np.arange(0.5, 400) / 400, 1 + np.exp(log_df)[:, None])
    chance = special.expit(sd[..., None] * raw)
    log_weight = stats.halfnorm.logpdf(sd, 0, 2) + 2 * log_df - 0.1 * np.exp(log_df)
    for count, players in enumerate(np.bincount(wins)):
        log_weight += players * np.log(np.mean(chance**count * (1 - chance) ** (4 - count), -1))
    weight = special.softmax(log_weight)
    fit = mcmc.fit(model, seed=0)
    assert fit.diagnostics["rewrites"] == ("raw: centred as far as its data allow",)
    assert_mean(fit.draws["sd"], (weight * sd).sum())
    assert_mean(np.log(fit.draws["df"]), (weight * log_df).sum())
    assert fit.diagnostics["gradient_evaluations"] < 120 * fit.diagnostics["min_ess"]


def test_gamma_effects_give_the_negative_binomial():
    rng = np.random.default_rng(0)
    counts = rng.poisson(2 * rng.gamma(5, 1 / 5, 100))

    def model():
        shape = ppl.sample("shape", dist.LogNormal(2, 1.5))
        with ppl.plate("area", len(counts)):
            ppl.observe("y", dist.Poisson(2 * ppl.sample("risk", dist.Gamma(shape, shape))), counts)

    log_shape = np.linspace(-2, 10, 400)
    shape = np.exp(log_shape)[:, None]
    log_likelihood = stats.nbinom.logpmf(counts, shape, shape / (shape + 2)).sum(1)
    weight = special.softmax(log_likelihood + stats.norm.logpdf(log_shape, 2, 1.5))
    fit = mcmc.fit(model, seed=0)
    assert_mean(np.log(fit.draws["shape"]), weight @ log_shape)
    assert_mean(fit.draws["risk"][..., :5], weight @ ((shape + counts[:5]) / (shape + 2)))
