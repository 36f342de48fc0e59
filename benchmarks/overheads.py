"""What ppl costs besides sampling: its import, its checks, and its memory.

    python -m benchmarks.overheads PATH_TO_POSTERIORDB

Each figure comes from a fresh process.
"""

import os
import statistics
import subprocess
import sys
import time
import warnings

from benchmarks.nuts_worker import peak_megabytes


def import_seconds(_):
    import jax  # noqa: F401

    started = time.perf_counter()
    import ppl.distributions  # noqa: F401
    from ppl.inference import mcmc, svi  # noqa: F401

    return time.perf_counter() - started


def share_of_checks(posteriordb, name):
    """Binding the data and all checks, as a share of the first `mcmc.fit` of a process."""
    import jax

    from benchmarks import suite
    from ppl.inference import mcmc
    from ppl.runtime.precision import precision
    from ppl.tracing.preparation import prepare

    model, data = suite.load(name, posteriordb)
    jax.devices()  # starting the back end is no check, and any fit needs it
    started = time.perf_counter()
    with precision(None):
        prepare(model, data)
    checked = time.perf_counter()
    mcmc.fit(model, data, seed=0)
    return (checked - started) / (time.perf_counter() - started)


def growth_over_refits(posteriordb):
    import numpy as np

    from benchmarks import suite
    from ppl.inference import mcmc

    model, data = suite.load("kidiq", posteriordb)
    mcmc.fit(model, data, seed=0)
    before, rng = peak_megabytes(), np.random.default_rng(0)
    for seed in range(200):
        mcmc.fit(model, {**data, "y": data["y"] + rng.normal(size=len(data["y"]))}, seed=seed)
    return peak_megabytes() - before


def peak_of_hierarchy(_, form):
    """10,000 effects with Student-t noise, so that they cannot be integrated out."""
    import numpy as np

    import ppl
    from ppl import distributions as dist
    from ppl.inference import mcmc

    def model(y):
        mean = ppl.sample("mean", dist.Normal(0, 5))
        spread = ppl.sample("spread", dist.HalfNormal(2))
        with ppl.plate("group", len(y)):
            if form == "centred":
                level = ppl.sample("level", dist.Normal(mean, spread))
            else:
                level = mean + spread * ppl.sample("raw", dist.Normal(0, 1))
            ppl.observe("y", dist.StudentT(10, level, 1), y)

    rng = np.random.default_rng(0)
    mcmc.fit(model, {"y": rng.normal(1, 1, 10_000) + rng.standard_t(10, 10_000)}, seed=0)
    return peak_megabytes()


def in_fresh_process(function, *arguments):
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, "-m", __spec__.name, *arguments, function.__name__]
    return float(
        subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    )


def main(posteriordb):
    subprocess.run([sys.executable, "-m", "compileall", "-q", "ppl"], check=True)
    seconds = statistics.median(in_fresh_process(import_seconds, posteriordb) for _ in range(5))
    print(f"Import, after that of JAX: {seconds:.2f} s")
    for name in ("eight_schools", "kidiq", "diamonds", "radon"):
        print(f"Checks on {name}: {in_fresh_process(share_of_checks, posteriordb, name):.1%}")
    print(f"200 fits on new data: {in_fresh_process(growth_over_refits, posteriordb):.0f} MB more")
    for form in ("centred", "non-centred"):
        peak = in_fresh_process(peak_of_hierarchy, posteriordb, form)
        print(f"10,000 {form} effects: a peak of {peak:,.0f} MB")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        main(sys.argv[1])
    else:
        warnings.simplefilter("ignore")
        print(globals()[sys.argv[-1]](*sys.argv[1:-1]))
