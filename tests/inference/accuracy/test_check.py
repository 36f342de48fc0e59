"""The shared check, on normals whose distance from a known posterior is known."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import ppl
from ppl import distributions as dist
from ppl.inference.accuracy.candidates import Candidate
from ppl.inference.accuracy.chains import Chains
from ppl.inference.accuracy.check import check
from ppl.inference.accuracy.comparison import Moments, compare
from ppl.inference.accuracy.whitening import metric_of_draws
from ppl.inference.core.gaussians import paired_normals
from ppl.inference.core.target import Target
from ppl.numerics.evaluation import values_and_gradients
from ppl.tracing.preparation import prepare

pytestmark = pytest.mark.usefixtures("x64")


def outcomes(model, loc, sd, seeds=3, **known):
    target = Target(prepare(model, None))

    def draw(rng, count):
        return loc + sd * paired_normals(rng, count, target.dimension)

    return [check(Candidate(target, {}, draw, **known), seed) for seed in range(seeds)]


def only(distribution):
    return lambda: ppl.sample("x", distribution)


@pytest.mark.parametrize("shift, factor", [(0.5, 1), (0, 2), (0, 0.5), (30, 1), (0, 1e-36)])
@pytest.mark.parametrize("shape", [np.inf, 8.0])
def test_a_wrong_mean_or_sd_is_flagged(shape, shift, factor):
    """The log of a gamma variable is skewed, so it takes the chains; a normal does not."""

    def model():
        ppl.sample("other", dist.Normal(0, 1))
        x = ppl.sample("x", dist.Flat())
        ppl.factor("f", -(x**2) / 2 if shape == np.inf else shape * x - jnp.exp(x))

    mean, sd = (0, 1) if shape == np.inf else (special.digamma(8), special.polygamma(1, 8) ** 0.5)
    for found in outcomes(model, np.array([0, mean + shift * sd]), np.array([1, factor * sd])):
        assert "'x' has" in found.failure and "other" not in found.failure
    for found in outcomes(model, np.array([0.1, mean - 0.1 * sd]), np.array([1.1, sd / 1.1])):
        assert found.failure is None


def test_the_errors_are_measured():
    (found,) = outcomes(only(dist.Normal(3.0, 2.0)), 5.0, 0.5, seeds=1)
    assert found.mean_error == pytest.approx(1, rel=0.06)  # 4 standard errors of 2,048 pairs
    assert found.sd_ratio == pytest.approx(0.25, rel=0.09)
    assert found.evaluations < 100


def test_moments_are_compared_on_the_scale_of_the_site():
    """The best normal for log x has the right mean of x, and 2.1 times its sd."""
    mean, sd = np.log(0.4) - 1.25, 0.4**-0.5
    exact = stats.lognorm(sd, scale=np.exp(mean))
    known = {"means": {"x": exact.mean()}, "sds": {"x": exact.std()}}
    for found in outcomes(only(dist.Gamma(0.4, 1.0)), mean, sd, **known):
        assert "times too large" in found.failure


def test_a_heavy_tail_that_the_approximation_lacks_is_found():
    def model():
        ppl.sample(
            "x", dist.Mixture(dist.Categorical([0.9, 0.1]), dist.Normal(0, np.array([1, 10])))
        )

    for found in outcomes(model, 0.0, 1.0):
        assert "times too small" in found.failure


def test_a_heavy_tail_that_both_have_is_not_faulted():
    def model():
        ppl.sample("x", dist.LogNormal(np.zeros(20), 2.0))
        ppl.sample("skewed", dist.Gamma(20.0, 1.0))

    exact = stats.lognorm(2.0)
    known = {"means": {"x": exact.mean()}, "sds": {"x": exact.std()}}
    loc, sd = np.r_[np.zeros(20), np.log(20)], np.r_[np.full(20, 2.0), 20**-0.5]
    assert [found.failure for found in outcomes(model, loc, sd, **known)] == [None] * 3


@pytest.mark.parametrize("outside", [-4.0, -np.inf])
def test_a_step_in_the_density_is_seen_though_no_gradient_shows_it(outside):
    def model():
        ppl.factor("step", jnp.where(ppl.sample("x", dist.Normal(0, 1)) > -0.3, 0, outside))

    for found in outcomes(model, 0.0, 1.0):
        assert "'x' has a mean" in found.failure


def test_an_entry_far_from_zero_is_no_constant():
    (found,) = outcomes(only(dist.Normal(1.7e9, 1.0)), 1.7e9, 0.2, seeds=1)
    assert found.sd_ratio == pytest.approx(0.2, rel=0.09)


def test_a_deterministic_site_is_checked_too():
    """Both marginals are right, but the difference has 7 times its sd."""

    def model():
        x = ppl.sample("x", dist.MultivariateNormal(np.zeros(2), np.array([[1, 0.98], [0.98, 1]])))
        ppl.deterministic("gap", x[0] - x[1])

    (found,) = outcomes(model, 0.0, 1.0, seeds=1)
    assert "'gap' has an sd" in found.failure and "'x" not in found.failure


@pytest.mark.long
def test_it_is_quiet_in_thousands_of_dimensions_and_finds_one_bad_entry():
    model, loc = only(dist.Gamma(np.full(2000, 30.0), 1.0)), np.log(30) - 1 / 60
    (found,) = outcomes(model, loc, 30**-0.5, seeds=1)
    assert found.failure is None and found.evaluations < 10_000
    (found,) = outcomes(model, loc + 0.5 * 30**-0.5 * (np.arange(2000) == 7), 30**-0.5, seeds=1)
    assert "'x[7]' has a mean" in found.failure


def test_a_soft_direction_spread_over_thousands_of_coordinates_is_found():
    """Given the others each entry has an sd of about 1, but their common level has an sd of 2."""

    def model():
        x = ppl.sample("x", dist.Flat().expand((2000,)))
        gaps = x - x.mean()
        ppl.factor("f", -jnp.sum(gaps**2 / 2 + gaps**4 / 100) - x.mean() ** 2 / 8)

    (found,) = outcomes(model, 0.0, 1.0, seeds=1)
    assert "times too small" in found.failure


def test_the_chains_keep_the_posterior():
    def evaluate(points):  # the log of a Gamma(2, 1) variable
        return values_and_gradients(np.hstack([2 * points - np.exp(points), 2 - np.exp(points)]))

    rng = np.random.default_rng(0)
    starts = np.log(rng.gamma(2, size=(20_000, 1)))
    with np.errstate(all="ignore"):
        chains = Chains(evaluate, starts, [metric_of_draws(3 * starts)], rng)
        for _ in range(10):
            chains.advance()
    assert np.mean(chains.positions == starts) < 0.01
    assert stats.kstest(np.exp(chains.positions[::2, 0]), stats.gamma(2).cdf).pvalue > 0.001


def test_the_standard_errors_of_groups_are_calibrated():
    draws = np.random.default_rng(0).normal(size=(32, 10, 4000))
    found = Moments.of_groups(draws.mean(axis=1), draws.var(axis=1))
    assert found.mean_error.mean() == pytest.approx(found.mean.std(), rel=0.05)
    assert found.log_sd_error.mean() == pytest.approx(np.log(found.sd).std(), rel=0.05)
    assert not compare(Moments.exact(np.zeros(4000), np.ones(4000)), found, 32).far_off.any()
