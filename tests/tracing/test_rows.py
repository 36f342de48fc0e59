"""Whether rows may be held in parts is read from the program, whatever the latents' values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ppl
from ppl import distributions as dist
from ppl.runtime.precision import precision
from ppl.tracing.checks import rows
from ppl.tracing.preparation import prepare

RNG = np.random.default_rng(0)
DATA = {
    "x": RNG.exponential(size=(40, 3)),
    "g": np.arange(40) % 4,
    "y": np.where(np.arange(40) == 3, np.nan, RNG.exponential(size=40)),
}
pytestmark = pytest.mark.filterwarnings("ignore::ppl.DataWarning")


def sites_of_rows(likelihood):
    def model(x, g, y):
        b = ppl.sample("b", dist.Normal(0, 10).expand(4))
        with ppl.plate("row", len(y)) as index:
            z = ppl.sample("z", dist.Bernoulli(0.5))
            ppl.observe("y", likelihood(b, z[index], x[index], g[index]), y[index])

    with precision(None):
        return rows.sites_of_rows(prepare(model, DATA), 40)[0]


def running_total(values):
    return jax.lax.scan(lambda total, x: (total + x, total), 0.0, values)[1]


def recurrence(b, x):
    return jax.lax.scan(lambda h, x: (jnp.tanh(b[0] * h + x), None), x[:, 0], x.T)[0]


TIED = {
    "sum": lambda b, z, x, g: x[:, 0] / x.sum(),
    "sum in NumPy": lambda b, z, x, g: np.log(x[:, 0]) - np.log(x).mean(),
    "maximum that both halves share": lambda b, z, x, g: g / g.max(),
    "count": lambda b, z, x, g: x[:, 0] / len(x),
    "position": lambda b, z, x, g: b[1] * np.arange(len(x)),
    "change point": lambda b, z, x, g: jnp.arange(len(x)) < z,
    "sum of latents": lambda b, z, x, g: np.log(x[:, 0]) * z.sum(),
    "cumulative sum": lambda b, z, x, g: jnp.cumsum(b[1] * np.log(x[:, 0])),
    "lag": lambda b, z, x, g: jnp.roll(z, 1),
    "reversal": lambda b, z, x, g: z[::-1],
    "sorting": lambda b, z, x, g: jnp.sort(b[1] * x[:, 0]),
    "another row": lambda b, z, x, g: z[g],
    "scan": lambda b, z, x, g: running_total(b[1] * x[:, 0]),
    "reshape": lambda b, z, x, g: (b[1] * x).reshape(3, -1)[0],
    "branch": lambda b, z, x, g: jax.lax.cond(b[1] > 0, jnp.cumsum, jnp.sin, x[:, 0]),
}
SEPARATE = {
    "regression": lambda b, z, x, g: np.log(x) @ b[:3] + b[g],
    "own state": lambda b, z, x, g: (b[:3] * x)[jnp.arange(len(x)), z],
    "picked": lambda b, z, x, g: jnp.take_along_axis(b[:3] * x, z[:, None], 1)[:, 0],
    "within a row": lambda b, z, x, g: jnp.cumsum(jax.nn.softmax(b[:3] * x), 1)[:, 1],
    "flattened": lambda b, z, x, g: jnp.sin((b[:3] * x).ravel()).reshape(-1, 3).sum(1),
    "recurrence in a row": lambda b, z, x, g: recurrence(b, x),
    "mapped": lambda b, z, x, g: jax.lax.map(lambda row: row @ b[:3], x),
    "solved": lambda b, z, x, g: jnp.linalg.solve(jnp.diag(b[:3] ** 2 + 1), x.T)[0],
    "image": lambda b, z, x, g: jax.vmap(lambda row: jnp.convolve(row, b[:2]).max())(x),
}


@pytest.mark.parametrize("term", TIED.values(), ids=TIED)
def test_rows_that_are_tied_only_far_from_any_probe_are_refused(term):
    def likelihood(b, z, x, g):
        return dist.Normal(jnp.maximum(b[0] - 5, 0) * term(b, z, x, g), 1)

    with pytest.raises(ppl.StructureError, match="'y' changes when other rows"):
        sites_of_rows(likelihood)


@pytest.mark.parametrize("term", SEPARATE.values(), ids=SEPARATE)
def test_separate_rows_are_accepted(term):
    assert sites_of_rows(lambda *given: dist.Normal(term(*given), 1)) == {"y", "z"}


def test_a_term_may_not_depend_on_the_rest_of_its_minibatch():
    def check(share):
        def model(x):
            b = ppl.sample("b", dist.Normal(0, 10))
            with ppl.plate("row", len(x), batch_size=10) as index:
                mean = jnp.maximum(b - 5, 0) * share(x, index)
                ppl.observe("y", dist.Normal(mean, 1), x[index])

        with precision(None):
            rows.check_minibatches(prepare(model, {"x": RNG.exponential(size=100)}))

    check(lambda x, index: (x / x.sum())[index])
    with pytest.raises(ppl.StructureError, match="'y' may depend on the other rows"):
        check(lambda x, index: x[index] / x[index].sum())
