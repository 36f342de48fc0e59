import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

import ppl
from ppl import distributions as dist
from ppl.inference import exact

SPRINKLER = np.array([0.5, 0.1])
RAIN = np.array([0.2, 0.8])
WET = np.array([[0.0, 0.9], [0.9, 0.99]])


def lawn():
    cloudy = ppl.sample("cloudy", dist.Bernoulli(0.5))
    sprinkler = ppl.sample("sprinkler", dist.Bernoulli(jnp.asarray(SPRINKLER)[cloudy]))
    rain = ppl.sample("rain", dist.Bernoulli(jnp.asarray(RAIN)[cloudy]))
    ppl.deterministic("causes", sprinkler + rain)
    ppl.sample("wet", dist.Bernoulli(jnp.asarray(WET)[sprinkler, rain]))


def lawn_joint():
    """The probability of (cloudy, sprinkler, rain, wet)."""
    tables = (np.stack([1 - p, p], -1) for p in (SPRINKLER, RAIN, WET))
    return 0.5 * np.einsum("cs,cr,srw->csrw", *tables)


@pytest.fixture(scope="module")
def wet_lawn():
    return exact.fit(ppl.condition(lawn, {"wet": 1}), seed=3)


def test_a_network_matches_its_joint_table(wet_lawn):
    joint = lawn_joint()[..., 1]
    rain = joint.sum((0, 1)) / joint.sum()
    assert wet_lawn.log_evidence == pytest.approx(np.log(joint.sum()))
    assert (wet_lawn.evidence_kind, wet_lawn.converged, wet_lawn.seed) == ("exact", True, 3)
    np.testing.assert_allclose(wet_lawn.probs("rain"), rain)
    np.testing.assert_allclose(wet_lawn.marginal("rain").probs, rain)
    assert wet_lawn.mean("rain") == pytest.approx(rain[1])
    assert wet_lawn.sd("rain") == pytest.approx(np.sqrt(rain.prod()))
    best = exact.most_probable(ppl.condition(lawn, {"wet": 1}))
    assert tuple(best.values()) == np.unravel_index(joint.argmax(), joint.shape)


def test_draws_are_joint_and_include_deterministic_sites(wet_lawn):
    draws, expected = wet_lawn.sample(4000, seed=0), lawn_joint()[..., 1]
    counts = np.zeros((2, 2, 2))
    np.add.at(counts, (draws["cloudy"], draws["sprinkler"], draws["rain"]), 1)
    possible = expected > 0
    assert counts[possible].sum() == 4000
    assert stats.chisquare(counts[possible], 4000 * expected[possible] / expected.sum())[1] > 1e-3
    np.testing.assert_array_equal(draws["causes"], draws["sprinkler"] + draws["rain"])
    np.testing.assert_array_equal(wet_lawn.sample(4000, seed=0)["rain"], draws["rain"])


def test_an_intervention_says_nothing_about_its_causes():
    assert exact.fit(ppl.do(lawn, {"sprinkler": 1})).mean("cloudy") == pytest.approx(0.5)
    assert exact.fit(ppl.condition(lawn, {"sprinkler": 1})).mean("cloudy") == pytest.approx(1 / 6)


def test_a_query_for_some_sites_still_predicts_the_others():
    fit = exact.fit(ppl.condition(lawn, {"sprinkler": 1}), sites=["cloudy"])
    joint = lawn_joint()[:, 1]
    assert fit.mean("cloudy") == pytest.approx(1 / 6)
    assert fit.log_evidence == pytest.approx(np.log(joint.sum()))
    wet = joint[..., 1].sum() / joint.sum()
    error = fit.predict(draws=4000, seed=0)["wet"].mean() - wet
    assert abs(error) < 4 * np.sqrt(wet * (1 - wet) / 4000)
    with pytest.raises(ppl.InferenceError, match="no posterior of the sample site 'rain'"):
        fit.probs("rain")


def test_states_need_not_start_at_zero():
    def die(reading):
        face = ppl.sample("face", dist.DiscreteUniform(1, 6))
        ppl.observe("reading", dist.Normal(face, 1), reading)

    fit, weights = exact.fit(die, 4.8), stats.norm.pdf(4.8, np.arange(1, 7))
    assert fit.mean("face") == pytest.approx(np.average(np.arange(1, 7), weights=weights))
    assert fit.marginal("face").probs[5] == pytest.approx(weights[4] / weights.sum())
    assert fit.summary().to_pandas().loc["face", "50%"] == 5
    assert exact.most_probable(die, 4.8) == {"face": 5}
    assert fit.sample(500, seed=0)["face"].max() == 6


