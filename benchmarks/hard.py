"""Five kinds of posterior on which people wait, on simulated data.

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


_CASES = {
    "volatility": (volatility, _volatility_data),
    "item_response": (item_response, _item_response_data),
    "crossed_slopes": (crossed_slopes, _crossed_slopes_data),
    "two_smooths": (two_smooths, _two_smooths_data),
    "heavy_tailed_effects": (heavy_tailed_effects, _heavy_tailed_effects_data),
}
NAMES = tuple(_CASES)


def load(name):
    model, simulate = _CASES[name]
    return model, simulate(np.random.default_rng(0))
