import contextlib
import subprocess
import sys

import numpy as np
import pytest

import ppl
from tests.results import format1_gaps as stored
from tests.results import format1_layers


@pytest.mark.parametrize("model", [stored.unread, stored.recorded, stored.read_as_true])
def test_released_fits_with_gaps_open_with_their_models(model):
    is_wrong = model is stored.read_as_true
    told = pytest.warns(ppl.DataWarning, match="did not impute")
    with told if is_wrong else contextlib.nullcontext():
        fit = ppl.load(stored.FOLDER / f"gaps_{model.__name__}.npz", model)
    rain = fit.predict(keep_observed=True, seed=0)["rain"]
    assert (rain[:, [0, 2, 3]] == [1, 0, 1]).all()
    assert abs(rain[:, 1].mean() - fit.mean("chance")) < 4.5 * 0.5 / np.sqrt(len(rain))
    assert (fit.log_likelihood()["rain"][..., 1] == 0).all()


def test_a_released_fit_with_dropout_opens_with_its_model():
    fit = ppl.load(format1_layers.PATH, format1_layers.model)
    assert 0 < (fit.mean("mean") == 0).sum() < 8
    for data in (None, {"x": np.eye(8)}):
        np.testing.assert_allclose(fit.predict(data, draws=1)["mean"][0], fit.mean("mean"))


def test_every_kind_of_posterior_opens_in_a_process_that_has_run_no_engine():
    program = """
import pathlib, sys, ppl
assert "ppl.results.prediction.predictive" not in sys.modules  # it would slow every start
for path in pathlib.Path(sys.argv[1]).glob("*.npz"):
    print(ppl.load(path)._posterior.kind)
"""
    command = [sys.executable, "-c", program, stored.FOLDER]
    kinds = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert {"thinned draws", "simulated", "finite marginals"} <= set(kinds.splitlines())
