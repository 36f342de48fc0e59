"""Checks that the hard suite has the same posteriors in ppl, NumPyro, PyMC and Stan.

    python -m benchmarks.hard_densities COMPILED_FOLDER [--cases FILE.py] [--only mrp]

Languages drop different constants, so the changes in the log density between random points are
compared. With `--cases`, the file's models are compared with all four of ours, on the file's data.
"""

import argparse
import sys

import jax
import numpy as np
import pymc
from numpyro.infer.util import log_density
from pymc.model.transform.conditioning import remove_value_transforms

import ppl
from benchmarks import hard, hard_pymc, hard_stan
from benchmarks.languages import numpyro_language
from ppl.tracing.preparation import prepare

POINTS, TOLERANCE = 4, 1e-7


def random_points(model, data):
    space, latents = ppl.unconstrained(model, data), prepare(model, data).latents
    vectors = np.random.default_rng(0).normal(0, 0.5, (POINTS, space.dimension))
    points = jax.device_get(list(map(jax.jit(space.constrain), vectors)))
    return [{site: point[site] for site in latents} for point in points]


def in_pymc(name, data):
    with pymc.Model() as model:
        getattr(hard_pymc, name)(**data)
    model = remove_value_transforms(model)
    density = model.compile_logp(mode="FAST_COMPILE")
    inputs = {site.name: model.rvs_to_values[site].name for site in model.free_RVs}
    return lambda point: density({inputs[site]: value for site, value in point.items()})


def densities(name, data, compiled):
    """The log joint density in each language, as a function of the constrained latents."""
    in_numpyro = hard.model_for(name, data, numpyro_language)
    functions = {
        "ppl": jax.jit(ppl.log_joint(hard.model_for(name, data), data)),
        "NumPyro": jax.jit(lambda point: log_density(in_numpyro, (), data, point)[0]),
        "PyMC": in_pymc(name, data),
    }
    if reason := hard_stan.why_unavailable():
        print(f"Stan is skipped: {reason}", file=sys.stderr)
        return functions
    program, given = hard_stan.compiled(name, compiled), hard_stan.arguments(data)

    def in_stan(point):
        return program.log_prob(point, given, jacobian=False, sig_figs=17)["lp__"].item()

    return functions | {"Stan": in_stan}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("compiled", help="a folder for Stan's programs")
    parser.add_argument("--cases", help="a Python file with build(name, ppl, dist)")
    parser.add_argument("--only", nargs="+", choices=hard.NAMES, default=hard.NAMES)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    agree = True
    for name in options.only:
        model, data = hard.load(name, options.cases)
        points = random_points(model, data)
        expected = np.array(list(map(jax.jit(ppl.log_joint(model, data)), points)))
        for language, density in densities(name, data, options.compiled).items():
            gap = np.ptp(expected - np.array(list(map(density, points))))
            print(f"{name} in {language}: the changes differ by {gap:.1e}", flush=True)
            agree &= gap < TOLERANCE
    if not agree:
        sys.exit("The posteriors are not all the same.")


if __name__ == "__main__":
    main()
