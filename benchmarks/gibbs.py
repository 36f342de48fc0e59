"""Gibbs sampling beside the `lda` package and JAGS, and its memory on large data.

    python -m benchmarks.gibbs lda                # needs the `lda` package
    python -m benchmarks.gibbs jags               # needs the `jags` program
    python -m benchmarks.gibbs memory lda|gmm
    python -m benchmarks.gibbs setup lda|gmm

The Associated Press corpus is read from the folder in PPL_REFERENCE_DATA.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import ppl
from ppl import distributions as dist
from ppl.inference import mcmc
from ppl.inference.mcmc.gibbs.planning import plan_sweep
from ppl.inference.mcmc.gibbs.sweeps import Sweeper
from ppl.results.diagnostics import convergence
from ppl.runtime.precision import precision
from ppl.tracing.preparation import prepare

TOPICS, SWEEPS = 20, 50

LDA_PEER = """
import logging, sys, time, lda, numpy as np
logging.disable()
corpus = np.load(sys.argv[1])
counts = np.zeros((corpus["doc"].max() + 1, len(corpus["vocab"])), int)
counts[corpus["doc"], corpus["word"]] = corpus["count"]
model = lda.LDA(int(sys.argv[2]), n_iter=1, alpha=0.1, eta=0.01, random_state=0)
model._initialize(counts)
started = time.perf_counter()
for _ in range(int(sys.argv[3])):
    model._sample_topics(model._rands)
print(time.perf_counter() - started)
"""

JAGS_MODEL = """
model {
  weight ~ ddirch(ones)
  for (k in 1:K) {
    precision[1:D, 1:D, k] ~ dwish(unit, D + 2)
    mean[k, 1:D] ~ dmnorm(zeros, 0.01 * unit)
  }
  for (n in 1:N) {
    z[n] ~ dcat(weight)
    x[n, 1:D] ~ dmnorm(mean[z[n], 1:D], precision[1:D, 1:D, z[n]])
  }
}
"""


def lda(doc, word, documents, terms):
    with ppl.plate("topic", TOPICS):
        topics = ppl.sample("topics", dist.Dirichlet(np.full(terms, 0.01)))
    with ppl.plate("document", documents):
        shares = ppl.sample("shares", dist.Dirichlet(np.full(TOPICS, 0.1)))
    with ppl.plate("token", len(word)):
        z = ppl.sample("z", dist.Categorical(shares[doc]))
        ppl.observe("word", dist.Categorical(topics[z]), word)


def gmm(x, components):
    """The mean's prior does not scale with the precision, so that JAGS finds it conjugate too."""
    size = x.shape[1]
    weight = ppl.sample("weight", dist.Dirichlet(np.ones(components)))
    with ppl.plate("component", components):
        precision = ppl.sample("precision", dist.Wishart(size + 2.0, np.eye(size)))
        mean = ppl.sample("mean", dist.Normal(np.zeros(size), 10.0).independent(1))
    with ppl.plate("row", len(x)):
        z = ppl.sample("z", dist.Categorical(weight))
        ppl.observe("x", dist.MultivariateNormal(mean[z], precision_matrix=precision[z]), x)


def corpus_path():
    return Path(os.environ["PPL_REFERENCE_DATA"]) / "topics" / "ap.npz"


def corpus():
    file = np.load(corpus_path())
    doc, word = (np.repeat(file[name], file["count"]).astype(int) for name in ("doc", "word"))
    return doc, word, int(doc.max()) + 1, len(file["vocab"])


def clusters(rows, size, components):
    rng = np.random.default_rng(0)
    centres = 3 * rng.normal(size=(components, size))
    return centres[rng.integers(components, size=rows)] + rng.normal(size=(rows, size)), centres


def timed(model, data, kernel, **options):
    started = time.perf_counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ppl.ConvergenceWarning)
        fit = mcmc.fit(model, data, kernel=kernel, seed=0, **options)
    setup = time.perf_counter() - started - fit.diagnostics["sampling_seconds"]
    print(f"ppl: {setup:.1f} s to check, plan, compile and judge")
    return fit


