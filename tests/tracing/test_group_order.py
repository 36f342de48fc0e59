"""pandas data that are indexed by group labels, in another order than that of the levels."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.inference import exact
from ppl.tracing.data.binding import bind
from ppl.tracing.preparation import prepare

TABLE = pd.DataFrame({"g": list("cba"), "u": [2.0, 1, 4], "y": [1.0, 5, 3]}, index=list("cba"))


def regression(mean):
    def model(g, u, y=None):
        slope = ppl.sample("slope", dist.Normal(0, 10))
        effect = ppl.sample("effect", dist.Normal(np.zeros(len(g.levels)), 1))
        with ppl.plate("row", len(g)):
            ppl.observe("y", dist.Normal(mean(slope, effect, g, u), 1), y)

    return model


def in_the_prior(g, u, y=None):
    slope = ppl.sample("slope", dist.Normal(0, 10))
    with ppl.plate("group", g.levels):
        effect = ppl.sample("effect", dist.Normal(slope * u, 1))
    ppl.observe("y", dist.Normal(effect[g.codes], 1), y)


BY_LEVEL = [
    in_the_prior,
    regression(lambda slope, effect, g, u: slope * np.log(u)[g.codes]),
    regression(lambda slope, effect, g, u: (effect + slope * (u - u.mean()))[g.codes]),
]


@pytest.mark.parametrize("model", BY_LEVEL)
@pytest.mark.parametrize("rows", ["cba", "ba"])
def test_values_in_the_order_of_the_rows_cannot_be_read_by_level(model, rows):
    table = TABLE.loc[list(rows)]
    for data in (table, {"g": list(rows), "u": table.u, "y": table.y.tolist()}):
        with pytest.raises(ppl.DataError, match=r"'u'.*labels of 'g'.*sort_index.*to_numpy"):
            prepare(model, data)


def test_both_fixes_give_the_model_that_was_meant():
    effect = np.array([0.1, 0.2, 0.3])  # of a, b and c
    expected = stats.norm.logpdf([0.5, *effect, 3, 5, 1], [0, 2, 0.5, 1, *effect], [10, *[1] * 6])
    by_level = {"g": TABLE.g, "u": TABLE.u.sort_index().to_numpy(), "y": TABLE.y}
    for data in (TABLE.sort_index(), by_level):
        value = ppl.log_joint(in_the_prior, data)({"slope": 0.5, "effect": effect})
        assert value == pytest.approx(expected.sum(), rel=1e-5)


@pytest.mark.parametrize(
    "mean",
    [
        lambda slope, effect, g, u: effect[g.codes] + slope * (u - u.mean()),
        lambda slope, effect, g, u: effect.at[0].set(0)[g.codes] + slope * u,  # a reference level
        lambda slope, effect, g, u: effect[g.codes] + slope * jnp.cumsum(u),  # a time series
    ],
)
@pytest.mark.parametrize("rows", ["cba", "ba"])
def test_columns_that_are_read_row_by_row_stay_as_they_are(mean, rows):
    table = TABLE.loc[list(rows)]
    assert prepare(regression(mean), table).data.arguments["u"].tolist() == table.u.tolist()


def test_new_rows_are_checked_too():
    fit = exact.fit(BY_LEVEL[1], TABLE.sort_index())
    with pytest.raises(ppl.DataError, match="labels of 'g'"):
        fit.predict(TABLE[["g", "u"]], seed=0)


def test_a_table_of_groups_with_a_column_of_labels_is_sorted_by_level():
    region = pd.Series(["west", "east", "east"], TABLE.index)
    data = {"g": list("abcc"), "u": TABLE.u, "region": region}
    found = bind(lambda g, u, region: None, data).arguments
    assert found["u"].tolist() == [4, 1, 2] and list(found["region"]) == ["east", "east", "west"]
