"""Awkward data give the right answer, or an error that says what is wrong."""

import jax.numpy as jnp
import numpy as np
import pytest

import ppl
from ppl import distributions as dist
from ppl.inference import em, vbem
from tests.inference.accuracy.marks import may_be_far_off
from tests.inference.coordinate.checks import assert_close, assert_rises
from tests.structure.conjugacy import models
from tests.structure.conjugacy.models import POINTS

# The optimum is under test here. Its marginals miss the chance that a spare cluster is in use.
pytestmark = [pytest.mark.long, may_be_far_off]


def mixture(x, centre):
    weights = ppl.sample("weights", dist.Dirichlet(np.full(4, 0.01)))
    with ppl.plate("cluster", 4):
        precision = ppl.sample("precision", dist.Wishart(3.0, np.eye(2) / 3))
        mean = ppl.sample("mean", dist.MultivariateNormal(centre, precision_matrix=precision / 20))
    with ppl.plate("row", len(x)):
        z = ppl.sample("z", dist.Categorical(weights))
        ppl.observe("x", dist.MultivariateNormal(mean[z], precision_matrix=precision[z]), x)


@pytest.fixture(scope="module")
def plain():
    return vbem.fit(mixture, (POINTS, np.full(2, 2.0)), seed=0)


def test_spare_clusters_empty_and_return_to_their_prior(plain):
    is_empty = plain.probs("z").sum(0) < 1e-6
    assert is_empty.sum() == 2
    assert_close(plain.mean("mean")[is_empty], 2, 1e-6)
    assert_close(plain.mean("precision")[is_empty], [np.eye(2)] * 2, 1e-6)
    assert_rises(plain)


def test_data_offset_by_1e8(plain):
    far = vbem.fit(mixture, (POINTS + 1e8, np.full(2, 2 + 1e8)), seed=0)
    order, far_order = (np.argsort(x.mean("weights"))[2:] for x in (plain, far))
    assert_close(far.log_evidence, plain.log_evidence, 1e-7)
    assert_close(far.mean("mean")[far_order] - 1e8, plain.mean("mean")[order], 1e-5)
    assert_close(far.mean("precision")[far_order], plain.mean("precision")[order], 1e-5)


def test_float32_keeps_a_precision_far_from_the_origin():
    y = (1000 + np.random.default_rng(0).normal(size=1000)).astype("float32")

    def model():
        mean, tau = ppl.sample("mean", dist.Flat()), ppl.sample("tau", dist.Gamma(1, 1))
        ppl.observe("y", dist.Normal(mean, tau**-0.5), y)

    fit = vbem.fit(model, dtype="float32", seed=0)
    assert_close(fit.mean("tau"), 500.5 / (1 + 500 * y.var(dtype=float)), 1e-4)


def test_identical_points_have_a_posterior_but_no_maximum_likelihood():
    x = np.full((30, 2), 3.0)
    fit = vbem.fit(mixture, (x, np.full(2, 2.0)), seed=0)
    assert_close(fit.mean("mean")[fit.mean("weights").argmax()], (90 + 0.1) / 30.05)
    with pytest.raises(ppl.InferenceError, match=r"(?s)duplicates.*models.py"):
        em.fit(models.gmm, x, objective="mle", seed=0)


def test_data_that_a_table_rules_out():
    def model(y):
        weights = ppl.sample("weights", dist.Dirichlet(np.ones(2)))
        with ppl.plate("row", len(y)):
            z = ppl.sample("z", dist.Categorical(weights))
            ppl.observe("y", dist.Categorical(jnp.array([[1.0, 0, 0], [0, 1, 0]])[z]), y)

    assert_close(vbem.fit(model, [0, 0, 0, 1], seed=0).marginal("weights").concentration, [4, 2])
    with pytest.raises(ppl.Error, match="'y'"):
        vbem.fit(model, [0, 0, 2, 1], seed=0)
