"""What `sbi.fit` and `dist.Simulator` refuse, and how runs resume."""

import signal

import jax
import numpy as np
import pytest

import ppl
from ppl import distributions as dist
from ppl import inference
from ppl.inference import guides, sbi
from ppl.inference.sbi.abc import SequentialABC
from ppl.inference.sbi.npe import NeuralEstimation
from tests.inference.sbi import models

DATA = {"y": 2.0}


@pytest.mark.parametrize(
    "engine", ["mcmc", "svi", "laplace", "optimize", "vbem", "vmp", "em", "exact", "bp"]
)
def test_engines_that_need_a_density_point_here(engine):
    guide = [guides.Flow()] if engine == "svi" else []
    with pytest.raises(ppl.StructureError, match=r"'y'.*no density.*sbi\.fit"):
        getattr(inference, engine).fit(models.measurement, *guide, DATA)


def with_latent(make):
    return lambda y: ppl.observe("y", dist.Simulator(models.in_jax, make()), y)


def with_factor():
    size = ppl.sample("size", dist.Normal(0, 1))
    ppl.factor("pull", -(size**2))
    return size


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (with_latent(lambda: ppl.param("size", 0.0)), "learns no params"),
        (with_latent(lambda: ppl.sample("size", dist.Flat())), "proper prior"),
        (with_latent(lambda: 0.0), "no latent"),
        (with_latent(with_factor), "factor 'pull'"),
        (lambda y: ppl.sample("size", dist.Normal(0, 1)), "needs an observed site"),
    ],
)
def test_models_that_cannot_be_simulated_are_refused(model, message):
    with pytest.raises(ppl.StructureError, match=message):
        sbi.fit(model, DATA)


def test_bad_options_are_refused():
    with pytest.raises(ppl.ModelError, match="'npe' or 'abc'"):
        sbi.fit(models.measurement, DATA, method="snle")
    with pytest.raises(ppl.Error, match="simulations"):
        sbi.fit(models.measurement, DATA, simulations=10)
    with pytest.raises(ppl.ModelError, match=r"jax\.devices"):
        sbi.fit(models.measurement, DATA, devices=["cpu"])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda key, size: size + jax.random.normal(key, (3,)), r"shape \(3,\).*shape \(\)"),
        (lambda key, size: np.random.default_rng(key).normal(size, 1, 3), r"shape \(3,\)"),
        (lambda key, size: None, "one array of numbers"),
        (0.5, "takes a function first"),
    ],
)
def test_a_faulty_simulator_is_named(function, message):
    with pytest.raises(ppl.ModelError, match=message):
        sbi.fit(models.measured_by(function), DATA, method="abc", simulations=100)


def test_a_numpy_simulator_must_be_passed_its_latents():
    def model(y):
        size = ppl.sample("size", dist.Normal(0, 1))
        ppl.observe("y", dist.Simulator(lambda key: models.in_numpy(key, size)), y)

    with pytest.raises(ppl.ModelError, match="not among its inputs"):
        sbi.fit(model, DATA, method="abc", simulations=100)


def test_a_simulators_own_exception_comes_through_with_its_inputs():
    def divide(key, size):
        return float(size) / 0

    with pytest.raises(ZeroDivisionError, match="divide was given the latents"):
        sbi.fit(models.measured_by(divide), DATA, method="abc", simulations=100)


@pytest.mark.long
@pytest.mark.parametrize(
    ("method", "runner", "step"),
    [
        ("abc", SequentialABC, 150),
        ("abc", SequentialABC, 2300),
        ("npe", NeuralEstimation, 5003),
    ],
)
def test_an_interrupted_run_resumes_to_the_same_bits(method, runner, step, tmp_path, monkeypatch):
    advance, options = runner.advance, {"method": method, "simulations": 5000, "seed": 1}

    def advance_until(self, most):
        advance(self, most)
        if self.step >= step:
            signal.raise_signal(signal.SIGINT)

    whole = sbi.fit(models.measurement, DATA, **options)
    options["checkpoint"] = tmp_path / "run"
    with monkeypatch.context() as patch, pytest.warns(ppl.ConvergenceWarning, match="interrupted"):
        patch.setattr(runner, "advance", advance_until)
        assert "not converged" in str(sbi.fit(models.measurement, DATA, **options))
    for _ in range(2):  # the second finds the run finished
        resumed = sbi.fit(models.measurement, DATA, **options)
        np.testing.assert_array_equal(resumed.history, whole.history)
        np.testing.assert_equal(resumed.sample(20, seed=0), whole.sample(20, seed=0))
