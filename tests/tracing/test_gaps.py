"""Missing values that a model reads, against brute force."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize as search
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.inference import em, exact, guides, laplace, mcmc, optimize, smc, svi, vbem
from ppl.tracing.data.binding import bind
from ppl.tracing.preparation import prepare, prepare_part

pytestmark = pytest.mark.filterwarnings("ignore:Missing values")
NAN = np.nan
DRAWS = 4000
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in (1, 2, 3))]


def random_graph(rng, nodes):
    return [[j for j in range(i) if rng.random() < 0.6][-2:] for i in range(nodes)]


def with_gaps(rng, values):
    values = np.where(rng.random(values.shape) < 0.4, NAN, values)
    values[-1, 0] = 1  # something is seen
    return values


def random_network(seed, rows=3, nodes=4):
    """A shared hidden cause, and a network of observed variables in each row."""
    rng = np.random.default_rng(seed)
    parents, sizes = random_graph(rng, nodes), rng.integers(2, 4, nodes)
    tables = [
        rng.dirichlet(np.ones(k), (2, *sizes[p])) for k, p in zip(sizes, parents, strict=True)
    ]

    def model(values):
        cause, seen = ppl.sample("cause", dist.Bernoulli(0.4)), []
        with ppl.plate("row", values.shape[1]):
            for i, table in enumerate(tables):
                probs = jnp.asarray(table)[(cause, *(seen[j] for j in parents[i]))]
                seen.append(ppl.observe(f"x{i}", dist.Categorical(probs), values[i]))

    states = np.array(list(itertools.product(*map(range, sizes))))
    joint = np.ones((2, len(states)))
    for i, table in enumerate(tables):
        joint *= table[(slice(None), *states.T[parents[i]], states[:, i])].reshape(2, -1)

    def by_row(values):
        """P(state, what is seen | cause), as (row, cause, state)."""
        agrees = (np.isnan(values.T[:, None]) | (values.T[:, None] == states)).all(-1)
        return agrees[:, None] * joint

    draw = lambda: with_gaps(rng, rng.integers(0, 2, (nodes, rows)))  # noqa: E731
    return model, draw, by_row, states


def assert_frequencies(filled, weights, states):
    for i in range(states.shape[1]):
        right = weights @ (states[:, i] == 1)
        error = np.sqrt(right * np.abs(1 - right) / DRAWS)
        assert (np.abs((filled[f"x{i}"] == 1).mean(0) - right) <= 4.5 * error + 1e-9).all()


@pytest.mark.long
@pytest.mark.parametrize("seed", SEEDS)
def test_random_finite_programs(seed):
    model, draw, by_row, states = random_network(seed)
    values = draw()
    fit = exact.fit(model, {"values": values})
    rows = by_row(values)
    joint = np.array([0.6, 0.4]) * rows.sum(-1).prod(0)
    np.testing.assert_allclose(fit.log_evidence, np.log(joint.sum()))
    np.testing.assert_allclose(fit.probs("cause"), cause := joint / joint.sum())
    for data in (None, {"values": draw()}):
        rows = by_row(values if data is None else data["values"])
        weights = np.einsum("c,rcs->rs", cause, rows / rows.sum(-1, keepdims=True))
        filled = fit.predict(data, draws=DRAWS, seed=0, keep_observed=True)
        assert_frequencies(filled, weights, states)


def conditioned(mean, covariance, values):
    seen = ~np.isnan(values)
    gain = np.linalg.solve(covariance[np.ix_(seen, seen)], covariance[seen]).T
    variance = np.diag(covariance - gain @ covariance[seen])
    return mean + gain @ (values - mean)[seen], np.sqrt(np.maximum(variance, 0))


@pytest.mark.long
@pytest.mark.parametrize("seed", SEEDS)
def test_random_linear_gaussian_programs(seed):
    rng, nodes, rows = np.random.default_rng(seed), 4, 3
    parents, slopes = random_graph(rng, nodes), np.zeros((nodes, nodes))
    for i in range(nodes):
        slopes[i, parents[i]] = rng.normal(size=len(parents[i]))
    loads, scales = rng.normal(size=nodes), rng.uniform(0.5, 2, nodes)

    def model(values):
        cause, seen = ppl.sample("cause", dist.Normal(0, 1)), []
        with ppl.plate("row", rows):
            for i in range(nodes):
                mean = loads[i] * cause + sum(slopes[i, j] * seen[j] for j in parents[i])
                seen.append(ppl.observe(f"x{i}", dist.Normal(mean, scales[i]), values[i]))

    total = np.linalg.inv(np.eye(nodes) - slopes)
    shared = np.r_[1, np.repeat(total @ loads, rows)]
    covariance = np.outer(shared, shared)
    covariance[1:, 1:] += np.kron(total * scales**2 @ total.T, np.eye(rows))
    values = with_gaps(rng, rng.normal(size=(nodes, rows)))
    flat = np.r_[NAN, values.ravel()]
    mean, sd = conditioned(0 * shared, covariance, flat)
    fit, seen = exact.fit(model, {"values": values}), ~np.isnan(flat)
    evidence = stats.multivariate_normal(cov=covariance[np.ix_(seen, seen)]).logpdf(flat[seen])
    np.testing.assert_allclose([fit.mean("cause"), fit.sd("cause")], [mean[0], sd[0]])
    np.testing.assert_allclose(fit.log_evidence, evidence)
    filled = fit.predict(draws=DRAWS, seed=0, keep_observed=True)
    filled = np.concatenate([filled[f"x{i}"] for i in range(nodes)], axis=1)
    assert (np.abs(filled.mean(0) - mean[1:]) <= 4.5 * sd[1:] / DRAWS**0.5 + 1e-6).all()
    assert (np.abs(filled.std(0) - sd[1:]) <= 4.5 * sd[1:] / (2 * DRAWS) ** 0.5 + 1e-6).all()


def regression(x, y=None, batch_size=None):
    slope = ppl.sample("slope", dist.Normal(0, 10))
    precision = ppl.sample("precision", dist.Gamma(1, 1))
    with ppl.plate("row", len(x), batch_size) as rows:
        x = ppl.observe("x", dist.Normal(3, 1), x[rows])
        ppl.observe("y", dist.Normal(slope * x, precision**-0.5), None if y is None else y[rows])


RNG = np.random.default_rng(0)
X = RNG.normal(3, 1, 60)
DATA = {"x": np.where(np.arange(60) % 4, X, NAN), "y": RNG.normal(2 * X)}


def marginal_likelihood(slope, precision):
    is_gap = np.isnan(DATA["x"])
    sd = np.sqrt(1 / precision[..., None] + is_gap * slope[..., None] ** 2)
    mean = slope[..., None] * np.where(is_gap, 3, DATA["x"])
    return stats.norm.logpdf(DATA["y"], mean, sd).sum(-1)


def own_guide(x, y=None):
    for name, family in [("slope", dist.Normal), ("precision", dist.LogNormal)]:
        scale = ppl.param(f"{name} sd", 0.1, dist.constraints.positive)
        ppl.sample(name, family(ppl.param(f"{name} mean", 1.0), scale))


@pytest.mark.long
@pytest.mark.parametrize(
    "engine",
    [
        laplace.fit,
        mcmc.fit,
        ppl.fit,
        vbem.fit,
        smc.fit,
        lambda model, data, seed: svi.fit(model, own_guide, data, seed=seed),
    ],
)
def test_engines_impute_a_covariate(engine):
    slope, precision = np.meshgrid(np.linspace(1.6, 2.4, 120), np.linspace(0.1, 3, 120))
    weight = np.exp(marginal_likelihood(slope, precision) - precision - slope**2 / 200)
    fit = engine(regression, DATA, seed=0)
    for name, grid in [("slope", slope), ("precision", precision)]:
        mean = np.average(grid, weights=weight)
        sd = np.sqrt(np.average((grid - mean) ** 2, weights=weight))
        assert abs(fit.mean(name) - mean) < 0.2 * sd
        assert abs(fit.sd(name) / sd - 1) < 0.2


@pytest.mark.long
@pytest.mark.parametrize("engine", [optimize.fit, em.fit])
def test_point_estimates_integrate_missing_values_out(engine):
    best = search.minimize(lambda p: -marginal_likelihood(*p[:, None])[0], [2, 1]).x
    fit = engine(regression, DATA, objective="mle", seed=0)
    np.testing.assert_allclose([fit.mean("slope"), fit.mean("precision")], best, rtol=1e-3)


def test_a_point_estimate_refuses_missing_values_that_it_cannot_integrate_out():
    def model(x, y):
        x = ppl.observe("x", dist.Normal(ppl.sample("mean", dist.Normal(0, 1)), 1), x)
        ppl.observe("y", dist.Bernoulli(logits=x), y)

    with pytest.raises(ppl.StructureError, match=r"'x_missing' cannot be integrated.*mcmc.fit"):
        optimize.fit(model, {"x": [NAN, 1.0], "y": [1, 0]})


@pytest.mark.long
def test_minibatches_sum_out_their_own_missing_states():
    def model(x, y, batch_size):
        p = ppl.sample("p", dist.Beta(1, 1))
        with ppl.plate("row", len(x), batch_size) as rows:
            x = ppl.observe("x", dist.Bernoulli(p), x[rows])
            ppl.observe("y", dist.Bernoulli(jnp.array([0.1, 0.9])[x]), y[rows])

    data = {"x": np.tile([0, 0, 1, NAN], 20), "y": np.tile([0, 0, 1, 1], 20), "batch_size": 20}
    p = np.linspace(0, 1, 2001)
    likelihood = (0.9**3 * (1 - p) ** 2 * p * (0.1 + 0.8 * p)) ** 20
    fit = svi.fit(model, guides.FullRank(), data, seed=0)
    assert abs(fit.mean("p") - np.average(p, weights=likelihood)) < 0.01
    assert abs(fit.log_evidence - np.log(likelihood.mean())) < 0.1


def imputed(model, data):
    gaps = prepare(model, data).gaps
    return {name: np.argwhere(gap.imputed).squeeze().tolist() for name, gap in gaps.items()}


def test_entries_that_nothing_reads_drop_out():
    assert imputed(regression, {"x": [1, NAN, NAN, 2], "y": [1, NAN, 1, NAN]}) == {"x": 2}

    def masked(x, y):
        seen = ppl.observe("x", dist.Normal(0, 1), x)
        mean = ppl.sample("slope", dist.Normal(0, 1)) * seen
        ppl.observe("y", dist.Normal(mean, 1), y, mask=~np.isnan(x))

    assert imputed(masked, {"x": [1, NAN], "y": [1, 2]}) == {"x": []}


def test_only_the_inner_gaps_of_a_series_are_imputed():
    def by_scan(y):
        ppl.scan(lambda x, now: (ppl.observe("y", dist.Normal(x, 1), now), None), 0.0, y)

    def by_chain(y):
        ppl.observe("y", dist.MarkovChain(dist.Normal(0, 1), lambda x: dist.Normal(x, 1), 6), y)

    for model in (by_scan, by_chain):
        assert imputed(model, {"y": [NAN, 1, NAN, 2, NAN, NAN]}) == {"y": [0, 2]}


def test_the_warning_says_what_becomes_of_missing_values():
    message = r"left out.*1 of 3 in 'y', first in row 2.*imputed.*1 of 3 in 'x', first in row 1"
    with pytest.warns(ppl.DataWarning, match=message):
        prepare(regression, {"x": [1, NAN, 2], "y": [1, 2, NAN]})


STEPS = np.array([[0.7, 0.3], [0.2, 0.8]])


def chain(steps, length):
    return dist.MarkovChain(dist.Bernoulli(0.5), lambda x: dist.Categorical(steps[x]), length)


@pytest.mark.parametrize("by_mask", [False, True])
def test_ragged_sequences_of_a_mixture_of_chains(by_mask):
    sequences = np.array([[0, 1, NAN, NAN], [1, NAN, 1, 0], [1, 1, 1, NAN]])

    def model(y, mask):
        parts = [chain(jnp.asarray(STEPS), 4), chain(jnp.asarray(STEPS[::-1]), 4)]
        with ppl.plate("sequence", 3):
            ppl.observe("y", dist.Mixture([0.3, 0.7], parts), y, mask)

    def probability(p):
        return 0.5**3 * np.array([p[0, 1], (p @ p)[1, 1] * p[1, 0], p[1, 1] ** 2]) * 4

    data = {"y": sequences, "mask": None}
    if by_mask:
        data = {"y": np.nan_to_num(sequences), "mask": ~np.isnan(sequences)}
    right = np.log(0.3 * probability(STEPS) + 0.7 * probability(STEPS[::-1])).sum()
    np.testing.assert_allclose(exact.fit(model, data).log_evidence, right)


def test_a_scan_indexes_a_table_by_a_missing_state():
    def model(y):
        def step(before, now):
            return ppl.observe("y", dist.Categorical(jnp.asarray(STEPS)[before]), now), None

        ppl.scan(step, 0, y)

    fit = exact.fit(model, {"y": [1, NAN, 0, NAN]})
    np.testing.assert_allclose(fit.log_evidence, np.log(0.3 * (STEPS @ STEPS)[1, 0]))


def test_an_observation_of_a_function_of_a_missing_value_is_not_missing():
    def model(x, total):
        x = ppl.observe("x", dist.Normal(0, 1), x)
        ppl.observe("rest", dist.Normal(0, 1), total - x)

    fit = exact.fit(model, {"x": [NAN, 0.0], "total": [4.0, 1.0]})
    np.testing.assert_allclose(fit.mean("x_missing"), [2])


def garden():
    rain = ppl.sample("rain", dist.Categorical([0.7, 0.3], states=["no", "yes"]))
    ppl.sample("wet", dist.Bernoulli(jnp.array([0.1, 0.9])[rain]))


def test_none_is_no_evidence():
    fit = exact.fit(ppl.condition(garden, {"rain": None, "wet": 1}))
    np.testing.assert_allclose(fit.probs("rain")[1], 0.27 / 0.34)


def test_named_evidence_may_have_gaps():
    def days():
        with ppl.plate("day", 3):
            garden()

    fit = exact.fit(ppl.condition(days, {"rain": ["yes", None, NAN], "wet": [1, 1, None]}))
    np.testing.assert_allclose(fit.log_evidence, np.log(0.27 * 0.34))


def test_a_number_that_is_both_a_name_and_a_position_is_refused():
    def model():
        grade = ppl.sample("grade", dist.Categorical([0.2, 0.3, 0.5], states=["1", "2", "3"]))
        ppl.sample("job", dist.Bernoulli(jnp.array([0.9, 0.5, 0.1])[grade]))

    with pytest.raises(ppl.DataError, match=r"named '1' or the state at position 1"):
        exact.fit(ppl.condition(model, {"grade": 1}))
    for grade, right in [("1", 0.9), (0, 0.9), (3, 0.1)]:
        np.testing.assert_allclose(
            exact.fit(ppl.condition(model, {"grade": grade})).mean("job"), right
        )


def test_a_masked_array_made_in_the_model_is_missing_data():
    def model(y):
        mean = ppl.sample("mean", dist.Normal(0, 1))
        ppl.observe("y", dist.Normal(mean, 1), np.ma.masked_equal(y, 999))

    np.testing.assert_allclose(exact.fit(model, {"y": [2, 999, 4]}).mean("mean"), 2)


@pytest.mark.parametrize("data", [{"y": [1.0], "mask": [False]}, {"y": [NAN], "mask": None}])
def test_with_nothing_seen_the_log_joint_is_the_prior(data):
    def model(y, mask):
        ppl.observe("y", dist.Normal(ppl.sample("w", dist.Normal(0, 1)), 1), y, mask)

    np.testing.assert_allclose(ppl.log_joint(model, data)({"w": 0.0}), stats.norm.logpdf(0), 1e-6)


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda given, returned: np.exp(returned), "'x' has missing values.*NumPy"),
        (lambda given, returned: given, r"'x' is nan in row 1.*x = ppl.observe\('x'"),
    ],
)
def test_a_gap_that_cannot_be_followed_is_refused(read, message):
    def model(x):
        returned = ppl.observe("x", dist.Normal(ppl.sample("m", dist.Normal(0, 1)), 1), x)
        ppl.observe("y", dist.Normal(read(x, returned), 1), np.ones(2))

    with pytest.raises(ppl.Error, match=message):
        prepare(model, {"x": [1, NAN]})


def wet_grass(test):
    def model(rain, wet):
        p = ppl.sample("p", dist.Beta(1, 1))
        ppl.observe("rain", dist.Bernoulli(p), rain)
        ppl.observe("wet", dist.Bernoulli(test(rain, p)), wet)

    return model


@pytest.mark.parametrize(
    "test",
    [
        lambda rain, p: jnp.where(rain, 0.9, 0.1),
        lambda rain, p: np.where(rain, 0.9, 0.1),
        lambda rain, p: 0.1 + 0.8 * (rain == 1),
        lambda rain, p: 0.1 + 0.8 * rain.astype(bool),
        lambda rain, p: jnp.where(rain > p, 0.9, 0.1),
        lambda rain, p: jnp.array([0.1, 0.9])[jnp.asarray(rain).astype(int)],
    ],
)
def test_a_missing_argument_is_not_taken_for_true_or_false(test):
    with pytest.raises(ppl.DataError, match="'rain' is nan in row 1"):
        prepare(wet_grass(test), {"rain": [1, NAN], "wet": [1, 0]})
    assert prepare(wet_grass(test), {"rain": [1, NAN], "wet": [1, NAN]}).sites["wet"].has_data


@pytest.mark.parametrize(
    "test",
    [
        lambda rain, p: np.where(np.isnan(rain), p, np.where(rain > 0, 0.9, 0.1)) * 1,
        lambda rain, p: jnp.where(rain != rain, 0.5, jnp.where(rain, 0.9, 0.1)),
        lambda rain, p: 0.1 + 0.8 * (np.nan_to_num(rain) > 0),
    ],
)
def test_a_model_may_deal_with_a_missing_argument_itself(test):
    model = wet_grass(lambda rain, p: test(rain, 0.5))
    assert not prepare(model, {"rain": [1, NAN], "wet": [1, 0]}).gaps


def test_simulation_draws_the_missing_entries_of_evidence():
    def days():
        with ppl.plate("day", 2):
            garden()

    wet = ppl.simulate(ppl.condition(days, {"rain": ["yes", None]}), draws=DRAWS, seed=0)["wet"]
    np.testing.assert_allclose(wet.mean(0), [0.9, 0.34], atol=4.5 * 0.5 / DRAWS**0.5)


def test_a_part_of_the_rows_refuses_missing_values_that_it_cannot_impute():
    with pytest.raises(ppl.StructureError, match="held in parts"):
        prepare_part(regression, bind(regression, DATA))


def test_the_likelihood_has_terms_only_for_what_was_seen():
    def days(rain, wet):
        with ppl.plate("day", len(wet)):
            rain = ppl.observe("rain", dist.Bernoulli(0.3), rain)
            ppl.observe("wet", dist.Bernoulli(jnp.array([0.1, 0.9])[rain]), wet)

    fit = exact.fit(days, {"rain": [1, NAN], "wet": [1, 1]})
    for data in (None, {"rain": [1, NAN], "wet": [1, 1]}):
        terms = fit.log_likelihood(data)
        np.testing.assert_allclose(np.exp(terms["wet"][0, 0]), [0.9, 0.34])
        np.testing.assert_allclose(np.exp(terms["rain"][0, 0]), [0.3, 1])


@pytest.mark.long
def test_every_group_of_the_export_has_the_same_rows():
    data = {"x": [1, NAN, 2, 3], "y": [2, 3, NAN, 6]}
    exported = laplace.fit(simple_regression, data, seed=0).to_arviz(predictive=True)
    for group in ("observed_data", "log_likelihood", "posterior_predictive"):
        assert exported[group]["x_present"].values.tolist() == [0, 2, 3]
        assert exported[group]["y_present"].values.tolist() == [0, 1, 3]


def simple_regression(x, y=None):
    level = ppl.sample("level", dist.Normal(0, 10))
    with ppl.plate("row", len(x)):
        ppl.observe("y", dist.Normal(level + ppl.observe("x", dist.Normal(0, 1), x), 1), y)


@pytest.mark.long
def test_a_fit_with_imputed_values_is_stored_whole(tmp_path):
    fit = exact.fit(simple_regression, {"x": [1, NAN], "y": [2.0, 3.0]})
    fit.save(tmp_path / "fit")
    loaded = ppl.load(tmp_path / "fit", simple_regression)
    assert list(loaded.summary().index) == ["level", "x_missing[1]"]
    np.testing.assert_allclose(loaded.predict(seed=0)["x"], fit.predict(seed=0)["x"])


@pytest.mark.long
def test_missing_counts_are_sampled_as_the_error_advises():
    def model(count, y):
        level = ppl.sample("level", dist.Normal(0, 1))
        ppl.observe("y", dist.Normal(level + ppl.observe("count", dist.Poisson(2), count), 1), y)

    data, counts = {"count": [1, NAN, 3], "y": [1.0, 5.0, 3.0]}, np.arange(40)
    with pytest.raises(ppl.StructureError, match=r"mcmc\.Gibbs"):
        mcmc.fit(model, data, seed=0)
    table = mcmc.fit(model, data, kernel=mcmc.Gibbs(), seed=0).summary("count_missing")
    weights = stats.poisson.pmf(counts, 2) * stats.norm.pdf(5 - counts, 0, (4 / 3) ** 0.5)
    assert abs(table["mean"][0] - np.average(counts, weights=weights)) < 4.5 * table["mcse"][0]
