"""The sampler for latent Gaussian fields, against quadrature."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.errors import ConvergenceWarning
from ppl.inference import mcmc
from ppl.inference.mcmc.fields import choice, search, tuning
from ppl.inference.mcmc.fields.compiled import FieldSampler
from ppl.inference.mcmc.fields.explorer import Explorer, Unsuited
from ppl.inference.mcmc.fields.run import FieldRun
from ppl.results.diagnostics import mcse
from ppl.tracing.preparation import prepare
from tests.distributions import covariances

pytestmark = pytest.mark.filterwarnings("ignore:Missing values")

N = 30
RNG = np.random.default_rng(0)
LEVELS = np.cumsum(0.3 * RNG.normal(size=N))
Y = np.where(np.isin(np.arange(N), [4, 17, 28, 29]), np.nan, 100 + LEVELS + RNG.normal(size=N))
COUNTS = RNG.poisson(np.exp(LEVELS))
GRID = np.linspace(-7, 5, 601)
SCALES = (np.arange(120) + 0.5) / 40


def local_level(y):
    scale = ppl.sample("scale", dist.HalfNormal(1.0))
    walk = dist.MarkovChain(dist.Normal(100.0, 5.0), lambda x: dist.Normal(x, scale), len(y))
    ppl.observe("y", dist.Normal(ppl.sample("level", walk), 1.0), y)


def poisson_walk(counts):
    scale = ppl.sample("scale", dist.HalfNormal(1.0))
    walk = dist.MarkovChain(dist.Normal(0.0, 1.0), lambda x: dist.Normal(x, scale), len(counts))
    ppl.observe("counts", dist.Poisson(log_rate=ppl.sample("level", walk)), counts)


def assert_moments(fit, log_likelihoods, means, squares):
    """Compare the scale and the last level with their moments given each of `SCALES`."""
    weights = np.exp(log_likelihoods - np.max(log_likelihoods)) * stats.halfnorm.pdf(SCALES)
    scale, last = fit.draws["scale"], fit.draws["level"][..., -1]
    pairs = [(scale, SCALES), (scale**2, SCALES**2), (last, means), (last**2, squares)]
    for draws, given in pairs:
        assert abs(draws.mean() - np.average(given, weights=weights)) < 4 * mcse(draws)


def filtered_on_a_grid(emissions):
    """A walk's log likelihood and the moments of its last level, for each of `SCALES`."""
    rows = []
    for scale in SCALES:
        transition = stats.norm.pdf(GRID[:, None], GRID, scale)
        transition /= transition.sum(0)
        filtered = stats.norm.pdf(GRID) * emissions[0]
        for emission in emissions[1:]:
            filtered = transition @ filtered * emission
        total = filtered.sum()
        rows.append((np.log(total), filtered @ GRID / total, filtered @ GRID**2 / total))
    return np.transpose(rows)


@pytest.mark.long
def test_a_local_level_with_gaps_is_integrated_out():
    fit, seen, rows = mcmc.fit(local_level, Y, seed=0), ~np.isnan(Y), []
    assert "integrated out" in fit.diagnostics["rewrites"][0]
    for scale in SCALES:
        prior = 25 + scale**2 * np.minimum.outer(np.arange(N), np.arange(N))
        covariance = prior[seen][:, seen] + np.eye(seen.sum())
        gain = np.linalg.solve(covariance, prior[-1, seen])
        mean, variance = 100 + gain @ (Y[seen] - 100), prior[-1, -1] - gain @ prior[-1, seen]
        likelihood = stats.multivariate_normal.logpdf(Y[seen] - 100, cov=covariance)
        rows.append((likelihood, mean, variance + mean**2))
    assert_moments(fit, *np.transpose(rows))
    assert fit.diagnostics["gradient_evaluations"] < 40 * fit.diagnostics["min_ess"]


