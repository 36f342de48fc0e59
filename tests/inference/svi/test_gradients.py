"""Every gradient estimator against enumeration or quadrature."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.scipy.stats import norm

import ppl
from benchmarks import gradients
from ppl import distributions as dist
from ppl.inference.core.density import Density
from ppl.inference.core.target import Target
from ppl.inference.guides import MeanField, Start
from ppl.inference.guides.covariances import Diagonal
from ppl.inference.svi.objectives.automatic import GuideBound
from ppl.inference.svi.objectives.discrete import DiscreteBound
from ppl.inference.svi.objectives.weighted import WeightedAutomatic, WeightedBound
from ppl.numerics.metrics import LowRankMetric
from ppl.runtime.compilation import jit
from ppl.tracing.preparation import prepare
from tests.inference.svi import models

pytestmark = pytest.mark.long

DRAWS = 5000
measure = functools.cache(lambda name: gradients.measure(name, DRAWS))


@pytest.mark.parametrize(
    "better, worse",
    [
        ("score function, both", "score function, baseline"),
        ("score function, both", "score function, Rao-Blackwellised"),
        ("summed out", "score function, both"),
        ("IWAE, score function, baseline", "IWAE, score function"),
        ("path, antithetic", "path"),
        ("path, closed-form KL", "path"),
        ("path, sticking the landing", "path"),
        ("IWAE, doubly reparameterised", "IWAE, path"),
    ],
)
def test_a_device_lowers_the_variance_and_adds_no_bias(better, worse):
    (bias, squares), (other_bias, other_squares) = measure(better), measure(worse)
    assert max(bias, other_bias) < 4
    gain = other_squares - squares
    assert gain.mean() > 5 * gain.std() / np.sqrt(DRAWS)


Y = np.array([[-1.0, 0.5], [2.0, 0.2]])
LOGITS = np.array([[0.3, -0.6], [1.0, 0.1]])


def grid(link):
    """A model whose four coins reach the data through `link`, with a mean-field guide."""

    def model(y):
        z = ppl.sample("z", dist.Bernoulli(np.full((2, 2), 0.3)))
        ppl.observe("y", dist.Normal(ppl.param("gain", 1.5) * link(z), 1), y)

    def guide(y):
        ppl.sample("z", dist.Bernoulli(logits=ppl.param("logits", LOGITS)))

    return model, guide, {"z": (2, 2)}


def switched(y):
    switch = ppl.sample("switch", dist.Bernoulli(0.6))
    with ppl.plate("row", 2):
        z = ppl.sample("z", dist.Bernoulli(np.full((2, 2), 0.3)))
        ppl.observe("y", dist.Normal((1 + switch) * z.sum(axis=1, keepdims=True), 1), y)


def switched_guide(y):
    switch = ppl.sample("switch", dist.Bernoulli(logits=ppl.param("lean", 0.4)))
    with ppl.plate("row", 2):
        ppl.sample("z", dist.Bernoulli(logits=ppl.param("logits", LOGITS) - switch))


def chain(y):
    def step(before, value):
        z = ppl.sample("z", dist.Bernoulli(0.2 + 0.5 * before))
        ppl.observe("y", dist.Normal(z, 1), value)
        return z, None

    ppl.scan(step, jnp.zeros((), int), y.ravel())


def chain_guide(y):
    pull = ppl.param("pull", 0.7)

    def step(before, logit):
        return ppl.sample("z", dist.Bernoulli(logits=logit + pull * before)), None

    ppl.scan(step, jnp.zeros((), int), ppl.param("logits", LOGITS.ravel()))


def enumerated(model, guide, shapes, params):
    """The ELBO as a sum over every joint state of some binary sites."""
    blank, unravel = ravel_pytree({name: np.zeros(shape, int) for name, shape in shapes.items()})
    log_p, log_q = ppl.log_joint(model, {"y": Y}), ppl.log_joint(guide, {"y": Y})
    ours = {name: x for name, x in params.items() if name == "gain"}
    theirs = {name: x for name, x in params.items() if name != "gain"}

    def term(state):
        q = log_q(unravel(state) | theirs)
        return jnp.exp(q) * (log_p(unravel(state) | ours) - q)

    return jax.vmap(term)(np.array(list(itertools.product([0, 1], repeat=len(blank))))).sum()


@pytest.mark.parametrize(
    "case, summed",
    [
        (grid(lambda z: z), ["z"]),
        (grid(lambda z: z.T), ["z"]),
        (grid(lambda z: z * z.T), []),
        (grid(lambda z: z * z[::-1]), []),
        (grid(lambda z: z @ LOGITS), []),
        ((switched, switched_guide, {"switch": (), "z": (2, 2)}), ["switch"]),
        ((chain, chain_guide, {"z": (4,)}), []),
    ],
    ids=["own", "transposed", "crossed", "neighbour", "layer", "global parent", "chain"],
)
def test_the_structure_is_read_without_bias(case, summed, x64):
    bound = gradients.make_bound(DiscreteBound, *case[:2], {"y": Y})
    assert list(bound.summed) == summed
    exact = ravel_pytree(jit(jax.grad(functools.partial(enumerated, *case)))(bound.start))[0]
    assert gradients.standard_errors_off(gradients.gradient_draws(bound, DRAWS), exact) < 4


def test_counts_that_follow_a_continuous_site(x64):
    def model():
        ppl.sample("count", dist.Poisson(log_rate=ppl.sample("x", dist.Normal(0, 1))))

    def guide():
        x = ppl.sample("x", dist.Normal(ppl.param("loc", 0.3), 0.5))
        ppl.sample("count", dist.Poisson(log_rate=x + ppl.param("shift", 0.4)))

    def elbo(params):  # less a constant: two divergences, and the mean of a log-normal
        loc, shift = params
        return -(loc**2) / 2 - jnp.exp(loc + 1 / 8) * (jnp.exp(shift) * (shift - 1) + 1)

    estimates = gradients.gradient_draws(
        gradients.make_bound(DiscreteBound, model, guide, {}), DRAWS
    )
    assert gradients.standard_errors_off(estimates, jax.grad(elbo)(np.array([0.3, 0.4]))) < 4


@pytest.mark.parametrize("kind, particles", [(gradients.Scored, 1), (WeightedBound, 3)])
def test_minibatches_add_no_bias(kind, particles, x64):
    def model(y):
        centres = ppl.param("centres", np.array([-2.0, 0.0, 2.0]))
        with ppl.plate("row", len(y), batch_size=2) as rows:
            kind = ppl.sample("kind", dist.Bernoulli(0.4))
            logits = jnp.asarray(gradients.TABLE)[kind]
            cluster = ppl.sample("cluster", dist.Categorical(logits=logits))
            ppl.observe("y", dist.Normal(centres[cluster], 1), y[rows])

    def guide(y):
        slope, table = ppl.param("slope", 0.3), ppl.param("table", gradients.TABLE / 2)
        with ppl.plate("row", len(y), batch_size=2) as rows:
            kind = ppl.sample("kind", dist.Bernoulli(logits=slope * y[rows]))
            logits = table[kind] + y[rows][:, None] * np.array([-1, 0, 1])
            ppl.sample("cluster", dist.Categorical(logits=logits))

    bound = gradients.make_bound(kind, model, guide, {"y": gradients.Y})
    rows = np.random.default_rng(1).random((2 * DRAWS, 6)).argsort()[:, :2]
    estimates = gradients.gradient_draws(bound, DRAWS, {"row": rows})
    assert gradients.standard_errors_off(estimates, gradients.exact_gradient(True, particles)) < 4


NODES, CHANCES = np.polynomial.hermite_e.hermegauss(16)
CHANCES /= CHANCES.sum()


def bound_of_two(log_weights):
    """The importance-weighted bound of two particles, from log weights at the nodes."""
    pairs = jnp.logaddexp(log_weights[..., None], log_weights[..., None, :]) - np.log(2)
    return pairs @ CHANCES @ CHANCES


def test_iwae_with_a_shared_latent_on_minibatches(x64):
    def guide(y, batch):
        mean = ppl.sample("mean", dist.Normal(ppl.param("loc", 0.5), 0.4))
        with ppl.plate("row", len(y)) as rows:
            ppl.sample("z", dist.Normal(ppl.param("share", 0.3) * (mean + y[rows]), 0.9))

    def exact(params):  # less the constant entropy of the shared latent
        (loc, share), y = params, gradients.Y[:, None, None]
        mean = loc + 0.4 * NODES[:, None]
        z = share * (mean + y) + 0.9 * NODES
        log_weights = norm.logpdf(z, mean) + norm.logpdf(y, z) - norm.logpdf(NODES)
        return (norm.logpdf(mean[:, 0], 0, 10) + bound_of_two(log_weights).sum(axis=0)) @ CHANCES

    data = {"y": gradients.Y, "batch": 2}
    bound = gradients.make_bound(WeightedBound, models.noisy_rows, guide, data, 2)
    rows = np.random.default_rng(1).random((2 * DRAWS, 6)).argsort()[:, :2]
    estimates = gradients.gradient_draws(bound, DRAWS, {"row": rows})
    assert gradients.standard_errors_off(estimates, jit(jax.grad(exact))(np.array([0.5, 0.3]))) < 4


def test_iwae_with_an_automatic_guide(x64):
    def model():
        ppl.observe(
            "y", dist.Normal(ppl.sample("z", dist.Normal(ppl.param("centre", 0.2), 1)), 1), 2.0
        )

    def exact(params):
        loc, centre, log_scale = params
        z = loc + jnp.exp(log_scale) * NODES
        log_q = norm.logpdf(NODES) - log_scale
        return bound_of_two(norm.logpdf(z, centre) + norm.logpdf(2.0, z) - log_q)

    density, unit = Density(Target(prepare(model, {})), None), LowRankMetric.diagonal(np.ones(2))
    start = Start(np.array([0.5]), Diagonal(np.zeros(1)), unit, seed=0)
    inner = GuideBound(density, MeanField(), start, density.parameters.start)
    estimates = gradients.gradient_draws(WeightedAutomatic(inner, 2), DRAWS)
    assert (
        gradients.standard_errors_off(estimates, jit(jax.grad(exact))(np.array([0.5, 0.2, 0]))) < 4
    )
