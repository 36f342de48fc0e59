import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl import effects
from ppl.effects import seed, trace

pytestmark = pytest.mark.usefixtures("x64")


def chain(y=None):
    a = ppl.sample("a", dist.Normal(0, 1))
    b = ppl.sample("b", dist.Normal(a, 2))
    return ppl.observe("y", dist.Normal(ppl.deterministic("twice", 2 * b), 3), y)


def test_a_trace_holds_values_distributions_and_terms():
    run = trace(effects.substitute(chain, {"a": 0.5, "b": 1.0}))(4.0)
    assert list(run) == ["a", "b", "twice", "y"]
    assert run["twice"].value == 2 and run["y"].distribution.loc == 2 and run.result == 4
    expected = stats.norm.logpdf([0.5, 1, 4], [0, 0.5, 2], [1, 2, 3])
    np.testing.assert_allclose([run[name].log_prob for name in "aby"], expected)
    np.testing.assert_allclose(run.log_joint(), expected.sum())


def test_a_draw_depends_on_the_seed_and_the_name_alone():
    def longer():
        ppl.sample("new", dist.Normal(0, 1))
        chain()

    a = trace(seed(chain, 1))()["a"].value
    assert a == trace(seed(longer, 1))()["a"].value == seed(trace(chain), 1)()["a"].value
    assert a == trace(seed(chain, jax.random.key(1)))()["a"].value
    assert a != trace(seed(chain, 2))()["a"].value != trace(seed(longer, 2))()["new"].value


@pytest.mark.long
def test_seed_works_under_jit_and_vmap():
    draws = jax.jit(jax.vmap(lambda key: seed(chain, key)()))(
        jax.random.split(jax.random.key(0), 4000)
    )
    assert stats.kstest(draws, stats.norm(0, np.sqrt(4 * 5 + 9)).cdf).pvalue > 1e-3


def test_condition_keeps_the_term_and_do_drops_it():
    values = {"a": 0.5}
    conditioned = ppl.log_joint(ppl.condition(chain, {"b": 1.0}), {"y": 4.0})(values)
    intervened = ppl.log_joint(ppl.do(chain, {"b": 1.0}), {"y": 4.0})(values)
    np.testing.assert_allclose(conditioned - intervened, stats.norm.logpdf(1, 0.5, 2))


@pytest.mark.long
@pytest.mark.parametrize("fix", [ppl.condition, ppl.do])
def test_fixed_sites_stay_fixed_in_simulate(fix):
    draws = ppl.simulate(fix(chain, {"b": 5.0}), {"y": 0.0}, draws=2000, seed=0)
    assert (draws["b"] == 5).all()
    assert abs(draws["y"].mean() - 10) < 4 * 3 / np.sqrt(2000)


@pytest.mark.parametrize(
    "handler", [ppl.condition, ppl.do, effects.substitute, effects.block, effects.noncentre]
)
def test_a_misspelt_name_gets_the_nearest(handler):
    with pytest.raises(ppl.ModelError, match=r"'twicee'.*Did you mean 'twice'"):
        seed(handler(chain, {"twicee": 1.0}), 0)()


def test_a_deterministic_site_cannot_be_conditioned():
    with pytest.raises(ppl.ModelError, match="deterministic site"):
        seed(ppl.condition(chain, {"twice": 1.0}), 0)()


def test_states_can_be_named():
    def model():
        return ppl.sample("wet", dist.Categorical([0.3, 0.7], states=("True", "False")))

    assert ppl.condition(model, {"wet": "False"})() == 1
    assert ppl.do(model, {"wet": True})() == 0
    with pytest.raises(ppl.DataError, match="Did you mean 'False'"):
        ppl.condition(model, {"wet": "Flase"})()


def test_replay_takes_latents_but_not_observations():
    first = trace(seed(chain, 0))()
    second = trace(seed(effects.replay(chain, first), 1))()
    assert second["b"].value == first["b"].value and second["y"].value != first["y"].value


def test_block_hides_sites_from_all_but_seed():
    whole = trace(seed(chain, 0))()
    part = trace(seed(effects.block(chain, ["a"]), 0))()
    assert list(part) == ["b", "twice", "y"] and part["b"].value == whole["b"].value
    assert not trace(seed(effects.block(chain), 0))()


def test_mask_and_scale_weigh_terms():
    def rows():
        with ppl.plate("row", 3):
            ppl.observe("y", dist.Exponential(1), np.array([1.0, 2.0, 4.0]))
            ppl.factor("bonus", 1.0)

    run = trace(effects.scale(effects.mask(rows, np.array([True, False, True])), 0.5))()
    np.testing.assert_allclose(run["y"].log_prob, [-0.5, 0, -2])
    np.testing.assert_allclose(run["bonus"].log_prob, [0.5, 0, 0.5])


