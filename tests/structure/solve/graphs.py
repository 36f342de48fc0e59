"""Factor graphs of many forms, and an oracle that shares no code with the solver."""

import numpy as np
import opt_einsum

from ppl.structure.graphs.graph import FactorBatch, FactorGraph


def build(cardinalities, *scopes, seed=0, zeros=0.0, shared=()):
    """Make a graph with one batch of random tables for each tuple of id columns."""
    rng = np.random.default_rng(seed)
    cardinalities = np.asarray(cardinalities)
    possible = rng.integers(cardinalities)  # one state that the zeros spare
    batches = []
    for index, columns in enumerate(scopes):
        ids = np.stack([np.ravel(column) for column in np.broadcast_arrays(*columns)], 1)
        rows = 1 if index in shared else len(ids)
        tables = rng.normal(size=(rows, *cardinalities[ids[0]]))
        impossible = rng.random(tables.shape) < zeros
        impossible[(np.arange(len(ids)) % rows, *possible[ids].T)] = False
        batches.append(FactorBatch(ids, np.where(impossible, -np.inf, tables)))
    return FactorGraph(cardinalities, tuple(batches))


def forms(**options):
    """Graphs that each take a different way through the planner."""
    n = np.arange
    plate, ladder, grid = n(24).reshape(3, 8), n(52).reshape(2, 26), n(20).reshape(4, 5)
    starts = np.array([0, 7, 15, 21, 34, 36])
    linked = np.setdiff1d(n(1, 37), starts)
    specs = {
        "nothing": ([],),
        "free variables": ([2, 3, 1], (0,)),
        "mixture": ([3] * 9, (n(9),), (n(9),)),
        "repeated rows": ([3] * 6, (n(6),), (n(6).repeat(3),), ([4, 1, 1, 4, 0],)),
        "star": ([3] + [2] * 9, (0,), (0, n(1, 10)), (n(1, 10),)),
        "nested plates": ([2] * 5 + [3] * 12, (0, n(1, 5)), (1 + n(12) % 4, n(5, 17))),
        "plate of loops": ([2] * 16 + [3] * 8, plate[:2], plate[1:], plate[::-2], (plate[1, 2:],)),
        "masked plate": ([2] * 24, plate[:2], plate[1:, :5], (plate[2],)),
        "chain": ([3] * 9, (0,), (n(8), n(1, 9)), (n(9),)),
        "chain written backwards": ([3] * 9, (n(1, 9), n(8)), (n(0, 9, 2),)),
        "plate of chains": ([2] * 24, (plate[:, 0],), (plate[:, :-1], plate[:, 1:]), (n(24),)),
        "ragged chains": ([3] * 37, (starts,), (linked - 1, linked), (n(37),)),
        "chain with leaves": ([2] * 8 + [3] * 8, (n(7), n(1, 8)), (n(8), n(8, 16))),
        "chain with switches": ([3] * 8 + [2] * 7, (n(7), n(8, 15), n(1, 8)), (n(8, 15),)),
        "coupled chains": (
            [2] * 26 + [3] * 26,
            (ladder[0, :-1], ladder[0, 1:]),
            (ladder[1, :-1], ladder[1, 1:]),
            ladder,
        ),
        "second-order chain": ([2] * 51, (n(49), n(1, 50), n(2, 51)), (n(51),)),
        "ring": ([2] * 50, (n(50), np.roll(n(50), 1)), (n(50),)),
        "tree": ([2] * 31, (n(30) // 2, n(1, 31)), (n(31),)),
        "grid": ([2] * 20, (grid[:-1], grid[1:]), (grid[:, :-1], grid[:, 1:]), (n(20),)),
    }
    return {name: build(*spec, **options) for name, spec in specs.items()}


def random_graph(seed):
    """A small graph whose batches have random scopes, sizes, sharing and zeros."""
    rng = np.random.default_rng(seed)
    cardinalities = np.repeat(rng.integers(1, 4, 2), 5)
    scopes = []
    for _ in range(rng.integers(1, 5)):
        kinds = rng.integers(2, size=rng.integers(1, 4))
        rows = rng.integers(1, 8)
        ids = np.array([5 * kinds + rng.permutation(5)[: len(kinds)] for _ in range(rows)])
        if rng.random() < 0.5:  # columns in step, as a plate makes them
            ids = 5 * kinds + (ids[0] + np.arange(rows)[:, None]) % 5
        scopes.append(tuple(ids.T))
    shared = np.flatnonzero(rng.random(len(scopes)) < 0.3)
    return build(cardinalities, *scopes, seed=seed, zeros=rng.choice([0, 0.3]), shared=shared)


def factors(graph):
    for batch in graph.batches:
        for row, scope in enumerate(batch.variables.tolist()):
            yield batch.log_tables[row % len(batch.log_tables)], scope


def contract(graph, *kept):
    """The product of the factors, summed over all variables but `kept`."""
    operands = [np.ones(()), []]
    for variable, states in enumerate(graph.cardinalities):
        operands += [np.ones(states), [variable]]
    for table, scope in factors(graph):
        operands += [np.exp(table), scope]
    return opt_einsum.contract(*operands, list(kept), optimize="greedy")


def score(graph, states):
    """The sum of the log tables at each joint state in the last axis of `states`."""
    zero = np.zeros(states.shape[:-1])
    return sum(
        (table[tuple(states[..., v] for v in scope)] for table, scope in factors(graph)), zero
    )


def enumerate_states(graph):
    """The sum of the log tables at every joint state."""
    return score(graph, np.moveaxis(np.indices(graph.cardinalities), 0, -1))
