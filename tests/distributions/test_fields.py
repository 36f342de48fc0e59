"""Sparse fields, areal priors and autoregressions, beyond their rows in the table."""

import pickle
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.sparse import csgraph

import ppl
from ppl import distributions as dist
from ppl.distributions import areal, sparse_sums
from ppl.distributions.bijectors import biject_to
from ppl.distributions.conditionals import row_log_densities
from ppl.errors import ModelError
from ppl.numerics.sparse import plan_elimination
from tests.distributions import covariances
from tests.distributions.table import EDGES, run

# A lattice, a path and three islands in shuffled order. It takes several rounds to factorise.
SIZE = 150
PATH = np.column_stack([np.arange(121, 146), np.arange(122, 147)])
MAP = np.random.default_rng(0).permutation(SIZE)[np.vstack([covariances.lattice(11), PATH])]
LAPLACIAN = csgraph.laplacian(sparse.csr_array(covariances.adjacency(MAP, SIZE)))
IDENTITY = sparse.eye_array(SIZE)
SMOOTH = LAPLACIAN @ LAPLACIAN + 0.1 * IDENTITY

# For each family, how to make it from one parameter, and its covariance if that is 0.8.
FIELDS = {
    "ICAR": (lambda x: dist.ICAR(MAP, SIZE, x), lambda: 0.64 * covariances.icar(MAP, SIZE)),
    "CAR": (lambda x: dist.CAR(MAP, SIZE, 1, x), lambda: covariances.car(MAP, SIZE, 0.8)),
    "BYM2": (lambda x: dist.BYM2(MAP, SIZE, 1, x), lambda: covariances.bym2(MAP, SIZE, 0.8)),
    "one matrix": (
        lambda x: dist.GaussianField([(x, SMOOTH)]),
        lambda: np.linalg.inv(0.8 * SMOOTH.toarray()),
    ),
    "two matrices": (
        lambda x: dist.GaussianField([(x, LAPLACIAN), (1 - x, IDENTITY)]),
        lambda: np.linalg.inv((0.8 * LAPLACIAN + 0.2 * IDENTITY).toarray()),
    ),
}


@pytest.fixture
def as_if_large(monkeypatch):
    """Make small maps take the routes that large ones do."""
    monkeypatch.setattr(areal, "_LARGEST_EIGENBASIS", 0)
    monkeypatch.setattr(sparse_sums.SparseSum, "_spectra", property(lambda _: None))


def reference(name):
    law = stats.multivariate_normal(cov=FIELDS[name][1](), allow_singular=True)
    return law, FIELDS[name][0]


@pytest.mark.parametrize("name", FIELDS)
def test_fields_match_dense_normals_in_both_precisions(name):
    law, make = reference(name)

    def summarise(key):
        draws = make(0.8).sample(key, 2000)
        return draws, make(0.8).log_prob(draws), make(0.8).variance

    for wide, tolerance in [(False, 1e-4), (True, 1e-9)]:
        with jax.enable_x64(wide):
            draws, log_probs, variance = run(summarise, jax.random.key(0))
        distances = np.einsum("ni,ij,nj->n", draws, np.linalg.pinv(law.cov, 1e-10), draws)
        expected = law.logpdf(np.zeros(SIZE)) - distances / 2
        assert_allclose(log_probs, expected, rtol=tolerance)
        assert_allclose(variance, np.diag(law.cov), rtol=tolerance)
    assert stats.kstest(distances, stats.chi2(law.cov_object.rank).cdf).pvalue > 1e-3
    assert np.abs((draws**2).mean(0) / variance - 1).max() < 4.5 * np.sqrt(2 / len(draws))


@pytest.mark.parametrize("name", ["CAR", "BYM2", "two matrices"])
def test_large_fields_with_latent_parameters(name, as_if_large, x64):
    law, make = reference(name)
    value, parameters = law.rvs(random_state=0), 0.8 + np.array([0, 1e-6, -1e-6])

    def densities(parameters):
        log_probs, pull_back = jax.vjp(lambda x: make(x).log_prob(value), parameters)
        return log_probs, pull_back(np.ones(3))[0]

    log_probs, gradients = run(densities, parameters)
    assert log_probs[0] == pytest.approx(law.logpdf(value), rel=1e-10)
    assert gradients[0] == pytest.approx((log_probs[1] - log_probs[2]) / 2e-6, abs=1e-5)


def test_a_large_bym2_with_no_spatial_share_is_independent(as_if_large, x64):
    value = np.random.default_rng(0).normal(size=8)
    found = run(lambda share: dist.BYM2(EDGES, 8, 2.0, share).log_prob(value), 0.0)
    assert found == pytest.approx(stats.norm(0, 2).logpdf(value).sum(), abs=0.01)


