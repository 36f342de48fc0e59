"""Where `q` can be exact it is the posterior, and the ELBO is the log evidence."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import ppl
from ppl import distributions as dist
from ppl.inference import vbem, vmp
from tests.inference.coordinate.checks import assert_close
from tests.structure.conjugacy import models
from tests.structure.conjugacy.models import COUNTS, DESIGN, GROUPS, OUTCOME, POINTS, WORDS

WAITS, N = np.abs(OUTCOME), len(OUTCOME)
VOTES = np.bincount(GROUPS)
SCALE = np.array([[2.0, 0.3], [0.3, 1.0]])

# A prior, a likelihood, data and the posterior in SciPy. Gamma's second argument is a rate.
PAIRS = {
    "Beta-Bernoulli": (
        dist.Beta(2, 3),
        dist.Bernoulli,
        WORDS % 2,
        stats.beta(2 + (WORDS % 2).sum(), 3 + N - (WORDS % 2).sum()),
    ),
    "Beta-Binomial": (
        dist.Beta(0.5, 0.5),
        lambda p: dist.Binomial(9, p),
        WORDS,
        stats.beta(0.5 + WORDS.sum(), 0.5 + (9 - WORDS).sum()),
    ),
    "Dirichlet-Categorical": (
        dist.Dirichlet(np.full(4, 0.5)),
        dist.Categorical,
        GROUPS,
        stats.dirichlet(0.5 + VOTES),
    ),
    "Dirichlet-Multinomial": (
        dist.Dirichlet(np.full(4, 2.0)),
        lambda p: dist.Multinomial(N, p),
        VOTES,
        stats.dirichlet(2 + VOTES),
    ),
    "Gamma-Poisson": (
        dist.Gamma(2, 3),
        dist.Poisson,
        COUNTS,
        stats.gamma(2 + COUNTS.sum(), scale=1 / (3 + N)),
    ),
    "Gamma-Exponential": (
        dist.Gamma(2, 3),
        dist.Exponential,
        WAITS,
        stats.gamma(2 + N, scale=1 / (3 + WAITS.sum())),
    ),
    "Gamma-Gamma": (
        dist.Gamma(2, 3),
        lambda rate: dist.Gamma(4, rate),
        WAITS,
        stats.gamma(2 + 4 * N, scale=1 / (3 + WAITS.sum())),
    ),
    "Gamma precision": (
        dist.Gamma(2, 3),
        lambda tau: dist.Normal(0, tau**-0.5),
        OUTCOME,
        stats.gamma(2 + N / 2, scale=1 / (3 + OUTCOME @ OUTCOME / 2)),
    ),
    "InverseGamma variance": (
        dist.InverseGamma(2, 3),
        lambda variance: dist.Normal(0, jnp.sqrt(variance)),
        OUTCOME,
        stats.invgamma(2 + N / 2, scale=3 + OUTCOME @ OUTCOME / 2),
    ),
    "Normal mean": (
        dist.Normal(1, 1),
        lambda mean: dist.Normal(mean, 1),
        OUTCOME,
        stats.norm((1 + OUTCOME.sum()) / (1 + N), (1 + N) ** -0.5),
    ),
    "Wishart precision": (
        dist.Wishart(4.0, SCALE),
        lambda precision: dist.MultivariateNormal(0, precision_matrix=precision),
        POINTS,
        stats.wishart(4 + N, np.linalg.inv(np.linalg.inv(SCALE) + POINTS.T @ POINTS)),
    ),
    "InverseWishart covariance": (
        dist.InverseWishart(4.0, SCALE),
        lambda cov: dist.MultivariateNormal(0, cov),
        POINTS,
        stats.invwishart(4 + N, SCALE + POINTS.T @ POINTS),
    ),
}


def all_pairs():
    for name, (prior, likelihood, data, _) in PAIRS.items():
        ppl.observe(f"data of {name}", likelihood(ppl.sample(name, prior)), data)


@pytest.mark.long
def test_each_conjugate_pair(x64):
    fit = vmp.fit(all_pairs, seed=0)
    point = {name: np.asarray(pair[3].mean()) for name, pair in PAIRS.items()}
    for name, (*_, posterior) in PAIRS.items():
        assert_close(fit.mean(name), posterior.mean())
        assert_close(fit.sd(name) ** 2, posterior.var())
        assert_close(fit.marginal(name).log_prob(point[name]), posterior.logpdf(point[name]))
    # By Bayes's rule, the evidence is the joint over the posterior at any point.
    posterior = sum(pair[3].logpdf(point[name]) for name, pair in PAIRS.items())
    assert_close(fit.log_evidence, ppl.log_joint(all_pairs)(point) - posterior)
    assert fit.converged and fit.diagnostics["objective_kind"] == "exact"


def test_normal_gamma_regression():
    fit = vbem.fit(models.scaled_regression, seed=0)
    shape = 3 / 2 * (np.eye(N) + 4 * DESIGN @ DESIGN.T)
    assert_close(fit.log_evidence, stats.multivariate_t(np.zeros(N), shape, 4).logpdf(OUTCOME))
    unit = np.linalg.inv(np.eye(3) / 4 + DESIGN.T @ DESIGN)
    mean = unit @ DESIGN.T @ OUTCOME
    rate = 3 + OUTCOME @ (OUTCOME - DESIGN @ mean) / 2
    assert_close(fit.mean("w"), mean)
    assert_close(fit.sd("w") ** 2, np.diag(unit) * rate / (1 + N / 2))
    assert isinstance(fit.marginal("w"), dist.MultivariateStudentT)
    assert_close(fit.marginal("tau").rate, rate)


@pytest.mark.long
def test_normal_inverse_wishart():
    def model():
        cov = ppl.sample("cov", dist.InverseWishart(4.0, SCALE))
        mean = ppl.sample("mean", dist.MultivariateNormal(0, cov / 0.1))
        ppl.observe("x", dist.MultivariateNormal(mean, cov), POINTS)

    fit, centre = vbem.fit(model, seed=0), POINTS.sum(0) / (N + 0.1)
    scatter = SCALE + POINTS.T @ POINTS - (N + 0.1) * np.outer(centre, centre)
    evidence = special.multigammaln((4 + N) / 2, 2) - special.multigammaln(2, 2)
    evidence += 2 * np.linalg.slogdet(SCALE)[1] - (4 + N) / 2 * np.linalg.slogdet(scatter)[1]
    assert_close(fit.log_evidence, evidence + np.log(0.1 / (N + 0.1)) - N * np.log(np.pi))
    assert_close(fit.mean("cov"), scatter / (N + 1))
    draws = fit.sample(4000, seed=0)["mean"]
    assert np.abs(draws.mean(0) - centre).max() < 4 * fit.sd("mean").max() / np.sqrt(4000)
    np.testing.assert_allclose(draws.std(0), fit.sd("mean"), rtol=4 / np.sqrt(2 * 4000))


@pytest.mark.long
def test_jointly_gaussian_sites_keep_their_correlation():
    fit = vbem.fit(models.hierarchy, seed=0)
    members = np.eye(4)[GROUPS]
    levels = 9 + np.eye(4)
    cov = members @ levels @ members.T + 4 * np.outer(DESIGN[:, 0], DESIGN[:, 0]) + 2.25 * np.eye(N)
    gain = levels @ members.T @ np.linalg.inv(cov)
    assert_close(fit.log_evidence, stats.multivariate_normal(np.zeros(N), cov).logpdf(OUTCOME))
    assert_close(fit.mean("level"), gain @ OUTCOME)
    assert_close(fit.sd("level") ** 2, np.diag(levels - gain @ members @ levels))


def test_a_finite_chain_with_zeros_in_its_table():
    moves, y = np.array([[0.6, 0.4, 0], [0, 0.7, 0.3], [0, 0, 1]]), np.array([0.2, 1.4, 0.7, 2, 2])

    def model():
        table, first = jnp.asarray(moves), dist.Categorical([1.0, 0, 0])
        z = ppl.sample("z", dist.MarkovChain(first, lambda s: dist.Categorical(table[s]), 5))
        ppl.observe("y", dist.Normal(z, 1), y)

    paths = np.array(list(itertools.product([0], *[range(3)] * 4)))
    joint = moves[paths[:, :-1], paths[:, 1:]].prod(1) * stats.norm.pdf(y, paths).prod(1)
    fit = vbem.fit(model, seed=0)
    assert_close(fit.log_evidence, np.log(joint.sum()))
    assert_close(fit.probs("z"), np.einsum("p,ptk->tk", joint / joint.sum(), np.eye(3)[paths]))


@pytest.mark.filterwarnings("ignore::ppl.DataWarning")
@pytest.mark.parametrize("is_masked", [False, True])
def test_rows_without_data_do_not_count_towards_a_mixtures_weights(is_masked):
    def model(y):
        weights = ppl.sample("weights", dist.Dirichlet(np.ones(2)))
        observe = ppl.effects.mask(ppl.observe, y != 0) if is_masked else ppl.observe
        with ppl.plate("row", len(y)):
            observe("y", dist.Mixture(weights, dist.Normal(np.array([-9.0, 9]), 1)), y)

    y = np.repeat([-9, 9, 0 if is_masked else np.nan], [1, 2, 20])
    fit = vbem.fit(model, y, steps=4, seed=0)
    assert_close(fit.marginal("weights").concentration, [2, 3])
    assert_close(fit.log_evidence, np.log(1 / 12) - 1.5 * np.log(2 * np.pi))
