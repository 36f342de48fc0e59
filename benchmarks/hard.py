"""Eight kinds of posterior on which people wait, on simulated data.

`load(name)` returns a model and its data. Most hierarchies are written in non-centred form.
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import ppl
from ppl import distributions as dist


def _standard_normals(name, *shape):
    return ppl.sample(name, dist.Normal(0, 1).expand(shape))


def volatility(returns):
    """Daily returns whose log variance follows a stationary AR(1)."""
    level = ppl.sample("level", dist.Normal(0, 5))
    memory = 2 * ppl.sample("memory", dist.Beta(20, 1.5)) - 1
    scale = ppl.sample("scale", dist.HalfNormal(1))
    innovations = scale * _standard_normals("innovations", len(returns))

    def step(before, innovation):
        return memory * before + innovation, before

    first = innovations[0] / jnp.sqrt(1 - memory**2)
    _, path = jax.lax.scan(step, first, jnp.roll(innovations, -1))
    ppl.observe("returns", dist.Normal(0, jnp.exp((level + path) / 2)), returns)


def _volatility_data(rng, days=1000):
    lags = np.arange(days)
    path = np.convolve(rng.normal(0, 0.18, days), 0.97**lags)[:days]
    return {"returns": rng.normal(0, np.exp(path / 2 - 0.25))}


def horseshoe(X, y):
    """A sparse regression with more columns than rows (Carvalho, Polson and Scott, 2010)."""
    rows, columns = X.shape
    noise = ppl.sample("noise", dist.HalfNormal(2))
    overall = ppl.sample("overall", dist.HalfCauchy(5 * noise / (columns - 5) / np.sqrt(rows)))
    own = ppl.sample("own", dist.HalfCauchy(1).expand((columns,)))
    slopes = ppl.deterministic("slopes", overall * own * _standard_normals("raw", columns))
    ppl.observe("y", dist.Normal(ppl.sample("intercept", dist.Normal(0, 5)) + X @ slopes, noise), y)


def _horseshoe_data(rng, rows=80, columns=200):
    independent = rng.normal(size=(rows, columns + 1))
    X = 0.8 * independent[:, 1:] + 0.6 * independent[:, :-1]
    return {"X": X, "y": rng.normal(1 + X[:, 10::33] @ [2, -1.5, 1, -1, 0.6, 0.4])}


def item_response(correct):
    """The two-parameter logistic model of a test, for a table of people by items."""
    people, items = correct.shape
    means = ppl.sample("means", dist.Normal(0, np.array([1.0, 3.0])))
    spreads = ppl.sample("spreads", dist.HalfNormal(np.array([1.0, 2.0])))
    slope = ppl.sample("slope", dist.LogNormal(means[0], spreads[0]).expand((items,)))
    hardness = ppl.sample("hardness", dist.Normal(means[1], spreads[1]).expand((items,)))
    margin = _standard_normals("ability", people)[:, None] - hardness
    ppl.observe("correct", dist.Bernoulli(logits=slope * margin), correct)


def _item_response_data(rng, people=400, items=20):
    margin = rng.normal(size=(people, 1)) - rng.normal(0.2, 1.2, items)
    return {"correct": rng.binomial(1, special.expit(rng.lognormal(0.1, 0.35, items) * margin))}


def crossed_slopes(X, y):
    """A factorial experiment in which every term varies by subject and by item."""

    def varying(name, count):
        sds = ppl.sample(f"{name}_sds", dist.HalfNormal(1).expand((4,)))
        factor = ppl.sample(f"{name}_factor", dist.LKJCholesky(4, 2.0))
        return _standard_normals(name, count, 4) @ factor.T * sds

    fixed = ppl.sample("fixed", dist.Normal(0, 2).expand((4,)))
    slopes = fixed + varying("subject", y.shape[0])[:, None] + varying("item", y.shape[1])
    ppl.observe("y", dist.Bernoulli(logits=jnp.sum(X * slopes, axis=-1)), y)


def _crossed_slopes_data(rng, subjects=60, items=40):
    cell = np.add.outer(np.arange(subjects), np.arange(items))
    first, second = cell % 2 - 0.5, cell // 2 % 2 - 0.5
    X = np.stack([np.ones(cell.shape), first, second, first * second], axis=-1)
    by_subject = rng.normal(0, [1.2, 0.8, 0.3, 0.05], (subjects, 1, 4))
    by_item = rng.normal(0, [0.8, 0.4, 0.05, 0.05], (items, 4))
    logits = np.sum(X * (np.array([0.8, 0.6, -0.4, 0.3]) + by_subject + by_item), axis=-1)
    return {"X": X, "y": rng.binomial(1, special.expit(logits))}


def disease_map(x, exposure, cases, field_variance):
    """The BYM2 model of counts on a square lattice (Riebler et al., 2016)."""
    field = ppl.sample("field", dist.Flat(dist.constraints.zero_sum(1), (cases.size,)))
    field = field.reshape(cases.shape)
    roughness = sum(jnp.sum(jnp.diff(field, axis=axis) ** 2) for axis in (0, 1))
    ppl.factor("neighbours", -roughness / 2)
    share = ppl.sample("spatial_share", dist.Beta(0.5, 0.5))
    effects = jnp.sqrt(share / field_variance) * field
    effects += jnp.sqrt(1 - share) * _standard_normals("unstructured", *cases.shape)
    line = ppl.sample("line", dist.Normal(0, 1).expand((2,)))
    log_risk = line[0] + line[1] * x + ppl.sample("scale", dist.HalfNormal(1)) * effects
    ppl.observe("cases", dist.Poisson(log_rate=np.log(exposure) + log_risk), cases)


def _disease_map_data(rng, side=24):
    steps = np.diff(np.eye(side), axis=0)
    path = steps.T @ steps
    precisions, axes = np.linalg.eigh(np.kron(path, np.eye(side)) + np.kron(np.eye(side), path))
    root = axes[:, 1:] / np.sqrt(precisions[1:])
    variance = np.exp(np.mean(np.log(np.sum(root**2, axis=1))))
    field = (root @ rng.normal(size=side**2 - 1)).reshape(side, side)
    x, unstructured = rng.normal(size=(2, side, side))
    effects = np.sqrt(0.8 / variance) * field + np.sqrt(0.2) * unstructured
    exposure = rng.lognormal(2, 0.8, (side, side))
    cases = rng.poisson(exposure * np.exp(0.2 * x + 0.6 * effects))
    return {"x": x, "exposure": exposure, "cases": cases, "field_variance": variance}


def two_smooths(x, y):
    """A mean and a log sd that are Gaussian processes, in Solin and Särkkä's (2020) basis."""

    def smooth(name, terms):
        frequencies = np.arange(1, terms + 1) * np.pi / 3
        basis = np.sin(np.outer(x + 1.5, frequencies)) / np.sqrt(1.5)
        height = ppl.sample(f"{name}_height", dist.HalfNormal(1))
        length = ppl.sample(f"{name}_length", dist.LogNormal(-1, 0.7))
        log_spectrum = jnp.log(np.sqrt(2 * np.pi) * length) - (length * frequencies) ** 2 / 2
        weights = height * jnp.exp(log_spectrum / 2) * _standard_normals(name, terms)
        return ppl.sample(f"{name}_level", dist.Normal(0, 1)) + basis @ weights

    ppl.observe("y", dist.Normal(smooth("mean", 40), jnp.exp(smooth("noise", 20))), y)


