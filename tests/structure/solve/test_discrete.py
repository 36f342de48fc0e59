from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

from ppl.errors import StructureError
from ppl.runtime.compilation import jit
from ppl.structure.graphs.graph import FactorBatch, FactorGraph, SiteLayout
from ppl.structure.solve import plan_discrete
from tests.structure.solve.graphs import (
    build,
    contract,
    enumerate_states,
    forms,
    random_graph,
    score,
)

FORMS = forms()
VARIANTS = {"plain": FORMS, "zeros": forms(zeros=0.25), "shared": forms(shared=(0, 1))}
TRACED = ["repeated rows", "nested plates", "chain", "ragged chains", "coupled chains"]


def standard_errors(hits, expected, draws):
    return np.abs(hits - expected) / np.sqrt((expected * (1 - expected) + 2 / draws) / draws)


@pytest.mark.long
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_matches_a_tensor_contraction(form, variant):
    graph = VARIANTS[variant][form]
    plan, total = plan_discrete(graph), contract(graph)
    assert plan.log_partition(graph.tables) == pytest.approx(np.log(total), abs=1e-10)
    marginals = plan.marginals(graph.tables)
    np.testing.assert_allclose(marginals.sum(1), 1)
    for variable in {*range(0, graph.size, 1 + graph.size // 4), *range(graph.size)[-1:]}:
        expected = contract(graph, variable) / total
        np.testing.assert_allclose(marginals[variable, : len(expected)], expected, atol=1e-12)


@pytest.mark.parametrize("form", FORMS)
def test_draws_follow_the_joint_distribution(form):
    graph, draws = VARIANTS["zeros"][form], 4000
    plan, total = plan_discrete(graph), contract(graph)
    states = plan.draw(np.random.default_rng(0), graph.tables, draws)
    assert np.isfinite(score(graph, states)).all()
    hits = (states[..., None] == np.arange(graph.cardinalities.max(initial=1))).mean(0)
    assert (standard_errors(hits, plan.marginals(graph.tables).clip(0, 1), draws) < 4.5).all()
    for batch in graph.batches:
        scope = batch.variables[-1].tolist()
        expected = contract(graph, *scope) / total
        hits = np.zeros_like(expected)
        np.add.at(hits, tuple(states[:, scope].T), 1 / draws)
        assert (standard_errors(hits, expected, draws) < 4.5).all()


@pytest.mark.parametrize("form", FORMS)
def test_most_probable_state_is_the_limit_of_cooling(form):
    graph = VARIANTS["zeros"][form]
    plan = plan_discrete(graph)
    best, state = plan.maximise(graph.tables)
    cold = plan.log_partition([1e8 * table for table in graph.tables]) / 1e8
    assert score(graph, state) == pytest.approx(best)
    assert best == pytest.approx(cold, abs=1e-6)


@pytest.mark.long
def test_random_graphs_match_enumeration():
    for seed in range(150):
        graph = random_graph(seed)
        plan, joint = plan_discrete(graph), enumerate_states(graph)
        log_partition = logsumexp(joint)
        assert plan.log_partition(graph.tables) == pytest.approx(log_partition), seed
        assert joint[tuple(plan.most_probable(graph.tables))] == pytest.approx(joint.max()), seed
        probabilities = np.exp(joint - log_partition)
        for variable, marginal in enumerate(plan.marginals(graph.tables)):
            expected = probabilities.sum(tuple(set(range(graph.size)) - {variable}))
            assert np.allclose(marginal[: len(expected)], expected, rtol=0, atol=1e-12), seed


@pytest.mark.long
@pytest.mark.parametrize("form", TRACED)
def test_traced_results_agree_and_gradients_are_the_factors_marginals(form, x64):
    graph = VARIANTS["zeros"][form]
    plan, total = plan_discrete(graph), contract(graph)

    def everything(tables):
        keys = jax.random.split(jax.random.key(0), 2000)
        draws = jax.vmap(plan.sample, (0, None))(keys, tables)
        value, gradient = jax.value_and_grad(plan.log_partition)(tables)
        return value, gradient, plan.marginals(tables), plan.most_probable(tables), draws

    value, gradients, marginals, best, draws = jax.device_get(jit(everything)(graph.tables))
    assert value == pytest.approx(np.log(total))
    for batch, gradient in zip(graph.batches, gradients, strict=True):
        assert np.isfinite(gradient).all()
        expected = contract(graph, *batch.variables[-1].tolist()) / total
        np.testing.assert_allclose(gradient[-1], expected, atol=1e-12)
    np.testing.assert_allclose(marginals, plan.marginals(graph.tables), atol=1e-12)
    assert score(graph, best) == pytest.approx(plan.maximise(graph.tables)[0])
    hits = (draws[..., None] == np.arange(marginals.shape[1])).mean(0)
    assert (standard_errors(hits, marginals.clip(0, 1), len(draws)) < 4.5).all()


@pytest.mark.parametrize(
    ("form", "most"),
    [
        ("mixture", 1),
        ("star", 2),
        ("nested plates", 3),
        ("plate of loops", 3),
        ("chain", 1),
        ("plate of chains", 1),
        ("chain with leaves", 2),
        ("coupled chains", 1),
        ("second-order chain", 1),
    ],
)
def test_repeated_structure_takes_few_steps(form, most):
    assert len(plan_discrete(FORMS[form]).steps) <= most


@pytest.mark.parametrize("offset", [-800, -40, 40, 800])
def test_tables_whose_product_leaves_the_floating_range_are_still_right(offset):
    graph = FORMS["grid"]
    plan, moved = plan_discrete(graph), [table + offset for table in graph.tables]
    log_partition, marginals = plan.solve(moved)
    rows = sum(map(len, graph.batches))
    assert log_partition - rows * offset == pytest.approx(np.log(contract(graph)))
    np.testing.assert_allclose(marginals, plan.solve(graph.tables)[1])


def test_a_plate_goes_last_if_going_first_would_join_too_much():
    causes = np.arange(5)
    graph = build([2] * 45, *[(causes, effect) for effect in range(5, 45)])
    plan = plan_discrete(graph)
    assert plan.width == 5
    joint = 0
    for batch in graph.batches:  # each effect sums out alone, given all the causes
        states = np.indices([2] * 5)
        joint += logsumexp(sum(map(np.take, batch.log_tables, states, [0] * 5)), -1)
    assert plan.log_partition(graph.tables) == pytest.approx(logsumexp(joint))


def hidden_markov(log_transition, log_emissions):
    steps, states = log_emissions.shape
    time = np.arange(steps)
    moves = FactorBatch(np.stack([time[:-1], time[1:]], 1), log_transition[None])
    return FactorGraph(np.full(steps, states), (moves, FactorBatch(time[:, None], log_emissions)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 1e-5)])
def test_a_long_chain_runs_compiled_and_keeps_its_digits(dtype, tolerance):
    # Transitions that ignore the past make the steps independent, so the truth is a softmax.
    log_emissions = (np.random.default_rng(0).normal(size=(20_000, 3)) - 20).astype(dtype)
    graph = hidden_markov(np.zeros((3, 3), dtype), log_emissions)
    plan = plan_discrete(graph)
    log_partition, marginals = plan.solve(graph.tables)
    each = logsumexp(log_emissions.astype(float), 1, keepdims=True)
    assert marginals.dtype == dtype
    assert log_partition == pytest.approx(each.sum(), rel=tolerance)
    np.testing.assert_allclose(
        marginals.reshape(-1, 3), np.exp(log_emissions - each), atol=tolerance
    )
    np.testing.assert_array_equal(plan.most_probable(graph.tables), log_emissions.argmax(1))


def test_a_state_thousands_of_nats_behind_can_come_back():
    log_emissions = np.array([[0, -1000.0]] * 5 + [[-1001.0, 0]] * 5)
    graph = hidden_markov(np.array([[0, -np.inf], [-np.inf, 0]]), log_emissions)
    plan = plan_discrete(graph)
    assert plan.log_partition(graph.tables) == pytest.approx(np.logaddexp(-5005, -5000))
    np.testing.assert_allclose(plan.marginals(graph.tables)[:, 0], 1 / (1 + np.exp(5)))


@pytest.mark.parametrize("form", ["mixture", "chain", "grid"])
def test_impossible_tables_give_minus_infinity_not_nan(form):
    graph = FORMS[form]
    tables = [table.copy() for table in graph.tables]
    tables[-1][3] = -np.inf
    assert plan_discrete(graph).log_partition(tables) == -np.inf


def grid(rows, columns):
    ids = np.arange(rows * columns).reshape(rows, columns)
    graph = build([2] * ids.size, (ids[:-1], ids[1:]), (ids[:, :-1], ids[:, 1:]), shared=(0, 1))
    return replace(graph, sites={"pixel": SiteLayout(0, ids.shape)})


@pytest.mark.long
def test_a_grid_comes_within_one_of_its_treewidth():
    assert plan_discrete(grid(18, 25)).width in (18, 19)


@pytest.mark.long
@pytest.mark.parametrize(("side", "memory"), [(12, 1e4), (300, 4e9)])
def test_a_wide_graph_is_refused_with_its_width_and_the_alternatives(side, memory):
    with pytest.raises(StructureError, match=r"width \d+.*pixel\[\d+, \d+\].*sites=.*bp\.fit"):
        plan_discrete(grid(side, side), memory=memory)


def test_plans_are_kept_by_ids_not_by_tables():
    assert plan_discrete(FORMS["grid"]) is plan_discrete(VARIANTS["zeros"]["grid"])
    assert plan_discrete(FORMS["chain"]) is not plan_discrete(FORMS["mixture"])
