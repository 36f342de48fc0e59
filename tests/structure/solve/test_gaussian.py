import jax
import numpy as np
import pytest
from scipy import linalg

from ppl.errors import StructureError
from ppl.runtime.compilation import jit
from ppl.structure.graphs.graph import GaussianGraph
from ppl.structure.solve import plan_gaussian


def build(size, *scopes, ridge=0.5):
    """Add a random square over each row of ids, as a linear-Gaussian term does."""
    rng = np.random.default_rng(0)
    rows, columns, precision = [np.arange(size)], [np.arange(size)], [np.full(size, ridge)]
    for scope in scopes:
        ids = np.stack([np.ravel(column) for column in np.broadcast_arrays(*scope)], 1)
        slopes = rng.normal(size=ids.shape)
        rows.append(ids.repeat(ids.shape[1], 1).ravel())
        columns.append(np.tile(ids, ids.shape[1]).ravel())
        precision.append((slopes[:, :, None] * slopes[:, None]).ravel())
    entries = map(np.concatenate, (rows, columns, precision))
    return GaussianGraph(size, *entries, rng.normal(size=size), 0.0, np.zeros(size))


def dense(graph):
    matrix = np.zeros((graph.size, graph.size))
    np.add.at(matrix, (graph.rows, graph.columns), graph.precision)
    return matrix


n = np.arange
STATE, GRID, PLATE = n(90).reshape(30, 3), n(100).reshape(10, 10), n(60).reshape(4, 15)
LINKED = np.setdiff1d(n(60), [0, 5, 12, 20, 21, 23, 47])
FORMS = {
    "one variable": build(1),
    "independent": build(50),
    "regression": build(40, tuple(n(40)[:, None].repeat(5, 1))),
    "chain": build(60, (n(59), n(1, 60))),
    "vector chain": build(90, (*STATE[:-1].T, *STATE[1:].T)),
    "second-order chain": build(61, (n(59), n(1, 60), n(2, 61))),
    "plate of chains": build(60, (PLATE[:, :-1], PLATE[:, 1:])),
    "ragged chains": build(60, (LINKED - 1, LINKED)),
    "chain and coefficients": build(62, (n(59), n(1, 60)), (n(60), 60, 61)),
    "hierarchy": build(81, (0, n(1, 41), n(41, 81))),
    "three levels": build(205, (0, n(1, 5)), (1 + n(200) % 4, n(5, 205))),
    "grid": build(100, (GRID[:-1], GRID[1:]), (GRID[:, :-1], GRID[:, 1:])),
}


def truth(graph):
    covariance = np.linalg.inv(dense(graph))
    mean = covariance @ graph.linear
    log_partition = (np.linalg.slogdet(2 * np.pi * covariance)[1] + mean @ graph.linear) / 2
    return log_partition, mean, covariance


def assert_standard_normal(graph, draws):
    _, mean, covariance = truth(graph)
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    assert np.abs(white.mean(1)).max() * np.sqrt(len(draws)) < 4.5
    errors = (white @ white.T / len(draws) - np.eye(graph.size)) / np.sqrt(1 + np.eye(graph.size))
    assert np.abs(errors).max() * np.sqrt(len(draws)) < 5.2


@pytest.mark.parametrize("form", FORMS)
def test_each_form_matches_the_dense_inverse(form):
    graph = FORMS[form]
    plan, (log_partition, mean, covariance) = plan_gaussian(graph), truth(graph)
    solution = plan.solve(graph.precision, graph.linear)
    assert solution.log_partition == pytest.approx(log_partition)
    np.testing.assert_allclose(solution.mean, mean, atol=1e-10)
    np.testing.assert_allclose(solution.variance, covariance.diagonal())
    some = np.arange(graph.size)[::-7]
    np.testing.assert_allclose(
        plan.covariance(graph.precision, some), covariance[np.ix_(some, some)], atol=1e-12
    )
    draws = plan.draw(np.random.default_rng(1), graph.precision, graph.linear, 3000)
    assert_standard_normal(graph, draws)


@pytest.mark.long
@pytest.mark.parametrize("form", ["regression", "vector chain", "chain and coefficients"])
def test_traced_results_agree_and_gradients_are_the_moments(form, x64):
    graph = FORMS[form]
    plan, (log_partition, mean, covariance) = plan_gaussian(graph), truth(graph)

    def everything(*numbers):
        keys = jax.random.split(jax.random.key(0), 2000)
        draws = jax.vmap(lambda key: plan.sample(key, *numbers))(keys)
        return (
            jax.value_and_grad(plan.log_partition, (0, 1))(*numbers),
            plan.moments(*numbers),
            draws,
        )

    results = jax.device_get(jit(everything)(graph.precision, graph.linear))
    (value, (by_precision, by_linear)), moments, draws = results
    assert value == pytest.approx(log_partition)
    np.testing.assert_allclose(by_linear, mean, atol=1e-10)
    np.testing.assert_allclose(moments, [mean, covariance.diagonal()], atol=1e-10)
    # Only symmetric changes of the precision have a meaning.
    gradient = np.zeros_like(covariance)
    gradient[graph.rows, graph.columns] = by_precision
    expected = -(covariance + np.outer(mean, mean)) * (dense(graph) != 0)
    np.testing.assert_allclose(gradient + gradient.T, expected, atol=1e-9)
    assert_standard_normal(graph, draws)


@pytest.mark.parametrize(
    ("form", "width"),
    [("chain", 1), ("vector chain", 3), ("chain and coefficients", 3), ("hierarchy", 3)],
)
def test_blocks_are_no_wider_than_the_structure(form, width):
    assert plan_gaussian(FORMS[form]).width == width


def test_a_long_chain_matches_a_banded_solver():
    steps = 20_000
    graph = build(steps, (n(steps - 1), n(1, steps)))
    bands = np.zeros((2, steps))
    lower = graph.rows >= graph.columns
    where = (graph.rows - graph.columns)[lower], graph.columns[lower]
    np.add.at(bands, where, graph.precision[lower])
    mean, _ = plan_gaussian(graph).moments(graph.precision, graph.linear)
    np.testing.assert_allclose(
        mean, linalg.solveh_banded(bands, graph.linear, lower=True), atol=1e-10
    )


@pytest.mark.parametrize("size", [5, 60])
def test_a_singular_precision_shows(size):
    graph = build(size, (n(size - 1), n(1, size)), ridge=0.0)
    assert not (plan_gaussian(graph).solve(graph.precision, graph.linear).retained > 1e-12).all()


def test_a_factorisation_over_the_limit_is_refused():
    with pytest.raises(StructureError, match=r"width \d+.*memory="):
        plan_gaussian(FORMS["grid"], memory=1e4)
