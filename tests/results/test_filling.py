"""Forecasts, filled values and paired draws."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import ppl
from ppl import distributions as dist
from ppl.inference import exact, laplace, mcmc, optimize
from tests.tracing.test_gaps import conditioned

pytestmark = pytest.mark.filterwarnings("ignore:Missing values")
NAN = np.nan
DRAWS = 4000
Y = np.array([9.1, 10.4, NAN, 10.9, 11.3, 10.6])


def assert_moments(draws, mean, sd):
    assert (np.abs(draws.mean(0) - mean) <= 4.5 * sd / len(draws) ** 0.5).all()
    assert (np.abs(draws.std(0) - sd) <= 5 * sd / (2 * len(draws)) ** 0.5).all()


def level_by_scan(y):
    def step(before, now):
        level = ppl.sample("level", dist.Normal(before, 0.5))
        ppl.observe("y", dist.Normal(level, 1), now)
        return level, None

    ppl.scan(step, jnp.asarray(10.0), y)


def level_by_chain(y):
    walk = dist.MarkovChain(dist.Normal(10, 0.5), lambda x: dist.Normal(x, 0.5), len(y))
    ppl.observe("y", dist.Normal(ppl.sample("level", walk), 1), y)


def level_by_cumsum(y):
    with ppl.plate("time", len(y)):
        level = 10 + jnp.cumsum(ppl.sample("shock", dist.Normal(0, 0.5)))
        ppl.observe("y", dist.Normal(level, 1), y)


def level_by_own_plate(y):
    first = ppl.sample("first", dist.Normal(10, 0.5))
    with ppl.plate("step", len(y) - 1):
        shocks = ppl.sample("shock", dist.Normal(0, 0.5))
    with ppl.plate("time", len(y)):
        ppl.observe("y", dist.Normal(first + jnp.r_[0, jnp.cumsum(shocks)], 1), y)


@pytest.mark.long
def test_shocks_in_a_plate_of_their_own_belong_to_the_series():
    fit, y = exact.fit(level_by_own_plate, {"y": Y}), np.r_[Y, NAN]
    drawn = fit.predict({"y": y}, draws=DRAWS, seed=0)["y"]
    assert_moments(drawn[:, np.isnan(y)], *kalman(level_by_own_plate, y))
    other = fit.predict({"y": np.full(6, 60.0)}, draws=DRAWS, seed=0)
    assert_moments(other["shock"][:, -1], 0, 0.5)


def ar_by_scan(y):
    drift = ppl.sample("drift", dist.Normal(0, 1e-4))
    ppl.scan(lambda x, now: (ppl.observe("y", dist.Normal(drift + 0.8 * x, 1), now), None), 0.0, y)


def ar_by_chain(y):
    drift = ppl.sample("drift", dist.Normal(0, 1e-4))
    step = lambda x: dist.Normal(drift + 0.8 * x, 1)  # noqa: E731
    ppl.observe("y", dist.MarkovChain(dist.Normal(drift, 1), step, len(y)), y)


def kalman(model, y):
    """The mean and sd of each missing entry, by conditioning the series' joint normal."""
    t = np.arange(len(y))
    if model in (ar_by_scan, ar_by_chain):
        effects = np.tril(0.8 ** np.abs(t[:, None] - t))
        mean, sd = conditioned(0 * t, effects @ effects.T, y)
    else:
        mean, sd = conditioned(10 + 0 * t, 0.25 * (1 + np.minimum.outer(t, t)) + np.eye(len(y)), y)
    return mean[np.isnan(y)], sd[np.isnan(y)]


SERIES = [level_by_scan, level_by_chain, level_by_cumsum, ar_by_scan, ar_by_chain]


@pytest.mark.long
@pytest.mark.parametrize("model", SERIES)
def test_a_forecast_fitted_with_nan_equals_the_kalman_filter(model):
    y = np.r_[Y, NAN, NAN]
    drawn = exact.fit(model, {"y": y}).predict(draws=DRAWS, seed=0)["y"]
    assert_moments(drawn[:, np.isnan(y)], *kalman(model, y))


@pytest.mark.long
@pytest.mark.parametrize("model", SERIES)
@pytest.mark.parametrize(
    "y",
    [
        np.r_[Y, NAN, NAN],
        np.r_[Y, 14, NAN],
        np.r_[7, NAN, 6, NAN, NAN, NAN],
    ],
    ids=["continued", "with news", "another series"],
)
def test_a_forecast_on_new_data_equals_the_kalman_filter(model, y):
    drawn = exact.fit(model, {"y": Y}).predict({"y": y}, draws=DRAWS, seed=0)["y"]
    assert_moments(drawn[:, np.isnan(y)], *kalman(model, y))


