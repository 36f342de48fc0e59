"""The stored fits by simulation, which every later release must still open.

`python -m tests.inference.sbi.test_stored` wrote them. Leave them so.
"""

import numpy as np
import pytest

import ppl
from benchmarks import two_moons
from ppl.inference import sbi
from tests.inference.sbi import models
from tests.results.format1 import FOLDER


def test_a_fit_by_abc_of_format_1_still_opens():
    fit = ppl.load(FOLDER / "abc.npz", models.measurement)
    models.assert_near(fit, "size", models.posterior_given(2.0))


@pytest.mark.long
def test_an_estimator_of_format_1_still_answers():
    """Two moons, since a normal posterior would leave the flow's layers nothing to do."""
    fit, x = ppl.load(FOLDER / "npe.npz", two_moons.two_moons), np.array([0.1, -0.3])
    exact = two_moons.exact_draws(x, 1000, np.random.default_rng(0))
    assert two_moons.neighbour_score(exact, fit.sample(len(exact), x, seed=0)["theta"]) < 0.65


if __name__ == "__main__":
    sbi.fit(models.measurement, {"y": 2.0}, method="abc", seed=0).save(FOLDER / "abc.npz")
    sbi.fit(two_moons.two_moons, np.zeros(2), seed=0).save(FOLDER / "npe.npz")
