"""Reading regressions with global-local priors off the traced model."""

import jax.numpy as jnp
import numpy as np
import pytest

import ppl
from ppl import distributions as dist
from ppl.inference.core.sharding import fitting_context
from ppl.inference.mcmc.shrinkage.choice import choose_regression
from ppl.structure.shrinkage.regression import Regression

RNG = np.random.default_rng(0)
P = 16
X, Y = RNG.normal(size=(30, P)), RNG.normal(size=30)
ONES = np.ones(P)


def scales():
    return ppl.sample("tau", dist.HalfCauchy(1.0)), ppl.sample("local", dist.HalfCauchy(ONES))


def raw():
    return ppl.sample("raw", dist.Normal(0.0, ONES))


def noncentred():
    tau, local = scales()
    return X @ (tau * local * raw())


def respond(mean, y=Y):
    ppl.observe("y", dist.Normal(mean, ppl.sample("sigma", dist.HalfNormal(1.0))), y)


def plain():
    respond(ppl.sample("level", dist.Normal(3.0, 5.0)) + noncentred())


def centred():
    tau = ppl.sample("tau", dist.HalfCauchy(1.0))
    local = ppl.sample("local", dist.HalfCauchy(tau * ONES).independent(1))
    beta = ppl.sample("raw", dist.Normal(0.0, local).independent(1))
    respond(ppl.sample("level", dist.Flat()) + (X * beta).sum(1))


def with_slab_and_t_intercept():
    tau, local = scales()
    local = local * jnp.sqrt(ppl.sample("other", dist.InverseGamma(ONES / 2, 0.5)))
    slab = ppl.sample("slab", dist.InverseGamma(2.0, 2.0))
    beta = raw() * jnp.sqrt(slab * local**2 / (slab + tau**2 * local**2)) * tau
    respond(ppl.sample("level", dist.StudentT(3.0, 0.0, 2.5)) + X @ beta)


def nested():
    outer = ppl.sample("other", dist.HalfCauchy(ONES))
    respond(X @ (raw() / jnp.sqrt(ppl.sample("local", dist.Gamma(0.5, outer)))))


def scaled_last():
    tau, local = scales()
    respond(tau * (X @ (local * raw())))


def with_intercept_inside():
    local = ppl.sample("local", dist.Exponential(ONES[1:]))
    respond(X @ ppl.sample("raw", dist.Normal(0.0, jnp.concatenate([jnp.ones(1), local]))))


def in_two_blocks():
    parts = [
        ppl.sample(name, dist.HalfCauchy(ONES[:8])) * ppl.sample(own, dist.Normal(0.0, ONES[:8]))
        for name, own in [("local", "raw"), ("other", "raw_other")]
    ]
    respond(X @ jnp.concatenate(parts))


def with_a_factor_for_a_prior():
    local = ppl.sample("local", dist.Flat(dist.constraints.positive, (P,)))
    ppl.factor("prior", -0.5 * jnp.sum(jnp.log1p(local**2)))
    respond(X @ (local * raw()))


def with_missing_rows():
    respond(noncentred(), np.where(np.arange(len(Y)) % 7, Y, np.nan))


def with_unequal_noise():
    spread = jnp.exp(ppl.sample("trend", dist.Normal(0.0, 1.0)) * X[:, 0])
    ppl.observe("y", dist.Normal(noncentred(), spread), Y)


def logistic():
    ppl.observe("y", dist.Bernoulli(logits=noncentred()), Y > 0)


