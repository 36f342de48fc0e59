"""ppl amid a program's JAX settings and transformations, and the limits of its process."""

import contextlib
import signal

import jax
import numpy as np
import pytest

import ppl
from ppl import distributions as dist
from ppl import effects
from ppl.inference import bp, laplace
from ppl.runtime import limits
from ppl.runtime.stepping import run_in_chunks

DATA = {"y": np.array([[1.0, 2.0], [np.nan, 1.0], [2.0, 0.0]])}


pytestmark = pytest.mark.filterwarnings("ignore::ppl.errors.DataWarning")


def model(y):
    mean = ppl.sample("mean", dist.Normal(np.zeros(2), 1).independent(1))
    with ppl.plate("row", 3):
        ppl.observe("y", dist.Normal(mean, 1).independent(1), y)


@pytest.mark.long
def test_a_programs_settings_change_no_result():
    def results():
        fit = laplace.fit(model, DATA, seed=0)
        return fit.mean("mean"), fit.predict(seed=0)["y"], ppl.simulate(model, DATA, seed=0)["y"]

    expected = results()
    with contextlib.ExitStack() as stack:
        for setting in (
            jax.numpy_rank_promotion("raise"),
            jax.numpy_dtype_promotion("strict"),
            jax.debug_nans(True),
            jax.debug_infs(True),
            jax.default_prng_impl("rbg"),
            jax.threefry_partitionable(False),
            jax.legacy_prng_key("error"),
            jax.transfer_guard("disallow"),
            jax.check_tracer_leaks(True),
        ):
            stack.enter_context(setting)
        found = results()
        assert jax.config.jax_numpy_rank_promotion == "raise"
    np.testing.assert_allclose(found[0], [1, 0.75])
    np.testing.assert_equal(found, expected)


@pytest.mark.long
def test_a_model_runs_by_hand_under_strict_settings():
    def counts(y=None):
        rate = ppl.sample("rate", dist.Gamma(2, np.ones(2)))
        return ppl.observe("y", dist.Poisson(rate).expand((3, 2)), y)

    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.default_prng_impl("rbg"),
    ):
        y = np.asarray(effects.seed(counts, 0)())
        slope = jax.grad(ppl.log_joint(counts, {"y": y}))({"rate": np.ones(2)})["rate"]
    np.testing.assert_array_equal(y, effects.seed(counts, 0)())
    np.testing.assert_allclose(slope, y.sum(axis=0) - 3, atol=1e-5)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad])
@pytest.mark.parametrize("call", [ppl.fit, laplace.fit, ppl.simulate])
def test_a_fit_inside_a_transformation_is_refused(transform, call):
    with pytest.raises(ppl.ModelError, match=r"(?s)inside jax\.jit.*log_joint.*test_system"):
        transform(lambda y: call(model, {"y": y}))(np.ones((3, 2)))


@pytest.mark.parametrize("engine", [laplace, bp])
def test_the_default_precision_is_that_of_the_fits_device(monkeypatch, engine):
    cpu = jax.devices("cpu")[:1]
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert engine.fit(model, DATA, devices=cpu).dtype == "float64"
    with jax.default_device(cpu[0]):
        assert engine.fit(model, DATA).dtype == "float64"


def test_a_mutable_reference_is_refused():
    def mutating():
        cell = jax.new_ref(0.0)
        cell[...] = ppl.sample("a", dist.Normal(0, 1))
        ppl.observe("y", dist.Normal(cell[...], 1), 1.0)

    with pytest.raises(ppl.ModelError, match=r"(?s)mutable references.*test_system"):
        laplace.fit(mutating)


def test_an_ignored_ctrl_c_stays_ignored():
    class Run:
        step, total = 0, 2
        finished = property(lambda run: run.step == run.total)

        def advance(self, most):
            signal.raise_signal(signal.SIGINT)
            self.step += 1

    run, before = Run(), signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        run_in_chunks(run, label="Count", progress=False)
    finally:
        signal.signal(signal.SIGINT, before)
    assert run.finished


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "1000000"}),
        ("0::/job/step", {"job/memory.max": "1000000", "job/step/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/docker/unseen", {"memory/memory.limit_in_bytes": "1000000"}),
    ],
)
def test_a_containers_memory_limit_is_heeded(monkeypatch, tmp_path, membership, files):
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(limits, "_GROUPS", tmp_path)
    assert limits.physical_memory() == 1e6
    with pytest.raises(ppl.InferenceError, match="this process may use"):
        ppl.simulate(model, DATA, draws=10**4)
