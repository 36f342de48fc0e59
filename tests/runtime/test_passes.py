"""A fused program computes what the traced one does, whichever passes change it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special, stats

from ppl import distributions as dist
from ppl.runtime.compilation import jit
from ppl.runtime.jaxpr import elementary
from ppl.runtime.jaxpr.fusion import for_fused_loop
from ppl.runtime.precision import precision
from ppl.runtime.program import stage

RNG = np.random.default_rng(0)
ROWS = 1203
WEIGHTS = RNG.normal(size=ROWS)
RUN = jit(lambda program, x: program(x), fused_loop=True)


@pytest.fixture(autouse=True)
def float64():
    with precision("float64"):
        yield


def flat(results):
    return jnp.concatenate([jnp.ravel(x).astype(float) for x in jax.tree.leaves(results)])


def fused(function, x):
    return for_fused_loop(stage(lambda x: flat(function(x)), x))


def steps_of(program):
    """The names of the program's primitives, and of the functions that stand in for others."""
    return [
        step.primitive.bind.__name__ if step.name == "stand_in" else step.name
        for step in program.code.block.operations()
    ]


def gradient_of_rows(index):
    weights = np.resize(WEIGHTS, len(index))
    return jax.value_and_grad(lambda x: weights @ x[index].reshape(len(index), -1).sum(1) ** 2)


INDICES = {
    "random": (RNG.integers(-20, 20, ROWS), "_sum_blocks"),
    "sorted with empty levels": (np.sort(RNG.integers(3, 17, ROWS)), "_sum_blocks"),
    "tiled": (np.tile(RNG.permutation(20), 60), "_collect"),
    "repeated and tiled": (np.tile(np.repeat([4, 2, 19], 50), 8), "_collect"),
    "almost tiled": (np.append(np.tile(np.arange(20), 60)[:-1], 0), "_sum_blocks"),
    "short": (RNG.integers(20, size=30), "add_to_rows"),
}


@pytest.mark.parametrize("name", INDICES)
def test_indexed_rows_and_their_gradient(name):
    index, expected_step = INDICES[name]
    x, weights = RNG.normal(size=20), np.resize(WEIGHTS, len(index))
    program = fused(gradient_of_rows(index), x)
    assert expected_step in steps_of(program)
    gradient = np.bincount(index % 20, 2 * weights * x[index], 20)
    np.testing.assert_allclose(RUN(program, x), [weights @ x[index] ** 2, *gradient], atol=1e-11)


@pytest.mark.parametrize("name", ["random", "repeated and tiled"])
def test_rows_of_a_matrix(name):
    function, x = gradient_of_rows(INDICES[name][0]), RNG.normal(size=(20, 3))
    np.testing.assert_allclose(RUN(fused(function, x), x), flat(jax.jit(function)(x)), atol=1e-11)


def test_an_infinite_row_reaches_only_its_own_level():
    index, rows = INDICES["random"][0] % 20, np.append(np.ones(ROWS - 1), np.inf)
    program = fused(lambda rows: jnp.zeros(20).at[index].add(rows), rows)
    np.testing.assert_array_equal(RUN(program, rows), np.bincount(index, rows))


def test_other_indices_share_the_code_only_where_it_is_right_for_them():
    x, labels = RNG.normal(size=20), np.arange(20)
    indices = [*RNG.integers(20, size=(2, 1200)), np.tile(labels, 60), np.repeat(labels, 60)]
    first, second, tiled, repeated = (fused(gradient_of_rows(index), x) for index in indices)
    assert first.code == second.code
    assert list(map(np.shape, first.constants)) == list(map(np.shape, second.constants))
    assert len({first.code, tiled.code, repeated.code}) == 3


