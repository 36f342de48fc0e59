"""With loops, a fit is converged only if its marginals pass a check."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import ppl
from ppl import distributions as dist
from ppl.inference import bp, exact
from ppl.inference.bp import checking
from ppl.inference.bp.gibbs import Gibbs
from ppl.inference.bp.lanczos import normal_draws
from ppl.structure.graphs.graph import FactorBatch, FactorGraph
from ppl.structure.solve import plan_discrete
from tests.inference.bp.test_engine import ising


@pytest.fixture(params=["by elimination", "by draws"])
def is_narrow(request, monkeypatch):
    if request.param == "by draws":
        monkeypatch.setattr(checking, "_CHEAP", 1)
    return request.param == "by elimination"


def odd_ring():
    colour = ppl.sample("colour", dist.Bernoulli(np.full(5, 0.5)))
    ppl.factor("differ", jnp.where(colour != jnp.roll(colour, 1), 0, -jnp.inf))


def test_a_contradiction_around_a_loop(is_narrow):
    if is_narrow:
        for engine in (bp.fit, bp.most_probable):
            with pytest.raises(ppl.DataError, match="probability zero"):
                engine(odd_ring)
    else:
        with pytest.warns(ppl.ConvergenceWarning, match="'differ'.*probability zero"):
            assert not bp.fit(odd_ring, seed=0).converged


def test_a_cold_magnet_has_two_modes(is_narrow):
    data = np.full((6, 6), 0.002), 0.8
    assert np.abs(exact.fit(ising, data).mean("up") - 0.5).max() < 0.04
    with pytest.warns(ppl.ConvergenceWarning, match=r"'up\[\d, \d\] == \d' has a mean"):
        fit = bp.fit(ising, data, seed=0)
    assert fit.mean("up").min() > 0.9
    assert not fit.converged and fit.diagnostics["optimizer_converged"]


@pytest.mark.parametrize(("field", "coupling"), [(1.0, 0.3), (0.0, 0.8)])
def test_good_marginals_pass(is_narrow, field, coupling):
    data = field * np.random.default_rng(0).normal(size=(6, 6)), coupling
    fit, truth = bp.fit(ising, data, seed=0), exact.fit(ising, data)
    assert np.abs((fit.mean("up") - truth.mean("up")) / truth.sd("up")).max() < 0.1
    assert fit.converged


def test_short_loops_that_count_evidence_twice(is_narrow):
    def model():
        cause = ppl.sample("cause", dist.Bernoulli(0.5))
        copies = ppl.sample("copies", dist.Bernoulli(jnp.full(3, 0.08 + 0.84 * cause)))
        ppl.sample("all", dist.Bernoulli(0.01 + 0.98 * copies.prod()))

    assert exact.fit(model).mean("all") > 0.38
    with pytest.warns(ppl.ConvergenceWarning, match="'all == "):
        assert bp.fit(model, seed=0).mean("all") < 0.14


def field_on_a_torus(pull):
    x = ppl.sample("x", dist.Normal(np.zeros((6, 6)), pull**-0.5))
    for axis in (0, 1):
        ppl.factor(f"smooth {axis}", -((x - jnp.roll(x, 1, axis)) ** 2) / 2)


def test_gaussian_variances(is_narrow):
    assert bp.fit(field_on_a_torus, 2.0, seed=0).converged
    with pytest.warns(ppl.ConvergenceWarning, match="times too small"):
        fit = bp.fit(field_on_a_torus, 0.01, seed=0)
    assert not fit.converged and (fit.sd("x") < exact.fit(field_on_a_torus, 0.01).sd("x") / 2).all()


def test_an_improper_gaussian_with_loops(is_narrow):
    def model():
        x = ppl.sample("x", dist.Normal(np.zeros(4), 1))
        ppl.factor("attract", 0.17 * (x.sum() ** 2 - x @ x))

    if is_narrow:
        with pytest.raises(ppl.InferenceError, match="improper"):
            bp.fit(model)
    else:
        with pytest.warns(ppl.ConvergenceWarning, match="improper"):
            assert not bp.fit(model, seed=0).converged


def test_gibbs_sweeps_reach_the_marginals():
    rng, sizes = np.random.default_rng(0), np.array([2, 3, 4, 2, 3])
    scopes = [*itertools.combinations(range(5), 2), (2, 0, 4), (1,)]
    batches = [
        FactorBatch(np.array([x]), rng.normal(size=(1, *sizes[list(x)])) / 2) for x in scopes
    ]
    batches.append(FactorBatch(np.array([[0, 1], [3, 4]]), rng.normal(size=(2, 2, 3))))
    graph = FactorGraph(sizes, tuple(batches))
    gibbs, tally = Gibbs(graph, rng), np.zeros((4, 5, 4000))
    states = gibbs.start(np.eye(4)[[0] * 5], 4000)
    for _ in range(30):
        gibbs.sweep(states)
    gibbs.sweep(states, tally)
    errors = np.abs(tally.mean(-1).T - plan_discrete(graph).marginals(graph.tables))
    assert (errors <= 4 * tally.std(-1).T / np.sqrt(4000)).all()


def test_lanczos_takes_the_inverse_square_root():
    precision = np.eye(50) - 0.49 * (np.eye(50, k=1) + np.eye(50, k=-1))
    noise, (values, vectors) = (
        np.random.default_rng(0).normal(size=(50, 3)),
        np.linalg.eigh(precision),
    )
    expected = vectors / np.sqrt(values) @ vectors.T @ noise
    np.testing.assert_allclose(
        normal_draws(sparse.csr_array(precision), noise), expected, atol=0.01
    )
