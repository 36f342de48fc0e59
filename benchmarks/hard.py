"""Eight kinds of posterior on which people wait, on the simulated data of `hard_data`.

`load(name)` returns a model and its data. As in `suite`, a model's first argument is the language
that it is written in. Most hierarchies are written in non-centred form.
"""

import functools
import runpy

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import hard_data
from benchmarks.languages import ppl_language


def _standard_normals(p, name, *shape):
    return p.sample(name, p.dist.Normal(0, 1).expand(shape))


def stochastic_volatility(p, y):
    """Daily returns whose log variance follows a stationary AR(1)."""
    level = p.sample("mu", p.dist.Normal(0, 5))
    memory = 2 * p.sample("persistence", p.dist.Beta(20, 1.5)) - 1
    innovations = p.sample("sigma", p.dist.HalfNormal(1)) * _standard_normals(p, "raw", len(y))

    def step(before, innovation):
        return memory * before + innovation, before

    first = innovations[0] / jnp.sqrt(1 - memory**2)
    _, path = jax.lax.scan(step, first, jnp.roll(innovations, -1))
    p.observe("y", p.dist.Normal(0, jnp.exp((level + path) / 2)), y)


def horseshoe_linear(p, X, y):
    """A sparse regression with more columns than rows, of which five are expected to matter."""
    rows, columns = X.shape
    intercept = p.sample("intercept", p.dist.Normal(0, 5))
    noise = p.sample("sigma", p.dist.HalfNormal(2))
    overall = p.sample("tau", p.dist.HalfCauchy(5 / ((columns - 5) * np.sqrt(rows)) * noise))
    scales = overall * p.sample("local", p.dist.HalfCauchy(1).expand((columns,)))
    slopes = p.deterministic("beta", scales * _standard_normals(p, "raw", columns))
    p.observe("y", p.dist.Normal(X @ slopes + intercept, noise), y)


def item_response(p, person, item, y):
    """The two-parameter logistic model of a test."""
    means = p.sample("mu_a", p.dist.Normal(0, 1)), p.sample("mu_b", p.dist.Normal(0, 3))
    spreads = p.sample("sd_a", p.dist.HalfNormal(1)), p.sample("sd_b", p.dist.HalfNormal(2))
    ability, items = _standard_normals(p, "ability", person.max() + 1), (item.max() + 1,)
    slope = p.sample("discrimination", p.dist.LogNormal(means[0], spreads[0]).expand(items))
    hardness = p.sample("difficulty", p.dist.Normal(means[1], spreads[1]).expand(items))
    margin = ability[person] - hardness[item]
    p.observe("y", p.dist.Bernoulli(logits=margin * slope[item]), y)


def maximal_logistic(p, X, subject, item, y):
    """A factorial experiment in which every term varies by subject and by item."""

    def varying(name, level):
        sds = p.sample(f"sd_{name}", p.dist.HalfNormal(1).expand((4,)))
        factor = p.sample(f"root_{name}", p.dist.LKJCholesky(4, 2.0))
        return (_standard_normals(p, f"raw_{name}", level.max() + 1, 4) @ factor.T * sds)[level]

    fixed = X @ p.sample("beta", p.dist.Normal(0, 2).expand((4,)))
    slopes = varying("subject", subject) + varying("item", item)
    p.observe("y", p.dist.Bernoulli(logits=fixed + jnp.sum(X * slopes, axis=-1)), y)


def bym2(p, x, log_expected, left, right, y, *, icar_variance):
    """A disease map, whose spatial prior is written out as a penalty on neighbours' differences."""
    intercept, slope = _standard_normals(p, "beta", 2)
    scale, share = p.sample("sigma", p.dist.HalfNormal(1)), p.sample("rho", p.dist.Beta(0.5, 0.5))
    spatial = p.sample("phi", p.flat(p.dist.constraints.zero_sum(1), y.shape))
    steps = spatial[right] - spatial[left]
    p.factor("icar", -steps @ steps / 2)
    effects = scale * jnp.sqrt(1 - share) * _standard_normals(p, "theta", len(y))
    effects += scale * jnp.sqrt(share / icar_variance) * spatial
    p.observe("y", p.poisson_log(intercept + slope * x + effects + log_expected), y)


def hilbert_gp(p, basis, y):
    """A mean and a log sd that are Gaussian processes, in Solin and Särkkä's (2020) basis."""

    def smooth(name, terms):
        level = p.sample(f"level_{name}", p.dist.Normal(0, 1))
        height = p.sample(f"alpha_{name}", p.dist.HalfNormal(1))
        length = p.sample(f"length_{name}", p.dist.LogNormal(-1, 0.7))
        waves = length * hard_data.frequencies(terms)
        log_spectrum = jnp.log(np.sqrt(2 * np.pi) * length) - waves**2 / 2
        weights = height * jnp.exp(log_spectrum / 2) * _standard_normals(p, f"raw_{name}", terms)
        return level + basis[:, :terms] @ weights

    p.observe("y", p.dist.Normal(smooth("mean", 40), jnp.exp(smooth("noise", 20))), y)


def student_effects(p, X, group, y):
    """A few binary rows in each of many groups, whose effects follow a Student t."""
    fixed = p.sample("intercept", p.dist.Normal(0, 3))
    fixed += X @ p.sample("beta", p.dist.Normal(0, 2).expand((2,)))
    scale = p.sample("sd", p.dist.HalfNormal(2))
    freedom = 1 + p.sample("df", p.dist.Gamma(2, 0.1))
    effects = p.sample("raw", p.dist.StudentT(freedom).expand((group.max() + 1,)))
    p.observe("y", p.dist.Bernoulli(logits=fixed + scale * effects[group]), y)


def mrp(p, X, levels, asked, y):
    """The multilevel regression of a survey's answers on its respondents' demographic cells."""

    def batch(name, size):
        scale = p.sample(f"sd_{name}", p.dist.HalfNormal(1))
        return scale * _standard_normals(p, f"raw_{name}", size)

    fixed = p.sample("intercept", p.dist.Normal(0, 2)) + X @ _standard_normals(p, "beta", 2)
    varying = sum(batch(*entry)[levels[i]] for i, entry in enumerate(hard_data.BATCHES.items()))
    p.observe("y", p.dist.Binomial(asked, logits=fixed + varying), y)


# The quickest come first, so that a run that is cut short has as many as it can.
NAMES = (
    "student_effects",
    "stochastic_volatility",
    "horseshoe_linear",
    "hilbert_gp",
    "bym2",
    "item_response",
    "maximal_logistic",
    "mrp",
)
# The sites whose posterior may have no variance, and a scale on which it has one.
HEAVY_TAILED = {"horseshoe_linear": {"local": np.log}, "student_effects": {"raw": np.arcsinh}}


def model_for(name, data, language=ppl_language):
    """A model, given what is computed once from its data."""
    model = functools.partial(globals()[name], language())
    if name == "bym2":
        variance = hard_data.icar_variance(data["left"], data["right"])
        return functools.partial(model, icar_variance=variance)
    return model


def load(name, cases=None, language=ppl_language):
    """A model and its data. They come from `build(name, ppl, dist)` if `cases` names its file."""
    if cases:
        words = language()
        return runpy.run_path(str(cases))["build"](name, words, words.dist)
    data = getattr(hard_data, name)(np.random.default_rng(0))
    return model_for(name, data, language), data
