"""From one start, the derived updates are those of scikit-learn's specialised code."""

import types

import numpy as np
import pytest
from scipy import sparse, special
from sklearn import mixture
from sklearn.decomposition._lda import _update_doc_distribution

from ppl.inference import em, vbem, vmp
from tests.inference.coordinate.checks import assert_close, assert_rises
from tests.structure.conjugacy import models
from tests.structure.conjugacy.models import GROUPS, POINTS, WORDS

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:.*converge")]

START = np.random.default_rng(1).dirichlet(np.ones(3), len(POINTS))


def fitted(kind, updates, **options):
    class Started(kind):
        def _initialize_parameters(self, x, *_, **__):
            self._initialize(x, START)  # the first update

    return Started(n_components=3, max_iter=updates - 1, tol=0, reg_covar=0, **options).fit(POINTS)


@pytest.mark.parametrize("engine", [vbem, vmp], ids=["vbem", "vmp"])
def test_bayesian_gaussian_mixture(engine):
    fit = engine.fit(models.gmm, init={"z": START}, steps=12, seed=0)
    peer = fitted(
        mixture.BayesianGaussianMixture,
        12,
        weight_concentration_prior_type="dirichlet_distribution",
        weight_concentration_prior=1,
        mean_precision_prior=0.1,
        mean_prior=np.zeros(2),
        degrees_of_freedom_prior=4,
        covariance_prior=np.eye(2),
    )
    assert_close(fit.marginal("weights").concentration, peer.weight_concentration_)
    assert_close(fit.mean("mean"), peer.means_)
    assert_close(fit.mean("precision"), peer.precisions_)
    assert_close(fit.probs("z"), peer.predict_proba(POINTS))
    assert_rises(fit)


def test_gaussian_mixture_by_em():
    fit = em.fit(models.gmm, objective="mle", init={"z": START}, steps=8, seed=0)
    peer = fitted(mixture.GaussianMixture, 8)
    assert_close(fit.mean("weights"), peer.weights_)
    assert_close(fit.mean("mean"), peer.means_)
    assert_close(fit.mean("precision"), peer.precisions_)
    assert_close(fit.history[-1], peer.score_samples(POINTS).sum())
    assert_rises(fit)


def test_latent_dirichlet_allocation():
    counts = sparse.csr_matrix((np.ones(len(WORDS)), (GROUPS, WORDS)))
    topics, shares = 0.3 + START.T @ np.eye(7)[WORDS], 0.5 + np.eye(4)[GROUPS].T @ START
    for _ in range(9):
        # scikit-learn draws each document's start, so a stand-in generator hands it the last one.
        last = types.SimpleNamespace(gamma=lambda *_, shares=shares: shares.copy())
        logs = np.exp(special.digamma(topics) - special.digamma(topics.sum(1, keepdims=True)))
        topics = 0.3 + logs * _update_doc_distribution(counts, logs, 0.5, 0, 0, True, last)[1]
        shares = _update_doc_distribution(counts, logs, 0.5, 1, 0, False, last)[0]
    fit = vbem.fit(models.lda, init={"z": START}, steps=10, seed=0)
    assert_close(fit.marginal("topics").concentration, topics)
    assert_close(fit.marginal("shares").concentration, shares)
    assert_rises(fit)


def test_em_finds_the_optimum_of_old_faithful_from_every_seed(reference_data):
    table = np.genfromtxt(reference_data / "classic" / "faithful.csv", delimiter=",", names=True)
    x = np.stack([table["eruptions"], table["waiting"]], 1)
    for seed in range(10):
        fit = em.fit(models.gmm_covariances, x, objective="mle", seed=seed)
        assert fit.converged and fit.history[-1] == pytest.approx(-1130.26396, abs=1e-5)
        assert np.sort(fit.mean("weights")) == pytest.approx([0.35587, 0.64413], abs=1e-5)
