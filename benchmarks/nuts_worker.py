"""One tool on one posterior, in a process of its own. `benchmarks.nuts` runs it."""

import json
import resource
import statistics
import sys
import time
import warnings

from benchmarks.nuts_tools import TOOLS

FEWEST_SEEDS, MOST_SEEDS = 3, 5
ENOUGH_SECONDS = 2  # after this much sampling, only the fewest seeds are run
LONG_CALL = 20  # seconds; a second public call is left out after a first as long as this


def score(draws, gradients, divergences, seconds):
    """Every tool's draws go through one estimator of the bulk ESS."""
    from ppl.results.diagnostics import convergence

    def least_ess(arrays):
        return min(float(convergence(x).ess_bulk.min()) for x in arrays)

    ess = least_ess(draws.values())
    squares = least_ess((x - x.mean((0, 1))) ** 2 for x in draws.values())
    return {
        "efficiency": gradients / ess,
        "throughput": ess / seconds,
        "squares": squares / seconds,
        "gradients": gradients,
        "divergences": divergences,
        "seconds": seconds,
    }


def medians(timed):
    scores = []
    while len(scores) < MOST_SEEDS:
        scores.append(score(*timed(len(scores))))
        if len(scores) >= FEWEST_SEEDS and sum(s["seconds"] for s in scores) > ENOUGH_SECONDS:
            break
    return {key: statistics.median(entry[key] for entry in scores) for key in scores[0]}


def public_calls(public, started):
    public(100)
    first = time.time()
    result = {"cold": first - started, "megabytes": peak_megabytes()}
    if result["cold"] < LONG_CALL:
        public(101)
        result["second"] = time.time() - first
    return result


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def main(tool, name, posteriordb, started, with_cold):
    warnings.simplefilter("ignore")
    public, compile_timed = TOOLS[tool](name, posteriordb)
    calls = public_calls(public, float(started)) if public and with_cold == "True" else {}
    results = {tool + mode: calls | medians(timed) for mode, timed in compile_timed().items()}
    if tool == "ppl":
        from benchmarks.gradient_share import describe

        results[tool] |= describe(name, posteriordb, results[tool])
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
