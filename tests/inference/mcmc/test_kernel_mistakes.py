"""Mistakes in a user's kernel, conditional or proposal that would silently bias the draws."""

import random
from types import SimpleNamespace
from typing import NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.inference import mcmc
from tests.inference.mcmc.own_kernels import MALA, Heading, Independent
from tests.inference.mcmc.test_engine import COUNTS, poisson
from tests.inference.mcmc.test_own_kernels import foreign, own

pytestmark = pytest.mark.filterwarnings("ignore::ppl.ConvergenceWarning")
RNG, KEY = np.random.default_rng(0), jax.random.key(0)
SHORT = {"chains": 1, "warmup": 100, "draws": 100, "rewrite": False, "seed": 0}
VARIES, FIXED, UNUSED = (
    "computes something else each time",
    "draws from a fixed key",
    "does not use",
)


def walk(shift, decide=mcmc.accept_or_reject):
    def step(self, noise, state, density, tuning):
        return decide(noise.uniform(0), state, density(state.position + shift(noise)))

    return own(step=step)


def normal(noise):
    return noise.normal


def in_a_loop(draw):
    return lambda noise: jax.lax.while_loop(lambda x: x < 1, lambda x: x + draw(), noise.uniform(1))


def conditional(draw):
    return mcmc.Gibbs(blocks={"rate": lambda key, values, data: {"rate": draw(key)}})


def noisy_proposal(values):
    return {"rate": dist.LogNormal(RNG.normal(), 1)}


def keeps_heading(self, noise, state, density, tuning):
    return state._replace(point=density(noise.normal)), mcmc.Info(1.0)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (walk(lambda noise: RNG.normal()), f"kernel Mine {VARIES}.*noise.normal"),
        (walk(lambda noise: random.random()), VARIES),
        (walk(jax.jit(lambda noise: noise.normal + random.random())), VARIES),
        (walk(lambda noise: jax.random.normal(jax.random.key(0))), f"(?s){FIXED}.*mistakes.py"),
        (walk(lambda noise: jax.random.gamma(KEY, noise.uniform(1))), FIXED),
        (walk(in_a_loop(lambda: jax.random.uniform(jax.random.PRNGKey(0)))), FIXED),
        (walk(in_a_loop(lambda: jax.random.uniform(KEY))), FIXED),
        (own(init=lambda s, k, x, f: Heading(x, RNG.normal()), step=keeps_heading), VARIES),
        (own(step=lambda s, noise, x, f, t: (f(-x.position), mcmc.Info(1))), f"Mine {UNUSED}"),
        (foreign(lambda key, x: (x + RNG.normal(), None)), f"External.*{VARIES}"),
        (foreign(lambda key, x: (x + jax.random.normal(KEY), None)), FIXED),
        (foreign(lambda key, x: (-x, None)), UNUSED),
        (mcmc.Gibbs(blocks={"rate": walk(lambda noise: RNG.normal())}), VARIES),
        (conditional(lambda key: RNG.gamma(5)), f"conditional of .'rate',. {VARIES}"),
        (conditional(lambda key: jax.random.gamma(KEY, 5.0)), FIXED),
        (conditional(lambda key: np.random.default_rng(0).gamma(5)), UNUSED),
        (mcmc.MetropolisHastings(noisy_proposal), f"proposal for .'rate',. {VARIES}"),
        (mcmc.Gibbs(blocks={"rate": mcmc.MetropolisHastings(noisy_proposal)}), VARIES),
    ],
)
def test_random_numbers_that_tracing_would_freeze_are_refused(kernel, words):
    with pytest.raises(ppl.ModelError, match=words):
        mcmc.fit(poisson, COUNTS, kernel=kernel, **SHORT)


@pytest.mark.parametrize(
    ("decide", "words"),
    [
        (lambda u, x, y: mcmc.accept_or_reject(0.3, x, y), "constant 0.3 as uniform"),
        (lambda u, x, y: mcmc.accept_or_reject(u, x, y, y.position), "log_correction.*jnp.sum"),
        (lambda u, x, y: mcmc.accept_or_reject(u, x, y.position), r"Pass density\(position\)"),
    ],
)
def test_a_wrong_argument_of_accept_or_reject_is_named(decide, words):
    with pytest.raises(ppl.ModelError, match=f"kernel Mine.*{words}"):
        mcmc.fit(poisson, COUNTS, kernel=walk(normal, decide), **SHORT)


