"""A whole analysis of the Minnesota radon data (Gelman & Hill, 2007), from a data frame."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import ppl
from ppl import distributions as dist
from ppl.inference import mcmc

pytestmark = pytest.mark.long


def partial(county, floor, log_radon=None):
    mean = ppl.sample("mean", dist.Normal(0, 10))
    spread = ppl.sample("spread", dist.HalfNormal(1))
    slope = ppl.sample("slope", dist.Normal(0, 10))
    noise = ppl.sample("noise", dist.HalfNormal(1))
    with ppl.plate("county", county.levels):
        level = ppl.sample("level", dist.Normal(mean, spread))
    with ppl.plate("house", len(floor)):
        ppl.observe("log_radon", dist.Normal(level[county.codes] + slope * floor, noise), log_radon)


def pooled(floor, log_radon=None):
    mean = ppl.sample("mean", dist.Normal(0, 10))
    slope = ppl.sample("slope", dist.Normal(0, 10))
    noise = ppl.sample("noise", dist.HalfNormal(1))
    with ppl.plate("house", len(floor)):
        ppl.observe("log_radon", dist.Normal(mean + slope * floor, noise), log_radon)


def test_radon(reference_data):
    path = reference_data / "classic" / "radon.csv"
    frame = pd.read_csv(path)
    fit = mcmc.fit(partial, frame, seed=0)
    assert (fit.mean("slope"), fit.sd("slope")) == pytest.approx((-0.663, 0.068), abs=0.006)
    table = fit.summary().to_pandas()
    assert list(table.index[4:6]) == ["level[AITKIN]", "level[ANOKA]"]

    new = fit.predict({"county": ["ANOKA", "ELSEWHERE"], "floor": [0, 0]}, draws=4000, seed=0)
    means = [table.loc["level[ANOKA]", "mean"], 1.492]  # the figures are those of REML
    assert new["log_radon"].mean(0) == pytest.approx(means, abs=0.05)
    assert new["level"][:, -1].std() == pytest.approx(0.315, abs=0.03)

    # Two houses have a Pareto k near 0.55, whose estimate from fewer draws can pass 0.7.
    longer = mcmc.fit(partial, frame, draws=3000, seed=0)
    loo = ppl.compare({"pooled": mcmc.fit(pooled, frame, seed=0), "partial": longer})
    assert loo.index[0] == "partial" and loo["elpd_diff"][1] == pytest.approx(53, abs=5)

    from_polars = mcmc.fit(partial, pl.read_csv(path), seed=0)
    np.testing.assert_array_equal(from_polars.draws["level"], fit.draws["level"])
    backwards = pd.CategoricalDtype(sorted(set(frame["county"]), reverse=True))
    shuffled = frame.sample(frac=1, random_state=0).astype({"county": backwards}).assign(note="x")
    other = mcmc.fit(partial, shuffled, seed=1).summary().to_pandas().loc[table.index]
    errors = (other["mean"] - table["mean"]) / np.hypot(other["mcse"], table["mcse"])
    assert errors.abs().max() < 4.5
