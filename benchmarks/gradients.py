"""The bias and the variance of each gradient estimator of svi.fit, on two small models.

python -m benchmarks.gradients [--draws N]

The exact gradients come from enumeration and from quadrature, written here without ppl.
"""

import argparse
import functools
import itertools
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.scipy.stats import norm

import ppl
from ppl import distributions as dist
from ppl.inference.svi.noise import Minibatches
from ppl.inference.svi.objectives import weighted
from ppl.inference.svi.objectives.discrete import DiscreteBound
from ppl.inference.svi.objectives.written import WrittenBound
from ppl.inference.svi.written import checks
from ppl.runtime.compilation import jit
from ppl.tracing.preparation import prepare

Y = np.array([-2.1, -0.4, 0.3, 1.2, 2.5, 0.8])
PARTICLES = 3  # of the score-function estimators, and of IWAE
TABLE = np.array([[0.5, 0.0, -0.5], [-1.0, 0.2, 0.6]])


def discrete_model(y):
    centres = ppl.param("centres", np.array([-2.0, 0.0, 2.0]))
    with ppl.plate("row", len(y)):
        kind = ppl.sample("kind", dist.Bernoulli(0.4))
        cluster = ppl.sample("cluster", dist.Categorical(logits=jnp.asarray(TABLE)[kind]))
        ppl.observe("y", dist.Normal(centres[cluster], 1), y)


def discrete_guide(y):
    slope, table = ppl.param("slope", 0.3), ppl.param("table", TABLE / 2)
    with ppl.plate("row", len(y)):
        kind = ppl.sample("kind", dist.Bernoulli(logits=slope * y))
        ppl.sample("cluster", dist.Categorical(logits=table[kind] + np.outer(y, [-1, 0, 1])))


def continuous_model(y):
    with ppl.plate("row", len(y)):
        z = ppl.sample("z", dist.Normal(ppl.param("centre", 0.2), 1))
        ppl.observe("y", dist.Normal(z, 1), y)


def continuous_guide(y):
    slope, log_scale = ppl.param("slope", 0.4), ppl.param("log_scale", -0.2)
    with ppl.plate("row", len(y)):
        ppl.sample("z", dist.Normal(slope * y, jnp.exp(log_scale)))


def discrete_states(params):
    """For each row and each of its six states, the guide's probability and the log weight."""
    y = Y[:, None, None]
    log_q = jax.nn.log_softmax(params["table"] + y * np.array([-1, 0, 1]))
    log_q += jax.nn.log_sigmoid(params["slope"] * y * np.array([[-1], [1]]))
    log_p = np.log([[0.6], [0.4]]) + jax.nn.log_softmax(TABLE) + norm.logpdf(y, params["centres"])
    return jnp.exp(log_q).reshape(-1, 6), (log_p - log_q).reshape(-1, 6)


def continuous_states(params):
    """The same for the nodes of Gauss-Hermite quadrature."""
    nodes, chances = np.polynomial.hermite_e.hermegauss(16)
    y, scale = Y[:, None], jnp.exp(params["log_scale"])
    z = params["slope"] * y + scale * nodes
    log_p = norm.logpdf(z, params["centre"]) + norm.logpdf(y, z)
    return chances[None] / chances.sum(), log_p - norm.logpdf(z, params["slope"] * y, scale)


def exact_bound(states, particles, params):
    """The importance-weighted bound, over all states of all particles. With one, it is the ELBO."""
    chances, log_weights = states(params)
    picks = np.array(list(itertools.product(range(chances.shape[1]), repeat=particles)))
    bounds = jax.nn.logsumexp(log_weights[:, picks], axis=2) - np.log(particles)
    return jnp.sum(chances[:, picks].prod(axis=2) * bounds)


class Scored(DiscreteBound):
    def _can_be_summed(self, name):
        return False


class WithoutBaseline(Scored):
    def _centred(self, signal):
        return signal


class WithoutDependencies(Scored):
    def _signal(self, name, terms, rows, rank):
        everything = sum(x.reshape(*x.shape[:2], -1).sum(axis=2) for x in terms.values())
        return jnp.expand_dims(everything, range(2, rank))


