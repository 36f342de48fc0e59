import dataclasses

import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.results import diagnostics
from ppl.results.posteriors.kinds import Approximation, Draws, Point
from tests.results.fits import LEVELS, ROWS, fit_at, fit_of, noisy_radon_fit, radon
from tests.test_imports import MODULES, imported_by

ODD_LABELS = {**ROWS, "county": ["<b>&", "$\\frac{$", "a\x1b[2J\n", "<b>&"]}


def test_moments_and_summary_are_those_of_the_draws():
    fit = noisy_radon_fit()
    draws = fit.draws["level"]
    table = fit.summary().to_pandas()
    assert list(table.index) == ["mean", "slope", "level[A]", "level[B]", "level[C]"]
    found = diagnostics.convergence(draws)
    expected = {
        "mean": draws.mean((0, 1)),
        "sd": draws.std((0, 1), ddof=1),
        **{f"{q}%": np.percentile(draws, q, (0, 1)) for q in (5, 50, 95)},
        "mcse": diagnostics.mcse(draws),
        "ess_bulk": found.ess_bulk,
        "ess_tail": found.ess_tail,
        "r_hat": found.rhat,
    }
    assert list(table.columns) == list(expected)
    np.testing.assert_allclose(table[2:].to_numpy().T, list(expected.values()))
    np.testing.assert_allclose(fit.sd("level"), expected["sd"])
    assert str(fit) == str(fit.summary()) and "level[C]" in str(fit)
    assert "2.5%" in fit.summary("slope", quantiles=[0.025]).columns


def test_a_fit_is_immutable():
    fit = noisy_radon_fit()
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.converged = False
    for array in (fit.draws["level"], fit.mean("level")):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
    with pytest.raises(TypeError):
        fit.diagnostics["divergences"] = 0


def test_errors_say_what_to_ask_instead():
    fit = noisy_radon_fit()
    point = fit_of(radon, ROWS, Point({"mean": 0.0, "slope": 1.0, "level": LEVELS}))
    for ask, words in [
        (lambda: fit.mean("levels"), "Did you mean 'level'"),
        (lambda: fit.mean("y"), "is observed"),
        (lambda: fit.probs("slope"), "finite set of states"),
        (lambda: fit.marginal("slope"), "laplace.fit"),
        (lambda: fit.summary(quantiles=[5, 95]), "from 0 to 1"),
        (lambda: fit.sample(0), "at least 1"),
        (lambda: point.sd("slope"), "mcmc.fit"),
        (lambda: point.draws, "mcmc.fit"),
    ]:
        with pytest.raises(ppl.Error, match=words):
            ask()
    with pytest.raises(KeyError, match="Did you mean 'slope'"):
        fit.draws["slop"]
    assert list(point.summary().columns) == ["mean"]


def test_a_run_stopped_in_warm_up_prints_but_has_no_moments():
    empty = {"mean": np.empty((4, 0)), "slope": np.empty((4, 0)), "level": np.empty((4, 0, 3))}
    fit = fit_of(radon, ROWS, Draws(empty), converged=False)
    assert "0 draws" in str(fit) and "not converged" in str(fit)
    with pytest.raises(ppl.InferenceError, match="no draws"):
        fit.mean("slope")


def test_finite_sites():
    def model():
        ppl.sample("die", dist.DiscreteUniform(1, 3))
        ppl.sample("sky", dist.Categorical([0.5, 0.5], states=("clear", "grey")))

    draws = {"die": np.array([[1, 1, 3, 1]]), "sky": np.array([[0, 1, 1, 1]])}
    counted = fit_of(model, None, Draws(draws))
    assert counted.probs("die").tolist() == [0.75, 0, 0.25]
    assert counted.summary().to_pandas().loc["sky = grey", "mean"] == 0.75
    exact = fit_of(model, None, Draws(draws, probs={"die": np.array([0.5, 0, 0.5])}))
    assert (exact.mean("die"), exact.sd("die")) == (2, 1)


def test_an_approximation_prefers_what_it_knows_exactly_and_fills_in_deterministic_sites():
    def model():
        ppl.deterministic("twice", 2 * ppl.sample("x", dist.Normal(0, 1)))

    def sampler(n, seed):
        return {"x": np.random.default_rng(seed).normal(3, 2, n)}

    posterior = Approximation(sampler, sampler(50, 0), means={"x": 3.0}, sds={"x": 2.0})
    fit = fit_of(model, None, posterior)
    assert (fit.mean("x"), fit.sd("x")) == (3, 2)
    draws = fit.sample(500, seed=1)
    assert stats.kstest(draws["x"], stats.norm(3, 2).cdf).pvalue > 0.001
    np.testing.assert_array_equal(draws["twice"], 2 * draws["x"])


def test_numbers_are_shown_to_the_precision_of_their_sd():
    noise = np.random.default_rng(0).normal(size=(2, 500, 1))
    draws = [1e9 + 0.25, 3e-12, 0] + (noise - noise.mean()) * [0.1, 1e-12, 0]
    fit = fit_of(lambda: ppl.sample("x", dist.Normal(0, 1).expand(3)), None, Draws({"x": draws}))
    means = [float(line.split()[1]) for line in str(fit).splitlines()[2:]]
    assert means == [1e9 + 0.25, 3e-12, 0]


def test_a_long_summary_is_abbreviated_but_its_frame_is_whole():
    def model():
        ppl.sample("x", dist.Normal(0, 1).expand(5000))
        ppl.sample("last", dist.Normal(0, 1))

    table = fit_at(model, None, x=np.zeros(5000), last=1.0).summary()
    assert len(str(table).splitlines()) < 20 and len(table.to_pandas()) == 5001
    assert "4,993 more" in str(table) and "last" in str(table)


def test_labels_stay_text():
    fit = noisy_radon_fit(ODD_LABELS)
    assert "level[&lt;b&gt;&amp;]" in fit._repr_html_() and "<b>" not in fit._repr_html_()
    assert "\x1b" not in str(fit) and len(str(fit).splitlines()) == 7
    assert "level[<b>&]" in fit.summary().to_pandas().index


def test_plots_show_labelled_elements_and_the_objective():
    from matplotlib import pyplot

    figure = noisy_radon_fit(ODD_LABELS).plot(["slope", "level"])
    figure.canvas.draw()  # this would fail if a label were read as mathematics
    assert "level[$\\frac{$]" in [label.get_text() for label in figure.axes[2].get_yticklabels()]
    assert len(figure.axes[1].lines) == 2  # the chains
    point = Point({"mean": 0.0, "slope": 1.0, "level": LEVELS})
    figure = fit_of(radon, ROWS, point, history=[-9, -3, -2]).plot()
    assert figure.axes[0].lines[0].get_ydata().tolist() == [-9, -3, -2]
    assert figure.axes[3].lines[0].get_xdata().tolist() == LEVELS.tolist()
    pyplot.close("all")


def test_the_packages_beneath_fit_do_not_import_it():
    beneath = [path for name, path in MODULES.items() if name.startswith("ppl.results.")]
    beneath = [path for path in beneath if path.parent.name != "results"]
    assert beneath and not [path for path in beneath if "ppl.results.fit" in imported_by(path)]