@pytest.mark.long
def test_scatters_of_every_layout():
    rows, columns, repeats = np.array([0, 2, 3]), np.array([1, 1, 4]), np.array([[1, 1], [0, 3]])

    def in_a_loop(x):
        def step(table, position):
            return table.at[position].add(table[0]).at[1, position].set(2.0, mode="clip"), None

        return lax.scan(step, x, np.array([3, -1, 9, 0]))[0]

    def everything(x):
        return [
            x.at[0].divide(x[1] + 3),
            x.at[1:3, 2].set(x[0, :2]),
            x.at[7].set(1.0),
            x.at[rows, columns].set(x[0, :3]),
            x.at[rows, columns].multiply(x[0, :3]),
            x.at[:, rows].max(x[:, :3]),
            x.at[np.array([1, 8])].min(x[2:]),
            x.at[np.array([1, 8])].set(x[2:], mode="clip"),
            x.at[:, repeats].add(x[:, :4].reshape(4, 2, 2)),
            jax.grad(lambda x: (jnp.take(x, repeats, 0) ** 2).sum())(x),
            jax.grad(lambda x: (jnp.take_along_axis(x, repeats.reshape(4, 1), 1) ** 2).sum())(x),
            in_a_loop(x),
        ]

    x = RNG.normal(size=(4, 5))
    np.testing.assert_allclose(RUN(fused(everything, x), x), flat(jax.jit(everything)(x)))


def test_a_scatter_that_applies_a_function_is_not_fused():
    assert fused(lambda x: x.at[1].apply(jnp.sin), np.ones(3)) is None


@pytest.mark.long
def test_nested_and_small_factors_share_one_pass_over_the_rows():
    state, age, school = (RNG.integers(levels, size=ROWS) for levels in (20, 4, 300))

    def density(x):
        shared = x[age]  # This term is read twice, so it must keep its own value.
        total = x[20:][state] + x[40:][state % 5] + WEIGHTS + x[50:][age] + x[60:][school] + shared
        return jnp.sum(jnp.tanh(total) * (1 + shared) - x[5:][age])

    x, function = RNG.normal(size=360), jax.value_and_grad(density)
    program = fused(function, x)
    assert steps_of(program).count("_zeros") == 2
    np.testing.assert_allclose(RUN(program, x), flat(jax.jit(function)(x)), atol=1e-11)


@pytest.mark.long
def test_negative_binomial_rows_share_their_gamma_functions():
    counts = RNG.poisson(4, ROWS)

    def density(x):
        return dist.NegativeBinomial2(jnp.exp(x[0] * WEIGHTS), x[1]).log_prob(counts).sum()

    (slope, size), program = (0.3, 2.5), fused(jax.value_and_grad(density), np.ones(2))
    assert "_weighted_sum" in steps_of(program)
    mean = np.exp(slope * WEIGHTS)
    by_size = special.digamma(counts + size) - special.digamma(size) - np.log1p(mean / size)
    expected = [
        stats.nbinom.logpmf(counts, size, size / (size + mean)).sum(),
        np.sum(WEIGHTS * size * (counts - mean) / (size + mean)),
        np.sum(by_size + (mean - counts) / (size + mean)),
    ]
    np.testing.assert_allclose(RUN(program, np.array([slope, size])), expected, rtol=1e-13)


def test_the_logarithm_of_an_exponential_keeps_its_limits():
    x = np.resize([0.3, -50, 800, -800, np.inf, -np.inf, np.nan], ROWS)
    exposure = np.resize([2.0, 0.0, -1.0], ROWS)

    def logarithms(x, xp):
        powers = xp.exp(x), exposure * xp.exp(x), xp.where(exposure > 0, xp.sqrt(xp.exp(x)), 3.0)
        return [xp.log(power) for power in (*powers, -x[0] * (exposure * xp.exp(x)))]

    program = fused(lambda x: logarithms(x, jnp), x)
    assert steps_of(program).count("_with_limits") == 4
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(RUN(program, x), np.ravel(logarithms(x, np)), rtol=1e-14)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-14), ("float32", 1e-5)])
def test_a_sum_of_softplus_keeps_its_digits(dtype, tolerance):
    with precision(dtype):
        program = fused(lambda x: dist.Bernoulli(logits=x).log_prob(0).sum(), WEIGHTS.astype(dtype))
        assert "_mean_log1p" in steps_of(program)
        for x in [WEIGHTS, WEIGHTS - 50, 0 * WEIGHTS, WEIGHTS + np.inf, WEIGHTS - np.inf]:
            x = x.astype(dtype)
            np.testing.assert_allclose(RUN(program, x), -np.logaddexp(0, x).sum(), rtol=tolerance)


