"""A statistic across rows is refused on new data; what only looks like one is not."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.distributions import kernels
from ppl.inference import exact, laplace, optimize

X = np.array([3.0, 1.0, 4.0, 9.0, 5.0, 2.0, 6.0, 4.0])
NEW = [np.array([4.0]), np.array([5.0, 2.0, 6.0]), X + 1]


def slope_on(feature):
    def model(x, y=None):
        slope = ppl.sample("slope", dist.Normal(0, 100))
        mean = ppl.deterministic("mean", slope * feature(x))
        with ppl.plate("row", len(x)):
            ppl.observe("y", dist.Normal(mean, 1), y)

    return exact.fit(model, {"x": X, "y": 2 * X})


def used(fit, data):
    """The feature that the prediction multiplied the slope by."""
    draws = fit.predict(data, draws=1, seed=0)
    return draws["mean"][0] / draws["slope"][0]


STATISTICS = {
    "mean": lambda x: x - x.mean(),
    "sd": lambda x: x / (1 + np.std(x)),
    "jax": lambda x: x - jnp.mean(x),
    "maximum": lambda x: x / x.max(),
    "plain array": lambda x: x - float(np.asarray(x).min()),
    "unique": lambda x: np.unique(x, return_inverse=True)[1],
    "factorize": lambda x: pd.factorize(np.asarray(x))[0],
    "knot": lambda x: np.maximum(x - np.quantile(x, 0.3), 0),
    "ranks": lambda x: stats.rankdata(x),
    "share": lambda x: x / x.sum(),
    "since the first": lambda x: x - x[0],
    "in a series": lambda x: np.cumsum(x - x.mean()),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_a_statistic_is_refused(name):
    fit = slope_on(STATISTICS[name])
    for x in NEW[:2]:
        with pytest.raises(ppl.DataError, match=r"ppl\.constant"):
            fit.predict({"x": x})


FEATURES = {
    "length": lambda x: x / len(x),
    "sum of a row": lambda x: np.column_stack([x, x**2]).sum(1),
    "lag": lambda x: np.r_[0, x[:-1]],
    "lag that repeats the first": lambda x: np.r_[x[0], x[:-1]],
    "roll": lambda x: np.roll(x, 1),
    "running sum": lambda x: jnp.cumsum(x),
    "sum to come": lambda x: np.cumsum(x[::-1])[::-1],
    "running maximum": np.maximum.accumulate,
    "difference": lambda x: np.diff(x, prepend=0),
    "window": lambda x: np.convolve(np.pad(x, 1), np.ones(3), "valid"),
    "time": lambda x: np.linspace(1, 2, len(x)),
    "mask": lambda x: np.nan_to_num(x) if np.isnan(x).any() else x,
}


@pytest.mark.parametrize("name", FEATURES)
def test_features_of_a_row_or_a_series_are_computed_afresh(name):
    fit = slope_on(FEATURES[name])
    for x in NEW[:2]:
        np.testing.assert_allclose(used(fit, {"x": x}), FEATURES[name](x), rtol=1e-6)


def test_the_advice_works():
    fit = slope_on(lambda x: x - ppl.constant("centre", x.mean()))
    np.testing.assert_allclose(used(fit, {"x": NEW[1]}), NEW[1] - X.mean())
    fit = slope_on(lambda x: np.searchsorted(ppl.constant("sorted", np.sort(x)), x))
    np.testing.assert_allclose(used(fit, {"x": NEW[1]}), [5, 1, 6])


def test_a_statistic_that_keeps_its_value_passes():
    fit = slope_on(lambda x: (x - x.mean()) / x.std(ddof=1))
    np.testing.assert_allclose(used(fit, {"x": X[::-1]}), stats.zscore(X, ddof=1)[::-1])
    np.testing.assert_allclose(used(slope_on(lambda x: x / x.max()), {"x": [9, 3]}), [1, 1 / 3])


@pytest.mark.parametrize("xp", [np, jnp])
def test_the_error_shows_the_line_of_the_statistic(xp):
    def model(x, y):
        slope = ppl.sample("slope", dist.Normal(0, 100))
        doubled = 2 * x
        centre = xp.mean(doubled)
        ppl.observe("y", dist.Normal(slope * (doubled - centre), 1), y)

    fit, new = exact.fit(model, (X, X)), (NEW[1], NEW[1])
    for call in (fit.predict, fit.log_likelihood, lambda data: fit.sample(5, data)):
        with pytest.raises(ppl.DataError, match=r"centre = xp\.mean\(doubled\)") as caught:
            call(new)
        assert "doubled = " not in str(caught.value)


def test_a_prior_may_be_set_from_the_data():
    def model(x, y=None):
        slope = ppl.sample("slope", dist.Normal(0, 100 / (1 + x.std())))
        with ppl.plate("row", len(x)):
            ppl.observe("y", dist.Normal(ppl.deterministic("mean", slope * x), 1), y)

    np.testing.assert_allclose(used(exact.fit(model, (X, X)), {"x": NEW[1]}), NEW[1])


def test_an_observed_summary_is_that_of_the_new_rows():
    def model(y):
        mean = ppl.sample("mean", dist.Normal(0, 100))
        ppl.observe("average", dist.Normal(mean, len(y) ** -0.5), y.mean())

    fit = exact.fit(model, X)
    near, far = (fit.log_likelihood(X[:3] + shift)["average"].mean() for shift in (1, 9))
    assert near > -2 and far < -50


@pytest.mark.parametrize("size", ["argument", "fixed"])
def test_models_that_are_told_their_size(size):
    def model(x, y=None, N=8, centred=True):
        slope = ppl.sample("slope", dist.Normal(0, 100))
        with ppl.plate("row", N if size == "argument" else 8):
            feature = x - x.mean() if centred else np.cumsum(x) + np.roll(x, 0)
            ppl.observe("y", dist.Normal(slope * feature, 1), y)

    new = {"x": NEW[1], "N": 3} if size == "argument" else {"x": X + 1}
    with pytest.raises(ppl.DataError, match=r"ppl\.constant"):
        exact.fit(model, {"x": X, "y": X, "N": 8}).predict(new)
    fit = exact.fit(model, {"x": X, "y": X, "N": 8, "centred": False})
    assert fit.predict(new, draws=2)["y"].shape == (2, len(new["x"]))


@pytest.mark.long
def test_statistics_in_loops_kernels_and_groups():
    def looped(x, y):
        slope = ppl.sample("slope", dist.Normal(0, 100))

        def step(_, row):
            return None, ppl.observe("y", dist.Normal(slope * (row[0] - jnp.mean(x)), 1), row[1])

        ppl.scan(step, None, (x, y))

    def process(x, y):
        level = ppl.param("level", 0.0)
        prior = dist.GaussianProcess(kernels.SquaredExponential(1.0), x / x.max(), noise=1.0)
        ppl.observe("y", prior, y - level)

    def within(x, y, g):
        means = np.bincount(g.codes, x) / np.bincount(g.codes)
        ppl.observe("y", dist.Normal(ppl.sample("b", dist.Normal(0, 9)) * means[g.codes], 1), y)

    for model, more, new in [
        (looped, (), ()),
        (process, (), ()),
        (within, (list("ab") * 4,), (list("aba"),)),
    ]:
        with pytest.raises(ppl.DataError, match=r"ppl\.constant"):
            optimize.fit(model, (X, X, *more)).predict((NEW[1], NEW[1], *new))


@pytest.mark.long
@pytest.mark.parametrize("by", ["label", "input"])
@pytest.mark.parametrize("centred", [False, True])
def test_codes_of_np_unique_may_follow_labels_or_inputs(by, centred):
    def model(x, y=None):
        values, codes = np.unique(x, return_inverse=True)
        if by == "label":
            with ppl.plate("value", values):
                level = ppl.sample("level", dist.Normal(0, 100))
        else:
            kernel = kernels.SquaredExponential(0.5) * 1e4
            level = ppl.sample("level", dist.GaussianProcess(kernel, values))
        with ppl.plate("row", len(x)):
            ppl.observe("y", dist.Normal(level[codes] + centred * x.mean(), 0.01), y)

    fit = laplace.fit(model, (X, 2 * X), seed=0)
    if centred:
        with pytest.raises(ppl.DataError, match=r"ppl\.constant"):
            fit.predict({"x": NEW[1]})
    else:
        np.testing.assert_allclose(fit.predict({"x": NEW[1]})["y"].mean(0), 2 * NEW[1], atol=0.05)


def test_other_ids_do_not_take_the_places_of_the_fitted_ones():
    def model(g, y=None):
        level = ppl.sample("level", dist.Normal(np.zeros(2), 100))
        ppl.observe("y", dist.Normal(level[np.unique(g, return_inverse=True)[1]], 1), y)

    with pytest.raises(ppl.DataError, match=r"ppl\.Groups"):
        exact.fit(model, ([7, 7, 9, 9], X[:4])).predict({"g": [7, 8]})


def test_a_statistic_that_new_data_leave_undefined_is_named_as_the_cause():
    def model(x, y=None):
        slope = ppl.sample("slope", dist.Normal(0, 10 * y.std()))
        ppl.observe("y", dist.Normal(slope * x, 1), y)

    for fit in (slope_on(lambda x: stats.zscore(x)), exact.fit(model, (X, 2 * X))):
        with pytest.raises(ppl.DataError, match=r"ppl\.constant"):
            fit.predict({"x": [5.0]})


@pytest.mark.parametrize("axis", [0, 1])
def test_a_mean_of_latent_effects_is_a_statistic_only_across_rows(axis):
    def model(x, y=None):
        effects = x[:, None] * ppl.sample("slopes", dist.Normal(np.zeros(2), 10))
        centred = effects - effects.mean(axis, keepdims=True)
        ppl.observe("y", dist.Normal(centred[:, 0], 1), y)

    fit = exact.fit(model, (X, X))
    assert fit.predict({"x": X[::-1]}, draws=2)["y"].shape == (2, 8)
    if axis == 0:
        with pytest.raises(ppl.DataError, match=r"effects\.mean\(axis"):
            fit.predict({"x": NEW[1]})
    else:
        assert fit.predict({"x": NEW[1]}, draws=2)["y"].shape == (2, 3)
