"""How each tool is run. Each is imported only in the process that uses it.

A tool is a function of a `Job`. It returns its public call, a function of a seed, and its
configurations by name, the likelier winner first. A configuration is a function that compiles a
timed run, which maps a seed to a `Run`.
"""

import contextlib
import dataclasses
import functools
import tempfile
import time
import warnings
from typing import NamedTuple

CHAINS, DRAWS, PEER_WARMUP = 4, 1000, 1000
PATIENCE = 3


@dataclasses.dataclass
class Job:
    """One tool on one posterior."""

    tool: str
    name: str
    source: str | None  # the path of posteriordb, or of a file with other hard cases
    seeds: tuple[int, int]  # the fewest and the most
    cold: bool  # whether to time a first public call from the start of the process
    compiled: str | None = None  # a folder in which Stan and PyTensor keep what they compile
    moments: str | None = None  # a folder for each run's means and sds
    gradient_share: bool = False  # whether to time ppl's gradient by itself
    chains: int = CHAINS  # these two are for the peers, since ppl runs with its defaults
    draws: int = DRAWS
    patience: float = PATIENCE  # a second configuration's time limit, over the first's time
    earlier: dict = dataclasses.field(default_factory=dict)  # results to go on from


class Run(NamedTuple):
    draws: dict  # of the latents, with shapes (chain, draw, ...)
    gradients: int
    divergences: int
    seconds: float  # of the start, warm-up and sampling
    call_seconds: float  # with all else that the user waits for, once the model is compiled
    warning: str = ""


def load(name, source, language, centred=True):
    from benchmarks import hard, hierarchies, posteriors, suite

    if name in posteriors.NAMES:
        return suite.load(name, source, language)
    if name in hard.NAMES:
        return hard.load(name, source, language)
    return hierarchies.load(name, source, language, centred)


def _is_small(name):
    """Whether the posterior is one of posteriordb's, on which full metrics tend to win."""
    from benchmarks import posteriors

    return name in posteriors.NAMES


def _in_order(name, diagonal, full):
    return full | diagonal if _is_small(name) else diagonal | full


def ppl(job, rewrite=True):
    from benchmarks.languages import ppl_language
    from ppl import ConvergenceWarning
    from ppl.inference import mcmc
    from ppl.tracing.preparation import prepare

    model, data = load(job.name, job.source, ppl_language)

    def public(seed):
        return mcmc.fit(model, data, seed=seed, rewrite=rewrite)

    def timed(seed):
        with warnings.catch_warnings(record=True, action="always") as caught:
            started = time.perf_counter()
            fit = public(seed)
            seconds = time.perf_counter() - started
        draws = {site: fit.draws[site] for site in prepare(model, data).latents}
        keys = "gradient_evaluations", "divergences", "sampling_seconds"
        warning = " ".join(str(x.message) for x in caught if x.category is ConvergenceWarning)
        warning = warning or "It did not converge." * (not fit.converged)
        return Run(draws, *map(fit.diagnostics.get, keys), seconds, warning)

    def warmed_up():
        if not job.cold:
            public(100)
        return timed

    return public, {"": warmed_up}


def _numpyro_model(job, centred=False):
    """JAX peers get their best case: a device for each chain."""
    import numpyro

    numpyro.set_host_device_count(job.chains)
    numpyro.enable_x64()
    from benchmarks.languages import numpyro_language

    return load(job.name, job.source, numpyro_language, centred)


def _compiled_beforehand(chain, chains):
    import jax

    def keys(seed):
        return jax.block_until_ready(jax.random.split(jax.random.key(seed), chains))

    compiled = jax.pmap(chain).lower(keys(0)).compile()

    def timed(seed):
        given, started = keys(seed), time.perf_counter()
        draws, steps, divergent = jax.device_get(compiled(given))
        seconds = time.perf_counter() - started
        return Run(draws, int(steps.sum()), int(divergent.sum()), seconds, seconds)

    return timed


def _constrained_latents(constrain, points):
    import jax

    return {site: x for site, x in jax.vmap(constrain)(points).items() if site in points}


def numpyro(job, centred=False):
    model, data = _numpyro_model(job, centred)
    import jax
    from numpyro.infer import MCMC, NUTS

    def public(seed):
        sizes = {"num_warmup": PEER_WARMUP, "num_samples": job.draws, "num_chains": job.chains}
        sampler = MCMC(NUTS(model), progress_bar=False, **sizes)
        sampler.run(jax.random.key(seed), **data)
        return jax.device_get(sampler.get_samples(group_by_chain=True))

    def chain(dense, key):
        kernel = NUTS(model, dense_mass=dense)

        def step(state, _):
            state = kernel.sample(state, (), data)
            return state, (state.z, state.num_steps, state.diverging)

        start = kernel.init(key, PEER_WARMUP, None, (), data)
        _, (points, steps, divergent) = jax.lax.scan(step, start, length=PEER_WARMUP + job.draws)
        kept = jax.tree.map(lambda x: x[PEER_WARMUP:], points)
        draws = _constrained_latents(kernel.postprocess_fn((), data), kept)
        return draws, steps, divergent[PEER_WARMUP:]

    def metric(dense):
        return lambda: _compiled_beforehand(functools.partial(chain, dense), job.chains)

    return public, _in_order(job.name, {"diag": metric(False)}, {"dense": metric(True)})


