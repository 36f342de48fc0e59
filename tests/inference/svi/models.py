"""Models whose posteriors are known in closed form."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.scipy.stats import norm
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.inference import guides

positive = dist.constraints.positive


def regression(X, y, batch=None):
    beta = ppl.sample("beta", dist.Normal(0, 2).expand(X.shape[1]))
    with ppl.plate("row", len(y), batch_size=batch) as rows:
        ppl.observe("y", dist.Normal(X[rows] @ beta, 1), y[rows])


def diagonal_guide(X, y, batch=None):
    size = X.shape[1]
    loc, scale = ppl.param("loc", np.zeros(size)), ppl.param("scale", np.ones(size), positive)
    ppl.sample("beta", dist.Normal(loc, scale))


class Cholesky(guides.Guide):
    """A full-rank normal as a user would write it, from public names alone."""

    def init(self, start):
        below = jnp.zeros((start.dimension, start.dimension))
        return {"loc": start.loc, "log_scale": jnp.log(start.scale), "below": below}

    def factor(self, params):
        unit = jnp.tril(params["below"], -1) + jnp.eye(len(params["loc"]))
        return jnp.exp(params["log_scale"])[:, None] * unit

    def sample(self, params, noise):
        return params["loc"] + self.factor(params) @ noise

    def log_prob(self, params, x):
        noise = solve_triangular(self.factor(params), x - params["loc"], lower=True)
        return norm.logpdf(noise).sum() - params["log_scale"].sum()


def regression_data(seed=0, rows=40):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 3)) + rng.normal(size=(rows, 1))
    return {"X": X, "y": X @ [1.0, -2.0, 0.5] + rng.normal(size=rows)}


def regression_truth(X, y):
    """The posterior's mean and precision, and the log evidence."""
    precision = X.T @ X + np.eye(X.shape[1]) / 4
    mean = np.linalg.solve(precision, X.T @ y)
    joint = stats.norm(0, 2).logpdf(mean).sum() + stats.norm(X @ mean, 1).logpdf(y).sum()
    return mean, precision, joint + np.linalg.slogdet(2 * np.pi * np.linalg.inv(precision))[1] / 2


def mean_field_gap(precision):
    """How far the best mean field's ELBO lies below the log evidence."""
    return (np.log(np.diag(precision)).sum() - np.linalg.slogdet(precision)[1]) / 2


def noisy_rows(y, batch=None):
    """z | mean, y is Normal((mean + y) / 2, sqrt(1 / 2))."""
    mean = ppl.sample("mean", dist.Normal(0, 10))
    with ppl.plate("row", len(y), batch_size=batch) as rows:
        ppl.observe("y", dist.Normal(ppl.sample("z", dist.Normal(mean, 1)), 1), y[rows])


def noisy_rows_means(y):
    mean = y.sum() / 2 / (len(y) / 2 + 1 / 100)
    return mean, (mean + y) / 2


def location_scale(y):
    mean = ppl.sample("mean", dist.Flat())
    ppl.observe("y", dist.Normal(mean, ppl.sample("sigma", dist.Flat(positive))), y)


def centred_schools():
    mean, spread = ppl.sample("mean", dist.Normal(0, 5)), ppl.sample("spread", dist.HalfCauchy(5))
    with ppl.plate("school", 8):
        effect = ppl.sample("effect", dist.Normal(mean, spread))
        errors = np.array([15, 10, 16, 11, 9, 11, 10, 18.0])
        ppl.observe("y", dist.Normal(effect, errors), np.array([28, 8, -3, 7, -1, 1, 18, 12.0]))


def mixture(y):
    weight = ppl.sample("weight", dist.Beta(2, 2))
    with ppl.plate("row", len(y)):
        z = ppl.sample("z", dist.Bernoulli(weight))
        ppl.observe("y", dist.Normal(jnp.where(z == 1, 10.0, -10.0), 1), y)
