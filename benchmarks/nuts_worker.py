"""One tool on one posterior, in a process of its own. `benchmarks.nuts.measure` starts it.

After each run it prints a line of JSON, with what is known of that configuration so far.
"""

import contextlib
import json
import os
import resource
import statistics
import sys
import threading
import time
import warnings

from benchmarks.nuts_tools import TOOLS, Job

ENOUGH_SECONDS = 2  # after this much sampling, only the fewest seeds are run
CHEAP_SECONDS = 1  # a configuration as quick as this is neither stopped nor dropped


def score(run):
    """Every tool's draws go through one estimator. Constant entries, which have no ESS, are NaN."""
    import numpy as np

    from ppl.results.diagnostics import convergence

    values = np.concatenate([x.reshape(*x.shape[:2], -1) for x in run.draws.values()], axis=-1)
    of_values, of_squares = convergence(values), convergence((values - values.mean((0, 1))) ** 2)
    ess, squares = (float(np.nanmin(x.ess_bulk)) for x in (of_values, of_squares))
    return {
        "efficiency": run.gradients / ess,
        "throughput": ess / run.seconds,
        "squares": squares / run.seconds,
        "call_throughput": ess / run.call_seconds,
        "call_squares": squares / run.call_seconds,
        "ess": ess,
        "rhat": float(np.nanmax(of_values.rhat)),
        "gradients": run.gradients,
        "divergences": run.divergences,
        "seconds": run.seconds,
        "call_seconds": run.call_seconds,
        "warning": run.warning,
    }


def medians(runs):
    keys = (key for key in runs[0] if key != "warning")
    return {key: statistics.median(run[key] for run in runs) for key in keys}


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


class Configuration:
    """The runs of one way to set up a tool. Run i has the seed i."""

    def __init__(self, job, mode, compile_run):
        self.job, self.label, self._compile_run = job, f"{job.tool} {mode}".strip(), compile_run
        self.entry, self._timed = job.earlier.get(self.label, {"runs": []}), None

    def record(self, **results):
        self.entry |= results
        print(json.dumps({self.label: self.entry}), flush=True)

    def add_run(self, limit=None):
        self._timed = self._timed or self._compile_run()
        seed = len(self.entry["runs"])
        with self._ending_the_process_after(limit):
            run = self._timed(seed)
        if self.job.moments:
            from benchmarks import hard_moments

            hard_moments.save(self.job.moments, self.job.name, self.label, seed, run.draws)
        runs = [*self.entry["runs"], score(run)]
        self.record(runs=runs, **medians(runs))

    def complete(self):
        fewest, most = self.job.seeds
        while (count := len(self.entry["runs"])) < most:
            if count >= fewest and sum(x["seconds"] for x in self.entry["runs"]) > ENOUGH_SECONDS:
                break
            self.add_run()

    def challenge(self, first):
        """Run one seed for as long as it might beat the first configuration, and more if it did."""
        if "dropped" in self.entry:
            return
        if not self.entry["runs"]:
            hopeless = self.job.chains * self.job.draws / first["throughput"]
            self.add_run(max(CHEAP_SECONDS, min(hopeless, self.job.patience * first["seconds"])))
        trial = self.entry["runs"][0]
        if trial["throughput"] > first["throughput"] or trial["seconds"] < CHEAP_SECONDS:
            self.complete()
        else:
            self.record(dropped="lost on one seed")

    @contextlib.contextmanager
    def _ending_the_process_after(self, seconds):
        """Nothing less than the end of its process stops a compiled run."""

        def end():
            self.record(dropped=f"stopped after {seconds:.3g} s")
            os._exit(0)

        timer = threading.Timer(seconds, end)
        if seconds is not None:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()


def main(job, started):
    warnings.simplefilter("ignore")
    public, modes = TOOLS[job.tool](job)
    first, *others = (Configuration(job, *entry) for entry in modes.items())
    if public and job.cold:
        public(100)
        first.record(cold=time.time() - started, megabytes=peak_megabytes())
    first.complete()
    for other in others:
        other.challenge(first.entry)
    if job.gradient_share:
        from benchmarks.gradient_share import describe

        first.record(**describe(job.name, job.source, first.entry))


if __name__ == "__main__":
    main(Job(**json.load(sys.stdin)), float(sys.argv[1]))