def _two_smooths_data(rng, rows=200):
    x = rng.uniform(-1, 1, rows)
    curve = 0.5 - 2.4 * np.exp(-40 * (x + 0.3) ** 2) + 0.8 * np.exp(-30 * (x - 0.1) ** 2)
    return {"x": x, "y": rng.normal(curve, 0.08 + 0.5 * np.exp(-5 * x**2))}


def heavy_tailed_effects(group, x, y):
    """A few binary rows in each of many groups, whose effects follow a Student t."""
    line = ppl.sample("line", dist.Normal(0, 2).expand((2,)))
    freedom = 1 + ppl.sample("freedom", dist.Gamma(2, 0.1))
    effects = ppl.sample("effects", dist.StudentT(freedom).expand((group.max() + 1,)))
    logits = line[0] + line[1] * x + ppl.sample("scale", dist.HalfNormal(2)) * effects[group]
    ppl.observe("y", dist.Bernoulli(logits=logits), y)


def _heavy_tailed_effects_data(rng, groups=600):
    group = np.repeat(np.arange(groups), 1 + np.arange(groups) % 4)
    x = rng.normal(size=len(group))
    logits = 0.7 * x - 0.8 + 1.2 * rng.standard_t(4, groups)[group]
    return {"group": group, "x": x, "y": rng.binomial(1, special.expit(logits))}


_POLL_LEVELS = 50, 5, 6, 4, 5, 8, 30, 200


def poll(factors, asked, yes):
    """Multilevel regression of a survey's cells on eight factors, some with very few levels."""
    scales = ppl.sample("scales", dist.HalfNormal(1).expand((len(factors),)))
    logits = ppl.sample("intercept", dist.Normal(0, 2))
    for number, count in enumerate(_POLL_LEVELS):
        logits += scales[number] * _standard_normals(f"factor_{number}", count)[factors[number]]
    ppl.observe("yes", dist.Binomial(asked, logits=logits), yes)


def _poll_data(rng, people=5000):
    traits = rng.integers([50, 6, 4, 5, 2], size=(people, 5))
    cells, asked = np.unique(traits, axis=0, return_counts=True)
    state, age, origin, school, sex = cells.T
    crossed = 2 * origin + sex, 5 * age + school, 50 * origin + state
    factors = np.stack([state, state // 10, age, origin, school, *crossed])
    sds = 0.3, 0.2, 0.25, 0.6, 0.3, 0.1, 0.05, 0.15
    parts = zip(factors, _POLL_LEVELS, sds, strict=True)
    logits = sum(rng.normal(0, sd, count)[level] for level, count, sd in parts) - 0.2
    return {"factors": factors, "asked": asked, "yes": rng.binomial(asked, special.expit(logits))}


_CASES = {
    "volatility": (volatility, _volatility_data),
    "horseshoe": (horseshoe, _horseshoe_data),
    "item_response": (item_response, _item_response_data),
    "crossed_slopes": (crossed_slopes, _crossed_slopes_data),
    "disease_map": (disease_map, _disease_map_data),
    "two_smooths": (two_smooths, _two_smooths_data),
    "heavy_tailed_effects": (heavy_tailed_effects, _heavy_tailed_effects_data),
    "poll": (poll, _poll_data),
}
NAMES = tuple(_CASES)


def load(name):
    model, simulate = _CASES[name]
    return model, simulate(np.random.default_rng(0))
