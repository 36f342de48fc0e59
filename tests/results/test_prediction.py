import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import ppl
from ppl import distributions as dist
from ppl import effects
from ppl.inference import svi
from ppl.results.posteriors.kinds import Draws
from tests.results.fits import LEVELS, ROWS, N, assert_normal, fit_at, fit_of, radon, radon_fit

NEW = {"county": ["C", "AA"], "floor": [1.0, 0.0]}  # "AA" sorts among the fitted labels
UNSEEN_SD = np.hypot(2, 0.5)


def predict(fit, data=None, **options):
    return fit.predict(data, draws=N, seed=1, **options)


@pytest.mark.long
def test_fitted_rows_are_drawn_afresh_whether_or_not_y_is_passed():
    fit = radon_fit()
    assert_normal(predict(fit)["y"], [20, 11, 30, 11], 0.5)
    for y in (ROWS["y"], None, [np.nan] * 4):
        np.testing.assert_array_equal(predict(fit, {**ROWS, "y": y})["y"], predict(fit)["y"])
    assert not np.array_equal(fit.predict(draws=N)["y"], fit.predict(draws=N)["y"])


@pytest.mark.long
@pytest.mark.parametrize(
    "data", [NEW, pd.DataFrame(NEW).astype({"county": "category"}), tuple(NEW.values())]
)
def test_seen_labels_keep_their_posterior_and_unseen_ones_come_from_the_hierarchy(data):
    found = predict(radon_fit(), data)
    assert_normal(found["y"], [31, -5], [0.5, UNSEEN_SD])
    assert (found["level"][:, :3] == LEVELS).all()


def test_draws_stay_joint():
    mean = np.arange(20.0).reshape(2, 10) * 100
    draws = {"mean": mean, "slope": -mean, "level": mean[..., None] + [0, 1, 2]}
    found = predict(fit_of(radon, ROWS, Draws(draws)), NEW)
    assert_normal(found["y"] - found["mean"][:, None] * [0, 1], [2, 0], [0.5, UNSEEN_SD])
    assert (np.unique(found["mean"], return_counts=True)[1] == N / 20).all()


@pytest.mark.long
@pytest.mark.parametrize("labelled", [True, False])
def test_groups_made_inside_the_model_keep_their_codes(labelled):
    def model(ids, y=None):
        groups = ppl.Groups(ids)
        with ppl.plate("id", groups.levels if labelled else len(groups.levels)):
            level = ppl.sample("level", dist.Normal(0, 2))
        ppl.observe("y", dist.Normal(level[groups.codes], 0.5), y)

    fit = fit_at(model, {"ids": [7, 3, 9], "y": [0.0, 0, 0]}, level=LEVELS)
    assert_normal(predict(fit, {"ids": [9, 7]})["y"], [30, 20], 0.5)
    if labelled:
        assert_normal(predict(fit, {"ids": [9, 1, 7]})["y"], [30, 0, 20], [0.5, UNSEEN_SD, 0.5])
    else:
        with pytest.raises(ppl.DataError, match=r"'level'.*\(3,\).*\(4,\).*labels"):
            fit.predict({"ids": [9, 1, 7]})


def test_labels_in_another_order_are_matched_by_label():
    def model(ids, y=None):
        labels, codes = np.unique(ids, return_inverse=True)
        with ppl.plate("id", labels):
            level = ppl.sample("level", dist.Normal(0, 2))
        ppl.observe("y", dist.Normal(level[codes], 0.5), y)

    fit = fit_at(model, {"ids": [7, 3, 9], "y": [0.0, 0, 0]}, level=LEVELS)
    assert_normal(predict(fit, {"ids": [9, 10, 7]})["y"], [30, 0, 20], [0.5, UNSEEN_SD, 0.5])


@pytest.mark.long
def test_crossed_and_nested_plates():
    def model(site, crop, y=None):
        with ppl.plate("site", site.levels):
            base = ppl.sample("base", dist.Normal(100, 3))
            with ppl.plate("crop", crop.levels):
                cell = ppl.sample("cell", dist.Normal(base[:, None], 4))
        ppl.observe("y", dist.Normal(cell[site.codes, crop.codes], 1e-3), y)

    data = {"site": ["n", "s"], "crop": ["oat", "rye"], "y": [0.0, 0]}
    fit = fit_at(model, data, base=[10.0, 20], cell=[[1.0, 2], [3, 4]])
    found = predict(fit, {"site": ["s", "s", "e", "e"], "crop": ["oat", "hop", "oat", "hop"]})["y"]
    assert_normal(found, [3, 20, 100, 100], [1e-3, 4, 5, 5])
    assert np.cov(found[:, 2:].T)[0, 1] == pytest.approx(9, abs=2.5)  # they share a new site


