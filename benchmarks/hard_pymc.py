"""The models of `hard`, in PyMC. Each takes the same data, and is called inside a `pm.Model`."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions import transforms

from benchmarks import hard_data


def stochastic_volatility(y):
    level, memory = pm.Normal("mu", 0, 5), 2 * pm.Beta("persistence", 20, 1.5) - 1
    innovations = pm.HalfNormal("sigma", 1) * pm.Normal("raw", shape=len(y))
    first = innovations[0] / pt.sqrt(1 - memory**2)
    later = pytensor.scan(
        lambda innovation, before, memory: memory * before + innovation,
        sequences=[innovations[1:]],
        outputs_info=[first],
        non_sequences=[memory],
        return_updates=False,
    )
    pm.Normal("y", 0, pt.exp((level + pt.concatenate([first[None], later])) / 2), observed=y)


def horseshoe_linear(X, y):
    rows, columns = X.shape
    intercept, noise = pm.Normal("intercept", 0, 5), pm.HalfNormal("sigma", 2)
    overall = pm.HalfCauchy("tau", 5 / ((columns - 5) * np.sqrt(rows)) * noise)
    slopes = overall * pm.HalfCauchy("local", 1, shape=columns) * pm.Normal("raw", shape=columns)
    pm.Normal("y", intercept + X @ slopes, noise, observed=y)


def item_response(person, item, y):
    ability, items = pm.Normal("ability", shape=(person.max() + 1,)), (item.max() + 1,)
    slope = pm.LogNormal("discrimination", pm.Normal("mu_a"), pm.HalfNormal("sd_a"), shape=items)
    hardness = pm.Normal(
        "difficulty", pm.Normal("mu_b", 0, 3), pm.HalfNormal("sd_b", 2), shape=items
    )
    pm.Bernoulli("y", logit_p=slope[item] * (ability[person] - hardness[item]), observed=y)


def maximal_logistic(X, subject, item, y):
    def varying(name, level):
        sds, factor = pm.HalfNormal(f"sd_{name}", shape=4), pm.LKJCorr(f"root_{name}", n=4, eta=2)
        return (pm.Normal(f"raw_{name}", shape=(level.max() + 1, 4)) @ factor.T * sds)[level]

    slopes = pm.Normal("beta", 0, 2, shape=4) + varying("subject", subject) + varying("item", item)
    pm.Bernoulli("y", logit_p=(X * slopes).sum(axis=-1), observed=y)


def bym2(x, log_expected, left, right, y):
    line = pm.Normal("beta", shape=2)
    scale, share = pm.HalfNormal("sigma"), pm.Beta("rho", 0.5, 0.5)
    spatial = pm.Flat("phi", shape=len(y), transform=transforms.ZeroSumTransform([-1]))
    pm.Potential("icar", -pt.sum((spatial[left] - spatial[right]) ** 2) / 2)
    effects = scale * pt.sqrt(1 - share) * pm.Normal("theta", shape=len(y))
    effects += scale * pt.sqrt(share / hard_data.icar_variance(left, right)) * spatial
    pm.Poisson("y", pt.exp(log_expected + line[0] + line[1] * x + effects), observed=y)


def hilbert_gp(basis, y):
    def smooth(name, terms):
        height, length = pm.HalfNormal(f"alpha_{name}"), pm.LogNormal(f"length_{name}", -1, 0.7)
        sds = height * pt.sqrt(np.sqrt(2 * np.pi) * length)
        sds *= pt.exp(-(length**2) * hard_data.frequencies(terms) ** 2 / 4)
        weights = sds * pm.Normal(f"raw_{name}", shape=terms)
        return pm.Normal(f"level_{name}") + np.ascontiguousarray(basis[:, :terms]) @ weights

    pm.Normal("y", smooth("mean", 40), pt.exp(smooth("noise", 20)), observed=y)


def student_effects(X, group, y):
    fixed = pm.Normal("intercept", 0, 3) + X @ pm.Normal("beta", 0, 2, shape=2)
    raw = pm.StudentT("raw", nu=1 + pm.Gamma("df", 2, 0.1), shape=(group.max() + 1,))
    pm.Bernoulli("y", logit_p=fixed + (pm.HalfNormal("sd", 2) * raw)[group], observed=y)


def mrp(X, levels, asked, y):
    logits = pm.Normal("intercept", 0, 2) + X @ pm.Normal("beta", shape=2)
    for level, (name, size) in zip(levels, hard_data.BATCHES.items(), strict=True):
        logits += (pm.HalfNormal(f"sd_{name}") * pm.Normal(f"raw_{name}", shape=size))[level]
    pm.Binomial("y", n=asked, logit_p=logits, observed=y)