def test_a_model_without_latents_has_its_likelihood_as_evidence():
    fit = exact.fit(lambda y: ppl.observe("y", dist.Normal(0, 1), y), 1.5)
    assert fit.log_evidence == pytest.approx(stats.norm.logpdf(1.5))


def mixture(y):
    with ppl.plate("row", len(y)):
        group = ppl.sample("group", dist.Categorical([0.2, 0.3, 0.5]))
        ppl.observe("y", dist.Normal(jnp.array([-2.0, 0.0, 3.0])[group], 1), y)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-5)])
def test_a_plate_gives_each_row_its_responsibilities(dtype, tolerance):
    y = np.random.default_rng(0).normal(0, 3, 200)
    joint = np.log([0.2, 0.3, 0.5]) + stats.norm.logpdf(y[:, None], [-2, 0, 3])
    each = logsumexp(joint, 1, keepdims=True)
    fit = exact.fit(mixture, y, dtype=dtype)
    assert fit.probs("group").dtype == dtype
    np.testing.assert_allclose(fit.probs("group"), np.exp(joint - each), atol=tolerance)
    assert fit.log_evidence == pytest.approx(each.sum(), rel=tolerance)


MOVES = np.array([[0.8, 0.2, 0.0], [0.1, 0.6, 0.3], [0.3, 0.0, 0.7]])


def hidden_markov(y, noise=1.0):
    start = dist.Categorical([0.5, 0.3, 0.2])
    chain = dist.MarkovChain(start, lambda now: dist.Categorical(jnp.asarray(MOVES)[now]), len(y))
    ppl.observe("y", dist.Normal(ppl.sample("state", chain), noise), y)


def test_a_hidden_markov_model_with_a_gap_matches_all_its_paths():
    y = np.array([0.1, 1.4, np.nan, 2.2, -0.3, 0.9, 1.1])
    paths = np.array(list(itertools.product(range(3), repeat=len(y))))
    weights = np.array([0.5, 0.3, 0.2])[paths[:, 0]] * MOVES[paths[:, :-1], paths[:, 1:]].prod(1)
    weights *= np.nanprod(stats.norm.pdf(y, paths), 1)
    with pytest.warns(ppl.DataWarning, match="Missing"):
        fit, best = exact.fit(hidden_markov, y), exact.most_probable(hidden_markov, y)
    expected = np.average(paths[..., None] == np.arange(3), 0, weights)
    np.testing.assert_allclose(fit.probs("state"), expected)
    assert fit.log_evidence == pytest.approx(np.log(weights.sum()))
    np.testing.assert_array_equal(best["state"], paths[weights.argmax()])


def test_a_long_hidden_markov_model_matches_the_forward_recursion():
    y = np.random.default_rng(0).normal(1, 1, 6000)
    predicted, log_evidence = np.array([0.5, 0.3, 0.2]), 0.0
    for likelihood in stats.norm.pdf(y[:, None], np.arange(3)):
        log_evidence += np.log(predicted @ likelihood)
        filtered = predicted * likelihood / (predicted @ likelihood)
        predicted = filtered @ MOVES
    fit = exact.fit(hidden_markov, y)
    assert fit.log_evidence == pytest.approx(log_evidence, rel=1e-12)
    np.testing.assert_allclose(fit.probs("state")[-1], filtered)


def condition_gaussian(mean, covariance, design, noise, y):
    """The posterior and evidence of x ~ N(mean, covariance), y ~ N(design x, noise²)."""
    predictive = design @ covariance @ design.T + noise**2 * np.eye(len(y))
    gain = covariance @ design.T @ np.linalg.inv(predictive)
    log_evidence = stats.multivariate_normal.logpdf(y - design @ mean, cov=predictive)
    return mean + gain @ (y - design @ mean), covariance - gain @ design @ covariance, log_evidence


def local_level(y, start=0.0):
    chain = dist.MarkovChain(dist.Normal(start, 3), lambda now: dist.Normal(now, 0.5), len(y))
    ppl.observe("y", dist.Normal(ppl.sample("level", chain), 2), y)


