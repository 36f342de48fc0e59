"""Guides that read the data, on models whose likelihood is known."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special, stats

import ppl
from ppl import distributions as dist
from ppl import effects
from ppl.inference import guides, svi
from tests.inference.accuracy.marks import far_off
from tests.inference.svi import models

pytestmark = pytest.mark.long

rng = np.random.default_rng(0)
X = rng.normal(size=(400, 1)) * [1.5, -1.0, 0.5] + [1, 0, -1] + rng.normal(size=(400, 3))
NEW = 2 * rng.normal(size=(4, 3))


def autoencoder(x):
    decoder = ppl.param("decoder", eqx.nn.Linear(1, 3, key=jax.random.key(0)))
    with ppl.plate("row", len(x), batch_size=100) as rows:
        z = ppl.sample("z", dist.Normal(0, 1))
        mean = ppl.deterministic("mean", jax.vmap(decoder)(z[:, None]))
        ppl.observe("x", dist.Normal(mean, 1), x[rows])


def encoder(x):
    network = ppl.param("encoder", eqx.nn.Linear(3, 2, key=jax.random.key(1)))
    with ppl.plate("row", len(x), batch_size=100) as rows:
        loc, log_scale = jax.vmap(network)(x[rows]).T
        ppl.sample("z", dist.Normal(loc, jnp.exp(log_scale)))


def decaying(steps, rate=0.05):
    return {"steps": steps, "optimizer": optax.adam(optax.cosine_decay_schedule(rate, steps))}


@pytest.fixture(scope="module")
def fit():
    return svi.fit(autoencoder, encoder, {"x": X}, seed=0, **decaying(3000))


def truth(fit, x):
    """Under the fitted decoder: each row's log likelihood, and the mean and sd of its latent."""
    w, bias = fit.params["decoder"].weight[:, 0], fit.params["decoder"].bias
    scores = stats.multivariate_normal(bias, np.outer(w, w) + np.eye(3)).logpdf(x)
    return scores, (x - bias) @ w / (1 + w @ w), (1 + w @ w) ** -0.5


def best_log_likelihood():
    """That of probabilistic PCA with unit noise."""
    variances, directions = np.linalg.eigh(np.cov(X.T, bias=True))
    covariance = (variances[-1] - 1) * np.outer(directions[:, -1], directions[:, -1]) + np.eye(3)
    return stats.multivariate_normal(X.mean(axis=0), covariance).logpdf(X).sum()


def test_a_linear_autoencoder_is_pca(fit):
    assert truth(fit, X)[0].sum() == pytest.approx(best_log_likelihood(), abs=0.1)
    error = fit.diagnostics["elbo_error"]
    assert fit.log_evidence == pytest.approx(best_log_likelihood(), abs=0.2 + 4 * error)
    assert fit.diagnostics["pareto_k"] < 0.5


def test_encoding_and_reconstructing(fit):
    (_, mean, sd), n = truth(fit, NEW), 1000
    z = fit.sample(n, {"x": NEW}, seed=0)["z"]
    np.testing.assert_allclose(z.mean(axis=0), mean, atol=4 * sd / n**0.5)
    np.testing.assert_allclose(z.std(axis=0), sd, rtol=4 / (2 * n) ** 0.5)
    again, decoder = fit.reconstruct({"x": NEW}, draws=n, seed=0), fit.params["decoder"]
    np.testing.assert_allclose(again["z"].mean(axis=0), mean, atol=4 * sd / n**0.5)
    decoded = again["z"][..., None] @ decoder.weight.T + decoder.bias
    np.testing.assert_allclose(again["mean"], decoded, atol=1e-9)
    assert stats.kstest((again["x"] - decoded).ravel(), "norm").pvalue > 1e-3


