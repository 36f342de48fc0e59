"""Runs that go on: to reach `min_ess`, or because they are nearly long enough."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ppl
from ppl import distributions as dist
from ppl.inference import mcmc
from ppl.inference.mcmc.base import MCMCRun
from ppl.inference.mcmc.convergence.length import Decision, Length
from ppl.inference.mcmc.convergence.verdict import Extreme, Mixing
from ppl.results import diagnostics


def normal():
    ppl.sample("x", dist.Normal(0, 1))


def autoregression(correlation):
    """A kernel whose ESS per transition is (1 - correlation) / (1 + correlation)."""
    sd = np.sqrt(1 - correlation**2)
    return mcmc.MetropolisHastings(lambda now: {"x": dist.Normal(correlation * now["x"], sd)})


def linked():
    x = ppl.sample("x", dist.Normal(0, 1))
    with ppl.plate("rows", 120):
        ppl.sample("y", dist.Normal(x, 3.9))
        ppl.sample("coin", dist.Bernoulli(0.9))


def in_turn(memory):
    """Gibbs sampling of `linked` that draws x and y in turn, with an ESS per sweep of 0.06."""

    def conditional(key, values, data):
        variance = 1 / (1 + 120 / 3.9**2)
        mean = variance * values["y"].sum() / 3.9**2
        return {"x": mean + np.sqrt(variance) * jax.random.normal(key)}

    return mcmc.Gibbs(blocks={"x": conditional}, memory=memory)


def assert_standard_normal(draws):
    assert abs(draws.mean()) < 4 * diagnostics.mcse(draws)
    assert abs((draws**2).mean() - 1) < 4 * diagnostics.mcse(draws**2)


def test_a_run_that_is_nearly_long_enough_goes_on_unless_draws_is_given():
    options = {"kernel": autoregression(0.9), "warmup": 100, "seed": 0}
    with pytest.warns(ppl.ConvergenceWarning, match="effective sample size is only"):
        short = mcmc.fit(normal, draws=1000, **options)
    fit = mcmc.fit(normal, **options)
    thin, draws = fit.diagnostics["thin"], fit.draws["x"]
    assert fit.converged and draws.shape == (4, 1000) and thin in (2, 4, 8)
    np.testing.assert_array_equal(draws[:, : 1000 // thin], short.draws["x"][:, ::thin])
    assert_standard_normal(draws)


def test_a_run_that_is_far_too_short_warns_at_once():
    with pytest.warns(ppl.ConvergenceWarning):
        fit = mcmc.fit(normal, kernel=autoregression(0.995), warmup=100, seed=0)
    assert fit.diagnostics["thin"] == 1


@pytest.mark.parametrize(("wanted", "has_more_draws"), [(1500, False), (6000, True)])
def test_min_ess_takes_more_draws_only_where_thinning_cannot_reach_it(wanted, has_more_draws):
    fit = mcmc.fit(normal, kernel=autoregression(0.9), warmup=100, min_ess=wanted, seed=0)
    found = diagnostics.convergence(fit.draws["x"])
    assert wanted <= min(found.ess_bulk, found.ess_tail) < 2.5 * wanted
    assert (fit.draws["x"].shape[1] > 1000) == has_more_draws
    assert_standard_normal(fit.draws["x"])


def test_the_diagnostics_are_computed_once_if_the_first_length_suffices(monkeypatch):
    calls, convergence = [], diagnostics.convergence
    monkeypatch.setattr(diagnostics, "convergence", lambda x: calls.append(x) or convergence(x))
    fit = mcmc.fit(normal, kernel=autoregression(0.1), warmup=100, min_ess=500, seed=0)
    assert len(calls) == 1 and fit.diagnostics["thin"] == 1


def test_exact_draws_reach_min_ess():
    fit = mcmc.fit(lambda: ppl.sample("z", dist.Bernoulli(0.3)), min_ess=10_001, seed=0)
    assert fit.draws["z"].shape == (4, 2501)


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "kernel"),
    [(normal, autoregression(0.9)), (linked, in_turn(memory=1e7))],
)
def test_a_run_that_went_on_resumes_to_the_same_draws(model, kernel, tmp_path, monkeypatch):
    options = {"kernel": kernel, "warmup": 100, "draws": 251, "min_ess": 900, "seed": 0}
    whole, advance = mcmc.fit(model, **options), MCMCRun.advance
    assert whole.diagnostics["thin"] > 1 and whole.draws["x"].shape[1] > 251

    def interrupted(run, most):
        before = run.total
        advance(run, most)
        if run.total > before:
            advance(run, 7)
            signal.raise_signal(signal.SIGINT)

    options["checkpoint"] = tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(MCMCRun, "advance", interrupted)
        for _ in range(2):
            with pytest.warns(ppl.ConvergenceWarning, match="interrupted"):
                mcmc.fit(model, **options)
    for _ in range(2):  # The second call finds the run finished.
        np.testing.assert_equal(dict(mcmc.fit(model, **options).draws), dict(whole.draws))


@pytest.mark.long
def test_sites_that_gibbs_summarises_stay_right_when_it_goes_on():
    kernel = in_turn(memory=1e5)
    fit = mcmc.fit(linked, kernel=kernel, draws=250, min_ess=450, seed=0)
    assert fit.diagnostics["thin"] > 1 and set(fit.diagnostics["thinned"]) == {"y", "coin"}
    assert abs(fit.mean("coin").mean() - 0.9) < 4 * 0.3 / np.sqrt(120 * 1000)
    assert abs(fit.sd("y").mean() - np.hypot(1, 3.9)) < 0.05
    # The stored draws of `y` belong to those of `x`.
    x = fit.draws["x"][:, :: -(-250 // fit.draws["y"].shape[1])]
    assert np.std(fit.draws["y"].mean(-1) - x) < 1.5 * 3.9 / np.sqrt(120)


@pytest.mark.long
def test_no_run_goes_on_after_divergences():
    def walled():
        ppl.factor("wall", jnp.where(ppl.sample("x", dist.Normal(0, 1)) < 0.5, 0, -1e4))

    with pytest.warns(ppl.ConvergenceWarning, match="short of min_ess=9000.*the divergences"):
        fit = mcmc.fit(walled, min_ess=9000, seed=0)
    assert fit.draws["x"].shape == (4, 1000) and not fit.converged


def decide(length, ess, has_room=True):
    least = Extreme(ess, "x")
    mixing = Mixing(["x"], Extreme(1.0, "x"), least, least, False, 0.01)
    return length.decide(mixing, 4, lambda: "", lambda draws: has_room)


def test_the_limits_of_going_on_are_named():
    assert "256 times" in decide(Length(1000, 1e9, True), 3000).shortfall
    assert "memory" in decide(Length(1000, 9000, True), 3000, has_room=False).shortfall
    assert "judged" in decide(Length(1000, 500, True), np.nan).shortfall
    length = Length(1000, 500, True)
    while (decision := decide(length, 30)) == Decision(doubles_thinning=True):
        length.extend(decision, 30)
    assert length.thinning == 8 and "hardly raised" in decision.shortfall


@pytest.mark.parametrize("wanted", [0, -1, np.nan, np.inf, True, "400"])
def test_min_ess_must_be_a_positive_number(wanted):
    with pytest.raises(ppl.ModelError, match="min_ess"):
        mcmc.fit(normal, min_ess=wanted)
