"""A fit crosses to another process with its model as fitted, and without the data it never read."""

import copy
import pickle
import subprocess
import sys
import warnings

import jax
import numpy as np
import pandas as pd
import pytest

import ppl
from ppl import distributions as dist
from ppl.inference import bp, em, exact, guides, laplace, mcmc, optimize, sbi, smc, svi, vbem

FRAME = pd.DataFrame({"x": [1.0, 2, 3], "y": [2.1, 3.9, 6.0], "email": ["ann@a", "bo@b", "cy@c"]})
NEW = {"x": [10.0], "y": [np.nan]}


def regression(times):
    def model(data):
        slope = ppl.sample("slope", dist.Normal(0, 5))
        ppl.deterministic("double", 2 * slope)
        with ppl.plate("row", len(data["x"])):
            ppl.observe("y", dist.Normal(times(slope) * data["x"], 0.5), data["y"])

    return model


def guide(data):
    ppl.sample("slope", dist.Normal(ppl.param("centre", 1.0), 0.1))


ENGINES = {
    "exact": lambda model: exact.fit(model, FRAME),
    "bp": lambda model: bp.fit(model, FRAME),
    "laplace": lambda model: laplace.fit(model, FRAME, seed=0),
    "optimize": lambda model: optimize.fit(model, FRAME, seed=0),
    "em": lambda model: em.fit(model, FRAME, seed=0),
    "vbem": lambda model: vbem.fit(model, FRAME, seed=0),
    "nuts": lambda model: mcmc.fit(model, FRAME, seed=0, draws=50, warmup=50, chains=1),
    "gibbs": lambda model: mcmc.fit(model, FRAME, seed=0, draws=50, kernel=mcmc.Gibbs()),
    "smc": lambda model: smc.fit(model, FRAME, seed=0, particles=100),
    "svi": lambda model: svi.fit(model, guides.MeanField(), FRAME, seed=0, steps=100),
    "guide": lambda model: svi.fit(model, guide, FRAME, seed=0, steps=100),
    "flow": lambda model: svi.fit(model, guides.Flow(), FRAME, seed=0, steps=20),
    "abc": lambda model: sbi.fit(model, FRAME, seed=0, method="abc", simulations=500),
    "npe": lambda model: sbi.fit(model, FRAME, seed=0, method="npe", simulations=200),
}
QUICK = ("exact", "laplace")


@pytest.mark.parametrize(
    "engine", [pytest.param(x, marks=() if x in QUICK else pytest.mark.long) for x in ENGINES]
)
def test_a_pickled_fit_gives_the_same_answers(engine):
    scale = np.ones(1)
    with warnings.catch_warnings(action="ignore", category=ppl.ConvergenceWarning):
        fit = ENGINES[engine](regression(lambda slope: scale[0] * slope))
    scale[0] = 9.0
    pickled = pickle.dumps(fit)
    other = pickle.loads(pickled)
    assert b"ann@a" not in pickled
    assert str(other) == str(fit)
    if engine == "bp":  # it has no joint draws
        return
    assert (other.sample(5, seed=0)["slope"] == fit.sample(5, seed=0)["slope"]).all()
    drawn = other.predict(NEW, draws=20, seed=0)
    assert (drawn["y"] == fit.predict(NEW, draws=20, seed=0)["y"]).all()
    assert np.abs(drawn["y"][:, 0] - 10 * drawn["slope"]).max() < 2.5


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::ppl.ConvergenceWarning")
@pytest.mark.parametrize("engine", [laplace, vbem, em])
def test_a_fit_that_sums_out_latents_is_pickled(engine):
    def mixture(y):
        centres = ppl.sample("centres", dist.Normal(np.array([-3.0, 3.0]), 1))
        with ppl.plate("row", len(y)):
            side = ppl.sample("side", dist.Categorical([0.5, 0.5]))
            ppl.observe("y", dist.Normal(centres[side], 1), y)

    fit = engine.fit(mixture, [-3.0, -2.0, 0.0, 3.0], seed=0)
    other = pickle.loads(pickle.dumps(fit))
    assert str(other) == str(fit)
    assert (other.predict(draws=5, seed=0)["y"] == fit.predict(draws=5, seed=0)["y"]).all()


