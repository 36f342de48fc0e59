"""Optimisers that want more than a gradient, or keep more than plain arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ppl
from ppl import distributions as dist
from ppl.inference import svi
from ppl.inference.svi.steppers.optimizers import Optimizer, restored_state, stored_state


def model():
    ppl.observe("y", dist.Normal(ppl.sample("a", dist.Normal(0, 1)), 1), 4.0)


def guide():
    ppl.sample("a", dist.Normal(ppl.param("loc", np.zeros(1))[0], 0.5**0.5))


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.clip(9), optax.lookahead(optax.adam(0.1), 5, 0.5)),
        optax.contrib.sophia(0.05),
        optax.noisy_sgd(0.05, key=jax.random.key(0)),
    ],
)
def test_an_optimizer_finds_the_posterior_and_resumes(optimizer, tmp_path):
    options = {"optimizer": optimizer, "steps": 800, "seed": 0, "checkpoint": tmp_path / "run.npz"}
    first, again = (svi.fit(model, guide, **options).mean("a") for _ in range(2))
    assert first == again == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize(
    "rule",
    [
        optax.lbfgs(),
        optax.polyak_sgd(0.1),
        optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01), opaque_mode=True),
    ],
)
def test_an_optimizer_gets_the_arguments_that_it_needs(rule):
    x = jnp.ones(2)
    optimizer = Optimizer(rule, x)
    _, change, _ = jax.jit(lambda x: optimizer.update(lambda x: x @ x, x, optimizer.init(x)))(x)
    assert (abs(x + change) < 1).all()


def test_lookahead_takes_the_steps_that_optax_does():
    rule, fast = optax.lookahead(optax.sgd(0.1), 2, 0.5), jnp.ones(2)
    both, ours = optax.LookaheadParams(fast, fast), Optimizer(rule, fast)
    state, memory = rule.init(both), ours.init(fast)
    for _ in range(5):
        updates, state = rule.update(2 * both.fast, state, both)
        _, change, memory = ours.update(lambda x: x @ x, fast, memory)
        both, fast = optax.apply_updates(both, updates), fast + change
        np.testing.assert_allclose(fast, both.fast, rtol=1e-6)


def test_a_state_with_keys_and_short_floats_is_stored_whole():
    memory = jax.random.key(3, impl="rbg"), jnp.full(2, 0.1, jnp.bfloat16)
    arrays = stored_state(memory)
    assert [array.dtype for array in arrays] == [np.uint32, np.float32]
    key, floats = restored_state(arrays, (jax.random.key(0, impl="rbg"), memory[1] * 0))
    assert key == memory[0] and floats.dtype == jnp.bfloat16 and (floats == memory[1]).all()


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.contrib.dpsgd(0.1, 1.0, 1.0, 0),
        optax.multi_transform({"all": optax.adam(0.1)}, {"misspelt": "all"}),
    ],
)
def test_an_optimizer_that_does_not_suit_the_params_is_refused(optimizer):
    with pytest.raises(ppl.ModelError, match="optimizer cannot step"):
        svi.fit(model, guide, optimizer=optimizer)


@pytest.mark.parametrize("seed", [0, 1, 3])
def test_a_line_search_that_freezes_on_noise_is_replaced(seed):
    def model(y):
        ppl.observe("y", dist.Normal(ppl.sample("a", dist.Normal(0, 10)), 1), y)

    def guide(y):
        scale = ppl.param("scale", 1.0, dist.constraints.positive)
        ppl.sample("a", dist.Normal(ppl.param("loc", 0.0), scale))

    fit = svi.fit(model, guide, {"y": [4.0, 5, 6, 5]}, optimizer=optax.lbfgs(), seed=seed)
    assert fit.converged and fit.diagnostics["optimizer_replaced"]
    np.testing.assert_allclose([fit.mean("a"), fit.sd("a")], [20 / 4.01, 4.01**-0.5], atol=0.005)


@pytest.mark.parametrize("rate, is_replaced", [(0.05, False), (1e-4, True)])
def test_a_finished_run_resumes_with_the_optimizer_that_ended_it(rate, is_replaced, tmp_path):
    optimizer = optax.adam(optax.linear_schedule(rate, 0, 400))
    options = {"optimizer": optimizer, "seed": 0, "checkpoint": tmp_path / "run.npz"}
    first, again = (svi.fit(model, guide, **options) for _ in range(2))
    assert first.mean("a") == again.mean("a") == pytest.approx(2, abs=0.02)
    assert ("optimizer_replaced" in again.diagnostics) == is_replaced
    assert first.diagnostics["gradient_evaluations"] == again.diagnostics["gradient_evaluations"]
