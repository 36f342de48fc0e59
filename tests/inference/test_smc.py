import signal

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import ppl
from ppl import distributions as dist
from ppl.inference import smc
from ppl.inference.core.target import Target
from ppl.inference.smc import tempering
from ppl.inference.smc.path import Path
from ppl.numerics.resampling import systematic_resample
from ppl.runtime.precision import precision
from ppl.runtime.program import stage
from ppl.tracing.preparation import prepare

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3))
Y = X @ [1.0, -2.0, 0.5] + RNG.normal(size=40)


def regression(X, y):
    variance = ppl.sample("variance", dist.InverseGamma(2, 2))
    beta = ppl.sample("beta", dist.Normal(0, 3 * jnp.sqrt(variance)).expand((3,)))
    ppl.observe("y", dist.Normal(X @ beta, jnp.sqrt(variance)), y)


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_conjugate_regression_has_its_evidence_and_moments(dtype):
    fit = smc.fit(regression, (X, Y), seed=0, dtype=dtype)
    evidence = stats.multivariate_t(np.zeros(40), np.eye(40) + 9 * X @ X.T, df=4).logpdf(Y)
    assert fit.evidence_kind == "estimate" and fit.log_evidence == pytest.approx(evidence, abs=0.1)
    assert 0.01 < fit.diagnostics["log_evidence_error"] < 0.06
    covariance = np.linalg.inv(X.T @ X + np.eye(3) / 9)
    mean = covariance @ X.T @ Y
    variance = (2 + (Y @ Y - Y @ X @ mean) / 2) / (2 + 20 - 1)
    sd = np.sqrt(variance * np.diag(covariance))
    assert (np.abs(fit.mean("beta") - mean) < 4 * sd / np.sqrt(2000)).all()
    np.testing.assert_allclose(fit.sd("beta"), sd, rtol=4 / np.sqrt(2 * 2000))


def two_modes(far, narrow):
    x = ppl.sample("x", dist.Normal(0, 10).expand((2,)))
    heights = [dist.Normal(-far, 1).log_prob(x).sum(), dist.Normal(far, narrow).log_prob(x).sum()]
    ppl.factor("modes", jnp.logaddexp(np.log(0.3) + heights[0], np.log(0.7) + heights[1]))


@pytest.mark.long
@pytest.mark.parametrize("narrow", [1.0, 0.3])
def test_separate_modes_get_their_weights(narrow):
    fit = smc.fit(two_modes, {"far": 8.0, "narrow": narrow}, seed=1)
    masses = np.array([0.3, 0.7]) * stats.norm.pdf(8, 0, np.hypot(10, [1, narrow])) ** 2
    share = (fit.sample(8000, seed=0)["x"][:, 0] > 0).mean()
    assert share == pytest.approx(masses[1] / masses.sum(), abs=0.03)
    assert fit.log_evidence == pytest.approx(np.log(masses.sum()), abs=0.1)


def hidden_mode(log_weight):
    """At a low inverse temperature, no particle comes near the narrow mode."""
    x = ppl.sample("x", dist.Normal(0, 2).expand((12,)))
    wide, narrow = dist.Normal(1, 1).log_prob(x).sum(), dist.Normal(-2, 0.1).log_prob(x).sum()
    ppl.factor("modes", jnp.logaddexp(wide, log_weight + narrow))


@pytest.mark.long
@pytest.mark.parametrize(
    "log_weight",
    [3.0, 40.0],
)
def test_a_mode_that_tempering_misses_is_restored_with_its_evidence(log_weight):
    fit = smc.fit(hidden_mode, log_weight, particles=400, seed=0)
    masses = 12 * stats.norm.logpdf([1, -2], 0, np.hypot(2, [1, 0.1])) + [0, log_weight]
    share = (fit.sample(4000, seed=0)["x"].mean(1) < -1.5).mean()
    assert fit.converged and share == pytest.approx(special.softmax(masses)[1], abs=4 * 0.5 / 20)
    error = fit.diagnostics["log_evidence_error"]
    assert error < 0.1 and abs(fit.log_evidence - special.logsumexp(masses)) < 4 * error


@pytest.mark.long
def test_a_lost_mode_that_cannot_be_restored_is_named(monkeypatch):
    monkeypatch.setattr("ppl.inference.smc.lost_modes.LEAST_OVERLAP", 2.0)
    with pytest.warns(ppl.ConvergenceWarning, match="separate modes, which differ in 'x'"):
        assert not smc.fit(hidden_mode, 3.0, particles=400, seed=0).converged


@pytest.mark.long
def test_particles_that_cannot_move_along_a_funnel_are_reported():
    def groups(y):
        spread = ppl.sample("spread", dist.HalfCauchy(5))
        ppl.observe("y", dist.Normal(ppl.sample("x", dist.Normal(0, spread).expand((65,))), 1), y)

    y = np.random.default_rng(0).normal(size=65)
    with pytest.warns(ppl.ConvergenceWarning, match="stopped moving.*'spread'.*noncentre"):
        smc.fit(groups, y, particles=400, seed=0)
    fit = smc.fit(ppl.effects.noncentre(groups, ["x"]), y, particles=400, seed=0)
    grid = np.linspace(0, 3, 1000)
    logs = stats.norm.logpdf(y[:, None], 0, np.hypot(1, grid)).sum(0) - np.log1p(grid**2 / 25)
    wanted = special.softmax(logs) @ grid
    assert fit.converged and abs(fit.mean("spread") - wanted) < 4 * fit.sd("spread") / 20


