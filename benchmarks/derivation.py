"""The time and memory that deriving a graph from a traced model takes, at two sizes.

    python -m benchmarks.derivation [NETWORK.bif]

Times include binding the data, tracing and the check of the result, and are the best of three.
Memory is the peak that Python and NumPy allocate. A network is wrapped in a plain function, so
that it is traced as a written model would be, and is timed once, from the file to all marginals.
"""

import argparse
import time
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np

import ppl
from ppl import distributions as dist
from ppl.inference import exact
from ppl.runtime.precision import precision
from ppl.structure.graphs.models import factor_graph, gaussian_graph
from ppl.tracing.preparation import prepare

MOVES = np.array([[0.8, 0.1, 0.1], [0.2, 0.7, 0.1], [0.1, 0.3, 0.6]])


def hidden_markov(y):
    start, moves = dist.Categorical(MOVES[0]), jnp.asarray(MOVES)
    z = ppl.sample("z", dist.MarkovChain(start, lambda z: dist.Categorical(moves[z]), len(y)))
    ppl.observe("y", dist.Normal(z, 1), y)


def ising(y):
    spin = 2 * ppl.sample("up", dist.Bernoulli(0.5).expand(y.shape)) - 1
    ppl.factor("smooth", 0.3 * spin * (jnp.roll(spin, 1, 0) + jnp.roll(spin, 1, 1)))
    ppl.observe("y", dist.Normal(spin, 1), y)


def local_level(y):
    walk = dist.MarkovChain(dist.Normal(0, 1), lambda x: dist.Normal(x, 0.1), len(y))
    ppl.observe("y", dist.Normal(ppl.sample("level", walk), 1), y)


CASES = [
    (hidden_markov, factor_graph, [(10_000,), (100_000,), (1_000_000,)]),
    (ising, factor_graph, [(158, 158), (500, 500)]),
    (local_level, gaussian_graph, [(10_000,), (100_000,), (1_000_000,)]),
]


def measure(model, derive, y):
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        derive(prepare(model, {"y": y}))
        seconds.append(time.perf_counter() - start)
    tracemalloc.start()
    derive(prepare(model, {"y": y}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(seconds), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", nargs="?")
    path = parser.parse_args().network
    print(f"JAX {jax.__version__}")
    if path:
        start = time.perf_counter()
        network = ppl.read_bif(path)
        exact.fit(lambda: network())
        print(f"{len(network.states)} tables, traced: {time.perf_counter() - start:.2f} s")
    for model, derive, shapes in CASES:
        for shape in shapes:
            with precision("float64"):
                seconds, peak = measure(model, derive, np.random.default_rng(0).normal(size=shape))
            print(f"{model.__name__} {shape}: {seconds:.3f} s, {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
