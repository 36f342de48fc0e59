"""`ppl.compare` on two regressions of many rows: its time, and the peak memory of the process.

python -m benchmarks.compare_memory [ROWS]
"""

import resource
import sys
import time

import numpy as np

import ppl
from ppl import distributions as dist
from ppl.inference import mcmc


def regression(x, y):
    w = ppl.sample("w", dist.Normal(np.zeros(x.shape[1]), 1))
    noise = ppl.sample("noise", dist.HalfNormal(1))
    with ppl.plate("row", len(y)):
        ppl.observe("y", dist.Normal(x @ w, noise), y)


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024e-9  # Linux counts in KiB


def main(count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, 3))
    y = rng.normal(x @ [1.0, -0.5, 0.02])
    fits = {f"{n} weights": mcmc.fit(regression, (x[:, :n], y), seed=0) for n in (2, 3)}
    before, start = peak_gigabytes(), time.perf_counter()
    print(ppl.compare(fits))
    seconds = (time.perf_counter() - start) / len(fits)
    print(f"{seconds:.0f} s a fit; peak {before:.2f} GB before, {peak_gigabytes():.2f} GB after")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000)