def test_a_block_that_a_kernel_cannot_update_is_refused():
    def model():
        ppl.sample("x", dist.Normal(ppl.sample("z", dist.Bernoulli(0.3)), 1))

    with pytest.raises(ppl.ModelError, match=r"discrete site 'z' to Independent.*\(proposal\)"):
        mcmc.fit(model, kernel=mcmc.Gibbs(blocks={("x", "z"): Independent()}))
    with pytest.raises(ppl.ModelError, match="External, which can only sample a whole model"):
        mcmc.Gibbs(blocks={"x": mcmc.External(lambda f: blackjax.mala(f, 0.1))})


def updating_only(*fields, uses_gradients=True):
    def decide(uniform, state, proposal):
        point, info = mcmc.accept_or_reject(uniform, state, proposal)
        return state._replace(**{name: getattr(point, name) for name in fields}), info

    kernel = walk(normal, decide)
    kernel.uses_gradients = uses_gradients
    return kernel


class Stored(NamedTuple):
    position: jax.Array
    logdensity: jax.Array


def forgetful(f):
    def step(key, state):
        return state._replace(position=jax.random.normal(key, (1,))), None

    return SimpleNamespace(init=lambda x: Stored(x, f(x)), step=step)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (
            updating_only("position", uses_gradients=False),
            "Mine .* whose log density is .*_replace",
        ),
        (updating_only("position", "log_density"), r"Mine .* whose gradient\[0\] is"),
        (mcmc.External(forgetful), "External .* whose log density is .*field logdensity"),
    ],
)
def test_a_stale_state_is_refused(kernel, words):
    with pytest.raises(ppl.ModelError, match=words):
        mcmc.fit(poisson, COUNTS, kernel=kernel, **SHORT)


def test_rounding_in_float32_is_not_taken_for_a_stale_state():
    def model(count):  # Terms of 10 ** 7 cancel, so the log density has errors of about 1.
        ppl.observe("count", dist.Poisson(ppl.sample("rate", dist.LogNormal(14, 1))), count)

    def decide(uniform, state, proposal):  # It moves the position by one unit in the last place.
        point, info = mcmc.accept_or_reject(uniform, state, proposal)
        return point._replace(position=jnp.nextafter(point.position, np.inf)), info

    kernel = walk(lambda noise: 1e-3 * noise.normal, decide)
    kernel.adaptation = lambda dimension: mcmc.NoAdaptation()
    fit = mcmc.fit(model, {"count": 1e6}, kernel=kernel, dtype="float32", **SHORT)
    np.testing.assert_allclose(fit.mean("rate"), 1e6, rtol=0.01)


def test_an_external_log_likelihood_and_a_models_fixed_key_are_no_mistakes():
    def model():
        ppl.sample("x", dist.Normal(jax.random.normal(KEY, dtype="float32"), 1))

    def build(f):
        return blackjax.elliptical_slice(
            lambda x: f(x) + x @ x / 8, mean=jnp.zeros(1), cov=jnp.full(1, 4.0)
        )

    fit = mcmc.fit(model, kernel=mcmc.External(build), **SHORT)
    exact = stats.norm.logpdf(fit.draws["x"][0], jax.random.normal(KEY, dtype="float32"))
    np.testing.assert_allclose(fit.history, exact, atol=1e-6)


def test_a_changed_setting_of_a_kernel_is_named_on_resuming(tmp_path):
    kernel, options = MALA(), {**SHORT, "checkpoint": tmp_path / "run"}
    mcmc.fit(poisson, COUNTS, kernel=kernel, **options)
    kernel.target_accept = 0.3
    with pytest.raises(ppl.DataError, match=r"0\.574.* in kernel=, and this call has .*0\.3"):
        mcmc.fit(poisson, COUNTS, kernel=kernel, **options)
