"""Mixtures as users write them: starts, labels and size."""

import numpy as np
import pytest

import ppl
from ppl import distributions as dist
from tests.inference.mcmc.gibbs.checks import methods, run

pytestmark = pytest.mark.long

RNG = np.random.default_rng(0)


def test_a_marginal_mixture_far_from_zero_finds_all_its_components():
    centres = 1e8 + 10.0 * np.arange(8)
    y = np.repeat(centres, 25) + RNG.normal(size=200)

    def model():
        weights = ppl.sample("weights", dist.Dirichlet(np.ones(8)))
        with ppl.plate("component", 8):
            centre = ppl.sample("centre", dist.Normal(1e8, 100))
            variance = ppl.sample("variance", dist.InverseGamma(2, 1))
        with ppl.plate("row", 200):
            ppl.observe("y", dist.Mixture(weights, dist.Normal(centre, variance**0.5)), y)

    fit = run(model, chains=4, draws=500, collapse="weights")
    assert "NUTS" not in methods(fit)
    assert fit.converged
    assert set(fit.draws) == {"weights", "centre", "variance"}
    np.testing.assert_allclose(
        np.sort(fit.mean("centre")), y.reshape(8, 25).mean(1), rtol=0, atol=0.03
    )


def test_priors_that_tell_the_classes_apart_decide_their_labels():
    truth, rater = RNG.integers(2, size=60), np.arange(5)
    labels = truth[:, None] ^ (RNG.random((60, 5)) < 0.1)

    def model():
        confusion = ppl.sample("confusion", dist.Dirichlet(1 + 2 * np.eye(2)).expand((5, 2)))
        z = ppl.sample("z", dist.Bernoulli(0.5).expand((60,)))
        ppl.observe("label", dist.Categorical(confusion[rater, z[:, None]]), labels)

    fit = run(model, draws=200, init={"z": 1 - truth})
    assert (fit.probs("z").argmax(1) == truth).mean() > 0.95


def test_a_collapsed_topic_model_never_holds_tokens_by_vocabulary(tmp_path):
    tokens, terms = 100_000, 50_000  # which would be 40 GB
    words = RNG.integers(terms, size=tokens)

    def model(words):
        topics = ppl.sample("topics", dist.Dirichlet(np.ones((2, terms))))
        z = ppl.sample("z", dist.Bernoulli(0.5).expand((tokens,)))
        ppl.observe("word", dist.Categorical(topics[z]), words)

    fit = run(model, words, collapse="topics", chains=1, warmup=0, draws=2)
    assert methods(fit).endswith("z: a collapsed sweep, with topics integrated out")
    fit.save(tmp_path / "fit")
    assert ppl.load(tmp_path / "fit", model).draws["z"].shape == (1, 2, tokens)
    with pytest.raises(ppl.ModelError, match="log density of 'word' has changed"):
        ppl.load(tmp_path / "fit", lambda words: model(words[::-1]))
