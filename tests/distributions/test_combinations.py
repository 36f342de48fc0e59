"""Limits on hurdle models, and maps of ordered vectors, simplices and matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import ppl
from ppl import distributions as dist
from ppl.distributions import bijectors, constraints
from ppl.inference import mcmc
from ppl.results.diagnostics import mcse
from ppl.runtime.precision import precision

GAMMA, NORMAL = stats.gamma(2, scale=1.5), stats.norm(1, 2)


@pytest.fixture(autouse=True)
def float64():
    with precision("float64"):
        yield


def hurdle(base=None):
    return dist.ZeroInflated(base or dist.Gamma(2, 1 / 1.5), 0.4)


@pytest.mark.parametrize(("low", "has_zero"), [(None, True), (0, True), (1, False)])
def test_a_truncated_hurdle(low, has_zero):
    cut, start = dist.Truncated(hurdle(), low, 5), low or 0
    mass = 0.4 * has_zero + 0.6 * (GAMMA.cdf(5) - GAMMA.cdf(start))
    zero = 0.4 * has_zero / mass
    np.testing.assert_allclose(
        np.exp(cut.log_prob([0, 2, 6])), [zero, 0.6 * GAMMA.pdf(2) / mass, 0]
    )
    below_two = zero + 0.6 * (GAMMA.cdf(2) - GAMMA.cdf(start)) / mass
    np.testing.assert_allclose(
        cut.cdf(np.array([-1, 0, 2, 5])), [0, zero, below_two, 1], atol=1e-12
    )


@pytest.mark.long
def test_draws_and_moments_of_a_truncated_hurdle():
    cut, mass = dist.Truncated(hurdle(dist.Normal(1, 2)), -1, 2), 0.4
    mass += 0.6 * (NORMAL.cdf(2) - NORMAL.cdf(-1))
    mean = 0.6 * integrate.quad(lambda x: x * NORMAL.pdf(x), -1, 2)[0] / mass
    assert cut.mean == pytest.approx(mean, abs=1e-4)
    draws = np.asarray(cut.expand(4000).sample(jax.random.key(0)))
    assert (draws == 0).mean() == pytest.approx(0.4 / mass, abs=4 * 0.5 / np.sqrt(4000))
    assert draws.mean() == pytest.approx(mean, abs=4 * draws.std() / np.sqrt(4000))


def test_a_censored_hurdle_in_either_order():
    expected = np.log([0.4, 0.6 * GAMMA.pdf(2), 0.6 * GAMMA.sf(5)])
    for clipped in (dist.Censored(hurdle(), high=5), hurdle(dist.Censored(hurdle().base, high=5))):
        np.testing.assert_allclose(clipped.log_prob([0, 2, 5]), expected)


def test_a_limit_on_the_point_mass_keeps_it():
    below, above = 0.4 + 0.6 * NORMAL.cdf(0), 0.4 + 0.6 * NORMAL.sf(0)
    spiked = hurdle(dist.Normal(1, 2))
    for clipped, expected in [
        (dist.Censored(spiked, low=0), below),
        (dist.Censored(spiked, high=0), above),
        (hurdle(dist.Censored(dist.Normal(1, 2), low=0)), below),
        (dist.Truncated(spiked, low=0), 0.4 / above),
        (dist.Truncated(dist.Censored(dist.Normal(1, 2), low=0), 0, 1), NORMAL.cdf(0) / 0.5),
    ]:
        assert np.exp(clipped.log_prob(0)) == pytest.approx(expected)


@pytest.mark.long
def test_the_gradient_of_a_limited_hurdle():
    @jax.jit
    def log_density(rate):
        base = hurdle(dist.Gamma(2, rate))
        parts = dist.Truncated(base, 0, 5), dist.Censored(base, 0, np.array([5, np.inf, 5]))
        return sum(part.log_prob(np.array([0, 2, 5])).sum() for part in parts)

    slope = (log_density(0.7 + 1e-6) - log_density(0.7 - 1e-6)) / 2e-6
    assert jax.jit(jax.grad(log_density))(0.7) == pytest.approx(float(slope), rel=1e-5)


def test_scaled_families_have_a_density_over_their_free_entries():
    triple = bijectors.Affine(0.0, 3.0)
    scaled = dist.Transformed(dist.Dirichlet([1.0, 2, 3]), triple)
    reference = stats.dirichlet([1, 2, 3])
    expected = [reference.logpdf([0.2, 0.3, 0.5]) - 2 * np.log(3), -np.inf]
    np.testing.assert_allclose(scaled.log_prob([[0.6, 0.9, 1.5], [0.2, 0.3, 0.5]]), expected)
    assert scaled.entropy() == pytest.approx(reference.entropy() + 2 * np.log(3))
    matrix = np.array([[2, 0.5], [0.5, 1]])
    wishart = dist.Transformed(dist.Wishart(4, np.eye(2)), triple)
    assert wishart.log_prob(matrix) == pytest.approx(stats.wishart.logpdf(matrix, 4, 3 * np.eye(2)))


@pytest.mark.parametrize(
    "steps",
    [
        [bijectors.Ordered(), bijectors.Sigmoid()],
        [bijectors.Ordered(), bijectors.Sigmoid(), bijectors.Affine(2.0, 5.0)],
        [bijectors.PositiveOrdered(), bijectors.Affine(1.0, -1.0)],
        [bijectors.Ordered(), bijectors.Affine(0.0, np.array([1.0, 0.1]))],
        [bijectors.StickBreaking(), bijectors.Affine(0.0, np.array([1.0, 2, 3]))],
        [bijectors.StickBreaking(), bijectors.Log()],
    ],
)
def test_maps_of_tied_entries(steps):
    mapped, x = dist.Transformed(dist.Normal(np.zeros(2), 1), steps), np.array([0.9, -0.4])
    onto = bijectors.biject_to(mapped.support)

    def log_det(function):
        return np.linalg.slogdet(jax.jacfwd(lambda x: function(x)[:2])(x))[1]

    expected = stats.norm.logpdf(x).sum() - log_det(mapped.bijector)
    assert mapped.log_prob(mapped.bijector(x)) == pytest.approx(expected)
    assert onto.log_det_jacobian(x) == pytest.approx(log_det(onto))
    np.testing.assert_allclose(onto.inverse(onto(x)), x)
    assert mapped.support.check(mapped.support.feasible_like(onto(x)))


@pytest.mark.long
def test_ordered_latents_within_bounds_and_a_simplex_of_unknown_total():
    def model():
        u = ppl.sample("u", dist.Flat(constraints.ordered_vector, (3,)))
        ppl.factor("uniform", dist.Uniform(10, 14).log_prob(u).sum())
        v = ppl.sample("v", dist.Flat(constraints.positive_ordered_vector, (2,)))
        ppl.factor("below 3", jnp.where(jnp.all(v < 3), 0, -jnp.inf))
        total = ppl.sample("total", dist.Gamma(3, 1))
        ppl.sample("x", dist.Transformed(dist.Dirichlet(np.ones(3)), bijectors.Affine(0, total)))

    fit = mcmc.fit(model, seed=0)
    assert fit.converged
    for name, mean in {"u": [11, 12, 13], "v": [1, 2], "total": 3, "x": 1}.items():
        assert (np.abs(fit.mean(name) - mean) < 4 * mcse(fit.draws[name])).all()
