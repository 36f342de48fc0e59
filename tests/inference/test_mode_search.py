"""The search for modes, on densities whose modes and masses are known."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import ppl
from ppl import distributions as dist
from ppl.inference.core.density import Density
from ppl.inference.core.starts import Starts
from ppl.inference.core.target import Target
from ppl.inference.mode_search import density_modes, find_modes, missed_modes
from ppl.tracing.preparation import prepare

pytestmark = pytest.mark.usefixtures("x64")


def search(evaluate, dimension, reach=3.0, seed=0):
    def disperse(count, rng, tied=False):
        return rng.uniform(-reach, reach, (count, dimension))

    rng = np.random.default_rng(seed)
    return find_modes(evaluate, disperse, rng, disperse(1, rng))


def students(weights, centers, scales, degrees):
    """A mixture of Student's t, each with a diagonal scale."""

    def evaluate(x):
        terms, gradients = [], []
        for weight, center, scale, nu in zip(weights, centers, scales, degrees, strict=True):
            z, power = (x - center) / scale, (nu + x.shape[1]) / 2
            squares = (z * z).sum(1)
            constant = special.gammaln(power) - special.gammaln(nu / 2)
            constant -= np.log(scale * np.sqrt(nu * np.pi) * np.ones(x.shape[1])).sum()
            terms.append(np.log(weight) + constant - power * np.log1p(squares / nu))
            gradients.append(-2 * power * z / scale / (nu + squares)[:, None])
        values = special.logsumexp(terms, 0)
        return values, (np.exp(terms - values)[..., None] * gradients).sum(0)

    return evaluate


def density_of(model):
    return Density(Target(prepare(model, None)), None, capacity=16)


@pytest.mark.parametrize("dimension", [1, 50, 300])
def test_a_heavy_tailed_mode_gets_the_mass_that_laplaces_estimate_denies_it(dimension):
    first = np.eye(dimension)[0]
    scale = np.where(first, 0.03, 1.0)
    modes = search(students([0.9, 0.1], [first, -first], [scale] * 2, [5, 200]), dimension, 1.5)
    heavy, light = sorted(modes.competing, key=lambda mode: -mode.maximum.x[0])
    if dimension > 1:
        assert heavy.maximum.laplace_log_mass < light.maximum.laplace_log_mass - 10
    for mode, weight in ((heavy, 0.9), (light, 0.1)):
        assert mode.error < 1
        assert mode.log_mass == pytest.approx(np.log(weight), abs=4 * mode.error)


@pytest.mark.parametrize("weight", [1e-8, 1e-60])
def test_a_negligible_mode_is_dropped_though_it_is_narrow(weight):
    modes = search(students([1, weight], [-2, 2], [0.1, 0.01], [1e4, 1e4]), 2)
    assert not modes.competing and (modes.best.x < 0).all()


def test_peaks_with_kinks_are_modes():
    def evaluate(x):
        gaps = np.abs(x) - 2
        return -10 * np.abs(gaps[:, 0]) - np.abs(x[:, 1]), -np.sign(x) * np.stack(
            [10 * np.sign(gaps[:, 0]), np.ones(len(x))], 1
        )

    assert search(evaluate, 2).shares == pytest.approx([0.5, 0.5], abs=0.1)


def test_a_ring_is_one_mode_at_most():
    def evaluate(x):
        radii = np.linalg.norm(x, axis=1)
        return -50 * (radii - 2) ** 2, -100 * ((radii - 2) / radii)[:, None] * x

    assert not search(evaluate, 2).competing


def test_a_funnel_has_no_mode():
    def evaluate(x):
        scaled = x[:, 1:] * np.exp(-2 * x[:, :1])
        squares = (scaled * x[:, 1:]).sum(1)
        return -squares / 2 - 5 * x[:, 0] - np.exp(x[:, 0]), np.column_stack(
            [squares - 5 - np.exp(x[:, 0]), -scaled]
        )

    assert search(evaluate, 6).best is None


def test_starts_cover_the_range_of_each_prior():
    def model():
        ppl.sample("wide", dist.Normal(300, 200).expand((2,)).independent(1))
        ppl.sample("joint", dist.MultivariateNormal(np.zeros(2), covariance_matrix=400 * np.eye(2)))
        ppl.sample("rate", dist.Uniform(0, 10))

    points = Starts(Target(prepare(model, None))).disperse(1000, np.random.default_rng(0))
    wanted = stats.norm([300, 300, 0, 0], [200, 200, 20, 20]).ppf([[0.2], [0.8]])
    assert np.quantile(points[:, :4], [0.25, 0.75], 0) == pytest.approx(wanted, rel=0.25)
    assert np.quantile(special.expit(points[:, 4]), 0.75) == pytest.approx(0.8, abs=0.03)


@pytest.mark.long
def test_the_frequency_of_a_sinusoid_is_found():
    times = np.linspace(0, 20, 80)
    y = np.sin(7.3 * times + 1) + 0.5 * np.random.default_rng(0).normal(size=80)

    def model():
        frequency = ppl.sample("frequency", dist.Uniform(0, 10))
        a, b = ppl.sample("weights", dist.Normal(np.zeros(2), 1))
        wave = a * jnp.sin(frequency * times) + b * jnp.cos(frequency * times)
        ppl.observe("y", dist.Normal(wave, ppl.sample("noise", dist.HalfNormal(1))), y)

    density = density_of(model)
    for seed in range(2):
        best = density_modes(density, seed).best
        assert 10 * special.expit(best.x[0]) == pytest.approx(7.3, abs=0.05)


@pytest.mark.parametrize(
    ("prior_mean", "center", "words"),
    [(0, 10, "2 separate modes, which differ in 'root', .* about 5.%"), (3, -10, "almost none")],
)
def test_a_missed_mode_is_named(prior_mean, center, words):
    def model():
        root = ppl.sample("root", dist.Normal(0, 20))
        ppl.sample("other", dist.Normal(0, 1))
        ppl.observe("y", dist.Normal(root**2, 1), 100.0)
        ppl.factor("tilt", prior_mean * root)

    density = density_of(model)

    def missed(center):
        return missed_modes(density.target, density_modes(density, 0, np.array([center, 0.0])))

    assert re.search(words, missed(center))
    if prior_mean:
        assert missed(-center) is None


@pytest.mark.parametrize(("prior_means", "count"), [([0.0, 0.0, 0.0], 1), ([0.0, 0.0, 1.0], 3)])
def test_only_labels_that_the_model_tells_apart_make_separate_modes(prior_means, count):
    y = np.random.default_rng(0).normal(np.repeat([-4, 0, 5], [20, 30, 40]), 0.5)

    def model():
        weights = ppl.sample("weights", dist.Dirichlet(np.ones(3)))
        means = ppl.sample("means", dist.Normal(np.array(prior_means), 5))
        ppl.observe("y", dist.Mixture(weights, dist.Normal(means, 0.5)), y)

    assert len(density_modes(density_of(model), 0).maxima) == count
