"""Each piece of advice in a warning is followed to the letter, and must mend the fit."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

import ppl
from ppl import distributions as dist
from ppl.inference import mcmc

pytestmark = pytest.mark.long


def complaint(model, data=None, **options):
    with pytest.warns(ppl.ConvergenceWarning) as caught:
        assert not mcmc.fit(model, data, seed=0, **options).converged
    return str(caught[0].message)


def mended(model, data=None, **options):
    return mcmc.fit(model, data, seed=0, **options).converged


def advised(pattern, text, **names):
    """The value of the code that a warning gives."""
    return eval(re.search(pattern, text)[0], {"ppl": ppl, "mcmc": mcmc, "dist": dist, **names})


def as_chain(scale):
    ppl.sample("x", dist.MarkovChain(dist.Normal(0, 1), lambda x: dist.Normal(x, scale), 10))


def as_scan(scale):
    ppl.scan(lambda x, _: (ppl.sample("x", dist.Normal(x, scale)), None), 0.0, np.arange(10))


@pytest.mark.parametrize("series", [as_chain, as_scan])
def test_noncentre_mends_the_funnel_of_a_series(series):
    def model():
        series(ppl.sample("scale", dist.HalfNormal(1)))

    # NUTS would refine its steps and a flexible warm-up shorten them, and then few might diverge.
    text = complaint(model, kernel=mcmc.HMC(), warmup=500)
    assert mended(advised(r"ppl.effects.noncentre\(.*?\)", text, model=model))


def test_noncentre_is_not_advised_where_it_refuses_but_a_prior_is():
    def model(prior):
        scale = ppl.sample("scale", prior())
        ppl.sample("x", dist.Truncated(dist.Normal(0, scale), low=-100).expand((9,)))

    text = complaint(lambda: model(lambda: dist.LogNormal(0, 2.5)), kernel=mcmc.HMC())
    assert "noncentre" not in text and "prior that keeps it from 0" in text
    assert mended(lambda: model(lambda: dist.LogNormal(0, 0.2)))


def walled():
    x = ppl.sample("x", dist.Normal(0, 1))
    ppl.factor("wall", -jnp.exp(8 * (x - 0.5)))


@pytest.mark.parametrize(
    ("kernel", "warmup"),
    [
        (mcmc.HMC(target_accept=0.5), 500),  # A flexible warm-up would shorten the steps itself.
        (mcmc.Gibbs(blocks={"x": mcmc.NUTS(target_accept=0.5)}), None),
    ],
)
def test_shorter_steps_mend_divergences(kernel, warmup):
    text = complaint(walled, kernel=kernel, warmup=warmup)
    kernel = advised(r"mcmc\.\S+( \S+)?\)(?=[.,])", text)
    assert mended(walled, kernel=kernel, warmup=warmup, draws=2000)


def test_a_support_mends_an_invalid_parameter():
    def model(prior):
        ppl.observe("y", dist.Bernoulli(ppl.sample("p", prior)), [1, 1, 1])

    text = complaint(lambda: model(dist.Normal(0.5, 0.3)), kernel=mcmc.NUTS(target_accept=0.99))
    assert "give it a support" in text and "shorter steps" not in text
    assert mended(lambda: model(dist.Truncated(dist.Normal(0.5, 0.3), 0, 1)), draws=2000)


def test_a_block_mends_correlated_gibbs_updates():
    def model():
        a, b = ppl.sample("a", dist.Normal(0, 1)), ppl.sample("b", dist.StudentT(30, 0, 1))
        ppl.observe("y", dist.Normal(a + b, 0.15), 0.0)

    text = complaint(model, kernel=mcmc.Gibbs())
    assert mended(model, kernel=advised(r"mcmc.Gibbs\(.*\)", text))


def test_an_ordered_prior_fixes_the_labels():
    y = np.random.default_rng(0).normal([-0.8, 0.8], 1, (100, 2)).ravel()

    unequal = dist.Normal(np.array([-0.1, 0.1]), 5)

    def model(prior, ordered=None):
        mean = ppl.sample("mean", ordered or prior)
        if ordered:
            ppl.factor("prior", prior.log_prob(mean))
        ppl.observe("y", dist.Mixture([0.5, 0.5], dist.Normal(mean, 1)), y)

    text = complaint(lambda: model(unequal), init={"mean": [-1.0, 1.0]})
    assert "labelling" in text and "one prior" in text
    assert mended(lambda: model(unequal, advised(r"dist.Flat\(.*?\)", text)))
    assert mended(lambda: model(dist.Normal(np.zeros(2), 5)))
