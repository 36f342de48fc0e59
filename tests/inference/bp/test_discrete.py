import itertools

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose

from ppl.errors import DataError, InferenceError
from ppl.inference.bp.discrete import DiscreteBP
from ppl.inference.bp.propagation import Options
from ppl.structure.graphs.graph import FactorBatch, FactorGraph
from tests.inference.bp.graphs import (
    VARIANTS,
    brute_force,
    graph_of,
    ising_grid,
    log_joint_table,
    random_forest,
    random_graph,
    settle,
    sum_product,
    variant_name,
)

each_variant = pytest.mark.parametrize("variant", VARIANTS, ids=variant_name)
EQUAL = np.array([[0, -np.inf], [-np.inf, 0]])
UNEQUAL = EQUAL[::-1]


def check_exact(factor_graph, **options):
    """Compare with brute force, and say whether the evidence was possible."""
    probs, log_evidence = brute_force(factor_graph)
    if log_evidence == -np.inf:
        with pytest.raises(DataError, match="probability zero"):
            sum_product(factor_graph, **options)
        return False
    found, found_evidence = sum_product(factor_graph, **options)
    assert_allclose(found, probs, atol=1e-7)
    assert found_evidence == pytest.approx(log_evidence, rel=1e-7, abs=1e-7)
    return True


def max_product(factor_graph, **options):
    solver = DiscreteBP(factor_graph, Options(**options), maximise=True)
    return solver.most_probable(settle(solver)[0])


@pytest.mark.long
@each_variant
@pytest.mark.parametrize("graph", ["factor", "cluster"])
def test_exact_on_forests_with_zeros(variant, graph):
    rng = np.random.default_rng(0)
    forests = [random_forest(rng, zeros=0.12, strength=s) for s in [1, 1, 1, 300] * 6]
    assert {check_exact(forest, graph=graph, **variant) for forest in forests} == {True, False}


@each_variant
def test_damping_keeps_the_fixed_point(variant):
    rng = np.random.default_rng(1)
    assert sum(check_exact(random_forest(rng, 0.1), damping=0.4, **variant) for _ in range(4))


@each_variant
@pytest.mark.parametrize("penalty", [-1e9, -1e30])
def test_huge_penalties_act_as_zeros(variant, penalty):
    rng = np.random.default_rng(2)
    for _ in range(8):
        hard = random_forest(rng, zeros=0.1)
        probs, log_evidence = brute_force(hard)
        if log_evidence > -np.inf:
            soft = [(b.variables[0], np.maximum(b.log_tables[0], penalty)) for b in hard.batches]
            found, _ = sum_product(graph_of(hard.cardinalities, soft), **variant)
            assert_allclose(found, probs, atol=1e-6)


@each_variant
def test_weak_distant_evidence_overturns_a_near_certainty(variant):
    """Every local belief is within 1e-17 of certain before the far evidence arrives."""
    factors = [([0], [0.0, -100.0]), *(([i], [-60.0, 0.0]) for i in (3, 6))]
    factors += [(pair, EQUAL) for pair in [(0, 1), (1, 2), (2, 3), (0, 4), (4, 5), (5, 6)]]
    assert check_exact(graph_of([2] * 7, factors), **variant)


@pytest.mark.long
@each_variant
def test_compiled_sweeps_match_numpy(variant, x64):
    rng = np.random.default_rng(3)
    scopes = [[0, 1], [1, 2], [2, 3], [3, 0], [3, 4], [4, 5], [1, 6], [6, 7, 8]]
    graph = random_graph(rng, [2] * 8 + [9], scopes, zeros=0.1)
    probs, log_evidence = sum_product(graph, compiled=True, **variant)
    expected, expected_evidence = sum_product(graph, compiled=False, **variant)
    assert_allclose(probs, expected, atol=1e-9)
    assert log_evidence == pytest.approx(expected_evidence)


def test_a_shuffled_tree_is_exact_after_one_sequential_sweep():
    rng = np.random.default_rng(4)
    names = rng.permutation(60)
    pairs = rng.permutation(
        [[names[rng.integers(max(i - 4, 0), i)], names[i]] for i in range(1, 60)]
    )
    graph = FactorGraph(np.full(60, 3), (FactorBatch(pairs, 5 * rng.normal(size=(59, 3, 3))),))
    assert settle(DiscreteBP(graph, Options()))[1] == 2  # the second finds nothing to change


@each_variant
def test_one_loop_gives_the_transfer_matrix_fixed_point(variant):
    """On a ring BP finds the leading eigenvectors of the tables' product (Weiss 2000)."""
    graph = random_graph(np.random.default_rng(5), [3] * 4, [[0, 1], [1, 2], [2, 3], [3, 0]])
    transfer = np.linalg.multi_dot([np.exp(batch.log_tables[0]) for batch in graph.batches])
    values, vectors = np.linalg.eig(transfer)
    top = values.real.argmax()
    probs, log_evidence = sum_product(graph, **variant)
    assert_allclose(probs[0], (vectors[:, top] * np.linalg.inv(vectors)[top]).real, atol=1e-7)
    assert log_evidence == pytest.approx(np.log(values[top].real) + graph.log_constant)


