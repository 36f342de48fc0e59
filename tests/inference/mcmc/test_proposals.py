"""A user's proposal with deterministic parts leaves the posterior invariant, or is refused."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.inference import mcmc
from tests.inference.mcmc.gibbs.checks import LIMIT, worst_error

MH = mcmc.MetropolisHastings


def rate():
    ppl.sample("r", dist.Gamma(5.0, 2.0))


def pair():
    ppl.sample("a", dist.Gamma(5.0, 2.0))
    ppl.sample("b", dist.Gamma(3.0, 3.0))


def walk(x, scale=0.6):
    return dist.LogNormal(jnp.log(x), scale)


def test_an_involution_weighs_its_orbit_rightly_but_is_not_converged():
    kernel = MH(lambda v: {"r": dist.Delta(3 / v["r"])})
    with pytest.warns(ppl.ConvergenceWarning, match="r is continuous.*only [23] distinct values"):
        fit = mcmc.fit(rate, kernel=kernel, init={"r": 0.7}, draws=5000, seed=0)
    low, high = stats.gamma(5, scale=0.5).pdf([0.7, 3 / 0.7]) * [1, 3 / 0.7**2]
    assert worst_error(fit.draws["r"][..., None] > 2, high / (low + high)) < LIMIT


def inverted(v):
    return dist.Mixture([0.7, 0.3], [dist.Delta(4 / v), walk(v)])


def squared(v):
    return dist.Mixture([0.3, 0.7], dist.Delta(jnp.stack([v**2, v**0.5], -1)))


def both(v):
    """(a, b) -> (a b, 1 / b) undoes itself."""
    a, b = v["a"], v["b"]
    maps = {"a": (a * b, walk(a)), "b": (1 / b, walk(b))}
    return {k: dist.Mixture([0.5, 0.5], [dist.Delta(x), q]) for k, (x, q) in maps.items()}


@pytest.mark.long
@pytest.mark.parametrize(
    "kernel",
    [
        MH(lambda v: {"a": inverted(v["a"]), "b": walk(v["b"])}),
        MH(both),
        mcmc.Gibbs(blocks={("a", "b"): MH(both)}),
        MH(lambda v: {k: dist.Mixture([0.6, 0.4], [squared(x), walk(x)]) for k, x in v.items()}),
    ],
    ids=["with a random part", "of two sites", "in a Gibbs block", "with its inverse"],
)
def test_deterministic_moves_keep_the_posterior(kernel):
    fit = mcmc.fit(pair, kernel=kernel, draws=8000, seed=0)
    assert worst_error(np.stack([fit.draws["a"], fit.draws["b"]], -1), [2.5, 1]) < LIMIT


@pytest.mark.long
def test_a_map_of_a_simplex_has_the_jacobian_within_it():
    def proposal(v):
        inverse = dist.Delta(1 / v["p"] / (1 / v["p"]).sum(), event_dim=1)
        return {"p": dist.Mixture([0.7, 0.3], [inverse, dist.Dirichlet(np.ones(3))])}

    def model():
        ppl.sample("p", dist.Dirichlet(np.array([1.0, 2.0, 3.0])))

    draws = mcmc.fit(model, kernel=MH(proposal), draws=8000, seed=0).draws["p"]
    assert worst_error(np.log(draws), [-137 / 60, -77 / 60, -47 / 60]) < LIMIT


@pytest.mark.parametrize(
    "proposal",
    [
        lambda v: {"a": dist.Delta(2 * v["a"]), "b": walk(v["b"])},
        lambda v: {"a": dist.Delta(v["b"]), "b": walk(v["a"])},
    ],
)
def test_a_move_with_no_way_back_is_refused(proposal):
    with pytest.raises(ppl.ModelError, match=r"'a'.*never proposes the way back"):
        mcmc.fit(pair, kernel=MH(proposal))


@pytest.mark.long
def test_an_element_that_is_never_moved_is_named():
    def model():
        ppl.sample("x", dist.Normal(np.zeros(2), 1))

    def proposal(v):
        parts = [dist.Delta(v["x"]), dist.Normal(0, np.ones(2))]
        return {"x": dist.Mixture(np.array([[0.0, 1.0], [1.0, 0.0]]), parts)}

    with pytest.warns(ppl.ConvergenceWarning, match=r"x\[1\] is continuous.*1 distinct value,"):
        mcmc.fit(model, kernel=MH(proposal), init={"x": 0.5}, seed=0)


def test_a_finite_latent_that_is_stuck_is_judged():
    def model():
        ppl.sample("x", dist.Normal(0, 1))
        ppl.sample("z", dist.Bernoulli(0.5).expand((5,)))

    kernel = MH(lambda v: {"x": dist.Normal(0, 1), "z": dist.Bernoulli(1.0 * v["z"])})
    with pytest.warns(ppl.ConvergenceWarning, match=r"R-hat is inf for z\["):
        fit = mcmc.fit(model, kernel=kernel, seed=0)
    assert not re.search(r"\d{8}", repr(fit))
