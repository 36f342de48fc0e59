"""Fields and series in models as users write them, against posteriors found by quadrature."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special, stats
from scipy.sparse import csgraph

import ppl
from ppl import distributions as dist
from ppl.errors import DataWarning
from ppl.inference import mcmc
from tests.distributions import covariances

pytestmark = pytest.mark.long

SIZE, NOISE = 20, 0.3
EDGES = np.vstack([covariances.lattice(4), [[16, 17], [17, 18]]])  # two parts, and an island
LAPLACIAN = csgraph.laplacian(sparse.csr_array(covariances.adjacency(EDGES, SIZE)))
GRID = np.linspace(0, 1, 101)[1:-1]

# The data that describe each field, its prior given a parameter in (0, 1), and its covariance.
FIELDS = {
    "ICAR": (
        pd.DataFrame(EDGES, columns=["first", "second"]),
        lambda edges, x: dist.ICAR(edges, SIZE, 0.5 + x),
        lambda x: (0.5 + x) ** 2 * covariances.icar(EDGES, SIZE),
    ),
    "CAR": (
        EDGES.tolist(),
        lambda edges, x: dist.CAR(edges, SIZE, 1.0, x),
        lambda x: covariances.car(EDGES, SIZE, x),
    ),
    "BYM2": (
        EDGES,
        lambda edges, x: dist.BYM2(edges, SIZE, 1.0, x),
        lambda x: covariances.bym2(EDGES, SIZE, x),
    ),
    "GaussianField": (
        LAPLACIAN,
        lambda matrix, x: dist.GaussianField([(x, matrix), (1 - x, sparse.eye_array(SIZE))]),
        lambda x: np.linalg.inv(x * LAPLACIAN.toarray() + (1 - x) * np.eye(SIZE)),
    ),
    "Autoregressive": (
        -0.3,
        lambda second, x: dist.Autoregressive([x, second], 1.0, SIZE),
        lambda x: covariances.autoregressive([x, -0.3], SIZE),
    ),
}


def posterior_weights(log_likelihood):
    return special.softmax([log_likelihood(x) + stats.beta(2, 2).logpdf(x) for x in GRID])


def assert_mean(draws, expected):
    batches = draws.reshape(40, -1, *np.shape(expected)).mean(1)
    assert np.all(np.abs(batches.mean(0) - expected) < 4.5 * stats.sem(batches))


@pytest.mark.parametrize("name", FIELDS)
def test_a_latent_field_is_fitted_saved_and_predicted_from(name, tmp_path):
    structure, prior, covariance = FIELDS[name]

    def model(structure, y=None):
        field = ppl.sample("field", prior(structure, ppl.sample("x", dist.Beta(2, 2))))
        with ppl.plate("area", SIZE):
            ppl.observe("y", dist.Normal(field, NOISE), y)

    def marginal(x):
        return stats.multivariate_normal(cov=covariance(x) + NOISE**2 * np.eye(SIZE))

    y = marginal(0.6).rvs(random_state=0)
    data = {"structure": structure, "y": y}
    fit = mcmc.fit(model, data, seed=0)
    weights = posterior_weights(lambda x: marginal(x).logpdf(y))
    means = [y - NOISE**2 * np.linalg.solve(marginal(x).cov, y) for x in GRID]
    assert_mean(fit.draws["x"], weights @ GRID)
    assert_mean(fit.draws["field"], weights @ means)
    fit.save(tmp_path / "fit.npz")
    again = data if sparse.issparse(structure) else None  # a file does not keep a sparse matrix
    predicted = ppl.load(tmp_path / "fit.npz", model, data=again).predict(seed=0)
    assert_mean(predicted["y"], weights @ means)


def test_an_observed_autoregression_with_gaps_is_fitted_and_forecast():
    def model(y):
        x = ppl.sample("x", dist.Beta(2, 2))
        ppl.observe("y", dist.Autoregressive(jnp.array([x, -0.3]), 1.0, len(y), loc=5), y)

    y = 5 + stats.multivariate_normal(cov=FIELDS["Autoregressive"][2](0.8)).rvs(random_state=0)
    y[[7, -1]] = np.nan
    longer = np.append(y, [np.nan, np.nan])
    seen, matrices = ~np.isnan(longer), {x: covariances.autoregressive([x, -0.3], 22) for x in GRID}
    laws = {x: stats.multivariate_normal(cov=c[seen][:, seen]) for x, c in matrices.items()}
    weights = posterior_weights(lambda x: laws[x].logpdf(longer[seen] - 5))
    means = [
        5 + c[:, seen] @ np.linalg.solve(laws[x].cov, longer[seen] - 5) for x, c in matrices.items()
    ]
    with pytest.warns(DataWarning, match="Missing values"):
        fit = mcmc.fit(model, {"y": y}, seed=0)
    assert_mean(fit.draws["x"], weights @ GRID)
    assert_mean(fit.predict({"y": longer}, seed=0)["y"][..., ~seen], (weights @ means)[~seen])


def test_a_latent_autoregression_is_forecast_from_its_fitted_states():
    def model(y):
        level = ppl.sample("level", dist.Autoregressive([1.1, -0.3], 1.0, len(y)))
        with ppl.plate("time", len(y)):
            ppl.observe("y", dist.Normal(level, NOISE), y)

    covariance = covariances.autoregressive([1.1, -0.3], 13) + NOISE**2 * np.eye(13)
    y = np.linspace(0, 4, 10)
    fit = mcmc.fit(model, {"y": y}, seed=0)
    forecast = fit.predict({"y": np.append(y, np.full(3, np.nan))}, seed=0)["y"][..., 10:]
    assert_mean(forecast, covariance[10:, :10] @ np.linalg.solve(covariance[:10, :10], y))