@each_variant
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_close_on_a_weakly_coupled_grid(variant, dtype):
    graph = ising_grid(np.random.default_rng(6), 3, coupling=0.2)
    probs, log_evidence = brute_force(graph)
    found, found_evidence = sum_product(graph, dtype=dtype, **variant)
    assert_allclose(found, probs, atol=3e-3)
    assert found_evidence == pytest.approx(log_evidence, abs=0.01)


@each_variant
def test_messages_that_grow_without_end_do_not_overflow(variant):
    factors = [(pair, EQUAL) for pair in itertools.combinations(range(5), 2)]
    probs, _ = sum_product(graph_of([2] * 5, [*factors, ([0], [0.0, -1.0])]), **variant)
    assert_allclose(probs[:, 0], 1)


def test_initial_states_choose_between_fixed_points():
    pull = np.array([[1.0, -1.0], [-1.0, 1.0]])
    graph = graph_of([2] * 4, [(pair, pull) for pair in itertools.combinations(range(4), 2)])
    for update, side in itertools.product(["shafer-shenoy", "belief-update"], [0, 1]):
        solver = DiscreteBP(graph, Options(update=update), dict.fromkeys(range(4), side))
        # The cavity field u of the magnetised solution has tanh(u) = tanh(1) tanh(2 u).
        field = np.arctanh(np.sqrt(2 * np.tanh(1) - 1))
        expected = (1 + np.tanh(3 * field)) / 2
        assert_allclose(solver.marginals(settle(solver)[0])[:, side], expected, atol=1e-7)


@each_variant
def test_cluster_graph_is_exact_when_the_factors_form_a_junction_tree(variant):
    rng = np.random.default_rng(7)
    for _ in range(8):
        scopes = [[0, 1, 2, 3]]
        for new in range(4, 8):
            parent = scopes[rng.integers(len(scopes))]
            kept = rng.choice(parent, min(rng.integers(1, 4), len(parent)), replace=False)
            scopes.append(rng.permutation([*kept, new]))
        scopes = [scopes[i] for i in rng.permutation(len(scopes))] + [[3, 1]]
        graph = random_graph(rng, rng.integers(2, 4, 8), scopes, zeros=0.1)
        assert not DiscreteBP(graph, Options()).layout.is_tree
        assert DiscreteBP(graph, Options(graph="cluster")).layout.is_tree
        check_exact(graph, graph="cluster", **variant)


def test_cluster_graphs_have_the_running_intersection_property():
    rng = np.random.default_rng(8)
    for _ in range(30):
        scopes = [rng.choice(9, rng.integers(2, 5), replace=False) for _ in range(12)]
        layout = DiscreteBP(random_graph(rng, [2] * 9, scopes), Options(graph="cluster")).layout
        holding = [nx.MultiGraph() for _ in range(9)]
        for group in layout.groups:
            for ids, sepsets in zip(group.variables, group.sepsets, strict=True):
                for variable in ids:
                    holding[variable].add_node(tuple(ids))
                for port, sepset in zip(group.ports, sepsets, strict=True):
                    for variable in ids[list(port)]:
                        holding[variable].add_edge(tuple(ids), sepset)
        assert all(nx.is_tree(part) for part in holding if part)


def test_many_factors_that_share_a_pair_make_one_sepset():
    scopes = [[0, 1, leaf] for leaf in range(2, 300)]
    graph = random_graph(np.random.default_rng(9), [2] * 300, scopes)
    layout = DiscreteBP(graph, Options(graph="cluster")).layout
    assert layout.is_tree
    assert list(layout.degrees[300:]) == [298]


@each_variant
@pytest.mark.parametrize("graph", ["factor", "cluster"])
def test_max_product_finds_the_best_state_of_a_forest_with_ties(variant, graph):
    rng = np.random.default_rng(10)
    for _ in range(12):
        forest = random_forest(rng, zeros=0.05)
        rounded = [(batch.variables[0], batch.log_tables[0].round()) for batch in forest.batches]
        forest = graph_of(forest.cardinalities, rounded)
        joint = log_joint_table(forest)
        if joint.max() > -np.inf:
            assert joint[tuple(max_product(forest, graph=graph, **variant))] == joint.max()


def test_max_product_never_returns_an_impossible_state():
    triangle = graph_of([2] * 3, [(pair, UNEQUAL) for pair in [(0, 1), (1, 2), (2, 0)]])
    with pytest.raises(InferenceError, match="no joint state of positive probability"):
        max_product(triangle)


def test_a_graph_without_pairs():
    assert check_exact(graph_of([2, 3], [([1], [0.0, 1.0, -np.inf])], 2.0))
    assert not check_exact(graph_of([2], [], -np.inf))
