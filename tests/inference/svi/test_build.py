"""`svi.build`. Each test of other data builds on an example whose answer is far from theirs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special, stats

import ppl
from ppl import distributions as dist
from ppl.inference import guides, svi
from ppl.inference.svi.noise import Minibatches
from ppl.tracing.preparation import prepare
from tests.inference.svi import models

KEY, STEPS = jax.random.key(0), 1500


def build(model, guide, data, **options):
    adam = optax.adam(optax.cosine_decay_schedule(0.1, STEPS), b2=0.99)
    return svi.build(model, guide, data, optimizer=adam, **options)


def train(loop, data=None, key=KEY, steps=STEPS):
    def step(state, key):
        return loop.step(state, key, data)

    return jax.lax.scan(step, loop.init(key, data), jax.random.split(key, steps))


def train_traced(loop, data, steps=STEPS):
    return jax.jit(lambda data: train(loop, data, steps=steps))(data)


def level(y):
    ppl.observe("y", dist.Normal(ppl.sample("mean", dist.Normal(0, 2)), 1), y)


def level_guide(y):
    scale = ppl.param("scale", 1.0, models.positive)
    ppl.sample("mean", dist.Normal(ppl.param("loc", 0.0), scale))


def level_truth(y):
    precision = np.sum(~np.isnan(y), axis=-1) + 1 / 4
    return np.nansum(y, axis=-1) / precision, precision**-0.5


@pytest.mark.parametrize(
    "guide, prefix",
    [(level_guide, ""), pytest.param(guides.MeanField(), "guide.", marks=pytest.mark.long)],
)
def test_a_thousand_data_sets_of_unequal_lengths_in_one_call(guide, prefix):
    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(0, 2, (1000, 1)), 1, (1000, 10))
    y[np.arange(10) >= rng.integers(2, 11, (1000, 1))] = np.nan
    loop = build(level, guide, {"y": np.zeros(10)})
    fit_all = jax.jit(jax.vmap(lambda y, key: train(loop, {"y": y}, key)))
    states, elbos = fit_all(y, jax.random.split(KEY, 1000))
    params, (mean, sd) = loop.params(states), level_truth(y)
    assert params[prefix + "loc"].dtype == elbos.dtype == np.float32
    np.testing.assert_array_less(np.abs(params[prefix + "loc"].ravel() - mean), 0.01 * sd)
    np.testing.assert_allclose(params[prefix + "scale"].ravel(), sd, rtol=0.01)

    with pytest.warns(ppl.DataWarning, match="Missing values"):
        fit = loop.result(jax.tree.map(lambda x: x[3], states), seed=0)
    seen = y[3][~np.isnan(y[3])]
    evidence = stats.multivariate_normal(cov=np.eye(len(seen)) + 4).logpdf(seen)
    assert fit.converged and fit.diagnostics["check_passed"] and fit.diagnostics["steps"] == STEPS
    assert (fit.mean("mean"), fit.sd("mean")) == pytest.approx((mean[3], sd[3]), abs=0.01)
    assert (fit.log_evidence, elbos[3, -1]) == pytest.approx((evidence, evidence), abs=0.01)
    with pytest.raises(ppl.ModelError, match="takes one state"):
        loop.result(states)


EXAMPLE, OTHER = models.regression_data(1), models.regression_data(2)
OTHER["y"] = -OTHER["y"]
MEAN, PRECISION, EVIDENCE = models.regression_truth(**OTHER)
SD = np.diag(np.linalg.inv(PRECISION)) ** 0.5


@pytest.mark.long
@pytest.mark.parametrize(
    "guide, objective, batch",
    [
        (guides.FullRank(), None, None),
        (guides.LowRank(2), svi.ELBO(4), None),
        (models.Cholesky(), svi.IWAE(3), None),
        (guides.FullRank(), svi.ELBO(2), 30),
    ],
)
def test_automatic_guides_on_other_data(guide, objective, batch, x64):
    loop = build(models.regression, guide, EXAMPLE | {"batch": batch}, objective=objective)
    fit = loop.result(train_traced(loop, OTHER)[0], seed=0)
    assert fit.converged and fit.dtype == "float64"
    np.testing.assert_allclose(fit.mean("beta"), MEAN, atol=0.15 * SD.min())
    np.testing.assert_allclose(fit.sd("beta"), SD, rtol=0.1)
    assert fit.log_evidence == pytest.approx(EVIDENCE, abs=0.05)


@pytest.mark.long
def test_a_flow_on_other_data():
    adam = optax.adam(optax.cosine_decay_schedule(0.02, STEPS))
    loop = svi.build(level, guides.Flow(), {"y": np.zeros(3)}, optimizer=adam)
    fit = loop.result(train_traced(loop, {"y": np.full(3, 2.0)})[0], seed=0)
    truth = level_truth(np.full(3, 2.0))
    assert (fit.mean("mean"), fit.sd("mean")) == pytest.approx(truth, abs=0.03)


def test_a_point_and_the_params_and_constants_of_a_model():
    def model(y):
        centre = ppl.constant("centre", np.mean(y))
        spread = ppl.param("spread", np.std(y) / 2, models.positive)
        ppl.observe("y", dist.Normal(centre + ppl.sample("shift", dist.Flat()), spread), y)

    loop, y = build(model, guides.Point(), {"y": np.arange(4.0)}), np.array([50.0, 54, 58, 66])
    assert loop.params(loop.init(KEY, {"y": y}))["spread"] == pytest.approx(y.std() / 2)
    params = loop.params(train_traced(loop, {"y": y})[0])
    assert (params["spread"], params["guide.loc"][0]) == pytest.approx((y.std(), 0), abs=0.01)


def beta_guide(y):
    a, b = ppl.param("shape", np.full(2, 5.0), models.positive)
    ppl.sample("weight", dist.Beta(a, b))


@pytest.mark.long
@pytest.mark.parametrize("guide", [guides.MeanField(), beta_guide])
def test_finite_latents_are_summed_out_for_each_data_set(guide):
    loop = build(models.mixture, guide, {"y": np.full(20, -10.0)}, objective=svi.ELBO(2))
    for ones in (15, 8):
        y = np.repeat([10.0, -10.0], [ones, 20 - ones])
        params = loop.params(train(loop, {"y": y})[0])
        if "shape" in params:
            mean = params["shape"][0] / params["shape"].sum()
        else:
            loc, scale = float(params["guide.loc"][0]), float(params["guide.scale"][0])
            mean = stats.norm(loc, scale).expect(special.expit)
        assert mean == pytest.approx((ones + 2) / 24, abs=0.01)


def coins(y, which):
    z = ppl.sample("z", dist.Bernoulli(0.5).expand(3))
    ppl.observe("y", dist.Normal(z[which], 1), y)


def coins_guide(y, which):
    ppl.sample("z", dist.Bernoulli(logits=ppl.param("logits", np.zeros(3))))


@pytest.mark.long
def test_a_discrete_guide_does_not_assume_the_examples_indices():
    y, which = np.array([2.0, -1.0, 0.5]), np.array([1, 2, 0])
    loop = build(coins, coins_guide, {"y": y, "which": np.arange(3)})
    logits = loop.params(train_traced(loop, {"which": which})[0])["logits"]
    np.testing.assert_allclose(logits[which], y - 0.5, atol=0.15)


@pytest.mark.long
@pytest.mark.parametrize("objective", [svi.ELBO(2), svi.IWAE(2)])
def test_an_amortised_guide_on_minibatches_of_other_data(objective):
    def model(y):
        with ppl.plate("row", len(y), batch_size=8) as rows:
            ppl.observe("y", dist.Normal(ppl.sample("z", dist.Normal(0, 1)), 1), y[rows])

    def guide(y):
        with ppl.plate("row", len(y), batch_size=8) as rows:
            scale = ppl.param("scale", 1.0, models.positive)
            ppl.sample("z", dist.Normal(ppl.param("share", 0.0) * y[rows], scale))

    loop, y = build(model, guide, {"y": np.zeros(30)}, objective=objective), np.linspace(-2, 3, 30)
    fit = loop.result(train_traced(loop, {"y": y})[0], seed=0)
    np.testing.assert_allclose(fit.mean("z"), y / 2, atol=0.02)
    np.testing.assert_allclose(fit.sd("z"), 0.5**0.5, rtol=0.02)


@pytest.mark.long
def test_minibatches_take_all_rows_equally_often_and_none_twice():
    minibatches = Minibatches(0, prepare(models.noisy_rows, {"y": np.zeros(7), "batch": 3}))
    rows = np.asarray(jax.vmap(minibatches.from_key)(jax.random.split(KEY, 7000))["row"])
    assert np.diff(np.sort(rows)).all()
    assert np.abs(np.bincount(rows.ravel()) - 3000).max() < 4 * np.sqrt(3000 * 4 / 7)


@pytest.mark.long
def test_a_python_loop_and_the_data_that_a_state_keeps():
    loop, y = build(level, level_guide, {"y": np.zeros(3)}), np.array([3.0, 4.0, 5.0])
    keeps, forgets = loop.init(KEY, {"y": y}), loop.init(jax.random.PRNGKey(0))
    for key in jax.random.split(KEY, 3):
        keeps, forgets = loop.step(keeps, key)[0], loop.step(forgets, key, {"y": list(y)})[0]
    assert loop.params(keeps)["loc"] == loop.params(forgets)["loc"] > 0
    for wrong in (None, {"y": y[::-1]}):
        with pytest.raises(ppl.DataError, match=r"other data.*result\(state, data\)"):
            loop.result(forgets, wrong)
    with pytest.warns(ppl.ConvergenceWarning, match="ELBO still rises"):
        assert not loop.result(forgets, {"y": y}, seed=0).converged


def counts(y, group, exposure):
    rate = ppl.sample("rate", dist.Gamma(2, 1).expand(2))
    ppl.observe("y", dist.Poisson(rate[group] * exposure), y)


def chained(x, y, p):
    shift = ppl.sample("shift", dist.Normal(0, 1))
    x = ppl.observe("x", dist.Normal(shift, 1), x)
    ppl.observe("y", dist.Bernoulli(jnp.where(x > 0, 0.9, 0.1)), y)
    ppl.observe("sure", dist.Bernoulli(p), 1)


COUNTS = {"y": np.array([1, 2]), "group": np.array([0, 1]), "exposure": np.ones(2)}
CHAINED = {"x": np.ones(2), "y": np.ones(2), "p": 0.5}


@pytest.mark.filterwarnings("ignore:Missing values")
@pytest.mark.parametrize(
    "model, data, faults",
    [
        (
            counts,
            COUNTS,
            [
                ({"y": np.array([1, -2])}, "observed value is -2"),
                ({"group": np.array([1, 2])}, "An index is 2"),
                ({"group": np.array([0, -1])}, "An index is -1"),
                ({"exposure": np.array([1, np.nan])}, "'exposure' is nan"),
            ],
        ),
        (
            chained,
            CHAINED,
            [({"x": np.array([1, np.nan])}, "'x' has missing values"), ({"p": 1.5}, "is 1.5")],
        ),
    ],
)
def test_invalid_traced_data_give_nan_and_then_an_error(model, data, faults):
    loop = build(model, guides.MeanField(), data)
    step = jax.jit(lambda data: loop.step(loop.init(KEY, data), KEY))
    assert np.isfinite(step(data)[1])
    for change, message in faults:
        state, elbo = step(data | change)
        assert np.isnan(elbo) and np.isnan(loop.params(state)["guide.loc"]).any()
        with pytest.raises(ppl.Error, match=message):
            loop.result(state)


def uniform(y):
    ppl.observe("y", dist.Uniform(0, ppl.sample("top", dist.Exponential(1))), y)


def trials(y):
    heads = ppl.sample("heads", dist.Binomial(y[0], ppl.sample("p", dist.Beta(1, 1))))
    ppl.observe("y", dist.Normal(heads, 1), y[1])


def bounded(y):
    ppl.observe("y", dist.Normal(ppl.param("m", 0.0, dist.constraints.interval(-1, y[0])), 1), y)


@pytest.mark.filterwarnings("ignore:Missing values")
@pytest.mark.parametrize(
    "model, example, message",
    [
        (uniform, {"y": np.ones(2)}, "limit the values of 'top'"),
        (trials, {"y": np.ones(2, int)}, "states of the latent 'heads'"),
        (bounded, {"y": np.ones(2)}, "param 'm' has a constraint"),
        (chained, CHAINED | {"x": np.array([1, np.nan])}, "missing values of 'x'"),
        (lambda y: level(np.log(y)), {"y": np.ones(2)}, "cannot run with 'y' traced"),
        (level, {"y": np.ones(3)}, r"shape \(2,\), but svi.build was given the shape \(3,\)"),
    ],
)
def test_other_data_are_refused_where_the_example_shaped_the_problem(model, example, message):
    loop = build(model, guides.MeanField(), example)
    assert jax.eval_shape(lambda: loop.step(loop.init(KEY, example), KEY, example))[1].shape == ()
    with pytest.raises(ppl.Error, match=message):
        jax.jit(loop.init)(KEY, {"y": np.array([2, 3])})


def test_labels_stay_as_they_are_and_numpy_may_read_what_is_not_traced():
    def model(y, size, group):
        effect = ppl.sample("effect", dist.Normal(0, 1).expand(2))
        ppl.observe("y", dist.Normal(effect[group.codes] + np.log(size), 1), y)

    data = {"y": np.zeros(2), "size": np.ones(2), "group": ["a", "b"]}
    loop, y = build(model, guides.Point(), data), np.array([2.0, -4.0])
    state = train_traced(loop, {"y": y})[0]
    np.testing.assert_allclose(loop.params(state)["guide.loc"], y / 2, atol=1e-3)
    with pytest.raises(ppl.DataError, match="'group' differs"):
        loop.step(state, KEY, {"group": ["b", "a"]})


def test_mistaken_calls():
    loop = build(level, level_guide, {"y": np.zeros(3)})
    with pytest.raises(ppl.ModelError, match="one JAX key"):
        loop.init(0)
    with pytest.raises(ppl.ModelError, match="returns a pair"):
        loop.step((loop.init(KEY), 0.0), KEY)
    with pytest.raises(ppl.DataError, match="cannot be traced"):
        jax.vmap(lambda y: build(level, level_guide, {"y": y}))(np.zeros((2, 3)))


@pytest.mark.filterwarnings("error")
def test_a_state_that_holds_numpy_data_steps_in_float32_without_warnings():
    def model(y):
        ppl.observe("y", dist.Normal(ppl.sample("mean", dist.Normal(0, 2)), 1), y)

    ys, key = np.array([[1.0, 2.0], [3.0, 4.0]]), jax.random.key(0)
    with jax.enable_x64(False):
        loop = svi.build(model, guides.MeanField(), {"y": ys[0]}, optimizer=optax.sgd(0.1))
        states = jax.vmap(lambda y: loop.init(key, {"y": y}))(ys)
        state = jax.tree.map(lambda x: x[1], states)
        assert loop.step(state, key)[1] == loop.step(state, key, {"y": ys[1]})[1]
