"""Chains start where they can sample, and weigh separate modes rightly or say that they do not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal

import ppl
from ppl import distributions as dist
from ppl.inference import mcmc
from ppl.inference.mcmc import run, starting
from ppl.inference.mode_search import Modes
from ppl.results.diagnostics import convergence


def assert_mean(draws, wanted):
    draws = draws.astype(float)
    assert abs(draws.mean() - wanted) < 4 * draws.std() / np.sqrt(convergence(draws).ess_bulk)


def two_modes(weight, widths=(0.02, 0.02)):
    """The mode at -1 has the `weight`."""
    x = ppl.sample("x", dist.Flat())
    parts = dist.Normal(np.array([-1.0, 1.0]), np.array(widths))
    ppl.factor("modes", dist.Mixture(np.array([weight, 1 - weight]), parts).log_prob(x))


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chains": 1, "draws": 2000},
        {"kernel": mcmc.HMC(), "dtype": "float32"},
        {"kernel": mcmc.MetropolisHastings()},
    ],
)
def test_jumps_weigh_modes_of_different_widths(options):
    fit = mcmc.fit(two_modes, {"weight": 0.2, "widths": (0.005, 0.05)}, seed=0, **options)
    x = fit.draws["x"]
    assert fit.converged
    assert_mean(x < 0, 0.2)
    assert_mean(np.where(x < 0, (x + 1) / 0.005, (x - 1) / 0.05) ** 2, 1)


@pytest.mark.long
def test_jumps_leave_overlapping_modes_unbiased():
    fit = mcmc.fit(two_modes, {"weight": 0.4, "widths": (0.3, 0.7)}, seed=0)
    assert_mean(fit.draws["x"], 0.2)
    assert_mean(fit.draws["x"] ** 2, 1 + 0.4 * 0.3**2 + 0.6 * 0.7**2)


@pytest.mark.long
def test_a_mode_far_outside_the_box_of_starts_is_sampled():
    def model():
        x = ppl.sample("x", dist.Normal(0, 20))
        ppl.observe("y", dist.Normal(jnp.abs(x - 12), 0.1), 11.0)

    odds = np.exp((1 - 23**2) / (2 * (20**2 + 0.1**2)))
    assert_mean(mcmc.fit(model, seed=0).draws["x"] > 12, odds / (1 + odds))


@pytest.mark.long
def test_one_chain_is_told_of_more_modes_than_the_search_can_list():
    y = np.full(9, 2.0)

    def model():
        ppl.observe("y", dist.Normal(ppl.sample("x", dist.Normal(np.zeros(9), 2)) ** 2, 0.2), y)

    with pytest.warns(ppl.ConvergenceWarning, match="at least .* modes, which differ in 'x'"):
        mcmc.fit(model, chains=1, draws=20, seed=0)


@pytest.mark.long
def test_chains_do_not_start_on_a_spike_that_stands_on_a_slab():
    def model(log_odds):
        x = ppl.sample("x", dist.Flat().expand((10,)))
        slab, spike = (dist.Normal(0, width).log_prob(x).sum() for width in (1, 0.01))
        ppl.factor("prior", jnp.logaddexp(slab, log_odds + spike))

    assert_mean((mcmc.fit(model, -9.0, seed=0).draws["x"] ** 2).mean(-1), 1)
    with pytest.warns(ppl.ConvergenceWarning, match="'x' has a narrow spike"):
        mcmc.fit(model, 0.0, seed=0)


def test_a_negligible_mode_is_left_and_recorded():
    fits = [mcmc.fit(two_modes, 1e-9, seed=seed) for seed in range(3)]
    assert all((fit.draws["x"] > 0).all() for fit in fits)
    assert any(fit.diagnostics["restarted_chains"] for fit in fits)


def test_init_chooses_the_mode_and_the_other_is_reported():
    with pytest.warns(ppl.ConvergenceWarning, match="2 separate modes.* 'x'.*Leave out init"):
        fit = mcmc.fit(two_modes, 0.5, init={"x": -0.9}, seed=0)
    assert (fit.draws["x"] < 0).all() and not fit.converged


@pytest.mark.long
def test_one_chain_of_a_users_proposal_is_told_of_the_other_mode():
    kernel = mcmc.MetropolisHastings(lambda values: {"x": dist.Normal(values["x"], 0.05)})
    with pytest.warns(ppl.ConvergenceWarning, match="2 separate modes.* 'x'"):
        mcmc.fit(two_modes, 0.5, kernel=kernel, chains=1, draws=4000, seed=0)


@pytest.mark.long
def test_a_resumed_run_repeats_the_jumps(tmp_path, monkeypatch):
    options = {"chains": 2, "draws": 400, "seed": 0}
    whole, advance = mcmc.fit(two_modes, 0.5, **options).draws["x"], run.ChainsRun.advance

    def stop_while_sampling(self, most):
        if self.kept > 20:
            raise KeyboardInterrupt
        advance(self, min(most, 7))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run.ChainsRun, "advance", stop_while_sampling)
        patch.setattr("ppl.runtime.stepping._CHECKPOINT_SECONDS", 0)
        patch.setattr("ppl.runtime.stepping._CHECKPOINT_SHARE", np.inf)
        mcmc.fit(two_modes, 0.5, checkpoint=tmp_path / "run.npz", **options)
    resumed = mcmc.fit(two_modes, 0.5, checkpoint=tmp_path / "run.npz", **options)
    np.testing.assert_array_equal(resumed.draws["x"], whole)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::ppl.ConvergenceWarning")
@pytest.mark.parametrize(("log_weight", "is_kept"), [(0.0, True), (-60.0, False)])
def test_warm_up_leaves_a_mode_for_its_mass_and_not_its_height(log_weight, is_kept, monkeypatch):
    """The search is switched off, as where the modes have no peaks."""
    monkeypatch.setattr(starting, "find_modes", lambda *x: Modes.unknown(len(x[3])))

    def model():
        side = ppl.sample("side", dist.Flat())
        x = ppl.sample("x", dist.Flat().expand((20,)))
        wide = dist.Normal(1, 0.02).log_prob(side) + dist.Logistic(0, 3).log_prob(x).sum()
        narrow = dist.Normal(-1, 0.02).log_prob(side) + dist.Normal(0, 0.5).log_prob(x).sum()
        ppl.factor("modes", jnp.logaddexp(log_weight + wide, narrow))

    fit = mcmc.fit(model, chains=8, draws=50, seed=0)
    assert (fit.draws["side"] > 0).any() == is_kept
    assert bool(fit.diagnostics["restarted_chains"]) != is_kept


def arma(y):
    mean = ppl.sample("mean", dist.Normal(0, 10))
    ar, ma = ppl.sample("ar", dist.Normal(0, 2)), ppl.sample("ma", dist.Normal(0, 2))

    def step(past, value):
        expected = mean + ar * past[0] + ma * past[1]
        return (value, value - expected), expected

    _, expected = jax.lax.scan(step, (jnp.zeros(()), jnp.zeros(())), y)
    ppl.observe("y", dist.Normal(expected, ppl.sample("noise", dist.HalfCauchy(2.5))), y)


def exact_mean_of_ma(y):
    """On a grid over `ma` and the noise. Given those, the model is a linear regression."""
    grid, noise = np.linspace(-0.99, 0.99, 400), np.linspace(0.7, 1.4, 100)
    columns, logs = np.stack([np.ones(len(y)), np.r_[0, y[:-1]], y]), []
    for ma in grid:
        filtered = signal.lfilter([1], [1, ma], columns)
        products = filtered @ filtered.T / noise[:, None, None] ** 2
        precision, pull = products[:, :2, :2] + np.diag([1e-2, 0.25]), products[:, :2, 2:]
        misfit = products[:, 2, 2] - (pull.mT @ np.linalg.solve(precision, pull))[:, 0, 0]
        priors = -(ma**2) / 8 - np.log1p((noise / 2.5) ** 2)
        logs.append(
            priors - len(y) * np.log(noise) - (misfit + np.linalg.slogdet(precision)[1]) / 2
        )
    weights = np.exp(logs - np.max(logs)).sum(1)
    return weights @ grid / weights.sum()


@pytest.mark.long
@pytest.mark.parametrize("seeds", [3, 20])
def test_a_recursion_that_explodes_over_most_of_its_prior_is_sampled(seeds):
    y = signal.lfilter([1, 0.5], [1, -0.6], np.random.default_rng(1).normal(size=200))
    fits = [mcmc.fit(arma, y, seed=seed) for seed in range(seeds)]
    assert all(fit.converged for fit in fits)
    for fit in fits:
        assert_mean(fit.draws["ma"], exact_mean_of_ma(y))


@pytest.mark.long
def test_sampling_begins_again_with_a_shorter_step_after_a_rare_divergence(monkeypatch):
    keep = run.ChainsRun._keep

    def diverge_once(self, rows):
        if not (self.warmup.retries or self.counts["sampled"]):
            rows.stat("diverging")[0, 0] = 1
        keep(self, rows)

    plain = mcmc.fit(two_modes, 1e-9, seed=0)
    monkeypatch.setattr(run.ChainsRun, "_keep", diverge_once)
    fit = mcmc.fit(two_modes, 1e-9, seed=0)
    assert fit.converged and fit.draws["x"].shape == (4, 1000)
    assert fit.diagnostics["warmup"] == plain.diagnostics["warmup"] + 250
    assert_mean((fit.draws["x"] - 1) ** 2, 0.02**2)
