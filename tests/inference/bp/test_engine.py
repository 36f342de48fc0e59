import itertools
import json
import os
import signal
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.inference import bp
from ppl.inference.bp.runs import DiscreteRun
from tests.formats.samples import LAWN

FIELD = np.random.default_rng(0).normal(size=(3, 3))
READINGS = np.array([0.3, -0.2, 1.4, 0.9, 2.0])
TRANSITIONS = np.array([[0.8, 0.2, 0.0], [0.1, 0.6, 0.3], [0.0, 0.5, 0.5]])


def ising(field, coupling=0.2):
    with ppl.plate("row", field.shape[0]), ppl.plate("column", field.shape[1]):
        spin = 2 * ppl.sample("up", dist.Bernoulli(0.5)) - 1
    ppl.factor("field", field * spin)
    ppl.factor("vertical", coupling * spin[1:] * spin[:-1])
    ppl.factor("horizontal", coupling * spin[:, 1:] * spin[:, :-1])


def hidden_markov(y):
    first, rows = dist.Categorical(np.full(3, 1 / 3)), jnp.asarray(TRANSITIONS)
    z = ppl.sample("z", dist.MarkovChain(first, lambda z: dist.Categorical(rows[z]), len(y)))
    ppl.observe("y", dist.Normal(z, 1), y)


def random_walk(y, centre=0.0):
    walk = dist.MarkovChain(dist.Normal(centre, 1), lambda x: dist.Normal(x, 1), len(y))
    ppl.observe("y", dist.Normal(ppl.sample("x", walk), 1), y)


@pytest.fixture
def lawn(tmp_path):
    (tmp_path / "lawn.bif").write_text(LAWN)
    return ppl.read_bif(tmp_path / "lawn.bif")


def test_a_hidden_markov_model_is_exact():
    paths = np.array(list(itertools.product(range(3), repeat=5)))
    weights = TRANSITIONS[paths[:, :-1], paths[:, 1:]].prod(1) / 3
    weights *= stats.norm.pdf(READINGS, paths).prod(1)
    fit = bp.fit(hidden_markov, READINGS)
    assert_allclose(fit.probs("z"), np.tensordot(weights, np.eye(3)[paths], 1) / weights.sum())
    assert fit.log_evidence == pytest.approx(np.log(weights.sum()))
    assert (fit.converged, fit.evidence_kind, fit.diagnostics["sweeps"]) == (True, "exact", 2)
    assert_array_equal(bp.most_probable(hidden_markov, READINGS)["z"], paths[weights.argmax()])


def test_a_grid_is_close_and_says_that_it_is_an_estimate():
    spins = np.reshape(list(itertools.product([-1, 1], repeat=9)), (-1, 3, 3))
    bonds = (spins[:, 1:] * spins[:, :-1]).sum((1, 2)) + (spins[..., 1:] * spins[..., :-1]).sum(
        (1, 2)
    )
    weights = np.exp((FIELD * spins).sum((1, 2)) + 0.2 * bonds)
    fit = bp.fit(ising, FIELD)
    assert_allclose(fit.mean("up"), np.average(spins > 0, 0, weights), atol=2e-3)
    assert fit.log_evidence == pytest.approx(np.log(weights.mean()), abs=5e-3)
    assert (fit.converged, fit.evidence_kind) == (True, "estimate")
    assert "up[2, 2]" in str(fit.summary())
    assert_array_equal(bp.most_probable(ising, FIELD)["up"], spins[weights.argmax()] > 0)
    with pytest.raises(ppl.InferenceError, match=r"exact\.fit"):
        fit.sample(1)


@pytest.mark.parametrize("centre", [0.0, 1e9])
@pytest.mark.parametrize("options", [{}, {"schedule": "parallel", "damping": 0.5}])
def test_a_gaussian_chain_is_exact_however_far_from_zero(centre, options):
    prior = np.minimum.outer(*[np.arange(1.0, 6)] * 2)
    covariance = np.linalg.inv(np.linalg.inv(prior) + np.eye(5))
    fit = bp.fit(random_walk, (READINGS + centre, centre), **options)
    assert_allclose(fit.mean("x") - centre, covariance @ READINGS, atol=1e-6)
    assert_allclose(fit.sd("x"), np.sqrt(np.diag(covariance)))
    expected = stats.multivariate_normal(cov=prior + np.eye(5)).logpdf(READINGS)
    assert fit.log_evidence == pytest.approx(expected, abs=1e-5)


def test_a_cluster_graph_removes_the_loop_of_a_network(lawn):
    expected = 0.2 * (0.1 * 0.75 + 0.9 * 0.5) + 0.8 * 0.4 * 0.3
    assert not bp.fit(lawn).diagnostics["tree"]
    fit = bp.fit(lawn, graph="cluster", update="belief-update", init={"rain": "yes"})
    assert fit.probs("wet")[2] == pytest.approx(expected)
    assert fit.evidence_kind == "exact"


