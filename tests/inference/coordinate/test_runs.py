"""Restarts, checkpoints, files, predictions, minibatches and refusals."""

import signal

import numpy as np
import pytest

import ppl
from ppl import distributions as dist
from ppl.inference import em, vbem
from ppl.inference.coordinate.multistart import MultiStart
from tests.inference.coordinate.checks import assert_close
from tests.results.format1 import FOLDER

COUNTS = np.random.default_rng(0).poisson(np.tile([2.0, 2.0, 15.0], 200))


def mixture(counts=None, rows=600, batch_size=None):
    weights = ppl.sample("weights", dist.Dirichlet(np.ones(2)))
    with ppl.plate("cluster", 2):
        rate = ppl.sample("rate", dist.Gamma(1, 0.1))
    ppl.deterministic("average", weights @ rate)
    with ppl.plate("row", rows, batch_size=batch_size) as index:
        z = ppl.sample("z", dist.Categorical(weights))
        ppl.observe("counts", dist.Poisson(rate[z]), None if counts is None else counts[index])


@pytest.fixture(scope="module")
def fit():
    return vbem.fit(mixture, COUNTS, restarts=3, seed=0)


@pytest.mark.long
def test_the_best_start_is_kept(fit):
    starts = fit.diagnostics["starts"]
    assert len(starts) == 3 and fit.log_evidence == fit.history[-1] >= starts.max() - 1e-3


@pytest.mark.long
def test_predictions_and_new_rows(fit):
    drawn = fit.predict({"rows": 5}, draws=2000, seed=0)["counts"]
    assert drawn.shape == (2000, 5)
    assert abs(drawn.mean() - COUNTS.mean()) < 4 * COUNTS.std() / np.sqrt(drawn.size)
    z = fit.sample(20, {"counts": np.array([0, 30]), "rows": 2}, seed=0)["z"]
    assert (z == np.argsort(fit.mean("rate"))).all()


@pytest.mark.long
def test_a_saved_fit_is_unchanged(fit, tmp_path):
    fit.save(tmp_path / "fit")
    loaded = ppl.load(tmp_path / "fit", mixture)
    assert_close(loaded.probs("z"), fit.probs("z"))
    assert_close(loaded.marginal("rate").rate, fit.marginal("rate").rate)
    assert_close(loaded.mean("average"), fit.mean("average"))
    assert "rate[1]" in str(loaded) and loaded.predict(draws=3)["counts"].shape == (3, 600)


@pytest.mark.long
def test_files_of_format_1_still_open():
    """They hold fits of `mixture` to the counts 1 and 90."""
    stored = ppl.load(FOLDER / "vbem.npz", mixture)
    assert_close(stored.marginal("rate").concentration, [2, 91])
    assert stored.predict(draws=3)["counts"].shape == (3, 2)
    stored = ppl.load(FOLDER / "em.npz", mixture)
    assert_close(stored.mean("rate"), [1 / 1.1, 90 / 1.1])
    assert_close(stored.probs("z"), np.eye(2))


@pytest.mark.long
@pytest.mark.parametrize("batch_size", [None, 50])
def test_an_interrupted_run_resumes(batch_size, tmp_path, monkeypatch):
    data, advance = {"counts": COUNTS, "batch_size": batch_size}, MultiStart.advance
    whole = vbem.fit(mixture, data, restarts=3, seed=0)

    def interrupted(run, most):
        if run.objectives and run.current:
            signal.raise_signal(signal.SIGINT)
        advance(run, most)

    with monkeypatch.context() as patch, pytest.warns(ppl.ConvergenceWarning, match="interrupted"):
        patch.setattr(MultiStart, "advance", interrupted)
        assert not vbem.fit(
            mixture, data, restarts=3, seed=0, checkpoint=tmp_path / "run"
        ).converged
    resumed = vbem.fit(mixture, data, restarts=3, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(resumed.history, whole.history)
    np.testing.assert_array_equal(resumed.diagnostics["starts"], whole.diagnostics["starts"])


@pytest.mark.long
def test_minibatches_reach_the_full_batch_optimum(fit):
    noisy = vbem.fit(mixture, {"counts": COUNTS, "batch_size": 50}, seed=0)
    assert noisy.converged and noisy.diagnostics["minibatches"] == "used"
    assert 0 <= fit.log_evidence - noisy.log_evidence < 0.01
    assert np.abs(np.sort(noisy.mean("rate")) - np.sort(fit.mean("rate"))).max() < 0.01
    assert noisy.probs("z").shape == (600, 2)


def test_too_few_steps_warn():
    with pytest.warns(ppl.ConvergenceWarning, match="still changing after 2 steps"):
        assert not vbem.fit(mixture, COUNTS, steps=2, seed=0).converged


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"init": {"z": 2}}, "states from 0 to 1"),
        ({"init": {"rate": [1.0, -1.0]}}, "init gives 'rate'"),
        ({"init": {"rates": 1.0}}, "'rates'"),
        ({"restarts": 0}, "restarts"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(ppl.ModelError, match=words):
        vbem.fit(mixture, COUNTS, **options)


def test_models_that_need_another_engine():
    def unbounded():
        ppl.observe("y", dist.Normal(ppl.sample("count", dist.Poisson(3.0)), 1), 2.5)

    with pytest.raises(ppl.StructureError, match=r"(?s)'count'.*test_runs.py.*mcmc.Gibbs"):
        vbem.fit(unbounded)
    with pytest.raises(ppl.ModelError, match=r"nothing for em\.fit to estimate"):
        em.fit(unbounded)
