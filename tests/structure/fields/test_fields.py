"""Derived fields against the dense Hessian of each model's own log density."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ppl
from ppl import distributions as dist
from ppl.inference.core.target import Target
from ppl.runtime.program import stage
from ppl.structure.fields.density import FieldDensity
from ppl.structure.fields.derivation import derive_field
from ppl.structure.fields.membership import choose_sites
from ppl.structure.rewrites.traced import TracedModel
from ppl.tracing.preparation import prepare

pytestmark = pytest.mark.usefixtures("x64")

N = 40
RNG = np.random.default_rng(0)
Y, X = RNG.normal(size=N), RNG.normal(size=N)
COUNTS = RNG.poisson(3, N)
FIRST, SECOND = RNG.integers(10, size=N), RNG.integers(9, size=N)


def scale(name="scale"):
    return ppl.sample(name, dist.HalfNormal(1.0))


def normals(name, *shape):
    return ppl.sample(name, dist.Normal(jnp.zeros(shape), 1.0))


def random_walk():
    return normals("start") + jnp.cumsum(scale() * normals("steps", N))


def integrated_walk_backwards():
    return jnp.cumsum(jax.lax.cumsum(scale() * normals("steps", N), reverse=True))


def autoregression():
    phi = ppl.sample("phi", dist.Uniform(-1.0, 1.0))
    shocks = (scale() * normals("shocks", N)).at[0].divide(jnp.sqrt(1 - phi**2))
    return jax.lax.scan(lambda h, e: (phi * h + e,) * 2, normals("start"), shocks)[1]


def reversed_scan_with_a_clock():
    rate = scale("rate")

    def step(carry, shock):
        time, h = carry
        h = jnp.exp(-rate / (1 + time)) * h + rate * shock
        return (time + 1, h), 2 * h

    return jax.lax.scan(step, (0, 0.5), normals("shocks", N), reverse=True)[1]


def smooth_trend_with_seasons():
    sd = ppl.sample("sd", dist.HalfNormal(jnp.ones(2)))

    def step(state, shock):
        level, slope, seasons = state[0], state[1], state[2:]
        fresh = [level + slope, slope + sd[0] * shock[0], sd[1] * shock[1] - seasons.sum()]
        return jnp.concatenate([jnp.stack(fresh), seasons[:-1]]), fresh[0] + fresh[2]

    return jax.lax.scan(step, normals("first", 5), normals("shocks", N, 2))[1]


def markov_chain():
    sd, phi, mean = scale(), normals("phi"), normals("mean")
    chain = dist.MarkovChain(dist.Normal(0.0, 2.0), lambda h: dist.Normal(mean + phi * h, sd), N)
    return ppl.sample("h", chain)


def scan_of_samples():
    sd = scale()

    def step(state, _):
        state = ppl.sample("state", dist.Normal(jnp.stack([state[0] + state[1], state[1]]), sd))
        return state, state[0]

    return ppl.scan(step, jnp.zeros(2), X)[1]


def crossed_effects():
    centred = ppl.sample("centred", dist.Normal(jnp.full(10, normals("mean")), scale("sd_centred")))
    return centred[FIRST] + (scale("sd_raw") * normals("raw", 9))[SECOND] + normals("slope") * X


def correlated_effects():
    root = scale() * ppl.sample("root", dist.LKJCholesky(2, 2.0))
    centred = ppl.sample("centred", dist.MultivariateNormal(jnp.zeros((10, 2)), scale_tril=root))
    effects = centred[FIRST] + (normals("raw", 9, 2) @ root.T)[SECOND]
    return effects[:, 0] + effects[:, 1] * X


def basis_expansion():
    spectrum = jnp.exp(-scale() * np.arange(12) / 4)
    return np.sin(X[:, None] * np.arange(1, 13)) @ (spectrum * normals("raw", 12))


def summing_to_zero():
    field = ppl.sample("field", dist.Flat(dist.constraints.zero_sum(1), (N,)))
    ppl.factor("neighbours", -scale("precision") * jnp.sum(jnp.diff(field) ** 2) / 2)
    return normals("mean") + scale() * field


def softly_centred():
    field = ppl.sample("field", dist.Flat(dist.constraints.real, (N,)))
    ppl.factor("neighbours", -jnp.diff(field) @ jnp.diff(field) - (field.sum() - 1) ** 2)
    return scale() * field


def scattered_and_switched():
    sd, effects = scale(), normals("effects", N)
    totals = jax.ops.segment_sum(effects, FIRST, 10).at[3].set(effects[0]).at[:2].multiply(sd)
    return jnp.where(sd - 1 < X, sd * totals[FIRST], effects)


PREDICTORS = [
    random_walk,
    integrated_walk_backwards,
    autoregression,
    reversed_scan_with_a_clock,
    smooth_trend_with_seasons,
    markov_chain,
    scan_of_samples,
    crossed_effects,
    correlated_effects,
    basis_expansion,
    summing_to_zero,
    softly_centred,
    scattered_and_switched,
]


def density_of(model):
    problem = prepare(model, None)
    traced, target = TracedModel(problem, {}), Target(problem)
    field = derive_field(traced, choose_sites(traced), np.inf)
    return FieldDensity(field, target.space, target.log_density), target


def joined(sites):
    return np.concatenate([x.ravel() for x in sites.values()])


def linear_map(conditional, size):
    """The sites' mean, and their derivative with respect to the coordinates."""
    variables = conditional.variables(np.eye(size, size + 1, 1))
    mean, *moved = (joined(conditional.sites(column[:, None])) for column in variables.T)
    return mean, (np.array(moved) - mean).T


