"""Summing and integrating latents out of models, against brute force and closed forms."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import ppl
from ppl import distributions as dist
from ppl.inference.core.target import Target
from ppl.runtime.compilation import jit
from ppl.runtime.program import stage
from ppl.structure import recovery
from ppl.structure.elimination import Elimination
from ppl.tracing.preparation import prepare

pytestmark = pytest.mark.usefixtures("x64")

Y = np.array([-1.2, 0.3, 2.5, 1.9, -0.4])
MU = np.array([-1.0, 2.0])
MOVES = np.array([[0.8, 0.2], [0.4, 0.6]])


def on_host(function, *arguments):
    return stage(function, *arguments).on_host(*arguments)


def mixture(y, batch_size=None):
    mu = ppl.sample("mu", dist.Normal(0, 3).expand(2))
    with ppl.plate("row", len(y), batch_size) as rows:
        z = ppl.sample("z", dist.Bernoulli(0.3))
        ppl.deterministic("centre", mu[z])
        ppl.observe("y", dist.Normal(mu[z], 1), y[rows])


def mixture_terms(mu, y=Y):
    return np.log([0.7, 0.3]) + stats.norm.logpdf(y[:, None], mu)


def chain(y):
    mu = ppl.sample("mu", dist.Normal(0, 3).expand(2))
    step = lambda z: dist.Categorical(jnp.asarray(MOVES)[z])  # noqa: E731
    z = ppl.sample("z", dist.MarkovChain(dist.Categorical(MOVES[0]), step, len(y)))
    ppl.observe("y", dist.Normal(mu[z], 1), y)


def scanned(y):
    mu = ppl.sample("mu", dist.Normal(0, 3).expand(2))

    def step(z, y):
        z = ppl.sample("z", dist.Categorical(jnp.asarray(MOVES)[z]))
        ppl.observe("y", dist.Normal(mu[z], 1), y)
        return z, None

    ppl.scan(step, 0, y)


def chain_likelihood(mu, y=Y):
    paths = np.array(list(itertools.product(range(2), repeat=len(y))))
    before = np.column_stack([0 * paths[:, 0], paths[:, :-1]])
    emissions = np.nan_to_num(stats.norm.logpdf(y, mu[paths]))
    return special.logsumexp((np.log(MOVES[before, paths]) + emissions).sum(1))


def prior(mu):
    return stats.norm.logpdf(mu, 0, 3).sum()


def slope(function, x):
    return np.array([(function(x + h) - function(x - h)) / 2e-6 for h in 1e-6 * np.eye(len(x))])


@pytest.mark.parametrize(
    ("model", "likelihood"),
    [
        (mixture, lambda mu: special.logsumexp(mixture_terms(mu), 1).sum()),
        (chain, chain_likelihood),
        (scanned, chain_likelihood),
    ],
)
def test_density_and_gradient_are_those_of_the_sum(model, likelihood):
    target = Target(prepare(model, {"y": Y}))
    value, gradient = on_host(jax.value_and_grad(target.log_density), MU)
    assert value == pytest.approx(prior(MU) + likelihood(MU), abs=1e-10)
    assert gradient == pytest.approx(slope(lambda mu: prior(mu) + likelihood(mu), MU), abs=1e-6)
    without_priors = on_host(lambda x: target.log_density(x, priors=False), MU)
    assert without_priors == pytest.approx(likelihood(MU), abs=1e-10)


@pytest.mark.long
def test_draws_hold_assignments_from_the_posterior():
    count = 4000
    draws = Target(prepare(mixture, {"y": Y})).draws(np.tile(MU, (count, 1)), None, 0)
    assert list(draws) == ["mu", "z", "centre"]
    expected = special.softmax(mixture_terms(MU), 1)[:, 1]
    error = np.sqrt(expected * (1 - expected) / count)
    assert (np.abs(draws["z"].mean(0) - expected) < 4 * error + 1 / count).all()
    np.testing.assert_array_equal(draws["centre"], MU[draws["z"]])


def test_moments_of_a_site_that_starts_at_one():
    def model():
        die = ppl.sample("die", dist.DiscreteUniform(1, 3))
        ppl.observe("y", dist.Poisson(die * ppl.sample("rate", dist.Exponential(1))), 4)

    found = Elimination(prepare(model, None), ["die"]).moments({"rate": np.array(1.5)})["die"]
    probs = stats.poisson.pmf(4, 1.5 * np.arange(1, 4))
    probs /= probs.sum()
    assert found.probs == pytest.approx(probs)
    assert found.mean == pytest.approx(probs @ [1, 2, 3])
    assert found.variance == pytest.approx(probs @ [1, 4, 9] - found.mean**2)


def test_pointwise_likelihood_of_a_mixture_is_the_mixture_density():
    mus = np.array([MU, [0.0, 60.0]])
    found = recovery.log_likelihood(prepare(mixture, {"y": Y}), {"mu": mus}, None)["y"]
    assert found == pytest.approx(np.array([special.logsumexp(mixture_terms(m), 1) for m in mus]))


def test_pointwise_likelihood_of_a_chain_leaves_one_out():
    found = recovery.log_likelihood(prepare(chain, {"y": Y}), {"mu": MU[None]}, None)["y"][0]
    gaps = np.where(np.eye(len(Y)), np.nan, Y)
    assert found == pytest.approx([chain_likelihood(MU) - chain_likelihood(MU, y) for y in gaps])


def test_pointwise_likelihood_where_a_state_cannot_give_the_observation():
    def inflated(y):
        rate = ppl.sample("rate", dist.Exponential(1))
        with ppl.plate("row", len(y)):
            ppl.observe("y", dist.Poisson(rate * ppl.sample("z", dist.Bernoulli(0.4))), y)

    y = np.array([0, 3])
    problem = prepare(inflated, {"y": y})
    found = recovery.log_likelihood(problem, {"rate": np.array([2.0])}, None)["y"][0]
    assert found == pytest.approx(np.log(0.6 * (y == 0) + 0.4 * stats.poisson.pmf(y, 2)))

    def truth(x):
        return np.log(0.6 * (y == 0) + 0.4 * stats.poisson.pmf(y, np.exp(x))).sum() - np.exp(x) + x

    x = np.array([0.3])
    assert on_host(jax.grad(Target(problem).log_density), x) == pytest.approx(slope(truth, x)[0])


def test_a_minibatch_weights_each_rows_marginal():
    target, rows = Target(prepare(mixture, {"y": Y, "batch_size": 2})), np.array([4, 1])
    value = on_host(lambda x, rows: target.log_density(x, batches={"row": rows}), MU, rows)
    assert value == pytest.approx(
        prior(MU) + 2.5 * special.logsumexp(mixture_terms(MU), 1)[rows].sum()
    )


def test_a_minibatch_under_a_shared_finite_site_is_refused():
    def model(y):
        mu = ppl.sample("mu", dist.Normal(0, 1)) * ppl.sample("on", dist.Bernoulli(0.5))
        with ppl.plate("row", len(y), 2) as rows:
            ppl.observe("y", dist.Normal(mu, 1), y[rows])

    target = Target(prepare(model, {"y": Y}))
    with pytest.raises(ppl.StructureError, match=r"'on' and 'y'.*batch_size"):
        target.log_density(np.zeros(1), batches={"row": np.arange(2)})


def test_a_support_that_depends_on_the_finite_site_keeps_its_jacobian():
    def model():
        ppl.sample("x", dist.Uniform(0, 1 + 3.0 * ppl.sample("wide", dist.Bernoulli(0.25))))

    # Either way x is uniform, so its logit is logistic.
    value = on_host(Target(prepare(model, None)).log_density, np.array([0.7]))
    assert value == pytest.approx(stats.logistic.logpdf(0.7))


def test_params_and_gaps_in_covariates():
    def model(x, y):
        weight = ppl.param("weight", np.ones(2))
        with ppl.plate("row", len(y)):
            ppl.observe("y", dist.Normal(weight[ppl.sample("z", dist.Bernoulli(0.3))] * x, 1), y)

    with pytest.warns(ppl.DataWarning):
        problem = prepare(model, {"x": np.r_[np.ones(5), np.nan], "y": np.r_[Y, np.nan]})
    target = Target(problem)
    gradient = on_host(jax.grad(lambda w: target.log_density(np.zeros(0), {"weight": w})), MU)
    assert gradient == pytest.approx(
        slope(lambda w: special.logsumexp(mixture_terms(w), 1).sum(), MU)
    )


def test_an_unbounded_count_is_refused_by_name():
    def model():
        ppl.observe("y", dist.Normal(ppl.sample("count", dist.Poisson(3)), 1), 2.0)

    with pytest.raises(ppl.StructureError, match=r"(?s)'count' \(Poisson\).*test_elimination.py"):
        Target(prepare(model, None))


def test_the_fault_names_the_site_that_no_state_can_explain():
    def model():
        top = ppl.sample("top", dist.Normal(0, 1)) + ppl.sample("z", dist.Bernoulli(0.5))
        ppl.factor("first", jnp.where(top > 0.5, 0.0, -jnp.inf))
        ppl.factor("second", jnp.where(top > 5, 0.0, -jnp.inf))

    assert "'second'" in Target(prepare(model, None)).explain_non_finite(np.zeros(1))


def local_level(y, start):
    noise, drift = (ppl.sample(name, dist.Exponential(1)) for name in ("noise", "drift"))
    walk = dist.MarkovChain(dist.Normal(start, 2), lambda x: dist.Normal(x, drift), len(y))
    ppl.observe("y", dist.Normal(ppl.sample("level", walk), noise), y)


@pytest.mark.long
@pytest.mark.parametrize("offset", [0.0, 1e8])
def test_a_gaussian_chain_is_integrated_out(offset):
    def truth(x):
        noise, drift = np.exp(2 * x)
        covariance = 4 + drift * np.minimum.outer(*[np.arange(5)] * 2) + noise * np.eye(5)
        return stats.multivariate_normal.logpdf(Y, cov=covariance)

    target = Target(prepare(local_level, {"y": Y + offset, "start": offset}), ["noise", "drift"])
    x = np.array([-0.3, 0.4])
    value, gradient = jit(
        jax.value_and_grad(lambda x: target.log_density(x, jacobian=False, priors=False))
    )(x)
    assert value == pytest.approx(truth(x), abs=1e-6)
    assert np.asarray(gradient) == pytest.approx(slope(truth, x), abs=1e-5)


def test_a_positive_site_cannot_be_integrated_out():
    with pytest.raises(ppl.StructureError, match=r"'drift' \(Exponential\)"):
        Target(prepare(local_level, {"y": Y, "start": 0.0}), ["noise"])
