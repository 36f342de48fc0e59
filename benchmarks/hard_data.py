"""The simulated data of the models in `hard`. Each function takes a NumPy generator."""

import numpy as np
from scipy.special import expit

# The number of levels in each batch of the survey's effects.
BATCHES = {
    "state": 50,
    "region": 5,
    "age": 6,
    "ethnicity": 4,
    "education": 5,
    "male_ethnicity": 8,
    "education_age": 30,
    "state_ethnicity": 200,
}


def stochastic_volatility(rng, days=1000):
    path = np.convolve(rng.normal(0, 0.18, days), 0.97 ** np.arange(days))[:days]
    return {"y": rng.normal(0, np.exp(path / 2 - 0.25))}


def horseshoe_linear(rng, rows=80, columns=200):
    """Neighbouring columns have a correlation of a half, and six columns matter."""
    X = rng.normal(size=(rows, columns))
    for column in range(1, columns):
        X[:, column] = 0.5 * X[:, column - 1] + np.sqrt(0.75) * X[:, column]
    relevant = X[:, rng.permutation(columns)[:6]]
    return {"X": X, "y": rng.normal(1 + relevant @ [2, -1.5, 1, -1, 0.6, 0.4])}


def item_response(rng, people=400, items=20):
    margin = rng.normal(size=(people, 1)) - rng.normal(0.2, 1.2, items)
    correct = rng.binomial(1, expit(rng.lognormal(0.1, 0.35, items) * margin))
    person, item = np.indices(correct.shape).reshape(2, -1)
    return {"person": person, "item": item, "y": correct.ravel()}


def maximal_logistic(rng, subjects=60, items=40):
    """A Latin square of four conditions. Some of the correlated slopes hardly vary."""

    def slopes(count, sds):
        return (rng.normal(size=(count, 4)) + rng.normal(size=(count, 1))) * sds / np.sqrt(2)

    subject, item = np.indices((subjects, items)).reshape(2, -1)
    first, second = (subject + item) % 2 - 0.5, (subject + item) // 2 % 2 - 0.5
    X = np.stack([np.ones(len(item)), first, second, first * second], axis=-1)
    varying = slopes(subjects, [1.2, 0.8, 0.3, 0.05])[subject]
    varying += slopes(items, [0.8, 0.4, 0.05, 0.05])[item]
    logits = X @ [0.8, 0.6, -0.4, 0.3] + np.sum(X * varying, axis=-1)
    return {"X": X, "subject": subject, "item": item, "y": rng.binomial(1, expit(logits))}


def _icar_root(left, right):
    """A square root of the covariance of an intrinsic autoregression on a connected map."""
    adjacent = np.zeros((1 + max(left.max(), right.max()),) * 2)
    adjacent[left, right] = adjacent[right, left] = 1
    precisions, directions = np.linalg.eigh(np.diag(adjacent.sum(1)) - adjacent)
    return directions[:, 1:] / np.sqrt(precisions[1:])


def icar_variance(left, right):
    """The geometric mean of the areas' variances, by which BYM2 scales its spatial part."""
    return np.exp(np.mean(np.log(np.sum(_icar_root(left, right) ** 2, axis=1))))


def bym2(rng, side=24):
    """Counts on a square lattice, in which four fifths of the log risk's variance is spatial."""
    places = np.indices((side, side)).reshape(2, -1, 1)
    left, right = np.nonzero(np.triu(np.abs(places - places.swapaxes(1, 2)).sum(0) == 1))
    root = _icar_root(left, right)
    x, own, shocks = rng.normal(size=(3, side**2))
    # A lattice's eigenvectors are not unique, but the Cholesky factor is.
    spatial = np.linalg.cholesky(root @ root.T + 1) @ shocks
    spatial = (spatial - spatial.mean()) / np.sqrt(icar_variance(left, right))
    log_expected = rng.normal(2, 0.8, side**2)
    log_risk = 0.2 * x + 0.6 * (np.sqrt(0.8) * spatial + np.sqrt(0.2) * own)
    y = rng.poisson(np.exp(log_expected + log_risk))
    return {"x": x, "log_expected": log_expected, "left": left, "right": right, "y": y}


def frequencies(count):
    """Those of the sines that vanish at -1.5 and 1.5."""
    return np.arange(1, count + 1) * np.pi / 3


def hilbert_gp(rng, rows=200):
    x = rng.uniform(-1, 1, rows)
    curve = 0.5 - 2.4 * np.exp(-40 * (x + 0.3) ** 2) + 0.8 * np.exp(-30 * (x - 0.1) ** 2)
    basis = np.sin(np.outer(x + 1.5, frequencies(40))) / np.sqrt(1.5)
    return {"basis": basis, "y": rng.normal(curve, 0.08 + 0.5 * np.exp(-5 * x**2))}


def student_effects(rng, groups=600):
    group = np.repeat(np.arange(groups), 1 + np.arange(groups) % 4)
    is_treated = rng.random(groups) < 0.5
    X = np.stack([rng.normal(size=len(group)), is_treated[group]], axis=-1)
    logits = X @ [0.7, 0.5] - 0.8 + 1.2 * rng.standard_t(4, groups)[group]
    return {"X": X, "group": group, "y": rng.binomial(1, expit(logits))}


def mrp(rng, respondents=5000):
    """Respondents fall unevenly into the cells of a table, and the empty cells are left out."""
    shares = np.ones(())
    for size in 50, 6, 4, 5, 2:
        shares = np.multiply.outer(shares, rng.dirichlet([3] * size))
    table = rng.multinomial(respondents, shares.ravel()).reshape(shares.shape)
    state, age, ethnicity, education, male = cells = np.nonzero(table)
    main = state, state // 10, age, ethnicity, education
    levels = np.stack([*main, male * 4 + ethnicity, education * 6 + age, state * 4 + ethnicity])
    X = np.stack([male - 0.5, rng.normal(size=50)[state]], axis=-1)
    logits = X @ [0.3, 0.25] - 0.2
    sds = 0.3, 0.2, 0.25, 0.6, 0.3, 0.1, 0.05, 0.15
    for level, size, sd in zip(levels, BATCHES.values(), sds, strict=True):
        logits += rng.normal(0, sd, size)[level]
    asked = table[cells]
    return {"X": X, "levels": levels, "asked": asked, "y": rng.binomial(asked, expit(logits))}
