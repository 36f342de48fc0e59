"""Invariance: a kernel started from exact draws must leave them exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from ppl.inference.mcmc import HMC, NUTS, MetropolisHastings, Noise, Point, Tuning
from ppl.inference.mcmc.kernels import hmc, nuts
from ppl.inference.mcmc.kernels.transition import SEED_COLUMNS
from ppl.runtime.compilation import jit
from tests.inference.mcmc.own_kernels import MALA, GuidedWalk, Independent

pytestmark = pytest.mark.usefixtures("x64")
CHAINS, STEPS = 20_000, 5


def density(z):
    """A skewed banana: exp(a) is Gamma(2), and b given a is Normal(a² / 2, 1)."""

    def log_density(z):
        return 2 * z[0] - jnp.exp(z[0]) - (z[1] - z[0] ** 2 / 2) ** 2 / 2

    return Point(z, *jax.value_and_grad(log_density)(z))


def worst_p_value(kernel, step):
    rng = np.random.default_rng(0)
    a = np.log(rng.gamma(2, size=CHAINS))
    start = np.column_stack([a, a**2 / 2 + rng.normal(size=CHAINS)])

    def chain(key, z, normals):
        def move(state, row):
            tuning = Tuning(jnp.asarray(step), np.int32(6))
            return kernel.step(Noise.from_normals(row), state, density, tuning)[0], None

        state = jax.lax.scan(move, kernel.init(key, density(z), density), normals)[0]
        return getattr(state, "point", state).position

    keys = jax.random.split(jax.random.key(0), CHAINS)
    normals = rng.normal(size=(CHAINS, STEPS, 2 + SEED_COLUMNS))
    end = np.asarray(jit(jax.vmap(chain))(keys, start, normals))
    assert (end != start).any(1).mean() > 0.8
    a, b = end.T
    return min(
        stats.kstest(np.exp(a), stats.gamma(2).cdf).pvalue,
        stats.kstest(b - a**2 / 2, "norm").pvalue,
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("kernel", "step"),
    [
        (NUTS(), 0.8),
        (NUTS(max_tree_depth=2), 0.3),
        (HMC(), 0.7),
        (HMC(num_steps=3), 0.7),
        (MetropolisHastings(), 1.5),
        (MALA(), 1.0),
        (Independent(1.5), 1.0),
        (GuidedWalk(), 1.0),
    ],
    ids=lambda x: str(x) if isinstance(x, float) else type(x).__name__,
)
def test_a_kernel_leaves_its_target_invariant(kernel, step):
    assert worst_p_value(kernel, step) > 1e-3


@pytest.mark.long
@pytest.mark.parametrize(("module", "kernel"), [(nuts, NUTS()), (hmc, HMC())])
def test_a_kernel_that_ignores_its_energy_error_fails(monkeypatch, module, kernel):
    sound = module.relative_weight

    def careless(start, end):
        weight, diverged = sound(start, end)
        return jnp.sqrt(jnp.sqrt(weight)), diverged

    monkeypatch.setattr(module, "relative_weight", careless)
    assert worst_p_value(kernel, 0.8) < 1e-6


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_hashed_numbers_are_uniform_and_uncorrelated(dtype):
    rows = np.random.default_rng(0).normal(size=(20_000, 1 + SEED_COLUMNS)).astype(dtype)
    numbers = jit(jax.vmap(lambda row: Noise.from_normals(row).uniform(jnp.arange(-4, 5))))(rows)
    assert stats.kstest(np.ravel(numbers), "uniform").pvalue > 1e-3 and numbers.max() < 1
    correlations = np.corrcoef(np.column_stack([numbers, rows[:, 0]]).T)
    np.testing.assert_allclose(correlations, np.eye(10), atol=4 / np.sqrt(20_000))
