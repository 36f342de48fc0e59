"""Small graphs, their answers by brute force, and a run of BP on them."""

import itertools

import numpy as np
from scipy.special import logsumexp

from ppl.inference.bp.discrete import DiscreteBP
from ppl.inference.bp.propagation import Options
from ppl.structure.graphs.graph import FactorBatch, FactorGraph

VARIANTS = [
    {"update": update, "schedule": schedule}
    for update, schedule in itertools.product(
        ["shafer-shenoy", "belief-update"], ["parallel", "sequential"]
    )
]


def variant_name(variant):
    return "-".join(variant.values())


def graph_of(sizes, factors, log_constant=0.0):
    batches = [FactorBatch(np.array([ids]), np.asarray(table)[None]) for ids, table in factors]
    return FactorGraph(np.array(sizes), tuple(batches), log_constant)


def random_graph(rng, sizes, scopes, zeros=0.0, strength=1.0):
    factors = []
    for scope in scopes:
        table = strength * rng.normal(size=[sizes[variable] for variable in scope])
        factors.append((scope, np.where(rng.random(table.shape) < zeros, -np.inf, table)))
    return graph_of(sizes, factors, rng.normal())


def random_forest(rng, zeros=0.0, strength=1.0):
    """Factors of one to three variables, some given twice, and a variable in none."""
    count, scopes = 1, []
    while count < 7:
        new = rng.integers(1, 3)
        scopes.append(rng.permutation([rng.integers(count), *range(count, count + new)]))
        count += new + (rng.random() < 0.1)
    scopes += [rng.permutation(scope) for scope in scopes if rng.random() < 0.3]
    scopes += [[variable] for variable in rng.integers(count, size=4)]
    return random_graph(rng, rng.integers(1, 4, count + 1), scopes, zeros, strength)


def ising_grid(rng, side, coupling):
    ids = np.arange(side * side).reshape(side, side)
    pairs = np.r_[
        np.c_[ids[:-1].ravel(), ids[1:].ravel()], np.c_[ids[:, :-1].ravel(), ids[:, 1:].ravel()]
    ]
    batches = (
        FactorBatch(pairs, coupling * np.array([[[1.0, -1.0], [-1.0, 1.0]]])),
        FactorBatch(ids.reshape(-1, 1), rng.normal(size=(ids.size, 2))),
    )
    return FactorGraph(np.full(ids.size, 2), batches)


def log_joint_table(graph):
    states = np.indices(graph.cardinalities)
    joint = np.full(graph.cardinalities, graph.log_constant)
    for batch in graph.batches:
        for ids, table in zip(batch.variables, itertools.cycle(batch.log_tables), strict=False):
            joint += table[tuple(states[ids])]
    return joint


def brute_force(graph):
    """The padded marginals and the log evidence."""
    joint = log_joint_table(graph)
    log_evidence = logsumexp(joint)
    probs = np.zeros((graph.size, graph.cardinalities.max()))
    if log_evidence > -np.inf:
        for variable, size in enumerate(graph.cardinalities):
            rows = np.moveaxis(np.exp(joint - log_evidence), variable, 0)
            probs[variable, :size] = rows.reshape(size, -1).sum(axis=1)
    return probs, log_evidence


def settle(solver):
    """Sweep to convergence; return the state and the number of sweeps."""
    propagation = solver.propagation
    state, residuals = propagation.advance(propagation.start, propagation.steps)
    assert propagation.is_finished(state)
    return state, len(residuals)


def sum_product(factor_graph, **options):
    solver = DiscreteBP(factor_graph, Options(**options))
    state, _ = settle(solver)
    return solver.marginals(state), solver.log_evidence(state)
