import jax
import numpy as np
import pytest
from scipy import integrate, special, stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as theirs

import ppl
from ppl import distributions as dist
from ppl.distributions import kernels
from ppl.distributions.processes import predictive
from ppl.runtime.program import stage

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)
X, NEW, Y = RNG.normal(size=(30, 2)), RNG.normal(size=(7, 2)), RNG.normal(size=30)
PAIRS = {
    "squared": (kernels.SquaredExponential([0.5, 2], amplitude=3), 9 * theirs.RBF([0.5, 2])),
    **{
        f"matern {nu}": (kernels.Matern(0.7, nu=nu), theirs.Matern(0.7, nu=nu))
        for nu in (0.5, 1.5, 2.5)
    },
    "rational": (kernels.RationalQuadratic(0.8, alpha=2), theirs.RationalQuadratic(0.8, 2)),
    "combined": (
        np.float64(2) * kernels.Matern(3) * kernels.SquaredExponential() + kernels.Linear() + 0.25,
        2 * theirs.Matern(3) * theirs.RBF() + theirs.DotProduct(0.5),
    ),
    "periodic": (kernels.Periodic(0.6, period=1.3), theirs.ExpSineSquared(0.6, 1.3)),
}


def in_numpy(function):
    """Spares the compilation of each eager operation."""
    return stage(lambda _: function(), 0.0).on_host(0.0)


@pytest.mark.long
@pytest.mark.parametrize("name", PAIRS)
def test_regression_matches_scikit_learn(name):
    ours, kernel = PAIRS[name]
    x, new = (X[:, :1], NEW[:, :1]) if name == "periodic" else (X, NEW)
    peer = GaussianProcessRegressor(kernel, alpha=0.1**2, optimizer=None).fit(x, Y)
    mean, covariance = peer.predict(new, return_cov=True)

    def results():
        process = dist.GaussianProcess(ours, x, noise=0.1)
        function = process.conditional(Y, new)
        return process.log_prob(Y), function.mean, function.covariance_matrix, function.variance

    wanted = peer.log_marginal_likelihood_value_, mean, covariance, covariance.diagonal()
    for found, truth in zip(in_numpy(results), wanted, strict=True):
        np.testing.assert_allclose(found, truth, rtol=0, atol=1e-8)


def test_many_columns_and_chosen_columns():
    wide = 100 + np.random.default_rng(1).normal(size=(10, 40))
    kernel = kernels.Matern(5.0, nu=0.5)
    np.testing.assert_allclose(in_numpy(lambda: kernel(wide)), theirs.Matern(5, nu=0.5)(wide))
    part = in_numpy(lambda: kernel.on([3, 1])(wide))
    np.testing.assert_allclose(part, theirs.Matern(5, nu=0.5)(wide[:, [3, 1]]))


def test_gradient_is_right_at_repeated_inputs():
    x = np.repeat(X[:15], 2, axis=0)

    def density(log_length):
        kernel = kernels.Matern(jax.numpy.exp(log_length), nu=1.5)
        return dist.GaussianProcess(kernel, x, noise=0.3).log_prob(Y)

    peer = GaussianProcessRegressor(theirs.Matern(nu=1.5), alpha=0.09, optimizer=None).fit(x, Y)
    wanted = peer.log_marginal_likelihood(np.array([0.2]), eval_gradient=True)[1][0]
    assert in_numpy(lambda: jax.grad(density)(0.2)) == pytest.approx(wanted)


def test_unknown_values_are_left_out_and_the_chain_rule_holds():
    def results():
        kernel = kernels.Matern()
        whole, first = (dist.GaussianProcess(kernel, x, mean=2, noise=0.2) for x in (X, X[:20]))
        gaps = np.where(np.arange(30) < 20, Y, np.nan)
        then = first.conditional(Y[:20], X[20:], noise=0.2)
        return [
            (whole.conditional(gaps, NEW).mean, first.conditional(Y[:20], NEW).mean),
            (whole.partial_log_density(Y, ~np.isnan(gaps)), first.log_prob(Y[:20])),
            (whole.log_prob(Y), first.log_prob(Y[:20]) + then.log_prob(Y[20:])),
        ]

    for left, right in in_numpy(results):
        np.testing.assert_allclose(left, right)


def test_a_sparse_row_has_the_expected_log_likelihood():
    kernel, z, u, x = theirs.RBF(), np.array([[0.0], [2.0]]), np.array([1.0, -2.0]), 0.7
    peer = GaussianProcessRegressor(kernel, alpha=1e-8, optimizer=None).fit(z, u)
    f = stats.norm(*(part[0] for part in peer.predict([[x]], return_std=True)))

    def results():
        process = dist.GaussianProcess(kernels.SquaredExponential(), z)
        rows = dist.SparseGaussianProcess(process, u, [x], lambda f: dist.Bernoulli(logits=f))
        return rows.log_prob(1)[0], rows.mean[0]

    for found, link in zip(in_numpy(results), (special.log_expit, special.expit), strict=True):
        truth = integrate.quad(lambda t, link=link: link(t) * f.pdf(t), -10, 10)[0]
        assert found == pytest.approx(truth, abs=1e-7)


def test_a_sparse_row_has_its_predictive_density_however_small_the_noise():
    x, y = np.linspace(0, 9, 30), np.linspace(-3, 3, 30)
    noise = np.tile([0.02, 0.1, 1.0], 10)

    def results():
        process = dist.GaussianProcess(kernels.SquaredExponential(), [0.0, 2.0])
        rows = dist.SparseGaussianProcess(process, [-3.0, -1.5], x, lambda f: dist.Normal(f, noise))
        return predictive(rows).log_prob(y), rows.f_mean, rows.f_sd

    found, mean, sd = in_numpy(results)
    np.testing.assert_allclose(found, stats.norm(mean, np.hypot(sd, noise)).logpdf(y), atol=0.01)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dist.GaussianProcess(X, kernels.Matern()), "kernel first"),
        (lambda: dist.GaussianProcess(kernels.Matern, X), "kernel first"),
        (lambda: dist.GaussianProcess(kernels.Matern(), X, mean=Y[:, None]), r"\(30, 1\)"),
        (lambda: dist.GaussianProcess(kernels.Matern(), X, mean=Y).conditional(Y, NEW), "mean="),
        (lambda: dist.GaussianProcess(kernels.Matern(), np.zeros(10_001)).entropy(), "Sparse"),
        (lambda: kernels.Matern(nu=2), "0.5, 1.5 or 2.5"),
        (lambda: kernels.Matern([1, 2, 3])(X), "3 entries"),
        (lambda: kernels.Matern(amplitude=[1, 2]), "one number"),
        (lambda: kernels.Matern().on(2)(X), "numbered from 0"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ppl.ModelError, match=message):
        in_numpy(make)
