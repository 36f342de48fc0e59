"""A Gibbs run as a user meets it: options, storage, interruptions and mistakes."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ppl
from ppl import distributions as dist
from ppl.inference import mcmc
from ppl.inference.mcmc.gibbs import warmup
from ppl.inference.mcmc.gibbs.run import GibbsRun
from tests.inference.mcmc.gibbs.checks import run

RNG = np.random.default_rng(0)
Y = np.repeat([-4.0, 0.0, 4.0], 40) + RNG.normal(size=120)


def mixture(y):
    spread = ppl.sample("spread", dist.HalfCauchy(1))
    with ppl.plate("component", 3):
        centre = ppl.sample("centre", dist.Normal(0, 5))
    with ppl.plate("row", len(y)):
        z = ppl.sample("z", dist.Categorical(np.ones(3) / 3))
        ppl.observe("y", dist.Normal(ppl.deterministic("fitted", centre[z]), spread), y)


def assert_same(first, second):
    for name in first.draws:
        np.testing.assert_array_equal(first.draws[name], second.draws[name])
        np.testing.assert_array_equal(first.mean(name), second.mean(name))


@pytest.fixture(scope="module")
def whole():
    return mcmc.fit(mixture, Y, kernel=mcmc.Gibbs(), seed=1)


@pytest.mark.long
class TestOneMixture:
    def test_chains_share_their_labels(self, whole):
        assert whole.converged
        np.testing.assert_allclose(np.sort(whole.mean("centre")), [-4, 0, 4], atol=0.4)
        fitted = np.take_along_axis(whole.draws["centre"], whole.draws["z"], -1)
        np.testing.assert_array_equal(whole.draws["fitted"], fitted)

    def test_fitted_rows_keep_their_components_and_new_rows_are_assigned(self, whole):
        predicted = whole.predict(draws=400, seed=0)["y"].mean(0)
        np.testing.assert_allclose(predicted, whole.mean("fitted"), atol=4.5 * 2.3 / 20)
        assert np.corrcoef(predicted, Y)[0, 1] > 0.9
        z = whole.sample(50, data=np.array([-5.0, 5.0]), seed=0)["z"]
        assert (z == whole.mean("centre").argsort()[[0, 2]]).all()

    def test_other_data_of_the_same_shape_compile_nothing(self, whole, caplog):
        with jax.log_compiles():
            other = run(mixture, 1.1 * Y[::-1] + 0.3, draws=10)
        assert not [record for record in caplog.records if "ompil" in record.message]
        assert np.ptp(other.draws["centre"], axis=-1).min() > 7

    def test_large_sites_keep_running_summaries_of_all_their_draws(self, whole, tmp_path):
        fit = mcmc.fit(mixture, Y, kernel=mcmc.Gibbs(memory=1e6), seed=1)
        fit.save(tmp_path / "fit")
        for thinned in (fit, ppl.load(tmp_path / "fit", mixture)):
            assert sum(x.nbytes for x in thinned.draws.values()) < 1.02e6
            np.testing.assert_array_equal(thinned.draws["centre"], whole.draws["centre"])
            np.testing.assert_array_equal(thinned.draws["z"], whole.draws["z"][:, ::9])
            np.testing.assert_allclose(thinned.probs("z"), whole.probs("z"))
            for name in ("fitted", "centre"):
                np.testing.assert_allclose(thinned.mean(name), whole.mean(name))
                np.testing.assert_allclose(thinned.sd(name), whole.sd(name))
        draws = fit.sample(50, seed=0)
        np.testing.assert_array_equal(
            draws["fitted"], np.take_along_axis(draws["centre"], draws["z"], 1)
        )
        assert fit.predict(draws=5)["y"].shape == (5, 120)
        assert "z[0]" in str(fit)

    def test_thinning_keeps_every_nth_draw(self):
        every, third = run(mixture, Y, draws=30), run(mixture, Y, draws=10, thin=3)
        np.testing.assert_array_equal(third.draws["centre"], every.draws["centre"][:, 2::3])

    @pytest.mark.parametrize("stop", [70, 300])
    def test_an_interrupted_run_resumes_to_the_same_draws(self, stop, tmp_path, monkeypatch):
        options = {
            "draws": 400,
            "warmup": 120,
            "chains": 2,
            "seed": 3,
            "checkpoint": tmp_path / "run",
        }
        advance = GibbsRun.advance

        def interrupted(self, most):
            advance(self, min(most, 7))
            if self.step >= stop:
                signal.raise_signal(signal.SIGINT)

        with monkeypatch.context() as patch:
            patch.setattr(GibbsRun, "advance", interrupted)
            with pytest.warns(ppl.ConvergenceWarning, match="interrupted"):
                partial = mcmc.fit(mixture, Y, kernel=mcmc.Gibbs(memory=2e5), **options)
        assert not partial.converged
        assert partial.draws["centre"].shape[1] < 400
        resumed = run(mixture, Y, memory=2e5, **options)
        assert_same(resumed, run(mixture, Y, memory=2e5, **{**options, "checkpoint": None}))

    def test_init_decides_the_labels(self):
        fit = run(mixture, Y, draws=20, warmup=0, init={"centre": [4.0, -4.0, 0.0], "spread": 1.0})
        np.testing.assert_allclose(fit.mean("centre"), [4, -4, 0], atol=0.5)

    def test_label_switching_is_undone_or_else_named(self, monkeypatch):
        options = {"kernel": mcmc.Gibbs(), "seed": 1, "init": {"spread": 1.0}}  # random centres
        assert mcmc.fit(mixture, Y, **options).diagnostics["relabelled_chains"]
        monkeypatch.setattr(warmup, "matched", lambda sweeper, values, model: values)
        with pytest.warns(ppl.ConvergenceWarning, match="label switching.*'centre'"):
            mcmc.fit(mixture, Y, **options)


def small():
    rate = ppl.sample("rate", dist.Gamma(2, 1))
    ppl.sample("count", dist.Poisson(rate))


def count_given_rate(key, values, data):
    return {"count": jax.random.poisson(key, values["rate"])}


def test_a_conditional_gets_the_data_and_float32_is_kept():
    def model(y):
        ppl.observe("y", dist.Normal(ppl.sample("x", dist.Flat()), 1), y)

    def conditional(key, values, data):
        return {"x": data["y"].mean() + jax.random.normal(key) / np.sqrt(len(data["y"]))}

    fit = run(model, Y, blocks={("x",): conditional}, dtype="float32")
    assert fit.draws["x"].dtype == np.float32
    np.testing.assert_allclose([fit.mean("x"), fit.sd("x")], [Y.mean(), 120**-0.5], atol=0.005)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blocks": {"rat": mcmc.NUTS()}}, "Did you mean 'rate'"),
        ({"collapse": ["rat"]}, "Did you mean 'rate'"),
        ({"blocks": {"rate": mcmc.NUTS}}, "with the parentheses"),
        ({"blocks": {"count": mcmc.NUTS()}}, "discrete site 'count'"),
        ({"blocks": {"rate": mcmc.NUTS(), ("rate", "count"): mcmc.HMC()}}, "named twice"),
        ({"blocks": [("rate",)]}, "must map"),
        ({"memory": 0}, "positive number of bytes"),
        ({"blocks": {"rate": count_given_rate}}, r"just these sites, but gives \['count'\]"),
        ({"blocks": {"rate": lambda *_: {"rate": jnp.ones(2)}}}, r"shape \(2,\)"),
        ({"blocks": {"count": lambda *_: {"count": 1.5}}}, "'count' is discrete"),
    ],
)
def test_mistakes_in_the_options_are_named(options, message):
    with pytest.raises(ppl.ModelError, match=message):
        run(small, **options)


@pytest.mark.long
def test_a_conditional_that_leaves_the_support_is_named():
    blocks = {
        "rate": lambda key, *_: {"rate": -1 - jax.random.uniform(key)},
        "count": count_given_rate,
    }
    with pytest.raises(ppl.InferenceError, match="'rate', which is updated by your conditional"):
        run(small, blocks=blocks)


def test_impossible_evidence_is_named():
    def model():
        z = ppl.sample("z", dist.Bernoulli(0.5))
        ppl.observe("yes", dist.Bernoulli(1.0 * z), 1)
        ppl.observe("no", dist.Bernoulli(1.0 * z), 0)

    with pytest.raises(ppl.InferenceError, match=r"Site '(yes|no)' has the log density"):
        run(model)
