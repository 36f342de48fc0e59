"""`ppl.unconstrained` sums finite latents out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist

Y, CENTRES = np.array([-1.2, 0.3, 2.0]), np.array([-1.0, 1.0])
WEIGHTS = np.array([0.3, 0.7])


def mixture(y):
    scale = ppl.sample("scale", dist.Exponential(1))
    ppl.deterministic("variance", scale**2)
    with ppl.plate("row", len(y)):
        label = ppl.sample("label", dist.Categorical(WEIGHTS))
        centre = ppl.deterministic("centre", jnp.asarray(CENTRES)[label])
        ppl.observe("y", dist.Normal(centre, scale), y)


def joint(x):
    """The density of each row with each label."""
    return WEIGHTS * stats.norm.pdf(Y[:, None], CENTRES, np.exp(x))


def marginal(x):
    return np.log(joint(x).sum(1)).sum() - np.exp(x) + x


@pytest.mark.parametrize("is_wide", [False, True])
def test_the_density_and_its_gradient_are_those_of_the_marginal(is_wide):
    with jax.enable_x64(is_wide):
        target = ppl.unconstrained(mixture, Y)
        value, gradient = jax.jit(jax.value_and_grad(target.log_density))(jnp.array([0.4]))
        assert target.dimension == 1 and value.dtype == (np.float64 if is_wide else np.float32)
        np.testing.assert_allclose([value, target.log_density([0.4])], marginal(0.4), rtol=1e-5)
    np.testing.assert_allclose(gradient, (marginal(0.4001) - marginal(0.3999)) / 2e-4, rtol=1e-4)


def test_without_a_key_what_depends_on_finite_latents_is_left_out():
    values = ppl.unconstrained(mixture, Y).constrain(np.full((2, 1), 0.4))
    assert set(values) == {"scale", "variance"}
    np.testing.assert_allclose(values["variance"], np.exp([0.8, 0.8]), rtol=1e-5)


def test_with_a_key_finite_latents_are_drawn_from_their_conditional():
    constrain = jax.jit(ppl.unconstrained(mixture, Y).constrain)
    values = constrain(np.full((4000, 1), 0.4), jax.random.key(0))
    probs = joint(0.4)[:, 1] / joint(0.4).sum(1)
    assert (abs(values["label"].mean(0) - probs) < 4 * np.sqrt(probs * (1 - probs) / 4000)).all()
    np.testing.assert_array_equal(values["centre"], CENTRES[values["label"]])


def test_with_only_finite_latents_the_density_is_the_evidence():
    def model():
        ppl.observe("y", dist.Bernoulli(0.2 + 0.6 * ppl.sample("z", dist.Bernoulli(0.25))), 1)

    target = ppl.unconstrained(model)
    assert target.dimension == 0
    np.testing.assert_allclose(target.log_density([]), np.log(0.35), rtol=1e-5)


def test_a_seed_for_a_key_and_named_values_for_a_vector_are_refused():
    target = ppl.unconstrained(lambda: ppl.sample("x", dist.Normal(0, 1)))
    with pytest.raises(ppl.ModelError, match=r"jax.random.key\(0\), but is 0"):
        target.constrain([0.0], 0)
    with pytest.raises(ppl.ModelError, match=r"flat vector of 1 .*ppl.log_joint"):
        target.log_density({"x": 0.0})
