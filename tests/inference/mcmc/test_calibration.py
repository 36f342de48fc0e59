"""Simulation-based calibration (Talts et al., 2018) of the whole path from model to draws."""

import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.inference import mcmc
from ppl.tracing.unconstrained import Space
from tests.inference.mcmc.own_kernels import MALA

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::ppl.ConvergenceWarning")]
GROUP = np.repeat(np.arange(4), 2)
COPIES = 4  # independent replicates in each fit, since tracing costs more than sampling


def hierarchy(y=None):
    with ppl.plate("copy", COPIES):
        mean = ppl.sample("mean", dist.Normal(0, 1))[:, None]
        spread = ppl.sample("spread", dist.Gamma(2, 2))[:, None]
        noise = ppl.sample("noise", dist.Gamma(4, 4))[:, None]
    raw = ppl.sample("raw", dist.Normal(0, 1).expand((COPIES, 4)))
    level = ppl.deterministic("level", mean + spread * raw)
    ppl.observe("y", dist.Normal(level[:, GROUP], noise), y)


def worst_p_value(runs=40, thin=5, **options):
    """Of the tests that the truth's rank among posterior draws is uniform."""
    truth, rng = ppl.simulate(hierarchy, draws=runs, seed=0), np.random.default_rng(0)
    ranks = []
    for run in range(runs):
        fit = mcmc.fit(
            hierarchy, truth["y"][run], chains=1, draws=99, thin=thin, seed=run, **options
        )
        names = "mean", "spread", "noise", "level"
        ranks.extend(np.column_stack([(fit.draws[k][0] < truth[k][run]).sum(0) for k in names]))
    uniform = (np.array(ranks) + rng.uniform(size=np.shape(ranks))) / 100
    return min(stats.kstest(column, "uniform").pvalue for column in uniform.T)


def test_nuts_is_calibrated():
    assert worst_p_value() > 1e-3


def test_a_users_kernel_is_calibrated():
    assert worst_p_value(kernel=MALA(), thin=50, rewrite=False) > 1e-3


def test_dropping_the_jacobian_is_caught(monkeypatch):
    monkeypatch.setattr(Space, "log_jacobian", lambda *_: 0.0)
    assert worst_p_value(rewrite=False) < 1e-3
