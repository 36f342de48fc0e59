"""A network read from a file is a model like any other."""

import dataclasses

import numpy as np
import pytest

import ppl
from tests.formats.samples import LAWN


@pytest.fixture
def lawn(tmp_path):
    (tmp_path / "lawn.bif").write_text(LAWN)
    return ppl.read_bif(tmp_path / "lawn.bif")


def test_condition_and_do_take_state_names(lawn):
    seen = ppl.log_joint(ppl.condition(lawn, {"hose": "on", "wet": "soaked"}))
    done = ppl.log_joint(ppl.condition(ppl.do(lawn, {"hose": "on"}), {"wet": 2}))
    assert seen({"rain": 1}) == pytest.approx(np.log(0.8 * 0.4 * 0.3))
    assert done({"rain": 1}) == pytest.approx(np.log(0.8 * 0.3))


def test_a_plate_of_cases(lawn):
    def cases():
        with ppl.plate("case", 2):
            lawn()

    log_joint = ppl.log_joint(ppl.condition(cases, {"wet": ["dry", "damp"], "hose": [1, 0]}))
    expected = (0.8 * 0.6 * 1.0) * (0.2 * 0.1 * 0.25)
    assert log_joint({"rain": np.array([1, 0])}) == pytest.approx(np.log(expected))


@pytest.mark.long
def test_simulation(lawn):
    soaked = ppl.simulate(lawn, draws=4000, seed=0)["wet"] == 2
    expected = 0.2 * (0.1 * 0.75 + 0.9 * 0.5) + 0.8 * 0.4 * 0.3
    assert abs(soaked.mean() - expected) < 4 * np.sqrt(expected * (1 - expected) / 4000)


def test_it_cannot_be_changed(lawn):
    with pytest.raises(dataclasses.FrozenInstanceError):
        lawn.variables = ()
    with pytest.raises(ValueError, match="read-only"):
        lawn.variables[0].table[0] = 1
