"""New data are matched to the fitted data by name and value."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

import ppl
from ppl import distributions as dist
from ppl.inference import exact

FRAME = pd.DataFrame({"age": [1.0, 2, 3, 4], "dose": [1.0, 0, 1, 0]})
OUTCOME = 2 * FRAME.age + 10 * FRAME.dose
DAYS = pd.to_datetime(["2020-01-01", "2020-01-03"])


def regression(X, y=None):
    slopes = ppl.sample("slopes", dist.Normal(np.zeros(2), 100).independent(1))
    with ppl.plate("row", len(X)):
        ppl.observe("y", dist.Normal(X @ slopes, 0.01), y)


def means(g, y=None):
    g = ppl.Groups(g)
    with ppl.plate("g", g.levels):
        level = ppl.sample("level", dist.Normal(0, 100))
    with ppl.plate("row", len(g)):
        ppl.observe("y", dist.Normal(level[g.codes], 0.01), y)


def predicted(fit, data):
    return fit.predict(data, draws=20, seed=0)["y"].mean(0)


def test_the_columns_of_a_matrix_are_matched_by_name(tmp_path):
    fit, swapped = exact.fit(regression, {"X": FRAME, "y": OUTCOME}), FRAME[["dose", "age"]]
    fit.save(tmp_path / "fit")
    for each in (fit, ppl.load(tmp_path / "fit", regression)):
        for X in (swapped, pl.DataFrame(swapped.to_dict("list")), FRAME.to_numpy()):
            np.testing.assert_allclose(predicted(each, {"X": X}), OUTCOME, atol=0.05)
        assert each.log_likelihood({"X": swapped, "y": OUTCOME})["y"].mean() > 0
    with pytest.raises(ppl.DataError, match=r"lacks \['dose'\] and has \['Dose'\]"):
        fit.predict({"X": FRAME.rename(columns={"dose": "Dose"})})


def test_columns_are_matched_inside_a_mapping():
    def stacked(y=None, **columns):
        regression(np.column_stack(list(columns.values())), y)

    fit = exact.fit(stacked, FRAME.assign(y=OUTCOME))
    np.testing.assert_allclose(predicted(fit, FRAME[["dose", "age"]]), OUTCOME, atol=0.05)
    fit = exact.fit(lambda data: regression(**data), {"X": FRAME, "y": OUTCOME})
    np.testing.assert_allclose(predicted(fit, {"X": FRAME[["dose", "age"]]}), OUTCOME, atol=0.05)


@pytest.mark.parametrize(
    ("fitted", "new"),
    [
        (["\u00e9", "\u00fc"], ["u\u0308", "e\u0301"]),
        (DAYS.as_unit("ns"), DAYS.as_unit("s")[::-1]),
        (DAYS.as_unit("ns"), pl.Series([day.date() for day in DAYS[::-1]])),
        ([day.date() for day in DAYS], DAYS.as_unit("ns")[::-1]),
        (DAYS.astype("category"), list(DAYS.to_pydatetime()[::-1])),
        (np.uint64([2**63 + 1, 2**63 + 2]), [2**63 + 2, 2**63 + 1]),
        ([7, 9], [9.0, 7.0]),
        ([7, 9], pd.Categorical([9, 7], [9, 7])),
    ],
)
def test_a_label_is_the_same_in_another_representation(fitted, new):
    fit = exact.fit(means, {"g": fitted, "y": [1, 5]})
    np.testing.assert_allclose(predicted(fit, {"g": new}), [5, 1], atol=0.05)


@pytest.mark.parametrize(
    ("fitted", "new"),
    [
        (["North", "South"], "north"),
        (["New York", "Ohio"], "New  York "),
        (["Malmö", "Lund"], "Malmo"),
        (["007", "012"], "7"),
        ([0.1, 0.2], float(np.float32(0.1))),
        ([datetime.date(2020, 1, 1), datetime.date(2020, 1, 3)], "2020-01-01"),
    ],
)
def test_a_near_miss_shows_both_labels(fitted, new):
    with pytest.raises(ppl.DataError) as caught:
        exact.fit(means, {"g": fitted, "y": [1, 5]}).predict({"g": [new]})
    assert str(fitted[0]) in str(caught.value) and repr(new) in str(caught.value)


def test_case_counts_where_it_told_the_fitted_labels_apart():
    fit = exact.fit(means, {"g": ["AA", "Aa"], "y": [1, 5]})
    assert fit.predict({"g": ["aa"]}, seed=0)["y"].std() > 50


def test_a_comparison_with_a_near_miss_is_refused():
    groups = ppl.Groups(["treated", "control"])
    with pytest.raises(ppl.DataError, match=r"'Treated'.*'treated'"):
        _ = groups == "Treated"
    with pytest.raises(ppl.DataError, match="not their codes"):
        _ = groups != 1
    assert not (groups == "placebo").any()


def test_dates_keep_the_fitted_unit():
    def trend(day, y=None):
        regression(np.column_stack([day.astype(float) / 1e18, np.zeros(len(day))]), y)

    fit = exact.fit(trend, {"day": DAYS.as_unit("ns"), "y": [5, 5]})
    for day in (DAYS.as_unit("s"), [day.date() for day in DAYS]):
        np.testing.assert_allclose(predicted(fit, {"day": day}), 5, atol=0.05)


@pytest.mark.parametrize("labels", [["OJ", "VC"], [3, 5]])
@pytest.mark.parametrize("has_plate", [False, True])
def test_the_code_of_an_unseen_level_is_not_a_number(labels, has_plate):
    def model(g, y=None):
        g, level = ppl.Groups(g), 0
        if has_plate:
            with ppl.plate("g", g.levels):
                level = ppl.sample("level", dist.Normal(0, 1e-3))[g.codes]
        slope = ppl.sample("slope", dist.Normal(0, 100))
        with ppl.plate("row", len(g)):
            ppl.observe("y", dist.Normal(level + slope * g.codes, 0.01), y)

    fit = exact.fit(model, {"g": labels, "y": [0, 5]})
    np.testing.assert_allclose(predicted(fit, {"g": labels[1:]}), 5, atol=0.05)
    with pytest.raises(ppl.DataError, match=f"'{2 * labels[0]}'.*for a number"):
        fit.predict({"g": [labels[0], 2 * labels[0]]})


@pytest.mark.parametrize("rows", [["d", "b"], ["d", "b", "a"], ["d", "b", "a", "d"]])
def test_an_array_for_each_group_follows_the_levels(rows):
    def model(g, size, y=None):
        with ppl.plate("g", g.levels):
            level = ppl.sample("level", dist.Normal(0, 1e-3))
        with ppl.plate("row", len(g)):
            effect = np.eye(len(g.levels))[g.codes] @ level
            ppl.observe("y", dist.Normal(effect + size[g.codes], 0.01), y)

    size = pd.Series({"b": 2.0, "d": 4.0, "a": 1.0})
    fit = exact.fit(model, {"g": list("ddaa"), "size": size[["d", "a"]], "y": [4, 4, 1, 1]})
    np.testing.assert_allclose(fit.mean("level"), 0, atol=1e-9)
    np.testing.assert_allclose(predicted(fit, {"g": rows, "size": size}), size[rows], atol=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_predictions_ignore_the_order_of_rows_columns_and_levels(seed):
    def model(X, g, y=None):
        slopes = ppl.sample("slopes", dist.Normal(np.zeros(3), 5).independent(1))
        with ppl.plate("g", g.levels):
            level = ppl.sample("level", dist.Normal(0, 5))
        centred = X - ppl.constant("centre", X.mean(0))
        with ppl.plate("row", len(X)):
            mean = ppl.deterministic("mean", centred @ slopes + level[g.codes])
            ppl.observe("y", dist.Normal(mean, 1), y)

    rng, levels = np.random.default_rng(seed), list("abcd")
    table = pd.DataFrame(rng.normal(size=(30, 4)), columns=list("uvwy")).assign(g=(levels * 8)[:30])

    def shuffled(rows):
        rows = rows.iloc[rng.permutation(len(rows))]
        g = pd.Categorical(rows.g, rng.permutation(levels))
        return {"X": rows[rng.permutation(list("uvw"))], "g": g, "y": rows.y}

    # The posterior mean and covariance of a linear model, by its normal equations.
    design = np.c_[table[list("uvw")] - table[list("uvw")][:20].mean(), pd.get_dummies(table.g)]
    covariance = np.linalg.inv(design[:20].T @ design[:20] + np.eye(7) / 25)
    truth = design[20:] @ covariance @ design[:20].T @ table.y[:20]
    error = np.sqrt(np.diag(design[20:] @ covariance @ design[20:].T) / 1000)
    fit, found = exact.fit(model, shuffled(table[:20])), []
    for new in (shuffled(table[20:]), shuffled(table[20:])):
        found.append(fit.predict(new, seed=0)["mean"][:, np.argsort(new["y"].index)])
    np.testing.assert_allclose(*found, atol=1e-12)
    assert (np.abs(found[0].mean(0) - truth) < 4.5 * error).all()


def test_a_covariate_of_groups_stays_one_with_a_new_row_for_each_group():
    def model(g, u, y=None):
        slope = ppl.sample("slope", dist.Normal(0, 100))
        with ppl.plate("row", len(g)):
            ppl.observe("y", dist.Normal(slope * u[g.codes], 0.01), y)

    u = pd.Series([20.0, 0, 10], index=list("cab"))
    fit = exact.fit(model, {"g": list("abcc"), "u": u, "y": [0.0, 10, 20, 20]})
    np.testing.assert_allclose(predicted(fit, {"g": list("cab"), "u": u}), [20, 0, 10], atol=0.05)
