"""JAX's callbacks in a model run, and lose no bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import ppl
from ppl import distributions as dist
from ppl.inference import mcmc
from ppl.runtime.batching import map_rows
from ppl.runtime.compilation import jit
from ppl.runtime.precision import precision
from ppl.runtime.program import stage

FINE = 1 + 2.0**-40  # float32 rounds this to 1


@jax.custom_jvp
def doubled(x):
    return jax.pure_callback(lambda x: 2 * np.asarray(x), x, x, vmap_method="expand_dims")


doubled.defjvp(lambda primals, tangents: (doubled(*primals), 2 * tangents[0]))

PLACES = {
    "alone": lambda f, x: f(x),
    "scan": lambda f, x: lax.scan(lambda _, x: (None, f(x)), None, x[None])[1][0],
    "cond": lambda f, x: lax.cond(x.sum() > 0, jax.jit(f), jnp.negative, x),
    "while": lambda f, x: lax.while_loop(lambda s: s[0], lambda s: (False, f(s[1])), (True, x))[1],
    "checkpoint": lambda f, x: jax.checkpoint(f)(x),
}


@pytest.mark.parametrize("place", PLACES)
def test_callbacks_fire_in_float64(place):
    seen, x = [], np.full(3, FINE)

    def step(x):
        jax.debug.callback(lambda x: seen.append(np.array(x)), x)
        return doubled(x)

    with precision("float64"):
        program = stage(lambda x: PLACES[place](step, x), x)
        results = [program.on_host(x), jit(lambda program, x: program(x))(program, x)]
        np.testing.assert_array_equal(results, [2 * x, 2 * x])
    jax.effects_barrier()
    np.testing.assert_array_equal(seen, [x, x])


def test_wide_numbers_reach_a_callback_on_another_thread():
    def function(x):
        count = jnp.asarray(2**40) + (x.sum() > 0)
        return io_callback(lambda *given: given, (x * 1j, count), x * 1j, count)

    x = np.full(10**5, FINE)  # JAX runs only small calls on the caller's thread
    with precision("float64"):
        turned, count = map(np.asarray, jit(lambda p, x: p(x))(stage(function, x), x))
    assert (turned == FINE * 1j).all() and count == 2**40 + 1


def test_a_print_runs_for_each_row_of_a_mapped_program(capsys):
    def function(x):
        jax.debug.print("row {x}", x=x, ordered=True)
        return x

    with precision("float64"):
        map_rows(stage(function, 0.0), np.arange(2000.0))
    jax.effects_barrier()
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(f"row {i}.0" for i in range(2000))


@pytest.mark.long
def test_chains_run_through_callbacks():
    seen = set()

    def model(y):
        a = ppl.sample("a", dist.Normal(0, 1))
        jax.debug.callback(lambda a: seen.add(float(a)), a)
        ppl.observe("y", dist.Normal(doubled(a), 1), y)

    draws = mcmc.fit(model, {"y": 5.0}, draws=300, seed=0).draws["a"]
    assert draws.mean() == pytest.approx(2, abs=4 * np.sqrt(0.2 / 300))
    assert np.isclose(draws.ravel()[:50, None], list(seen), rtol=0, atol=1e-12).any(1).all()
