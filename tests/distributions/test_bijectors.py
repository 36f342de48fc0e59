import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from ppl import distributions as dist
from ppl.distributions import bijectors
from ppl.distributions import constraints as c
from ppl.errors import ModelError
from tests.distributions.table import run

LOWER, STRICTLY_LOWER = np.tril_indices(3), np.tril_indices(4, -1)

# A constraint, the shape of a value, and the entries that determine the rest.
SUPPORTS = [
    (c.real, (), ...),
    (c.real_vector, (3,), ...),
    (c.positive, (), ...),
    (c.nonnegative, (), ...),
    (c.greater_than(-2.5), (), ...),
    (c.less_than(2), (), ...),
    (c.interval(-1, 4), (), ...),
    (c.unit_interval, (), ...),
    (c.independent(c.interval([0, -np.inf, 1, -np.inf], [2, 1, np.inf, np.inf]), 1), (4,), ...),
    (c.simplex, (4,), slice(3)),
    (c.independent(c.simplex, 1), (2, 3), (slice(None), slice(2))),
    (c.ordered_vector, (4,), ...),
    (c.positive_ordered_vector, (4,), ...),
    (c.corr_cholesky, (4, 4), STRICTLY_LOWER),
    (c.lower_cholesky, (3, 3), LOWER),
    (c.positive_definite, (3, 3), LOWER),
    (c.zero_sum(1), (4,), ...),
    (c.zero_sum(2), (3, 4), ...),
]
OTHERS = [
    bijectors.Affine(1, -3),
    bijectors.Softplus(),
    bijectors.Compose([bijectors.Exp(), bijectors.Power(-0.5), bijectors.Log()]),
]


def check_bijector(bijector, shape, free):
    x = np.random.default_rng(0).normal(size=(5, *bijector.inverse_shape(shape)))

    def compute(x):
        jacobians = jax.vmap(jax.jacfwd(lambda x: bijector(x)[free]))(x)
        y = bijector(x)
        return y, bijector.inverse(y), bijector.log_det_jacobian(x), jacobians

    y, back, log_det, jacobians = run(compute, x)
    assert y.shape == (5, *shape) == bijector.forward_shape(x.shape)
    assert_allclose(back, x, atol=1e-9)
    volumes = np.linalg.svd(jacobians.reshape(5, -1, x[0].size), compute_uv=False)
    assert_allclose(log_det, np.log(volumes).sum(-1), atol=1e-9, strict=True)
    return y


@pytest.mark.long
@pytest.mark.parametrize(("support", "shape", "free"), SUPPORTS, ids=lambda x: str(x)[:24])
def test_round_trips_and_jacobians(support, shape, free, x64):
    y = check_bijector(bijectors.biject_to(support), shape, free)
    assert support.check(y).tolist() == [True] * 5
    assert support.check(support.feasible_like(y)).all()
    assert not support.check(np.full(shape, np.nan))
    assert run(lambda support, y: support.check(y), support, y).all()


@pytest.mark.long
@pytest.mark.parametrize("bijector", OTHERS, ids=lambda b: type(b).__name__)
def test_other_bijectors(bijector, x64):
    check_bijector(bijector, (), ...)


def test_bounds_may_be_traced(x64):
    def compute(low, high):
        bijector = bijectors.biject_to(c.interval(low, high))
        return bijector(0.0), bijector.log_det_jacobian(0.0)

    both = jax.vmap(lambda low, high: (compute(low, high), jax.jacrev(compute)(low, high)))
    values, slopes = run(both, np.ones(2), np.array([5, np.inf]))
    assert_allclose(values, [[3, 2], [0, 0]], atol=1e-12)
    assert_allclose(slopes, [[0.5, 1], [-0.25, 0]])


def test_the_plane_carries_the_density_of_an_angle(x64):
    angles, bijector = dist.VonMises(3.1, 4), bijectors.biject_to(c.circular)
    axis = np.linspace(-4, 4, 400)
    grid = np.stack(np.meshgrid(axis - 1, axis), -1)

    def compute(x):
        theta = bijector(x)
        mass = jnp.exp(angles.log_prob(theta) + bijector.log_det_jacobian(x))
        return theta, mass * np.diff(axis)[0] ** 2, bijector(bijector.inverse(3.0))

    theta, mass, round_trip = run(compute, grid)
    assert mass.sum() == pytest.approx(1, abs=1e-6)
    assert (mass * np.cos(theta - 3.1)).sum() == pytest.approx(stats.vonmises(4).expect(np.cos))
    assert round_trip == pytest.approx(3)


@pytest.mark.parametrize(
    ("constraint", "text", "inside", "outside"),
    [
        (c.positive, "positive", 1e-300, 0),
        (c.nonnegative, "non-negative", 0, np.inf),
        (c.interval(0, np.inf), "non-negative", 0, -1),
        (c.less_than(2.5), "less than 2.5", 2, 2.5),
        (c.integer_interval(0, 5), "an integer from 0 to 5", 5.0, 2.5),
        (c.boolean, "0 or 1", True, 2),
        (c.multinomial(3), "counts that sum to 3", [1, 2], [4, -1]),
        (c.simplex, "non-negative and sum to 1", [0.33333] * 3, [0.9, 0.9]),
        (c.ordered_vector, "strictly increasing", [-1, 0], [0, 0]),
        (
            c.positive_definite,
            "symmetric and positive definite",
            np.diag([1e-9, 1e9]),
            np.ones((2, 2)),
        ),
        (c.corr_cholesky, "the Cholesky factor of a correlation matrix", np.eye(2), 2 * np.eye(2)),
        (c.zero_sum(1), "numbers that sum to 0", [1, -1], [1, 1]),
    ],
)
def test_constraints_check_with_numpy_and_read_well(constraint, text, inside, outside):
    assert str(constraint) == text
    assert constraint.check(inside) is np.True_
    assert constraint.check(outside) is np.False_


@pytest.mark.parametrize(
    "distribution",
    [
        dist.Poisson(1),
        dist.Censored(dist.Normal(), low=0),
        dist.ZeroInflated(dist.Gamma(2), gate=0.5),
        dist.Mixture([0.5, 0.5], [dist.Delta(0.5), dist.Normal()]),
    ],
    ids=lambda d: type(d).__name__,
)
def test_no_bijector_leads_to_point_masses(distribution):
    with pytest.raises(ModelError, match=r"No smooth map|point masses"):
        bijectors.biject_to(distribution.support)