@pytest.mark.long
def test_a_poisson_walk_is_standardised_and_resumes(tmp_path, monkeypatch):
    fit = mcmc.fit(poisson_walk, COUNTS, seed=0)
    assert "standardised" in fit.diagnostics["rewrites"][0]
    assert_moments(fit, *filtered_on_a_grid(stats.poisson.pmf(COUNTS[:, None], np.exp(GRID))))

    def stop_after_a_while(run, most):
        if run.step > 300:
            raise KeyboardInterrupt
        advance(run, min(most, 100))

    advance, path = FieldRun.advance, tmp_path / "walk.npz"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FieldRun, "advance", stop_after_a_while)
        mcmc.fit(poisson_walk, COUNTS, seed=0, checkpoint=path)
    resumed = mcmc.fit(poisson_walk, COUNTS, checkpoint=path)
    np.testing.assert_array_equal(resumed.draws["level"], fit.draws["level"])
    assert resumed.diagnostics["gradient_evaluations"] == fit.diagnostics["gradient_evaluations"]


@pytest.mark.long
def test_a_scale_that_may_be_zero_is_not_divided_by():
    def maybe_constant(y):
        scale = jnp.maximum(ppl.sample("slack", dist.Normal(0.0, 0.3)), 0)
        steps = ppl.sample("steps", dist.Normal(jnp.zeros(N), 1.0))
        ppl.observe("y", dist.Normal(jnp.cumsum(scale * steps), 1.0), y)

    y = 0.25 * LEVELS + np.random.default_rng(1).normal(size=N)
    slacks, walk = np.linspace(-1.5, 1.5, 300), 1 + np.minimum.outer(np.arange(N), np.arange(N))
    weights = stats.norm.pdf(slacks, 0, 0.3) * [
        stats.multivariate_normal.pdf(y, cov=max(x, 0) ** 2 * walk + np.eye(N)) for x in slacks
    ]
    draws = mcmc.fit(maybe_constant, y, seed=0).draws["slack"]
    assert abs(draws.mean() - np.average(slacks, weights=weights)) < 4 * mcse(draws)


@pytest.mark.long
def test_a_precision_lost_to_rounding_goes_to_nuts_and_resumes(tmp_path):
    def constant_level(y):
        scale = ppl.sample("scale", dist.LogNormal(-20.0, 0.3))
        steps = ppl.sample("steps", dist.Normal(jnp.zeros(N), 1.0))
        start = ppl.sample("start", dist.Normal(100.0, 5.0))
        _, levels = jax.lax.scan(lambda x, step: (x + scale * step,) * 2, start, steps)
        ppl.observe("y", dist.Normal(levels, 1.0), y)

    fit = mcmc.fit(constant_level, Y, seed=0, checkpoint=tmp_path / "fit.npz")
    again = mcmc.fit(constant_level, Y, checkpoint=tmp_path / "fit.npz")
    np.testing.assert_array_equal(again.draws["start"], fit.draws["start"])
    assert fit.method == again.method == "NUTS"
    assert not any("field" in line for line in fit.diagnostics["rewrites"])
    truth = (np.nansum(Y) + 100 / 25) / (np.isfinite(Y).sum() + 1 / 25)
    assert abs(fit.mean("start") - truth) < 4 * mcse(fit.draws["start"])


@pytest.mark.long
def test_a_bym2_site_gets_a_sparse_field_and_keeps_its_posterior():
    edges = covariances.lattice(5)  # with five more areas, which are islands

    def disease_map(y):
        share = ppl.sample("share", dist.Beta(0.5, 0.5))
        ppl.observe("y", dist.Normal(ppl.sample("level", dist.BYM2(edges, N, 1.0, share)), 0.3), y)

    fit, spatial, rows = mcmc.fit(disease_map, LEVELS, seed=0), covariances.icar(edges, N), []
    assert (fit.method, set(fit.draws)) == ("LatentGaussian", {"share", "level"})
    shares = stats.beta.ppf((np.arange(400) + 0.5) / 400, 0.5, 0.5)
    for share in shares:
        prior = share * spatial + (1 - share) * np.eye(N)
        total = prior + 0.09 * np.eye(N)
        mean = prior[0] @ np.linalg.solve(total, LEVELS)
        rows.append((stats.multivariate_normal.pdf(LEVELS, cov=total), mean))
    weights, means = np.transpose(rows)
    for draws, given in (fit.draws["share"], shares), (fit.draws["level"][..., 0], means):
        assert abs(draws.mean() - np.average(given, weights=weights)) < 4 * mcse(draws)


