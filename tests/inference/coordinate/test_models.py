"""Each fit must be a fixed point of the model's updates, as they are derived on paper."""

import itertools

import numpy as np
import pytest
from scipy import special

import ppl
from ppl import distributions as dist
from ppl.inference import vbem, vmp
from tests.inference.accuracy.marks import far_off
from tests.inference.coordinate.checks import assert_close, assert_rises
from tests.structure.conjugacy import models
from tests.structure.conjugacy.models import COUNTS, DESIGN, GROUPS, OUTCOME

pytestmark = pytest.mark.long

NEAR = 1e-4  # a run ends within 1e-10 nats of its optimum, so within about 1e-5 in its parameters


def dirichlet_logs(counts):
    return special.digamma(counts) - special.digamma(counts.sum(-1, keepdims=True))


def gamma_logs(shape, rate):
    return special.digamma(shape) - np.log(rate)


def test_a_poisson_mixture():
    fit = vbem.fit(models.poisson_mixture, seed=0)
    probs = fit.probs("z")
    counts, shape, rate = 1 + probs.sum(0), 1 + COUNTS @ probs, 0.1 + probs.sum(0)
    logits = dirichlet_logs(counts) + np.outer(COUNTS, gamma_logs(shape, rate)) - shape / rate
    assert_close(probs, special.softmax(logits, 1), NEAR)
    assert_close(fit.marginal("rate").concentration, shape, NEAR)
    # With the shared sites at their best, they integrate out of the bound.
    bound = special.betaln(*counts) + special.entr(probs).sum() - special.gammaln(COUNTS + 1).sum()
    bound += (np.log(0.1) + special.gammaln(shape) - shape * np.log(rate)).sum()
    assert_close(fit.log_evidence, bound)
    assert fit.converged and fit.evidence_kind == "bound"
    assert np.abs(fit.mean("rate") - [2, 15]).max() < 3 * fit.sd("rate").max()
    assert_rises(fit)


def test_a_mixture_of_regressions():
    rng = np.random.default_rng(0)
    x, slopes = rng.normal(size=(200, 2)), np.array([[2.0, -1.0], [-2.0, 0.5]])
    y = (x * slopes[rng.integers(2, size=200)]).sum(1) + 0.4 * rng.normal(size=200)
    fit = vbem.fit(models.regression_mixture, (x, y), seed=0)
    probs, variance = fit.probs("z"), fit.marginal("variance")
    tau = variance.concentration / variance.rate
    cov = np.linalg.inv(np.eye(2) / 25 + np.einsum("k,nk,ni,nj->kij", tau, probs, x, x))
    mean = np.einsum("kij,k,nk,nj,n->ki", cov, tau, probs, x, y)
    misfit = (y[:, None] - x @ mean.T) ** 2 + np.einsum("ni,kij,nj->nk", x, cov, x)
    shape, rate = 2 + probs.sum(0) / 2, 1 + (probs * misfit).sum(0) / 2
    logits = dirichlet_logs(1 + probs.sum(0)) + (gamma_logs(shape, rate) - tau * misfit) / 2
    assert_close(fit.mean("slopes"), mean, NEAR)
    assert_close(variance.rate, rate, NEAR)
    assert_close(probs, special.softmax(logits, 1), NEAR)
    assert np.abs(mean[np.argsort(-mean[:, 0])] - slopes).max() < 4 * fit.sd("slopes").max()
    assert_rises(fit)


def test_dawid_skene():
    rng = np.random.default_rng(0)
    truth, (item, rater) = rng.integers(3, size=100), np.indices((100, 5)).reshape(2, -1)
    is_right = rng.random(500) < np.array([0.9, 0.8, 0.8, 0.1, 0.1])[rater]
    label = np.where(is_right, truth[item], rng.integers(3, size=500))
    fit = vmp.fit(models.dawid_skene, (item, rater, label), seed=0)
    probs, votes = fit.probs("truth"), np.eye(3)[label].reshape(100, 5, 3)
    confusion = 1 + 2 * np.eye(3) + np.einsum("ik,irl->rkl", probs, votes)
    logits = np.einsum("irl,rkl->ik", votes, dirichlet_logs(confusion))
    assert_close(fit.marginal("confusion").concentration, confusion, NEAR)
    assert_close(probs, special.softmax(logits + dirichlet_logs(1 + probs.sum(0)), 1), NEAR)
    assert (probs.argmax(1) == truth).mean() > (votes.sum(1).argmax(1) == truth).mean()
    assert_rises(fit)


