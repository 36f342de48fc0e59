"""Latents with no observed descendant leave their parents alone, and are drawn given them."""

import jax.numpy as jnp
import numpy as np
import pytest

import ppl
from ppl import distributions as dist
from ppl.inference import vbem
from ppl.inference.coordinate.barren import find_barren
from ppl.tracing.preparation import prepare
from tests.inference.coordinate.checks import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::ppl.DataWarning")

NOISE = 4 * 0.5 / np.sqrt(20_000)  # four standard errors of a simulated probability
STATES = np.array([[0, 0, 0, 1, 1, 0, 0, 1], [1, 1, 0, 0, 0, 0, 1, 1]])  # 20 sds apart, so certain
PADDED = np.c_[20.0 * STATES, np.full((2, 6), np.nan)]


def chains(y):
    table = ppl.sample("table", dist.Dirichlet(np.ones((2, 2))))
    first = dist.Categorical([0.5, 0.5])
    chain = dist.MarkovChain(first, lambda state: dist.Categorical(table[state]), y.shape[1])
    with ppl.plate("sequence", len(y)):
        ppl.observe("y", dist.Normal(20.0 * ppl.sample("z", chain), 1).independent(1), y)


def scanned(y):
    table = ppl.sample("table", dist.Dirichlet(np.ones((2, 2))))

    def step(state, value):
        state = ppl.sample("z", dist.Categorical(table[state]))
        ppl.observe("y", dist.Normal(20.0 * state, 1), value)
        return state, None

    ppl.scan(step, jnp.asarray(STATES[:, 0]), y.T[1:])


@pytest.mark.long
@pytest.mark.parametrize("model", [chains, scanned])
def test_padding_does_not_count_as_transitions(model, tmp_path):
    counts = np.ones((2, 2))
    np.add.at(counts, (STATES[:, :-1], STATES[:, 1:]), 1)
    fit = vbem.fit(model, {"y": PADDED}, seed=0)
    assert_close(fit.marginal("table").concentration, counts)
    fit.save(tmp_path / "fit")
    for result in (fit, ppl.load(tmp_path / "fit")):
        last, following = (
            result.probs("z")[:, 7:9].swapaxes(0, 1) if model is chains else result.probs("z")[6:8]
        )
        assert_close(last, np.eye(2)[STATES[:, -1]])
        assert np.abs(following - counts[1] / counts[1].sum()).max() < NOISE
    assert fit.converged


def test_only_entries_without_observed_descendants_are_barren(x64):
    y = PADDED.copy()
    y[0, 2], y[1, 10] = np.nan, 0
    informed = find_barren(prepare(chains, {"y": y}), {}).informed
    np.testing.assert_array_equal(informed["z"], np.arange(14) < [[8], [11]])
    assert list(informed) == ["z"]


def test_factors_and_scaled_sites_count_as_evidence(x64):
    def model():
        parents = ppl.sample("parents", dist.Normal(np.zeros(4), 1).independent(1))
        ppl.factor("pull", -(ppl.sample("pulled", dist.Normal(parents[0], 1)) ** 2))
        ppl.effects.scale(ppl.sample, 2.0)("scaled", dist.Normal(parents[1], 1))
        ppl.sample("bound", dist.Uniform(parents[2], parents[2] + 1))
        ppl.observe("y", dist.Normal(np.array([0, 0, 0, 1.0]) @ parents, 1), 0.0)

    informed = find_barren(prepare(model, None), {}).informed
    assert {x: y.tolist() for x, y in informed.items()} == {
        "parents": [True, True, False, True],
        "bound": False,
    }


@pytest.mark.long
@pytest.mark.parametrize("batch_size", [None, 30])
def test_missing_rows_do_not_count_towards_the_weights(batch_size):
    def model(y):
        weights = ppl.sample("weights", dist.Dirichlet(np.ones(2)))
        with ppl.plate("row", len(y), batch_size=batch_size) as rows:
            z = ppl.sample("z", dist.Categorical(weights))
            ppl.observe("y", dist.Normal(20.0 * z, 1), y[rows])

    fit = vbem.fit(model, np.repeat([0, 20, np.nan], [1, 2, 57]), seed=0)
    assert_close(fit.marginal("weights").concentration, [2, 3])
    assert_close(fit.log_evidence, np.log(1 / 12) - 1.5 * np.log(2 * np.pi))
    assert np.abs(fit.probs("z")[3:] - [0.4, 0.6]).max() < NOISE


@pytest.mark.long
def test_empty_groups_and_predictions_change_nothing():
    y, group = np.array([1.2, 0.7, 3.1, 2.6, -0.9, -1.4]), np.repeat(np.arange(3), 2)

    def model(groups, predicts):
        tau = ppl.sample("tau", dist.Gamma(8, 16))
        level = ppl.sample("level", dist.Normal(np.zeros(groups), tau**-0.5))
        rate = ppl.sample("rate", dist.Gamma(np.full(groups, 3.0), tau))
        ppl.observe("y", dist.Normal(level[group], 0.3), y)
        ppl.observe("count", dist.Poisson(rate[group]), np.arange(6))
        if predicts:
            ppl.sample("next", dist.Poisson(rate[-1]))

    plain = vbem.fit(model, {"groups": 3, "predicts": False}, seed=0)
    fit = vbem.fit(model, {"groups": 40, "predicts": True}, seed=0)
    assert_close(fit.sd("tau"), plain.sd("tau"), 1e-5)
    assert_close(fit.mean("level")[:3], plain.mean("level"), 1e-5)
    assert_close(fit.log_evidence, plain.log_evidence)
    tau = plain.marginal("tau")
    variance = tau.rate / (tau.concentration - 1)
    np.testing.assert_allclose(fit.sd("level")[3:], np.sqrt(variance), rtol=5 / np.sqrt(2 * 20_000))
    assert abs(fit.mean("next") - 3 * variance) < 4 * fit.sd("next") / np.sqrt(20_000)
    assert "next" in str(fit)
