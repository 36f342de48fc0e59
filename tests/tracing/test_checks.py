"""Ordinary mistakes in models and data. Each gets an error with the site, value and fix."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.tracing.preparation import prepare

pytestmark = pytest.mark.usefixtures("x64")
X, Y = np.array([0.5, 1.0, 1.5, 2.0]), np.array([1.0, 2.0, 2.5, 4.0])
TABLE = np.array([1.0, 2.0])


def replaced(array, row, value):
    return np.where(np.arange(len(array)) == row, value, array)


def scanned(effect, group):
    return jax.lax.scan(lambda _, g: (None, effect[g]), None, group)[1]


LOOKUPS = {
    "index": lambda effect, group: effect[group],
    "take": lambda effect, group: jnp.take(effect, group),
    "take_along_axis": lambda effect, group: jnp.take_along_axis(effect, group, 0),
    "matrix": lambda effect, group: jnp.stack([effect, effect])[np.zeros(len(group), int), group],
    "columns": lambda effect, group: jnp.stack([effect, effect])[:, group][0],
    "vmap": lambda effect, group: jax.vmap(lambda g: effect[g])(group),
    "scan": scanned,
    "scatter": lambda effect, group: jnp.zeros(3).at[group].add(effect[0]).sum(),
}


def grouped(lookup):
    def model(group):
        effect = ppl.sample("effect", dist.Normal(0, 1).expand(3))
        ppl.observe("y", dist.Normal(lookup(effect, group), 1), np.zeros(len(group)))

    return model


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize(
    ("group", "words"),
    [([1, 2, 3, 1], "is 3 in row 2.*size 3.*1-based"), ([0, 1, 2, -1], "is -1 in row 3.*size 3")],
)
def test_an_index_outside_its_axis(lookup, group, words):
    with pytest.raises(ppl.DataError, match=rf"{words}.*\n.*test_checks.py, line"):
        prepare(grouped(LOOKUPS[lookup]), group)
    assert prepare(grouped(LOOKUPS[lookup]), [0, 1, 2, 2]).sites["y"].shape == (4,)


def test_an_index_late_in_a_long_scan():
    with pytest.raises(ppl.DataError, match="is 3 in row 49999"):
        prepare(grouped(scanned), np.r_[np.zeros(49_999, int), 3])


@pytest.mark.parametrize(
    "lookup",
    [
        lambda effect, group: effect[-1],
        lambda effect, group: effect[group % 3],
        lambda effect, group: effect[jnp.asarray(group) % 3],
        lambda effect, group: effect.at[group].get(mode="clip"),
        lambda effect, group: effect.at[group].get(mode="fill", fill_value=0),
        lambda effect, group: jnp.take(effect, group, mode="wrap"),
        lambda effect, group: jnp.interp(group, jnp.arange(3.0), effect),
        lambda effect, group: jnp.roll(effect, jnp.asarray(group)[0])[0],
    ],
)
def test_wrapping_that_is_meant_stays_legal(lookup):
    assert list(prepare(grouped(lookup), [-1, 0, 3, 1]).latents) == ["effect"]


def test_other_ways_to_leave_an_axis():
    with pytest.raises(ppl.DataError, match="is 7, but its axis has size 3"):
        prepare(grouped(lambda effect, group: effect[7]), [0])
    with pytest.raises(ppl.DataError, match=r"holds -1 \(row 1\)"):
        prepare(lambda table, group: table[group], (TABLE, [0, -1]))
    with pytest.raises(ppl.ModelError, match=r"is 2.*size 2.*latent"):
        prepare(lambda table: table[ppl.sample("z", dist.Categorical(np.ones(3) / 3))], TABLE)


def regression(x, y, mask=None):
    slope, noise = ppl.sample("slope", dist.Normal(0, 1)), ppl.sample("noise", dist.HalfNormal(1))
    ppl.observe("y", dist.Normal(slope * x, noise), y, mask=mask)


def design(x, y, mask=None):
    slope, noise = ppl.sample("slope", dist.Normal(0, 1)), ppl.sample("noise", dist.HalfNormal(1))
    ppl.observe("y", dist.Normal(x[:, None] @ slope[None], noise), y, mask=mask)


def stepwise(x, y, mask=None):
    slope, noise = ppl.sample("slope", dist.Normal(0, 1)), ppl.sample("noise", dist.HalfNormal(1))

    def step(_, row):
        return None, ppl.observe("y", dist.Normal(slope * row[0], noise), row[1], mask=row[2])

    ppl.scan(step, None, (x, y, mask))


@pytest.mark.long
@pytest.mark.parametrize("model", [regression, design, stepwise])
@pytest.mark.parametrize("gap", [np.nan, np.inf])
def test_a_gap_in_a_covariate_is_an_error_unless_its_row_is_left_out(model, gap):
    x, keep, values = replaced(X, 2, gap), np.arange(4) != 2, {"slope": 1.5, "noise": 0.7}
    with pytest.raises(ppl.DataError, match=f"'x' is {gap} in row 2"):
        prepare(model, (x, Y))
    expected = jax.value_and_grad(ppl.log_joint(model, (X[keep], Y[keep])))(values)
    with pytest.warns(ppl.DataWarning, match="1 of 4 in 'y', first in row 2") as caught:
        missing = ppl.log_joint(model, (x, replaced(Y, 2, np.nan)))
    assert len(caught) == 1
    for log_joint in (missing, ppl.log_joint(model, (x, Y, keep))):
        found = jax.jit(jax.value_and_grad(log_joint))(values)
        np.testing.assert_allclose(jax.tree.leaves(found), jax.tree.leaves(expected))


def test_a_gap_is_traced_through_centring_and_into_a_factor():
    x = replaced(X, 2, np.nan)
    with pytest.raises(ppl.DataError, match="'x' is nan in row 2"):
        prepare(lambda x, y: regression(x - x.mean(), y), (x, Y))
    with pytest.raises(ppl.DataError, match="'x' is nan in row 2"):
        prepare(lambda x: ppl.factor("f", x * ppl.sample("a", dist.Normal(0, 1))), x)


@pytest.mark.long
def test_a_model_may_impute_a_covariate():
    def model(x, y):
        regression(jnp.where(np.isnan(x), ppl.sample("filler", dist.Normal(0, 1)), x), y)

    values = {"slope": 1.5, "noise": 0.7}
    found = ppl.log_joint(model, (replaced(X, 2, np.nan), Y))({**values, "filler": X[2]})
    np.testing.assert_allclose(
        found, ppl.log_joint(regression, (X, Y))(values) + stats.norm.logpdf(X[2])
    )


@pytest.mark.long
def test_a_partly_missing_vector_gives_its_marginal():
    with pytest.warns(ppl.DataWarning):
        log_joint = ppl.log_joint(
            lambda y: ppl.observe("y", dist.MultivariateNormal(np.zeros(2), np.eye(2)), y),
            [1, np.nan],
        )
    np.testing.assert_allclose(log_joint({}), -1.418939, atol=1e-6)
    with pytest.raises(ppl.DataError, match="partly missing"):
        prepare(lambda y: ppl.observe("y", dist.Dirichlet(np.ones(3)), y), [0.5, np.nan, 0.2])


@pytest.mark.long
@pytest.mark.parametrize(
    ("likelihood", "y", "words"),
    [
        (dist.Poisson, [1, 2.5], "2.5 in row 1.*non-negative integer"),
        (dist.Poisson, [1, -1], "-1 in row 1"),
        (dist.Exponential, [1, -3], "-3 in row 1"),
        (dist.Bernoulli, [1, 2], "2 in row 1.*0 or 1"),
        (lambda p: dist.Binomial(np.array([5, 3]), p), [4, 4], "4 in row 1"),
        (lambda p: dist.Categorical(jnp.stack([p, 1 - p])), [1, 2], "2 in row 1"),
        (lambda p: dist.Normal(p, 1), [0, np.inf], "inf in row 1"),
        (lambda p: dist.Dirichlet(p * np.ones(2)), [[0.5, 0.5], [0.5, 0.7]], "sums to 1.2.*row 1"),
    ],
)
def test_an_observation_outside_the_support(likelihood, y, words):
    def model(y, mask=None):
        ppl.observe("y", likelihood(ppl.sample("p", dist.Beta(1, 1))), y, mask)

    with pytest.raises(ppl.DataError, match=f"'y'.*{words}"):
        prepare(model, {"y": y})
    masked = ppl.log_joint(model, {"y": y, "mask": [True, False]})
    assert np.isfinite(jax.grad(masked)({"p": 0.4})["p"])


def test_a_support_that_moves_is_enforced_by_the_density():
    def model(y):
        ppl.observe("y", dist.Uniform(0, ppl.sample("top", dist.Exponential(1))), y)

    target = ppl.unconstrained(model, [50.0])
    assert np.isfinite(target.log_density([-5.0]))
    (name,) = target.constrain([-5.0])
    assert target.constrain([-5.0])[name] > 50


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda p: dist.Normal(p, -1), "scale is -1, but must be positive"),
        (lambda p: dist.Normal(0, -p), "scale is -0"),
        (lambda p: dist.Normal(p, np.array([1, 0])), "scale is 0 in row 1"),
        (lambda p: dist.Categorical([0.9, 0.9]), "probs.*sums to 1.8"),
        (lambda p: dist.Categorical(jnp.stack([p, p + 1])), "probs"),
        (lambda p: dist.Bernoulli(1.2), "probs is 1.2"),
        (lambda p: dist.Uniform(2, 1), "(low|high)"),
        (lambda p: dist.Truncated(dist.Normal(0, -2), low=0), "base.scale is -2"),
        (lambda p: dist.MultivariateNormal(np.zeros(2), [[1, 2], [2, 1]]), "positive.definite"),
    ],
)
def test_an_invalid_parameter(make, words):
    with pytest.raises(ppl.ModelError, match=f"'x'.*{words}"):
        prepare(lambda: ppl.sample("x", make(ppl.sample("p", dist.Beta(2, 2)))), None)


@pytest.mark.parametrize(
    ("misuse", "mend"),
    [
        (lambda x, z: 1 if x > 0 else 0, "jnp.where"),
        (lambda x, z: max(x, 0), "jnp.maximum"),
        (lambda x, z: np.exp(x), "jnp.exp"),
        (lambda x, z: math.exp(x), "jax.numpy"),
        (lambda x, z: TABLE[z], "jnp.asarray"),
        (lambda x, z: [1.0, 2.0][z], "jnp.asarray"),
        (lambda x, z: jnp.ones(3) * x + jnp.ones(2), r"\(3,\), \(2,\)"),
        (lambda x, z: jnp.ones(3)[np.ones(2)], "astype"),
        (lambda x, z: jnp.ones(3)[ppl.Groups(["a"])], "codes"),
        (lambda x, z: x * ppl.Groups(["1.5", "n/a"]), "'n/a' \\(row 1\\)"),
        (lambda x, z: ppl.constant("c", x), "deterministic"),
        (lambda x, z: ppl.sample("w", dist.Normal), "such as dist.Normal"),
        (lambda x, z: ppl.param("w", -1.0, dist.constraints.positive), "-1, but must be positive"),
    ],
)
def test_misuse_gets_one_short_error_at_the_users_line(misuse, mend):
    def model():
        misuse(ppl.sample("x", dist.Normal(0, 1)), ppl.sample("z", dist.Bernoulli(0.5)))

    with pytest.raises(ppl.ModelError, match=mend) as caught:
        prepare(model, None)
    assert "lambda x, z" in str(caught.value).splitlines()[-1]
    assert len(str(caught.value)) < 500 and len(caught.traceback) < 12


def test_the_users_own_errors_pass_through():
    with pytest.raises(KeyError, match="mine"):
        prepare(lambda: {}["mine"], None)


@pytest.mark.parametrize("data", [([], []), (X, Y * np.nan)])
def test_no_rows(data):
    with pytest.raises(ppl.DataError, match="no rows"):
        prepare(regression, data)


def test_an_observation_of_none():
    with pytest.raises(ppl.DataError, match=r"'y'.*None"):
        prepare(regression, (X, None))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("log", [np.log, jnp.log])
def test_nan_made_by_the_model_is_not_taken_for_missing(log):
    with pytest.raises(ppl.DataError, match=r"nan in row 1.*log of a negative"):
        prepare(lambda x, y: regression(x, log(y)), (X, replaced(Y, 1, -1)))


def test_labels_that_differ_by_spaces():
    def model(county):
        with ppl.plate("county", county.levels):
            ppl.sample("level", dist.Normal(0, 1))

    with pytest.warns(ppl.DataWarning, match="'Cook' and 'Cook '"):
        prepare(model, ["Cook", "Cook ", "Anoka"])


@pytest.mark.parametrize("x", [1e9 + X, np.arange(4) + 1_700_000_000_000])
def test_a_cast_that_loses_data_warns(x):
    with jax.enable_x64(False), pytest.warns(ppl.DataWarning, match="'x'.*32 bits"):
        ppl.log_joint(regression, (x, Y))


def test_the_checks_never_build_a_table_of_tokens_by_vocabulary():
    def topics(word):
        phi = ppl.sample("phi", dist.Dirichlet(np.ones(100_000)).expand(2))
        with ppl.plate("token", len(word)):
            z = ppl.sample("z", dist.Bernoulli(0.5))
            ppl.observe("word", dist.Categorical(phi[z]), word)

    assert prepare(topics, np.zeros(500_000, int)).sites["z"].finite  # 400 GB, if they did


def test_a_table_of_groups_in_another_order_than_their_levels():
    def schools(labels):
        def model(school, y):
            with ppl.plate("school", labels(school)):
                ppl.observe("y", dist.Normal(ppl.sample("effect", dist.Normal(0, 1)), 1), y)

        return model

    data = {"school": ["c", "a", "b"], "y": [20.0, 0.0, 10.0]}
    with pytest.raises(ppl.DataError, match=r"list\(school\)"):
        prepare(schools(lambda school: school.levels), data)
    assert prepare(schools(list), data).plates["school"].labels == ("c", "a", "b")
