"""The sparse Cholesky factorisation against dense linear algebra."""

import functools

import jax
import numpy as np
import pytest

from ppl.numerics.sparse import factorize, plan_elimination, sequential
from ppl.numerics.sparse.columns import plan_columns
from ppl.runtime.compilation import jit


def band(size, width):
    rows = np.repeat(np.arange(size), width)
    columns = rows + np.tile(1 + np.arange(width), size)
    return rows[columns < size], columns[columns < size]


def with_hub(rows, columns):
    hub = max(rows.max(), columns.max()) + 1
    return np.append(rows, np.arange(hub)), np.append(columns, np.full(hub, hub))


def lattice(side):
    cell = np.arange(side**2).reshape(side, side)
    return np.append(cell[:, :-1], cell[:-1]), np.append(cell[:, 1:], cell[1:])


def crossed(rng, first=150, second=25, rows=900):
    return rng.integers(first, size=rows), first + rng.integers(second, size=rows)


def uneven_blocks(rng):
    group = np.repeat(np.arange(60), rng.integers(2, 6, 60))
    return with_hub(*np.nonzero(group[:, None] == group))


PATTERNS = {
    "diagonal": lambda rng: (np.arange(200), np.arange(200)),
    "chain": lambda rng: with_hub(*band(200, 1)),
    "band": lambda rng: band(400, 12),
    "lattice": lambda rng: with_hub(*lattice(16)),
    "crossed": crossed,
    "wide": lambda rng: crossed(rng, 300, 120, 6000),
    "blocks": uneven_blocks,
    "random": lambda rng: tuple(rng.integers(250, size=(2, 400))),
    "single": lambda rng: (np.zeros(1, int), np.zeros(1, int)),
}


def problem(name):
    """A positive definite matrix of a pattern in shuffled order, with its plan and its entries."""
    rng = np.random.default_rng(0)
    rows, columns = PATTERNS[name](rng)
    size = max(rows.max(), columns.max()) + 1
    order = rng.permutation(size)
    matrix = np.zeros((size, size))
    matrix[order[rows], order[columns]] = rng.normal(size=len(rows))
    matrix += matrix.T
    np.fill_diagonal(matrix, np.abs(matrix).sum(1) + 0.1)
    plan = plan_elimination(order[rows], order[columns], size)
    upper = np.nonzero(np.triu(matrix))
    entries = plan.padding.copy()
    entries[plan.locate(*upper)] = matrix[upper]
    return matrix, plan, entries


@pytest.mark.parametrize("name", PATTERNS)
def test_the_factor_is_a_square_root(name):
    matrix, plan, entries = problem(name)
    root, identity = factorize(plan, entries), np.eye(len(matrix))
    upper = root.upper_times(identity)
    np.testing.assert_allclose(upper.T @ upper, matrix, atol=1e-10)
    np.testing.assert_allclose(root.solve_upper(upper), identity, atol=1e-10)
    np.testing.assert_allclose(root.solve_lower(upper.T), identity, atol=1e-10)
    assert 2 * root.log_det() == pytest.approx(np.linalg.slogdet(matrix)[1])


@pytest.mark.long
def test_the_derivative_of_the_log_determinant_is_the_inverse(x64):
    matrix, plan, entries = problem("blocks")
    gradient = jax.jit(jax.grad(lambda x: factorize(plan, x).log_det()))(entries)
    rows, columns = np.nonzero(np.triu(matrix))
    expected = np.linalg.inv(matrix)[rows, columns] / (1 + (rows == columns))
    np.testing.assert_allclose(gradient[plan.locate(rows, columns)], expected, atol=1e-12)


def test_an_indefinite_matrix_gives_nan():
    _, plan, entries = problem("band")
    entries[plan.locate(np.array([7]), np.array([7]))] = -1
    with np.errstate(invalid="ignore"):
        assert np.isnan(factorize(plan, entries).log_det())


def test_the_work_on_a_chain_is_linear_in_its_length():
    short, long = (plan_elimination(*with_hub(*band(n, 1)), n + 1) for n in (2000, 20_000))
    assert long.work < 10 * short.work
    assert len(long.stages) <= len(short.stages) + 4


def test_a_plan_that_costs_too_much_is_refused():
    assert plan_elimination(*lattice(30), 900, most_work=1e5) is None


def test_a_lattice_with_an_intercept_takes_few_rounds():
    assert len(plan_elimination(*with_hub(*lattice(50)), 2501).stages) < 15


@functools.partial(jit, contains_fused_loop=True)
def column_by_column(columns, stored, vector):
    factor = sequential.factorize_columns(columns, stored)
    half = sequential.solve_lower(columns, factor, vector)
    return half, sequential.solve_upper(columns, factor, half), factor.log_det()


def solved_by_columns(matrix, vector):
    upper = np.nonzero(np.triu(matrix))
    plan = plan_columns(*upper, len(matrix))
    stored = np.zeros(plan.columns.stored)
    stored[plan.locate(*upper)] = matrix[upper]
    half, solution, log_det = column_by_column(
        plan.columns, stored, vector[np.argsort(plan.positions)]
    )
    return np.asarray(half), np.asarray(solution)[plan.positions], float(log_det)


@pytest.mark.parametrize("name", PATTERNS)
def test_the_sequential_factor_solves(name, x64):
    matrix = problem(name)[0]
    vector = np.random.default_rng(1).normal(size=len(matrix))
    half, solution, log_det = solved_by_columns(matrix, vector)
    np.testing.assert_allclose(matrix @ solution, vector, atol=1e-10)
    assert half @ half == pytest.approx(vector @ solution)
    assert 2 * log_det == pytest.approx(np.linalg.slogdet(matrix)[1])


@pytest.mark.parametrize("name", ["chain", "wide"])
def test_the_sequential_factor_of_an_indefinite_matrix_is_nan(name, x64):
    matrix = problem(name)[0]
    matrix[7, 7] = -1
    assert np.isnan(solved_by_columns(matrix, np.ones(len(matrix)))[2])


def test_a_sequential_plan_is_linear_in_steps_and_in_groups():
    rng = np.random.default_rng(0)
    for pattern in (lambda n: with_hub(*band(n, 3)), lambda n: crossed(rng, n, 30, 5 * n)):
        ends = [pattern(n) for n in (1000, 10_000)]
        short, long = (plan_columns(*x, np.max(x) + 1) for x in ends)
        assert long.work < 10.5 * short.work


def test_two_large_crossed_factors_are_refused():
    ends = crossed(np.random.default_rng(0), 20_000, 20_000, 400_000)
    assert plan_columns(*ends, 40_000, most_work=1e9) is None
