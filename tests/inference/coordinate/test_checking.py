"""A mean field is converged only if its marginals pass a check."""

import numpy as np
import pytest

import ppl
from ppl import distributions as dist
from ppl.inference import exact, vbem, vmp
from ppl.inference.coordinate import checking

pytestmark = pytest.mark.long


@pytest.fixture(params=["against the density", "by Gibbs sweeps"])
def either_check(request, monkeypatch):
    if request.param == "by Gibbs sweeps":
        monkeypatch.setattr(checking, "_CHEAP", 0)
        monkeypatch.setattr(checking, "_TRAJECTORIES", np.inf)


def known_components(y, gap):
    share = ppl.sample("share", dist.Beta(1, 1))
    with ppl.plate("row", len(y)):
        ppl.observe("y", dist.Normal(gap * ppl.sample("z", dist.Bernoulli(share)), 1), y)


@pytest.mark.parametrize("gap", [0.6, 6.0])
def test_overlapping_components_are_flagged_and_separate_ones_pass(gap, either_check):
    rng = np.random.default_rng(0)
    y, grid = rng.normal(gap * (rng.random(300) < 0.4)), np.linspace(0, 1, 1001)[1:-1]
    logs = np.log(1 + grid[:, None] * np.expm1(gap * y - gap**2 / 2)).sum(1)
    sd = np.sqrt(np.cov(grid, aweights=np.exp(logs - logs.max()), ddof=0))
    if gap > 1:
        fit = vbem.fit(known_components, (y, gap), seed=0)
        assert fit.converged and abs(fit.sd("share") / sd - 1) < 0.1
    else:
        with pytest.warns(ppl.ConvergenceWarning, match="'share' has.*times too small"):
            fit = vbem.fit(known_components, (y, gap), seed=0)
        assert not fit.converged and fit.sd("share") < sd / 2
    assert fit.diagnostics["optimizer_converged"]


def test_the_other_sign_of_a_product_is_another_mode(either_check):
    def model():
        a, b = (ppl.sample(name, dist.Normal(0, 3)) for name in "ab")
        ppl.observe("product", dist.Normal(a * b, 1), 4.0)
        ppl.observe("sum", dist.Normal(a - b, 0.2), 0.0)

    with pytest.warns(ppl.ConvergenceWarning, match="'a'|'b'"):
        fit = vmp.fit(model, seed=0)
    assert not fit.converged


def test_a_cold_magnet_that_cannot_be_summed_out():
    def model(size):
        left, right = (2 * ppl.sample(x, dist.Bernoulli(np.full(size, 0.5))) - 1 for x in "ab")
        ppl.factor("agree", 2 / size * left[:, None] * right)

    np.testing.assert_allclose(exact.fit(model, 4).mean("a"), 0.5)  # by symmetry, at any size
    with pytest.warns(ppl.ConvergenceWarning, match="another start.*'a'"):
        fit = vmp.fit(model, 40, seed=0)
    assert not fit.converged and abs(fit.mean("a").mean() - 0.5) > 0.4


def test_relabelled_optima_are_no_rivals(either_check):
    def model(counts):
        with ppl.plate("cluster", 2):
            rate = ppl.sample("rate", dist.Gamma(1, 0.1))
        with ppl.plate("row", len(counts)):
            z = ppl.sample("z", dist.Categorical([0.5, 0.5]))
            ppl.observe("counts", dist.Poisson(rate[z]), counts)

    assert vbem.fit(model, np.random.default_rng(0).poisson([2, 30] * 20), seed=0).converged