def test_a_bayesian_hidden_markov_model():
    y = np.array([0.1, -0.4, 0.9, 4.2, 3.1, 2.2, 5.0, 0.3, 0.0, 4.4])
    with far_off():  # with only ten steps
        fit = vbem.fit(models.hmm, y, seed=0)
    moves, tau = fit.marginal("moves").concentration, fit.marginal("tau")
    misfit = (y[:, None] - fit.mean("mean")) ** 2 + fit.sd("mean") ** 2
    emitted = (gamma_logs(tau.concentration, tau.rate) - fit.mean("tau") * misfit) / 2
    paths = np.eye(2)[list(itertools.product(range(2), repeat=len(y)))]
    taken = np.einsum("pti,ptj->pij", paths[:, :-1], paths[:, 1:])
    logits = (paths * emitted).sum((1, 2)) + (taken * dirichlet_logs(moves)).sum((1, 2))
    probs, counts = (np.tensordot(special.softmax(logits), x, 1) for x in (paths, taken))
    assert_close(fit.probs("z"), probs, NEAR)
    assert_close(moves, 1 + counts, NEAR)
    assert_close(tau.rate, 1 + (probs * misfit).sum(0) / 2, NEAR)
    assert_close(fit.sd("mean") ** -2, 0.01 + fit.mean("tau") * probs.sum(0), NEAR)
    assert np.ptp(fit.mean("mean")) > 3
    assert_rises(fit)


def test_regression_with_a_precision_for_each_weight():
    fit = vbem.fit(models.relevance, seed=0)
    alpha, tau = fit.mean("alpha"), fit.mean("tau")
    cov = np.linalg.inv(np.diag(alpha) + tau * DESIGN.T @ DESIGN)
    mean = tau * cov @ DESIGN.T @ OUTCOME
    misfit = ((OUTCOME - DESIGN @ mean) ** 2).sum() + np.trace(DESIGN @ cov @ DESIGN.T)
    assert_close(fit.marginal("w").covariance_matrix, cov, NEAR)
    assert_close(alpha, 0.51 / (0.01 + (mean**2 + np.diag(cov)) / 2), NEAR)
    assert_close(tau, 15.01 / (0.01 + misfit / 2), NEAR)
    assert alpha[1] > 10 * alpha[[0, 2]].max()  # the second column has no effect
    assert_rises(fit)


def test_principal_components_with_missing_entries():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 2)) @ rng.normal(size=(2, 5)) * 2 + 0.3 * rng.normal(size=(60, 5))
    seen = rng.random(x.shape) < 0.8
    rotations = pytest.warns(ppl.ConvergenceWarning, match="'loadings.*too small")
    with rotations, pytest.warns(ppl.DataWarning, match="Missing values"):
        fit = vbem.fit(models.ppca, np.where(seen, x, np.nan), seed=0)
    z, tau = fit.marginal("z"), fit.mean("tau")
    seconds = z.covariance_matrix + z.loc[:, :, None] * z.loc[:, None, :]
    cov = np.linalg.inv(np.eye(2) + tau * np.einsum("nd,nij->dij", seen, seconds))
    mean = tau * np.einsum("dij,nd,nj->id", cov, seen * x, z.loc)
    assert_close(fit.mean("loadings"), mean, NEAR)
    assert (z.loc @ mean - x)[~seen].std() < x.std() / 2
    assert_rises(fit)


def test_a_zero_inflated_poisson():
    counts = COUNTS * (GROUPS > 0) // 4

    def model():
        share, rate = ppl.sample("share", dist.Beta(1, 1)), ppl.sample("rate", dist.Gamma(1, 1))
        with ppl.plate("row", len(counts)):
            z = ppl.sample("z", dist.Bernoulli(share))
            ppl.observe("counts", dist.Poisson(z * rate), counts)

    fit = vbem.fit(model, seed=0)
    active = fit.probs("z")[:, 1]
    rate = (1 + counts.sum()) / (1 + active.sum())
    odds = special.digamma(1 + active.sum()) - special.digamma(1 + (1 - active).sum()) - rate
    assert_close(active, np.where(counts > 0, 1, special.expit(odds)), NEAR)
    assert_close(fit.mean("rate"), rate, NEAR)
    assert_rises(fit)


def test_a_fitted_normal_beside_a_conjugate_one():
    y = (DESIGN[:, 0] + DESIGN[:, 1] * DESIGN[:, 2] > 0).astype(int)

    def model():
        alpha = ppl.sample("alpha", dist.Gamma(2, 2))
        w = ppl.sample("w", dist.Normal(np.zeros(3), alpha**-0.5))
        ppl.observe("y", dist.Bernoulli(logits=DESIGN @ w), y)

    fit = vbem.fit(model, seed=0)
    w, alpha = fit.mean("w"), fit.mean("alpha")
    cov, (nodes, weights) = fit.marginal("w").covariance_matrix, special.roots_hermitenorm(40)
    sds = np.sqrt(np.einsum("ni,ij,nj->n", DESIGN, cov, DESIGN))
    chances = special.expit((DESIGN @ w)[:, None] + sds[:, None] * nodes)
    mean, variance = (x @ weights / weights.sum() for x in (chances, chances * (1 - chances)))
    # The conditions of Opper and Archambeau (2009), to the accuracy of a grid in three dimensions.
    assert_close(DESIGN.T @ (y - mean), alpha * w, 1e-3)
    assert_close(cov, np.linalg.inv(alpha * np.eye(3) + DESIGN.T * variance @ DESIGN), 1e-3)
    assert_close(alpha, 3.5 / (2 + (w @ w + np.trace(cov)) / 2), NEAR)
    assert fit.evidence_kind == "bound"
    assert any(line.startswith("w: a fitted normal") for line in fit.diagnostics["updates"])
    assert_rises(fit)
