"""How runs end, fail, repeat and resume."""

import contextlib
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ppl
from ppl import distributions as dist
from ppl.inference import guides, laplace, optimize, svi
from ppl.inference.svi import run
from tests.inference.accuracy.marks import may_be_far_off
from tests.inference.svi import models

DATA = models.regression_data()
BATCHED = {**DATA, "batch": 10}
CALLS = {
    "automatic": (guides.FullRank(), {}),
    "written": (models.diagonal_guide, {}),
    "automatic with optax": (guides.MeanField(), {"optimizer": optax.adam(0.02)}),
    "written with optax": (models.diagonal_guide, {"optimizer": optax.adam(0.02)}),
}


@pytest.mark.long
@pytest.mark.parametrize(
    "options", [{"steps": 5}, {"steps": 2000, "optimizer": optax.adam(1e-7)}], ids=["short", "slow"]
)
def test_a_run_that_has_not_settled_warns(options):
    with pytest.warns(ppl.ConvergenceWarning, match="has not settled"):
        fit = svi.fit(models.regression, models.diagonal_guide, DATA, seed=0, **options)
    assert not fit.converged and len(fit.history) == options["steps"]


def root_model():
    ppl.observe("y", dist.Normal(0, jnp.sqrt(ppl.sample("variance", dist.Normal(3, 1)))), 0.5)


def root_guide():
    ppl.sample("variance", dist.Normal(ppl.param("loc", 3.0), ppl.param("s", 0.1, models.positive)))


@pytest.mark.long
@pytest.mark.parametrize("guide", [guides.MeanField(), root_guide])
@pytest.mark.parametrize("optimizer", [None, optax.adam(0.05)])
def test_a_nan_loss_names_the_step_and_the_site(guide, optimizer):
    with pytest.raises(ppl.InferenceError, match=r"at step \d+.*Site 'y'.*scale is nan") as caught:
        svi.fit(root_model, guide, optimizer=optimizer, steps=5000, seed=0)
    fit = caught.value.fit
    assert not fit.converged and np.isfinite(fit.history).all()
    assert np.isfinite([fit.mean("variance"), fit.sd("variance")]).all()


def test_steps_that_explode_leave_a_finite_fit():
    with pytest.raises(ppl.InferenceError, match=r"(?s)step \d+.*'beta'.*learning rate") as caught:
        svi.fit(models.regression, models.diagonal_guide, DATA, optimizer=optax.sgd(50.0), seed=0)
    assert all(np.isfinite(value).all() for value in caught.value.fit.params.values())


@contextlib.contextmanager
def interrupted_at(step, monkeypatch):
    """Take small chunks, and press Ctrl-C once the run has passed a step."""
    advance = run.Run.advance

    def advance_a_little(self, most):
        advance(self, 7)
        if self.step >= step:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.warns(ppl.ConvergenceWarning, match="interrupted"):
        patch.setattr(run.Run, "advance", advance_a_little)
        yield


@pytest.mark.long
@pytest.mark.parametrize("call", CALLS)
@may_be_far_off
def test_an_interrupted_run_resumes_to_the_same_bits(call, tmp_path, monkeypatch):
    guide, options = CALLS[call]
    whole = svi.fit(models.regression, guide, BATCHED, seed=3, **options)
    options = {**options, "seed": 3, "checkpoint": tmp_path / "run.ppl"}
    with interrupted_at(len(whole.history) // 2, monkeypatch):
        part = svi.fit(models.regression, guide, BATCHED, **options)
    assert not part.converged and 0 < len(part.history) < len(whole.history)
    for _ in range(2):  # the second finds the run finished
        resumed = svi.fit(models.regression, guide, BATCHED, **options)
        np.testing.assert_array_equal(resumed.history, whole.history)
        np.testing.assert_array_equal(resumed.sd("beta"), whole.sd("beta"))
        assert resumed.log_evidence == whole.log_evidence
    np.testing.assert_array_equal(ppl.load(options["checkpoint"]).mean("beta"), whole.mean("beta"))
    with pytest.raises(ppl.DataError, match="optimizer="):
        svi.fit(models.regression, guide, BATCHED, **options | {"optimizer": optax.adam(0.5)})


ENGINES = {
    "automatic": lambda data: svi.fit(models.regression, guides.FullRank(), data, seed=0),
    "written": lambda data: svi.fit(models.regression, models.diagonal_guide, data, seed=0),
    "optax": lambda data: svi.fit(
        models.regression, models.diagonal_guide, data, optimizer=optax.adam(0.02), seed=0
    ),
    "laplace": lambda data: laplace.fit(models.regression, data, seed=0),
    "optimize": lambda data: optimize.fit(models.regression, data, seed=0),
}


@pytest.mark.long
@pytest.mark.parametrize("engine", ENGINES)
@may_be_far_off
def test_new_data_of_the_same_shapes_compile_nothing(engine, caplog):
    first = ENGINES[engine](DATA)
    with jax.log_compiles():
        other = ENGINES[engine](models.regression_data(seed=1))
        again = ENGINES[engine](DATA)
        other.sample(10)
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]
    np.testing.assert_array_equal(again.mean("beta"), first.mean("beta"))
    mean = models.regression_truth(**models.regression_data(seed=1))[0]
    np.testing.assert_allclose(other.mean("beta"), mean, atol=0.02)
