"""A fit shares an earlier one's traces only where that cannot change its result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ppl
from ppl import distributions as dist
from ppl.inference import mcmc
from ppl.inference.core import reuse
from ppl.runtime.precision import precision
from ppl.tracing.preparation import prepare

Y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])


def first_problem(problem):
    return problem


def are_shared(first, second):
    """Whether the second pair of a model and its data gets what was derived from the first."""
    reuse.forget()
    found = []
    for model, data in (first, second):
        with precision(None), reuse.reusing(problem := prepare(model, data)):
            found.append(reuse.once(problem, first_problem))
            assert reuse.as_given(found[-1]) is problem
    return found[0] is found[1]


def passing_through(function, recorded=lambda x: x):
    def model(y):
        x = ppl.sample("x", dist.Gamma(2, 1))
        ppl.deterministic("recorded", recorded(x))
        ppl.observe("y", dist.Bernoulli(logits=function(x)), y > 0)

    return model, Y


def with_slope(slope):
    function = jax.custom_jvp(lambda x: x)
    function.defjvp(lambda x, dx: (x[0], slope * dx[0]))
    return function


def looping(step):
    return lambda x: jax.lax.fori_loop(0, x.astype(int), lambda _, x: x + step, x)


def calling_back(x):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), x.dtype), x)


def test_equal_traces_are_shared():
    assert are_shared(passing_through(jnp.sin), passing_through(lambda x: jnp.sin(x)))
    assert are_shared(passing_through(with_slope(1.0)), passing_through(with_slope(1.0)))
    assert are_shared(passing_through(looping(1.0)), passing_through(looping(1.0)))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (passing_through(jnp.sin), passing_through(jnp.cos)),
        (passing_through(jnp.sin), (passing_through(jnp.sin)[0], -Y)),
        (passing_through(lambda x: x + 0.3), passing_through(lambda x: x + 0.3 + 1e-15)),
        (passing_through(jnp.sin), passing_through(jnp.sin, recorded=jnp.exp)),
        (passing_through(looping(1.0)), passing_through(looping(2.0))),
        (passing_through(with_slope(1.0)), passing_through(with_slope(2.0))),
        (passing_through(calling_back), passing_through(calling_back)),
    ],
    ids=["code", "data", "constant", "deterministic", "loop", "derivative", "callback"],
)
def test_any_difference_prevents_sharing(first, second):
    assert not are_shared(first, second)


def schools(scale_of_new_rows):
    def model(y):
        mu, tau = ppl.sample("mu", dist.Normal(0, 5)), ppl.sample("tau", dist.HalfCauchy(5))
        theta = ppl.sample("theta", dist.Normal(mu, tau).expand((8,)))
        ppl.observe("y", dist.Normal(theta, scale_of_new_rows if y is None else 10.0), y)

    return model


@pytest.mark.long
def test_a_fit_that_shares_traces_has_the_same_draws_and_its_own_model():
    reuse.forget()
    y = Y.copy()
    first = mcmc.fit(schools(1e-6), y, seed=0)
    y += 100  # The first fit's traces must not read this array.
    mcmc.fit(schools(1e-6), Y, seed=1)
    again = mcmc.fit(schools(1e6), Y, seed=0)
    np.testing.assert_equal(dict(again.draws), dict(first.draws))
    assert again.predict({"y": None}, seed=0)["y"].std() > 1e5