@pytest.mark.parametrize(
    ("model", "local_sites", "global_sites"),
    [
        (plain, {"local": 0}, ["tau", "sigma"]),
        (centred, {"local": 0}, ["tau", "sigma"]),
        (with_slab_and_t_intercept, {"local": 0, "other": 0}, ["tau", "slab", "level", "sigma"]),
        (nested, {"local": 0, "other": 0}, ["sigma"]),
        (scaled_last, {"local": 0}, ["tau", "sigma"]),
        (with_intercept_inside, {"local": 1}, ["sigma"]),
        (in_two_blocks, {"local": 0, "other": 8}, ["sigma"]),
        (with_a_factor_for_a_prior, {"local": 0}, ["sigma"]),
        (with_missing_rows, {"local": 0}, ["tau", "sigma"]),
        (with_unequal_noise, {"local": 0}, ["trend", "tau"]),
        (logistic, {"local": 0}, ["tau"]),
    ],
)
@pytest.mark.filterwarnings("ignore:Missing values")
def test_each_spelling_is_found(model, local_sites, global_sites):
    with fitting_context(model, None, None, None) as problem:
        regression = choose_regression(problem)
    assert (regression.local_sites, regression.global_sites) == (local_sites, global_sites)


def through(change):
    def model():
        tau, local = scales()
        respond(X @ (tau * change(local) * raw()))

    return model


def coupled_by_a_factor():
    _, local = scales()
    ppl.factor("smooth", -jnp.sum(jnp.diff(local) ** 2))
    respond(X @ (local * raw()))


def in_the_noise():
    _, local = scales()
    ppl.observe("y", dist.Normal(X @ (local * raw()), local[0]), Y)


def in_the_mean():
    _, local = scales()
    respond(X @ (local * raw() + local))


def with_a_constraint_far_out():
    _, local = scales()
    ppl.factor("cap", jnp.where(local.sum() > 1e3, -jnp.inf, 0.0))
    respond(X @ (local * raw()))


def with_a_penalty_far_out():
    (_, local), own = scales(), raw()
    ppl.factor("cap", -jnp.maximum(own - 3, 0).sum())
    respond(X @ (local * own))


def clipped():
    respond(jnp.minimum(noncentred(), 1e3))


def with_a_latent_mean():
    _, local = scales()
    respond(X @ ppl.sample("raw", dist.Normal(ppl.sample("mean", dist.Normal(0.0, 1.0)), local)))


def with_a_rounded_level():
    respond(ppl.sample("level", dist.Cauchy(0.0, 1.0)).astype(int) + noncentred())


def reordered():
    local = ppl.sample("local", dist.HalfCauchy(np.ones((4, 4))))
    respond(
        X
        @ (
            local * jnp.reshape(ppl.sample("raw", dist.Normal(0, ONES.reshape(2, 8))), (4, 4), "F")
        ).ravel()
    )


def with_two_flat_levels():
    respond(ppl.sample("levels", dist.Flat(shape=(2,))).sum() + noncentred())


def counts():
    ppl.observe("y", dist.Poisson(log_rate=noncentred()), (Y > 0).astype(int))


@pytest.mark.parametrize(
    "model",
    [
        through(jnp.cumsum),
        through(lambda local: local / local.sum()),
        through(lambda local: local[np.arange(P) // 2]),
        through(lambda local: jnp.where(local[0] > 1e3, 1.0, local)),
        *(coupled_by_a_factor, in_the_noise, in_the_mean, with_a_constraint_far_out),
        *(with_a_penalty_far_out, clipped, with_a_latent_mean, counts),
        *(with_a_rounded_level, reordered, with_two_flat_levels),
    ],
)
def test_other_structures_are_refused_by_the_proof_alone(model, monkeypatch):
    monkeypatch.setattr(Regression, "agrees_with_model", lambda _: True)
    with fitting_context(model, None, None, None) as problem:
        assert choose_regression(problem) is None


def test_a_large_sparse_design_is_left_to_nuts():
    def means():
        local = ppl.sample("local", dist.HalfCauchy(np.ones(2500)))
        respond(ppl.sample("mean", dist.Normal(0.0, local)), np.zeros(2500))

    with fitting_context(means, None, None, None) as problem:
        assert choose_regression(problem) is None


@pytest.mark.long
def test_explain_reports_it():
    assert "local scales local" in str(ppl.explain(plain))