@pytest.mark.parametrize("predictor", PREDICTORS)
def test_a_normal_likelihood_gives_the_exact_conditional(predictor):
    def model():
        ppl.observe("y", dist.Normal(predictor(), scale("noise")), Y)

    density, target = density_of(model)
    field, space, offsets = density.field, target.space, []
    assert field.is_exact
    assert not any(name in field.hyperparameters for name in ("start", "first", "mean", "slope"))
    own = np.concatenate([np.arange(space.dimension)[space.slices[k]] for k in field.shapes])
    moves = np.vstack([np.zeros(space.dimension), np.eye(space.dimension)[own]])
    gradients = stage(jax.vmap(jax.grad(target.log_density)), moves)
    weights = field.precision.weights(np.zeros(0), np.zeros(0))
    for seed in (0, 1):
        point = np.random.default_rng(seed).uniform(-1, 1, space.dimension)
        point[own] = 0
        shift, *moved = gradients.on_host(point + moves)[:, own]
        precision = shift - np.array(moved)
        conditional = density.conditional(density.convert(point, weights), weights)
        mean, root = linear_map(conditional, field.size)
        np.testing.assert_allclose(mean, np.linalg.solve(precision, shift), atol=1e-6)
        np.testing.assert_allclose(root @ root.T, np.linalg.inv(precision), atol=1e-6)
        offsets.append(conditional.log_jacobian() + np.linalg.slogdet(precision)[1] / 2)
    assert offsets[0] == pytest.approx(offsets[1], abs=1e-6)


@pytest.mark.parametrize("predictor", [autoregression, correlated_effects, summing_to_zero])
def test_any_quadratics_give_a_change_of_variables(predictor):
    def model():
        ppl.observe("y", dist.Poisson(log_rate=predictor()), COUNTS)

    density, _ = density_of(model)
    field, offsets = density.field, []
    for seed in (0, 1):
        rng, count = np.random.default_rng(seed), len(field.design)
        weights = field.precision.weights(rng.normal(size=count), rng.uniform(1, 3, count))
        conditional = density.conditional(rng.uniform(-1, 1, density.dimension), weights)
        _, root = linear_map(conditional, field.size)
        offsets.append(conditional.log_jacobian() - np.linalg.slogdet(root @ root.T)[1] / 2)
        # The part of the coordinates that moves no site must be standard normal.
        coordinates = rng.normal(size=(field.size, 1))
        found = conditional.coordinates(conditional.sites(conditional.variables(coordinates)))
        np.testing.assert_allclose(root @ found, root @ coordinates, atol=1e-8)
        spare = -np.sum((coordinates - found) ** 2) / 2
        assert conditional.spare_log_density(coordinates[:, 0]) == pytest.approx(spare, abs=1e-8)
    assert offsets[0] == pytest.approx(offsets[1], abs=1e-6)


def test_of_two_sites_that_multiply_the_larger_is_the_field():
    def model():
        logits = normals("loadings", 9)[SECOND] * normals("scores", 10)[FIRST]
        ppl.observe("y", dist.Bernoulli(logits=logits), Y > 0)

    assert choose_sites(TracedModel(prepare(model, None), {})) == ["scores"]


def test_a_nonlinear_recurrence_has_no_field():
    def model():
        states = jax.lax.scan(lambda h, e: (jnp.tanh(h) + e,) * 2, 0.0, scale() * normals("z", N))
        ppl.observe("y", dist.Normal(states[1], 1.0), Y)

    assert choose_sites(TracedModel(prepare(model, None), {})) == []
