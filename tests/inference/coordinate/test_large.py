"""What large problems get (chunks, opened residuals, clustered bags), tried at small sizes."""

import numpy as np
import pytest

from benchmarks import conjugate, conjugate_peers
from ppl.inference import vbem
from ppl.inference.mixtures.bags import bags_of
from ppl.structure.conjugacy import checking, contraction, derive, savings
from ppl.tracing.preparation import prepare
from tests.inference.coordinate.checks import assert_close, assert_rises
from tests.structure.conjugacy import models
from tests.structure.conjugacy.models import GROUPS, WORDS

pytestmark = pytest.mark.filterwarnings("ignore:vbem.fit has not converged")


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(contraction, "_AT_ONCE", 2**12)
    monkeypatch.setattr(contraction, "_CHUNK", 2**11)
    monkeypatch.setattr(checking, "_MOST_ENTRIES", 2**11)
    monkeypatch.setattr(savings, "_LARGE", 2**11)


@pytest.mark.long
def test_a_mixture_in_chunks_that_do_not_divide_its_rows(as_if_large, x64):
    x, probs = conjugate.blobs(1000)[:, :3], np.random.default_rng(0).dirichlet(np.ones(4), 1000)
    fit = vbem.fit(conjugate.gmm, (x, 4), init={"z": probs}, steps=5, seed=0)
    assert_close(fit.mean("mean"), conjugate_peers.gmm(x, probs)(5))
    assert_rises(fit)


@pytest.mark.long
def test_principal_components_with_opened_residuals(as_if_large, x64):
    x, scores = conjugate.factors(1000), np.random.default_rng(0).normal(size=(1000, 5))
    fit = vbem.fit(conjugate.ppca, x, init={"z": scores}, steps=5, seed=0)
    assert_close(fit.mean("loadings"), conjugate_peers.ppca(x, scores)(5))
    assert_rises(fit)


def test_tokens_come_in_bags_and_the_rows_of_a_mixture_do_not(x64):
    bags = bags_of(derive(prepare(models.lda, None)), "z")
    np.testing.assert_array_equal(bags.bag_of, GROUPS)
    np.testing.assert_array_equal(bags.counts.toarray(), np.eye(4)[GROUPS].T @ np.eye(7)[WORDS])
    assert bags_of(derive(prepare(models.poisson_mixture, None)), "z") is None


@pytest.mark.long
def test_the_topics_of_the_associated_press_after_three_steps(reference_data):
    train, held_out = conjugate.split_corpus()
    fit = vbem.fit(conjugate.lda, conjugate.tokens(train), steps=3, seed=0)
    assert conjugate.perplexity(fit.mean("topics"), held_out) < 3414  # scikit-learn's, at its end