def test_the_held_out_likelihood_also_after_loading(fit, tmp_path):
    scores = svi.log_predictive(fit, {"x": NEW}, seed=0)
    np.testing.assert_allclose(scores, truth(fit, NEW)[0], atol=0.01)
    fit.save(tmp_path / "fit.npz")
    loaded = svi.load(tmp_path / "fit.npz", autoencoder, encoder)
    np.testing.assert_array_equal(svi.log_predictive(loaded, {"x": NEW}, seed=0), scores)
    with pytest.raises(ppl.StructureError, match=r"svi\.load"):
        svi.log_predictive(ppl.load(tmp_path / "fit.npz", autoencoder), {"x": NEW})
    with pytest.raises(ppl.ModelError, match="not the guide that was fitted"):
        svi.load(tmp_path / "fit.npz", autoencoder, lambda x: encoder(2 * x))
    with pytest.raises(ppl.DataError, match="nan in row 1"):
        svi.log_predictive(fit, {"x": NEW * [[1], [np.nan], [1], [1]]})


def test_iwae_learns_the_model_through_a_guide_that_ignores_the_data():
    def blind(x):
        with ppl.plate("row", len(x), batch_size=100):
            ppl.sample("z", dist.Normal(0, ppl.param("scale", 1.0, models.positive)))

    fit = svi.fit(autoencoder, blind, {"x": X}, objective=svi.IWAE(50), seed=0, **decaying(800))
    # The ELBO would shrink the weights to 0, and lose 350 nats.
    assert truth(fit, X)[0].sum() == pytest.approx(best_log_likelihood(), abs=2)
    assert best_log_likelihood() - 20 < fit.log_evidence < best_log_likelihood()


def test_iwae_tightens_the_bound_of_a_mean_field():
    data = models.regression_data()
    _, precision, evidence = models.regression_truth(**data)
    fit = svi.fit(models.regression, guides.MeanField(), data, objective=svi.IWAE(20), seed=0)
    gap = evidence - fit.log_evidence
    assert -4 * fit.diagnostics["elbo_error"] < gap < models.mean_field_gap(precision) / 4


def test_a_shared_latent_is_integrated_over_its_posterior():
    def guide(y, batch=None):
        loc, scale = ppl.param("loc", 0.0), ppl.param("scale", np.ones(2), models.positive)
        mean = ppl.sample("mean", dist.Normal(loc, scale[0]))
        with ppl.plate("row", len(y)):
            ppl.sample("z", dist.Normal(ppl.param("share", 0.3) * (mean + y), scale[1]))

    y, new = np.array([1.0, 3.0, 2.5]), np.array([0.0, 2.0, 4.0])
    fit = svi.fit(models.noisy_rows, guide, {"y": y}, seed=0)
    exact = stats.norm(models.noisy_rows_means(y)[0], np.sqrt(2 + 1 / (3 / 2 + 1 / 100)))
    scores = svi.log_predictive(fit, {"y": new}, particles=20_000, seed=0)
    np.testing.assert_allclose(scores, exact.logpdf(new), atol=0.03)


def test_the_held_out_likelihood_keeps_masks_and_ignores_a_weight_on_the_kl_term():
    def latent(distribution, kept):
        return effects.mask(effects.scale(lambda: ppl.sample("z", distribution), 4.0), kept)()

    def model(y, kept):
        with ppl.plate("row", len(y)), ppl.plate("step", 2):
            ppl.observe("y", dist.Normal(latent(dist.Normal(0, 1), kept), 1), y, mask=kept)

    def guide(y, kept):
        with ppl.plate("row", len(y)), ppl.plate("step", 2):
            latent(dist.Normal(ppl.param("slope", 0.0) * y, 0.9), kept)

    data = {"y": X[:3, :2], "kept": np.array([[True, True], [True, False], [False, True]])}
    with far_off():  # the weight narrows the posterior, to an sd of 1 / √5
        fit = svi.fit(model, guide, data, seed=0)
    assert fit.diagnostics["sd_ratio"] == pytest.approx(0.9 * 5**0.5, rel=0.15)
    scores = svi.log_predictive(fit, data, particles=20_000, seed=0)
    exact = data["kept"] * stats.norm(0, np.sqrt(2)).logpdf(data["y"])
    np.testing.assert_allclose(scores, exact.sum(1), atol=0.04)