@pytest.mark.long
@pytest.mark.parametrize("model", SERIES)
def test_appended_test_values_are_forecast_and_do_not_leak(model):
    drawn = exact.fit(model, {"y": Y}).predict({"y": np.r_[Y, 99, 99]}, draws=DRAWS, seed=0)["y"]
    mean, sd = kalman(model, np.r_[Y, NAN, NAN])
    assert_moments(drawn[:, -2:], mean[1:], sd[1:])


@pytest.mark.long
def test_labelled_series_continue_by_label_and_a_new_one_is_inferred():
    def panel(store, y):
        walk = dist.MarkovChain(dist.Normal(10, 0.5), lambda x: dist.Normal(x, 0.5), y.shape[1])
        with ppl.plate("store", list(store)):
            ppl.observe("y", dist.Normal(ppl.sample("level", walk), 1).independent(1), y)

    series = {1: Y, 2: Y - 3, 3: Y + 2}
    fit = exact.fit(panel, {"store": [1, 2], "y": [series[1], series[2]]})
    for stores in ([2, 1], [3, 2]):
        y = np.array([np.r_[series[store], NAN] for store in stores])
        drawn = fit.predict({"store": stores, "y": y}, draws=DRAWS, seed=0)["y"]
        for row in range(2):
            assert_moments(drawn[:, row, np.isnan(y[row])], *kalman(level_by_chain, y[row]))


@pytest.mark.long
def test_a_chain_indexed_by_time_goes_on_for_later_rows():
    def long_format(t, y=None):
        walk = dist.MarkovChain(dist.Normal(10, 0.5), lambda x: dist.Normal(x, 0.5), t.max() + 1)
        level = ppl.sample("level", walk)
        with ppl.plate("row", len(t)):
            ppl.observe("y", dist.Normal(level[t], 1), y)

    fit = exact.fit(long_format, {"t": np.flatnonzero(~np.isnan(Y)), "y": Y[~np.isnan(Y)]})
    drawn = fit.predict({"t": [2, 6, 7]}, draws=DRAWS, seed=0)["y"]
    assert_moments(drawn, *kalman(level_by_chain, np.r_[Y, NAN, NAN]))


@pytest.mark.long
def test_later_labels_continue_a_running_sum():
    def by_day(day, y=None):
        with ppl.plate("day", day.levels):
            level = 10 + jnp.cumsum(ppl.sample("shock", dist.Normal(0, 0.5)))
        with ppl.plate("row", len(day)):
            ppl.observe("y", dist.Normal(level[day.codes], 1), y)

    fit = exact.fit(by_day, {"day": ["b", "c"], "y": Y[:2]})
    drawn = fit.predict({"day": ["d"]}, draws=DRAWS, seed=0)["y"]
    assert_moments(drawn, *kalman(level_by_chain, np.r_[Y[:2], NAN]))
    with pytest.raises(ppl.DataError, match="code"):
        fit.predict({"day": ["a"]})


@pytest.mark.long
def test_a_rounded_series_is_pointed_out():
    with pytest.warns(ppl.DataWarning, match="another series"):
        exact.fit(level_by_scan, {"y": Y}).predict({"y": np.r_[Y + 1e-3, 11]}, draws=1)


def driven(x, y=None):
    def step(before, row):
        level = ppl.sample("level", dist.Normal(before + row[0], 0.5))
        ppl.observe("y", dist.Normal(level, 1), row[1])
        return level, None

    ppl.scan(step, jnp.asarray(10.0), (x, y))


@pytest.mark.long
def test_other_future_inputs_give_another_forecast():
    y = np.r_[Y, NAN, NAN]
    fit = exact.fit(driven, {"x": np.zeros(8), "y": y})
    drawn = fit.predict({"x": np.r_[np.zeros(6), 5, 5], "y": y}, draws=DRAWS, seed=0)["y"]
    mean, sd = kalman(level_by_scan, y)
    assert_moments(drawn[:, -2:], mean[1:] + np.array([5, 10]), sd[1:])


@pytest.mark.long
def test_longer_covariates_continue_the_series():
    fit = exact.fit(driven, {"x": np.zeros(6), "y": Y})
    mean, sd = kalman(level_by_scan, np.r_[Y, NAN])
    assert_moments(fit.predict({"x": np.zeros(7)}, draws=DRAWS, seed=0)["y"][:, -1], mean[1], sd[1])
    terms = fit.log_likelihood({"x": np.zeros(7), "y": np.r_[Y, 11]})["y"][0, :, -1]
    density = np.exp(terms)
    error = density.std() / len(density) ** 0.5
    assert abs(density.mean() - stats.norm.pdf(11, mean[1], sd[1])) < 4.5 * error


