import numpy as np
import pytest
from scipy import stats

from ppl.results import diagnostics
from ppl.results.autocovariance import means_and_autocovariances
from ppl.results.ranks import normal_scores, sort_rows

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def autoregression(phi, shape, seed=0):
    draws = np.random.default_rng(seed).normal(size=shape)
    for t in range(1, shape[1]):
        draws[:, t] += phi * draws[:, t - 1]
    return draws


CASES = {
    "independent": autoregression(0, (4, 500)),
    "sticky": autoregression(0.98, (4, 500)),
    "antithetic": autoregression(-0.7, (4, 500)),
    "odd and short": autoregression(0.5, (3, 21)),
    "apart": autoregression(0.3, (4, 200)) + np.arange(4)[:, None],
    "unequal scales": autoregression(0, (4, 200)) * np.arange(1, 5)[:, None],
    "ties": np.random.default_rng(0).poisson(6, (4, 300)),
    "heavy tails": np.random.default_rng(0).standard_cauchy((2, 400)),
}


@pytest.mark.parametrize("case", CASES)
def test_agrees_with_arviz(case):
    import arviz

    draws = CASES[case]
    found = diagnostics.convergence(draws)
    assert found.rhat == pytest.approx(arviz.rhat(draws), rel=1e-3 if "odd" in case else 1e-9)
    assert found.ess_bulk == pytest.approx(arviz.ess(draws, method="bulk"))
    assert found.ess_tail == pytest.approx(arviz.ess(draws, method="tail", prob=(0.05, 0.95)))
    assert diagnostics.mcse(draws) == pytest.approx(arviz.mcse(draws))


def test_ess_of_an_autoregression_is_its_theoretical_value():
    found = diagnostics.ess(autoregression(0.6, (4, 2000, 30)))
    assert found.mean() == pytest.approx(8000 * 0.4 / 1.6, rel=0.05)


def test_elements_are_judged_separately_across_chunks():
    draws = autoregression(0.5, (4, 1000, 7, 10))
    draws[..., 3, 3], draws[0, 0, 4, 4] = 2.0, np.inf
    found = np.array(diagnostics.convergence(draws))
    assert np.isnan(found[:, 3, 3]).all() and np.isnan(found[:, 4, 4]).all()
    assert np.isnan(found).sum() == 6
    np.testing.assert_allclose(found[:, 6, 9], diagnostics.convergence(draws[..., 6, 9]))


def test_edge_cases():
    for shape in [(4, 0), (4, 3), (0, 10), (4, 10, 0)]:
        assert np.isnan(diagnostics.convergence(np.random.default_rng(0).random(shape))).all()
    assert diagnostics.convergence(np.arange(100.0)[None]).rhat > 1.5  # one drifting chain
    assert diagnostics.convergence(np.arange(4)[:, None] * np.ones(50)).rhat > 100  # stuck apart
    assert np.isfinite(
        diagnostics.convergence(np.random.default_rng(0).random((4, 99)) < 0.5)
    ).all()


@pytest.mark.parametrize("case", ["distinct", "ties", "signed zeros", "last bits", "extreme"])
def test_normal_scores_follow_the_ranks(case):
    rng = np.random.default_rng(0)
    rows = {
        "distinct": rng.normal(size=(5, 300)),
        "ties": rng.poisson(1, (5, 300)) - 1.0,
        "signed zeros": rng.choice([-0.0, 0.0, 5e-324, -1e-300, 1], (5, 300)),
        "last bits": -1 + 2.0**-52 * rng.integers(2000, size=(5, 300)),
        "extreme": rng.choice([-1, 1, 0.5], (5, 300)) * np.finfo(float).max,
    }[case]
    expected = stats.norm.ppf((stats.rankdata(rows, axis=1) - 3 / 8) / (300 + 1 / 4))
    np.testing.assert_allclose(normal_scores(sort_rows(rows)), expected, atol=1e-12)


@pytest.mark.parametrize(("length", "lags"), [(2, 2), (63, 12), (64, 48), (129, 48), (129, 100)])
@pytest.mark.parametrize("dtype", [bool, float])
def test_autocovariances_equal_their_definition(length, lags, dtype):
    chains = np.random.default_rng(0).poisson(0.7, (3, 4, length)).astype(dtype)
    centred = chains - chains.mean(2, keepdims=True)
    sums = [(centred[..., k:] * centred[..., : length - k]).sum((1, 2)) for k in range(lags)]
    means, found = means_and_autocovariances(chains, lags)
    np.testing.assert_allclose(means, chains.mean(2))
    np.testing.assert_allclose(found, np.transpose(sums) / (4 * length), atol=1e-14)
