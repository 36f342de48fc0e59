import numpy as np
import pytest
from scipy.special import log_softmax

from ppl.structure.graphs.graph import FactorBatch, FactorGraph, SiteLayout
from ppl.structure.solve import clamp, prune
from tests.structure.solve.graphs import contract, enumerate_states, random_graph

PARENTS = {"a": "", "b": "", "c": "ab", "d": "c", "e": "b", "f": "de"}


def network():
    rng = np.random.default_rng(0)
    sites = {name: SiteLayout(i) for i, name in enumerate(PARENTS)}
    batches = []
    for name, parents in PARENTS.items():
        ids = np.array([[sites[site].start for site in parents + name]])
        table = log_softmax(rng.normal(size=(1,) + (3,) * ids.size), -1)
        batches.append(FactorBatch(ids, table, name, len(parents)))
    return FactorGraph(np.full(len(sites), 3), tuple(batches), 0.0, sites)


@pytest.mark.parametrize("seed", range(10))
def test_clamping_slices_the_joint_table(seed):
    graph = random_graph(seed)
    last = graph.cardinalities[7] - 1
    clamped = clamp(graph, {2: 0, 7: last})
    expected = enumerate_states(graph).take(last, 7).take(0, 2)
    np.testing.assert_allclose(enumerate_states(clamped) + clamped.log_constant, expected)


@pytest.mark.parametrize(
    ("evidence", "query", "kept"),
    [({}, "a", "a"), ({}, "d", "abcd"), ({4: 1}, "a", "ab"), ({5: 2}, "a", "abcde")],
)
def test_pruning_keeps_only_ancestors_and_changes_no_answer(evidence, query, kept):
    graph = clamp(network(), evidence)
    pruned = prune(graph, [query])
    assert "".join(pruned.sites) == kept
    expected = contract(graph, graph.sites[query].start)
    np.testing.assert_allclose(contract(pruned, pruned.sites[query].start), expected)


def test_pruning_drops_the_unobserved_tail_of_a_chain():
    time = np.arange(10)
    moves = FactorBatch(
        np.stack([time[:-1], time[1:]], 1), np.log([[[0.9, 0.1], [0.3, 0.7]]]), child=1
    )
    seen = FactorBatch(np.array([[3]]), np.log([[0.2, 0.6]]))
    graph = FactorGraph(np.full(10, 2), (moves, seen))
    pruned = prune(graph, [])
    assert pruned.size == 4
    assert contract(pruned) == pytest.approx(contract(graph))