@pytest.mark.long
def test_a_prior_may_read_a_finite_latent_and_the_data_may_rule_out_draws():
    def model(y):
        kind = ppl.sample("kind", dist.Bernoulli(0.4))
        limit = ppl.sample("limit", dist.Exponential(jnp.where(kind, 0.5, 2.0)))
        ppl.observe("y", dist.Uniform(0, limit), y)

    fit = smc.fit(model, {"y": 0.5}, particles=4000, seed=0)
    masses = np.array([0.6 * 2 * special.exp1(1.0), 0.4 * 0.5 * special.exp1(0.25)])
    assert fit.log_evidence == pytest.approx(np.log(masses.sum()), abs=0.1)
    np.testing.assert_allclose(fit.probs("kind"), masses / masses.sum(), atol=0.02)


@pytest.mark.long
def test_an_interrupted_run_resumes_to_the_same_bits(tmp_path, monkeypatch):
    options = {"particles": 2000, "seed": 0, "checkpoint": tmp_path / "run"}
    advance = tempering.Tempering.advance

    def interrupted(self, most):
        advance(self, most)
        if self.step == 5:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.warns(ppl.ConvergenceWarning, match="interrupted"):
        patch.setattr(tempering.Tempering, "advance", interrupted)
        assert smc.fit(regression, (X, Y), **options).log_evidence is None
    resumed, whole = smc.fit(regression, (X, Y), **options), smc.fit(regression, (X, Y), seed=0)
    assert resumed.log_evidence == whole.log_evidence
    loaded = ppl.load(options["checkpoint"], regression)
    np.testing.assert_array_equal(loaded.mean("beta"), whole.mean("beta"))
    assert loaded.predict({"X": X[:2], "y": None}, draws=5)["y"].shape == (5, 2)


@pytest.mark.long
def test_the_path_starts_from_the_prior_of_every_finite_state():
    def spike_or_slab(y):
        is_slab = ppl.sample("is_slab", dist.Bernoulli(0.3))
        effect = ppl.sample("effect", dist.Normal(0, jnp.where(is_slab, 3.0, 0.001)))
        ppl.observe("y", dist.Normal(effect, 1), y)

    with precision("float64"):
        path = Path(Target(prepare(spike_or_slab, {"y": 3.0})))
        x, point = path.prior_draws(2000, 0), (np.array([2.0]), np.zeros(()))
        prior, _, likelihood = stage(path.evaluate, *point).on_host(*point)
    assert (abs(x) > 0.01).mean() == pytest.approx(0.3, abs=0.04)
    assert prior == pytest.approx(np.log(0.3) + stats.norm.logpdf(2, 0, 3))
    assert likelihood == pytest.approx(stats.norm.logpdf(3, 2))


@pytest.mark.long
def test_draws_beyond_the_range_of_a_float_are_ruled_out():
    def vague():
        ppl.observe("y", dist.Poisson(ppl.sample("rate", dist.Gamma(0.001, 0.001))), 5)

    with precision("float64"):
        x = Path(Target(prepare(vague, None))).prior_draws(2000, 0)
    beyond = special.gammainc(0.001, 0.001 * np.finfo(float).tiny)
    assert np.isnan(x).mean() == pytest.approx(beyond, abs=0.04)


@pytest.mark.long
def test_a_posterior_beyond_the_range_of_a_float_is_reported():
    def all_heads():
        ppl.observe("y", dist.Binomial(10, ppl.sample("bias", dist.Beta(0.01, 0.01))), 10)

    with pytest.warns(ppl.ConvergenceWarning, match="'bias' reaches beyond"):
        assert not smc.fit(all_heads, particles=200, seed=0).converged
    with pytest.raises(ppl.InferenceError, match="range of a float"):
        smc.fit(lambda: ppl.sample("x", dist.Gamma(np.full(30, 1e-3), 1)), seed=0)


def test_a_rise_keeps_the_wanted_share_of_the_sample_size():
    likelihoods = 1e6 * np.random.default_rng(0).normal(size=100_000)
    assert tempering.next_increment(likelihoods, 1.0) == pytest.approx(
        1e-6 * np.sqrt(-np.log(0.95)), rel=0.02
    )
    assert tempering.next_increment(np.array([0.0, -np.inf, 0.0]), 0.25) == 0.25


def test_resampling_is_within_one_of_each_expected_count():
    rng = np.random.default_rng(0)
    weights = rng.exponential(size=200) * (rng.random(200) < 0.7)
    counts = np.bincount(systematic_resample(weights, 200, rng), minlength=200)
    assert (np.abs(counts - weights / weights.mean()) < 1).all()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: ppl.sample("x", dist.Flat()), {}, "'x'.*proper prior"),
        (lambda: ppl.sample("x", dist.Bernoulli(0.5)), {}, "exact.fit"),
        (lambda: ppl.sample("x", dist.Normal(ppl.param("m", 0.0), 1)), {}, "'m' is a param"),
        (lambda: ppl.sample("x", dist.Normal(0, 1)), {"init": {"x": 1}}, "no init"),
        (lambda: ppl.sample("x", dist.Normal(0, 1)), {"particles": 3}, "at least 50"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(ppl.errors.Error, match=message):
        smc.fit(model, **options)
