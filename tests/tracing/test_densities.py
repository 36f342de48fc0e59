import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist

pytestmark = pytest.mark.usefixtures("x64")
Y = np.array([0.5, 1.5, 1.0])


def nested(y):
    top = ppl.sample("top", dist.Gamma(3, 2))
    inner = ppl.sample("inner", dist.Uniform(-top, top))
    weights = ppl.sample("weights", dist.Dirichlet(np.array([2.0, 3.0, 4.0])))
    ppl.observe("y", dist.Normal(ppl.deterministic("mean", inner * weights), 1), y)


def reference(top, inner, weights, **_):
    prior = stats.gamma.logpdf(top, 3, scale=0.5) + stats.uniform.logpdf(inner, -top, 2 * top)
    return (
        prior
        + stats.dirichlet.logpdf(weights, [2, 3, 4])
        + stats.norm.logpdf(Y, inner * weights).sum()
    )


def test_log_joint_under_jit_and_vmap():
    values = {
        "top": np.array([1.0, 2.0]),
        "inner": np.array([1.5, 1.5]),
        "weights": np.full((2, 3), 1 / 3),
    }
    found = jax.jit(jax.vmap(ppl.log_joint(nested, Y)))(values)
    np.testing.assert_allclose(found, [-np.inf, reference(2.0, 1.5, np.full(3, 1 / 3))])


def test_log_joint_can_be_differentiated_in_its_data():
    values = {"top": 2.0, "inner": 1.5, "weights": np.full(3, 1 / 3)}
    gradient = jax.jit(jax.grad(lambda y: ppl.log_joint(nested, y)(values)))(Y)
    np.testing.assert_allclose(gradient, 0.5 - Y)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"top": 1.0, "inner": 0.0}, "needs a value for the latent 'weights'"),
        ({"topp": 1.0}, "Did you mean 'top'"),
        ({"top": np.ones(2), "inner": 0.0, "weights": np.ones(3) / 3}, r"shape \(2,\)"),
    ],
)
def test_log_joint_checks_its_argument(values, words):
    with pytest.raises(ppl.ModelError, match=words):
        ppl.log_joint(nested, Y)(values)


@pytest.mark.long
def test_unconstrained_has_the_jacobian_of_a_support_that_moves():
    target, x = ppl.unconstrained(nested, Y), np.array([0.3, -0.7, 0.2, 1.1])

    def free_values(x):
        values = target.constrain(x)
        return jnp.hstack([values["top"], values["inner"], values["weights"][:2]])

    values = jax.tree.map(np.asarray, target.constrain(x))
    expected = reference(**values) + np.linalg.slogdet(jax.jit(jax.jacobian(free_values))(x))[1]
    assert target.dimension == 4 and target.constrain(np.zeros((5, 4)))["mean"].shape == (5, 3)
    np.testing.assert_allclose(jax.jit(target.log_density)(x), expected)


def test_unconstrained_refuses_a_discrete_latent():
    with pytest.raises(ppl.StructureError, match="'z' is discrete"):
        ppl.unconstrained(lambda: ppl.sample("z", dist.Poisson(2)))


@pytest.mark.long
def test_simulate_draws_observations_afresh_and_repeats_with_a_seed():
    draws = ppl.simulate(nested, Y, draws=4000, seed=1)
    assert list(draws) == ["top", "inner", "weights", "mean", "y"]
    assert draws["y"].shape == (4000, 3) and draws["y"].dtype == np.float64
    assert stats.kstest((draws["y"] - draws["mean"]).ravel(), "norm").pvalue > 1e-3
    assert stats.kstest(draws["inner"] / draws["top"], stats.uniform(-1, 2).cdf).pvalue > 1e-3
    np.testing.assert_array_equal(draws["y"], ppl.simulate(nested, Y, draws=4000, seed=1)["y"])


@pytest.mark.long
def test_simulate_refuses_what_it_would_get_wrong():
    def latent():
        return ppl.sample("x", dist.Normal(0, 1))

    with pytest.raises(ppl.StructureError, match=r"'tilt'.*mcmc\.fit"):
        ppl.simulate(lambda: ppl.factor("tilt", latent()))
    with pytest.raises(ppl.ModelError, match=r"'y'.*scale must be positive"):
        ppl.simulate(lambda: ppl.sample("y", dist.Normal(0, latent())), seed=0)
    with pytest.raises(ppl.ModelError, match="'x'"):
        ppl.simulate(lambda: ppl.sample("x", dist.Flat()))
    with pytest.raises(ppl.InferenceError, match="GB"):
        ppl.simulate(latent, draws=10**12)
