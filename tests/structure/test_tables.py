"""Factor graphs derived from array code, against the code itself."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import ppl
from benchmarks import random_programs
from benchmarks.random_programs import graph_value
from ppl import distributions as dist
from ppl.runtime.program import stage
from ppl.structure.graphs import tables
from ppl.structure.graphs.models import factor_graph
from ppl.structure.graphs.tables import Factorisation
from ppl.structure.solve import plan_discrete
from ppl.tracing.preparation import prepare

pytestmark = pytest.mark.usefixtures("x64")

N = 40  # too many variables for one joint table
RNG = np.random.default_rng(0)
TABLE = RNG.dirichlet(np.ones(3), 3)
DATA = RNG.normal(size=N)
COUPLINGS = RNG.normal(size=(N, N)) * (RNG.random((N, N)) < 0.1)


def derive(function, shape=(N,), states=range(3)):
    values = {"z": np.full(shape, states[0])}
    return Factorisation(lambda v: {"f": function(v["z"])}, values, {"z": states}).graph({})


def scopes(graph):
    return {tuple(sorted(row)) for batch in graph.batches for row in batch.variables.tolist()}


def assert_agrees(graph, function):
    states = np.random.default_rng(1).integers(graph.cardinalities, size=(5, graph.size))
    values = graph.sites["z"].take(states) + graph.sites["z"].lowest
    truth = jax.jit(jax.vmap(lambda z: jnp.sum(function(z))))(values)
    np.testing.assert_allclose(graph_value(graph, states), truth, rtol=1e-10, atol=1e-10)


def look(*indices):
    return jnp.log(jnp.asarray(TABLE)[indices])


def second_order(z):
    def step(past, now):
        return (past[1], now, past[2] + 1), look(past[0], now) * past[1] / past[2]

    return jax.lax.scan(step, (0, 1, 1.0), z)[1]


def accumulated(z):
    total = 0.0
    for i in range(1200):  # deeper than Python's stack
        total = total + DATA[i % N] * z[0] * z[1 + i % 3]
    return total


def shared_factor(z):
    residuals = jnp.asarray(TABLE)[z] - DATA[:, None]
    return jax.scipy.linalg.solve_triangular(np.tril(TABLE), residuals.T, lower=True) ** 2


ALONE = {(i,) for i in range(N)}
CHAIN = {(i, i + 1) for i in range(N - 1)}
PROGRAMS = {
    "pairs": (lambda z: look(z[:-1], z[1:]), CHAIN),
    "chained indexing": (lambda z: jax.vmap(lambda a, b: look()[a][b])(z[:-1], z[1:]), CHAIN),
    "ring": (lambda z: (z == jnp.roll(z, 1)).sum() * 0.5, CHAIN | {(0, N - 1)}),
    "one hot": (lambda z: jax.nn.one_hot(z, 3) @ TABLE[0] * DATA, ALONE),
    "past the end": (lambda z: jnp.asarray(TABLE[0])[2 * z - 1], ALONE),
    "filled": (lambda z: jnp.take(TABLE[0], 2 * z, fill_value=-3.0), ALONE),
    "diagonal": (
        lambda z: look(z, z[np.arange(N) // 2 * 2]),
        {(i & ~1, i) if i % 2 else (i,) for i in range(N)},
    ),
    "masked": (
        lambda z: jnp.where(DATA > 0, look(z, 0), 0),
        {(i,) for i in np.flatnonzero(DATA > 0)},
    ),
    "stacked": (lambda z: jnp.sin(jnp.stack([z[i] * DATA[i] for i in range(N)])), ALONE),
    "softmax": (lambda z: jax.nn.log_softmax(jnp.asarray(TABLE)[z] * DATA[:, None])[:, 0], ALONE),
    "branch": (
        lambda z: jax.vmap(lambda z: jax.lax.cond(z > 0, jnp.sin, jnp.cos, z * 1.0))(z),
        ALONE,
    ),
    "shared factor": (shared_factor, ALONE),
    "second order": (second_order, {(0,), (0, 1)} | {(i, i + 1, i + 2) for i in range(N - 2)}),
    "backward scan": (
        lambda z: jax.lax.scan(lambda a, b: (b, look(a, b)), 0, z, reverse=True)[1],
        CHAIN | {(N - 1,)},
    ),
    "nested scans": (
        lambda z: jax.lax.map(
            lambda row: jax.lax.scan(lambda a, b: (b, look(a, b)), 0, row)[1], z.reshape(2, -1)
        ),
        CHAIN - {(N // 2 - 1, N // 2)} | {(0,), (N // 2,)},
    ),
    "sparse couplings": (
        lambda z: (z - 1.0) @ COUPLINGS @ (z - 1.0),
        {tuple(sorted({*pair})) for pair in np.argwhere(COUPLINGS).tolist()},
    ),
    "convolution": (lambda z: z * jnp.convolve(z * 1.0, np.array([1.0, 0, 2]), "same"), CHAIN),
    "segment sum": (
        lambda z: z * jax.ops.segment_sum(z[:-1] * DATA[1:], np.arange(1, N), N),
        CHAIN,
    ),
    "square of a sum": (
        lambda z: z.sum() ** 2 / 100,
        ALONE | set(itertools.combinations(range(N), 2)),
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("name", PROGRAMS)
def test_ordinary_code_gives_the_tightest_graph(name):
    function, expected = PROGRAMS[name]
    graph = derive(function)
    assert scopes(graph) == expected
    assert_agrees(graph, function)


@pytest.mark.long
def test_a_long_python_loop():
    graph = derive(accumulated, (4,))
    weights = [sum(DATA[i % N] for i in range(j, 1200, 3)) for j in range(3)]
    assert scopes(graph) == {(0, 1), (0, 2), (0, 3)}
    assert graph_value(graph, np.array([[2, 1, 0, 2]])) == pytest.approx(
        2 * weights[0] + 4 * weights[2]
    )


def test_a_grid_shares_one_table_among_its_edges():
    def energy(z):
        spin = 2 * z - 1
        return 0.3 * (spin * (jnp.roll(spin, 1, 0) + jnp.roll(spin, 1, 1))).sum()

    graph = derive(energy, (30, 20), range(2))
    assert sum(map(len, graph.batches)) == 2 * 600
    assert {batch.log_tables.shape for batch in graph.batches} == {(1, 2, 2)}
    assert_agrees(graph, energy)


@pytest.mark.parametrize(
    "function",
    [
        lambda z: jax.lax.top_k(z * DATA[:3], 2)[0],
        lambda z: jnp.abs(z - z.mean()),
        lambda z: jnp.bincount(z, length=3) ** 1.5,
        lambda z: look(z[z[0] % 3], z[1]),
        lambda z: jax.lax.while_loop(lambda x: x < 9, lambda x: x * 2 + z[1], z[0] + 1.0),
    ],
)
def test_an_operation_without_a_rule_costs_only_structure(function):
    assert_agrees(derive(function, (3,), range(1, 3)), function)


def test_an_infinity_times_a_sum_is_not_multiplied_out():
    def function(z):
        return jnp.log(z[0] * 1.0) * (5 + z[1] - z[2])

    graph = derive(function, (3,))
    assert graph_value(graph, np.array([[0, 0, 0], [0, 2, 1]])).tolist() == [-np.inf, -np.inf]
    assert_agrees(graph, function)


def test_offset_data_do_not_cancel():
    def function(z):
        residual = 1e8 + 0.25 - (1e8 + z[0]) - z[1] - z[2]
        return -residual * residual

    assert_agrees(derive(function, (3,)), function)


def test_a_whole_read_is_refused_with_its_operation_and_line():
    def model():
        z = ppl.sample("z", dist.Bernoulli(0.5).expand(100_000))
        ranked = jnp.sort(z)
        ppl.factor("ordered", ranked * np.arange(100_000))

    with pytest.raises(ppl.StructureError, match=r"(?s)'z'.*'ordered'.*`sort`.*ranked = jnp.sort"):
        factor_graph(prepare(model, None))


def test_a_wrong_plan_is_caught(monkeypatch):
    split = tables.split
    monkeypatch.setattr(tables, "split", lambda *arguments: split(*arguments)[1:])
    with pytest.raises(ppl.StructureError, match="site 'f' gives a log density"):
        derive(lambda z: look(z[0], 0) + look(z[1], 1))


def test_a_derivative_rule_is_kept():
    @jax.custom_jvp
    def steep(x, scale):
        return x * scale

    steep.defjvp(lambda primals, tangents: (steep(*primals), 7 * primals[1] * tangents[0]))

    def log_terms(values):
        return {"f": steep(values["w"][values["z"]], DATA)}

    w = np.ones(3)
    form = Factorisation(log_terms, {"z": np.zeros(N, int), "w": w}, {"z": range(3)})
    gradient = jax.grad(lambda w: form.graph({"w": w}).tables[0].sum())
    assert stage(gradient, w).on_host(w) == pytest.approx(np.full(3, 7 * DATA.sum()))


def test_elements_with_fewer_states_than_their_site():
    totals = np.array([1, 4, 2])
    graph = factor_graph(prepare(lambda: ppl.sample("k", dist.Binomial(totals, 0.3)), None))
    expected = stats.binom.pmf(np.arange(5), totals[:, None], 0.3)
    assert plan_discrete(graph).marginals(graph.tables) == pytest.approx(expected)


def test_a_mixture_of_multivariate_normals():
    covariances = np.array([np.eye(3), TABLE @ TABLE.T, 2 * np.eye(3) + 1])
    y = RNG.normal(size=(N, 3))

    def model(y, means, covariances):
        with ppl.plate("row", len(y)):
            z = ppl.sample("z", dist.Categorical(TABLE[0]))
            ppl.observe("y", dist.MultivariateNormal(means[z], covariances[z]), y)

    graph = factor_graph(prepare(model, (y, TABLE, covariances)))
    terms = [
        stats.multivariate_normal.logpdf(y, *pair) for pair in zip(TABLE, covariances, strict=True)
    ]
    expected = special.logsumexp(np.transpose(terms), 1, TABLE[0]).sum()
    found = graph.log_constant + plan_discrete(graph).log_partition(graph.tables)
    assert found == pytest.approx(expected)


def test_chains_in_a_vmap_are_separate_and_share_their_table():
    def sequence(y):
        moves = jnp.asarray(TABLE)
        z = ppl.sample(
            "z",
            dist.MarkovChain(
                dist.Categorical(TABLE[0]), lambda z: dist.Categorical(moves[z]), N // 2
            ),
        )
        ppl.observe("y", dist.Normal(z, 1), y)

    graph = factor_graph(prepare(lambda y: ppl.vmap(sequence)(y), (DATA.reshape(2, -1),)))
    assert scopes(graph) == ALONE | CHAIN - {(N // 2 - 1, N // 2)}
    (moves,) = [batch.log_tables for batch in graph.batches if batch.arity == 2]
    assert np.sort(moves, None) == pytest.approx(np.sort(np.log(TABLE), None))


def test_only_a_normalised_conditional_names_its_child():
    def model():
        a = ppl.sample("a", dist.Categorical(TABLE[0]))
        b = ppl.sample("b", dist.Categorical(jnp.asarray(TABLE)[a]))
        ppl.effects.scale(lambda: ppl.sample("c", dist.Categorical(jnp.asarray(TABLE)[b])), 2.0)()

    batches = factor_graph(prepare(model, None)).batches
    children = {x.site: None if x.child is None else x.variables[0, x.child] for x in batches}
    assert children == {"a": 0, "b": 1, "c": None}


@pytest.mark.long
@pytest.mark.parametrize("first", range(0, 300, 50))
def test_random_programs(first):
    outcomes = {seed: random_programs.check(seed) for seed in range(first, first + 50)}
    assert {seed: x for seed, x in outcomes.items() if x.verdict.isupper()} == {}
    assert sum(outcome.verdict == "agrees" for outcome in outcomes.values()) > 30
