"""Ordinary models get exact draws throughout, and agree with weighted draws from their priors."""

import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from tests.inference.mcmc.gibbs.checks import LIMIT, methods, run, worst_error

pytestmark = pytest.mark.long

N = 200_000
DRAW = np.arange(N)[:, None]
X = np.array([[1.0, -1.0], [1.0, 0.5], [0.3, 1.5], [-1.0, 0.2]])
Y = np.array([-0.8, 1.1, np.nan, 1.5])
COUNTS = np.array([0, 1, 6, 4])
ITEM, RATER, LABEL = np.array([[0, 0, 1, 1, 2, 2, 2], [0, 1, 0, 1, 0, 1, 1], [0, 0, 1, 0, 1, 1, 1]])
SKILL = np.array([[3.0, 1.0], [1.0, 2.0]])


def choose(rng, probs):
    """States 0 and 1, with the probabilities on the last axis."""
    return (rng.random(probs.shape[:-1]) < probs[..., 1]).astype(int)


def assignments(rng):
    weights = rng.dirichlet([1, 2], N)
    return {"weights": weights, "z": choose(rng, np.repeat(weights[:, None], 4, 1))}


def normal_terms(mean, sd):
    return np.nan_to_num(stats.norm.logpdf(Y, mean, sd))


def poisson_mixture():
    weights = ppl.sample("weights", dist.Dirichlet(np.array([1.0, 2.0])))
    with ppl.plate("component", 2):
        rate = ppl.sample("rate", dist.Gamma(2, 1))
    with ppl.plate("row", 4):
        z = ppl.sample("z", dist.Categorical(weights))
        ppl.observe("count", dist.Poisson(rate[z]), COUNTS)


def poisson_mixture_prior(rng):
    draws = assignments(rng) | {"rate": rng.gamma(2, 1, (N, 2))}
    return draws, stats.poisson.logpmf(COUNTS, draws["rate"][DRAW, draws["z"]])


def regression_mixture():
    weights = ppl.sample("weights", dist.Dirichlet(np.array([1.0, 2.0])))
    with ppl.plate("component", 2):
        slopes = ppl.sample("slopes", dist.Normal(np.zeros(2), 1).independent(1))
        variance = ppl.sample("variance", dist.InverseGamma(5, 3))
    with ppl.plate("row", 4):
        z = ppl.sample("z", dist.Categorical(weights))
        ppl.observe("y", dist.Normal((X * slopes[z]).sum(-1), variance[z] ** 0.5), Y)


def regression_mixture_prior(rng):
    draws, slopes = assignments(rng), rng.normal(size=(N, 2, 2))
    variance, own = 1 / rng.gamma(5, 1 / 3, (N, 2)), (DRAW, draws["z"])
    terms = normal_terms((X * slopes[own]).sum(-1), variance[own] ** 0.5)
    return draws | {"slopes": slopes, "variance": variance}, terms


def dawid_skene():
    prevalence = ppl.sample("prevalence", dist.Dirichlet(np.ones(2)))
    with ppl.plate("rater", 2), ppl.plate("class", 2):
        confusion = ppl.sample("confusion", dist.Dirichlet(SKILL[None]))
    with ppl.plate("item", 3):
        truth = ppl.sample("truth", dist.Categorical(prevalence))
    with ppl.plate("rating", len(LABEL)):
        ppl.observe("label", dist.Categorical(confusion[RATER, truth[ITEM]]), LABEL)


def dawid_skene_prior(rng):
    prevalence = rng.dirichlet([1, 1], N)
    confusion = np.stack([rng.dirichlet(row, (N, 2)) for row in SKILL], 2)
    truth = choose(rng, np.repeat(prevalence[:, None], 3, 1))
    terms = np.log(confusion[DRAW, RATER, truth[:, ITEM], LABEL])
    return {"prevalence": prevalence, "confusion": confusion, "truth": truth}, terms


def hmm():
    moves = ppl.sample("moves", dist.Dirichlet(SKILL))
    with ppl.plate("state", 2):
        mean, tau = ppl.sample("mean", dist.Normal(0, 1)), ppl.sample("tau", dist.Gamma(3, 2))
    start = dist.Categorical(np.array([1.0, 0.0]))
    z = ppl.sample("z", dist.MarkovChain(start, lambda s: dist.Categorical(moves[s]), 4))
    ppl.observe("y", dist.Normal(mean[z], tau[z] ** -0.5), Y)


def hmm_prior(rng):
    moves, z = np.stack([rng.dirichlet(row, N) for row in SKILL], 1), np.zeros((N, 4), int)
    mean, tau = rng.normal(size=(N, 2)), rng.gamma(3, 1 / 2, (N, 2))
    for t in range(1, 4):
        z[:, t] = choose(rng, moves[DRAW[:, 0], z[:, t - 1]])
    terms = normal_terms(mean[DRAW, z], tau[DRAW, z] ** -0.5)
    return {"moves": moves, "mean": mean, "tau": tau, "z": z}, terms


def relevance():
    tau = ppl.sample("tau", dist.Gamma(3, 2))
    with ppl.plate("feature", 2):
        alpha = ppl.sample("alpha", dist.Gamma(2, 2))
        w = ppl.sample("w", dist.Normal(0, alpha**-0.5))
    ppl.observe("y", dist.Normal(X @ w, tau**-0.5), Y)


def relevance_prior(rng):
    tau, alpha = rng.gamma(3, 1 / 2, (N, 1)), rng.gamma(2, 1 / 2, (N, 2))
    w = rng.normal(0, alpha**-0.5)
    return {"tau": tau, "alpha": alpha, "w": w}, normal_terms(w @ X.T, tau**-0.5)


PRIORS = {
    poisson_mixture: poisson_mixture_prior,
    regression_mixture: regression_mixture_prior,
    dawid_skene: dawid_skene_prior,
    hmm: hmm_prior,
    relevance: relevance_prior,
}


@pytest.mark.filterwarnings("ignore:Missing values")
@pytest.mark.parametrize("model", PRIORS)
def test_posterior_moments(model):
    draws, terms = PRIORS[model](np.random.default_rng(0))
    weights = np.exp(terms.sum(1))
    weights /= weights.sum()
    fit = run(model, draws=5000)
    assert "NUTS" not in methods(fit)
    for name, prior in draws.items():
        for power in (1, 2):
            values = prior.reshape(N, -1) ** power
            mean = weights @ values
            error = np.sqrt(weights**2 @ (values - mean) ** 2)
            assert worst_error(fit.draws[name].reshape(2, 5000, -1) ** power, mean, error) < LIMIT