def blackjax(job):
    """NumPyro's density, with window adaptation of a dense metric up to 50 dimensions."""
    model, data = _numpyro_model(job)
    import blackjax
    import jax
    from numpyro.infer.util import initialize_model

    def chain(key):
        keys = jax.random.split(key, 3)
        start, potential, constrain, _ = initialize_model(keys[0], model, model_kwargs=data)
        is_large = sum(x.size for x in start.z.values()) > 50
        warmup = blackjax.window_adaptation(blackjax.nuts, lambda z: -potential(z), is_large)
        (state, tuned), history = warmup.run(keys[1], start.z, PEER_WARMUP)
        kernel = blackjax.nuts(lambda z: -potential(z), **tuned)

        def step(state, key):
            state, info = kernel.step(key, state)
            return state, (state.position, info.num_integration_steps, info.is_divergent)

        step_keys = jax.random.split(keys[2], job.draws)
        _, (points, steps, divergent) = jax.lax.scan(step, state, step_keys)
        steps = steps.sum() + history.info.num_integration_steps.sum()
        return _constrained_latents(constrain, points), steps, divergent

    return None, {"": lambda: _compiled_beforehand(chain, job.chains)}


def _hard_data(job):
    from benchmarks import hard

    return hard.load(job.name, job.source)[1]


def _wait_for_last_draw(sampler):
    """In nutpie 0.16, `is_finished` waits for a millisecond and then raises, if it is not true."""
    while True:
        with contextlib.suppress(TimeoutError):
            if sampler.is_finished:
                return


def nutpie(job):
    """PyMC's density through Numba. Only the whole call converts the draws for ArviZ."""
    import nutpie
    import pymc

    from benchmarks import hard_pymc, posteriors, suite_pymc

    with pymc.Model() as model:
        if _is_small(job.name):
            getattr(suite_pymc, job.name)(**posteriors.arguments(job.name, job.source))
        else:
            getattr(hard_pymc, job.name)(**_hard_data(job))
    compiled = nutpie.compile_pymc_model(model)
    sample = functools.partial(
        nutpie.sample, compiled, chains=job.chains, draws=job.draws, progress_bar=False
    )

    def timed(adaptation, seed):
        started = time.perf_counter()
        sampler = sample(seed=seed + 1, adaptation=adaptation, blocking=False)
        _wait_for_last_draw(sampler)
        seconds = time.perf_counter() - started
        trace = sampler.wait()
        call_seconds = time.perf_counter() - started
        draws = {x.name: trace.posterior[x.name].values for x in model.free_RVs}
        steps = trace.sample_stats["n_steps"].sum() + trace.warmup_sample_stats["n_steps"].sum()
        divergences = int(trace.sample_stats["diverging"].sum())
        return Run(draws, int(steps), divergences, seconds, call_seconds)

    def warmed_up(adaptation):
        sample(draws=1, tune=1, seed=0)  # the first call imports and compiles a little more
        return functools.partial(timed, adaptation)

    diagonal, full = ({mode: functools.partial(warmed_up, mode)} for mode in ("diag", "low_rank"))
    return lambda seed: sample(seed=seed), _in_order(job.name, diagonal, full)


def stan(job):
    """CmdStan's defaults. Only the whole call reads the draws back from their files."""
    from benchmarks import hard_stan

    model = hard_stan.compiled(job.name, job.compiled)
    sample = functools.partial(
        model.sample,
        hard_stan.arguments(_hard_data(job)),
        chains=job.chains,
        iter_sampling=job.draws,
        save_warmup=True,  # for the count of its gradients
        show_progress=False,
    )

    def timed(seed):
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            fit = sample(seed=seed, output_dir=folder)
            seconds = hard_stan.longest_chain(fit)
            values = fit.stan_variables()
            call_seconds = time.perf_counter() - started
        draws = {site: x.reshape(job.chains, -1, *x.shape[1:]) for site, x in values.items()}
        steps = fit.draws(inc_warmup=True)[..., fit.column_names.index("n_leapfrog__")].sum()
        return Run(draws, int(steps), int(fit.divergences.sum()), seconds, call_seconds)

    return None, {"": lambda: timed}


TOOLS = {
    "ppl": ppl,
    "ppl plain": functools.partial(ppl, rewrite=False),
    "numpyro": numpyro,
    "numpyro centred": functools.partial(numpyro, centred=True),
    "blackjax": blackjax,
    "nutpie": nutpie,
    "stan": stan,
}
