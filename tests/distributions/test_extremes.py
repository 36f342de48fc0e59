"""Edges of supports and parameter ranges, far tails and huge counts, in both precisions."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from ppl import distributions as dist
from ppl.distributions import bijectors
from tests.distributions.table import run

INF = np.inf


@pytest.fixture(params=["float64", "float32"])
def tolerance(request):
    with jax.enable_x64(request.param == "float64"), mp.workdps(60):
        yield 1e-6 if request.param == "float64" else 1e-3


def check(tolerance, rows):
    """`rows()` lists (found, expected); all are computed in one compilation."""
    expected = []

    def compute():
        found, wanted = zip(*rows(), strict=True)
        expected[:] = [float(value) for value in wanted]
        return found

    found = np.array(run(compute))
    close = np.isclose(found, expected, rtol=tolerance * 1e-3, atol=tolerance, equal_nan=True)
    assert close.all(), [(row, found[row], expected[row]) for row in np.flatnonzero(~close)]


def log_choose(n, k):
    return mp.log(mp.binomial(n, k))


def log_beta(*a):
    return sum(map(mp.loggamma, a)) - mp.loggamma(mp.fsum(a))


def log_negative_binomial(k, mean, r):
    k, mean, r = map(mp.mpf, (k, mean, r))
    return log_choose(k + r - 1, k) + k * mp.log(mean / (mean + r)) + r * mp.log(r / (mean + r))


def log_gamma_density(x, a, rate):
    return a * mp.log(rate) + (a - 1) * mp.log(x) - rate * x - mp.loggamma(a)


@pytest.mark.long
def test_edges_of_the_support_and_of_the_parameters(tolerance):
    minus_half_normal = dist.Transformed(dist.HalfNormal(1), bijectors.Affine(0, -1))
    check(
        tolerance,
        lambda: [
            (dist.Bernoulli(1).log_prob(0), -INF),
            (dist.Bernoulli(0).log_prob(False), 0),
            (dist.Bernoulli(logits=INF).log_prob(1), 0),
            (dist.Bernoulli(logits=-200).log_prob(1), -200),
            (dist.Exponential(2).log_prob(0), 0.693147),
            (dist.Exponential(2).log_prob(-5), -INF),
            (dist.HalfNormal(1).log_prob(0), -0.225791),
            (minus_half_normal.log_prob(0), -0.225791),
            (minus_half_normal.log_prob(0.1), -INF),
            (dist.HalfCauchy(1).log_prob(0), np.log(2 / np.pi)),
            (dist.Gamma(1, 2).log_prob(0), np.log(2)),
            (dist.Gamma(2, 2).log_prob(0), -INF),
            (dist.Gamma(0.5, 2).log_prob(0), INF),
            (dist.Weibull(2, 1).log_prob(0), -np.log(2)),
            (dist.LogNormal().log_prob(0), -INF),
            (dist.InverseGamma(2, 1).log_prob(0), -INF),
            (dist.Beta(1, 3).log_prob(0), np.log(3)),
            (dist.Beta(500, 1).log_prob(1), np.log(500)),
            (dist.Dirichlet([1, 2, 1]).log_prob([0, 0.5, 0.5]), np.log(3)),
            (dist.Uniform(0.1, 0.7).log_prob(0.7), -np.log(0.6)),
            (dist.Pareto(0.1, 3).log_prob(0.1), np.log(30)),
            (dist.Normal().log_prob(INF), -INF),
            (dist.Normal().log_prob(np.nan), np.nan),
            (dist.VonMises(1, 0).log_prob(np.pi), -np.log(2 * np.pi)),
            (dist.Poisson(0).log_prob(0), 0),
            (dist.Poisson(0).log_prob(1), -INF),
            (dist.Poisson(log_rate=-INF).log_prob(0), 0),
            (dist.Poisson(3).log_prob(2.5), -INF),
            (dist.NegativeBinomial2(0, 2).log_prob(0), 0),
            (dist.Binomial(5, 1).log_prob(5), 0),
            (dist.Binomial(10**7, 0).log_prob(0), 0),
            (dist.Binomial(0, 0.3).log_prob(0), 0),
            (dist.Binomial(5, 0.3).log_prob(6), -INF),
            (dist.Geometric(1).log_prob(0), 0),
            (dist.Multinomial(2, [0, 0.5, 0.5]).log_prob([0, 1, 1]), np.log(0.5)),
            (dist.Multinomial(2, [0, 0.5, 0.5]).log_prob([0, 2, 1]), -INF),
            (dist.Categorical([0.5, 0.5]).log_prob(-1), -INF),
            (dist.Categorical([0.5, 0.5]).log_prob(2), -INF),
            (dist.Categorical([0.33333] * 3).log_prob(2.0), -np.log(3)),
            (dist.Categorical([0, 0.5, 0.5]).entropy(), 0.693147),
            (dist.Categorical(logits=[-INF, 0, 0]).entropy(), 0.693147),
            (dist.Bernoulli(1).entropy(), 0),
            (dist.Mixture([0, 0.5, 0.5], dist.Gamma([0.5, 1, 1], 1)).log_prob(0), 0),
            (dist.Mixture([0, 1], [dist.Normal(), dist.HalfNormal()]).log_prob(-1), -INF),
            (dist.ZeroInflated(dist.Poisson(1000), gate=0).log_prob(0), -1000),
            (dist.ZeroInflated(dist.Poisson(2), gate=1).log_prob(1), -INF),
            (dist.Exponential(2).cdf(-1), 0),
            (dist.Uniform(0, 1).log_sf(2), -INF),
            (dist.Exponential(2).icdf(1), INF),
            (dist.Exponential(2).icdf(1.5), np.nan),
            (dist.Categorical([0.25, 0.25, 0.5]).icdf(0.5), 1),
        ],
    )


@pytest.mark.long
def test_huge_counts_and_concentrations(tolerance):
    n, half = 10**7, mp.mpf(0.5)
    check(
        tolerance,
        lambda: [
            (dist.NegativeBinomial2(5, 1e8).log_prob(3), -1.963446),
            (dist.NegativeBinomial2(5, 1e20).log_prob(3), stats.poisson(5).logpmf(3)),
            (dist.NegativeBinomial2(1e7, 2).log_prob(n), log_negative_binomial(n, n, 2)),
            (dist.NegativeBinomial2(1e7, 1e9).log_prob(n), log_negative_binomial(n, n, 1e9)),
            (dist.Poisson(1e7).log_prob(n), -8.977986),
            (dist.Poisson(2.0**50).log_prob(2.0**50), -0.5 * np.log(2 * np.pi * 2.0**50)),
            (
                dist.Poisson(log_rate=16).log_prob(8886000),
                16 * 8886000 - mp.e**16 - mp.loggamma(8886001),
            ),
            (dist.Poisson(log_rate=-800).log_prob(200), -160000 - mp.loggamma(201)),
            (dist.Binomial(n, 0.5).log_prob(5001000), log_choose(n, 5001000) + n * mp.log(half)),
            (dist.Binomial(n, logits=0).log_prob(n // 2), log_choose(n, n // 2) + n * mp.log(half)),
            (dist.Binomial(1000, logits=-200).log_prob(1), np.log(1000) - 200),
            (
                dist.Multinomial(n, [0.5, 0.5]).log_prob([n // 2] * 2),
                log_choose(n, n // 2) + n * mp.log(half),
            ),
            (dist.BetaBinomial(1, 1, n).log_prob(1234567), -np.log(n + 1)),
            (dist.BetaBinomial(1e9, 3e9, 10).log_prob(3), stats.binom(10, 0.25).logpmf(3)),
            (dist.Gamma(1e8, 1e8).log_prob(1), log_gamma_density(1, n * 10, n * 10)),
            (dist.InverseGamma(1e8, 1e8).log_prob(1), log_gamma_density(1, n * 10, n * 10)),
            (dist.Beta(1e7, 1e7).log_prob(0.5), (2 * n - 2) * mp.log(half) - log_beta(n, n)),
            (
                dist.Dirichlet([1e7, 1e7]).log_prob([0.5, 0.5]),
                (2 * n - 2) * mp.log(half) - log_beta(n, n),
            ),
            (dist.Wishart(2e7, [[0.5]]).log_prob([[1e7]]), log_gamma_density(n, n, 1)),
            (dist.InverseWishart(2e7, [[2e7]]).log_prob([[1]]), log_gamma_density(1, n, n)),
            (dist.StudentT(1e12).log_prob(2), stats.norm.logpdf(2)),
            (dist.StudentT(1e12).entropy(), stats.norm.entropy()),
            (dist.Gamma(1e8, 1e4).entropy(), stats.norm.entropy()),
            (dist.Poisson(1e7).entropy(), stats.norm(0, n**0.5).entropy()),
            (dist.VonMises(0, 1e8).log_prob(1e-4), stats.norm(0, 1e-4).logpdf(1e-4)),
        ],
    )


@pytest.mark.long
def test_far_tails(tolerance):
    def log_upper_gamma(a, x):
        return mp.log(mp.gammainc(a, x, mp.inf, regularized=True))

    def log_t_tail(df, x):
        return mp.log(mp.betainc(df / 2, 0.5, 0, df / (df + mp.mpf(x) ** 2), regularized=True) / 2)

    tail = dist.Truncated(dist.Normal(0, 1), low=40)
    band = dist.Truncated(dist.Normal(0, 1), -41, -40)
    check(
        tolerance,
        lambda: [
            (dist.Normal().log_cdf(-40), -804.608442),
            (dist.Normal().log_sf(40), -804.608442),
            (tail.log_prob(40.5), -16.435497),
            (tail.mean, 40.024969),
            (band.log_prob(-40.5), -16.435497),
            (dist.LogNormal().log_cdf(2.0**-60), mp.log(mp.ncdf(-60 * mp.log(2)))),
            (dist.HalfNormal().log_cdf(1e-20), mp.log(mp.erf(1e-20 / mp.sqrt(2)))),
            (dist.SkewNormal(0, 1, 1).log_cdf(-20), 2 * mp.log(mp.ncdf(-20))),
            (dist.Gamma(3, 1).log_sf(1000), log_upper_gamma(3, 1000)),
            (dist.Gamma(3, 1).log_cdf(1e-30), 3 * mp.log(1e-30) - mp.log(6)),
            (dist.Gamma(1e6, 1).cdf(1e6), stats.gamma(1e6).cdf(1e6)),
            (dist.Poisson(1000).log_cdf(2), log_upper_gamma(3, 1000)),
            (dist.Binomial(2000, 0.5).log_sf(1999), 2000 * np.log(0.5)),
            (dist.Binomial(10**6, 0.5).cdf(500200), stats.binom(10**6, 0.5).cdf(500200)),
            (dist.StudentT(5).log_cdf(-1e30), log_t_tail(5, 1e30)),
            (dist.StudentT(1e8).log_cdf(-3), stats.t(1e8).logcdf(-3)),
            (dist.StudentT(5).cdf(0), 0.5),
            (dist.Cauchy().log_prob(1e30), -np.log(np.pi) - 2 * np.log(1e30)),
            (dist.Cauchy().log_sf(1e30), -np.log(np.pi * 1e30)),
            (dist.Gumbel().log_sf(800), -800),
            (dist.Logistic().log_prob(-800), -800),
            (dist.Weibull(1, 50).log_cdf(1e-10), 50 * np.log(1e-10)),
            (dist.Truncated(dist.Exponential(1), low=1000).log_prob(1001), -1),
            (dist.OrderedLogistic(800, [0, 1]).log_prob(1), np.log(np.e - 1) - 800),
            (dist.Mixture([0, 1], dist.Normal([0, 50], 1)).log_prob(0), stats.norm.logpdf(50)),
        ],
    )


@pytest.mark.long
def test_gradients_at_the_edges(tolerance):
    def slope(f, at):
        return jax.grad(f)(jnp.asarray(at, float))

    def weight_slopes(weights):
        parts = dist.Normal(np.arange(len(weights)), 1)
        return slope(lambda w: dist.Mixture(w, parts).log_prob(0), weights)

    def truncated(scale, low, high):
        return dist.Truncated(dist.Normal(0, scale), low, high).log_prob(2)

    def present(log_probs):
        return jnp.where(jnp.isfinite(log_probs), log_probs, 0).sum()

    check(
        tolerance,
        lambda: [
            (slope(lambda s: truncated(s, 0, INF), 1), 3),
            (slope(lambda s: truncated(s, [0, -INF], [INF, INF]).sum(), 1), 6),
            (slope(lambda high: truncated(1, 0, high), INF), 0),
            (slope(dist.Normal().log_cdf, -40), 40.024969),
            (weight_slopes([0, 1])[0], np.exp(0.5)),
            (weight_slopes([0, 1])[1], 1),
            (slope(lambda m: dist.Mixture([0, 1], dist.Normal([0, m], 1)).log_prob(0), 50), -50),
            (weight_slopes([0, 0, 1])[0], np.exp(2)),
            (slope(lambda g: dist.ZeroInflated(dist.Poisson(2), g).log_prob(0), 0), np.e**2 - 1),
            (slope(lambda p: dist.Bernoulli(p).log_prob(1), 1), 1),
            (slope(lambda p: dist.Binomial(7, p).log_prob(0), 0), -7),
            (slope(lambda p: dist.Binomial(10**7, p).log_prob(0), 0) / 1e7, -1),
            (slope(lambda x: dist.Bernoulli(logits=x).log_prob(1), 0), 0.5),
            (slope(lambda x: dist.Binomial(4, logits=x).log_prob(3), 0), 1),
            (slope(lambda rate: dist.Poisson(rate).log_prob(0), 0), -1),
            (slope(lambda mean: dist.NegativeBinomial2(mean, 3).log_prob(0), 0), -1),
            (slope(lambda rate: dist.Gamma(1, rate).log_prob(0), 2), 0.5),
            (slope(lambda a: dist.Gamma(a, 1).log_prob(2), 1), np.log(2) + np.euler_gamma),
            (slope(lambda k: dist.VonMises(0, k).log_prob(0), 0), 1),
            (slope(lambda p: dist.Categorical([0 * p, p, 1 - p]).log_prob(1), 0.5), 2),
            (slope(lambda m: present(dist.LogNormal(m, 1).log_prob([-1, 0, np.e])), 0), 1),
            (slope(jax.grad(lambda x: dist.Bernoulli(logits=x).log_prob(1)), 0), -0.25),
        ],
    )


def test_invalid_parameters_never_give_a_plausible_density():
    def densities():
        return [
            dist.Normal(0, -1).log_prob(1),
            dist.Normal(0, 0).log_prob(0),
            dist.HalfNormal(-1).log_prob(1),
            dist.StudentT(-3).log_prob(0),
            dist.Gamma(-0.5, 1).log_prob(1),
            dist.Gamma(2, -1).log_prob(1),
            dist.InverseGamma(-0.5, 1).log_prob(1),
            dist.Beta(-0.5, 2).log_prob(0.5),
            dist.Dirichlet([-0.5, 2]).log_prob([0.5, 0.5]),
            dist.Uniform(1, 1).log_prob(1),
            dist.Weibull(1, -1).log_prob(1),
            dist.Pareto(1, -1).log_prob(2),
            dist.VonMises(0, -1).log_prob(0),
            dist.Bernoulli(1.5).log_prob(1),
            dist.Bernoulli(-0.5).log_prob(0),
            dist.Binomial(2.5, 0.5).log_prob(1),
            dist.Poisson(-1).log_prob(0),
            dist.NegativeBinomial2(-1, 5).log_prob(0),
            dist.BetaBinomial(-1, 5, 3).log_prob(0),
            dist.Categorical([0.9, 0.9]).log_prob(0),
            dist.Categorical([1.5, -0.5]).log_prob(0),
            dist.Multinomial(2, [0.9, 0.9]).log_prob([1, 1]),
            dist.OrderedLogistic(0, [1, -1]).log_prob(0),
            dist.Mixture([0.9, 0.9], dist.Normal([0, 1])).log_prob(0),
            dist.ZeroInflated(dist.Poisson(1), 1.5).log_prob(0),
            dist.Truncated(dist.Normal(), 1, 1).log_prob(1),
            dist.MultivariateNormal(0, [[1, 2], [2, 1]]).log_prob([0, 0]),
            dist.MultivariateNormal(0, [[1, 0], [0.5, 1]]).log_prob([0, 0]),
            dist.MultivariateNormal(0, scale_tril=[[1, 0.5], [0.5, 1]]).log_prob([0, 0]),
            dist.LowRankMultivariateNormal(0, [[2], [2]], [1, -1]).log_prob([0, 0]),
            dist.Wishart(0.5, np.eye(2)).log_prob(np.eye(2)),
            dist.LKJCholesky(3, -0.2).log_prob(np.eye(3)),
        ]

    assert not np.flatnonzero(np.array(run(densities)) > -INF).tolist()


@pytest.mark.long
def test_extreme_draws_have_finite_densities(tolerance):
    distributions = [
        dist.Gamma(0.001, 0.001),
        dist.InverseGamma(0.001, 0.001),
        dist.Beta(0.001, 0.001),
        dist.Dirichlet([0.001] * 2),
        dist.StudentT(0.01),
        dist.LogNormal(0, 500),
        dist.Weibull(1, 0.005),
        dist.LKJCholesky(2, 0.01),
        dist.Wishart(1.05, np.eye(2)),
    ]
    found = run(
        lambda key: [d.log_prob(d.sample(key, (500,))) for d in distributions], jax.random.key(0)
    )
    assert [np.isfinite(values).mean() for values in found] == [1] * len(distributions)


@pytest.mark.long
def test_draws_far_in_the_tails_and_at_huge_counts(tolerance):
    pairs = [
        (dist.Truncated(dist.Normal(0, 1), low=40), stats.truncnorm(40, INF)),
        (dist.Poisson(1e7), stats.poisson(1e7)),
        (dist.Binomial(10**7, 0.75), stats.binom(10**7, 0.75)),
        (dist.Gamma(1e6, 1e6), stats.gamma(1e6, 0, 1e-6)),
        (dist.VonMises(0, 1e8), stats.norm(0, 1e-4)),
    ]
    draws = run(lambda key: [d.sample(key, (4000,)) for d, _ in pairs], jax.random.key(0))
    for values, (d, law) in zip(draws, pairs, strict=True):
        assert stats.kstest(values.astype(float), law.cdf).pvalue > 1e-3, d
    assert draws[0].mean() == pytest.approx(40.02497, abs=4 * 0.025 / np.sqrt(4000))


@pytest.mark.long
def test_gradients_flow_through_draws(x64):
    def mean_slope(build, at):
        draws = lambda x: build(x).sample(jax.random.key(0), (4000,))  # noqa: E731
        assert build(at).reparameterised
        return jax.jvp(draws, [at], [1.0])[1]

    def slopes():
        return [
            (mean_slope(lambda a: dist.Gamma(a, 2), 0.4), 0.5),
            (mean_slope(lambda a: dist.Gamma(a, 2), 1e4), 0.5),
            (mean_slope(lambda a: dist.Beta(a, 3), 2.0), 3 / 25),
            (mean_slope(lambda m: dist.Truncated(dist.Normal(m, 1), 0), 0.0), 1 - 2 / np.pi),
            (mean_slope(lambda low: dist.Truncated(dist.Gamma(1, 2), low), 3.0), 1),
        ]

    for found, expected in run(slopes):
        assert_allclose(found.mean(), expected, atol=4 * found.std() / np.sqrt(4000) + 1e-9)
