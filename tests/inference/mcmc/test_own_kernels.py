"""A user's kernel, and one from BlackJAX, get all that the built-in kernels get."""

import signal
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
from ppl.inference.mcmc.run import ChainsRun
from tests.inference.mcmc.own_kernels import MALA, GuidedWalk, Independent
from tests.inference.mcmc.test_engine import COUNTS, POSTERIOR, assert_moments, poisson

EXTERNAL = {
    "mala": lambda f: blackjax.mala(f, 0.05),
    "rmh": lambda f: blackjax.rmh(f, lambda key, x: x + 0.5 * jax.random.normal(key, x.shape)),
    "hmc": lambda f: blackjax.hmc(f, 0.1, jnp.ones(1), 4),
    "nuts": lambda f: blackjax.nuts(f, 0.2, jnp.ones(1)),
    "ghmc": lambda f: blackjax.ghmc(f, 0.2, jnp.ones(1), 0.5, 0.2),
}


@pytest.mark.parametrize(
    "name", [pytest.param(k, marks=[pytest.mark.long] * (k != "mala")) for k in EXTERNAL]
)
def test_a_blackjax_kernel_agrees_with_the_closed_form(name):
    fit = mcmc.fit(poisson, COUNTS, kernel=mcmc.External(EXTERNAL[name]), thin=3, seed=0)
    assert fit.converged and fit.method == "External" and fit.diagnostics["rewrites"] == ()
    assert_moments(fit.draws["rate"], POSTERIOR.mean(), POSTERIOR.var())


def contaminated(y):
    mean = ppl.sample("mean", dist.Normal(0, 3))
    with ppl.plate("row", len(y)):
        is_wild = ppl.sample("is_wild", dist.Bernoulli(0.2))
        ppl.observe("y", dist.Normal(mean, jnp.where(is_wild, 5.0, 1.0)), y)


@pytest.mark.long
@pytest.mark.parametrize("kernel", [MALA(), mcmc.External(lambda f: blackjax.mala(f, 0.3))])
def test_finite_latents_are_summed_out_and_then_drawn(kernel):
    y, grid = np.array([0.2, -0.4, 0.9, 3.5]), np.linspace(-15, 15, 6001)
    wild = 0.2 * stats.norm.pdf(y, grid[:, None], 5)
    either = wild + 0.8 * stats.norm.pdf(y, grid[:, None], 1)
    weights = stats.norm.pdf(grid, 0, 3) * either.prod(1)
    mean = np.average(grid, weights=weights)
    probs = np.average(wild / either, axis=0, weights=weights)
    draws = mcmc.fit(contaminated, y, kernel=kernel, thin=5, seed=0).draws
    assert_moments(draws["mean"], mean, np.average((grid - mean) ** 2, weights=weights))
    assert_moments(draws["is_wild"], probs, probs * (1 - probs))


@pytest.mark.long
def test_a_users_kernel_is_whitened():
    covariance = np.array([[100.0, 0.99], [0.99, 0.01]])
    prior = dist.MultivariateNormal(np.array([50.0, 0.0]), covariance)
    fit = mcmc.fit(lambda: ppl.sample("x", prior), kernel=MALA(), seed=0)
    assert_moments(fit.draws["x"], [50, 0], np.diag(covariance))


@pytest.mark.long
def test_a_kernel_that_depends_on_the_origin_weighs_two_modes():
    prior = dist.Mixture(np.array([0.3, 0.7]), dist.Normal(np.array([-20.0, 20.0]), 1))
    x = mcmc.fit(lambda: ppl.sample("x", prior), kernel=Independent(), seed=0).draws["x"]
    assert_moments(x > 0, 0.7, 0.21)
    assert_moments(np.abs(x), 20, 1)


@pytest.mark.long
def test_a_users_kernel_updates_a_gibbs_block():
    fit = mcmc.fit(poisson, COUNTS, kernel=mcmc.Gibbs(blocks={"rate": MALA()}), seed=0)
    assert fit.diagnostics["updates"] == ("rate: MALA",)
    assert_moments(fit.draws["rate"], POSTERIOR.mean(), POSTERIOR.var())
    with pytest.raises(ppl.ModelError, match="state of its own"):
        mcmc.fit(poisson, COUNTS, kernel=mcmc.Gibbs(blocks={"rate": GuidedWalk()}))


@pytest.mark.long
def test_a_gibbs_block_may_have_a_kernel_that_depends_on_the_origin():
    kernel = mcmc.Gibbs(blocks={"rate": Independent()})
    fit = mcmc.fit(poisson, COUNTS, kernel=kernel, thin=3, seed=0)
    assert_moments(fit.draws["rate"], POSTERIOR.mean(), POSTERIOR.var())


def test_a_kernel_may_decline_adaptation():
    class Walk(mcmc.Kernel):
        def adaptation(self, dimension):
            return mcmc.NoAdaptation()

        def step(self, noise, state, density, tuning):
            proposal = density(state.position + 0.5 * noise.normal)
            return mcmc.accept_or_reject(noise.uniform(0), state, proposal)

    fit = mcmc.fit(poisson, COUNTS, kernel=Walk(), thin=3, seed=0)
    assert fit.diagnostics["warmup"] == 1000
    assert_moments(fit.draws["rate"], POSTERIOR.mean(), POSTERIOR.var())


class Counted(NamedTuple):
    position: jax.Array
    count: jax.Array
    key: jax.Array


