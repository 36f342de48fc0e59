"""Networks as params, and priors over their weights."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ppl
from ppl import distributions as dist
from ppl.inference import guides, svi
from ppl.inference.svi.run import Run
from ppl.inference.svi.steppers.first_order import OptaxStepper
from ppl.structure.dependence.alignment import Reads
from tests.inference.svi import models

DATA = models.regression_data()


def linear(library):
    """A layer from three inputs to one output, and how it is applied to rows."""
    if library == "equinox":
        return eqx.nn.Linear(3, 1, use_bias=False, key=jax.random.key(0)), jax.vmap
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    return nnx.Linear(3, 1, use_bias=False, rngs=nnx.Rngs(0)), lambda layer: layer


@pytest.mark.long
@pytest.mark.parametrize("library", ["equinox", pytest.param("flax", marks=pytest.mark.oldest)])
def test_a_network_as_a_param_reaches_least_squares(library, tmp_path):
    layer, on_rows = linear(library)
    before = np.array(jax.tree.leaves(layer))

    def model(X, y=None):
        with ppl.plate("row", len(X)):
            mean = ppl.deterministic("mean", on_rows(ppl.param("layer", layer))(X)[:, 0])
            ppl.observe("y", dist.Normal(mean, 1), y)

    fit = svi.fit(model, guides.Point(), DATA, optimizer=optax.adam(0.05), seed=0)
    assert isinstance(fit.params["layer"], type(layer))
    np.testing.assert_array_equal(jax.tree.leaves(layer), before)
    fit.save(tmp_path / "fit.npz")
    means = ppl.load(tmp_path / "fit.npz", model).predict({"X": np.eye(3)}, draws=1)["mean"][0]
    np.testing.assert_allclose(means, np.linalg.lstsq(DATA["X"], DATA["y"])[0], atol=0.01)


@pytest.mark.long
@pytest.mark.parametrize("library", ["equinox", pytest.param("flax", marks=pytest.mark.oldest)])
def test_a_prior_over_weights_is_bayesian_regression(library):
    layer, on_rows = linear(library)

    def model(X, y):
        drawn = ppl.sample_weights("layer", layer, dist.Normal(0, 2))
        ppl.observe("y", dist.Normal(on_rows(drawn)(X)[:, 0], 1), y)

    mean, precision, evidence = models.regression_truth(**DATA)
    fit = svi.fit(model, guides.FullRank(), DATA, seed=0)
    name = {"equinox": "layer.weight", "flax": "layer.kernel.value"}[library]
    np.testing.assert_allclose(fit.mean(name).ravel(), mean, atol=0.01)
    np.testing.assert_allclose(fit.sd(name).ravel() ** 2, np.diag(np.linalg.inv(precision)), 0.04)
    assert fit.log_evidence == pytest.approx(evidence, abs=0.02)


def test_a_function_chooses_the_prior_of_each_array():
    def prior(name, array):
        return dist.Normal(array, 1e-9) if name.endswith("weight") else None

    network = {"weight": np.arange(6.0).reshape(2, 3), "bias": np.ones(2), "count": np.arange(2)}
    draws = ppl.simulate(lambda: ppl.sample_weights("net", network, prior), draws=1, seed=0)
    assert list(draws) == ["net.weight"]
    np.testing.assert_allclose(draws["net.weight"][0], network["weight"], atol=1e-7)


@pytest.mark.parametrize(
    "network, prior, message",
    [
        ({"w": np.zeros(3)}, dist.Normal(np.zeros(2), 1), r"'net.w'.*does not broadcast"),
        ({"w": np.arange(3)}, dist.Normal(0, 1), "holds floating arrays"),
        ({"w": np.zeros(3)}, dist.Normal, "net.w"),
    ],
)
def test_mistakes_in_a_prior_over_weights(network, prior, message):
    with pytest.raises(ppl.ModelError, match=message):
        ppl.simulate(lambda: ppl.sample_weights("net", network, prior), draws=1)


def pooled(z, window):
    return jax.lax.reduce_window(z, -jnp.inf, jax.lax.max, window, (1, 1, 1), "SAME")


@pytest.mark.parametrize(
    "layer, by_row",
    [
        (lambda z: jax.lax.conv(z, np.ones((2, 2, 3)), (1,), "SAME"), True),
        (lambda z: pooled(z, (1, 1, 2)), True),
        (lambda z: jax.nn.softmax(z.reshape(4, 8)).reshape(z.shape), True),
        (lambda z: pooled(z, (2, 1, 1)), False),
        (lambda z: z - z.mean(axis=0), False),
        (lambda z: jnp.cumsum(z, axis=0), False),
        (lambda z: z.reshape(8, 4).T.reshape(z.shape), False),
    ],
)
def test_which_layers_keep_rows_apart(layer, by_row):
    reads = Reads(lambda values, _: {"out": layer(values["z"])}, {"z": np.zeros((4, 2, 4))}, ())
    assert ((0, 0) in reads.pairs("out", "z")) == by_row


@pytest.mark.long
def test_a_deep_network_stops_by_itself_unless_its_rate_is_too_low():
    network = eqx.nn.MLP(1, 1, 24, 2, jnp.tanh, key=jax.random.key(0))
    x = np.linspace(-2, 2, 50)[:, None]
    data = {"y": np.sin(2 * x) + 0.1 * np.random.default_rng(0).normal(size=x.shape)}

    def model(y):
        ppl.observe("y", dist.Normal(jax.vmap(ppl.param("net", network))(x), 0.5), y)

    fit = svi.fit(model, guides.Point(), data, seed=0)
    assert fit.converged and fit.diagnostics["steps"] < 20_000
    np.testing.assert_allclose(jax.vmap(fit.params["net"])(x), np.sin(2 * x), atol=0.2)
    with pytest.warns(ppl.ConvergenceWarning):
        svi.fit(model, guides.Point(), data, steps=2000, optimizer=optax.adam(1e-8), seed=0)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::ppl.errors.ConvergenceWarning")
def test_a_deep_networks_average_does_not_depend_on_chunks(monkeypatch):
    def model():  # every weight rises by 1 at each step
        layers = ppl.param("layers", [np.zeros((20, 20)), np.zeros((20, 20))])
        ppl.factor("slope", sum(layer.sum() for layer in layers))

    def average():
        monkeypatch.setattr(OptaxStepper, "point_to_report", lambda _, average: average)
        fit = svi.fit(model, guides.Point(), steps=16 * 42, optimizer=optax.sgd(1.0), seed=0)
        return fit.params["layers"][0]

    # The last window is steps 631 to 672: every eighth stands for eight, and the last for two.
    expected = 630 + (8 * (8 + 16 + 24 + 32 + 40) + 2 * 42) / 42
    np.testing.assert_allclose(average(), expected)
    advance = Run.advance
    monkeypatch.setattr(Run, "advance", lambda run, most: advance(run, 5))
    np.testing.assert_allclose(average(), expected)


@pytest.mark.long
def test_a_single_precision_convolution_in_a_double_precision_fit():
    layer = eqx.nn.Conv1d(1, 1, 2, use_bias=False, key=jax.random.key(0))
    x = np.random.default_rng(0).normal(size=(1, 20))

    def model(x, y):
        ppl.observe("y", dist.Normal(ppl.param("layer", layer)(x), 1), y)

    fit = svi.fit(model, guides.Point(), {"x": x, "y": np.diff(x)}, seed=0)
    np.testing.assert_allclose(fit.params["layer"].weight.ravel(), [-1, 1], atol=0.01)
