"""A family of the user's own, through `guides.Guide`. test_automatic.py tests its accuracy too."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import norm, t
from scipy import optimize, stats

import ppl
from ppl import distributions as dist
from ppl.inference import guides, svi
from ppl.inference.guides.checks import check_methods
from tests.inference.svi import models

DATA = models.regression_data()
MEAN, PRECISION, EVIDENCE = models.regression_truth(**DATA)
SD = np.sqrt(np.diag(np.linalg.inv(PRECISION)))


class Normals(guides.Guide):
    def init(self, start):
        return {"loc": start.loc, "log_scale": jnp.log(start.scale)}

    def sample(self, params, noise):
        return params["loc"] + jnp.exp(params["log_scale"]) * noise

    def log_prob(self, params, x):
        return norm.logpdf(x, params["loc"], jnp.exp(params["log_scale"])).sum()


class Skewed(guides.Guide):
    """Independent sinh-arcsinh distributions (Jones and Pewsey, 2009)."""

    def init(self, start):
        return Normals().init(start) | {"skew": jnp.zeros(start.dimension)}

    def sample(self, params, noise):
        return Normals().sample(params, jnp.sinh(jnp.arcsinh(noise) + params["skew"]))

    def log_prob(self, params, x):
        z = (x - params["loc"]) * jnp.exp(-params["log_scale"])
        angle = jnp.arcsinh(z) - params["skew"]
        log_slope = jnp.log(jnp.cosh(angle)) - jnp.log1p(z**2) / 2 - params["log_scale"]
        return jnp.sum(norm.logpdf(jnp.sinh(angle)) + log_slope)


def skewed_posterior():
    x = ppl.sample("x", dist.Flat())
    params = {"loc": 3.0, "log_scale": np.log(2), "skew": 0.8}
    ppl.factor("density", Skewed().log_prob(params, x))


class SkewedByAdam(Skewed):
    def defaults(self, dimension):
        return guides.Defaults(optimizer=optax.adam(0.02), particles=16)


@pytest.mark.parametrize("guide", [Skewed(), pytest.param(SkewedByAdam(), marks=pytest.mark.long)])
def test_a_family_that_holds_the_posterior_finds_it(guide):
    fit = svi.fit(skewed_posterior, guide, seed=0)
    mean = stats.norm.expect(lambda z: 3 + 2 * np.sinh(np.arcsinh(z) + 0.8))
    assert fit.converged and fit.log_evidence == pytest.approx(0, abs=0.005)
    assert fit.mean("x") == pytest.approx(mean, abs=0.05)
    assert fit.diagnostics["misplaced_mass"] < 0.02
    assert fit.params["guide.skew"] == pytest.approx([0.8], abs=0.05)
    copy = pickle.loads(pickle.dumps(fit))
    np.testing.assert_array_equal(copy.sample(5, seed=1)["x"], fit.sample(5, seed=1)["x"])


@pytest.mark.long
def test_the_importance_weighted_bound_takes_any_guide():
    fit = svi.fit(models.regression, models.Cholesky(), DATA, objective=svi.IWAE(4), seed=0)
    assert fit.log_evidence == pytest.approx(EVIDENCE, abs=0.03)
    np.testing.assert_allclose(fit.mean("beta"), MEAN, atol=0.1 * SD.min())


@pytest.mark.long
def test_a_checkpoint_knows_a_guide_by_its_code(tmp_path):
    def make(factor):
        class Mine(Normals):
            def init(self, start):
                return {"loc": start.loc, "log_scale": factor * jnp.log(start.scale)}

        return Mine()

    options = {"seed": 0, "checkpoint": tmp_path / "run"}
    first = svi.fit(models.regression, make(1.0), DATA, **options)
    again = svi.fit(models.regression, make(1.0), DATA, **options)
    np.testing.assert_array_equal(again.mean("beta"), first.mean("beta"))
    with pytest.raises(ppl.Error, match="differs in guide="):
        svi.fit(models.regression, make(0.5), DATA, **options)


def test_a_subclass_that_changes_a_normal_guide_is_no_longer_taken_for_one():
    class Changed(guides.MeanField):
        def sample(self, params, noise):
            return super().sample(params, noise**3)

    class Renamed(guides.FullRank):
        pass

    assert Changed.as_normal is None and Renamed.as_normal is guides.FullRank.as_normal
    assert Changed.natural_step is None and Renamed.natural_step is guides.FullRank.natural_step
    assert guides.FullRank.is_verified and not Renamed.is_verified


def changed(**methods):
    return type("Mine", (Normals,), methods)()


@pytest.mark.parametrize(
    "guide, message",
    [
        (changed(log_prob=guides.Guide.log_prob), "Mine lacks log_prob"),
        (guides.Guide(), "lacks init and sample and log_prob"),
        (Normals, r"Call it: Normals\(\)"),
        (changed(init=lambda self, start: start.loc), "init must return a dict"),
        (changed(sample=lambda self, p, noise: noise[0]), r"sample must return.*\(3,\)"),
        (changed(log_prob=lambda self, p, x: -(x**2)), "log_prob must return the sum"),
        (changed(log_prob=lambda self, p, x: Normals().log_prob(p, x) + 1), "normalised"),
        (changed(sample=lambda self, p, noise: np.sinh(noise)), "NumPy met"),
        (changed(defaults=lambda self, d: {"particles": 4}), "must return a guides.Defaults"),
        (changed(defaults=lambda self, d: guides.Defaults(optax.adam)), "an optax optimiser"),
        (changed(noise_size=6), "noise_size must be a method"),
        (changed(init=lambda self, start: {"loc": start.mean}), "reads start.mean"),
        (changed(sample=lambda self, p, key: jax.random.normal(key, (3,))), "as a random key"),
    ],
)
def test_a_guide_that_breaks_the_interface_is_refused(guide, message):
    with pytest.raises(ppl.ModelError, match=message):
        svi.fit(models.regression, guide, DATA, seed=0)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Missing values")
@pytest.mark.parametrize("optimizer", [None, optax.adam(0.05)])
def test_a_point_guide_integrates_missing_values_out(optimizer):
    def model(x, y):
        sd = ppl.sample("sd", dist.Flat(models.positive))
        ppl.observe("y", dist.Normal(ppl.observe("x", dist.Normal(0, sd), x), 1), y)

    x, y = np.array([2.0, -1.0, np.nan, np.nan, np.nan]), np.array([1.0, 0.0, 3.0, -2.0, 1.0])

    def minus_log_likelihood(sd):
        return (
            -stats.norm(0, sd).logpdf(x[:2]).sum()
            - stats.norm(0, np.hypot(sd, 1)).logpdf(y[2:]).sum()
        )

    best = optimize.minimize_scalar(minus_log_likelihood, bounds=(0.1, 10)).x
    fit = svi.fit(model, guides.Point(), {"x": x, "y": y}, optimizer=optimizer, seed=0)
    assert fit.mean("sd") == pytest.approx(best, rel=0.01)


class WithoutJacobian(Skewed):
    """Its density is right only with no skew, which is where it starts."""

    def log_prob(self, params, x):
        z = (x - params["loc"]) * jnp.exp(-params["log_scale"])
        angle = jnp.arcsinh(z) - params["skew"]
        return jnp.sum(norm.logpdf(jnp.sinh(angle)) - params["log_scale"])


class Students(Normals):
    """Draws with 5 degrees of freedom, and a density that is right by default."""

    def __init__(self, log_density=lambda z, log_scale: t.logpdf(z, 5) - log_scale):
        self.log_density = log_density

    def noise_size(self, dimension):
        return 6 * dimension

    def sample(self, params, noise):
        noise = noise.reshape(6, -1)
        return super().sample(params, noise[0] / jnp.sqrt(jnp.mean(noise[1:] ** 2, axis=0)))

    def log_prob(self, params, x):
        z = (x - params["loc"]) * jnp.exp(-params["log_scale"])
        return self.log_density(z, params["log_scale"]).sum()


class RenamedLowRank(guides.LowRank):
    pass


@pytest.mark.parametrize(
    "guide, dimension",
    [
        (WithoutJacobian(), 1),
        (WithoutJacobian(), 600),
        (Students(lambda z, log_scale: norm.logpdf(z) - log_scale), 1),
        (Students(lambda z, log_scale: t.logpdf(z, 2) - log_scale), 50),
        (Students(lambda z, log_scale: t.logpdf(z, 5)), 3),
        (Students(lambda z, log_scale: t.logpdf(z, 5) - log_scale + 0.2), 1),
    ],
)
def test_a_density_that_is_not_that_of_the_draws_is_refused(guide, dimension):
    with pytest.raises(ppl.ModelError, match=r"near the initial ones.*normalised"):
        check_methods(guide, dimension)


@pytest.mark.parametrize(
    "guide, dimension",
    [(Students(), 1), (Skewed(), 600), (models.Cholesky(), 100), (RenamedLowRank(2), 5)],
)
def test_a_correct_density_passes_in_float32(guide, dimension):
    check_methods(guide, dimension)


def test_a_density_that_is_wrong_only_where_the_fit_ends_is_reported(tmp_path):
    def log_prob(self, params, x):
        return Normals().log_prob(params, x) + (params["loc"][0] > 10)

    def model(y=None):
        ppl.observe("y", dist.Normal(ppl.sample("x", dist.Normal(20, 1)), 1), y)

    with pytest.warns(ppl.ConvergenceWarning, match="At the fitted parameters, Mine.log_prob"):
        init = {"guide.loc": np.zeros(1)}
        fit = svi.fit(model, changed(log_prob=log_prob), {"y": 22.0}, init=init, seed=0)
    assert not fit.converged
    fit.save(tmp_path / "fit.npz")
    loaded = ppl.load(tmp_path / "fit.npz", model)
    assert loaded.params["guide.loc"] == pytest.approx([21], abs=0.02)
    assert loaded.predict({"y": None}, seed=0)["y"].mean() == pytest.approx(21, abs=0.2)
    assert "guide.log_scale" in str(loaded.summary())