@pytest.mark.parametrize("name", ["ICAR", "CAR", "one matrix", "two matrices"])
def test_the_density_needs_no_factorisation_and_no_test_of_the_value(name):
    traced = jax.make_jaxpr(lambda x, value: FIELDS[name][0](x).log_density(value))
    program = traced(0.8, np.zeros(SIZE))
    assert not any(word in str(program) for word in ("cholesky", "triangular_solve", "sqrt"))
    assert f"bool[{SIZE}]" not in str(program)


def test_the_bijector_of_several_parts_is_an_isometry_onto_the_support(x64):
    support = dist.ICAR(EDGES, 8, 1.0).support
    bijector = biject_to(support)
    assert bijector.inverse_shape((3, 8)) == (3, 6)
    basis, back = run(lambda x: (bijector(x), bijector.inverse(bijector(x))), np.eye(6))
    assert_allclose(basis @ basis.T, np.eye(6), atol=1e-14)
    assert_allclose(back, np.eye(6), atol=1e-14)
    assert support.check(basis).all()
    assert not support.check(np.eye(8)[0] - np.eye(8)[1])  # its total is 0, but not in each part


def test_a_rescaled_icar_counts_only_its_free_entries(x64):
    value = np.array([1.0, 2, -1, 5, -3, 0.5, 1, -0.5])
    doubled = dist.Transformed(dist.ICAR(EDGES, 8, 1.0), dist.bijectors.Affine(0, 2))
    found, expected = run(lambda: [d.log_prob(value) for d in (doubled, dist.ICAR(EDGES, 8, 2))])
    assert np.isfinite(found) and found == pytest.approx(expected)


def test_a_map_with_no_edges_has_independent_areas():
    value = np.array([0.5, -1, 2])
    families = [dist.ICAR([], 3, 2), dist.CAR([], 3, 2, 0.5), dist.BYM2([], 3, 2, 0.5)]
    found = run(lambda: [family.log_prob(value) for family in families])
    assert_allclose(found, stats.norm(0, 2).logpdf(value).sum(), rtol=1e-5)


def test_every_spelling_of_a_map_or_a_matrix_shares_one_cache():
    graph = dist.ICAR(MAP, SIZE, 1).graph
    spellings = [MAP.tolist(), MAP.astype(float), pd.DataFrame(MAP), np.vstack([MAP[:, ::-1], MAP])]
    assert all(dist.CAR(edges, SIZE, 1, 0.5).graph is graph for edges in spellings)
    assert pickle.loads(pickle.dumps(graph)) == graph
    whole = sparse.csr_array(LAPLACIAN + IDENTITY)
    spellings = [whole.tocsc(), sparse.lil_matrix(whole), whole.toarray(), whole.toarray().tolist()]
    spellings += [BCOO.from_scipy_sparse(whole), [(2.0, whole)]]
    assert all(
        dist.GaussianField(x).matrices is dist.GaussianField(whole).matrices for x in spellings
    )


@pytest.mark.parametrize(
    ("edges", "size", "message"),
    [
        ([[0, 1], [2, 2]], 3, r"\[2, 2\] in row 1, but an area is not its own neighbour"),
        ([[1, 2], [2, 3]], 3, r"\[2, 3\] in row 1.*count from 1: pass edges - 1"),
        ([[0, 1], [-1, 2]], 3, r"\[-1, 2\] in row 1, but with size=3 the areas run from 0 to 2"),
        ([[0, 1.5]], 3, r"\[0, 1.5\] in row 0, but areas are whole numbers"),
        ([[0, np.nan]], 3, "whole numbers"),
        ([[0, 1, 2], [1, 2, 3]], 4, r"shape \(2, 3\). Pass np.transpose\(edges\)"),
        (sparse.eye_array(4), 4, "For an adjacency matrix"),
        ([["Fife", "Perth"]], 2, "counted from 0, but are .*Fife"),
        ([[0, 1]], 0.5, "number of areas.*but is 0.5"),
    ],
)
def test_mistakes_in_a_map_are_named(edges, size, message):
    with pytest.raises(ModelError, match=f"ICAR's .*{message}"):
        dist.ICAR(edges, size, 1.0)


