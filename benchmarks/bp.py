"""Loopy belief propagation: scaling and memory, speed beside PGMax, and accuracy.

python -m benchmarks.bp scaling
python -m benchmarks.bp peer      (needs `pip install pgmax`)
python -m benchmarks.bp accuracy  (needs PPL_REFERENCE_DATA)
"""

import argparse
import json
import multiprocessing
import os
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.extend.backend
import numpy as np

import ppl
from ppl import distributions as dist
from ppl.inference import bp
from ppl.inference.bp.discrete import DiscreteBP
from ppl.inference.bp.propagation import Options
from ppl.runtime.precision import precision
from ppl.structure.graphs.graph import FactorBatch, FactorGraph

COUPLING = 0.3
SWEEPS = 30


def ising(field):
    with ppl.plate("row", field.shape[0]), ppl.plate("column", field.shape[1]):
        spin = 2 * ppl.sample("up", dist.Bernoulli(0.5)) - 1
    ppl.factor("field", field * spin)
    ppl.factor("vertical", COUPLING * spin[1:] * spin[:-1])
    ppl.factor("horizontal", COUPLING * spin[:, 1:] * spin[:, :-1])


def random_field(side):
    return np.random.default_rng(0).normal(size=(side, side))


def fit_twice(side):
    """Seconds for a first and a second fit, the sweeps, and this process's peak memory in GB."""
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        fit = bp.fit(ising, {"field": random_field(side)}, progress=False)
        fit.probs("up")
        seconds.append(time.perf_counter() - started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts KiB
    return *seconds, fit.diagnostics["sweeps"], peak


def scaling(side):
    print(f"{'grid':>10} {'first fit':>10} {'second fit':>11} {'sweeps':>7} {'peak memory':>12}")
    rows = []
    for each in (round(side / 10**0.5), side):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            rows.append(fresh.submit(fit_twice, each).result())
        first, second, sweeps, peak = rows[-1]
        print(f"{each:>4} x {each:<3} {first:>8.2f} s {second:>9.2f} s {sweeps:>7} {peak:>9.2f} GB")
    first, second = np.divide(rows[1], rows[0])[:2]
    print(f"Ten times the size takes {first:.1f} times as long, and {second:.1f} once compiled.")


def grid(side):
    """The neighbouring pairs, their shared log table, and each variable's own."""
    ids = np.arange(side * side).reshape(side, side)
    pairs = np.r_[
        np.c_[ids[:-1].ravel(), ids[1:].ravel()], np.c_[ids[:, :-1].ravel(), ids[:, 1:].ravel()]
    ]
    spins = np.array([-1.0, 1.0])
    return pairs, COUPLING * np.outer(spins, spins), random_field(side).reshape(-1, 1) * spins


def ours(pairs, table, unary, dtype):
    batches = FactorBatch(pairs, table[None]), FactorBatch(np.arange(len(unary))[:, None], unary)
    options = Options(schedule="parallel", damping=0.5, tolerance=0, dtype=dtype)
    solver = DiscreteBP(FactorGraph(np.full(len(unary), 2), batches), options)

    def run():
        state, residuals = solver.propagation.advance(solver.propagation.start, SWEEPS)
        if len(residuals) != SWEEPS:
            raise RuntimeError("the run ended early")
        return solver.marginals(state)

    return run


def pgmax(pairs, table, unary, dtype):
    from pgmax import fgraph, fgroup, infer, vgroup

    jax.lib.xla_bridge = jax.extend.backend  # PGMax 0.6.1 asks for the platform by its old name
    variables = vgroup.NDVarArray(num_states=2, shape=(len(unary),))
    names = variables[:]
    graph = fgraph.FactorGraph(variable_groups=variables)
    graph.add_factors(
        fgroup.PairwiseFactorGroup(
            variables_for_factors=[[names[i], names[j]] for i, j in pairs.tolist()],
            log_potential_matrix=table,
        )
    )
    inferer = infer.build_inferer(graph.bp_state, backend="bp")
    start = inferer.init(evidence_updates={variables: unary.astype(dtype)})

    @jax.jit
    def marginals(arrays):
        arrays = inferer.run(arrays, num_iters=SWEEPS, damping=0.5, temperature=1.0)
        return infer.get_marginals(inferer.get_beliefs(arrays))[variables]

    return lambda: np.asarray(marginals(start))


def peer(side):
    pairs, table, unary = grid(side)
    print(f"{side} x {side}, {SWEEPS} parallel sweeps, damping 0.5; best of 3")
    print(f"{'':14} {'set-up and first run':>21} {'million messages/s':>19} {'from the first':>15}")
    reference = None
    for build, dtype in [(ours, "float64"), (ours, "float32"), (pgmax, "float32")]:
        with precision(dtype):
            started = time.perf_counter()
            run = build(pairs, table, unary, dtype)
            probs = run()
            first, seconds = time.perf_counter() - started, []
            for _ in range(3):
                started = time.perf_counter()
                run()
                seconds.append(time.perf_counter() - started)
        reference = probs if reference is None else reference
        label = f"{'ppl' if build is ours else 'PGMax'} {dtype}"
        rate = pairs.size * SWEEPS / min(seconds) / 1e6  # factor-to-variable messages
        print(f"{label:14} {first:>19.1f} s {rate:>19.1f} {abs(probs - reference).max():>15.1e}")


def accuracy(folder):
    """Compare with the exact marginals of each published network's last query."""
    print(f"{'network':10} {'graph':8} {'sweeps':>6} {'converged':>10} {'largest error':>14}")
    for name in ["alarm", "insurance", "andes", "pigs", "link"]:
        query = json.loads((folder / f"{name}.json").read_text())["queries"][-1]
        model = ppl.condition(ppl.read_bif(next(folder.glob(f"{name}.bif*"))), query["evidence"])
        for graph in ["factor", "cluster"]:
            with warnings.catch_warnings(action="ignore", category=ppl.ConvergenceWarning):
                fit = bp.fit(model, graph=graph, progress=False)
            error = max(abs(fit.probs(site) - p).max() for site, p in query["marginals"].items())
            print(f"{name:10} {graph:8} {len(fit.history):>6} {fit.converged!s:>10} {error:>14.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["scaling", "peer", "accuracy"])
    parser.add_argument("--side", type=int, default=500)
    arguments = parser.parse_args()
    if arguments.part == "accuracy":
        accuracy(Path(os.environ["PPL_REFERENCE_DATA"], "bayesnets"))
    else:
        {"scaling": scaling, "peer": peer}[arguments.part](arguments.side)