@pytest.mark.long
def test_an_improper_field_is_reported():
    def unanchored(y):
        walk = ppl.sample("walk", dist.Flat(dist.constraints.real, (N,)))
        scale, mean = ppl.sample("scale", dist.HalfNormal(1.0)), ppl.sample("mean", dist.Flat())
        ppl.factor("steps", dist.Normal(0.0, scale).log_prob(jnp.diff(walk)).sum())
        ppl.observe("y", dist.Normal(mean + walk, 0.3), y)

    with pytest.warns(ConvergenceWarning):
        assert mcmc.fit(unanchored, LEVELS, draws=100, warmup=60, seed=0).method == "NUTS"


@pytest.mark.long
def test_huge_counts_and_covariates_are_no_obstacle():
    def trend(income, counts):
        slope, scale = ppl.sample("slope", dist.Flat()), ppl.sample("scale", dist.HalfNormal(1.0))
        walk = dist.MarkovChain(dist.Normal(14.0, 2.0), lambda x: dist.Normal(x, scale), N)
        log_rate = slope * income + ppl.sample("level", walk)
        ppl.observe("counts", dist.Poisson(jnp.exp(log_rate)), counts)

    rng = np.random.default_rng(3)
    income = rng.normal(3e6, 5e5, N)
    counts = rng.poisson(np.exp(14 + 1e-7 * income + 0.1 * LEVELS))
    fit = mcmc.fit(trend, (income, counts), seed=0)
    assert fit.method == "LatentGaussian"
    assert abs(fit.mean("slope") - 1e-7) < 4 * fit.sd("slope") < 1e-7


def test_explain_reports_the_field():
    assert "level: a latent Gaussian field" in str(ppl.explain(poisson_walk, COUNTS))


def test_a_plain_regression_needs_no_field():
    def regression(x, y):
        slopes = ppl.sample("slopes", dist.Normal(jnp.zeros(N), 1.0))
        ppl.observe("y", dist.Normal(x @ slopes, ppl.sample("noise", dist.HalfNormal(1.0))), y)

    assert not ppl.explain(regression, (np.eye(N) + 1, LEVELS)).rewrites


def walk_under(likelihood):
    def model(y):
        scale = ppl.sample("scale", dist.HalfNormal(1.0))
        walk = dist.MarkovChain(dist.Normal(0.0, 3.0), lambda x: dist.Normal(x, scale), N)
        ppl.observe("y", likelihood(ppl.sample("level", walk)), y)

    return model


@pytest.mark.parametrize(
    ("likelihood", "is_concave"),
    [
        (lambda x: dist.Bernoulli(probs=jax.scipy.stats.norm.cdf(x)), True),
        (lambda x: dist.NegativeBinomial2(jnp.exp(x), 2.0), True),
        (lambda x: dist.StudentT(5.0, 0.5, jnp.exp(x / 2)), True),
        (lambda x: dist.StudentT(3.0, x, 0.5), False),
        (lambda x: dist.Normal((x - 9) ** 2 - 30, 0.1), False),
    ],
)
def test_concavity_is_told_from_rounding_far_down_a_likelihood(likelihood, is_concave, x64):
    posterior = choice.choose_field(prepare(walk_under(likelihood), COUNTS % 2))
    found = posterior.likelihood.is_concave_in_each(np.zeros(1), LEVELS, np.full(N, 0.3))
    assert found == is_concave


def robust_level(y):
    scale, noise = (ppl.sample(name, dist.HalfNormal(1.0)) for name in ("scale", "noise"))
    walk = dist.MarkovChain(dist.Normal(0.0, 3.0), lambda x: dist.Normal(x, scale), len(y))
    ppl.observe("y", dist.StudentT(3.0, ppl.sample("level", walk), noise), y)


