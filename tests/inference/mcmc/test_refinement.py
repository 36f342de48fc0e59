"""NUTS with steps that adapt within a trajectory, and warm-up's choice of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.inference import mcmc
from ppl.inference.mcmc import Noise, Point, Tuning, run
from ppl.inference.mcmc.adaptation.remedies import Remedies
from ppl.inference.mcmc.kernels import nuts, refinement
from ppl.inference.mcmc.kernels.transition import SEED_COLUMNS, STATS, Transitions
from ppl.runtime.compilation import jit
from tests.inference.mcmc.test_modes_and_starts import assert_mean

CHAINS, STEPS = 30_000, 4


def as_density(log_density):
    return lambda z: Point(z, *jax.value_and_grad(log_density)(z))


@as_density
def funnel(z):
    """v is Normal(0, 3), and each of two more coordinates is Normal(0, exp(v / 2)) given v."""
    return -(z[0] ** 2) / 18 - z[0] - jnp.sum(z[1:] ** 2) * jnp.exp(-z[0]) / 2


def move_exact_draws():
    """The worst p-value of the funnel's marginals after some transitions, and their infos."""
    rng, kernel = np.random.default_rng(0), mcmc.NUTS()._refined()
    v = rng.normal(0, 3, (CHAINS, 1))
    start = np.hstack([v, rng.normal(0, np.exp(v / 2), (CHAINS, 2))])

    def move(point, row):
        tuning = Tuning(jnp.asarray(1.5), np.int32(4))
        return kernel.step(Noise.from_normals(row), point, funnel, tuning)

    def chains(*inputs):
        return jax.lax.map(lambda own: jax.lax.scan(move, funnel(own[0]), own[1]), inputs)

    normals = rng.normal(size=(CHAINS, STEPS, 3 + SEED_COLUMNS))
    points, infos = jax.device_get(jit(chains)(start, normals))
    end = points.position
    assert (end != start).any(1)[start[:, 0] < -5].mean() > 0.7  # The chains move in the neck too.
    standard = end[:, 0] / 3, *(end[:, 1:].T * np.exp(-end[:, 0] / 2))
    # Each chain's change in v has mean 0, which is a far sharper test than its marginal.
    drift = stats.ttest_1samp(end[:, 0] - start[:, 0], 0).pvalue
    return min(drift, *(stats.kstest(x, "norm").pvalue for x in standard)), infos


@pytest.mark.long
def test_refined_steps_leave_a_funnel_invariant_and_do_not_diverge(x64):
    p_value, infos = move_exact_draws()
    assert p_value > 1e-3 and not infos.diverged.any()
    assert (infos.evaluations > 15).mean() > 0.2


@pytest.mark.long
def test_the_funnel_is_not_invariant_without_the_check_of_reversibility(x64, monkeypatch):
    def careless(*arguments):
        return refinement.refined_step(*arguments)._replace(is_reversible=True)

    monkeypatch.setattr(nuts, "refined_step", careless)
    assert move_exact_draws()[0] < 1e-6


@pytest.mark.parametrize(("drop", "most_evaluations"), [(np.inf, 64), (5.0, 2**16)])
def test_a_step_across_a_wall_or_a_jump_fails_with_infinite_energy(x64, drop, most_evaluations):
    density = as_density(lambda z: -jnp.where(z[0] > 0.3, drop, 0.0))

    def step(start):
        return refinement.refined_step(density, density(start), jnp.ones(1), jnp.asarray(1.0))

    steps = jit(jax.vmap(step))(np.array([[0.0], [-2.0]]))
    assert steps.energy.tolist() == [np.inf, 0.5]
    assert steps.evaluations[0] < most_evaluations and steps.evaluations[1] == 1


def test_rare_trouble_is_met_with_a_shorter_step_before_refinement():
    remedies = Remedies(can_refine=True)
    assert not remedies.refine_if_frequent(2, 600)
    assert [remedies.refine_or_shorten(2, 600) for _ in range(3)] == [False, True, False]
    assert remedies.refines


@pytest.mark.parametrize(
    ("stat", "value", "goes_on"),
    [("n_steps", 1000, True), ("n_steps", 100_000, False), ("diverging", 1, False)],
)
def test_refinement_is_reviewed_at_the_same_point_in_any_chunks(stat, value, goes_on):
    for chunk in 3, 100:
        remedies = Remedies(can_refine=True, refines=True)
        while remedies.refined_transitions < 10:
            assert remedies.refines
            table = np.zeros((4, remedies.until_review(chunk), len(STATS)))
            table[..., STATS.index(stat)] = value
            remedies.review_refinement(Transitions(table))
        assert remedies.refined_transitions == 10
        assert remedies.refines == remedies.can_refine == goes_on


def neals_funnel():
    v = ppl.sample("v", dist.Normal(0, 3))
    ppl.sample("x", dist.Normal(0, jnp.exp(v / 2)).expand(9))


@pytest.mark.long
def test_a_centred_funnel_converges():
    fit = mcmc.fit(neals_funnel, seed=0, rewrite=False)
    assert fit.converged and fit.diagnostics["divergences"] == 0
    v = fit.draws["v"]
    assert_mean(v, 0)
    assert_mean(v**2, 9)
    assert_mean(v < -5, stats.norm.cdf(-5 / 3))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::ppl.ConvergenceWarning")  # too few draws
def test_a_refined_run_resumes_to_the_same_draws(tmp_path, monkeypatch):
    options = {"draws": 50, "seed": 1, "rewrite": False}
    whole, advance = mcmc.fit(neals_funnel, **options).draws["v"], run.ChainsRun.advance

    def stop_while_refining(self, most):
        if self.warmup.refined_transitions > 25:
            raise KeyboardInterrupt
        advance(self, min(most, 37))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run.ChainsRun, "advance", stop_while_refining)
        patch.setattr("ppl.runtime.stepping._CHECKPOINT_SECONDS", 0)
        patch.setattr("ppl.runtime.stepping._CHECKPOINT_SHARE", np.inf)
        mcmc.fit(neals_funnel, checkpoint=tmp_path / "run.npz", **options)
    resumed = mcmc.fit(neals_funnel, checkpoint=tmp_path / "run.npz", **options)
    np.testing.assert_array_equal(resumed.draws["v"], whole)


@pytest.mark.long
def test_refinement_is_given_up_at_a_cliff_which_is_still_reported():
    def model():
        x = ppl.sample("x", dist.Normal(0, 1))
        ppl.factor("cliff", jnp.where(x < 0, -1e6, 0.0))

    with pytest.warns(ppl.ConvergenceWarning, match="diverge"):
        fit = mcmc.fit(model, seed=0)
    assert fit._posterior.stats["n_steps"].max() < 1024
    assert_mean(fit.draws["x"], np.sqrt(2 / np.pi))
