"""The cost of a gradient when ppl sums out explicit discrete sites, beside sums written by hand.

    python -m benchmarks.marginalisation POSTERIORDB [--fit]

Each time is the best of several compiled loops of gradients. With `--fit`, the explicit models
are also run under the default `mcmc.fit` and compared with the reference draws.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np

import ppl
from benchmarks import posteriors, suite
from ppl import distributions as dist
from ppl.inference.core.target import Target
from ppl.runtime.compilation import jit
from ppl.runtime.precision import precision
from ppl.runtime.program import stage
from ppl.tracing.preparation import prepare

GRADIENTS = 2000


def gauss_mix(y):
    mu = ppl.sample("mu", dist.Flat(dist.constraints.ordered_vector, (2,)))
    ppl.factor("mu_prior", dist.Normal(0, 2).log_prob(mu))
    sigma = ppl.sample("sigma", dist.HalfNormal(2).expand((2,)))
    theta = ppl.sample("theta", dist.Beta(5, 5))
    with ppl.plate("row", len(y)):
        z = ppl.sample("z", dist.Categorical(jnp.stack([theta, 1 - theta])))
        ppl.observe("y", dist.Normal(mu[z], sigma[z]), y)


def hmm(y):
    rows = [ppl.sample(name, dist.Dirichlet(np.ones(2))) for name in ("theta1", "theta2")]
    mu = ppl.sample("mu", dist.Flat(dist.constraints.positive_ordered_vector, (2,)))
    ppl.factor("mu_prior", dist.Normal(np.array([3.0, 10.0]), 1).log_prob(mu))
    start, transitions = dist.Categorical([0.5, 0.5]), jnp.stack(rows)
    z = ppl.sample("z", dist.MarkovChain(start, lambda z: dist.Categorical(transitions[z]), len(y)))
    ppl.observe("y", dist.Normal(mu[z], 1), y)


EXPLICIT = {"gauss_mix": gauss_mix, "hmm": hmm}


@jit
def _many_gradients(program, x):
    gradient = program.unpacked()

    def step(_, state):
        value, slope = gradient(state[0])
        return state[0] + 1e-12 * slope, state[1] + value

    return jax.lax.fori_loop(0, GRADIENTS, step, (x, 0.0))


def gradient_timer(model, data):
    """A function that returns the seconds of one gradient."""
    target = Target(prepare(model, data))
    x = np.linspace(-0.5, 0.5, target.dimension)
    program = stage(jax.value_and_grad(target.log_density), x)

    def seconds():
        start = time.perf_counter()
        jax.block_until_ready(_many_gradients(program, x))
        return (time.perf_counter() - start) / GRADIENTS

    return seconds


def compare_fits(name, models, data, posteriordb):
    from ppl.inference import mcmc

    for label, model in models.items():
        fit = mcmc.fit(model, data, seed=0)
        mean, sd = posteriors.errors(fit.draws, posteriors.reference_moments(name, posteriordb))
        cost = fit.diagnostics["sampling_seconds"] / fit.diagnostics["gradient_evaluations"]
        print(
            f"  {label}: worst mean off by {mean:.3f} sd, worst sd by {sd:.1%}; "
            f"{cost * 1e6:.1f} µs of sampling for each gradient"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("posteriordb")
    parser.add_argument("--fit", action="store_true")
    options = parser.parse_args()
    print(f"JAX {jax.__version__}")
    for name, explicit in EXPLICIT.items():
        by_hand, data = suite.load(name, options.posteriordb)
        with precision("float64"):
            timers = [gradient_timer(model, data) for model in (explicit, by_hand)]
            ours, theirs = np.min([[timer() for timer in timers] for _ in range(8)], axis=0)
        print(
            f"{name}: {ours * 1e6:.1f} µs explicit, {theirs * 1e6:.1f} µs by hand, "
            f"ratio {ours / theirs:.2f}"
        )
        if options.fit:
            compare_fits(
                name, {"explicit": explicit, "by hand": by_hand}, data, options.posteriordb
            )


if __name__ == "__main__":
    main()