def test_evidence_on_every_variable(lawn):
    fit = bp.fit(ppl.condition(lawn, {"rain": "no", "hose": "on", "wet": "damp"}))
    assert fit.log_evidence == pytest.approx(np.log(0.8 * 0.4 * 0.6))


@pytest.mark.parametrize("engine", [bp.fit, bp.most_probable])
@pytest.mark.parametrize("more", [{}, {"wet": "dry"}])
def test_impossible_evidence_is_an_error(lawn, engine, more):
    def model():
        ppl.factor("dry", jnp.where(lawn()["wet"] == 0, 0, -jnp.inf))

    with pytest.raises(ppl.DataError, match="probability zero"):
        engine(ppl.condition(model, {"rain": "yes", "hose": "on", **more}))


def test_oscillation_warns_and_damping_cures_it():
    data = np.full((4, 4), 0.1), -1.0
    with pytest.warns(ppl.ConvergenceWarning, match="not converged after 100 sweeps.*damping"):
        assert not bp.fit(ising, data, damping=0, steps=100, init={"up": 1}).converged
    with pytest.warns(
        ppl.ConvergenceWarning, match="have converged, but"
    ):  # on one of two checkerboards
        assert bp.fit(ising, data, init={"up": 1}).diagnostics["optimizer_converged"]


@pytest.mark.parametrize(
    ("model", "data", "name"), [(ising, FIELD, "up"), (random_walk, (READINGS + 1e6, 1e6), "x")]
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, model, data, name):
    options = {"schedule": "parallel", "damping": 0.5, "update": "belief-update", "seed": 1}
    whole, path = bp.fit(model, data, **options), tmp_path / "run.ppl"
    with pytest.warns(ppl.ConvergenceWarning):
        bp.fit(model, data, steps=len(whole.history) - 3, checkpoint=path, **options)
    assert len(ppl.load(path).history) == len(whole.history) - 3
    resumed = bp.fit(model, data, checkpoint=path, **options)
    assert_array_equal(resumed.history, whole.history)
    assert_array_equal(resumed.mean(name), whole.mean(name))
    with pytest.raises(ppl.DataError, match="damping"):
        bp.fit(model, data, checkpoint=path, **{**options, "damping": 0.1})


def test_ctrl_c_keeps_the_beliefs_so_far(monkeypatch):
    advance = DiscreteRun.advance

    def interrupted(run, most):
        advance(run, 3)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(DiscreteRun, "advance", interrupted)
    with pytest.warns(ppl.ConvergenceWarning, match="interrupted after 3 sweeps"):
        fit = bp.fit(ising, FIELD)
    assert not fit.converged
    assert_allclose(fit.probs("up").sum(-1), 1)


def test_single_precision():
    single = bp.fit(ising, FIELD, dtype="float32").probs("up")
    assert single.dtype == np.float32
    assert_allclose(single, bp.fit(ising, FIELD).probs("up"), atol=1e-4)


@pytest.mark.long
def test_several_devices_give_the_same_answer():
    script = (
        "import jax; from tests.inference.bp.test_engine import *;"
        "print(bp.fit(ising, FIELD, devices=jax.devices()).mean('up').tolist())"
    )
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "5", "JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment)
    assert_allclose(json.loads(output), bp.fit(ising, FIELD).mean("up"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"graph": "clustre"}, "Did you mean 'cluster'"),
        ({"schedule": "random"}, "'parallel', 'sequential'"),
        ({"damping": 1}, "below 1"),
        ({"damping": float("nan")}, "below 1"),
        ({"steps": 2.5}, "whole number"),
        ({"devices": []}, "jax.devices"),
        ({"init": {"upp": 0}}, "Did you mean 'up'"),
        ({"init": {"up": 2}}, "from 0 to 1"),
        ({"init": {"up": [0, 1]}}, r"shape \(3, 3\)"),
    ],
)
def test_mistaken_options(options, message):
    with pytest.raises(ppl.ModelError, match=message):
        bp.fit(ising, FIELD, **options)


def test_a_model_of_another_kind_is_refused():
    with pytest.raises(ppl.StructureError, match="'rate'"):
        bp.fit(lambda: ppl.sample("rate", dist.Gamma(2, 1)))


def test_a_table_with_nan_is_an_error():
    def model():
        ppl.factor("root", jnp.sqrt((ppl.sample("z", dist.Categorical([0.25] * 4)) - 1) ** 2 - 0.5))

    with pytest.raises(ppl.ModelError, match="'root'"):
        bp.fit(model)


@pytest.mark.parametrize("name", ["earthquake", "cancer"])
def test_published_polytrees(reference_data, name):
    network = ppl.read_bif(reference_data / "bayesnets" / f"{name}.bif")
    for query in json.loads((reference_data / "bayesnets" / f"{name}.json").read_text())["queries"]:
        fit = bp.fit(ppl.condition(network, query["evidence"]))
        assert fit.log_evidence == pytest.approx(query["log_evidence"], abs=1e-9)
        for site, expected in query["marginals"].items():
            assert_allclose(fit.probs(site), expected, atol=1e-9)