@pytest.mark.parametrize(
    ("precision", "message"),
    [
        (lambda _: sparse.csr_array([[2, 1], [0, 2]]), r"holds 1 at \(0, 1\) and 0 at \(1, 0\)"),
        (lambda _: sparse.csr_array([[1, 2], [2, 1]]), "eigenvalue of 0 or less"),
        (lambda _: sparse.diags_array([1.0, -3.0]), "holds -3 in row 1"),
        (lambda _: sparse.diags_array([1.0, np.nan]), "holds nan"),
        (lambda _: sparse.eye_array(2, 3), r"square matrix, but has shape \(2, 3\)"),
        (lambda x: [(x, csgraph.laplacian(np.ones((7, 7)) / 3))], "use dist.ICAR"),
        (lambda _: [(1, LAPLACIAN), (-1, IDENTITY)], r"with the weights \[1, -1\]"),
        (lambda x: [(x, LAPLACIAN), (x, LAPLACIAN @ LAPLACIAN)], "no weights make it so"),
        (lambda x: [(x, IDENTITY), (x, np.eye(2))], r"one size, but have \[150, 2\] rows"),
        (lambda x: x * np.eye(2), r"write \[\(tau, Q\)\] for tau \* Q"),
        (lambda x: (x, IDENTITY), r"a list of \(weight, matrix\) pairs"),
        (lambda x: [(IDENTITY, x)], r"a list of \(weight, matrix\) pairs"),
    ],
)
def test_mistakes_in_a_precision_are_named(precision, message):
    with pytest.raises(ModelError, match=f"GaussianField's .*{message}"):
        jax.eval_shape(lambda x: dist.GaussianField(precision(x)), 1.0)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (lambda: dist.Autoregressive([0.7, 0.4], 1, 8), "coefficients is .* must be stationary"),
        (lambda: dist.Autoregressive(1.0, 1, 8), "coefficients is .* must be stationary"),
        (lambda: dist.CAR(EDGES, 8, 1, 1.0), "correlation is 1, but must be"),
        (lambda: dist.BYM2(EDGES, 8, 1, 1.5), "spatial_share is 1.5, but must be"),
        (lambda: dist.GaussianField([(-1, np.eye(8))]), "weight is -1, but must be positive"),
    ],
)
def test_invalid_parameters_have_no_density_and_are_named_before_a_fit(prior, message):
    assert not np.isfinite(run(lambda: prior().log_prob(np.ones(8))))
    with pytest.raises(ModelError, match=message):
        ppl.fit(lambda: ppl.sample("x", prior()))


@pytest.mark.parametrize("length", [1, 2, 3, 4])
def test_a_batch_of_short_autoregressions_is_stationary(length, x64):
    coefficients, value = np.array([[1.1, -0.6, 0.2], [-0.5, 0, 0.3]]), np.arange(1.0, length + 1)
    found = run(lambda: dist.Autoregressive(coefficients, 1, length).log_prob(value))
    laws = [
        stats.multivariate_normal(cov=covariances.autoregressive(x, length)) for x in coefficients
    ]
    assert_allclose(found, [law.logpdf(value) for law in laws])


def test_an_autoregression_that_ends_early_is_scored_and_continued(x64):
    series, covariance = (
        dist.Autoregressive([1.1, -0.6], 1, 6, loc=3),
        covariances.autoregressive([1.1, -0.6], 6),
    )
    value, present = np.array([4.0, 6, 5, 2, 0, 0]), np.arange(6) < 4

    def summarise(key):
        completed = series.complete(key, np.tile(value, (4000, 1)), present)
        rows = row_log_densities(series, value, present)
        return series.partial_log_density(value, present), rows, completed

    log_prob, rows, completed = run(summarise, jax.random.key(0))
    expected = stats.multivariate_normal(np.full(4, 3), covariance[:4, :4]).logpdf(value[:4])
    assert_allclose([log_prob, rows[:4].sum()], expected)
    assert (completed[:, :4] == value[:4]).all()
    regression = np.linalg.solve(covariance[:4, :4], covariance[:4, 4:])
    sd = np.sqrt(np.diag(covariance[4:, 4:] - covariance[4:, :4] @ regression))
    standardised = (completed[:, 4:] - 3 - (value[:4] - 3) @ regression) / sd
    assert (stats.kstest(standardised, "norm").pvalue > 1e-3).all()


@pytest.mark.long
def test_importing_ppl_loads_no_sparse_module():
    check = "import sys, ppl; assert 'scipy.sparse' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_the_factor_of_a_lattice_is_nearly_linear_in_size():
    small, large = (plan_elimination(*covariances.lattice(n).T, n * n) for n in (24, 48))
    assert len(large.padding) < 6 * len(small.padding)
    assert len(large.stages) <= len(small.stages) + 3


@pytest.mark.parametrize("density", [0.002, 0.01, 0.05, 1])
def test_irregular_patterns_are_factorised_and_inverted(density, x64):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(300, 300)) * (rng.random((300, 300)) < density)
    matrix[0, ::2] = 1  # a hub
    matrix += matrix.T
    np.fill_diagonal(matrix, np.abs(matrix).sum(1) + 0.1)
    field = dist.GaussianField(sparse.csr_array(matrix))
    variance, entropy = run(lambda: (field.variance, field.entropy()))
    assert_allclose(variance, np.diag(np.linalg.inv(matrix)))
    assert entropy == pytest.approx(stats.multivariate_normal(cov=np.linalg.inv(matrix)).entropy())
