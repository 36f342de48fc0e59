"""Gibbs chains leave modes of negligible mass, and do not pass one of several for the posterior."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import ppl
from ppl import distributions as dist
from ppl.inference import mcmc
from ppl.inference.mcmc.gibbs.masses import MassEstimator, short_run
from ppl.inference.mcmc.gibbs.planning import plan_sweep
from ppl.inference.mcmc.gibbs.sweeps import Sweeper
from ppl.tracing.preparation import prepare
from tests.inference.mcmc.gibbs.checks import LIMIT, worst_error

pytestmark = pytest.mark.long

GIBBS = mcmc.Gibbs()


def network(nodes, chances):
    """The nodes' blocks, and whether each pair is linked."""
    rng = np.random.default_rng(0)
    blocks = rng.integers(len(chances), size=nodes)
    links = np.triu(rng.random((nodes, nodes)) < chances[blocks][:, blocks], 1)
    return blocks, (links | links.T).astype(int)


def by_matrix(links, count):
    weights = ppl.sample("weights", dist.Dirichlet(np.ones(count)))
    chances = ppl.sample("chances", dist.Beta(1, 1).expand((count, count)))
    z = ppl.sample("z", dist.Categorical(weights).expand((len(links),)))
    others = ~np.eye(len(links), dtype=bool)
    ppl.observe("links", dist.Bernoulli(chances[z[:, None], z]), links, mask=others)


def by_pairs(links, count):
    weights = ppl.sample("weights", dist.Dirichlet(np.ones(count)))
    chances = ppl.sample("chances", dist.Beta(1, 1).expand((count, count)))
    z = ppl.sample("z", dist.Categorical(weights).expand((len(links),)))
    first, second = np.triu_indices(len(links), 1)
    ppl.observe("links", dist.Bernoulli(chances[z[first], z[second]]), links[first, second])


def assert_blocks_found(model, nodes, chances, seeds):
    blocks, links = network(nodes, chances)
    for seed in seeds:
        fit = ppl.fit(model, {"links": links, "count": len(chances)}, seed=seed)
        found = fit.probs("z").argmax(1)
        assert fit.converged
        assert ((found[:, None] == found) == (blocks[:, None] == blocks)).all()


TWO = np.array([[0.6, 0.08], [0.08, 0.5]])


@pytest.mark.parametrize("model", [by_matrix, by_pairs])
def test_a_block_model_is_found(model):
    assert_blocks_found(model, 40, TWO, [0])


@pytest.mark.parametrize(
    ("model", "nodes", "chances", "seeds"),
    [
        (by_matrix, 40, TWO, 10),
        (by_pairs, 60, 0.05 + 0.55 * np.eye(3), 2),
        (by_pairs, 60, 0.6 - 0.55 * np.eye(3), 2),
    ],
    ids=["two", "three", "disassortative"],
)
def test_a_block_model_is_found_on_every_seed(model, nodes, chances, seeds):
    assert_blocks_found(model, nodes, chances, range(seeds))


def product(mean):
    a, b = ppl.sample("a", dist.Normal(mean, 1)), ppl.sample("b", dist.Normal(0, 1))
    ppl.observe("y", dist.Normal(a * b, 1), 12.0)


@pytest.mark.parametrize("chains", [1, 4])
def test_chains_in_one_of_two_equal_modes_have_not_converged(chains):
    options = {"chains": chains, "draws": 10_000, "init": {"a": 3.0, "b": 3.0}}
    with pytest.warns(ppl.ConvergenceWarning, match="another mode.*'[ab]'"):
        fit = mcmc.fit(product, 0.0, kernel=GIBBS, seed=0, **options)
    assert not fit.converged and not fit.diagnostics["restarted_chains"]


def test_chains_leave_a_mode_of_negligible_mass():
    fit = mcmc.fit(product, 4.0, kernel=GIBBS, draws=3000, init={"a": -3.0, "b": -3.0}, seed=0)
    assert fit.converged and (fit.draws["a"] > 0).all()
    assert fit.diagnostics["restarted_chains"] == (0, 1, 2, 3)


def ising(coupling):
    spins = 2 * ppl.sample("z", dist.Bernoulli(0.5).expand((20, 20))) - 1
    pairs = spins * (jnp.roll(spins, 1, 0) + jnp.roll(spins, 1, 1))
    ppl.factor("coupling", coupling * pairs)


