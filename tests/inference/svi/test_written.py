import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special, stats

import ppl
from ppl import distributions as dist
from ppl.inference import guides, svi
from tests.inference.accuracy.marks import may_be_far_off
from tests.inference.svi import models
from tests.inference.svi.models import positive

DATA = models.regression_data()
MEAN, PRECISION, EVIDENCE = models.regression_truth(**DATA)
SD = np.diag(PRECISION) ** -0.5  # of the best mean field


def coin(flips):
    ppl.observe("flips", dist.Bernoulli(ppl.sample("bias", dist.Beta(2, 3))), flips)


@pytest.mark.long
def test_a_conjugate_guide_reaches_the_posterior_and_the_evidence():
    def guide(flips):
        shapes = ppl.param("shapes", {"a": np.array(1.0), "b": np.array(1.0)}, positive)
        ppl.sample("bias", dist.Beta(shapes["a"], shapes["b"]))

    fit = svi.fit(coin, guide, {"flips": [1] * 14 + [0] * 6}, seed=0)
    assert fit.params["shapes"] == pytest.approx({"a": 16, "b": 9}, rel=0.02)
    assert fit.mean("bias") == pytest.approx(16 / 25, abs=1e-3)
    assert fit.sd("bias") == pytest.approx(stats.beta(16, 9).std(), rel=0.01)
    assert isinstance(fit.marginal("bias"), dist.Beta)
    assert fit.log_evidence == pytest.approx(special.betaln(16, 9) - special.betaln(2, 3), abs=2e-3)
    assert stats.kstest(fit.sample(500, seed=0)["bias"], stats.beta(16, 9).cdf).pvalue > 1e-3


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [{}, {"optimizer": optax.adam(0.02)}, {"optimizer": optax.adam(0.02), "steps": 6000}],
)
@may_be_far_off
def test_a_mean_field_of_ones_own(options):
    fit = svi.fit(models.regression, models.diagonal_guide, DATA, seed=0, **options)
    np.testing.assert_allclose(fit.mean("beta"), MEAN, atol=0.1 * SD.min())
    np.testing.assert_allclose(fit.sd("beta"), SD, rtol=0.06)
    np.testing.assert_array_equal(fit.params["loc"], fit.mean("beta"))
    assert fit.log_evidence == pytest.approx(EVIDENCE - models.mean_field_gap(PRECISION), abs=0.04)
    assert len(fit.history) == options.get("steps", fit.diagnostics["steps"])


def test_a_guide_whose_sites_depend_on_each_other():
    def model():
        first = ppl.sample("first", dist.Normal(0, 1))
        second = ppl.sample("second", dist.Normal(first, 1))
        ppl.deterministic("sum", first + second)
        ppl.observe("y", dist.Normal(second, 1), 3.0)

    def guide():
        loc, scale = ppl.param("loc", np.zeros(3)), ppl.param("scale", np.ones(2), positive)
        second = ppl.sample("second", dist.Normal(loc[0], scale[0]))
        ppl.sample("first", dist.Normal(loc[1] + loc[2] * second, scale[1]))

    fit = svi.fit(model, guide, seed=0)
    np.testing.assert_allclose(fit.params["loc"], [2, 0, 0.5], atol=0.02)
    np.testing.assert_allclose(fit.params["scale"] ** 2, [2 / 3, 1 / 2], rtol=0.02)
    assert fit.log_evidence == pytest.approx(stats.norm(0, 3**0.5).logpdf(3), abs=2e-3)
    assert fit.mean("sum") == pytest.approx(3, abs=0.2)
    with pytest.raises(ppl.InferenceError, match="no closed form"):
        fit.marginal("first")


@pytest.mark.long
def test_a_guide_whose_support_moves_is_not_biased():
    def guide():
        half = ppl.param("half", 0.3, positive)
        ppl.sample("x", dist.Uniform(-half, half))

    fit = svi.fit(lambda: ppl.sample("x", dist.Normal(0, 1)), guide, seed=0)
    assert fit.params["half"] == pytest.approx(3**0.5, rel=0.05)


