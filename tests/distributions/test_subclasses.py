"""Wrappers and subclasses: what a distribution does decides, never what it is called."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.inference import em, sbi
from ppl.tracing.preparation import prepare


class Renamed(dist.Normal):
    def describe(self):
        return "a normal"


class Forwarding(dist.Normal):
    def log_density(self, value):
        return super().log_density(value)


class Shifted(dist.Normal):
    def log_density(self, value):
        return super().log_density(value - self.variance)


class ShiftedLogProb(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value - 4)


class Shift:
    def log_density(self, value):
        return super().log_density(value - 4)


class ShiftedByMixin(Shift, dist.Normal):
    pass


class Chain(dist.MarkovChain):
    pass


def test_a_subclass_with_the_same_density_keeps_the_closed_forms():
    assert dist.kl_divergence(Renamed(1, 1), dist.Normal(0, 1)) == pytest.approx(0.5)
    for family in (Renamed, Forwarding):
        assert family(3.0, 2.0).mean == 3
        assert family(3.0, 2.0).cdf(3.0) == pytest.approx(0.5)
        assert family(3.0, 2.0).sample(jax.random.key(0), 5).shape == (5,)


@pytest.mark.parametrize("family", [Shifted, ShiftedLogProb, ShiftedByMixin])
def test_a_subclass_with_another_density_loses_the_closed_forms(family):
    shifted = family(0.0, 2.0)
    for ask in (
        lambda: shifted.mean,
        shifted.entropy,
        lambda: shifted.cdf(0.0),
        lambda: shifted.sample(jax.random.key(0)),
        lambda: dist.Truncated(shifted, low=0.0).log_prob(1.0),
    ):
        with pytest.raises(ppl.ModelError, match="overrides its parent's density"):
            ask()
    with pytest.raises(ppl.ModelError, match="No closed form"):
        dist.kl_divergence(shifted, dist.Normal(0, 1))
    y = np.array([1.0, np.nan, 2.0])

    def model():
        ppl.observe("one", shifted, 1.0)
        ppl.observe("vector", shifted.expand(3).independent(1), y)

    with pytest.warns(ppl.DataWarning):
        found = ppl.log_joint(model)({})
    assert found == pytest.approx(stats.norm(4, 2).logpdf([1, 1, 2]).sum(), rel=1e-5)


def test_a_kernel_with_another_matrix_has_its_own_variances():
    class Scaled(dist.kernels.SquaredExponential):
        def matrix(self, x, other):
            return super().matrix(x, other) * (x @ other.T)

    x = np.array([[1.0], [3.0]])
    assert Scaled().variances(x) == pytest.approx(np.diag(Scaled().matrix(x, x)))


def test_wrappers_and_subclasses_keep_the_traits_of_a_site():
    class Flat(dist.Normal):  # only the name
        pass

    def model():
        chain = Chain(dist.Normal(0, 1), lambda x: dist.Normal(x, 1), 3)
        ppl.sample("chain", dist.Transformed(chain, dist.bijectors.Exp()))
        ppl.sample("flat", dist.Flat(shape=2).independent(1))
        ppl.sample("point", dist.Delta(np.ones(2)).independent(1))
        ppl.observe("y", dist.Normal(ppl.sample("proper", Flat(0, 1)), 1), 0.0)

    sites = prepare(model, None).sites
    assert sites["chain"].is_chain and sites["point"].is_point_mass
    assert sites["flat"].is_improper and not sites["proper"].is_improper
    with pytest.raises(ppl.StructureError, match="'flat' is Flat"):
        sbi.fit(model, None)


@pytest.mark.long
def test_em_treats_a_subclass_of_a_chain_as_a_chain():
    rng = np.random.default_rng(0)
    y = np.cumsum(rng.normal(0, 0.5, 40)) + rng.normal(size=40)

    def model(y):
        variance = ppl.sample("variance", dist.InverseGamma(2.0, 2.0))
        x = ppl.sample("x", Chain(dist.Normal(0, 10), lambda x: dist.Normal(x, 0.5), len(y)))
        ppl.observe("y", dist.Normal(x, variance**0.5), y)

    grid, prior = np.linspace(0.3, 2, 341), 100 + 0.25 * np.minimum.outer(*[np.arange(40)] * 2)
    marginal = [stats.multivariate_normal(cov=prior + v * np.eye(40)).logpdf(y) for v in grid]
    best = grid[np.argmax(marginal + stats.invgamma(2, scale=2).logpdf(grid))]
    assert em.fit(model, {"y": y}, seed=0).mean("variance") == pytest.approx(best, abs=0.01)


def test_only_a_mode_passed_to_the_indexing_call_allows_indices_out_of_range():
    def problem(pick):
        def model(g):
            a = ppl.sample("a", dist.Normal(0, 1).expand(3))
            ppl.observe("y", dist.Normal(pick(a, g), 1), np.zeros(3))

        return prepare(model, {"g": np.array([1, 2, 3])})

    def named(a, g):
        travel_mode = a[g]  # mode = mean
        return travel_mode

    for wrong in (
        named,
        lambda a, g: jnp.pad(jnp.take(a, g), 0, mode="edge"),
        lambda a, g: jnp.pad(a.at[g].add(1), 0, mode="edge"),
    ):
        with pytest.raises(ppl.DataError, match="1-based"):
            problem(wrong)
    problem(lambda a, g: a.at[g].get(mode="fill", fill_value=0))
    problem(lambda a, g: a.at[g].add(1, mode="drop"))
    problem(lambda a, g: jnp.take(a, g, mode="fill", fill_value=0))