def test_a_weighted_sum_of_softplus_keeps_each_term():
    program = fused(lambda x: jnp.sum(WEIGHTS * dist.Bernoulli(logits=x).log_prob(0)), WEIGHTS)
    np.testing.assert_allclose(RUN(program, WEIGHTS), -WEIGHTS @ np.logaddexp(0, WEIGHTS))


def test_running_sums():
    x = RNG.normal(size=(30, 20))
    program = fused(lambda x: (jnp.cumsum(x, 1), lax.cumsum(x, 0, reverse=True)), x)
    expected = np.ravel([x.cumsum(1), x[::-1].cumsum(0)[::-1]])
    np.testing.assert_allclose(RUN(program, x), expected, atol=1e-13)


EDGES = [0, -1, -2, 1, 2, 8, 709.78, 709.79, -708, -746, 1e308, np.inf, -np.inf, np.nan]
POINTS = np.concatenate([EDGES, np.linspace(-30, 30, 997) + 0.01, np.geomspace(1e-300, 1e300, 99)])


def test_exp():
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(elementary.exp(POINTS), np.exp(POINTS), rtol=1e-15)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-13), (np.float32, 1e-5)])
def test_gamma_functions(dtype, tolerance):
    x = POINTS[(dtype == np.float64) | ((abs(POINTS) < 1e30) & (abs(POINTS) > 1e-30))].astype(dtype)
    expected = np.where(np.isinf(x), np.inf, special.gammaln(x.astype(float)))
    np.testing.assert_allclose(elementary.lgamma(x), expected, tolerance, tolerance)
    expected = special.digamma(x.astype(float))
    np.testing.assert_allclose(elementary.digamma(x), expected, tolerance, 10 * tolerance)


def test_a_fused_program_calls_no_library():
    """XLA would silently give up fusing the whole loop."""

    def density(x):
        parts = dist.StudentT(x[0]), dist.Beta(x[1], x[2]), dist.Gamma(x[0], x[1])
        return sum(part.log_prob(jnp.tanh(x)).sum() for part in parts) + jnp.tile(x, 2).sum()

    program = fused(jax.value_and_grad(density), np.ones(3))
    assert "custom_call" not in jax.jit(program.unpacked()).lower(np.ones(3)).as_text()


def test_products_of_a_large_matrix_with_vectors():
    matrix, x = RNG.normal(size=(60, 40)), RNG.normal(size=40)
    program = fused(lambda x: jnp.tanh(matrix @ (2 * x)) @ matrix, x)
    np.testing.assert_allclose(RUN(program, x), np.tanh(matrix @ (2 * x)) @ matrix, atol=1e-12)


def test_single_entries_of_a_matrix_and_their_gradient():
    x, index = RNG.normal(size=(6, 5)), (RNG.integers(6, size=ROWS), RNG.integers(5, size=ROWS))
    gradient = np.zeros_like(x)
    np.add.at(gradient, index, 2 * WEIGHTS * x[index])
    program = fused(jax.value_and_grad(lambda x: WEIGHTS @ x[index] ** 2), x)
    assert "gather" not in steps_of(program)
    expected = [WEIGHTS @ x[index] ** 2, *gradient.ravel()]
    np.testing.assert_allclose(RUN(program, x), expected, atol=1e-11)


def test_binomial_logits_have_two_derivatives_everywhere():
    def derivatives(logit, successes):
        density = jax.value_and_grad(lambda x: dist.Binomial(5, logits=x).log_prob(successes))
        (value, slope), (_, curvature) = jax.jvp(density, [logit], [1.0])
        return value, slope, curvature

    logits = np.array([0, 1.5, -40, 40, np.inf, -np.inf, np.inf])
    successes = np.array([2, 1, 0, 5, 5, 0, 4])
    p, q = special.expit(logits), special.expit(-logits)
    value, slope, curvature = jax.jit(jax.vmap(derivatives))(logits, successes)
    np.testing.assert_allclose(value, stats.binom.logpmf(successes, 5, p), atol=1e-13)
    np.testing.assert_allclose(slope, successes * q - (5 - successes) * p, rtol=1e-13)
    np.testing.assert_allclose(curvature, -5 * p * q, rtol=1e-13)