def test_data_far_from_the_guides_start():
    def guide(y):
        loc, scale = ppl.param("loc", np.zeros(2)), ppl.param("scale", np.ones(2), positive)
        ppl.sample("mean", dist.Normal(loc[0], scale[0]))
        ppl.sample("sigma", dist.LogNormal(loc[1], scale[1]))

    noise = np.random.default_rng(0).normal(size=200)
    fit = svi.fit(models.location_scale, guide, {"y": 1e9 + noise}, seed=0)
    assert fit.mean("mean") - 1e9 == pytest.approx(noise.mean(), abs=0.01)
    assert fit.mean("sigma") == pytest.approx(noise.std(), rel=0.02)


@pytest.mark.long
@pytest.mark.parametrize("optimizer", [None, optax.adam(0.01)])
def test_minibatches(optimizer):
    data = models.regression_data(rows=1000)
    mean, precision, _ = models.regression_truth(**data)
    arguments = models.regression, models.diagonal_guide, {**data, "batch": 100}
    fit = svi.fit(*arguments, optimizer=optimizer, seed=0)
    sd = np.diag(precision) ** -0.5
    np.testing.assert_allclose(fit.mean("beta"), mean, atol=0.15 * sd.min())
    np.testing.assert_allclose(fit.sd("beta"), sd, rtol=0.1)


@pytest.mark.long
def test_the_guide_sees_the_rows_of_the_model():
    def guide(y, batch):
        loc, scale = ppl.param("loc", np.zeros(len(y))), ppl.param("scale", np.ones(2), positive)
        ppl.sample("mean", dist.Normal(ppl.param("centre", 0.0), scale[0]))
        with ppl.plate("row", len(y)) as rows:
            ppl.sample("z", dist.Normal(loc[rows], scale[1]))

    y = np.random.default_rng(0).normal(3, 1.4, 60)
    fit = svi.fit(models.noisy_rows, guide, {"y": y, "batch": 20}, seed=0)
    np.testing.assert_allclose(fit.mean("z"), models.noisy_rows_means(y)[1], atol=0.07)
    with pytest.raises(ppl.StructureError, match="each fitted row"):
        fit.sample(5, {"y": y[::-1], "batch": 20})


@pytest.mark.long
def test_an_amortised_network_serves_new_rows():
    equinox = pytest.importorskip("equinox")

    def model(y):
        shift = ppl.param("shift", 0.0)
        with ppl.plate("row", len(y), batch_size=50) as rows:
            ppl.observe("y", dist.Normal(shift + ppl.sample("z", dist.Normal(0, 1)), 1), y[rows])

    def guide(y):
        network = ppl.param("network", equinox.nn.Linear(1, 2, key=jax.random.key(0)))
        with ppl.plate("row", len(y), batch_size=50) as rows:
            loc, log_scale = jax.vmap(network)(y[rows][:, None]).T
            ppl.sample("z", dist.Normal(loc, jnp.exp(log_scale)))

    y = np.random.default_rng(0).normal(1, 2**0.5, 500)
    fit = svi.fit(model, guide, {"y": y}, seed=0)
    assert fit.params["shift"] == pytest.approx(y.mean(), abs=0.02)
    assert isinstance(fit.params["network"], equinox.nn.Linear)
    assert fit.log_evidence == pytest.approx(stats.norm(y.mean(), 2**0.5).logpdf(y).sum(), abs=1)
    new = np.array([-2.0, 4.0])
    draws = fit.sample(2000, {"y": new}, seed=0)["z"]
    np.testing.assert_allclose(draws.mean(0), (new - y.mean()) / 2, atol=0.08)
    np.testing.assert_allclose(draws.std(0), 0.5**0.5, rtol=0.08)


