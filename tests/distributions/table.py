"""Every distribution beside an independent reference: SciPy's, or one built from SciPy's."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import integrate, sparse, special, stats

from ppl import distributions as dist
from ppl.distributions import bijectors
from ppl.runtime.internals import CPU_OPTIONS
from tests.distributions import covariances


@functools.cache
def quick_options():
    """Compile without optimising: these tests spend their time in the compiler."""
    options = {**CPU_OPTIONS, "xla_backend_optimization_level": 0}
    if jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def jit(function):
    return jax.jit(function, compiler_options=quick_options())


def run(function, *arguments):
    return jax.device_get(jit(function)(*arguments))


@dataclass
class Case:
    name: str
    build: Any
    parameters: tuple
    reference: Any
    lacks: tuple = ()  # what the distribution does not define

    def make(self, *parameters):
        # Copies, since JAX would keep a shared array in the precision of its first use.
        return self.build(*(parameters or map(np.copy, self.parameters)))


def case(build, parameters, reference, name=None, lacks=()):
    parameters = tuple(np.asarray(value, float) for value in parameters)
    return Case(name or build.__name__, build, parameters, reference, lacks)


class ByQuadrature:
    """A continuous reference from its density and CDF."""

    def __init__(self, pdf, cdf, low=-np.inf, high=np.inf):
        self.pdf, self.cdf, self.low, self.high = pdf, cdf, low, high

    def _average(self, f):
        return integrate.quad(lambda x: f(x) * self.pdf(x), self.low, self.high, epsabs=1e-11)[0]

    def logpdf(self, x):
        return np.log(self.pdf(x))

    def mean(self):
        return self._average(lambda x: x)

    def var(self):
        return self._average(lambda x: x**2) - self.mean() ** 2

    def entropy(self):
        return self._average(lambda x: -np.log(max(self.pdf(x), 1e-300)))


def truncated(base, low, high):
    mass = base.cdf(high) - base.cdf(low)
    return ByQuadrature(
        lambda x: base.pdf(x) / mass, lambda x: (base.cdf(x) - base.cdf(low)) / mass, low, high
    )


def mixed(weights, parts):
    def blend(method):
        return lambda x: sum(w * getattr(p, method)(x) for w, p in zip(weights, parts, strict=True))

    return ByQuadrature(blend("pdf"), blend("cdf"), -30, 60)


def finite(probs, first=0):
    probs = np.asarray(probs)
    return stats.rv_discrete(values=(first + np.arange(len(probs)), probs / probs.sum()))


def circular(loc, concentration):
    def pdf(x):
        return np.exp(concentration * np.cos(x - loc)) / (2 * np.pi * special.i0(concentration))

    cdf = np.vectorize(lambda x: integrate.quad(pdf, -np.pi, x)[0])
    reference = ByQuadrature(pdf, cdf, -np.pi, np.pi)
    reference.mean = lambda: loc
    reference.var = lambda: 1 - reference._average(lambda x: np.cos(x - loc))
    return reference


COUNTS = np.arange(60)
POISSON = stats.poisson(3.5).pmf(COUNTS)
NO_MOMENTS = ("mean", "variance", "entropy")

SCALARS = [
    case(dist.Normal, (0.5, 2), stats.norm(0.5, 2)),
    case(dist.HalfNormal, (2,), stats.halfnorm(0, 2)),
    case(dist.LogNormal, (0.5, 0.4), stats.lognorm(0.4, 0, np.exp(0.5))),
    case(dist.SkewNormal, (0.5, 2, -3), stats.skewnorm(-3, 0.5, 2)),
    case(dist.StudentT, (4, 0.5, 2), stats.t(4, 0.5, 2)),
    case(dist.HalfStudentT, (5, 2), truncated(stats.t(5, 0, 2), 0, np.inf)),
    case(dist.Cauchy, (0.5, 2), stats.cauchy(0.5, 2)),
    case(dist.HalfCauchy, (2,), stats.halfcauchy(0, 2)),
    case(dist.Laplace, (0.5, 2), stats.laplace(0.5, 2)),
    case(dist.Logistic, (0.5, 2), stats.logistic(0.5, 2)),
    case(dist.Uniform, (-1, 3), stats.uniform(-1, 4)),
    case(dist.Exponential, (2,), stats.expon(0, 0.5)),
    case(dist.Gamma, (3, 2), stats.gamma(3, 0, 0.5)),
    case(dist.InverseGamma, (4.5, 2), stats.invgamma(4.5, 0, 2)),
    case(dist.Chi2, (1,), stats.chi2(1)),
    case(dist.Beta, (0.7, 2), stats.beta(0.7, 2)),
    case(dist.Weibull, (2, 1.5), stats.weibull_min(1.5, 0, 2)),
    case(dist.Gumbel, (0.5, 2), stats.gumbel_r(0.5, 2)),
    case(dist.Pareto, (2, 4.5), stats.pareto(4.5, 0, 2)),
    case(dist.VonMises, (2.8, 1.5), circular(2.8, 1.5)),
    case(dist.Bernoulli, (0.3,), stats.bernoulli(0.3)),
    case(
        lambda x: dist.Bernoulli(logits=x),
        (0.8,),
        stats.bernoulli(special.expit(0.8)),
        "Bernoulli-logits",
    ),
    case(lambda p: dist.Binomial(12, p), (0.7,), stats.binom(12, 0.7), "Binomial"),
    case(
        lambda x: dist.Binomial(300, logits=x),
        (-0.4,),
        stats.binom(300, special.expit(-0.4)),
        "Binomial-logits",
    ),
    case(dist.Categorical, ([0.2, 0.45, 0.35],), finite([0.2, 0.45, 0.35])),
    case(
        lambda x: dist.Categorical(logits=x),
        (np.sin(np.arange(40)),),
        finite(np.exp(np.sin(np.arange(40)))),
        "Categorical-logits",
    ),
    case(dist.Poisson, (3.5,), stats.poisson(3.5)),
    case(lambda x: dist.Poisson(log_rate=x), (3,), stats.poisson(np.exp(3)), "Poisson-log_rate"),
    case(dist.NegativeBinomial2, (6, 2), stats.nbinom(2, 0.25)),
    case(dist.Geometric, (0.3,), stats.geom(0.3, -1)),
    case(lambda: dist.DiscreteUniform(-2, 4), (), stats.randint(-2, 5), "DiscreteUniform"),
    case(
        lambda a, b: dist.BetaBinomial(a, b, 9),
        (0.8, 2),
        stats.betabinom(9, 0.8, 2),
        "BetaBinomial",
    ),
    case(
        dist.OrderedLogistic,
        (0.3, [-1, 0.5, 2]),
        finite(np.diff(special.expit(np.array([-np.inf, -1, 0.5, 2, np.inf]) - 0.3))),
    ),
    case(
        lambda loc, scale, low, high: dist.Truncated(dist.Normal(loc, scale), low, high),
        (0.5, 2, 1, 6),
        stats.truncnorm(0.25, 2.75, 0.5, 2),
        "Truncated",
    ),
    case(
        lambda rate: dist.Truncated(dist.Poisson(rate), low=1),
        (3.5,),
        finite(POISSON[1:], 1),
        "Truncated-discrete",
    ),
    case(
        lambda p: dist.Censored(dist.Geometric(p), 1, 4),
        (0.3,),
        finite([0.51, 0.147, 0.1029, 0.2401], 1),
        "Censored",
        lacks=("entropy",),
    ),
    case(
        lambda weights, loc: dist.Mixture(weights, dist.Normal(loc, 1)),
        ([0.2, 0.5, 0.3], [-2, 0, 3]),
        mixed([0.2, 0.5, 0.3], [stats.norm(loc) for loc in (-2, 0, 3)]),
        "Mixture",
        lacks=("entropy",),
    ),
    case(
        lambda w, loc: dist.Mixture([w, 1 - w], [dist.Laplace(loc, 1), dist.Weibull(2, 3)]),
        (0.4, 0),
        mixed([0.4, 0.6], [stats.laplace(), stats.weibull_min(3, 0, 2)]),
        "Mixture-list",
        lacks=("entropy",),
    ),
    case(
        lambda gate, p: dist.ZeroInflated(dist.Geometric(p), gate=gate),
        (0.25, 0.4),
        finite(0.75 * stats.geom(0.4, -1).pmf(COUNTS) + 0.25 * (COUNTS == 0)),
        "ZeroInflated",
        lacks=("entropy",),
    ),
    case(
        lambda loc, scale: dist.Transformed(dist.Gumbel(), bijectors.Affine(loc, scale)),
        (1, -2),
        stats.gumbel_l(1, 2),
        "Transformed",
    ),
    case(
        lambda s: dist.Transformed(dist.Logistic(0, s), [bijectors.Exp(), bijectors.Affine(1, 2)]),
        (0.25,),
        stats.fisk(4, 1, 2),
        "Transformed-list",
        lacks=NO_MOMENTS,
    ),
]


@dataclass
class Joint:
    """A reference for vectors or matrices; `score` maps a draw to a number with the law `law`."""

    logpdf: Any
    mean: Any
    variance: Any
    entropy: Any
    score: Any
    law: Any


LOC = np.array([0.5, -1, 2])
TRIL = np.array([[1.5, 0, 0], [-0.6, 1, 0], [0.3, 0.8, 0.5]])
COV = TRIL @ TRIL.T
FACTOR, DIAGONAL = TRIL[:, :2], np.array([0.3, 1, 2])
ALPHA = np.array([0.8, 2, 3.5])
PROBS = ALPHA / ALPHA.sum()
EDGES = [[0, 2], [2, 5], [5, 0], [5, 7], [6, 1], [1, 4], [2, 0]]  # two parts, and an island


def distance(x, loc, cov):
    return np.einsum("ni,ij,nj->n", x - loc, np.linalg.inv(cov), x - loc)


def normal(loc, cov):
    reference = stats.multivariate_normal(loc, cov, allow_singular=True)
    precision = np.linalg.pinv(cov)
    return Joint(
        reference.logpdf,
        loc,
        np.diag(cov),
        reference.entropy(),
        lambda x: np.einsum("ni,ij,nj->n", x - loc, precision, x - loc),
        stats.chi2(np.linalg.matrix_rank(cov)),
    )


def from_scipy(reference, variance, entropy, score, law):
    logpdf = getattr(reference, "logpdf", None) or reference.logpmf
    return Joint(logpdf, reference.mean(), variance, entropy, score, law)


def lkj_log_density(factor, eta=1.7):
    """From the independent beta laws of the partial correlations of a 3 × 3 matrix."""
    left = np.sqrt(1 - factor[2, 0] ** 2)
    first, second = (stats.beta(shape, shape, -1, 2) for shape in (eta + 0.5, eta))
    return first.logpdf(factor[1:, 0]).sum() + second.logpdf(factor[2, 1] / left) - np.log(left)


def matrix_case(kind, reference, entropy, score, law):
    return case(
        lambda df, factor: kind(df, jnp.tril(factor) @ jnp.tril(factor).T),
        (12.5, TRIL),
        from_scipy(reference, reference.var(), entropy, score, law),
        kind.__name__,
    )


def chain_covariance(rho):
    steps = np.tril(rho ** np.subtract.outer(np.arange(4.0), np.arange(4.0)))
    return steps @ steps.T


T = stats.multivariate_t(LOC, COV, df=9)
DIRICHLET, MULTINOMIAL = stats.dirichlet(ALPHA), stats.multinomial(40, PROBS)
OVERDISPERSED = stats.dirichlet_multinomial(ALPHA, 9)
WISHART, INVERSE_WISHART = stats.wishart(12.5, COV), stats.invwishart(12.5, COV)
BY_SIMULATION = None  # the value is checked against the draws

VECTORS = [
    case(
        lambda loc, factor: dist.MultivariateNormal(loc, factor @ factor.T),
        (LOC, TRIL),
        normal(LOC, COV),
        "MultivariateNormal",
    ),
    case(
        lambda loc, factor: dist.MultivariateNormal(loc, precision_matrix=factor @ factor.T),
        (LOC, TRIL),
        normal(LOC, np.linalg.inv(COV)),
        "MultivariateNormal-precision",
    ),
    case(
        lambda loc, factor: dist.MultivariateNormal(loc, scale_tril=jnp.tril(factor)),
        (LOC, TRIL),
        normal(LOC, COV),
        "MultivariateNormal-scale_tril",
    ),
    case(
        dist.LowRankMultivariateNormal,
        (LOC, FACTOR, DIAGONAL),
        normal(LOC, FACTOR @ FACTOR.T + np.diag(DIAGONAL)),
    ),
    case(
        lambda df, loc, factor: dist.MultivariateStudentT(df, loc, jnp.tril(factor)),
        (9, LOC, TRIL),
        Joint(
            T.logpdf,
            LOC,
            np.diag(COV) * 9 / 7,
            T.entropy(),
            lambda x: distance(x, LOC, COV) / 3,
            stats.f(3, 9),
        ),
        "MultivariateStudentT",
    ),
    case(
        lambda scale: dist.ZeroSumNormal(scale, (4,)),
        (2,),
        normal(np.zeros(4), 4 * (np.eye(4) - 0.25)),
        "ZeroSumNormal",
    ),
    case(
        lambda loc, scale: dist.Independent(dist.Normal(loc, scale), 1),
        (LOC, 2),
        normal(LOC, 4 * np.eye(3)),
        "Independent",
    ),
    case(
        lambda rho: dist.MarkovChain(dist.Normal(), lambda x: dist.Normal(rho * x, 1), 4),
        (0.7,),
        normal(np.zeros(4), chain_covariance(0.7)),
        "MarkovChain",
        lacks=NO_MOMENTS,
    ),
    case(
        lambda weight, loc: dist.GaussianField(
            [(weight, sparse.csr_array(COV)), (0.5, sparse.csr_array(np.eye(3)[::-1]))], loc
        ),
        (4, LOC),
        normal(LOC, np.linalg.inv(4 * COV + 0.5 * np.eye(3)[::-1])),
        "GaussianField",
    ),
    case(
        lambda scale: dist.ICAR(EDGES, 8, scale),
        (2,),
        normal(np.zeros(8), 4 * covariances.icar(EDGES, 8)),
        "ICAR",
    ),
    case(
        lambda scale, correlation: dist.CAR(EDGES, 8, scale, correlation),
        (2, 0.9),
        normal(np.zeros(8), 4 * covariances.car(EDGES, 8, 0.9)),
        "CAR",
    ),
    case(
        lambda scale, share: dist.BYM2(EDGES, 8, scale, share),
        (2, 0.7),
        normal(np.zeros(8), 4 * covariances.bym2(EDGES, 8, 0.7)),
        "BYM2",
    ),
    case(
        lambda coefficients, scale, loc: dist.Autoregressive(coefficients, scale, 6, loc=loc),
        ([1.1, -0.6, 0.2], 2, 1),
        normal(np.ones(6), 4 * covariances.autoregressive([1.1, -0.6, 0.2], 6)),
        "Autoregressive",
    ),
    case(
        dist.Dirichlet,
        (ALPHA,),
        from_scipy(
            DIRICHLET, DIRICHLET.var(), DIRICHLET.entropy(), lambda x: x[:, 0], stats.beta(0.8, 5.5)
        ),
    ),
    case(
        lambda probs: dist.Multinomial(40, probs),
        (PROBS,),
        from_scipy(
            MULTINOMIAL,
            np.diag(MULTINOMIAL.cov()),
            None,
            lambda x: x[:, 1],
            stats.binom(40, PROBS[1]),
        ),
        "Multinomial",
        lacks=("entropy",),
    ),
    case(
        lambda concentration: dist.DirichletMultinomial(concentration, 9),
        (ALPHA,),
        from_scipy(
            OVERDISPERSED, OVERDISPERSED.var(), None, lambda x: x[:, 1], stats.betabinom(9, 2, 4.3)
        ),
        "DirichletMultinomial",
        lacks=("entropy",),
    ),
    case(
        lambda concentration: dist.LKJCholesky(3, concentration),
        (1.7,),
        Joint(
            lkj_log_density,
            *[BY_SIMULATION] * 3,
            lambda x: (x[:, 1] * x[:, 2]).sum(-1),
            stats.beta(2.2, 2.2, -1, 2),
        ),
        "LKJCholesky",
    ),
    matrix_case(
        dist.Wishart,
        WISHART,
        WISHART.entropy(),
        lambda x: x.sum((1, 2)) / COV.sum(),
        stats.chi2(12.5),
    ),
    matrix_case(
        dist.InverseWishart,
        INVERSE_WISHART,
        BY_SIMULATION,
        lambda x: COV.sum() / x.sum((1, 2)),
        stats.chi2(10.5),
    ),
]