@pytest.mark.parametrize("start", [0.0, 1e9])
def test_the_kalman_smoother_matches_dense_conditioning_wherever_the_data_lie(start):
    time = np.arange(50)
    y = start + np.random.default_rng(0).normal(size=50).cumsum()
    prior = 9 + 0.25 * np.minimum.outer(time, time)
    mean, covariance, evidence = condition_gaussian(0 * y, prior, np.eye(50), 2, y - start)
    data = {"y": y, "start": start}
    fit = exact.fit(local_level, data)
    np.testing.assert_allclose(fit.mean("level") - start, mean, atol=1e-6)
    np.testing.assert_allclose(fit.sd("level"), np.sqrt(covariance.diagonal()))
    np.testing.assert_allclose(fit.marginal("level").scale, fit.sd("level"))
    np.testing.assert_allclose(exact.most_probable(local_level, data)["level"], fit.mean("level"))
    assert fit.log_evidence == pytest.approx(evidence, abs=1e-6)
    assert fit.diagnostics["width"] == 1
    steps = np.diff(fit.sample(4000, seed=0)["level"][:, :2])
    variance = np.array([-1, 1]) @ covariance[:2, :2] @ [-1, 1]
    assert abs(steps.var() / variance - 1) < 4 * np.sqrt(2 / 4000)


def test_a_vector_state_matches_dense_conditioning():
    steps, moves = 30, np.array([[1.0, 1.0], [0.0, 0.9]])

    def tracking(y):
        start = dist.Normal(np.zeros(2), 1).independent(1)
        chain = dist.MarkovChain(start, lambda x: dist.Normal(moves @ x, 1).independent(1), steps)
        ppl.observe("y", dist.Normal(ppl.sample("state", chain)[:, 0], 0.7), y)

    y = np.random.default_rng(0).normal(size=steps).cumsum()
    root = np.linalg.inv(np.eye(2 * steps) - np.kron(np.eye(steps, k=-1), moves))
    design = np.eye(2 * steps)[::2]
    mean, covariance, evidence = condition_gaussian(
        np.zeros(2 * steps), root @ root.T, design, 0.7, y
    )
    fit = exact.fit(tracking, y)
    np.testing.assert_allclose(fit.mean("state").ravel(), mean, atol=1e-8)
    np.testing.assert_allclose(fit.sd("state").ravel() ** 2, covariance.diagonal())
    assert fit.log_evidence == pytest.approx(evidence)
    assert fit.diagnostics["width"] <= 3  # layers of a sparse transition may run aslant


def regression(x, y=None):
    slopes = ppl.sample("slopes", dist.Normal(np.ones(3), 2).independent(1))
    with ppl.plate("row", len(x)):
        ppl.observe("y", dist.Normal(x @ slopes, 0.5), y)


ROWS = dict(zip("xy", map(np.random.default_rng(0).standard_normal, [(20, 3), 20]), strict=True))


def test_a_regression_has_its_conjugate_posterior_and_predictive():
    mean, covariance, evidence = condition_gaussian(
        np.ones(3), 4 * np.eye(3), ROWS["x"], 0.5, ROWS["y"]
    )
    fit = exact.fit(regression, ROWS)
    np.testing.assert_allclose(fit.mean("slopes"), mean)
    np.testing.assert_allclose(fit.marginal("slopes").covariance_matrix, covariance)
    assert fit.log_evidence == pytest.approx(evidence)
    upper = fit.summary().to_pandas()["95%"]
    np.testing.assert_allclose(upper, stats.norm.ppf(0.95, mean, np.sqrt(covariance.diagonal())))
    new = np.array([3.0, -2.0, 5.0])
    draws = fit.predict({"x": new[None]}, draws=2000, seed=0)["y"][:, 0]
    predictive = stats.norm(new @ mean, np.sqrt(new @ covariance @ new + 0.25))
    assert stats.kstest(draws, predictive.cdf).pvalue > 1e-3


def test_a_hierarchy_matches_dense_conditioning():
    def schools(school, y):
        mean = ppl.sample("mean", dist.Normal(0, 3))
        with ppl.plate("school", 40):
            effect = ppl.sample("effect", dist.Normal(mean, 1))
        ppl.observe("y", dist.Normal(effect[school], 2), y)

    rng = np.random.default_rng(0)
    school, y = rng.integers(40, size=100), rng.normal(size=100)
    mean, covariance, evidence = condition_gaussian(
        np.zeros(40), 9 + np.eye(40), np.eye(40)[school], 2, y
    )
    fit = exact.fit(schools, (school, y))
    np.testing.assert_allclose(fit.mean("effect"), mean)
    np.testing.assert_allclose(fit.sd("effect") ** 2, covariance.diagonal())
    assert fit.log_evidence == pytest.approx(evidence)


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "data", "site"),
    [(hidden_markov, np.arange(8.0) / 4, "state"), (regression, ROWS, "slopes")],
)
def test_a_saved_fit_answers_and_draws_as_before(model, data, site, tmp_path):
    fit = exact.fit(model, data)
    fit.save(tmp_path / "fit.npz")
    loaded = ppl.load(tmp_path / "fit.npz")
    assert str(loaded) == str(fit)
    assert loaded.log_evidence == fit.log_evidence
    np.testing.assert_array_equal(loaded.marginal(site).variance, fit.marginal(site).variance)
    np.testing.assert_array_equal(loaded.sample(5, seed=1)[site], fit.sample(5, seed=1)[site])


