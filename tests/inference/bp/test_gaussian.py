import numpy as np
import pytest
from numpy.testing import assert_allclose

from ppl.errors import InferenceError
from ppl.inference.bp.gaussian import GaussianBP
from ppl.inference.bp.propagation import Options
from ppl.structure.graphs.graph import GaussianGraph
from tests.inference.bp.graphs import VARIANTS, settle, variant_name

each_variant = pytest.mark.parametrize("variant", VARIANTS, ids=variant_name)


def graph_of(precision, linear, reference=0.0):
    rows, columns = np.tile(np.nonzero(precision), 2)  # each entry comes in two halves
    reference = np.full(len(linear), reference)
    return GaussianGraph(
        len(linear), rows, columns, precision[rows, columns] / 2, linear, 1.5, reference
    )


def random_problem(rng, size, pairs):
    """A diagonally dominant precision, on scales that span twelve orders of magnitude."""
    precision = np.zeros((size, size))
    for i, j in pairs:
        precision[i, j] = precision[j, i] = rng.normal()
    precision += np.diag(abs(precision).sum(axis=1) + 0.2)
    scales = 10 ** rng.uniform(-6, 6, size)
    return precision * np.outer(scales, scales), rng.normal(size=size) * scales


def solve(graph, initial=None, **options):
    solver = GaussianBP(graph, Options(**options), initial)
    state, _ = settle(solver)
    return *solver.moments(state), solver.log_evidence(state)


@pytest.mark.long
@each_variant
@pytest.mark.parametrize("compiled", [False, True])
def test_exact_on_a_forest(variant, compiled, x64):
    rng = np.random.default_rng(0)
    precision, linear = random_problem(rng, 16, [(rng.integers(i), i) for i in range(1, 15)])
    mean, variance, log_evidence = solve(
        graph_of(precision, linear, 2.0), {3: 2.0}, compiled=compiled, **variant
    )
    covariance = np.linalg.inv(precision)
    assert_allclose(mean - 2, covariance @ linear, rtol=1e-6)
    assert_allclose(variance, np.diag(covariance), rtol=1e-8)
    volume = np.linalg.slogdet(2 * np.pi * covariance).logabsdet
    assert log_evidence == pytest.approx(1.5 + (linear @ covariance @ linear + volume) / 2)


@each_variant
def test_means_are_exact_with_loops(variant):
    rng = np.random.default_rng(1)
    pairs = [(i, (i + step) % 12) for i in range(12) for step in (1, 3)]
    precision, linear = random_problem(rng, 12, pairs)
    mean, variance, _ = solve(graph_of(precision, linear), **variant)
    assert_allclose(mean, np.linalg.solve(precision, linear), rtol=1e-6)
    assert_allclose(variance, np.diag(np.linalg.inv(precision)), rtol=0.25)


def test_independent_variables():
    mean, variance, _ = solve(graph_of(np.diag([4.0, 1.0]), np.array([2.0, 3.0])))
    assert_allclose([mean, variance], [[0.5, 3], [0.25, 1]])


def test_divergence_is_an_error():
    solver = GaussianBP(graph_of(0.1 * np.eye(6) + 0.9, np.arange(6.0)), Options(damping=0))
    state, _ = solver.propagation.advance(solver.propagation.start, 1000)
    with pytest.raises(InferenceError, match=r"diverged.*exact\.fit"):
        solver.moments(state)


@pytest.mark.parametrize("precision", [[[1.0, 0], [0, 0]], [[3.0, -3], [-3, 3]]])
def test_an_improper_posterior_is_an_error(precision):
    with pytest.raises(InferenceError, match="improper"):
        solve(graph_of(np.array(precision), np.zeros(2)))


@each_variant
def test_an_indefinite_chain_with_positive_marginal_precisions_is_an_error(variant):
    above = np.diag([1.1, 0.5, 1.1], 1)
    with pytest.raises(InferenceError, match="improper"):
        solve(graph_of(np.eye(4) + above + above.T, np.zeros(4)), **variant)
