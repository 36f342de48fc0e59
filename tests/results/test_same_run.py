"""A checkpoint resumes only the run that wrote it, however late or rarely two runs differ."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ppl
from ppl import distributions as dist
from ppl.inference import mcmc, optimize, svi, vbem
from ppl.results.checkpoint import Checkpoint
from ppl.runtime.jaxpr.digests import digest
from ppl.runtime.precision import precision
from ppl.tracing.data import parts
from ppl.tracing.preparation import prepare
from ppl.tracing.unknowns import site_digests

pytestmark = pytest.mark.filterwarnings("ignore::ppl.ConvergenceWarning")
Y = {"y": np.array([19.0, 21.0])}


def with_mean(function):
    def model(y):
        ppl.observe("y", dist.Normal(function(ppl.sample("mu", dist.Normal(0, 100))), 1), y)

    return model


def simulated(knot):
    def model(y):
        def simulate(key, mu):
            return np.random.default_rng(key).normal(min(float(mu), knot), 1, 2)

        ppl.observe("y", dist.Simulator(simulate, ppl.sample("mu", dist.Normal(0, 1))), y)

    return model


FAR_KNOTS = [
    lambda k: with_mean(lambda mu: jnp.minimum(mu, k)),
    lambda k: with_mean(lambda mu: jax.lax.cond(mu > 15, lambda: mu + k, lambda: mu)),
    lambda k: with_mean(lambda mu: jax.lax.fori_loop(0, 3, lambda _, x: jnp.minimum(x, k), mu)),
    lambda k: with_mean(lambda mu: jax.lax.while_loop(lambda x: x > k, lambda x: x / 2, mu)),
    simulated,
]
PLAIN = with_mean(lambda mu: mu)


def digests_of_models(knot):
    with precision(None):
        problems = [prepare(make(knot), Y, needs_density=False) for make in FAR_KNOTS]
        found = [site_digests(problem)["y"] for problem in problems]
    return [*found, digest(optax.adamw(optax.linear_schedule(0.1, 0.0, 10, int(knot))))]


def test_a_distant_knot_changes_the_digest():
    assert digests_of_models(18.0) == digests_of_models(18.0)
    assert set(digests_of_models(18.0)).isdisjoint(digests_of_models(19.0))


@pytest.mark.long
def test_digests_are_the_same_in_another_process():
    code = f"import runpy; print(runpy.run_path({__file__!r})['digests_of_models'](18.0))"
    found = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert found.strip() == str(digests_of_models(18.0))


def _model(knot, path):
    return optimize.fit(FAR_KNOTS[0](knot), Y, checkpoint=path)


def _proposal(knot, path):
    kernel = mcmc.MetropolisHastings(lambda v: {"mu": dist.Normal(jnp.minimum(v["mu"], knot), 1)})
    return mcmc.fit(PLAIN, Y, kernel=kernel, chains=1, draws=10, warmup=10, checkpoint=path)


def _conditional(knot, path):
    kernel = mcmc.Gibbs(blocks={"mu": lambda key, *_: {"mu": knot + jax.random.normal(key)}})
    return mcmc.fit(PLAIN, Y, kernel=kernel, chains=1, draws=10, warmup=10, checkpoint=path)


def _guide(knot):
    def guide(y):
        location = ppl.param("location", np.random.default_rng().normal())
        ppl.sample("mu", dist.Normal(jnp.minimum(location, knot), 1))

    return guide


def _written_guide(knot, path):
    return svi.fit(PLAIN, _guide(knot), Y, optimizer=optax.sgd(0.1), steps=20, checkpoint=path)


def _schedule(knot, path):
    optimizer = optax.adam(optax.piecewise_constant_schedule(0.1, {int(knot): 0.01}))
    return svi.fit(PLAIN, _guide(30.0), Y, optimizer=optimizer, steps=20, checkpoint=path)


def _last_row(value, path):
    def model(y):
        mu = ppl.sample("mu", dist.Normal(0, 100))
        with ppl.plate("row", len(y)):
            ppl.observe("y", dist.Normal(mu, 1), y)

    y = np.append(np.random.default_rng(0).normal(size=383), value)
    return vbem.fit(model, ppl.Stream([{"y": y}], size=384), checkpoint=path)


@pytest.mark.long
@pytest.mark.parametrize(
    "run", [_model, _proposal, _conditional, _written_guide, _schedule, _last_row]
)
def test_only_the_same_code_and_rows_resume(run, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_ROWS", 128)
    first = run(18.0, tmp_path / "run")
    assert run(18.0, tmp_path / "run").mean("mu") == first.mean("mu")
    with pytest.raises(ppl.DataError, match="Cannot resume"):
        run(19.0, tmp_path / "run")


def test_without_a_path_nothing_is_traced():
    problem = prepare(PLAIN, Y)
    object.__setattr__(problem, "model", None)
    assert Checkpoint(None, problem, method="any", settings={"guide": problem}, seed=1).seed == 1


def test_a_saved_fit_refuses_a_model_that_differs_only_near_its_posterior(tmp_path):
    optimize.fit(FAR_KNOTS[0](50.0), Y, seed=0).save(tmp_path / "fit")
    ppl.load(tmp_path / "fit", FAR_KNOTS[0](50.0))
    with pytest.raises(ppl.ModelError, match="log density of 'y' has changed"):
        ppl.load(tmp_path / "fit", FAR_KNOTS[0](15.0))