class WithNeither(WithoutBaseline, WithoutDependencies):
    pass


class WeightedWithoutBaseline(weighted.WeightedBound):
    def elbo(self, *arguments):
        with mock.patch.object(weighted, "_learning_signals", weighted._log_mean):
            return super().elbo(*arguments)


class Estimator(NamedTuple):
    """A bound, the attributes that are changed to switch a device on or off, and the objective."""

    kind: type
    discrete: bool
    changes: dict | None = None
    paired: bool = False


ESTIMATORS = {
    "score function": Estimator(WithNeither, True),
    "score function, Rao-Blackwellised": Estimator(WithoutBaseline, True),
    "score function, baseline": Estimator(WithoutDependencies, True),
    "score function, both": Estimator(Scored, True),
    "summed out": Estimator(DiscreteBound, True),
    "IWAE, score function": Estimator(WeightedWithoutBaseline, True),
    "IWAE, score function, baseline": Estimator(weighted.WeightedBound, True),
    "path": Estimator(WrittenBound, False, {"sticky": set()}),
    "path, antithetic": Estimator(WrittenBound, False, {"sticky": set()}, paired=True),
    "path, closed-form KL": Estimator(WrittenBound, False, {"sticky": set(), "analytic": {"z"}}),
    "path, sticking the landing": Estimator(WrittenBound, False),
    "IWAE, path": Estimator(weighted.WeightedBound, False, {"is_doubly_reparameterised": False}),
    "IWAE, doubly reparameterised": Estimator(weighted.WeightedBound, False),
}


def make_bound(kind, model, guide, data, particles=PARTICLES):
    problem = prepare(model, data)
    written = checks.prepare_guide(guide, problem)
    options = () if kind is WrittenBound else (particles,)
    return kind(problem, written, Minibatches(0, problem, written), None, *options)


def gradient_draws(bound, draws, rows=None, paired=False):
    """Estimates of the gradient at the start, (draws, params), each the mean of two."""
    rows, rng = rows or {}, np.random.default_rng(0)
    shape = bound.noise_shape(rows)
    noise = shape.draw(rng, draws, 2) if paired else shape.draw(rng, 2 * draws, 1)
    noise = jax.tree.map(lambda x: x.reshape(2 * draws, *x.shape[2:]), noise)

    def gradient(noise, rows):
        return ravel_pytree(jax.grad(bound.elbo)(bound.start, noise, rows))[0]

    return np.asarray(jit(jax.vmap(gradient))(noise, rows)).reshape(draws, 2, -1).mean(axis=1)


@functools.cache
def exact_gradient(discrete, particles):
    pair = (discrete_model, discrete_guide) if discrete else (continuous_model, continuous_guide)
    start = make_bound(weighted.WeightedBound, *pair, {"y": Y}).start
    states = discrete_states if discrete else continuous_states
    gradient = jit(jax.grad(functools.partial(exact_bound, states, particles)))(start)
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(gradient)])


def standard_errors_off(estimates, exact):
    """The worst entry's error. Rounding sets the floor for an estimator that has no variance."""
    errors = estimates.std(axis=0) / np.sqrt(len(estimates)) + 1e-9
    return np.max(np.abs(estimates.mean(axis=0) - exact) / errors)


def measure(name, draws):
    """An estimator's bias in standard errors, and each draw's squared distance from the truth."""
    kind, discrete, changes, paired = ESTIMATORS[name]
    pair = (discrete_model, discrete_guide) if discrete else (continuous_model, continuous_guide)
    with jax.enable_x64(True):
        bound = make_bound(kind, *pair, {"y": Y})
        vars(bound).update(changes or {})
        estimates = gradient_draws(bound, draws, paired=paired)
        exact = exact_gradient(discrete, PARTICLES if name.startswith("IWAE") else 1)
    return standard_errors_off(estimates, exact), ((estimates - exact) ** 2).sum(axis=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=50_000)
    draws = parser.parse_args().draws
    print(f"{'estimator':36}{'worst bias, in standard errors':32}total variance")
    for name in ESTIMATORS:
        bias, squares = measure(name, draws)
        print(f"{name:36}{bias:<32.1f}{squares.mean():.3g}")


if __name__ == "__main__":
    main()
