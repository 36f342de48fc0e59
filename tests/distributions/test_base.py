"""What every distribution gets from the base class: inputs, shapes, errors and being a pytree."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from ppl import distributions as dist
from ppl.distributions import bijectors, constraints
from ppl.errors import DataWarning, ModelError
from tests.distributions.table import SCALARS, VECTORS, run


class Rayleigh(dist.Distribution):
    arg_constraints = {"scale": constraints.positive}
    support = constraints.positive

    def __init__(self, scale):
        super().__init__(scale=scale)

    def draw(self, key, shape):
        return self.scale * jnp.sqrt(2 * jax.random.exponential(key, shape))

    def log_density(self, value):
        return jnp.log(value / self.scale**2) - (value / self.scale) ** 2 / 2

    def log_cdf(self, value):
        return jnp.log(-jnp.expm1(-((jnp.maximum(value, 0) / self.scale) ** 2) / 2))


class Shifted(dist.Distribution):
    """Written as for NumPyro: it overrides `sample` and `log_prob`."""

    def __init__(self, mean):
        self.mean, self.support = mean, constraints.real
        super().__init__(batch_shape=jnp.shape(mean))

    def sample(self, key, sample_shape=()):
        return self.mean + jax.random.normal(key, sample_shape + jnp.shape(self.mean))

    def log_prob(self, value):
        return jax.scipy.stats.norm.logpdf(value, self.mean)


def test_a_users_distribution_works_with_the_combinators(x64):
    def compute(key, d):
        cut = dist.Truncated(d, low=3)
        return d.log_prob([-1, 1]), cut.log_prob(4), cut.sample(key, (1000,))

    masked, density, draws = run(compute, jax.random.key(0), Rayleigh(2))
    law = stats.rayleigh(0, 2)
    assert_allclose(masked, law.logpdf([-1, 1]))
    assert_allclose(density, law.logpdf(4) - law.logsf(3))
    assert stats.kstest(law.sf(draws) / law.sf(3), "uniform").pvalue > 1e-3


def test_overriding_sample_and_log_prob_works_too():
    def compute(key, d):
        wide = d.expand((3, 2, 4))
        return wide.sample(key, (5,)), wide.independent(2).log_density(jnp.zeros((2, 4)))

    draws, density = run(compute, jax.random.key(0), Shifted(np.array([[0.0], [100.0]])))
    assert draws.shape == (5, 3, 2, 4)
    assert len(np.unique(draws)) == draws.size
    assert_allclose(draws.mean((0, 1, 3)), [0, 100], atol=0.6)
    assert_allclose(density, 4 * stats.norm.logpdf([0, 100]).sum(), rtol=1e-6)


@pytest.mark.parametrize(
    "wrap", [list, pd.Series, pl.Series, np.ma.array, lambda x: pd.array(x, "Int64")]
)
def test_parameters_become_numpy_at_full_precision(wrap):
    loc = dist.Normal(wrap([10**15 + 1, 2])).loc
    assert type(loc) is np.ndarray
    assert loc.tolist() == [10**15 + 1, 2]


def test_constructors_and_checks_do_no_jax_work():
    def build():
        for case in SCALARS:
            d = case.make()
            assert all(rule.check(value).all() for _, value, rule in d.parameters())
            assert d.support.check(d.support.feasible_like(0.0))

    assert not jax.make_jaxpr(build)().eqns


def test_parameters_name_what_is_wrong():
    def faults(d):
        return [
            f"{name} must be {rule}" for name, x, rule in d.parameters() if not rule.check(x).all()
        ]

    assert faults(dist.Truncated(dist.Normal(0, -1), 0, np.inf)) == ["base.scale must be positive"]
    assert faults(dist.Truncated(dist.Normal(), 2, 1)) == ["high must be greater than 2"]
    assert faults(dist.Uniform(3, 1)) == ["high must be greater than 3"]
    assert faults(dist.Wishart(1, np.eye(3))) == ["concentration must be greater than 2"]
    assert faults(dist.Mixture([0.9, 0.9], [dist.Normal(), dist.Gamma(0)])) == [
        "weights must be non-negative and sum to 1",
        "components[1].concentration must be positive",
    ]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: dist.Normal(np.zeros(3), np.ones(4)), r"loc \(3,\), scale \(4,\)"),
        (lambda: dist.Normal("3"), "Normal's loc: Expected numbers"),
        (lambda: dist.Normal(dist.Normal()), "ppl.sample"),
        (lambda: dist.Bernoulli(), "exactly one of probs and logits"),
        (lambda: dist.Poisson(1, log_rate=0), "exactly one of rate and log_rate"),
        (lambda: dist.Categorical(0.5), "must be a vector"),
        (lambda: dist.Categorical([0.5, 0.5], states=["a"]), "2 different state names"),
        (lambda: dist.MultivariateNormal(np.zeros(3), np.eye(2)), "for vectors of 2"),
        (lambda: dist.MultivariateNormal(0, np.ones((2, 3))), "must be square"),
        (lambda: dist.Dirichlet([1, 1]).log_prob([1]), r"shape \(1,\) does not fit"),
        (lambda: dist.Normal([0, 1]).expand((3,)), "Cannot expand"),
        (lambda: dist.Normal().independent(1), "expand"),
        (lambda: dist.Dirichlet([1, 1]).cdf([0.5, 0.5]), "Dirichlet has no cdf"),
        (lambda: dist.Flat(constraints.simplex), "shape="),
        (lambda: dist.Mixture([0.5, 0.5], dist.Normal([0, 1, 2])), "2 weights, but 3 components"),
        (lambda: dist.Truncated(dist.Normal, 0), "must be a distribution"),
        (lambda: dist.Transformed(dist.Normal(), bijectors.Log()).support, "positive"),
        (lambda: dist.MarkovChain(dist.Normal(), dist.Normal, 3, np.ones(3)), "takes 2 inputs"),
        (lambda: dist.MarkovChain(dist.Normal(), lambda x: x, 3), "must be a distribution"),
        (
            lambda: dist.MarkovChain(
                dist.Bernoulli(0.5), lambda z: dist.Bernoulli(np.ones(2)[z]), 3
            ),
            "jnp.asarray",
        ),
    ],
)
def test_mistakes_are_model_errors(mistake, message):
    with pytest.raises(ModelError, match=message):
        mistake()


@pytest.mark.parametrize(
    "data", [1e9 + np.array([0.1, 0.7, 2.0]), np.array([1_700_000_000_123]), np.array([1e300])]
)
def test_a_cast_that_loses_data_warns(data):
    with pytest.warns(DataWarning, match="float32"):
        jax.eval_shape(lambda: dist.Normal().log_prob(data))
    with jax.enable_x64(True):
        assert jax.eval_shape(lambda: dist.Normal().log_prob(data)).dtype == np.float64


def test_ordinary_rounding_is_silent_and_leaves_float64_whole():
    data = np.array([0.1, 1e9 + 0.1, np.nan])
    d = dist.Normal(1e9, 0.1)
    assert run(lambda: d.log_prob(data)).dtype == np.float32
    with jax.enable_x64(True):
        assert run(lambda: d.log_prob(data))[1] == pytest.approx(
            stats.norm(1e9, 0.1).logpdf(data[1])
        )


def test_vmap_over_the_batch_of_a_distribution():
    d, x = (
        dist.Normal(np.arange(6.0).reshape(3, 2), np.ones((3, 2))).independent(1),
        np.ones((3, 2)),
    )
    mapped, direct = run(lambda: (jax.vmap(lambda d, x: d.log_prob(x))(d, x), d.log_prob(x)))
    assert_allclose(mapped, direct, strict=True)


@pytest.mark.long
def test_batched_parameters_score_as_their_members_do(x64):
    """The rows of vectors and matrices, with a batch axis on their first parameter alone."""
    cases = [c for c in VECTORS if c.name != "Multinomial"]

    def compare(case):
        first, *rest = case.parameters
        batch = case.make(np.stack([first, 1.1 * first]), *rest)
        x = batch.support.feasible_like(np.zeros((2, 1, *batch.event_shape)))
        return batch.log_prob(x)[0, 1], case.make(1.1 * first, *rest).log_prob(x[0, 0])

    together, alone = np.transpose(run(lambda: [compare(case) for case in cases]))
    assert_allclose(together, alone)


@pytest.mark.parametrize(
    "d",
    [
        lambda x: dist.Normal(x, 2),
        lambda x: dist.Bernoulli(logits=x),
        lambda x: dist.Poisson(log_rate=x),
        lambda x: dist.Mixture([0.5, 0.5], [dist.Normal(x, 1), dist.Normal(0, 1)]),
        lambda x: dist.StudentT(x, 0, 1),
        lambda x: dist.Truncated(dist.Normal(x, 1), 0),
        lambda x: dist.Gamma(x, 1),
        lambda x: dist.Beta(x, 1),
    ],
)
def test_common_gradients_are_straight_line_code(d, x64):
    program = str(jax.make_jaxpr(jax.grad(lambda x: d(x).log_density(np.ones(5)).sum()))(1.0))
    assert not [word for word in ("while", "cond[", "sort", "scatter") if word in program]