def covariate(x, y=None):
    slope = ppl.sample("slope", dist.Normal(2, 1e-4))
    with ppl.plate("row", len(x)):
        x = ppl.observe("x", dist.Normal(3, 1), x)
        ppl.observe("y", dist.Normal(ppl.deterministic("mean", slope * x), 1), y)


@pytest.mark.long
def test_a_covariate_is_imputed_for_new_rows():
    fit = laplace.fit(covariate, {"x": [1.0, 2.0], "y": [2.0, 4.0]}, seed=0)
    drawn = fit.predict({"x": [5, NAN]}, draws=DRAWS, seed=0)
    assert_moments(drawn["y"], np.array([10, 6]), np.sqrt([1, 5]))
    np.testing.assert_allclose(drawn["mean"][:, 0], 10, rtol=1e-3)


@pytest.mark.long
def test_a_response_informs_its_missing_covariate_but_not_its_own_prediction():
    fit = laplace.fit(covariate, {"x": [1.0, 2.0], "y": [2.0, 4.0]}, seed=0)
    drawn = fit.predict({"x": [NAN], "y": [16.0]}, draws=DRAWS, seed=0)
    assert_moments(drawn["x"], 7, 0.2**0.5)
    assert_moments(drawn["y"], 6, 5**0.5)
    assert_moments(drawn["mean"], 6, 2)


@pytest.mark.long
def test_a_passed_response_of_an_imputed_covariate_gets_advice():
    fit = laplace.fit(covariate, {"x": [1, NAN], "y": [2.0, 4.0]}, seed=0)
    with pytest.warns(ppl.DataWarning, match="leave 'y' out"):
        fit.predict({"x": [1.0], "y": [2.0]}, draws=2, seed=0)


@pytest.mark.long
def test_a_new_group_does_not_carry_one_row_to_another():
    def model(group, y):
        with ppl.plate("group", group.levels):
            effect = ppl.sample("effect", dist.Normal(0, 1))
        with ppl.plate("row", len(y)):
            ppl.observe("y", dist.Normal(effect[group.codes], 1), y)

    fit = exact.fit(model, {"group": ["old"], "y": [1.0]})
    drawn = fit.predict({"group": ["new", "new"], "y": [50, NAN]}, draws=DRAWS, seed=0)
    assert_moments(drawn["y"], 0, 2**0.5)


def nonlinear(link):
    def model(x, y):
        slope = ppl.sample("slope", dist.Normal(2, 1e-4))
        with ppl.plate("row", len(x)):
            ppl.observe("y", link(slope, ppl.observe("x", dist.Normal(0, 1), x)), y)

    return laplace.fit(model, {"x": [0.5], "y": [1]}, seed=0)


@pytest.mark.long
def test_a_covariate_with_no_closed_form_is_sampled():
    fit = nonlinear(lambda slope, x: dist.Poisson(log_rate=slope * x))
    drawn = fit.predict({"x": [NAN] * 3, "y": [0, 3, 40]}, draws=DRAWS, seed=0)["x"]
    x = np.linspace(-6, 4, 4001)
    weight = stats.norm.pdf(x) * stats.poisson.pmf([[0], [3], [40]], np.exp(2 * x))
    weight /= weight.sum(1, keepdims=True)
    assert_moments(drawn, weight @ x, np.sqrt(weight @ x**2 - (weight @ x) ** 2))


@pytest.mark.long
def test_a_covariate_with_two_modes_is_refused():
    fit = nonlinear(lambda slope, x: dist.Normal(slope * x**2, 0.2))
    with pytest.raises(ppl.InferenceError, match=r"(?s)depend on 'x'.*several modes"):
        fit.predict({"x": [NAN], "y": [4.0]}, seed=0)


@pytest.mark.long
def test_a_mixture_fills_a_row_from_its_other_column():
    def model(a, b):
        shift = ppl.param("shift", 3.0)
        with ppl.plate("row", len(a)):
            z = ppl.sample("z", dist.Bernoulli(0.5))
            ppl.observe("a", dist.Normal(shift * z, 1), a)
            ppl.observe("b", dist.Normal(10 * z, 1), b)

    fit = optimize.fit(model, {"a": [0.0, 3.0], "b": [0.0, 10.0]}, seed=0)
    drawn = fit.predict({"a": [2.0], "b": [NAN]}, draws=DRAWS, seed=0)["b"]
    p = special.expit(3 * 2 - 4.5)
    assert abs(drawn.mean() - 10 * p) < 4.5 * np.sqrt((1 + 100 * p * (1 - p)) / DRAWS)