@pytest.mark.long
def test_noncentred_sites_predict_as_centred_ones_do():
    model = effects.noncentre(radon, ["level"])
    fit = fit_at(model, ROWS, mean=-5.0, slope=1.0, level_raw=(LEVELS + 5) / 2)
    assert_normal(predict(fit, NEW)["y"], [31, -5], [0.5, UNSEEN_SD])
    assert_normal(predict(fit, NEW, model=ppl.do(model, {"mean": 7}))["y"], [8, 7], UNSEEN_SD)


def mixture(n, y=None):
    weight = ppl.sample("weight", dist.Beta(1, 1))
    with ppl.plate("row", n):
        z = ppl.sample("z", dist.Bernoulli(weight))
        ppl.observe("y", dist.Normal(10 * z, 1), y)


@pytest.mark.long
def test_fitted_rows_keep_their_assignments_and_new_rows_draw_their_own():
    fit = fit_at(mixture, {"n": 3, "y": [0.0, 10, 10]}, weight=0.25, z=[0, 1, 1])
    assert_normal(predict(fit)["y"], [0, 10, 10], 1)
    assert predict(fit, {"n": 3})["z"].mean(0) == pytest.approx(0.25, abs=0.045)


@pytest.mark.long
def test_new_rows_are_assigned_given_their_observations():
    fit = fit_at(mixture, {"n": 3, "y": [0.0, 10, 10]}, weight=0.25, z=[0, 1, 1])
    found = fit.sample(N, {"n": 4, "y": [10.0, 0, 5, np.nan]}, seed=0)
    assert found["z"].mean(0) == pytest.approx([1, 0, 0.25, 0.25], abs=0.045)
    assert (found["weight"] == 0.25).all()
    with pytest.raises(ppl.DataError, match="no value for the observed site 'y'"):
        fit.sample(5, {"n": 4})
    with pytest.raises(ppl.DataError, match=r"level\[AA\] was not in the fit"):
        radon_fit().sample(5, {**NEW, "y": [0.0, 0]})


@pytest.mark.long
def test_a_scan_that_holds_observations_is_a_new_series():
    def model(length, y=None):
        drift = ppl.sample("drift", dist.Normal(0, 1))

        def step(x, y):
            x = ppl.sample("x", dist.Normal(x + drift, 1))
            ppl.observe("y", dist.Normal(x, 1), y)
            return x, None

        ppl.scan(step, 0.0, y, length)

    fit = fit_at(model, {"length": 2, "y": [0.0, 0]}, drift=3.0, x=[50.0, 60])
    assert_normal(predict(fit)["y"], [50, 60], 1)
    assert_normal(predict(fit, {"length": 3})["y"], [3, 6, 9], np.sqrt([2, 3, 4]))


@pytest.mark.long
def test_a_labelled_plate_inside_a_scan():
    def model(unit, y=None):
        def step(x, _):
            with ppl.plate("unit", unit.levels):
                x = ppl.sample("x", dist.Normal(x + 1, 1))
            return x, None

        last, _ = ppl.scan(step, jnp.zeros(len(unit.levels)), length=3)
        ppl.observe("y", dist.Normal(last[unit.codes], 1), y)

    fit = fit_at(model, {"unit": ["b"], "y": [0.0]}, x=[[5.0], [6], [70]])
    assert_normal(predict(fit, {"unit": ["a", "b"]})["y"], [3, 70], [2, 1])


def test_constants_params_and_settings_are_those_of_the_fit():
    def model(x, y, power=1):
        centre = ppl.constant("centre", x.mean())
        slope = ppl.param("slope", 0.0)
        ppl.observe("y", dist.Normal(slope * (x - centre) ** power, 0.5), y)

    data = {"x": [1.0, 3], "y": [0.0, 5], "power": 2}
    fit = fit_at(model, data, params={"slope": np.array(3.0)}, unused=0.0)
    assert_normal(predict(fit, {"x": [4.0, 6]})["y"], [12, 48], 0.5)
    with pytest.raises(ppl.DataError, match="missing a required argument: 'x'"):
        fit.predict({"y": [1.0]})