@pytest.mark.long
def test_a_point_mass_and_summed_out_latents():
    def guide(y):
        ppl.sample("weight", dist.Delta(ppl.param("at", 0.5, dist.constraints.unit_interval)))

    fit = svi.fit(models.mixture, guide, {"y": np.repeat([10.0, -10.0], [30, 10])}, seed=0)
    assert fit.mean("weight") == pytest.approx(31 / 42, abs=1e-3)
    assert fit.log_evidence is None
    np.testing.assert_array_equal(fit.sample(3, {"y": [9.0, -9.0]})["z"], [[1, 0]] * 3)


def sampling(**sites):
    def function():
        scale = ppl.param("scale", 1.0, positive)
        for name, make in sites.items():
            ppl.sample(name, make(scale))

    return function


def normal(scale):
    return dist.Normal(0, scale)


def normals(scale):
    return dist.Normal(np.zeros(3), scale)


def simplex(scale):
    return dist.Dirichlet(np.ones(3))


def ordered(scale):
    return dist.Flat(dist.constraints.ordered_vector, (3,))


@pytest.mark.parametrize(
    "model, guide, error, message",
    [
        ({"a": normal, "b": normal}, {"a": normal}, ppl.ModelError, "does not sample.*'b'"),
        ({"a": normal}, {"a": normal, "b": normal}, ppl.ModelError, "samples 'b'"),
        ({"slope": normal}, {"slop": normal}, ppl.ModelError, "Did you mean 'slope'"),
        ({"a": normals}, {"a": normal}, ppl.ModelError, r"\(\) in the guide, but \(3,\)"),
        ({"a": dist.Exponential}, {"a": normal}, ppl.ModelError, "'a'.*must be non-negative"),
        ({"a": lambda s: dist.Beta(s, 1)}, {"a": dist.Exponential}, ppl.ModelError, "between"),
        ({"a": simplex}, {"a": lambda s: dist.Beta(np.ones(3), s)}, ppl.ModelError, "sum to 1"),
        ({"a": normals}, {"a": simplex}, ppl.ModelError, "sum to 1"),
        ({"a": ordered}, {"a": normals}, ppl.ModelError, "increasing"),
        ({"a": dist.Poisson}, {"a": normal}, ppl.ModelError, "'a' is discrete in the model"),
        ({"a": normal}, {"a": dist.Poisson}, ppl.ModelError, "'a' is continuous in the model"),
        (
            {"a": normal},
            {"a": lambda s: dist.Mixture([0.5, 0.5], dist.Normal([0, 1], s))},
            ppl.StructureError,
            "not reparameterised",
        ),
    ],
)
def test_a_guide_that_does_not_suit_the_model(model, guide, error, message):
    with pytest.raises(error, match=message):
        svi.fit(sampling(**model), sampling(**guide))


@pytest.mark.parametrize(
    "arguments, options, message",
    [
        ((models.diagonal_guide, models.regression, DATA), {}, "swapped"),
        ((guides.FullRank(), models.regression, DATA), {}, "model comes first"),
        ((models.regression, guides.FullRank, DATA), {}, r"Call it: guides.FullRank\(\)"),
        ((models.regression, DATA), {}, "but is a dict"),
        ((models.regression, lambda: None, DATA), {}, "takes the model's arguments"),
        ((models.regression, guides.FullRank(), DATA), {"steps": 0}, "steps must be"),
        ((models.regression, guides.FullRank(), DATA), {"optimizer": optax.adam}, "learning rate"),
        ((models.regression, guides.FullRank(), DATA), {"objective": "elbo"}, "svi.ELBO"),
        ((models.regression, guides.FullRank(), DATA), {"init": {"bet": 0}}, "mean 'beta'"),
        ((models.regression, models.diagonal_guide, DATA), {"init": {"scale": -1}}, "positive"),
    ],
)
def test_mistakes_in_the_call(arguments, options, message):
    with pytest.raises(ppl.ModelError, match=message):
        svi.fit(*arguments, **options)