def with_shifted_run(length, shift, seed):
    in_run = (np.arange(60) >= 20) & (np.arange(60) < 20 + length)
    return np.random.default_rng(seed).normal(0, 0.1, 60) + shift * in_run


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::ppl.errors.ConvergenceWarning")
def test_nuts_starts_in_the_main_mode_of_a_robust_field():
    # By a forward-backward pass on a grid, the level follows this run with probability 5e-7.
    fit = mcmc.fit(robust_level, with_shifted_run(7, 3.0, 0), draws=100, seed=0)
    assert fit.method == "NUTS"
    assert (fit.draws["level"][..., 23] < 1.5).all()


@pytest.mark.long
def test_rival_fields_that_nuts_has_not_weighed_are_reported():
    # Here that probability is 0.43.
    with pytest.warns(ConvergenceWarning, match="The field of level has separate modes"):
        fit = mcmc.fit(robust_level, with_shifted_run(6, 1.2, 3), draws=100, seed=0)
    assert not fit.converged


@pytest.mark.long
def test_two_modes_of_a_hyperparameter_get_their_shares():
    def either_sign(y):
        gain = ppl.sample("gain", dist.Normal(0.15, 0.5))
        steps = ppl.sample("steps", dist.Normal(jnp.zeros(N), 1.0))
        ppl.observe("y", dist.Normal(gain * jnp.cumsum(steps), 0.1), y)

    gains, walk = np.linspace(-1, 1, 400), 1 + np.minimum.outer(np.arange(N), np.arange(N))
    weights = stats.norm.pdf(gains, 0.15, 0.5) * [
        stats.multivariate_normal.pdf(LEVELS, cov=x**2 * walk + 0.01 * np.eye(N)) for x in gains
    ]
    fit = mcmc.fit(either_sign, LEVELS, seed=0)
    assert (fit.method, fit.diagnostics["modes"]) == ("LatentGaussian", 2)
    is_positive = (fit.draws["gain"] > 0).astype(float)
    assert abs(is_positive.mean() - np.average(gains > 0, weights=weights)) < 4 * mcse(is_positive)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4))
def test_a_search_with_few_starts_still_finds_four_mirrored_modes(seed, monkeypatch, x64):
    def two_factors(y):
        loadings = ppl.sample("loadings", dist.Normal(jnp.zeros(2), 1.0))
        steps = ppl.sample("steps", dist.Normal(jnp.zeros((N, 2)), 1.0))
        ppl.observe("y", dist.Normal(loadings * jnp.cumsum(steps, 0), 0.1), y)

    monkeypatch.setattr(search, "_SEARCH_WORK", 0)  # as for a long series
    assert_left_to_nuts(two_factors, np.column_stack([LEVELS, LEVELS[::-1]]), seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(8))
def test_a_product_of_two_predictors_has_rival_fields(seed, x64):
    def products(y):
        scale = ppl.sample("scale", dist.HalfNormal(1.0))
        walk = dist.MarkovChain(dist.Normal(0.0, 3.0), lambda x: dist.Normal(x, scale), N)
        level = ppl.sample("level", walk)
        ppl.observe("y", dist.Normal(level[1:] * level[:-1], 0.5), y)

    assert_left_to_nuts(products, 6 + LEVELS[1:], seed)


@pytest.mark.long
@pytest.mark.parametrize("unit", [1e-5, 1e6])
def test_heavy_tailed_noise_is_noticed_in_any_units(unit, x64):
    def robust(y):
        scale = unit * ppl.sample("scale", dist.HalfNormal(1.0))
        walk = dist.MarkovChain(dist.Normal(0.0, 3 * unit), lambda x: dist.Normal(x, scale), N)
        ppl.observe("y", dist.StudentT(3.0, ppl.sample("level", walk), 0.5 * unit), y)

    assert_left_to_nuts(robust, unit * LEVELS, 0)


def assert_left_to_nuts(model, data, seed):
    posterior = choice.choose_field(prepare(model, data))
    explorer = Explorer(posterior, FieldSampler(posterior), np.random.default_rng(seed))
    with np.errstate(all="ignore"), pytest.raises(Unsuited):
        tuning.tune(explorer, None)


