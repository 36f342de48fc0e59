"""Only the exchangeable components of a mixture are relabelled, however it is written."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import logsumexp

import ppl
from ppl import distributions as dist
from ppl.inference.mixtures import Relabeller
from ppl.tracing.preparation import prepare

pytestmark = pytest.mark.usefixtures("x64")

Y = np.array([-3.1, -2.9, 0.2, 3.0, 3.3])


def normals(name, *shape, mean=0.0):
    return ppl.sample(name, dist.Normal(mean, 5).expand(shape))


def simplex(name, *shape):
    return ppl.sample(name, dist.Dirichlet(np.ones(shape)))


def batched(count, prior=0.0):
    weights, mean = simplex("w", count), normals("mean", count, mean=prior)
    normals("unrelated", count)
    ppl.observe("y", dist.Mixture(weights, dist.Normal(mean, 1)), Y)


def non_centred():
    mean = normals("centre") + normals("offset", 3) * jnp.exp(normals("log_scale"))
    weights = dist.Categorical(logits=normals("logits", 3))
    ppl.observe("y", dist.Mixture(weights, dist.StudentT(4, mean, 1)), Y)


def multivariate():
    covariance = ppl.sample("cov", dist.InverseWishart(4, np.eye(2)).expand((2,)))
    parts = dist.MultivariateNormal(normals("mean", 2, 2), covariance)
    ppl.observe("y", dist.Mixture(simplex("w", 2), parts), np.stack([Y, Y**2], 1))


def listed():
    share, mean = ppl.sample("share", dist.Beta(2, 2)), normals("mean", 2)
    a, b = (ppl.sample(name, dist.HalfNormal(1)) for name in "ab")
    parts = [dist.Normal(mean[0], a), dist.Normal(mean[1], b)]
    ppl.observe("y", dist.Mixture(jnp.stack([share, 1 - share]), parts), Y)


def with_background():
    parts = [dist.Normal(normals("a"), 1), dist.Normal(normals("b"), 1), dist.Cauchy(0, 10)]
    ppl.observe("y", dist.Mixture(simplex("w", 3), parts), Y)


def by_logsumexp():
    terms = jnp.log(simplex("w", 3)) + dist.Normal(normals("mean", 3), 1).log_prob(Y[:, None])
    ppl.factor("y", logsumexp(terms, 1).sum())


def by_logaddexp():
    share = ppl.sample("share", dist.Beta(1, 1))
    a, b = (dist.Normal(normals(name), 1).log_prob(Y) for name in "ab")
    ppl.factor("y", jnp.logaddexp(jnp.log(share) + a, jnp.log1p(-share) + b).sum())


def by_forward_algorithm():
    moves = jnp.log(simplex("moves", 3, 3))
    terms = dist.Normal(normals("mean", 3), 1).log_prob(Y[:, None])

    def step(state, term):
        return logsumexp(state[:, None] + moves, 0) + term, None

    ppl.factor("y", logsumexp(jax.lax.scan(step, terms[0], terms[1:])[0]))


def by_label(choose):
    z = ppl.sample("z", dist.Bernoulli(ppl.sample("share", dist.Beta(2, 2))).expand((5,)))
    ppl.observe("y", dist.Normal(choose(z, normals("a"), normals("b")), 1), Y)


def one_hot():
    z = ppl.sample("z", dist.Categorical(simplex("w", 3)).expand((5,)))
    ppl.observe("y", dist.Normal(jax.nn.one_hot(z, 3) @ normals("mean", 3), 1), Y)


def hidden_markov():
    moves = ppl.sample("moves", dist.Dirichlet(1 + 4 * np.eye(3)))
    first = dist.Categorical(np.ones(3) / 3)
    z = ppl.sample("z", dist.MarkovChain(first, lambda z: dist.Categorical(moves[z]), 5))
    ppl.observe("y", dist.Normal(normals("mean", 3)[z], 1), Y)


def hidden_markov_by_scan():
    moves, mean = simplex("moves", 2, 2), normals("mean", 2)

    def step(previous, y):
        z = ppl.sample("z", dist.Categorical(moves[previous]))
        ppl.observe("y", dist.Normal(mean[z], 1), y)
        return z, None

    ppl.scan(step, ppl.sample("first", dist.Categorical(np.ones(2) / 2)), Y)


def blocks(shaped=lambda chances: chances):
    chances = shaped(ppl.sample("chances", dist.Beta(1, 1).expand((3, 3))))
    z = ppl.sample("z", dist.Categorical(simplex("w", 3)).expand((3,)))
    ppl.observe("y", dist.Bernoulli(chances[z[:, None], z]), np.tri(3, dtype=int))


def topics():
    shares, words = simplex("shares", 2, 2), simplex("words", 2, 2)
    z = ppl.sample("z", dist.Categorical(shares[np.array([0, 0, 1])]))
    ppl.observe("y", dist.Categorical(words[z]), [0, 1, 1])


PAIR = {"a", "b", "share"}
MIXTURES = {
    "two": (lambda: batched(2), {"w", "mean"}),
    "three": (lambda: batched(3), {"w", "mean"}),
    "non-centred": (non_centred, {"offset", "logits"}),
    "multivariate": (multivariate, {"w", "mean", "cov"}),
    "listed": (listed, {"mean", *PAIR}),
    "with a background": (with_background, {"w", "a", "b"}),
    "logsumexp": (by_logsumexp, {"w", "mean"}),
    "logaddexp": (by_logaddexp, PAIR),
    "forward algorithm": (by_forward_algorithm, {"moves", "mean"}),
    "where": (lambda: by_label(jnp.where), PAIR),
    "difference": (lambda: by_label(lambda z, a, b: a + z * (b - a)), PAIR),
    "sum": (lambda: by_label(lambda z, a, b: (1 - z) * a + z * b), PAIR),
    "array": (lambda: by_label(lambda z, a, b: jnp.array([a, b])[z]), PAIR),
    "one-hot": (one_hot, {"w", "mean"}),
    "hidden Markov": (hidden_markov, {"moves", "mean"}),
    "scan": (hidden_markov_by_scan, {"moves", "mean"}),
    "blocks": (blocks, {"w", "chances"}),
    "undirected": (lambda: blocks(lambda x: jnp.triu(x) + jnp.triu(x, 1).T), {"w", "chances"}),
    "topics": (topics, {"shares", "words"}),
}


@pytest.mark.parametrize(("model", "sites"), MIXTURES.values(), ids=MIXTURES)
def test_a_swapped_point_is_brought_back(model, sites):
    problem = prepare(model, None)
    relabeller = Relabeller(problem)
    (mixture,) = relabeller.mixtures
    components = mixture.components
    assert set(components.parameters) == sites
    point = problem.probe_values(1.5)
    order = np.array([1, 0, 2][: components.count])
    swapped = components.permuted({name: x[None] for name, x in point.items()}, order)
    swapped = {name: x[0] for name, x in swapped.items()}
    assert not any(np.array_equal(swapped[name], point[name]) for name in sites)
    for name, value in relabeller.align(swapped, point).items():
        np.testing.assert_allclose(value, point[name])


def allele():
    p = ppl.sample("p", dist.Beta(1, 1))
    ppl.observe("y", dist.Binomial(1000, 2 * p * (1 - p)), 180)
    ppl.factor("nothing", 0.0)


def beacons(position):
    distance = jnp.linalg.norm(position() - np.array([[0.0, 0.0], [4.0, 4.0]]), axis=1)
    errors = dist.Normal(distance[:, None], np.array([0.05, 0.1]))
    ppl.observe("y", dist.Mixture(simplex("w", 2), errors), [4.12, 3.0])


def unrelated_label():
    ppl.observe("x", dist.Normal(0.0, 1.0 + ppl.sample("z", dist.Bernoulli(0.5))), 1.0)
    ppl.observe("y", dist.Normal(normals("sides", 2).prod(), 0.1), 6.0)


@pytest.mark.parametrize(
    "model",
    [
        allele,
        lambda: beacons(lambda: normals("position", 2)),
        lambda: beacons(lambda: jnp.stack([normals("east"), normals("north")])),
        unrelated_label,
    ],
)
def test_other_symmetries_are_not_labels(model):
    assert Relabeller(prepare(model, None)).mixtures == []


@pytest.mark.parametrize("prior", [[0, 1e-3, 2e-3], [-1, 0, 1]])
def test_components_with_different_priors_keep_their_labels(prior):
    problem = prepare(lambda: batched(3, np.array(prior)), None)
    point = problem.probe_values()
    swapped = point | {name: point[name][::-1] for name in ("w", "mean")}
    np.testing.assert_equal(Relabeller(problem).align(swapped, point), swapped)


def test_an_asymmetry_that_no_probe_meets_is_found_at_the_draws():
    def model():
        mean = normals("mean", 2)
        ppl.factor("penalty", jnp.where(mean[0] > 50, -1.0, 0.0))
        ppl.observe("y", dist.Mixture([0.5, 0.5], dist.Normal(mean, 1)), [0.0, 60.0])

    point, other = {"mean": np.array([60.0, 0.0])}, {"mean": np.array([0.0, 60.0])}
    np.testing.assert_equal(Relabeller(prepare(model, None)).align(point, other), point)
