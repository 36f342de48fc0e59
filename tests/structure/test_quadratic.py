"""Gaussian graphs derived from array code, against automatic differentiation of that code."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ppl
from ppl import distributions as dist
from ppl.runtime.program import stage
from ppl.structure.graphs.models import gaussian_graph
from ppl.structure.graphs.quadratic import QuadraticForm
from ppl.tracing.preparation import prepare

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(12, 6)), RNG.normal(size=12)
GROUP = RNG.integers(6, size=12)
ROOT = np.tril(RNG.normal(size=(2, 2))) + 3 * np.eye(2)


def dense(graph):
    precision = np.zeros((graph.size, graph.size))
    np.add.at(precision, (graph.rows, graph.columns), graph.precision)
    return precision


def whitened(x):
    return jax.scipy.linalg.solve_triangular(ROOT, x.reshape(2, 3), lower=True, trans="T")


FUNCTIONS = {
    "regression": lambda x, t: -((Y - X @ x) ** 2) / t,
    "groups": lambda x, t: jnp.square(Y - x[GROUP] - x[0] * X[:, 0]) * t,
    "walk": lambda x, t: jnp.diff(x) * jnp.diff(x) + jnp.sin(t) * x[1:],
    "masked": lambda x, t: jnp.where(Y > 0, (X @ x - t) ** 2.0, t),
    "centred": lambda x, t: (x - x.mean()) ** 2 + x.sum() * x.sum(),
    "bilinear": lambda x, t: x[:3] @ X[:3, :3] @ jnp.roll(x, 1)[3:] * t,
    "cumulative": lambda x, t: (jnp.cumsum(x * t) - jax.lax.cumsum(x, reverse=True)) ** 2,
    "whitened": lambda x, t: whitened(x - t) ** 2,
    "chosen by another site": lambda x, t: x[(t + GROUP // 2).astype(int)] ** 2,
    "scanned": lambda x, t: jax.lax.scan(lambda a, b: (b, (b - t * a) ** 2), x[5], x[:5])[1],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_graph_is_the_taylor_expansion(name):
    def total(x):
        return jnp.sum(FUNCTIONS[name](x, jnp.asarray(1.7)))

    def log_terms(values):
        return {"f": FUNCTIONS[name](values["x"], values["t"])}

    point = X[0]
    form = QuadraticForm(log_terms, {"x": np.zeros(6), "t": 0.4}, ["x"])
    graph = form.graph({"t": 1.7}, {"x": point})
    truth = stage(lambda x: (total(x), jax.grad(total)(x), jax.hessian(total)(x)), point)
    value, gradient, hessian = truth.on_host(point)
    assert graph.log_constant == pytest.approx(value)
    assert graph.linear == pytest.approx(gradient)
    assert dense(graph) == pytest.approx(-hessian)


@pytest.mark.parametrize("gaps", [False, True])
def test_a_regression_never_holds_a_matrix_for_each_row(gaps):
    def model(x, y):
        weights = ppl.sample("weights", dist.Normal(np.zeros(100), 1))
        ppl.observe("y", dist.Normal(x @ weights, 2), y, mask=y > -1 if gaps else None)

    x, y = RNG.normal(size=(2000, 100)), RNG.normal(size=2000)
    problem = prepare(model, (x, y))
    tracemalloc.start()
    graph = gaussian_graph(problem)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    used = x[y > -1] if gaps else x
    assert dense(graph) == pytest.approx(np.eye(100) + used.T @ used / 4)
    assert peak < 25 * x.nbytes


def chain(y):
    step = lambda x: dist.MultivariateNormal(ROOT @ x / 4, scale_tril=ROOT)  # noqa: E731
    state = ppl.sample("state", dist.MarkovChain(step(jnp.zeros(2)), step, len(y)))
    ppl.observe("y", dist.Normal(state[:, 0], 1), y)


def scanned(y):
    def step(state, y):
        state = ppl.sample("state", dist.MultivariateNormal(ROOT @ state / 4, scale_tril=ROOT))
        ppl.observe("y", dist.Normal(state[0], 1), y)
        return state, None

    ppl.scan(step, ppl.sample("start", dist.Normal(0, 1).expand(2)), y)


@pytest.mark.parametrize("model", [chain, scanned])
def test_a_state_space_model_is_block_tridiagonal(model):
    graph = gaussian_graph(prepare(model, (Y,)))
    assert np.abs(graph.rows // 2 - graph.columns // 2).max() == 1
    gain = np.linalg.solve(ROOT @ ROOT.T, ROOT / 4)
    assert dense(graph)[6:8, 4:6] == pytest.approx(-gain)


@pytest.mark.parametrize(
    ("mean", "operation"),
    [(jnp.tanh, "tanh"), (lambda x: x * x, "mul|integer_pow|square"), (lambda x: 1 / x, "div")],
)
def test_a_curved_mean_is_refused_with_its_operation(mean, operation):
    def model():
        ppl.observe("y", dist.Normal(mean(ppl.sample("x", dist.Normal(0, 1))), 1), 0.5)

    pattern = rf"(?s)'y' is not quadratic in 'x'.*`({operation})`.*test_quadratic.py, line"
    with pytest.raises(ppl.StructureError, match=pattern):
        gaussian_graph(prepare(model, None))


def test_a_heavy_tailed_density_is_refused_at_its_site():
    def model():
        ppl.sample("x", dist.StudentT(3, 0, 1))

    with pytest.raises(ppl.StructureError, match=r'(?s)not quadratic.*ppl.sample\("x"'):
        gaussian_graph(prepare(model, None))
