"""Observations whose support depends on a latent bound that latent."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.inference import guides, laplace, mcmc, optimize, smc, svi
from ppl.runtime.precision import precision
from ppl.runtime.program import stage
from ppl.tracing.chunks import prepare_in_chunks
from ppl.tracing.data import parts
from ppl.tracing.preparation import prepare
from ppl.tracing.unconstrained import Space

Y = np.array([2.0, 3.0, 8.0, 5.0])
INF = np.inf


def prepared(observe, prior=None):
    def model(y):
        observe(ppl.sample("t", prior or dist.Normal(0, 10)), y)

    with precision(None):
        return prepare(model, {"y": Y})


def under(likelihood, **options):
    return lambda t, y: ppl.observe("y", likelihood(t), y, **options)


def shifted_and_scaled(t, y):
    affine = dist.bijectors.Affine(t, ppl.sample("scale", dist.Exponential(1)))
    ppl.observe("y", dist.Transformed(dist.Exponential(1), affine), y)


def in_a_scan(t, y):
    ppl.scan(lambda _, row: (None, ppl.observe("y", dist.Uniform(0, 2 * t), row)), None, y)


SOLVED = {
    "upper": (under(lambda t: dist.Uniform(0, t)), 8, INF),
    "both": (under(lambda t: dist.Uniform(t - 4, t + 4)), 4, 6),
    "falling": (under(lambda t: dist.Uniform(0, 1 - t / 2)), -INF, -14),
    "twice": (under(lambda t: dist.Uniform(0, 3 * t - t)), 4, INF),
    "by row": (under(lambda t: dist.Uniform(0, t * np.array([1, 0.1, 2, 1]))), 30, INF),
    "exp": (under(lambda t: dist.Pareto(jnp.exp(t), 3)), -INF, np.log(2)),
    "reciprocal": (under(lambda t: dist.Uniform(0, 1 / jnp.exp(t))), -INF, -np.log(8)),
    "power": (under(lambda t: dist.Uniform(0, 2**t)), 3, INF),
    "cube": (under(lambda t: dist.Uniform(-9, t**3)), 2, INF),
    "softplus": (under(lambda t: dist.Uniform(0, jax.nn.softplus(t))), np.log(np.expm1(8)), INF),
    "masked": (under(lambda t: dist.Uniform(0, t), mask=Y < 8), 5, INF),
    "truncated": (under(lambda t: dist.Truncated(dist.Gamma(2, 1), low=t)), -INF, 2),
    "shifted": (lambda t, y: ppl.observe("y", dist.LogNormal(0, 1), y - t), -INF, 2),
    "shifted and scaled": (shifted_and_scaled, -INF, 2),
    "scan": (in_a_scan, 4, INF),
}


@pytest.mark.parametrize(("observe", "low", "high"), SOLVED.values(), ids=SOLVED)
def test_the_bound_of_the_data_becomes_the_support(observe, low, high):
    problem = prepared(observe)
    assert problem.sites["t"].bounds == pytest.approx((low, high)) and not problem.hard_bounds


def test_counts_groups_and_parents_are_bounded():
    problem = prepared(under(lambda n: dist.Binomial(n, 0.5)), dist.Poisson(3))
    assert problem.sites["t"].bounds == (8, INF)

    def groups(top, y):
        own = ppl.sample("own", dist.Uniform(0, top).expand(3))
        ppl.observe("y", dist.Uniform(0, own[np.array([0, 0, 2, 2])]), y)

    problem = prepared(groups, dist.Exponential(0.1))
    assert problem.limits["own"].low == pytest.approx([3, -INF, 8])
    assert problem.sites["t"].bounds == pytest.approx((8, INF))
    space, x = Space(problem), np.array([0.3, -1.0, 0.5, 2.0])

    def jacobians(x):
        slopes = jax.jacfwd(lambda x: jnp.hstack([*space.constrain(x).values()]))(x)
        return space.log_jacobian(space.trace(x)), slopes, space.constrain(x)

    with precision(None):
        log_jacobian, slopes, values = stage(jacobians, x).on_host(x)
        assert log_jacobian == pytest.approx(np.linalg.slogdet(slopes)[1])
        assert space.with_values(0 * x, values) == pytest.approx(x)


def test_impossible_data_are_refused():
    with pytest.raises(ppl.DataError, match=r"No value of 't'.*at least 8 and at most 7"):
        prepared(under(lambda t: dist.Uniform(0, t)), dist.Uniform(0, 7))


def test_a_bound_that_is_not_monotone_in_one_latent_is_left_as_a_wall():
    def two(t, y):
        ppl.observe("y", dist.Uniform(0, t + ppl.sample("u", dist.Normal(0, 1))), y)

    for observe in (two, under(lambda t: dist.Uniform(0, t**2))):
        problem = prepared(observe)
        assert problem.hard_bounds == ("y",) and not problem.limits


def pareto(y):
    low = ppl.sample("low", dist.LogNormal(6, 0.5))
    with ppl.plate("row", len(y)):
        ppl.observe("y", dist.Pareto(low, 3.0), y)


def test_all_parts_of_a_stream_bound_the_latent(monkeypatch):
    monkeypatch.setattr(parts, "_ROWS", 128)
    y = np.append(np.random.default_rng(0).uniform(100, 200, 383), 99)
    with precision(None):
        problem = prepare_in_chunks(pareto, ppl.Stream([{"y": y}], size=384))
        for chunk in (problem, *problem.chunks):
            assert chunk.limits["low"].high == pytest.approx(99)


@pytest.mark.long
def test_every_engine_finds_the_scale_of_a_pareto():
    y = 100 * (1 + np.random.default_rng(0).pareto(3, 50))
    grid = np.linspace(85, y.min(), 20_000)
    log_joint = stats.pareto(3, scale=grid[:, None]).logpdf(y).sum(1)
    joint = np.exp(log_joint + stats.lognorm(0.5, scale=np.exp(6)).logpdf(grid))
    mean = np.average(grid, weights=joint)
    sd = np.average((grid - mean) ** 2, weights=joint) ** 0.5
    data = {"y": y}
    particles = smc.fit(pareto, data, seed=0)
    for fit, error in [  # 4 standard errors at an ESS of 400, and more for the approximations
        (mcmc.fit(pareto, data, seed=0), 0.2),
        (particles, 0.2),
        (svi.fit(pareto, guides.FullRank(), data, seed=0), 0.25),
        (laplace.fit(pareto, data, seed=0), 0.25),
    ]:
        assert fit.converged
        assert fit.mean("low") == pytest.approx(mean, abs=error * sd)
        assert fit.sd("low") == pytest.approx(sd, rel=error)
    assert particles.log_evidence == pytest.approx(np.log(np.trapezoid(joint, grid)), abs=0.2)
    point = optimize.fit(pareto, data, seed=0)
    assert point.converged and point.mean("low") == pytest.approx(y.min(), abs=1e-3 * sd)


@pytest.mark.long
def test_a_fit_that_runs_into_a_wall_names_the_site():
    def model(y):
        centre, width = ppl.sample("centre", dist.Normal(5, 3)), ppl.sample("width", dist.Chi2(5))
        ppl.observe("y", dist.Uniform(centre - width, centre + width), y)

    with pytest.warns(ppl.ConvergenceWarning, match="The support of 'y'"):
        assert not mcmc.fit(model, {"y": Y}, draws=100, seed=0).converged
    with pytest.warns(ppl.ConvergenceWarning, match="The support of 'y'"):
        assert not laplace.fit(model, {"y": Y}, seed=0).converged


@pytest.mark.long
def test_a_guide_may_start_at_the_very_limit():
    def model(y):
        ppl.observe("y", dist.Uniform(0, ppl.sample("top", dist.Pareto(1.0, 2.0))), y)

    def guide(y):
        excess = dist.LogNormal(ppl.param("location", 0.0), 1)
        ppl.sample("top", dist.Transformed(excess, dist.bijectors.Affine(y.max(), 1)))

    with warnings.catch_warnings(action="ignore", category=ppl.ConvergenceWarning):
        fit = svi.fit(model, guide, {"y": Y}, seed=0)
    assert fit.mean("top") == pytest.approx(8 * 6 / 5, abs=0.5)  # a Pareto(8, 6), of sd 2
