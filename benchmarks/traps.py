"""Small posteriors that mislead an engine: several modes, ridges, skew, and no posterior at all.

Each function returns a model and the true `{site: (mean, sd)}`, by quadrature, enumeration or a
closed form in NumPy and SciPy. The truth is None where the posterior is improper.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import ppl
from ppl import distributions as dist

SORTED = {"unlabelled_mixture": "means"}  # sites that are compared up to label switching


def _moments(log_weights, **values):
    weights = special.softmax(np.nan_to_num(log_weights, nan=-np.inf).ravel())
    found = {}
    for name, value in values.items():
        flat = value.reshape(len(weights), *value.shape[log_weights.ndim :])
        mean = weights @ flat
        found[name] = mean, np.sqrt(weights @ (flat - mean) ** 2)
    return found


def _grid(*axes):
    return np.meshgrid(*(np.linspace(*axis) for axis in axes), indexing="ij")


def mirrored_share():
    """Only the mixed pairs are counted, so a share and its complement fit alike."""

    def model():
        share = ppl.sample("share", dist.Beta(2, 2))
        ppl.observe("mixed", dist.Binomial(500, 2 * share * (1 - share)), 130)

    (share,) = _grid((1e-4, 1 - 1e-4, 10_000))
    log_weights = stats.binom.logpmf(130, 500, 2 * share * (1 - share))
    return model, _moments(log_weights + stats.beta.logpdf(share, 2, 2), share=share)


def two_beacons():
    """Two distances fix a place up to a reflection, and the prior favours one side."""
    beacons, distances = np.array([[0.0, 0.0], [3.0, 0.0]]), np.array([3.6, 3.2])

    def model():
        place = ppl.sample("place", dist.Normal(np.array([0.0, 2.0]), 4))
        ppl.observe("d", dist.Normal(jnp.linalg.norm(place - beacons, axis=1), 0.1), distances)

    place = np.stack(_grid((-2, 6, 500), (-6, 6, 800)), axis=-1)
    apart = np.linalg.norm(place[..., None, :] - beacons, axis=-1)
    log_weights = stats.norm.logpdf(distances, apart, 0.1) + stats.norm.logpdf(place, [0, 2], 4)
    return model, _moments(log_weights.sum(-1), place=place)


def distant_roots():
    """A square is measured, so there are narrow modes at ±12, far from the usual starts."""

    def model():
        ppl.observe("square", dist.Normal(ppl.sample("x", dist.Normal(5, 15)) ** 2, 3), 144.0)

    (x,) = _grid((-20, 20, 40_000))
    return model, _moments(stats.norm.logpdf(144, x**2, 3) + stats.norm.logpdf(x, 5, 15), x=x)


def frequency():
    """A sinusoid has many local modes, of which one holds all the mass."""
    rng = np.random.default_rng(0)
    times = rng.uniform(0, 8, 30)
    y = rng.normal(np.sin(4.2 * times), 0.4)

    def model():
        ppl.observe("y", dist.Normal(jnp.sin(ppl.sample("w", dist.Uniform(0, 6)) * times), 0.4), y)

    (w,) = _grid((0, 6, 20_000))
    return model, _moments(stats.norm.logpdf(y, np.sin(np.outer(w, times)), 0.4).sum(1), w=w)


def two_clumps():
    """A Cauchy's location, given two clumps of data."""
    y = np.array([-6.3, -5.8, -6.1, 5.6, 6.0, 6.9])

    def model():
        ppl.observe("y", dist.Cauchy(ppl.sample("loc", dist.Normal(0, 10)), 0.5), y)

    (loc,) = _grid((-30, 30, 20_000))
    log_weights = stats.cauchy.logpdf(y, loc[:, None], 0.5).sum(1) + stats.norm.logpdf(loc, 0, 10)
    return model, _moments(log_weights, loc=loc)


def product():
    """Only a product is identified: two curved ridges, each conditionally conjugate."""

    def model():
        a, b = ppl.sample("a", dist.Normal(0, 2)), ppl.sample("b", dist.Normal(0, 2))
        ppl.observe("y", dist.Normal(a * b, 0.5), 4.0)

    a, b = _grid((-10, 10, 1000), (-10, 10, 1000))
    return model, _moments(stats.norm.logpdf(4, a * b, 0.5) - (a**2 + b**2) / 8, a=a, b=b)


def unlabelled_mixture():
    """Two exchangeable components, whose labels the data cannot fix."""
    rng = np.random.default_rng(0)
    y = rng.normal(rng.choice([-2.0, 2.5], 80))

    def model():
        means = ppl.sample("means", dist.Normal(0, 5).expand((2,)))
        with ppl.plate("row", len(y)):
            component = ppl.sample("component", dist.Categorical(np.array([0.5, 0.5])))
            ppl.observe("y", dist.Normal(means[component], 1), y)

    means = np.stack(_grid((-3.5, -0.5, 120), (1, 4, 120)), axis=-1)
    rows = special.logsumexp(stats.norm.logpdf(y[:, None], means[..., None, :]), axis=-1)
    return model, _moments(rows.sum(-1) - (means**2).sum(-1) / 50, means=means)


def _levels(prior):
    group = np.arange(60) % 6
    y = np.random.default_rng(0).normal(3 + group / 3)

    def model():
        levels = ppl.sample("levels", prior.expand((6,)))
        ppl.observe("y", dist.Normal(ppl.sample("intercept", prior) + levels[group], 1), y)

    return model, np.column_stack([np.eye(6)[group], np.ones(60)]), y


