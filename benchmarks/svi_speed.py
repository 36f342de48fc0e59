"""How soon full-rank SVI reaches the posterior, in ppl and in NumPyro under its best schedule.

    python -m benchmarks.svi_speed PATH_TO_POSTERIORDB

The method is in docs/benchmarks_variational.md.
"""

import argparse
import contextlib
import functools
import pkgutil
import time
import warnings
from unittest import mock

import jax
import numpy as np
import numpyro
import optax
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoMultivariateNormal

from benchmarks import posteriors, suite
from benchmarks.languages import numpyro_language
from benchmarks.svi_accuracy import reference
from ppl import ConvergenceWarning
from ppl.inference import guides, svi

SEEDS, ENOUGH_SEEDS = 5, 3
BUDGETS = [1000 * 2**power for power in range(9)]
DRAWS = 20_000
# Adam's rate, by the share of the run that is done.
SCHEDULES = {
    "constant 0.01": lambda done: 0.01,
    "0.1 to 0.0001": lambda done: 0.1 * 0.001**done,
    "cosine from 0.01": lambda done: 0.005 * (1 + jax.numpy.cos(np.pi * done)),
    "cosine from 0.1": lambda done: 0.05 * (1 + jax.numpy.cos(np.pi * done)),
}


@contextlib.contextmanager
def timed(name):
    """Gives a list that collects the seconds of each call of a function."""
    function, times = pkgutil.resolve_name(name), []

    def call(*arguments, **options):
        started, result = time.perf_counter(), function(*arguments, **options)
        times.append(time.perf_counter() - started)
        return result

    with mock.patch(name, call):
        yield times


def our_run(model, data, seed, steps):
    """The draws, the seconds and the gradients. As for NumPyro, tracing is not counted."""
    with (
        timed("ppl.inference.core.driver.run_in_chunks") as running,
        timed("ppl.inference.core.density.stage") as tracing,
        timed("ppl.inference.core.starts.stage") as tracing_priors,
    ):
        fit = svi.fit(model, guides.FullRank(), data, seed=seed, steps=steps)
    seconds = sum(running) - sum(tracing + tracing_priors)
    return fit.sample(DRAWS, seed=0), seconds, fit.diagnostics["gradient_evaluations"]


def compiled_run(model, data, schedule):
    """A function of a seed and a number of steps, which gives what `our_run` does."""
    guide = AutoMultivariateNormal(model)

    def engine(steps):
        return SVI(model, guide, optax.adam(lambda step: schedule(step / steps)), Trace_ELBO())

    def loop(state, steps):
        stepper = engine(steps)
        stepper.constrain_fn = starter.constrain_fn  # which only `init` sets
        update = stepper.stable_update
        return jax.lax.fori_loop(0, steps, lambda _, state: update(state, **data)[0], state)

    def start(seed):
        guide.prototype_trace = None  # so that each seed has its own
        return jax.block_until_ready(starter.init(jax.random.key(seed), **data))

    def run(seed, steps):
        state, started = start(seed), time.perf_counter()
        state = jax.block_until_ready(compiled(state, steps))
        seconds, params = time.perf_counter() - started, starter.get_params(state)
        draws = guide.sample_posterior(jax.random.key(0), params, sample_shape=(DRAWS,))
        return jax.device_get(draws), seconds, steps

    starter = engine(1)
    compiled = jax.jit(loop).lower(start(0), 1).compile()
    return run


def cost_if_accurate(run, steps, moments):
    """The median seconds and gradients of a run of this length, if most seeds end accurate."""
    costs, misses = [], 0
    for seed in range(SEEDS):
        draws, *cost = run(seed, steps)
        costs.append(cost)
        misses += max(posteriors.errors(draws, moments)) > 0.1
        if misses > SEEDS - ENOUGH_SEEDS:
            return None
    return tuple(np.median(costs, axis=0))


def shortest(runs, budgets, moments):
    """The shortest accurate run under any schedule: what it was, and its cost."""
    for steps in budgets:
        for label, run in runs.items():
            if cost := cost_if_accurate(run, steps, moments):
                return f"{label}, {f'{steps:,} steps' if steps else 'stopping by itself'}", *cost
    return f"{label}, not there after {steps:,} steps", *run(0, steps)[1:]


def main(posteriordb):
    numpyro.enable_x64()
    warnings.simplefilter("ignore", ConvergenceWarning)  # runs are cut short on purpose
    print(
        "| Posterior | Run | ms | Gradients | Sooner | Fewer gradients |" + "\n" + "|---" * 6 + "|"
    )
    for name in ("kidiq", "ar5", "wells"):
        moments = reference(name, posteriordb)
        model, data = suite.load(name, posteriordb, numpyro_language)
        runs = {f"NumPyro, {k}": compiled_run(model, data, rate) for k, rate in SCHEDULES.items()}
        theirs = shortest(runs, BUDGETS, moments)
        ours = {"ppl": functools.partial(our_run, *suite.load(name, posteriordb))}
        ours["ppl"](0, None)  # compiles
        for label, seconds, gradients in (
            theirs,
            shortest(ours, [2**power for power in range(10)], moments),
            shortest(ours, [None], moments),
        ):
            ratios = f"{theirs[1] / seconds:.1f}× | {theirs[2] / gradients:.0f}×"
            print(f"| {name} | {label} | {1e3 * seconds:,.1f} | {gradients:,.0f} | {ratios} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("posteriordb", help="a checkout of stan-dev/posteriordb")
    main(parser.parse_args().posteriordb)
