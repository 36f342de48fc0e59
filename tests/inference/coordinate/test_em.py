"""The classic EM algorithms follow from their models."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import ppl
from ppl import distributions as dist
from ppl.inference import em
from ppl.inference.coordinate.full_batch import StoppingRule
from tests.inference.coordinate.checks import assert_close, assert_rises
from tests.structure.conjugacy import models

pytestmark = pytest.mark.long


def baum_welch_step(y, moves, mean, tau):
    likelihoods = stats.norm.pdf(y[:, None], mean, tau**-0.5)
    forward, backward = likelihoods / 2, np.ones_like(likelihoods)
    for t in range(1, len(y)):
        forward[t] = forward[t - 1] @ moves * likelihoods[t]
        backward[-t - 1] = moves @ (likelihoods[-t] * backward[-t])
    probs = forward * backward / forward[-1].sum()
    counts = moves * (forward[:-1].T @ (likelihoods * backward)[1:])
    mean = y @ probs / probs.sum(0)
    tau = probs.sum(0) / (probs * (y[:, None] - mean) ** 2).sum(0)
    return {"moves": counts / counts.sum(1, keepdims=True), "mean": mean, "tau": tau}


@pytest.mark.filterwarnings("ignore:em.fit has not converged")
def test_baum_welch():
    start = {"moves": np.array([[0.7, 0.3], [0.4, 0.6]]), "mean": [1.0, 2.0], "tau": np.ones(2)}
    fit, expected = em.fit(models.hmm, objective="mle", init=start, steps=5, seed=0), start
    for _ in range(5):
        expected = baum_welch_step(models.POINTS[:, 0], **expected)
    for name, value in expected.items():
        assert_close(fit.mean(name), value)
    assert_rises(fit)


def test_probabilistic_pca_reaches_the_principal_subspace():
    """Tipping and Bishop (1999) give the maximum in closed form."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 2)) @ rng.normal(size=(2, 5)) + 0.5 * rng.normal(size=(80, 5))
    fit = em.fit(models.ppca, x, objective="mle", seed=0)
    values, vectors = np.linalg.eigh(x.T @ x / 80)
    values[:3] = values[:3].mean()
    cov, loadings = vectors * values @ vectors.T, fit.mean("loadings")
    assert_close(loadings.T @ loadings + np.eye(5) / fit.mean("tau"), cov, 1e-4)
    assert_close(fit.history[-1], stats.multivariate_normal(cov=cov).logpdf(x).sum())
    assert_rises(fit)


def test_tables_from_incomplete_cases():
    rng = np.random.default_rng(0)
    rain = rng.random(100) < 0.3
    wet = (rng.random(100) < np.where(rain, 0.9, 0.2)).astype(int)
    rain = np.where(rng.random(100) < 0.2 + 0.4 * wet, np.nan, rain)

    def network():
        prior = ppl.sample("prior", dist.Dirichlet(np.ones(2)))
        table = ppl.sample("table", dist.Dirichlet(np.ones((2, 2))))
        with ppl.plate("case", 100):
            state = ppl.sample("state", dist.Categorical(prior))
            ppl.observe("rain", dist.Categorical(jnp.eye(2)[state]), rain)
            ppl.observe("wet", dist.Categorical(table[state]), wet)

    with pytest.warns(ppl.DataWarning, match="Missing values"):
        fit = em.fit(network, seed=0)
    # With `wet` always seen, the likelihood factors into P(wet) and P(rain | wet) (Anderson, 1957).
    given = np.array(
        [[np.mean(rain[(wet == w) & (rain >= 0)] == r) for w in (0, 1)] for r in (0, 1)]
    )
    joint = given * np.bincount(wet) / 100
    assert_close(fit.mean("prior")[:, None] * fit.mean("table"), joint, 1e-5)
    assert_rises(fit)


def test_gradient_steps_beside_closed_form_ones():
    rng = np.random.default_rng(0)
    y = np.r_[rng.gamma(3, 0.3, 60), rng.gamma(20, 0.5, 40)]

    def model():
        weights = ppl.param("weights", np.ones(2) / 2, dist.constraints.simplex)
        shape = ppl.sample("shape", dist.LogNormal(np.ones(2), 1))
        rate = ppl.sample("rate", dist.Gamma(np.full(2, 2.0), 1))
        ppl.observe("y", dist.Mixture(weights, dist.Gamma(shape, rate)), y)

    def loss(free):
        shape, rate = np.exp(free[:4]).reshape(2, 2)
        parts = stats.gamma.logpdf(y[:, None], shape, scale=1 / rate)
        priors = stats.lognorm.logpdf(shape, 1, scale=np.e) + stats.gamma.logpdf(rate, 2)
        return -special.logsumexp(parts + special.log_softmax([free[4], 0]), 1).sum() - priors.sum()

    fit, best = em.fit(model, seed=0), optimize.minimize(loss, [1, 3, 1, 1, 0])
    assert_close(fit.history[-1], -best.fun)
    assert_close(np.sort(fit.mean("shape")), np.exp(best.x[:2]), 1e-3)
    assert_close(fit.params["weights"].max(), special.expit(best.x[4]), 1e-4)
    methods = dict(line.split(": ", 1) for line in fit.diagnostics["updates"])
    assert methods["shape"].startswith("Newton") and "closed-form" in methods["rate"]
    assert_rises(fit)


def test_the_variances_of_the_nile(reference_data):
    flow = np.genfromtxt(reference_data / "classic" / "nile.csv", delimiter=",")[1:, -1]

    def model():
        drift, noise = (ppl.sample(x, dist.InverseGamma(1, 1)) for x in ("drift", "noise"))
        walk = dist.MarkovChain(dist.Normal(0, 1e6), lambda x: dist.Normal(x, drift**0.5), 100)
        ppl.observe("flow", dist.Normal(ppl.sample("level", walk), noise**0.5), flow)

    fit = em.fit(model, objective="mle", seed=0)
    assert_close([fit.mean("drift"), fit.mean("noise")], [1469.18, 15098.5], 1e-4)
    assert_rises(fit)


def test_loadings_that_start_at_zero_leave_their_saddle():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 1)) * [2, 1, -1] + 0.5 * rng.normal(size=(80, 3))

    def model():
        loadings = ppl.param("loadings", np.zeros(3))
        with ppl.plate("row", 80):
            z = ppl.sample("z", dist.Normal(0, 1))
            ppl.observe("x", dist.Normal(z[:, None] * loadings, 0.5).independent(1), x)

    loadings, largest = (
        em.fit(model, seed=0).params["loadings"],
        np.linalg.eigvalsh(x.T @ x / 80)[-1],
    )
    assert_close(loadings @ loadings + 0.25, largest, 1e-4)


def test_an_estimate_at_a_saddle_is_not_converged():
    def model():
        root = ppl.sample("root", dist.Normal(0, 10))
        ppl.observe("y", dist.StudentT(4, root**2, 1), np.full(5, 4.0))

    with pytest.warns(ppl.ConvergenceWarning, match="'root' is at a saddle"):
        assert not em.fit(model, init={"root": 0.0}, seed=0).converged
    assert em.fit(model, init={"root": 0.5}, seed=0).mean("root") == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize(("rate", "has_settled"), [(0.9999, False), (0.5, True)])
def test_small_gains_end_a_run_only_if_little_is_left(rate, has_settled, x64):
    rule = StoppingRule(tolerance=1e-10, small_gain=0.1, loose_tolerance=0.05)
    assert rule.is_met(np.cumsum(0.01 * rate ** np.arange(3))) == has_settled
