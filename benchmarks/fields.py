"""Default mcmc.fit on time series and on large crossed models, each in a fresh process.

    python -m benchmarks.fields [--only nile] [--draws 200] [--limit 300] [--checkout FOLDER]

The Nile's flow is read from PPL_REFERENCE_DATA/classic/nile.csv. With `--checkout`, the ppl in that
folder is measured, so that another commit can be compared with this one.
"""

import argparse
import os
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

from benchmarks.nuts_report import markdown, number
from benchmarks.nuts_worker import peak_megabytes

SERIES = "nile", "seasonal", "volatility_chain", "level_10000", "level_100000"
NAMES = (*SERIES, "insteval", "crossed_logistic")
HEADINGS = "Model", "Call", "Seconds", "Peak MB", "ESS", "Evaluations per ESS", "Warning"


def print_row(name, call, seconds, *results):
    cells = [name, str(call), seconds, number(peak_megabytes()), *results]
    print(f"| {' | '.join(cells + [''] * (len(HEADINGS) - len(cells)))} |", flush=True)


def measure(name, call, fit_with_seed, limit):
    def stop():
        print_row(name, call, f"over {number(limit)}")
        os._exit(0)  # nothing less stops compiled code

    timer = threading.Timer(limit, stop)
    timer.daemon = True
    timer.start()
    with warnings.catch_warnings(record=True, action="always") as caught:
        started = time.perf_counter()
        diagnostics = fit_with_seed(call - 1).diagnostics
        seconds = time.perf_counter() - started
    timer.cancel()
    ess, warning = diagnostics["min_ess"], " ".join(str(x.message) for x in caught)
    cost = diagnostics["gradient_evaluations"] / ess
    print_row(name, call, number(seconds), number(ess), number(cost), warning[:100])


def work(options):
    if options.checkout:
        sys.path.insert(0, str(options.checkout))
    import ppl
    from benchmarks.field_cases import CASES

    if options.checkout and options.checkout.resolve() not in Path(ppl.__file__).resolve().parents:
        sys.exit(f"{options.checkout} holds no ppl.")
    from ppl.inference import mcmc

    model, data = CASES[options.worker]()
    sizes = {"draws": options.draws} if options.draws else {}

    def fit_with_seed(seed):
        return mcmc.fit(model, data, seed=seed, **sizes)

    for call in range(1, options.calls + 1):
        measure(options.worker, call, fit_with_seed, options.limit)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--draws", type=int, help="of each chain; by default, ppl's default")
    parser.add_argument("--calls", type=int, default=2, help="the first includes compilation")
    parser.add_argument("--limit", type=float, default=300, help="seconds for each call")
    parser.add_argument("--checkout", type=Path, help="a folder that holds another version of ppl")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options)
    print(markdown(HEADINGS, []), flush=True)
    command = [sys.executable, "-m", "benchmarks.fields", *sys.argv[1:], "--worker"]
    if failed := [name for name in options.only if subprocess.run([*command, name]).returncode]:
        sys.exit(f"These models' processes failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