def test_scope_lets_a_model_be_called_twice():
    def both():
        effects.scope(chain, "left")()
        effects.scope(chain, "right")()

    run = trace(seed(both, 0))()
    assert run["left/a"].value != run["right/a"].value


@pytest.mark.parametrize("wrap", [lambda f: seed(f, 0), lambda f: lambda: ppl.log_joint(f, (1.0,))])
def test_a_duplicate_name_is_an_error(wrap):
    def twice(y=None):
        chain(y)
        chain(y)

    with pytest.raises(ppl.ModelError, match=r"'a'.*used twice"):
        wrap(twice)()


@pytest.mark.long
@pytest.mark.parametrize(
    "prior",
    [
        dist.Normal(1.0, 2.0),
        dist.StudentT(4, 1.0, 2.0),
        dist.LogNormal(1.0, 0.5),
        dist.Normal(np.ones(2), 2.0).independent(1),
        dist.MultivariateNormal(np.ones(2), np.array([[2.0, 1.0], [1.0, 3.0]])),
    ],
    ids=repr,
)
def test_noncentre_is_a_change_of_variables(prior):
    model = effects.noncentre(lambda: ppl.sample("x", prior), ["x"])

    def run(raw):
        return trace(effects.substitute(model, {"x_raw": raw.reshape(prior.shape())}))()

    raw = jnp.full(int(np.prod(prior.shape())), 0.3)
    jacobian = jax.jacobian(lambda raw: run(raw)["x"].value.ravel())(raw)
    expected = prior.log_prob(run(raw)["x"].value) + np.linalg.slogdet(jacobian)[1]
    np.testing.assert_allclose(run(raw).log_joint(), expected)


def test_a_users_handler_changes_the_density():
    class Temper(effects.Handler):
        def handle(self, request, forward):
            return forward(request.replace(scale=0.5) if request.kind == "observe" else request)

    values = {"a": 0.5, "b": 1.0}
    change = ppl.log_joint(Temper(chain), {"y": 4.0})(values) - ppl.log_joint(chain, (4.0,))(values)
    np.testing.assert_allclose(change, -0.5 * stats.norm.logpdf(4, 2, 3))


def test_a_site_with_no_seed_says_what_to_do():
    with pytest.raises(ppl.ModelError, match=r"'a'.*no seed(.|\n)*test_handlers.py"):
        chain()


def test_threads_keep_separate_traces():
    barrier, names = threading.Barrier(2, timeout=30), {}

    def model(prefix):
        for number in range(3):
            barrier.wait()
            ppl.factor(f"{prefix}{number}", 0.0)

    def record(prefix):
        names[prefix] = list(trace(model)(prefix))

    threads = [threading.Thread(target=record, args=(prefix,)) for prefix in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert names == {"a": ["a0", "a1", "a2"], "b": ["b0", "b1", "b2"]}


def test_numbers_in_a_params_containers_become_floating_arrays():
    value = ppl.param("w", {"a": 1.0, "b": [np.ones(2), 2.0], "depth": 3})
    assert value["a"].dtype == value["b"][1].dtype == float and value["depth"] == 3
    assert ppl.param("v", [1, 2]).dtype == ppl.param("u", 1).dtype == float


def test_noncentre_keeps_the_density_of_a_markov_chain():
    scales, drifts = np.array([0.5, 2.0]), np.arange(3.0)

    def model():
        def step(x, drift):
            return dist.StudentT(4, 0.8 * x + drift, scales)

        ppl.sample("x", dist.MarkovChain(dist.Normal(1, 3), step, 4, drifts).expand((3, 2)))

    raw = np.random.default_rng(0).normal(size=(3, 2, 4))
    run = effects.trace(effects.substitute(effects.noncentre(model, ["x"]), {"x_raw": raw}))()
    centred = effects.trace(effects.substitute(model, {"x": run["x"].value}))()
    jacobian = np.log(3) + 3 * np.log(scales)
    np.testing.assert_allclose(run["x_raw"].log_prob - jacobian, centred["x"].log_prob)


def test_noncentre_refuses_a_chain_whose_innovations_depend_on_the_state():
    def model():
        ppl.sample("x", dist.MarkovChain(dist.Normal(0, 1), lambda x: dist.StudentT(2 + x**2), 3))

    with pytest.raises(ppl.ModelError, match=r"'x'.*degrees of freedom"):
        effects.seed(effects.noncentre(model, ["x"]), 0)()