def line(x, y=None):
    slope = ppl.sample("slope", dist.Normal(0, 10))
    ppl.observe("y", dist.Normal(ppl.deterministic("mean", slope * x), 1), y)


@pytest.mark.parametrize("engine", [exact.fit, laplace.fit, mcmc.fit])
@pytest.mark.parametrize("draws", [50, 5000])
def test_every_prediction_uses_the_same_posterior_draws(engine, draws):
    fit = engine(line, {"x": [1.0, 2.0], "y": [2.0, 3.0]})
    one, two = (fit.predict({"x": [x]}, draws=draws) for x in (1.0, 2.0))
    np.testing.assert_allclose((two["mean"] - one["mean"])[:, 0], fit.predict(draws=draws)["slope"])
    if engine is mcmc.fit:
        picks = np.arange(draws) * 4000 // draws
        np.testing.assert_array_equal(one["slope"], fit.draws["slope"].ravel()[picks])


@pytest.mark.parametrize(
    ("limit", "clips"),
    [
        (lambda time, ended: np.where(ended, np.inf, time), False),
        (lambda time, ended: np.where(ended, time + 100, time), False),
        (lambda time, ended: 2.0, True),
        (lambda time, ended: np.array([2, 1.5, 2]), True),
    ],
)
def test_only_fixed_limits_of_censoring_clip_predictions(limit, clips):
    def model(time, ended):
        base = dist.Exponential(ppl.sample("rate", dist.LogNormal(0, 1e-4)))
        ppl.observe("time", dist.Censored(base, high=limit(time, ended)), time)

    fit = laplace.fit(model, {"time": [0.5, 1.0, 2.0], "ended": [True, True, False]}, seed=0)
    drawn = fit.predict(draws=DRAWS, seed=0)["time"][:, 2]
    completed = fit.predict(draws=DRAWS, seed=0, keep_observed=True)["time"]
    assert abs(drawn.mean() - (1 - clips * np.exp(-2))) < 4.5 / DRAWS**0.5
    assert abs(completed[:, 2].mean() - (3 - clips)) < 4.5 / DRAWS**0.5
    assert (completed[:, :2] == [0.5, 1.0]).all()


@pytest.mark.long
def test_a_group_keeps_the_covariate_that_the_fit_imputed():
    def model(group, u, x, y=None):
        with ppl.plate("group", group.levels):
            u = ppl.observe("u", dist.Normal(0, 1), u)
        with ppl.plate("row", len(x)):
            x = ppl.observe("x", dist.Normal(0, 1), x)
            ppl.observe("y", dist.Normal(u[group.codes] + x, 1), y)

    fit = exact.fit(model, {"group": ["a", "b"], "u": [1, NAN], "x": [0.0, 0.0], "y": [1.0, 6.0]})
    new = {"group": ["b", "b"], "u": [1, NAN]}
    drawn = fit.predict({**new, "x": [0.0, 0.0]}, draws=DRAWS, seed=0)
    assert_moments(drawn["y"], 3, 1.5**0.5)
    drawn = fit.predict(
        {**new, "x": [NAN, 0], "y": [13, NAN]}, draws=DRAWS, seed=0, keep_observed=True
    )
    assert_moments(drawn["x"][:, 0], 5, (0.5 + 0.5 / 4) ** 0.5)
    assert_moments(drawn["y"][:, 1], 3, 1.5**0.5)


@pytest.mark.long
def test_a_row_with_no_label_is_classified():
    def model(group, y):
        prior = dist.Categorical([0.5, 0.5], states=["a", "b"])
        with ppl.plate("row", len(y)):
            ppl.observe("y", dist.Normal(ppl.observe("group", prior, group.codes), 1), y)

    fit = exact.fit(model, {"group": ["a", "b", None], "y": [0.0, 1.0, 0.5]})
    assert len(fit.summary().index) == 2  # a row for each state
    new = {"group": [None, "a"], "y": [2.0, 0.0]}
    drawn = fit.predict(new, draws=DRAWS, seed=0, keep_observed=True)["group"][:, 0]
    assert abs(drawn.mean() - special.expit(1.5)) < 4.5 * 0.5 / DRAWS**0.5


def test_compare_scores_one_site():
    data = {"x": [1.0, 2.0, 3.0], "y": [2.0, 4.5, 5.0]}
    fit = laplace.fit(covariate, data, seed=0)
    right = stats.norm.logpdf(data["y"], [2, 4, 6]).sum()
    np.testing.assert_allclose(ppl.compare({"x": fit}, site="y")["elpd"], right, rtol=1e-4)
    with pytest.raises(ppl.ModelError, match="no such observed site"):
        ppl.compare({"x": fit}, site="z")