@pytest.mark.long
def test_an_arm_where_one_scale_takes_over_from_another_gets_its_mass(monkeypatch):
    fine = np.repeat(np.arange(8), 12)
    coarse, rng = fine // 2, np.random.default_rng(4)
    y = np.array([-0.7, 0.1, 0.2, 0.8])[coarse] + 0.12 * rng.normal(size=8)[fine]
    y += 0.3 * rng.normal(size=len(fine))

    def nested(y):
        sd = ppl.sample("sd", dist.HalfNormal(jnp.ones(2)))
        raw = ppl.sample("raw", dist.Normal(jnp.zeros(12), 1.0))
        design = np.hstack([np.eye(4)[coarse], np.eye(8)[fine]])
        ppl.observe("y", dist.Normal(design @ (jnp.repeat(sd, np.array([4, 8])) * raw), 0.3), y)

    means, same = y.reshape(8, 12).mean(1), np.kron(np.eye(4), np.ones((2, 2)))
    grid = (np.arange(150) + 0.5) / 50
    within = (grid**2 + 0.09 / 12)[:, None, None] * np.eye(8)
    totals = grid[:, None, None, None] ** 2 * same + within
    logs = np.linalg.slogdet(totals)[1] + np.linalg.inv(totals) @ means @ means
    weights = np.exp(-(logs + grid[:, None] ** 2 + grid**2) / 2).sum(1)
    monkeypatch.setattr(choice, "_pays", lambda posterior: True)
    fit = mcmc.fit(nested, y, seed=0)
    assert fit.method == "LatentGaussian"
    in_arm = (fit.draws["sd"][..., 0] < 0.1).astype(float)
    assert abs(in_arm.mean() - np.average(grid < 0.1, weights=weights)) < 4 * mcse(in_arm) < 0.02


@pytest.mark.long
def test_the_ranks_of_simulated_truths_are_uniform():
    """Simulation-based calibration (Talts et al., 2018), which also ranks the log likelihood."""

    def counts_about_a_mean(counts):
        scale = ppl.sample("scale", dist.HalfNormal(0.5))
        memory = ppl.sample("memory", dist.Uniform(0.0, 1.0))
        walk = dist.MarkovChain(dist.Normal(0.0, 1.0), lambda x: dist.Normal(memory * x, scale), N)
        ppl.observe("counts", dist.Poisson(log_rate=1 + ppl.sample("level", walk)), counts)

    rng, ranks = np.random.default_rng(0), []
    for seed in range(60):
        scale, memory, level = abs(rng.normal(0, 0.5)), rng.uniform(), rng.normal(size=N)
        for step in range(1, N):
            level[step] = memory * level[step - 1] + scale * level[step]
        counts = rng.poisson(np.exp(1 + level))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fit = mcmc.fit(counts_about_a_mean, counts, chains=1, draws=39, thin=8, seed=seed)
        assert fit.method == "LatentGaussian"
        draws = [fit.draws[name][0] for name in ("scale", "memory", "level")]
        drawn, true = (
            [a, b, x[..., 0], x[..., -1], (counts * x - np.exp(1 + x)).sum(-1)]
            for a, b, x in (draws, (scale, memory, level))
        )
        ranks.append([(x < y).sum() for x, y in zip(drawn, true, strict=True)])
    for column in np.transpose(ranks):
        assert stats.chisquare(np.bincount(column // 8, minlength=5)).pvalue > 0.002


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_scan_of_no_steps_or_of_another_precision_is_no_obstacle(dtype):
    def model(y):
        def step(level, shock):
            return ((level + scale * shock).astype(dtype),) * 2

        scale = ppl.sample("scale", dist.HalfNormal(1.0))
        past = ppl.sample("past", dist.Normal(jnp.zeros(N), 1.0))
        last, levels = jax.lax.scan(step, dtype(0), past)
        last, future = jax.lax.scan(step, last, past[:0])
        ppl.observe("y", dist.Normal(jnp.append(levels, future) + last, 1.0), y)

    assert "field" in ppl.explain(model, LEVELS).rewrites[0]
