"""Distributions made from others, missing entries and KL divergences."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from ppl import distributions as dist
from ppl.distributions import bijectors, constraints
from ppl.errors import ModelError
from tests.distributions.table import COV, DIAGONAL, FACTOR, LOC, TRIL, run

pytestmark = pytest.mark.usefixtures("x64")
TRANSITIONS = np.array([[0.9, 0.1], [0.3, 0.7]])
LOW_RANK = FACTOR @ FACTOR.T + np.diag(DIAGONAL)


def two_states(table=TRANSITIONS):
    return dist.MarkovChain(
        dist.Categorical([0.2, 0.8]), lambda z: dist.Categorical(jnp.asarray(table)[z]), 3
    )


def test_a_discrete_chain_scores_and_draws_each_path():
    paths = np.array(list(itertools.product([0, 1], repeat=3)))
    expected = np.array([0.2, 0.8])[paths[:, 0]] * TRANSITIONS[paths[:, :-1], paths[:, 1:]].prod(1)
    chain = two_states()
    found, draws = run(
        lambda key: (chain.log_prob(paths), chain.sample(key, (5000,))), jax.random.key(0)
    )
    assert_allclose(np.exp(found), expected)
    assert stats.chisquare(np.bincount(draws @ [4, 2, 1]), 5000 * expected).pvalue > 1e-3
    assert chain.support.bounds == (0, 1)
    assert "scan" not in str(jax.make_jaxpr(chain.log_density)(paths))


def test_a_step_sees_one_copy_of_a_vector_chain_with_inputs():
    inputs, x = (np.random.default_rng(0).normal(size=shape) for shape in [(3, 3), (3, 4, 3)])
    start = dist.MultivariateNormal(LOC, COV)
    chain = dist.MarkovChain(
        start, lambda x, u: dist.MultivariateNormal(TRIL @ x + u, COV), 4, inputs
    )
    noise = stats.multivariate_normal(cov=COV)
    expected = noise.logpdf(x[:, 0] - LOC) + noise.logpdf(
        x[:, 1:] - x[:, :-1] @ TRIL.T - inputs
    ).sum(1)
    assert_allclose(run(chain.expand((3,)).log_prob, x), expected)


def test_a_step_may_be_batched_and_capture_tracers():
    def build(rho):
        return dist.MarkovChain(dist.Normal(), lambda x: dist.Normal(rho[:, None] * x, 1), 4)

    def compute(rhos, x):
        chains = jax.lax.map(lambda rho: build(rho).expand((2, 3)), rhos)
        return jax.vmap(lambda chain: chain.log_prob(x))(chains)

    rhos, x = (np.random.default_rng(0).normal(size=shape) for shape in [(5, 2), (2, 3, 4)])
    steps = stats.norm.logpdf(x[..., 1:], rhos[..., None, None] * x[..., :-1])
    assert_allclose(run(compute, rhos, x), stats.norm.logpdf(x[..., 0]) + steps.sum(-1))


def test_a_support_may_depend_on_the_state():
    chain = dist.MarkovChain(dist.Delta(0), lambda x: dist.Uniform(x - 1, x + 1), 3)
    paths = np.array([[0, 0.5, 1.2], [0, 0.5, 1.7], [1, 1, 1]])
    assert_allclose(run(chain.log_prob, paths), [np.log(0.25), -np.inf, -np.inf])


def test_a_chain_lists_the_parameters_of_its_step():
    def faults(chain):
        return [name for name, value, rule in chain.parameters() if not rule.check(value).all()]

    assert faults(two_states()) == []
    assert faults(two_states([[0.5, 0.5], [0.9, 0.9]])) == ["step.probs"]
    assert faults(dist.MarkovChain(dist.Normal(), lambda x: dist.Normal(x, -1), 3)) == [
        "step.scale"
    ]
    assert faults(dist.MarkovChain(dist.Normal(), lambda x: dist.Normal(0, abs(x)), 3)) == []


def test_point_masses_and_densities_do_not_add():
    censored = dist.Censored(dist.Normal(), [-1, -1, -np.inf], [2, 2, 0.5])
    hurdle = dist.ZeroInflated(dist.Exponential(2), gate_logits=0)
    spike = dist.Mixture([0.3, 0.7], [dist.Delta(0), dist.Normal()])
    found = run(
        lambda: (
            censored.log_prob([-1, 0, 0.5]),
            hurdle.log_prob([0, 1]),
            spike.log_prob([0, 1]),
            dist.Censored(dist.Normal(), low=0).mean,
        )
    )
    assert_allclose(found[0], [stats.norm.logcdf(-1), stats.norm.logpdf(0), stats.norm.logsf(0.5)])
    assert_allclose(found[1], [np.log(0.5), -2])
    assert_allclose(np.exp(found[2]), [0.3, 0.7 * stats.norm.pdf(1)])
    assert_allclose(found[3], stats.norm.pdf(0))


def test_a_mixture_whose_components_have_their_own_supports():
    mixture = dist.Mixture([[0.5, 0.5], [0.2, 0.8]], dist.Uniform([0, 1], [2, 5]))
    assert mixture.support == constraints.interval(0, 5)
    found = run(mixture.log_prob, np.array([[0.5], [1.5], [6]]))
    assert_allclose(np.exp(found), [[0.25, 0.1], [0.375, 0.3], [0, 0]])


def test_a_transformed_vector():
    ordered = dist.Transformed(dist.Normal(np.zeros(3), 1), bijectors.Ordered())
    assert (ordered.support, ordered.event_shape) == (constraints.ordered_vector, (3,))
    log_gaps = np.log([2, 0.5])
    expected = stats.norm.logpdf([1, *log_gaps]).sum() - log_gaps.sum()
    assert_allclose(run(ordered.log_prob, np.array([[1, 3, 3.5], [1, 0, 2]])), [expected, -np.inf])


@pytest.mark.parametrize(
    ("base", "bijector", "bounds"),
    [
        (dist.HalfNormal(1), bijectors.Affine(0, -1), (-np.inf, 0)),
        (dist.Beta(2, 2), bijectors.Affine(1, -3), (-2, 1)),
        (dist.Exponential(1), bijectors.Exp(), (1, np.inf)),
        (dist.Normal(), [bijectors.Sigmoid(), bijectors.Affine(2, 3)], (2, 5)),
        (dist.Uniform(0, 2), bijectors.Power(-1), (0.5, np.inf)),
        (dist.Beta(2, 2), bijectors.Log(), (-np.inf, 0)),
    ],
)
def test_a_transformed_support_is_the_image_of_the_bases(base, bijector, bounds):
    assert dist.Transformed(base, bijector).support.bounds == bounds


def test_flat_and_delta():
    flat, point = dist.Flat(constraints.ordered_vector, (2, 3)), dist.Delta([1, 2], -3, event_dim=1)
    assert run(flat.log_prob, np.array([[1, 2, 3], [1, 3, 2]])).tolist() == [0, -np.inf]
    assert run(point.log_prob, np.array([[1, 2], [1, 3]])).tolist() == [-3, -np.inf]
    assert run(lambda key: point.sample(key, (2,)), jax.random.key(0)).tolist() == [[1, 2]] * 2
    with pytest.raises(ModelError, match="Flat is improper"):
        flat.sample(jax.random.key(0))


def normal_marginal(cov, loc=LOC):
    return lambda x, keep: stats.multivariate_normal(loc[keep], cov[keep][:, keep]).logpdf(x[keep])


PARTIAL = [
    (dist.MultivariateNormal(LOC, COV), normal_marginal(COV)),
    (dist.LowRankMultivariateNormal(LOC, FACTOR, DIAGONAL), normal_marginal(LOW_RANK)),
    (
        dist.MultivariateStudentT(7, LOC, TRIL),
        lambda x, keep: stats.multivariate_t(LOC[keep], COV[keep][:, keep], 7).logpdf(x[keep]),
    ),
    (
        dist.LogNormal(0, [1, 1, 1]).independent(1),
        lambda x, keep: stats.lognorm(1).logpdf(x[keep]).sum(),
    ),
    (
        dist.Mixture([0.3, 0.7], dist.MultivariateNormal([LOC, -LOC], COV)),
        lambda x, keep: np.logaddexp(
            np.log(0.3) + normal_marginal(COV)(x, keep),
            np.log(0.7) + normal_marginal(COV, -LOC)(x, keep),
        ),
    ),
    (
        dist.Transformed(dist.MultivariateNormal(LOC, COV), bijectors.Exp()),
        lambda x, keep: normal_marginal(COV)(np.log(x), keep) - np.log(x[keep]).sum(),
    ),
]


@pytest.mark.long
@pytest.mark.parametrize(("d", "marginal"), PARTIAL, ids=[type(d).__name__ for d, _ in PARTIAL])
def test_partly_missing_vectors(d, marginal):
    x, present = (
        np.array([0.4, 1.5, 2.5]),
        np.array(list(itertools.product([False, True], repeat=3))),
    )
    values, first = np.where(present, x, 0), np.broadcast_to([True, False, False], (3000, 3))

    def compute(key, traced):
        whole, other = d.sample(key, (2, 3000))
        filled = d.complete(jax.random.fold_in(key, 1), jnp.where(first, whole, 0), first)
        return [d.partial_log_density(values, p) for p in (present, traced)], whole, other, filled

    found, whole, other, filled = run(compute, jax.random.key(0), present)
    assert d.allows_partial
    assert_allclose(found, [[0] + [marginal(x, keep) for keep in present[1:]]] * 2, atol=1e-10)
    assert_allclose(filled[:, 0], whole[:, 0], atol=1e-12)
    assert (filled[:, 1:] != whole[:, 1:]).all()
    for direction in [[1, 1, 0], [0, 1, -1], [-1, 0, 1]]:  # completed draws keep the joint law
        assert stats.ks_2samp(filled @ direction, other @ direction).pvalue > 1e-3


def test_a_standard_normal_pair_with_one_entry_missing():
    d = dist.MultivariateNormal(0, np.eye(2))
    assert run(lambda: d.partial_log_density([1, 0], np.array([True, False]))) == pytest.approx(
        -1.418939
    )


def test_other_events_can_only_be_missing_as_a_whole():
    d, present = dist.Dirichlet([2, 1]), np.array([[True, True], [False, False], [True, False]])
    assert not d.allows_partial
    found = run(d.partial_log_density, np.where(present, [0.25, 0.75], 0), present)
    assert_allclose(found, [np.log(0.5), 0, np.nan])


KL_PAIRS = [
    (dist.Normal(1, 2), dist.Normal(0, 3)),
    (dist.LogNormal(1, 2), dist.LogNormal(0, 3)),
    (dist.HalfNormal(2), dist.HalfNormal(3)),
    (dist.Laplace(1, 2), dist.Laplace(0, 3)),
    (dist.Gamma(3, 2), dist.Exponential(0.3)),
    (dist.InverseGamma(3, 2), dist.InverseGamma(2, 3)),
    (dist.Beta(3, 2), dist.Beta(0.5, 1)),
    (dist.Dirichlet([3, 2]), dist.Dirichlet([1, 4])),
    (dist.Bernoulli(0.2), dist.Bernoulli(logits=1)),
    (dist.Categorical([0, 0.3, 0.7]), dist.Categorical(logits=[1, 2, 0])),
    (dist.Poisson(2), dist.Poisson(log_rate=1.5)),
    (dist.Uniform(0, 1), dist.Uniform(-1, 3)),
    (dist.Delta(1.5), dist.Normal(0, 3)),
    (dist.Normal(LOC, 2).independent(1), dist.Normal(0, DIAGONAL).independent(1)),
    (dist.Normal(LOC, 2).independent(1), dist.MultivariateNormal(0, COV)),
    (dist.MultivariateNormal(0, COV), dist.Normal(LOC, 2).independent(1)),
    (dist.MultivariateNormal(0, COV), dist.LowRankMultivariateNormal(LOC, FACTOR, DIAGONAL)),
    (dist.Wishart(6, COV), dist.Wishart(4, LOW_RANK)),
    (dist.InverseWishart(6, COV), dist.InverseWishart(4, LOW_RANK)),
]


@pytest.mark.long
def test_kl_divergences_match_monte_carlo():
    def compare(key, p, q):
        draws = p.sample(key, (8000,))
        return dist.kl_divergence(p, q), p.log_density(draws) - q.log_density(draws)

    results = run(lambda key: [compare(key, *pair) for pair in KL_PAIRS], jax.random.key(0))
    for pair, (exact, ratios) in zip(KL_PAIRS, results, strict=True):
        assert abs(exact - ratios.mean()) <= 4 * ratios.std() / np.sqrt(8000) + 1e-12, pair


def test_kl_divergence_without_a_closed_form_or_a_common_support():
    assert run(lambda: dist.kl_divergence(dist.Bernoulli(0.5), dist.Bernoulli(1))) == np.inf
    with pytest.raises(ModelError, match=r"No closed form.*Normal.*Cauchy"):
        dist.kl_divergence(dist.Normal(), dist.Cauchy())