@pytest.mark.filterwarnings("ignore::ppl.ConvergenceWarning")
@pytest.mark.parametrize("dtype", ["float64", pytest.param("float32", marks=pytest.mark.long)])
def test_an_external_state_lasts_and_its_position_is_not_whitened(dtype):
    def step(key, state):
        position = jnp.full(1, (state.count - 2**30) / 1000) + 0 * jax.random.uniform(key)
        return Counted(position, state.count + 1, jax.random.split(state.key)[0]), None

    counter = SimpleNamespace(init=lambda x: Counted(x, 2**30, jax.random.key(0)), step=step)
    kernel = mcmc.External(lambda f: counter)
    fit = mcmc.fit(poisson, COUNTS, kernel=kernel, warmup=100, chains=1, dtype=dtype, seed=0)
    np.testing.assert_allclose(np.log(fit.draws["rate"][0]), np.arange(100, 1100) / 1000, atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    ("kernel", "other"),
    [
        (GuidedWalk(), Independent()),
        (mcmc.External(EXTERNAL["ghmc"]), mcmc.External(EXTERNAL["mala"])),
    ],
    ids=["own", "external"],
)
def test_a_resumed_run_repeats_an_unbroken_one(kernel, other, tmp_path, monkeypatch):
    options = {"thin": 2, "seed": 0, "checkpoint": tmp_path / "run"}
    whole, advance = mcmc.fit(poisson, COUNTS, kernel=kernel, thin=2, seed=0), ChainsRun.advance

    def interrupted(run, most):
        advance(run, min(most, 77))
        if run.kept > 100:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.warns(ppl.ConvergenceWarning, match="interrupted"):
        patch.setattr(ChainsRun, "advance", interrupted)
        mcmc.fit(poisson, COUNTS, kernel=kernel, **options)
    with pytest.raises(ppl.DataError, match="Cannot resume"):
        mcmc.fit(poisson, COUNTS, kernel=other, **options)
    resumed = mcmc.fit(poisson, COUNTS, kernel=kernel, **options)
    np.testing.assert_array_equal(resumed.draws["rate"], whole.draws["rate"])


@pytest.mark.long
def test_a_changed_kernel_is_not_stale_and_an_equal_one_compiles_nothing(caplog, tmp_path):
    def fit(kernel, **options):
        return mcmc.fit(poisson, COUNTS, kernel=kernel, seed=0, **options).draws["rate"]

    kernel = Independent(2.0)
    first = fit(kernel, checkpoint=tmp_path / "run")
    with jax.log_compiles():
        np.testing.assert_array_equal(fit(Independent(2.0)), first)
    assert "Compiling" not in caplog.text
    kernel.scale = 2.5
    assert (fit(kernel) != first).any()
    with pytest.raises(ppl.DataError, match="differs in kernel=: the code has changed"):
        fit(kernel, checkpoint=tmp_path / "run")


@pytest.mark.long
def test_an_external_step_that_is_too_long_is_named():
    with pytest.warns(ppl.ConvergenceWarning, match="accepts only .* smaller step size") as caught:
        fit = mcmc.fit(
            poisson, COUNTS, kernel=mcmc.External(lambda f: blackjax.mala(f, 9.0)), seed=0
        )
    assert not fit.converged and "random part" not in str(caught[0].message)


def own(**members):
    return type("Mine", (mcmc.Kernel,), members)()


def foreign(step, init=lambda x: x):
    return mcmc.External(lambda f: SimpleNamespace(init=init, step=step))


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (own(), "Mine does not define step"),
        (own(step=lambda self, key, state: state), "step of the kernel Mine raised TypeError"),
        (own(step=lambda self, noise, x, f, t: x), "the next state and an mcmc.Info"),
        (own(step=lambda self, noise, x, f, t: (x.position, mcmc.Info(1))), "same fields"),
        (own(step=lambda self, noise, x, f, t: (x, mcmc.Info(noise.normal))), "one number"),
        (own(step=lambda self, noise, x, f, t: f(0.0)), r"position of shape \(1,\)"),
        (own(step=lambda self, noise, x, f, t: x if x.log_density else None), "jnp.where"),
        (own(init=lambda self, key, x, f: x.position), "field named point"),
        (own(target_accept=57), "between 0 and 1"),
        (own(adaptation=lambda self, dimension: 0.8), "must return mcmc.WindowAdaptation"),
        (blackjax.mala(jnp.sum, 0.1), "mcmc.External"),
        (mcmc.External(blackjax.mala), "called with just the log density.*step_size"),
        (mcmc.External(lambda f: f), r"init\(position\) and step\(key, state\)"),
        (mcmc.External(lambda f: blackjax.hmc(f, 0.1, jnp.ones(3), 4)), "vector of length 1"),
        (foreign(lambda key, x: x), r"pair \(state, info\)"),
        (foreign(None, lambda x: x), "must return an object"),
        (foreign(lambda key, x: (x, None), lambda x: (x, 0)), "field position"),
    ],
)
def test_a_wrong_kernel_is_explained(kernel, words):
    with pytest.raises(ppl.ModelError, match=words):
        mcmc.fit(poisson, COUNTS, kernel=kernel, rewrite=False)


def test_external_takes_a_function_and_not_a_sampler():
    with pytest.raises(ppl.ModelError, match="function from the log density"):
        mcmc.External(blackjax.mala(jnp.sum, 0.1))


@pytest.mark.long
def test_a_chain_that_leaves_the_posterior_is_an_error():
    kernel = foreign(lambda key, x: (x + 10 + jax.random.uniform(key), None))
    with pytest.raises(ppl.InferenceError, match="not finite"):
        mcmc.fit(poisson, COUNTS, kernel=kernel, seed=0)
