"""`compare` scores all the rows, each given the others, under the posterior."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import ppl
from ppl import distributions as dist
from ppl.inference import guides, laplace, svi, vbem
from ppl.results.posteriors.kinds import Draws
from ppl.results.scoring import loo
from ppl.results.scoring.likelihood import log_likelihood
from ppl.tracing.data import parts
from tests.results.fits import fit_at, fit_of

RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(60), RNG.normal(0.5, 1, 60)])
LINE = {"x": X, "y": RNG.normal(X @ [1.0, -0.5])}


def regression(x, y):
    w = ppl.sample("w", dist.Normal(np.zeros(2), 1))
    with ppl.plate("row", len(y), batch_size=len(y) // 2) as rows:
        ppl.observe("y", dist.Normal(x[rows] @ w, 1), y[rows])


def posterior(x, y):
    covariance = np.linalg.inv(np.eye(2) + x.T @ x)
    return covariance @ x.T @ y, covariance


def exact_elpd(x, y):
    mean, covariance = posterior(x, y)
    leverage = ((x @ covariance) * x).sum(1)
    return stats.norm.logpdf((y - x @ mean) / (1 - leverage), 0, (1 - leverage) ** -0.5).sum()


def sticky_fit(data, draws=500):
    """Exact draws, of which some repeat the one before, as Metropolis's do."""
    rng = np.random.default_rng(1)
    w = rng.multivariate_normal(*posterior(**data), (4, draws))
    latest = np.maximum.accumulate(np.arange(draws) * (rng.random(draws) < 0.6))
    return fit_of(regression, data, Draws({"w": w[:, latest]}))


@pytest.mark.parametrize("entries", [2**22, 3000])
def test_it_equals_arviz_however_the_work_is_divided(monkeypatch, entries):
    import arviz

    monkeypatch.setattr(loo, "_HELD_ENTRIES", 2 * entries)
    monkeypatch.setattr(loo, "_CHUNK_ENTRIES", entries)
    fit = sticky_fit({"x": np.vstack([X, [1, 4]]), "y": np.append(LINE["y"], 1)})
    table, expected = ppl.compare({"fit": fit}), arviz.loo(fit.to_arviz())
    # ArviZ 1 rounds the tail's length down, and counts the weights that tie with its cutoff.
    is_old = hasattr(expected, "elpd_loo")
    figures = (expected.elpd_loo, expected.p_loo) if is_old else (expected.elpd, expected.p)
    se = expected.se if is_old else expected.se * np.sqrt(60 / 61)  # its variance divides by n - 1
    found = [table[column][0] for column in ("elpd", "p_loo", "se")]
    assert found == pytest.approx([*figures, se], abs=1e-5 if is_old else 0.01)


def test_memory_is_far_below_that_of_all_the_terms(monkeypatch):
    monkeypatch.setattr(loo, "_HELD_ENTRIES", 2**18)
    monkeypatch.setattr(loo, "_CHUNK_ENTRIES", 2**17)
    x = RNG.normal(size=(4000, 2))
    data = {"x": x, "y": RNG.normal(x[:, 0])}
    fit = sticky_fit(data)
    tracemalloc.start()
    table = ppl.compare({"fit": fit})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 2000 * 4000 / 4
    assert table["elpd"][0] == pytest.approx(exact_elpd(**data), abs=0.4)


TIMES = np.linspace(0, 3, 7)
LOW_RANK = RNG.normal(size=(7, 2))
KERNEL = np.exp(-((TIMES[:, None] - TIMES) ** 2) / 2) + 0.25 * np.eye(7)
NORMAL, FACTOR = stats.multivariate_normal, np.linalg.cholesky(KERNEL)
# For each distribution, its covariance and the density of some entries given their part of that.
JOINTS = {
    "process": (
        lambda m: dist.GaussianProcess(dist.kernels.SquaredExponential(), TIMES, mean=m, noise=0.5),
        KERNEL,
        lambda y, cov: NORMAL.logpdf(y - 1, cov=cov),
    ),
    "precision": (
        lambda m: dist.MultivariateNormal(m, precision_matrix=np.linalg.inv(KERNEL)),
        KERNEL,
        lambda y, cov: NORMAL.logpdf(y - 1, cov=cov),
    ),
    "low rank": (
        lambda m: dist.LowRankMultivariateNormal(m, LOW_RANK, 1 + TIMES),
        LOW_RANK @ LOW_RANK.T + np.diag(1 + TIMES),
        lambda y, cov: NORMAL.logpdf(y - 1, cov=cov),
    ),
    "student": (
        lambda m: dist.MultivariateStudentT(3, m, FACTOR),
        KERNEL,
        lambda y, cov: stats.multivariate_t.logpdf(y - 1, shape=cov, df=3),
    ),
    "log-normal": (
        lambda m: dist.Transformed(dist.MultivariateNormal(m, KERNEL), dist.bijectors.Exp()),
        KERNEL,
        lambda y, cov: NORMAL.logpdf(np.log(y) - 1, cov=cov) - np.log(y).sum(),
    ),
    "independent": (
        lambda m: dist.Normal(m * np.ones(7), 1).independent(1),
        np.eye(7),
        lambda y, cov: NORMAL.logpdf(y - 1, cov=cov),
    ),
    "mixture": (
        lambda m: dist.Mixture(
            dist.Categorical([0.5, 0.5]), dist.MultivariateNormal(jnp.array([[0], [m]]), KERNEL)
        ),
        KERNEL,
        lambda y, cov: special.logsumexp(NORMAL.logpdf([y, y - 1], cov=cov), b=0.5),
    ),
}