def test_a_model_may_use_the_outcome_that_is_left_out():
    def model(data):
        slope = ppl.sample("slope", dist.Normal(0, 1))
        centre = ppl.constant("centre", data["y"].mean())
        with ppl.plate("row", len(data["y"])):
            ppl.observe("y", dist.Normal(centre + slope * data["x"], 0.5), data["y"])

    fit = fit_at(model, {"x": [1.0, 2], "y": [10.0, 20]}, slope=1.0)
    assert_normal(predict(fit, {"x": [1.0, 2, 3]})["y"], [16, 17, 18], 0.5)


def test_an_absent_outcome_that_the_prediction_needs_is_an_error():
    def unstored(x, y=None):
        ppl.observe("y", dist.Normal(y.mean() + ppl.sample("b", dist.Normal(0, 1)) * x, 1), y)

    def logged(x, y=None):
        ppl.observe("y", dist.Normal(ppl.sample("b", dist.Normal(0, 1)) * x, 1), np.log(y))

    for model, words in [(unstored, "'y' is nan"), (logged, r"\['y'\].*a NaN in each row")]:
        with pytest.raises(ppl.DataError, match=words):
            fit_at(model, ([1.0, 2], [3.0, 4]), b=1.0).predict({"x": [5.0]})


@pytest.mark.long
def test_a_new_series_is_decoded_with_a_chain_of_its_own():
    def model(y):
        moves = jnp.array([[0.9, 0.1], [0.1, 0.9]])
        first = dist.Categorical(moves[0])
        z = ppl.sample("z", dist.MarkovChain(first, lambda z: dist.Categorical(moves[z]), len(y)))
        ppl.observe("y", dist.Normal(20.0 * z, 1), y)

    fit = fit_at(model, np.zeros(3), z=[0, 0, 0])
    assert (fit.sample(20, np.array([20.0, 0, 20]), seed=0)["z"] == [1, 0, 1]).all()


def test_an_amortised_guide_encodes_new_rows():
    def model(x):
        with ppl.plate("row", len(x)):
            ppl.observe("x", dist.Normal(ppl.sample("z", dist.Normal(0, 1)), 1), x)

    def guide(x):
        gain = ppl.param("gain", 0.5)
        with ppl.plate("row", len(x)):
            ppl.sample("z", dist.Normal(gain * x, 0.7))

    fit = svi.fit(model, guide, np.linspace(-2, 2, 50), seed=0)
    assert_normal(fit.sample(N, [-2.0, 4], seed=0)["z"], fit.params["gain"] * [-2, 4], 0.7)


def test_constants_of_groups_are_matched_by_label():
    def model(group, x, y=None):
        slope = ppl.sample("slope", dist.Normal(0, 1))
        tops = np.array([x[group == level].max(initial=0) for level in group.levels])
        with ppl.plate("group", group.levels):
            top = ppl.constant("top", tops)
        ppl.observe("y", dist.Normal(slope * top[group.codes], 0.5), y)

    fit = fit_at(model, {"group": ["b", "c"], "x": [10.0, 20], "y": [0.0, 0]}, slope=1.0)
    assert_normal(predict(fit, {"group": ["c", "a"], "x": [1.0, 2]})["y"], [20, 2], 0.5)


@pytest.mark.long
def test_missing_values_are_filled_given_the_rest_of_their_event():
    def model(y):
        mean = ppl.sample("mean", dist.Normal(0, 1).expand(2))
        ppl.observe("y", dist.MultivariateNormal(mean, np.array([[1, 0.8], [0.8, 1]])), y)

    with pytest.warns(ppl.DataWarning):
        fit = fit_at(model, np.array([[5, np.nan], [np.nan, np.nan], [3, 3]]), mean=[0.0, 1])
    assert_normal(predict(fit)["y"], [[0, 5], [0, 1], [0, 1]], [[1, 0.6], [1, 1], [1, 1]])
    kept = predict(fit, keep_observed=True)["y"]
    assert (kept[:, 0, 0] == 5).all() and (kept[:, 2] == 3).all()
    assert_normal(kept[:, 0, 1], 5, 0.6)


def test_a_masked_row_without_covariates_has_no_prediction():
    def model(x, y=None):
        slope = ppl.sample("slope", dist.Normal(0, 1))
        ppl.observe("y", dist.Bernoulli(logits=slope * x), y, mask=~np.isnan(x))

    found = predict(fit_at(model, ([1.0, np.nan], [1, 0]), slope=40.0))["y"]
    assert (found[:, 0] == 1).all() and np.isnan(found[:, 1]).all()


