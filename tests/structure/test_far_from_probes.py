"""Models that look simpler at the points where ppl evaluates them than they are elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.errors import StructureError
from ppl.inference import exact
from ppl.inference.core.target import Target
from ppl.runtime.precision import precision
from ppl.runtime.program import stage
from ppl.structure.conjugacy.derivation import derive
from ppl.structure.graphs.verification import verify
from ppl.structure.ir.program import trace_program
from ppl.structure.rewrites.plan import rewrite
from ppl.structure.rewrites.traced import TracedModel
from ppl.tracing.preparation import prepare


@jax.custom_jvp
def bent(x):
    return jnp.minimum(x, 20)


bent.defjvp(lambda primals, tangents: (bent(*primals), tangents[0]))

KINKS = {
    "clip": lambda x: jnp.clip(x, -20, 20),
    "where": lambda x: jnp.where(x > 20, 20, x),
    "NaN": lambda x: jnp.where(x > 20, jnp.nan, x),
    "cond": lambda x: jax.lax.cond(x.max() > 20, lambda: x / 2, lambda: x),
    "stop_gradient": lambda x: x + jax.lax.stop_gradient(jnp.minimum(x, 20) - x),
    "custom derivative": bent,
}


def test_verification_refuses_a_finite_structure_for_an_undefined_density():
    program = trace_program(lambda v: {"y": jnp.log(v["x"])}, {"x": 1.0}, ["x"])
    with pytest.raises(StructureError, match="'y'"):
        verify(program, {"x": -1.0}, {"y": [np.zeros(1)]})


@pytest.mark.parametrize("kink", KINKS.values(), ids=KINKS)
def test_a_distant_kink_is_neither_gaussian_nor_conjugate(kink):
    def model():
        ppl.observe("y", dist.Normal(kink(ppl.sample("mu", dist.Normal(0, 100))), 1), 30.0)

    with pytest.raises(StructureError):
        exact.fit(model, None)
    with precision(None):
        assert "mu" in derive(prepare(model, None)).refusals


@pytest.mark.parametrize("kink", KINKS.values(), ids=KINKS)
def test_rewrites_keep_a_distant_kink(kink):
    x, y = np.tile([0.0, 1.0, 2.0], 400), np.tile([1e9, 1e9 + 1], 600)

    def model():
        slope = ppl.sample("slope", dist.Normal(0, 100))
        ppl.observe("y", dist.Normal(1e9 + kink(slope * x), 1), y)

    with precision(None):
        problem, far = prepare(model, None), np.array([15.0])
        form = rewrite(TracedModel(problem, {}), lambda problem: Target(problem).log_density)
        density = (lambda x: form.log_density(x, {})) if form else Target(problem).log_density
        expected = stats.norm(1e9 + np.asarray(kink(15 * x))).logpdf(y).sum()
        found = stage(density, far).on_host(far) - stats.norm(0, 100).logpdf(15)
    assert found == pytest.approx(expected, nan_ok=True)


def test_a_total_that_is_one_only_near_the_probes_is_kept():
    def model():
        p = ppl.sample("p", dist.Dirichlet(np.ones(3)))
        ppl.factor("y", 5 * jnp.log(p[0] / jnp.minimum(p, 0.99).sum()))

    with precision(None):
        assert "p" in derive(prepare(model, None)).refusals


def test_a_maximum_that_does_not_cancel_is_kept():
    def model():
        logs = jnp.log(ppl.sample("w", dist.Gamma(1, 1).expand(3)))
        gate = jnp.maximum(ppl.sample("gate", dist.Normal(0, 10)) - 5, 0)
        ppl.factor("y", -gate * jnp.exp(logs - logs.max()))

    with precision(None):
        assert "w" in derive(prepare(model, None)).refusals


@pytest.mark.parametrize(
    "excess",
    [
        lambda b, cap: jnp.maximum(b - cap, 0),
        lambda b, cap: jnp.where(b - cap > 0, 1.0, 0.0),
        lambda b, cap: jnp.where(b > 5, jnp.exp(b - cap), 0.0),
    ],
)
def test_infinite_data_that_reach_a_term_are_not_replaced(excess):
    def model(cap, y):
        ppl.observe("y", dist.Normal(excess(ppl.sample("b", dist.Normal(0, 10)), cap), 1), y)

    data = {"cap": np.array([np.inf, 20.0]), "y": np.zeros(2)}
    expected = stats.norm(0, 10).logpdf(9) + stats.norm(excess(9.0, data["cap"])).logpdf(0).sum()
    assert ppl.log_joint(model, data)({"b": 9.0}) == pytest.approx(expected, rel=1e-5)