@pytest.mark.parametrize("present", [np.ones(7, bool), np.arange(7) != 2])
@pytest.mark.parametrize("kind", JOINTS)
def test_rows_inside_one_event_are_each_scored_given_the_others(kind, present):
    make, covariance, log_density = JOINTS[kind]
    y = np.exp(np.sin(3 * TIMES))

    def model(y):
        ppl.observe("y", make(ppl.sample("m", dist.Normal(0, 1))), y, mask=present)

    def of(rows):
        return log_density(y[rows], covariance[np.ix_(rows, rows)])

    expected = [of(present) - of(present & (np.arange(7) != i)) for i in range(7)]
    terms = log_likelihood(fit_at(model, {"y": y}, m=1.0), None, 0, by_row=True)["y"]
    np.testing.assert_allclose(terms[0, 0], expected, atol=1e-9)


def test_a_joint_normal_is_comparable_with_the_same_model_in_rows():
    def joint(x, y):
        ppl.sample("unused", dist.Normal(0, 1))
        ppl.observe("y", dist.MultivariateNormal(0, x @ x.T + np.eye(len(y))), y)

    fits = {"joint": fit_of(joint, LINE, Draws({"unused": RNG.normal(size=(2, 50))}))}
    table = ppl.compare(fits | {"rows": sticky_fit(LINE)})
    assert "60 observations" in str(table)
    assert table["elpd"][table.index.index("joint")] == pytest.approx(exact_elpd(**LINE))
    assert table["elpd_diff"][1] < 0.3


def too_wide(x, y):
    loc = ppl.param("loc", np.zeros(2))
    ppl.sample("w", dist.Normal(loc, 0.25))


@pytest.mark.long
def test_an_approximation_is_corrected_also_after_loading(tmp_path):
    with pytest.warns(ppl.ConvergenceWarning):
        fit = svi.fit(regression, too_wide, LINE, seed=0)
    fit.save(tmp_path / "fit")
    with pytest.warns(ppl.ConvergenceWarning, match="^The fit 'live' has not converged"):
        table = ppl.compare({"live": fit, "loaded": ppl.load(tmp_path / "fit", regression)})
    # Left as it is, a guide of twice the posterior's sds loses about 6.
    assert table["elpd"] == pytest.approx(exact_elpd(**LINE), abs=0.4)
    assert table["elpd_diff"] == pytest.approx(0, abs=1e-9)


def test_an_approximation_that_is_too_far_off_is_named():
    x = RNG.normal(size=(100, 1)) + 0.05 * RNG.normal(size=(100, 20))

    def collinear(y):
        ppl.observe("y", dist.Normal(x @ ppl.sample("w", dist.Normal(np.zeros(20), 10)), 1), y)

    with pytest.warns(ppl.ConvergenceWarning):
        fit = svi.fit(collinear, guides.MeanField(), RNG.normal(x[:, 0]), seed=0)
    with pytest.warns(ppl.ConvergenceWarning, match="'fit', an approximation that is scored"):
        ppl.compare({"fit": fit})


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(parts, "_ROWS", 200)
    x = RNG.normal(size=(601, 2))
    return {"x": x, "y": RNG.normal(x[:, 0])}


def batches(data):
    return [{name: x[i : i + 70] for name, x in data.items()} for i in range(0, 601, 70)]


@pytest.mark.long
def test_data_read_in_parts_are_scored_whole_and_in_order(small_parts, tmp_path):
    data, pieces = small_parts, batches(small_parts)
    for name, array in data.items():
        np.save(tmp_path / name, array)
    mapped = {name: np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in data}
    fits = {
        "memory": laplace.fit(regression, data, seed=0),
        "stream": vbem.fit(regression, ppl.Stream(pieces, 601), seed=0),
        "file": vbem.fit(regression, mapped, seed=0),
    }
    table = ppl.compare(fits)
    assert "601 observations" in str(table)
    assert table["elpd"] == pytest.approx(exact_elpd(**data), abs=0.3)
    assert table["diff_se"].max() < 0.2

    fits["stream"].save(tmp_path / "fit")
    with pytest.raises(ppl.DataError, match="read 601 rows in parts, and a stored fit keeps only"):
        ppl.compare({"loaded": ppl.load(tmp_path / "fit", regression)})
    pieces[-1] = {"x": pieces[-1]["x"], "y": pieces[-1]["y"] + 1}
    with pytest.raises(ppl.DataError, match="other rows than the fitted ones"):
        ppl.compare({"stream": fits["stream"]})