@pytest.mark.long
def test_sites_fixed_before_the_fit_stay_fixed():
    model = ppl.do(ppl.condition(radon, {"mean": 3.0}), {"slope": 2.0})
    found = predict(fit_at(model, ROWS, level=LEVELS), NEW)
    assert (found["mean"] == 3).all() and (found["slope"] == 2).all()
    assert_normal(found["y"], [32, 3], [0.5, UNSEEN_SD])


@pytest.mark.long
def test_every_way_to_intervene_redraws_what_is_downstream(tmp_path):
    fit, setting = radon_fit(), {"mean": 7.0}
    found = predict(fit, NEW, model=ppl.do(radon, setting))
    assert_normal(found["y"], [8, 7], UNSEEN_SD)
    fit.save(tmp_path / "fit")
    loaded = ppl.load(tmp_path / "fit", ppl.do(radon, setting))
    for other in (ppl.do(fit.predict, setting)(NEW, draws=N, seed=1), predict(loaded, NEW)):
        np.testing.assert_array_equal(other["y"], found["y"])
    assert (loaded.mean("level") == LEVELS).all()


def test_an_intervention_keeps_the_confounder_and_redraws_the_mediator():
    def model(dose=None, y=None):
        with ppl.plate("patient", 2):
            health = ppl.sample("health", dist.Normal(0, 1))
            dose = ppl.observe("dose", dist.Normal(health, 1), dose)
            uptake = ppl.sample("uptake", dist.Normal(2 * dose, 3))
            ppl.observe("y", dist.Normal(health + uptake, 4), y)

    fit = fit_at(model, ([0.0, 0], [0.0, 0]), health=[10.0, 20], uptake=[-50.0, -50])
    assert_normal(predict(fit, model=ppl.do(model, {"dose": 1.0}))["y"], [12, 22], 5)


def test_what_cannot_be_predicted_is_an_error():
    fit = radon_fit()
    with pytest.raises(ppl.ModelError, match="Did you mean 'slope'"):
        ppl.do(fit.predict, {"slop": 1})()
    with pytest.raises(ppl.ModelError, match="cannot be added after the fit"):
        ppl.condition(fit.predict, {"slope": 1})()
    with pytest.raises(ppl.ModelError, match="not the model that was fitted"):
        fit.predict(model=ppl.condition(radon, {"slope": 1}))
    with pytest.raises(ppl.DataError, match="not their codes"):
        fit.predict({"county": [0], "floor": [0]})
    with pytest.raises(ppl.DataError, match="'floor' is nan in row 1"):
        fit.predict({**NEW, "floor": [0, np.nan]})
    with pytest.raises(ppl.InferenceError, match="GB"):
        fit.predict(draws=10**13)


def test_unseen_groups_are_refused_where_there_is_no_hierarchy_to_draw_from():
    def model(group, form, y=None):
        if form == "param":
            level = ppl.param("level", np.zeros(len(group.levels)))
        else:
            with ppl.plate("group", group.levels):
                level = ppl.sample("level", dist.Flat() if form == "flat" else dist.Normal(0, 1))
        if form == "factor":
            ppl.factor("sum_to_zero", -(level.sum() ** 2))
        ppl.observe("y", dist.Normal(level[group.codes], 1), y)

    for form, words in {"param": "no prior", "flat": "afresh", "factor": "sum_to_zero"}.items():
        params = {"level": np.ones(1)} if form == "param" else None
        fit = fit_at(model, (["a"], form, [0.0]), params, level=[1.0])
        with pytest.raises(ppl.Error, match=words):
            fit.predict({"group": ["b"]})


def test_a_latent_for_each_row_outside_their_plate_is_not_reused_in_silence():
    def model(x, y=None):
        f = ppl.sample("f", dist.MultivariateNormal(0, np.exp(-np.abs(x[:, None] - x))))
        ppl.observe("y", dist.Normal(f, 1), y)

    fit = fit_at(model, ([0.0, 1], [0.0, 0]), f=[1.0, 2])
    fit.predict({"x": [0.0, 1]})
    with pytest.warns(ppl.DataWarning, match=r"'f'.*by position"):
        fit.predict({"x": [5.0, 6]})
    with pytest.raises(ppl.DataError, match="'f' was fitted with shape"):
        fit.predict({"x": [5.0, 6, 7]})


@pytest.mark.long
def test_new_rows_that_make_a_parameter_invalid_are_refused():
    def model(x, y=None):
        ppl.observe("y", dist.Poisson(1 + ppl.sample("slope", dist.Normal(0, 1)) * x), y)

    with pytest.raises(ppl.ModelError, match=r"'y'.*rate"):
        fit_at(model, ([1.0], [2]), slope=1.0).predict({"x": [-5.0]})