def redundant_intercept():
    """Only the prior tells the intercept from the groups' levels."""
    model, X, y = _levels(dist.Normal(0, 5))
    covariance = np.linalg.inv(X.T @ X + np.eye(7) / 25)
    mean, sd = covariance @ X.T @ y, np.sqrt(np.diag(covariance))
    return model, {"levels": (mean[:6], sd[:6]), "intercept": (mean[6], sd[6])}


def improper_intercept():
    """The same under flat priors, where nothing does."""
    return _levels(dist.Flat())[0], None


def separable():
    """A logistic regression whose slope can grow without bound."""
    x = np.linspace(-1, 1, 20)

    def model():
        ppl.observe("y", dist.Bernoulli(logits=ppl.sample("slope", dist.Flat()) * x), x > 0)

    return model, None


def rare_events():
    """Rates with hardly any counts, whose posteriors are very skewed."""
    counts = np.array([0, 0, 1, 0, 7, 2])

    def model():
        ppl.observe("n", dist.Poisson(ppl.sample("rate", dist.Gamma(0.5, 1).expand((6,)))), counts)

    return model, {"rate": ((0.5 + counts) / 2, np.sqrt(0.5 + counts) / 2)}


def upper_bound():
    """The data bound the latent from below."""
    y = np.random.default_rng(0).uniform(0, 30, 12)

    def model():
        ppl.observe("y", dist.Uniform(0, ppl.sample("top", dist.LogNormal(3, 1))), y)

    (top,) = _grid((y.max(), 400, 100_000))
    log_weights = stats.lognorm.logpdf(top, 1, scale=np.exp(3)) - len(y) * np.log(top)
    return model, _moments(log_weights, top=top)


def arma():
    """An ARMA(1, 1), whose recursion explodes where |theta| > 1."""
    shocks, y = np.random.default_rng(0).normal(size=201), np.zeros(201)
    for t in range(1, 201):
        y[t] = 0.3 + 0.6 * y[t - 1] + shocks[t] + 0.4 * shocks[t - 1]

    def model():
        mu = ppl.sample("mu", dist.Normal(0, 10))
        phi, theta = (ppl.sample(name, dist.Normal(0, 2)) for name in ("phi", "theta"))

        def step(error, pair):
            forecast = mu + phi * pair[0] + theta * error
            return pair[1] - forecast, forecast

        forecasts = jax.lax.scan(step, jnp.zeros(()), (y[:-1], y[1:]))[1]
        ppl.observe("y", dist.Normal(forecasts, ppl.sample("sigma", dist.HalfCauchy(2.5))), y[1:])

    mu, phi, theta, sigma = _grid((-0.4, 1, 30), (0.2, 1, 30), (-0.1, 0.9, 30), (0.7, 1.3, 30))
    error, squares = 0, 0
    for before, now in itertools.pairwise(y):
        error = now - mu[..., :1] - phi[..., :1] * before - theta[..., :1] * error
        squares = squares + error**2
    log_prior = -(mu**2) / 200 - (phi**2 + theta**2) / 8 - np.log1p((sigma / 2.5) ** 2)
    log_weights = log_prior - squares / (2 * sigma**2) - 200 * np.log(sigma)
    return model, _moments(log_weights, mu=mu, phi=phi, theta=theta, sigma=sigma)


def _lattice(coupling):
    bias = np.random.default_rng(0).normal(0, 0.1, 16)

    def agreement(spins):
        square = spins.reshape(*spins.shape[:-1], 4, 4)
        down = (square[..., 1:, :] == square[..., :-1, :]).sum((-1, -2))
        return coupling * (down + (square[..., 1:] == square[..., :-1]).sum((-1, -2)))

    def model():
        ppl.factor("agreement", agreement(ppl.sample("spins", dist.Bernoulli(logits=bias))))

    spins = np.array(list(itertools.product([0, 1], repeat=16)))
    return model, _moments(spins @ bias + agreement(spins), spins=spins)


def warm_lattice():
    """An Ising model with weak couplings."""
    return _lattice(0.3)


def cold_lattice():
    """An Ising model whose spins are nearly all up or all down."""
    return _lattice(2.5)


def gaussian_loops():
    """A normal field on a small torus, where belief propagation understates the variances."""
    left = np.tile(np.arange(9), 2)
    right = np.concatenate(
        [np.roll(np.arange(9).reshape(3, 3), 1, axis).ravel() for axis in (0, 1)]
    )
    y = np.random.default_rng(0).normal(size=9)

    def model():
        field = ppl.sample("field", dist.Normal(y, 2))
        ppl.observe("gaps", dist.Normal(field[left] - field[right], 0.3), np.zeros(18))

    gaps = np.eye(9)[left] - np.eye(9)[right]
    covariance = np.linalg.inv(np.eye(9) / 4 + gaps.T @ gaps / 0.09)
    return model, {"field": (covariance @ y / 4, np.sqrt(np.diag(covariance)))}


CASES = {
    case.__name__: case
    for case in (
        *(mirrored_share, two_beacons, distant_roots, frequency, two_clumps, product),
        *(unlabelled_mixture, redundant_intercept, improper_intercept, separable, rare_events),
        *(upper_bound, arma, warm_lattice, cold_lattice, gaussian_loops),
    )
}