def test_a_copy_is_as_immutable_as_the_fit():
    fit = copy.deepcopy(exact.fit(regression(jax.jit(jax.checkpoint(lambda slope: slope))), FRAME))
    assert str(pickle.loads(pickle.dumps(fit.summary()))) == str(fit)
    assert not fit._origin.problem.data.arguments["data"]["x"].flags.writeable
    assert fit.predict(NEW, draws=3)["y"].shape == (3, 1)


def test_unpickling_leaves_the_programs_classes_alone():
    slope = 1.0

    class Line:
        def times(self, x):
            return slope * x

    fit = copy.deepcopy(exact.fit(regression(Line().times), FRAME))
    slope = 9.0
    assert Line().times(1) == 9.0
    drawn = fit.predict(NEW, draws=20, seed=0)
    assert np.abs(drawn["y"][:, 0] - 10 * drawn["slope"]).max() < 2.5


def test_what_cannot_be_pickled_is_named():
    rows = (row for row in range(3))
    fit = exact.fit(regression(lambda slope: slope if rows else 0), FRAME)
    with pytest.raises(ppl.ModelError, match=r"cannot be pickled.*generator"):
        pickle.dumps(fit)


WORKER = """
import pickle, sys, ppl
from ppl import distributions as dist
from ppl.inference import exact
class Settings:
    scale = 3.0
    def times(self, x): return self.scale * x
class Own(dist.Bernoulli):
    def log_density(self, value): return super().log_density(value)
def model(): ppl.deterministic("d", settings.times(ppl.sample("b", Own(1.0))) + shift)
settings, shift = Settings(), 1.0
own = exact.fit(model)
Settings.scale = shift = 100.0
given = pickle.load(sys.stdin.buffer)
pickle.dump((own, given.predict({"x": [10.0], "y": [0.0]}, draws=5, seed=0)), sys.stdout.buffer)
"""


@pytest.mark.long
def test_fits_cross_between_processes_both_ways():
    fit = exact.fit(regression(lambda slope: 2 * slope), FRAME)
    command = [sys.executable, "-c", WORKER]
    done = subprocess.run(command, input=pickle.dumps(fit), stdout=subprocess.PIPE, check=True)
    theirs, predicted = pickle.loads(done.stdout)
    assert theirs.predict(draws=1)["d"] == 4.0
    assert (predicted["y"] == fit.predict({"x": [10.0], "y": [0.0]}, draws=5, seed=0)["y"]).all()


MULTIPLIER = 2.0


def looks_up_a_global(y=None):
    ppl.observe("y", dist.Normal(eval("MULTIPLIER") * ppl.sample("x", dist.Normal(0, 9)), 1), y)


def looks_one_up_for_new_data(y=None, scaled=False):
    x = ppl.sample("x", dist.Normal(0, 9))
    ppl.observe("y", dist.Normal(eval("MULTIPLIER") * x if scaled else x, 1), y)


@pytest.mark.parametrize(
    ("model", "data"), [(looks_up_a_global, None), (looks_one_up_for_new_data, {"scaled": True})]
)
def test_a_global_that_only_eval_reads_is_reported_as_not_sent(model, data):
    fit = pickle.loads(pickle.dumps(exact.fit(model, 6.0)))
    with pytest.raises(
        ppl.ModelError, match=r"^The model reads .*'MULTIPLIER', which was not sent"
    ):
        copy.deepcopy(fit).predict(data)


@pytest.mark.long
def test_a_global_that_only_a_simulators_eval_reads_is_reported_as_not_sent():
    def simulate(key, x):
        return eval("MULTIPLIER") * float(x)

    def model(y=None):
        x = ppl.sample("x", dist.Normal(0, 1))
        ppl.observe("y", dist.Simulator(simulate, x, shape=()), y)

    with warnings.catch_warnings(action="ignore", category=ppl.ConvergenceWarning):
        fit = sbi.fit(model, 1.0, seed=0, method="abc", simulations=200)
    with pytest.raises(ppl.ModelError, match="'MULTIPLIER', which was not sent"):
        pickle.loads(pickle.dumps(fit)).predict(draws=2)
