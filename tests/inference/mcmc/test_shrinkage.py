"""The sampler of regressions with global-local priors, against brute-force integration."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import ppl
from ppl import distributions as dist
from ppl.inference import mcmc
from ppl.inference.mcmc.base import MCMCRun
from ppl.inference.mcmc.shrinkage import polya_gamma, warmup
from ppl.results import diagnostics

POINTS = 2**17
WIDE = np.random.default_rng(0).normal(1, 1, (4, 6))


def uniforms(dimension):
    return stats.qmc.Sobol(dimension, seed=0).random(POINTS).T.clip(1e-12)


def assert_same_moments(draws, points, log_weights):
    """Compare draws with weighted points. Both map names to values, with the entries last."""
    weights = special.softmax(log_weights)
    for name, own in draws.items():
        for power in (1, 2):
            exact = weights @ points[name] ** power
            variance = weights**2 @ (points[name] ** power - exact) ** 2
            error = np.sqrt(diagnostics.mcse(own**power) ** 2 + variance)
            assert (np.abs((own**power).mean((0, 1)) - exact) < 4 * error).all(), (name, power)


def normal_regression(X, y, prior_sds, sigma):
    """The log evidence at each point, and a draw of the coefficients there, by dense algebra."""
    precision = X.T @ X / sigma[:, None, None] ** 2 + np.eye(X.shape[1]) / prior_sds[:, None] ** 2
    shift, root = (X.T @ y) / sigma[:, None] ** 2, np.linalg.cholesky(precision)
    whitened = np.linalg.solve(root, shift[..., None])
    evidence = ((whitened**2).sum((1, 2)) - y @ y / sigma**2) / 2 - len(y) * np.log(sigma)
    evidence -= np.log(prior_sds * np.diagonal(root, 0, 1, 2)).sum(1)
    noise = np.random.default_rng(1).normal(size=whitened.shape)
    return evidence, np.linalg.solve(root.mT, whitened + noise)[..., 0]


def horseshoe(X, y):
    level = ppl.sample("level", dist.Normal(1.0, 2.0))
    sigma = ppl.sample("sigma", dist.LogNormal(-0.5, 0.5))
    tau = ppl.sample("tau", dist.HalfNormal(sigma))
    with ppl.plate("column", X.shape[1]):
        local = ppl.sample("local", dist.HalfCauchy(1.0))
        beta = ppl.deterministic("beta", tau * local * ppl.sample("raw", dist.Normal(0.0, 1.0)))
    ppl.observe("y", dist.Normal(level + X @ beta, sigma), y)


@pytest.mark.long
def test_a_wide_horseshoe_has_the_posterior_of_brute_force(monkeypatch):
    y, u = np.array([3.0, -2.0, 0.5, 4.0]), uniforms(8)
    sigma, local = np.exp(stats.norm.ppf(u[0], -0.5, 0.5)), stats.halfcauchy.ppf(u[2:].T)
    tau = sigma * stats.halfnorm.ppf(u[1])
    sds = np.column_stack([np.full(POINTS, 2.0), tau[:, None] * local])
    evidence, drawn = normal_regression(np.column_stack([np.ones(4), WIDE]), y - 1, sds, sigma)
    exact = {"level": 1 + drawn[:, 0], "raw": drawn[:, 1:] / sds[:, 1:]}
    exact |= {"sigma": np.log(sigma), "tau": np.log(tau), "local": np.log(local)}
    # The marginal updates then come in every transition, and move the globals.
    monkeypatch.setattr(warmup, "_SLOW", 0.0)
    monkeypatch.setattr(warmup, "marginal_cost", lambda _: 0.1)
    fit = mcmc.fit(horseshoe, {"X": WIDE, "y": y}, warmup=150, draws=3000, seed=0)
    assert fit.diagnostics["gradient_evaluations"] == fit.diagnostics["divergences"] == 0
    draws = {k: fit.draws[k] if k in ("level", "raw") else np.log(fit.draws[k]) for k in exact}
    assert_same_moments(draws, exact, evidence)
    first = {name: x[0, :20] for name, x in draws.items()}
    # The statistic "lp" is the model's unconstrained log density, up to a constant.
    own = {name: x[0, :20] for name, x in fit.draws.items()}
    mean = own["level"][:, None] + own["beta"] @ WIDE.T
    lp = stats.norm.logpdf(y, mean, own["sigma"][:, None]).sum(1)
    lp += stats.norm.logpdf(own["level"], 1, 2) + stats.norm.logpdf(first["sigma"], -0.5, 0.5)
    lp += stats.halfnorm.logpdf(own["tau"], scale=own["sigma"]) + first["tau"]
    lp += (stats.halfcauchy.logpdf(own["local"]) + first["local"] - own["raw"] ** 2 / 2).sum(1)
    assert np.ptp(lp - fit._posterior.stats["lp"][0, :20]) < 1e-8


@pytest.mark.long
def test_a_tall_centred_lasso_with_a_t_intercept_has_the_posterior_of_brute_force():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(12, 3)) + rng.normal(size=(12, 1))
    y = 0.5 + 2 * X[:, 0] + rng.normal(size=12)

    def lasso():
        level = ppl.sample("level", dist.StudentT(5.0, 0.0, 1.0))
        rate = ppl.sample("rate", dist.Gamma(2.0, 2.0))
        variance = ppl.sample("variance", dist.Exponential(rate * np.ones(3)))
        beta = ppl.sample("beta", dist.Normal(0.0, jnp.sqrt(variance)))
        sigma = ppl.sample("sigma", dist.LogNormal(0.0, 0.3))
        ppl.observe("y", dist.Normal(level + X @ beta, sigma), y)

    u = uniforms(6)
    rate, sigma = stats.gamma.ppf(u[0], 2, scale=0.5), np.exp(0.3 * stats.norm.ppf(u[1]))
    variance = stats.expon.ppf(u[3:].T) / rate[:, None]
    sds = np.sqrt(np.column_stack([5 / stats.chi2.ppf(u[2], 5), variance]))
    evidence, drawn = normal_regression(np.column_stack([np.ones(12), X]), y, sds, sigma)
    exact = {"level": drawn[:, 0], "beta": drawn[:, 1:]}
    exact |= {"rate": np.log(rate), "sigma": np.log(sigma), "variance": np.log(variance)}
    fit = mcmc.fit(lasso, draws=3000, seed=0)
    assert fit.diagnostics["gradient_evaluations"] == 0
    draws = {k: fit.draws[k] if k in ("level", "beta") else np.log(fit.draws[k]) for k in exact}
    assert_same_moments(draws, exact, evidence)


@pytest.mark.long
def test_a_logistic_regularised_horseshoe_has_the_posterior_of_brute_force():
    y = np.array([1, 0, 0, 1])

    def model():
        level, tau = ppl.sample("level", dist.Normal(0, 1)), ppl.sample("tau", dist.HalfNormal(2))
        sd = tau * ppl.sample("local", dist.HalfCauchy(np.ones(6)))
        beta = ppl.sample("raw", dist.Normal(0, np.ones(6))) * sd / jnp.sqrt(1 + sd**2 / 25)
        ppl.observe("y", dist.Bernoulli(logits=level + WIDE @ beta), y)

    u = uniforms(14)
    level, raw = stats.norm.ppf(u[0]), stats.norm.ppf(u[2:8].T)
    tau, local = 2 * stats.halfnorm.ppf(u[1]), stats.halfcauchy.ppf(u[8:].T)
    sd = tau[:, None] * local
    logits = level[:, None] + (raw * sd / np.sqrt(1 + sd**2 / 25)) @ WIDE.T
    exact = {"level": level, "raw": raw, "tau": np.log(tau), "local": np.log(local)}
    fit = mcmc.fit(model, warmup=150, draws=3000, seed=0)
    assert fit.diagnostics["gradient_evaluations"] == 0
    draws = {k: fit.draws[k] if k in ("level", "raw") else np.log(fit.draws[k]) for k in exact}
    assert_same_moments(draws, exact, special.log_expit((2 * y - 1) * logits).sum(1))


def test_polya_gamma_weights_have_their_laplace_transform(x64):
    rng, logits = np.random.default_rng(0), np.array([[0.0], [-1.5], [6.0], [60.0]])
    scores, update = np.zeros((4, 50_000)), jax.jit(polya_gamma.update_scores)
    for _ in range(6):
        noise = rng.normal(size=scores.shape), rng.exponential(size=scores.shape)
        scores = update(scores, logits, *noise)
    weights = np.asarray(polya_gamma.weights_from(scores, logits))
    np.testing.assert_allclose(polya_gamma.scores_from(weights, logits), scores, atol=1e-9)
    for t in (0.5, 5.0, 50.0):
        exact = np.cosh(logits / 2) / np.cosh(np.sqrt(logits**2 / 4 + t / 2))
        errors = np.exp(-t * weights) - exact
        assert (np.abs(errors.mean(1)) < 4 * stats.sem(errors, 1)).all()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::ppl.ConvergenceWarning")  # The runs are short.
def test_simulation_based_calibration():
    rng, ranks = np.random.default_rng(0), []
    for seed in range(80):
        sigma, local = rng.lognormal(-0.5, 0.5), np.abs(rng.standard_cauchy(6))
        level, tau, raw = rng.normal(1, 2), sigma * abs(rng.normal()), rng.normal(size=6)
        y = rng.normal(level + WIDE @ (tau * local * raw), sigma)
        data = {"X": WIDE, "y": y}
        fit = mcmc.fit(horseshoe, data, chains=1, warmup=100, draws=39, thin=4, seed=seed)
        truth = {"level": level, "sigma": sigma, "tau": tau, "local": local, "raw": raw}
        ranks.append(np.hstack([(fit.draws[k][0] < x).sum(0) for k, x in truth.items()]))
    counts = np.array([np.bincount(own // 8, minlength=5) for own in np.transpose(ranks)])
    assert stats.chisquare(counts, axis=1).pvalue.min() > 0.01 / len(counts)


@pytest.mark.long
def test_a_huge_coefficient_is_sampled_without_a_factorisation():
    y = 1 + 1e8 * WIDE[:, 0]

    def model():
        local = ppl.sample("local", dist.HalfCauchy(np.ones(6)))
        ppl.observe("y", dist.Normal(WIDE @ ppl.sample("beta", dist.Normal(0, local)), 1.0), y - 1)

    init = {"local": [1e8, 1, 1, 1, 1, 1]}
    huge = mcmc.fit(model, init=init, seed=0).draws["beta"][..., 0] - 1e8
    # The prior of the first coefficient is as good as flat, and those of the others are symmetric.
    assert abs(np.mean(huge > 0) - 0.5) < 4 * diagnostics.mcse(1.0 * (huge > 0))
    assert 0.2 < np.median(np.abs(huge)) < 2


@pytest.mark.long
def test_an_interrupted_run_resumes_to_the_same_draws(tmp_path, monkeypatch):
    data, advance = {"X": WIDE, "y": np.arange(4.0)}, MCMCRun.advance
    whole = mcmc.fit(horseshoe, data, seed=0)

    def interrupted(run, _):
        for _ in range(3):
            advance(run, 23)
        signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(MCMCRun, "advance", interrupted)
        for _ in range(4):
            with pytest.warns(ppl.ConvergenceWarning, match="interrupted"):
                mcmc.fit(horseshoe, data, seed=0, checkpoint=tmp_path / "run")
    resumed = mcmc.fit(horseshoe, data, seed=0, checkpoint=tmp_path / "run")
    np.testing.assert_equal(dict(resumed.draws), dict(whole.draws))
