"""Laplace, SVI and the optimiser say `converged` only where they have earned it."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ppl
from benchmarks import traps
from ppl import distributions as dist
from ppl.inference import em, guides, laplace, mcmc, optimize, smc, svi
from tests.inference.accuracy.marks import far_off

Y = np.random.default_rng(0).normal(20, 1, 100)
MEAN, SD = Y.sum() / (100 + 1e-4), (100 + 1e-4) ** -0.5
positive = dist.constraints.positive


def level():
    ppl.observe("y", dist.Normal(ppl.sample("mu", dist.Normal(0, 100)), 1), Y)


def level_guide():
    ppl.sample("mu", dist.Normal(ppl.param("loc", 0.0), ppl.param("scale", 1.0, positive)))


def assert_right(fit, truth, within=0.1):
    assert fit.converged
    for name, (mean, sd) in truth.items():
        assert np.all(np.abs(fit.mean(name) - mean) < within * sd)
        np.testing.assert_allclose(fit.sd(name), sd, rtol=within)


def test_a_mean_field_is_returned_as_asked_for_but_is_not_converged():
    model, truth = traps.redundant_intercept()
    with pytest.warns(ppl.ConvergenceWarning, match="'intercept' has an sd .* too small"):
        fit = svi.fit(model, guides.MeanField(), seed=0)
    assert not fit.converged and fit.diagnostics["optimizer_converged"]
    assert fit.sd("intercept") == pytest.approx((60 + 1 / 25) ** -0.5, rel=0.03)
    assert fit.diagnostics["sd_ratio"] == pytest.approx(
        fit.sd("intercept") / truth["intercept"][1], rel=0.1
    )
    assert_right(svi.fit(model, guides.FullRank(), seed=0), truth)


@pytest.mark.long
def test_laplace_on_skewed_rates_warns_and_its_advice_works():
    model, truth = traps.rare_events()
    with pytest.warns(ppl.ConvergenceWarning, match=r"'rate\[[013]\]' has .* Use mcmc.fit"):
        assert not laplace.fit(model, seed=0).converged
    assert_right(mcmc.fit(model, seed=0), truth, 0.15)


@pytest.mark.long
def test_a_missed_mode_is_flagged_and_the_advice_works():
    model, truth = traps.distant_roots()

    def guide():
        ppl.sample("x", dist.Normal(ppl.param("loc", 1.0), ppl.param("scale", 0.1, positive)))

    for fit in (
        lambda: laplace.fit(model, seed=0),
        lambda: laplace.fit(model, init={"x": -12.0}, seed=0),
        lambda: svi.fit(model, guides.FullRank(), seed=0),
        lambda: svi.fit(model, guide, seed=0),
    ):
        with pytest.warns(ppl.ConvergenceWarning, match="2 separate modes.*'x'.*Use smc.fit"):
            assert not fit().converged
    assert_right(smc.fit(model, seed=0), truth)


@pytest.mark.parametrize("seed", range(3))
def test_the_one_mode_that_matters_is_found_among_many(seed):
    model, truth = traps.frequency()
    assert_right(laplace.fit(model, seed=seed), truth)
    assert optimize.fit(model, seed=seed).mean("w") == pytest.approx(truth["w"][0], abs=0.005)


@pytest.mark.long
def test_a_guide_that_starts_in_a_minor_mode_is_flagged():
    model, _ = traps.frequency()

    def guide():
        inside = dist.bijectors.biject_to(dist.constraints.interval(0, 6))
        normal = dist.Normal(ppl.param("loc", 1.73), ppl.param("scale", 0.02, positive))
        ppl.sample("w", dist.Transformed(normal, inside))

    for seed in range(3):
        with pytest.warns(ppl.ConvergenceWarning, match="'w'"):
            fit = svi.fit(model, guide, seed=seed)
        assert not fit.converged and fit.mean("w") > 5  # the truth is 4.2


@pytest.mark.long
def test_swapped_labels_are_no_second_mode():
    model, truth = traps.unlabelled_mixture()
    fit = laplace.fit(model, seed=0)
    assert fit.converged
    np.testing.assert_allclose(np.sort(fit.mean("means")), truth["means"][0], atol=0.02)


@pytest.mark.long
@pytest.mark.parametrize("seeds", [2, 20])
def test_a_recursion_that_can_explode_is_right_on_every_seed(seeds):
    model, truth = traps.arma()
    for seed in range(seeds):
        assert_right(svi.fit(model, guides.FullRank(), seed=seed), truth, 0.15)


STALLING = {
    "decayed": optax.adam(optax.cosine_decay_schedule(0.01, 300)),
    "weight decay": optax.adamw(0.05, weight_decay=0.5),
    "collapsing": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(15)),
}


@pytest.mark.long
@pytest.mark.parametrize("name", STALLING)
def test_the_default_steps_take_over_from_an_optimiser_that_stalls(name, tmp_path):
    options = {"optimizer": STALLING[name], "seed": 0, "checkpoint": tmp_path / "run"}
    for _ in range(2):  # the second call resumes
        fit = svi.fit(level, level_guide, **options)
        assert_right(fit, {"mu": (MEAN, SD)})
        assert "the default steps were used" in str(fit)


@pytest.mark.long
def test_a_frozen_run_of_a_given_length_is_not_converged_even_for_a_point():
    with pytest.warns(ppl.ConvergenceWarning, match="the ELBO still rises"):
        frozen = optax.adam(optax.cosine_decay_schedule(0.01, 300))
        fit = svi.fit(level, guides.Point(), optimizer=frozen, steps=2000, seed=0)
    assert not fit.converged and not fit.diagnostics["optimizer_converged"]


def test_the_other_sites_of_a_guide_are_checked_beside_a_point_estimate():
    def model():
        covariance = np.array([[1, 0.95], [0.95, 1]])
        ppl.sample(
            "x",
            dist.MultivariateNormal(jnp.full(2, ppl.sample("m", dist.Normal(0, 1))), covariance),
        )

    def guide():
        ppl.sample("m", dist.Delta(ppl.param("point", 0.3)))
        ppl.sample("x", dist.Normal(ppl.param("loc", np.zeros(2)), ppl.param("s", 1.0, positive)))

    with far_off():
        fit = svi.fit(model, guide, seed=0)
    assert fit.diagnostics["sd_ratio"] == pytest.approx((1 - 0.95**2) ** 0.5, rel=0.15)


@pytest.mark.long
def test_the_finite_sites_of_a_guide_are_checked():
    def model(coupling):
        spins = ppl.sample("spins", dist.Bernoulli(0.55).expand((2,)))
        ppl.factor("agreement", coupling * (spins[0] == spins[1]))

    def guide(coupling):
        ppl.sample("spins", dist.Bernoulli(logits=ppl.param("logits", np.ones(2))))

    assert svi.fit(model, guide, {"coupling": 0.3}, seed=0).converged
    with far_off():  # the truth is 0.6
        assert svi.fit(model, guide, {"coupling": 5.0}, seed=0).probs("spins")[0, 1] > 0.95


@pytest.mark.long
def test_a_count_that_cannot_be_summed_out_is_checked_by_weights():
    def model(seen):
        ppl.observe("y", dist.Normal(ppl.sample("n", dist.Poisson(20.0)), seen), 20.0)

    def guide(seen):
        ppl.sample("n", dist.Poisson(ppl.param("rate", 18.0, positive)))

    assert svi.fit(model, guide, {"seen": 30.0}, seed=0).converged
    with far_off():  # the posterior's sd is 1.8, and a Poisson's is about 4.5
        assert svi.fit(model, guide, {"seen": 2.0}, seed=0).diagnostics["sd_ratio"] > 2


def test_a_guide_that_lacks_states_is_not_converged():
    def guide():
        ppl.sample("n", dist.Bernoulli(logits=ppl.param("logit", 0.0)))

    with pytest.warns(ppl.ConvergenceWarning, match="never draws some states of 'n'"):
        assert not svi.fit(lambda: ppl.sample("n", dist.Poisson(3.0)), guide, seed=0).converged


def test_a_light_mode_matters_if_it_moves_the_site_itself():
    """In log x, the second mode widens the sd by under 30%. In x, it does so 30-fold."""
    parts = dist.Mixture([0.995, 0.005], dist.Normal(np.array([0.0, 7.0]), np.array([1.0, 0.1])))

    def model():
        ppl.factor("parts", parts.log_prob(jnp.log(ppl.sample("x", dist.LogNormal(3.5, 5)))))

    with pytest.warns(ppl.ConvergenceWarning, match="'x'"):
        assert not laplace.fit(model, seed=0).converged


def test_the_weights_of_a_network_are_not_checked():
    def model():
        weights = ppl.sample_weights("net", {"w": np.zeros(2)}, dist.Normal(0, 1))
        ppl.observe("y", dist.Normal(weights["w"].sum(), 0.1), 1.0)

    fit = svi.fit(model, guides.MeanField(), seed=0)
    assert fit.converged and "check_passed" not in fit.diagnostics


def test_a_subclass_of_guide_is_called_or_refused():
    class Silent(guides.Guide):
        pass

    class Mine(guides.MeanField):
        def __call__(self):
            level_guide()

    with pytest.raises(ppl.ModelError, match=r"must be a function.*Silent"):
        svi.fit(level, Silent())
    assert svi.fit(level, Mine(), seed=0).params["loc"] == pytest.approx(MEAN, abs=0.1 * SD)


@pytest.mark.parametrize("groups", [3, 40, 400])
@pytest.mark.parametrize("engine", [optimize, laplace])
def test_a_singular_hessian_is_found_at_any_size(engine, groups):
    group = np.arange(5 * groups) % groups
    y = np.random.default_rng(0).normal(3, 1, len(group))

    def model(prior):
        levels = ppl.sample("levels", prior.expand((groups,)))
        ppl.observe("y", dist.Normal(ppl.sample("base", dist.Flat()) + levels[group], 1), y)

    for seed in range(2):
        with pytest.warns(ppl.ConvergenceWarning, match="singular.*'base'"):
            assert not engine.fit(lambda: model(dist.Flat()), seed=seed).converged
    vague = engine.fit(lambda: model(dist.Normal(0, 100)), seed=0)
    assert vague.converged and vague.mean("base") == pytest.approx(y.mean(), abs=0.05)


@pytest.mark.long
def test_a_curved_ridge_is_singular_too():
    table = np.outer(*np.random.default_rng(0).uniform(1, 2, (2, 110)))

    def model():
        rows, columns = (ppl.sample(name, dist.Flat().expand((110,))) for name in ("u", "v"))
        ppl.observe("table", dist.Normal(jnp.outer(rows, columns), 1), table)

    with pytest.warns(ppl.ConvergenceWarning, match="singular"):
        assert not optimize.fit(model, seed=0).converged


def test_a_saddle_is_no_optimum_among_many_coordinates():
    table = np.outer(*np.random.default_rng(0).uniform(1, 2, (2, 110)))

    def model():
        rows, columns = (ppl.sample(name, dist.Normal(0, 1).expand((110,))) for name in ("u", "v"))
        ppl.observe("table", dist.Normal(jnp.outer(rows, columns), 1), table)

    with pytest.warns(ppl.ConvergenceWarning, match="saddle"):
        assert not optimize.fit(model, init={"u": 0.0, "v": 0.0}, seed=0).converged


def test_a_ring_of_optima_is_called_singular_and_not_unbounded():
    def model():
        place = ppl.sample("place", dist.Normal(np.zeros(2), 5))
        ppl.observe("distance", dist.Normal(jnp.linalg.norm(place), 0.1), 3.0)

    for seed in range(3):
        with pytest.warns(ppl.ConvergenceWarning, match="singular"):
            optimize.fit(model, seed=seed)


@pytest.mark.long
def test_em_with_nothing_hidden_finds_the_best_mode_or_says_that_there_is_none():
    model, truth = traps.frequency()
    assert em.fit(model, seed=1).mean("w") == pytest.approx(truth["w"][0], abs=0.005)
    with pytest.warns(ppl.ConvergenceWarning, match="em.fit .*'slope'"):
        assert not em.fit(traps.separable()[0], seed=0).converged


@pytest.mark.long
def test_the_default_random_walk_mixes_enough_to_be_converged():
    model, truth = traps.redundant_intercept()
    assert_right(mcmc.fit(model, kernel=mcmc.MetropolisHastings(), seed=0), truth, 0.15)


@pytest.mark.long
def test_gibbs_is_not_converged_if_it_misses_a_mode_at_the_data():
    def model():  # by symmetry, half of the mass lies near 0 and half near 8
        ppl.observe("y", dist.StudentT(10, ppl.sample("x", dist.StudentT(10, 0, 0.3)), 0.3), 8.0)

    with pytest.warns(ppl.ConvergenceWarning, match="'x'"):
        assert not mcmc.fit(model, kernel=mcmc.Gibbs(), seed=0).converged
    assert_right(ppl.fit(model, seed=0), {"x": (4.0, 3.6)})