@pytest.mark.parametrize("engine", [exact.fit, exact.most_probable])
def test_impossible_evidence_is_an_error(engine):
    with pytest.raises(ppl.DataError, match=r"probability zero.*'wet'"):
        engine(ppl.condition(lawn, {"sprinkler": 0, "rain": 0, "wet": 1}))


def test_impossible_evidence_names_the_step_of_a_chain():
    def watched(seen):
        start = dist.Categorical([0.5, 0.3, 0.2])
        chain = dist.MarkovChain(start, lambda now: dist.Categorical(jnp.asarray(MOVES)[now]), 10)
        ppl.observe("seen", dist.Categorical(jnp.eye(3)[ppl.sample("state", chain)]), seen)

    with pytest.raises(ppl.DataError, match=r"probability zero.*state\[6\]"):
        exact.fit(watched, [0, 0, 1, 2, 0, 0, 2, 2, 0, 1])


def test_impossible_evidence_names_the_row_of_a_plate():
    def alarms(rang):
        with ppl.plate("house", list("abcde")):
            broken = ppl.sample("broken", dist.Bernoulli(np.array([0.5, 0.5, 0.5, 1.0, 0.5])))
            ppl.observe("rang", dist.Bernoulli(0.5 * (1 - broken)), rang)

    with pytest.raises(ppl.DataError, match=r"probability zero.*broken\[d\]"):
        exact.fit(alarms, [1, 0, 1, 1, 0])


def test_an_undefined_density_is_an_error_naming_the_site():
    def model():
        state = ppl.sample("state", dist.Categorical(np.full(7, 1 / 7)))
        ppl.factor("weight", jnp.sqrt(jnp.abs(state - 2) - 0.5))

    with pytest.raises(ppl.ModelError, match="'weight'"):
        exact.fit(model)


@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_an_improper_posterior_is_an_error_naming_a_free_site(weight):
    def model(y):
        pinned = ppl.sample("pinned", dist.Normal(0, 1))
        first, second = ppl.sample("first", dist.Flat()), ppl.sample("second", dist.Flat())
        ppl.observe("y", dist.Normal(pinned + first + weight * second, 1), y)

    with pytest.raises(ppl.InferenceError, match=r"improper.*second"):
        exact.fit(model, 1.0)


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        (lambda: ppl.sample("x", dist.Poisson(3.0)), "'x'.*no fixed, finite set"),
        (lambda: ppl.sample("x", dist.Gamma(2, 1)), "'x'.*not Gaussian"),
        (lambda: ppl.sample("x", dist.StudentT(3, 0, 1)), "'x'"),
        (lambda: ppl.sample("x", dist.Normal(ppl.sample("z", dist.Bernoulli(0.5)), 1)), "'x'.*'z'"),
        (lambda: ppl.sample("x", dist.Normal(ppl.param("w", 0.0), 1)), "'w' is a param"),
    ],
)
def test_other_models_are_refused_with_the_reason(statements, message):
    with pytest.raises(ppl.StructureError, match=message):
        exact.fit(statements)


@pytest.mark.long
def test_a_wide_model_is_refused_with_its_width():
    def ising():
        spin = ppl.sample("spin", dist.Bernoulli(0.5).expand((60, 60)))
        ppl.factor("down", 0.3 * (spin[1:] == spin[:-1]))
        ppl.factor("across", 0.3 * (spin[:, 1:] == spin[:, :-1]))

    with pytest.raises(ppl.StructureError, match=r"width \d+.*limit of 4 GB.*bp\.fit"):
        exact.fit(ising)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sites": ["rian"]}, "no such site. Did you mean 'rain'"),
        ({"sites": "causes"}, "not a latent"),
        ({"sites": 3}, "list of names"),
        ({"memory": "2 GB"}, "number of bytes"),
        ({"memory": 0}, "number of bytes"),
    ],
)
def test_bad_options_are_errors(options, message):
    with pytest.raises(ppl.ModelError, match=message):
        exact.fit(lawn, **options)
