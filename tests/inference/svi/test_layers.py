"""The state, dropout and recurrent cells of Flax and Equinox networks."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ppl
from ppl import distributions as dist
from ppl.inference import em, guides, optimize, svi

pytestmark = pytest.mark.oldest  # Flax NNX does not import with the newest JAX.

X = np.linspace(-1, 1, 20)[:, None]
DATA = {"x": X, "y": 3 * X[:, 0]}


def flax(part):
    return pytest.importorskip(f"flax.{part}", exc_type=ImportError)


def regression(predict):
    def model(x, y=None):
        mean = ppl.deterministic("mean", predict(jnp.asarray(x))[:, 0])
        with ppl.plate("row", len(x)):
            ppl.observe("y", dist.Normal(mean, 1), y)

    return model


# Each of these gives a network with one weight, and a function that applies such a network.


def nnx_dropout(**call):
    nnx = flax("nnx")
    layers = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
    return layers, lambda net, x: net[1](net[0](x, **call))


def linen_dropout():
    nn = flax("linen")
    network = nn.Sequential([nn.Dropout(0.5, deterministic=False), nn.Dense(1, use_bias=False)])
    key = jax.random.key(0)
    return network.init(key, X), lambda net, x: network.apply(net, x, rngs={"dropout": key})


def equinox_dropout():
    key = jax.random.key(0)
    layers = eqx.nn.Sequential([eqx.nn.Dropout(0.5), eqx.nn.Linear(1, 1, False, key=key)])
    return layers, lambda net, x: jax.vmap(net)(x, key=jax.random.split(key, len(x)))


@pytest.mark.long
@pytest.mark.parametrize("build", [nnx_dropout, linen_dropout, equinox_dropout])
def test_dropout_is_drawn_at_each_step_and_is_off_in_predictions(build):
    network, apply = build()
    model = regression(lambda x: apply(ppl.param("net", network), x))
    data = {"x": np.ones((2, 1)), "y": np.array([0.0, 6.0])}
    fit = svi.fit(model, guides.Point(), data, optimizer=optax.sgd(0.004), steps=3000, seed=0)
    # E (y - 2 m w)² is least at w = mean(y) / 2. Fixed masks give 0, 3, or 3 / 2 with no noise.
    np.testing.assert_allclose(fit.predict({"x": np.ones((9, 1))})["mean"], 1.5, atol=0.2)
    assert fit.history[-100:].std() > 1
    with pytest.raises(ppl.StructureError, match="has dropout"):
        optimize.fit(model, data)


def test_dropout_halves_the_weight_that_a_posterior_finds():
    network, apply = nnx_dropout(deterministic=False)
    model = regression(lambda x: apply(ppl.sample_weights("net", network, dist.Normal(0, 9)), x))
    fit = svi.fit(model, guides.MeanField(), DATA, steps=2000, seed=0)
    assert fit.mean("net.1.kernel.value").item() == pytest.approx(1.5, abs=0.1)


def test_the_advice_about_dropout_works():
    network, apply = nnx_dropout()
    model = regression(lambda x: apply(ppl.param("net", network), x))
    with_rngs = regression(lambda x: ppl.param("net", network)[0](x, rngs=jax.random.key(0)))
    with pytest.raises(ppl.ModelError, match="one mask"):
        svi.fit(with_rngs, guides.Point(), DATA)

    def with_switch(x, y):
        model(x * ppl.sample("on", dist.Bernoulli(0.5)), y)

    with pytest.raises(ppl.StructureError, match="'on' is summed out"):
        svi.fit(with_switch, guides.Point(), DATA)
    network[0].eval()
    assert optimize.fit(model, DATA).params["net"][1].kernel[...].item() == pytest.approx(3)


def nnx_norm():
    nnx = flax("nnx")
    network = nnx.BatchNorm(1, use_running_average=True, rngs=nnx.Rngs(0))
    return network, lambda net, x: net(x), lambda net: (net.mean[...], net.var[...])


def linen_norm():
    layer = flax("linen").BatchNorm(use_running_average=True)
    variables = layer.init(jax.random.key(0), X)
    return variables, layer.apply, lambda net: tuple(net["batch_stats"].values())


@pytest.mark.parametrize("build", [nnx_norm, linen_norm])
def test_batch_statistics_are_neither_trained_nor_given_priors(build):
    network, apply, statistics = build()
    model = regression(lambda x: apply(ppl.param("net", network), x))
    decaying = optax.adamw(0.05, weight_decay=0.01)
    for fit in (
        svi.fit(model, guides.Point(), DATA, optimizer=decaying, steps=500, seed=0),
        em.fit(model, DATA, seed=0),
    ):
        np.testing.assert_array_equal(statistics(fit.params["net"]), [[0], [1]])
        np.testing.assert_allclose(fit.mean("mean"), DATA["y"], atol=0.05)
    draws = ppl.simulate(lambda: ppl.sample_weights("net", network, dist.Normal(0, 1)), draws=1)
    assert len(draws) == 2 and all("scale" in name or "bias" in name for name in draws)


def nnx_gru():
    nnx = flax("nnx")
    return nnx.RNN(nnx.GRUCell(1, 1, rngs=nnx.Rngs(0))), lambda net, x: net(x)


def linen_gru():
    nn = flax("linen")
    network = nn.RNN(nn.GRUCell(1))
    return network.init(jax.random.key(0), X[None]), network.apply


@pytest.mark.parametrize("build", [nnx_gru, linen_gru])
def test_a_stock_recurrent_network_runs_in_float64(build):
    network, apply = build()
    model = regression(lambda x: apply(ppl.param("net", network), x[None])[0])
    found = ppl.simulate(model, DATA, draws=1)["mean"][0]
    assert found.dtype == np.float64
    np.testing.assert_allclose(found, apply(network, X[None].astype("f"))[0, :, 0], atol=1e-5)