def setup(which):
    """The seconds to plan and compile, in a fresh process."""
    if which == "lda":
        model, data, collapse = lda, corpus(), ("topics", "shares")
    else:
        model, data, collapse = gmm, (clusters(100_000, 10, 10)[0], 10), ()
    with precision(None):
        problem, started = prepare(model, data), time.perf_counter()
        plan, planned = plan_sweep(problem, mcmc.Gibbs(collapse=collapse)), time.perf_counter()
        Sweeper(*plan)
    print(f"{planned - started:.1f} s to plan, {time.perf_counter() - planned:.1f} s to compile")


def against_lda():
    """One chain each. Ours includes its start, and drawing the topics once at the end."""
    data, kernel = corpus(), mcmc.Gibbs(collapse=("topics", "shares"))
    fit = timed(lda, data, kernel, chains=1, warmup=0, draws=1, thin=SWEEPS)
    command = [sys.executable, "-c", LDA_PEER, str(corpus_path()), str(TOPICS), str(SWEEPS)]
    seconds = {
        "ppl": fit.diagnostics["sampling_seconds"],
        "lda": float(subprocess.check_output(command)),
    }
    for name, time_taken in seconds.items():
        print(f"{name}: {SWEEPS * len(data[0]) / time_taken / 1e6:.2f} million tokens a second")
    print(f"ratio {seconds['lda'] / seconds['ppl']:.2f}")


def against_jags(rows=2000, size=5, components=4, warmup=20, draws=500):
    """One chain each, from the true means. JAGS's time to build its graph is left out."""
    x, centres = clusters(rows, size, components)
    fit = timed(
        gmm,
        (x, components),
        mcmc.Gibbs(),
        chains=1,
        warmup=warmup,
        draws=draws,
        init={"mean": centres},
    )
    data = {"x": x, "N": rows, "D": size, "K": components, "unit": np.eye(size)}
    data |= {"ones": np.ones(components), "zeros": np.zeros(size)}
    nearest = ((x[:, None] - centres) ** 2).sum(-1).argmin(1)
    start = {"mean": centres, "z": nearest + 1}
    building = run_jags(data, start, 0, 1)[0]
    seconds, means = run_jags(data, start, warmup, draws)
    results = {
        "ppl": (fit.diagnostics["sampling_seconds"], fit.draws["mean"]),
        "JAGS": (seconds - building, means.reshape(size, components, -1).T[None]),
    }
    rates = {}
    for name, (seconds, means) in results.items():
        ess = convergence(means).ess_bulk.min()
        rates[name] = ess / seconds
        print(f"{name}: least ESS {ess:.0f} in {seconds:.2f} s", means[0, :, 0].mean(0).round(2))
    print(f"ratio of ESS per second {rates['ppl'] / rates['JAGS']:.1f}")


def run_jags(data, start, warmup, draws):
    def dump(arrays):
        for name, array in arrays.items():
            numbers = ", ".join(map(str, np.ravel(array, order="F")))
            shape = ", ".join(map(str, np.shape(array) or [1]))
            yield f'"{name}" <- structure(c({numbers}), .Dim = c({shape}))\n'

    script = "model in model.bug\ndata in data.R\ncompile, nchains(1)\nparameters in start.R\n"
    script += f"initialize\nupdate {warmup}\nmonitor mean\nupdate {draws}\ncoda *\nexit\n"
    files = {"model.bug": JAGS_MODEL, "data.R": dump(data), "start.R": dump(start), "run": script}
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text("".join(text))
        started = time.perf_counter()
        subprocess.run(["jags", "run"], cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - started, np.loadtxt(Path(folder, "CODAchain1.txt"))[:, 1]


def memory(which):
    """Four chains, with enough draws to fill the default budget for them."""
    if which == "lda":
        model, data, collapse, draws = lda, corpus(), ("topics", "shares"), 12
    else:
        model, data, collapse, draws = gmm, (clusters(1_000_000, 10, 10)[0], 10), (), 7
    fit = timed(model, data, mcmc.Gibbs(collapse=collapse), warmup=2, draws=draws)
    sweep = fit.diagnostics["sampling_seconds"] / (4 * (2 + draws))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{sweep:.2f} s a sweep, peak {peak:.2f} GB, thinned {fit.diagnostics['thinned']}")


if __name__ == "__main__":
    commands = {"lda": against_lda, "jags": against_jags, "memory": memory, "setup": setup}
    commands[sys.argv[1]](*sys.argv[2:])
