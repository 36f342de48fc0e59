from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest

import ppl
from ppl import distributions as dist
from ppl.tracing.data.binding import bind


def model(x, y=None, K=2):
    pass


def argument(value):
    return bind(model, {"x": value}).arguments["x"]


@pytest.mark.parametrize(
    "column",
    [
        [1, 0, 1],
        (1.0, 0.0, 1.0),
        [Decimal(1), Decimal(0), Decimal(1)],
        np.array([1, 0, 1], np.uint8),
        np.array([1, 0, 1], np.float32),
        np.array([1, 0, 1], object),
        [True, False, True],
        pd.Series([1, 0, 1], index=[7, 2, 4]),
        pd.Series([1, 0, 1], dtype="Int64"),
        pd.Series([1, 0, 1], dtype="Float32"),
        pd.Series([1, 0, 1], dtype=object),
        pd.Series([True, False, True], dtype="boolean"),
        pd.Index([1, 0, 1]),
        pl.Series([1, 0, 1], dtype=pl.UInt8),
        pl.Series([1, 0, 1], dtype=pl.Decimal(5, 2)),
    ],
    ids=lambda column: f"{type(column).__name__}-{getattr(column, 'dtype', '')}",
)
def test_every_kind_of_column_gives_the_same_numbers(column):
    x = argument(column)
    assert isinstance(x, np.ndarray) and x.dtype in (bool, np.int64, np.float64)
    np.testing.assert_array_equal(x - 2, [-1, -2, -1])


@pytest.mark.parametrize(
    "column",
    [
        [1, None, 0],
        np.ma.array([1, 5, 0], mask=[0, 1, 0]),
        pd.Series([1, None, 0], dtype="Int64"),
        pd.Series([1, pd.NA, 0], dtype=object),
        pd.Series([True, None, False], dtype="boolean"),
        pd.Series([True, None, False]),
        pl.Series([1, None, 0]),
        pl.Series([True, None, False]),
    ],
)
def test_every_kind_of_gap_is_nan(column):
    np.testing.assert_array_equal(argument(column), [1, np.nan, 0])


@pytest.mark.parametrize("value", [3, 2.5, "text", True, None, np.exp])
def test_python_values_stay_as_they_are(value):
    assert argument(value) is value


def test_the_ways_of_giving_data():
    columns = {"x": [1.0, 2.0], "y": [3.0, 4.0]}
    frames = [
        make({**columns, "note": ["a", None]})
        for make in (pd.DataFrame, pl.DataFrame, pl.LazyFrame)
    ]
    for data in (columns, tuple(columns.values()), *frames):
        assert {k: x.tolist() for k, x in bind(model, data).arguments.items()} == columns
    assert bind(model, jnp.ones(2)).arguments["x"].dtype == np.float64
    assert bind(lambda data: None, frames[0]).arguments["data"]["y"].tolist() == [3, 4]
    assert argument(pd.DataFrame(columns)).tolist() == [[1, 3], [2, 4]]
    assert [part.tolist() for part in argument([[1], [2, 3]])] == [[1], [2, 3]]


def test_the_users_arrays_are_copied():
    x = np.ones(3)
    bound = argument(x)
    x[0] = 5
    assert bound[0] == 1


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"x": [1], "yy": [2]}, "'yy'.*Did you mean 'y'"),
        ({"y": [1]}, "missing.*'x'"),
        (pd.DataFrame({"x ": [1]}), "Did you mean 'x '"),
        ((1, 2, 3, 4), "too many"),
        ({"x": pd.Series([1, 2], [0, 1]), "y": pd.Series([1, 2], [1, 0])}, "different orders"),
        ({"x": ["a", 1]}, "mixes"),
    ],
)
def test_data_that_do_not_suit(data, words):
    with pytest.raises(ppl.DataError, match=words):
        bind(model, data)


@pytest.mark.parametrize(
    ("column", "levels"),
    [
        (["b", "a", "b"], ("a", "b")),
        (np.array(["b", "a", "b"]), ("a", "b")),
        (pd.Series(["b", "a", "b"], dtype="string"), ("a", "b")),
        (pd.Categorical(["b", "a", "b"], ["b", "c", "a"]), ("b", "c", "a")),
        (pd.Series([20, 10, 20], dtype="category"), (10, 20)),
        (pl.Series(["b", "a", "b"]), ("a", "b")),
        (pl.Series(["b", "a", "b"], dtype=pl.Categorical), ("a", "b")),
        (pl.Series(["b", "a", "b"], dtype=pl.Enum(["b", "a"])), ("b", "a")),
        (ppl.Groups([20, 10, 20]), (10, 20)),
    ],
)
def test_labels_arrive_as_groups(column, levels):
    groups = argument(column)
    assert groups.levels == levels
    assert [groups.levels[code] for code in groups.codes] == list(column)


def test_new_labels_follow_the_fitted_ones():
    fitted = bind(model, {"x": ppl.Groups([30, 10])})
    new = bind(model, {"x": [20, 30, 5]}, fitted).arguments["x"]
    assert new.levels == (10, 30, 5, 20) and new.codes.tolist() == [3, 1, 2]
    with pytest.raises(ppl.DataError, match="same type"):
        bind(model, {"x": ["30"]}, fitted)


def test_a_missing_label_names_its_row():
    with pytest.raises(ppl.DataError, match="'x' has no label in row 1"):
        _ = argument(pd.Series(["a", None, "b"])).codes


def test_arguments_are_concrete_and_take_latent_indices(x64):
    def mixed(table, group):
        with ppl.plate("group", len(np.unique(group))):
            z = ppl.sample("z", dist.Bernoulli(0.5))
        ppl.factor("weight", np.log(table + 1)[z])

    log_joint = ppl.log_joint(mixed, {"table": [1, 3], "group": [5, 6, 5]})
    np.testing.assert_allclose(log_joint({"z": jnp.array([0, 1])}), np.log(2 * 4 / 4))