def coupled(y):
    with ppl.plate("row", len(y), batch_size=2) as rows:
        z = ppl.sample("z", dist.Normal(0, 1))
        ppl.observe("y", dist.Normal(z + z.mean(), 1), y[rows])


def slope_guide(y):
    with ppl.plate("row", len(y)) as rows:
        ppl.sample("z", dist.Normal(ppl.param("slope", 0.5) * y[rows], 1))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((coupled, slope_guide, {"y": np.arange(4.0)}), "beyond its own row"),
        (
            (models.regression, models.diagonal_guide, {**models.regression_data(), "batch": 5}),
            "bias",
        ),
    ],
)
def test_iwae_refuses_minibatches_that_would_bias_it(arguments, message):
    with pytest.raises(ppl.StructureError, match=message):
        svi.fit(*arguments, objective=svi.IWAE(3))


@pytest.mark.filterwarnings("ignore::ppl.errors.ConvergenceWarning")
@pytest.mark.parametrize("by_row", [True, False])
def test_params_for_each_row_are_told_from_layers_of_that_size(by_row):
    def guide(y, batch=None):
        net = ppl.param(
            "net", {"wide": np.ones((1, 5)), "tall": np.ones((5, 2)), "scale": np.ones(())}
        )
        with ppl.plate("row", len(y)) as rows:
            out = net["tall"][rows] if by_row else y[rows][:, None] @ net["wide"] @ net["tall"]
            ppl.sample("z", dist.Normal(out[:, 0], net["scale"]))
        ppl.sample("mean", dist.Normal(0, 1))

    data = {"y": np.arange(5.0)}
    fit = svi.fit(models.noisy_rows, guide, data, steps=1, seed=0)
    if by_row:
        with pytest.raises(ppl.StructureError, match="each fitted row"):
            fit.sample(2, data)
    else:
        assert fit.sample(2, {"y": np.arange(3.0)})["z"].shape == (2, 3)


def test_a_summed_out_guide_finds_the_responsibilities():
    def model(y):
        with ppl.plate("row", len(y)):
            ppl.observe("y", dist.Normal(2.0 * ppl.sample("z", dist.Bernoulli(0.3)), 1), y)

    def guide(y):
        with ppl.plate("row", len(y)):
            ppl.sample("z", dist.Bernoulli(logits=ppl.param("a", 0.0) + ppl.param("b", 0.0) * y))

    y = np.linspace(-1, 3, 9)
    joint = np.log([0.7, 0.3]) + stats.norm([0, 2]).logpdf(y[:, None])
    fit = svi.fit(model, guide, {"y": y}, seed=0)
    np.testing.assert_allclose(fit.probs("z"), special.softmax(joint, axis=1), atol=1e-3)
    assert fit.log_evidence == pytest.approx(special.logsumexp(joint, axis=1).sum(), abs=1e-4)
    scores = svi.log_predictive(fit, {"y": y[:2]}, seed=0)
    np.testing.assert_allclose(scores, special.logsumexp(joint[:2], axis=1), atol=1e-3)


def test_a_score_function_guide_stops_by_itself_at_the_posterior():
    def model():  # if none is seen, the count is Poisson(2)
        ppl.observe("seen", dist.Binomial(ppl.sample("count", dist.Poisson(4)), 0.5), 0)

    def guide():
        ppl.sample("count", dist.Poisson(ppl.param("rate", 6.0, models.positive)))

    fit = svi.fit(model, guide, seed=0)
    assert fit.params["rate"] == pytest.approx(2, rel=0.02)
    assert fit.log_evidence == pytest.approx(-2, abs=0.01)