def test_a_cold_ising_model_has_not_converged_but_a_warm_one_has():
    with pytest.warns(ppl.ConvergenceWarning, match="another mode.*'z'"):
        mcmc.fit(ising, 0.7, kernel=GIBBS, init={"z": 1}, seed=0)
    assert mcmc.fit(ising, 0.2, kernel=GIBBS, seed=0).converged


def test_a_wide_mode_is_kept_however_low_its_density():
    def model():
        wide = ppl.sample("wide", dist.Bernoulli(0.5))
        ppl.sample("x", dist.Normal(0, jnp.where(wide, 1.0, 1e-3)).expand((20,)))

    with pytest.warns(ppl.ConvergenceWarning):  # its density is 138 lower, and its mass the same
        fit = mcmc.fit(model, kernel=GIBBS, init={"wide": 1, "x": 1.0}, seed=0)
    assert not fit.diagnostics["restarted_chains"]


@pytest.mark.usefixtures("x64")
def test_the_bounds_hold_the_true_mass():
    counts = np.array([3, 5, 4])

    def model():
        ppl.observe("counts", dist.Poisson(ppl.sample("rate", dist.Gamma(2, 1))), counts)
        ppl.observe("wins", dist.Categorical(ppl.sample("p", dist.Dirichlet(np.ones(3)))), 0)

    evidence = special.gammaln(14) - 14 * np.log(4) - special.gammaln(counts + 1).sum() - np.log(3)
    sweeper, rng = Sweeper(*plan_sweep(prepare(model, None), GIBBS)), np.random.default_rng(0)
    seen = short_run(sweeper, sweeper.state_at(sweeper.joint.example), 150, rng)
    lower, upper = MassEstimator(sweeper).bounds(seen, rng)
    assert evidence - 1 < lower < evidence + 0.5 and evidence < upper < evidence + 2.5


def test_labellings_that_the_priors_tell_apart_get_their_own_masses():
    y, centres = np.array([-4.2, -3.8, -4.0, 4.1, 3.9]), np.array([-1.5, 1.5])

    def model():
        mean = ppl.sample("mean", dist.Normal(centres, 5))
        ppl.observe("y", dist.Mixture([0.5, 0.5], dist.Normal(mean, 0.5)), y)

    masses, means = [], []
    for z in itertools.product(range(2), repeat=len(y)):
        members = np.eye(2)[list(z)]
        covariance = 25 * members @ members.T + 0.25 * np.eye(len(y))
        masses.append(stats.multivariate_normal(members @ centres, covariance).pdf(y))
        means.append(centres + 25 * members.T @ np.linalg.solve(covariance, y - members @ centres))
    fit = mcmc.fit(model, kernel=GIBBS, seed=0)
    assert fit.converged
    assert worst_error(fit.draws["mean"], np.average(means, 0, masses)) < LIMIT
    with pytest.warns(ppl.ConvergenceWarning, match=r"labelling.*'mean'.*mcmc.Gibbs\(\)"):
        assert not mcmc.fit(model, init={"mean": [-4.0, 4.0]}, seed=0).converged


def test_a_chain_with_a_known_first_state_passes_between_its_labellings():
    counts = np.array([4, 0, 1, 0, 12, 15, 11])
    moves = np.array([[0.7, 0.3], [0.3, 0.7]])

    def model():
        rate = ppl.sample("rate", dist.Gamma(np.ones(2), 0.2))
        first, table = dist.Categorical(np.array([1.0, 0.0])), jnp.asarray(moves)
        z = ppl.sample("z", dist.MarkovChain(first, lambda z: dist.Categorical(table[z]), 7))
        ppl.observe("counts", dist.Poisson(rate[z]), counts)

    paths = np.array([(0, *z) for z in itertools.product(range(2), repeat=6)])
    shape, rate = 1 + counts @ np.eye(2)[paths], 0.2 + np.eye(2)[paths].sum(1)
    logs = (special.gammaln(shape) - shape * np.log(rate)).sum(1)
    logs += np.log(moves[paths[:, :-1], paths[:, 1:]]).sum(1)
    fit = mcmc.fit(model, kernel=GIBBS, seed=0)
    assert fit.converged
    assert worst_error(fit.draws["rate"], special.softmax(logs) @ (shape / rate)) < LIMIT
