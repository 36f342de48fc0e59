import numpy as np
import pytest
from scipy import optimize

from ppl.numerics.bfgs import BFGSState


def maximize(objective, x, steps=2000):
    return BFGSState(x, *objective(x), tolerance=1e-10).run(objective, steps)


@pytest.mark.parametrize("dimension", [2, 10])
def test_rosenbrock_with_its_curvature(dimension):
    result = maximize(lambda x: (-optimize.rosen(x), -optimize.rosen_der(x)), np.zeros(dimension))
    assert result.converged
    np.testing.assert_allclose(result.x, 1, atol=1e-4)
    precision = np.linalg.inv(result.root @ result.root.T)
    np.testing.assert_allclose(precision, optimize.rosen_hess(result.x), atol=1)


def test_many_dimensions_hold_no_matrix():
    weights = np.linspace(1, 100, 5000)
    result = maximize(lambda x: (-weights @ (x - 1) ** 2 / 2, weights * (1 - x)), np.zeros(5000))
    assert result.converged and result.inverse_hessian is None
    np.testing.assert_allclose(result.x, 1, atol=1e-3)


def test_it_steps_back_from_where_the_objective_is_not_finite():
    def objective(x):
        return (np.log(x[0]) - 100 * x[0], 1 / x - 100) if x[0] > 0 else (-np.inf, x * np.nan)

    np.testing.assert_allclose(maximize(objective, np.ones(1)).x, 0.01, rtol=1e-4)


def test_a_saddle_is_not_a_mode():
    assert not maximize(
        lambda x: (x[0] ** 2 - x[1] ** 2, 2 * x * [1, -1]), np.array([0.0, 1.0])
    ).converged
