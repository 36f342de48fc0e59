import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl import effects

pytestmark = pytest.mark.usefixtures("x64")
Y = np.array([0.3, np.nan, 1.2, -0.4])


def walk(y=None):
    def step(before, y):
        x = ppl.sample("x", dist.Normal(before, ppl.param("scale", 2.0)))
        ppl.observe("y", dist.Normal(x, 1), y)
        return x, x

    return ppl.scan(step, 0.0, y, length=4)[1]


def test_scan_gives_the_log_joint_of_the_unrolled_loop():
    x = np.array([0.1, 0.5, 0.9, 0.2])
    with pytest.warns(ppl.DataWarning, match="1 of 4"):
        value, gradient = jax.value_and_grad(ppl.log_joint(walk, Y))({"x": x})
    expected = stats.norm.logpdf(np.diff(x, prepend=0), 0, 2).sum() + np.nansum(
        stats.norm.logpdf(Y, x)
    )
    np.testing.assert_allclose(value, expected)
    assert np.isfinite(gradient["x"]).all()


@pytest.mark.long
def test_each_step_draws_afresh():
    steps = np.diff(ppl.simulate(walk, draws=2000, seed=0)["x"], prepend=0)
    np.testing.assert_allclose(np.cov(steps.T), 4 * np.eye(4), atol=4 * 4 * np.sqrt(2 / 2000))


@pytest.mark.long
def test_a_stacked_site_has_a_working_distribution():
    site = effects.trace(effects.seed(walk, 0))()["x"]
    np.testing.assert_allclose(site.distribution.log_prob(site.value), site.log_prob)
    assert site.distribution.sample(jax.random.key(0), (3,)).shape == (3, 4)


def test_handlers_reach_into_a_scan():
    x = np.arange(4.0)
    np.testing.assert_array_equal(effects.seed(ppl.do(walk, {"x": x}), 0)(), x)
    raw = effects.substitute(effects.noncentre(walk, ["x"]), {"x_raw": np.ones(4)})
    np.testing.assert_allclose(effects.seed(raw, 0)(), [2, 4, 6, 8])
    masked = effects.mask(ppl.condition(walk, {"x": x}), x < 2)
    terms = effects.trace(effects.seed(masked, 0))()["x"].log_prob
    np.testing.assert_allclose(terms, [*stats.norm.logpdf([0, 1], 0, 2), 0, 0])
    with pytest.raises(ppl.ModelError, match=r"'x'.*4 steps.*\(3,\)"):
        effects.seed(ppl.condition(walk, {"x": np.ones(3)}), 0)()


@pytest.mark.long
def test_nested_loops_and_plates_stack_from_the_outside():
    def series(start):
        def step(before, _):
            with ppl.plate("pair", 2):
                x = ppl.sample("x", dist.Uniform(before, before + 1))
            return x, None

        return ppl.scan(step, jnp.full(2, start), length=4)[0]

    def model():
        return ppl.vmap(series)(jnp.array([0.0, 10.0, 20.0]))

    x = ppl.simulate(model, draws=2, seed=0)["x"]
    assert x.shape == (2, 3, 4, 2) and len(np.unique(x % 1)) == x.size
    target = ppl.unconstrained(model)
    point = np.linspace(-1, 1, 24)
    share = jax.nn.sigmoid(point)
    expected = share.reshape(3, 4, 2).cumsum(1) + np.array([0, 10, 20])[:, None, None]
    np.testing.assert_allclose(target.constrain(point)["x"], expected)
    np.testing.assert_allclose(target.log_density(point), np.log(share * (1 - share)).sum())


def test_vmap_takes_in_axes():
    def model():
        one = ppl.vmap(lambda loc, scale: ppl.sample("x", dist.Normal(loc, scale)), (1, None))
        return one(np.arange(6.0).reshape(2, 3), 1e-9)

    np.testing.assert_allclose(effects.seed(model, 0)(), np.arange(6).reshape(2, 3).T, atol=1e-6)


def site(*_):
    return ppl.sample("x", dist.Normal(0, 1))


@pytest.mark.parametrize(
    "model",
    [
        lambda: jax.vmap(site)(jnp.ones(3)),
        lambda: jax.lax.scan(lambda c, _: (site(), None), 0.0, length=3),
        lambda: jax.lax.cond(True, site, lambda: 0.0),
        lambda: jax.lax.fori_loop(0, 3, site, 0.0),
        lambda: jax.vmap(effects.scope(site, "inner"))(jnp.ones(3)),
        lambda: ppl.scan(lambda c, _: (c, jax.vmap(site)(jnp.ones(3))), 0.0, length=2),
    ],
)
@pytest.mark.parametrize("run", [ppl.log_joint, lambda model: effects.seed(model, 0)()])
def test_a_site_under_a_raw_transformation_is_an_error(model, run):
    with pytest.raises(ppl.ModelError, match=r"ppl\.vmap or ppl\.scan"):
        run(model)
