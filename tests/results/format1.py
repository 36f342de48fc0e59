"""The fits in files/format1, which every later release must still open.

`python -m tests.results.format1` wrote them. Leave them so: a new format gets a new folder.
"""

from pathlib import Path

import numpy as np

import ppl
from ppl import distributions as dist
from ppl.inference import exact, mcmc
from ppl.results.posteriors.kinds import Approximation, Draws, Point
from ppl.results.posteriors.thinned import ThinnedDraws
from tests.results.fits import LEVELS, ROWS, fit_of, radon

FOLDER = Path(__file__).parent / "files" / "format1"
POINT = {"mean": np.array(-5.0), "slope": np.array(1.0), "level": LEVELS}


def screening():
    ill = ppl.sample("ill", dist.Bernoulli(0.2))
    ppl.observe("positive", dist.Bernoulli(0.25 + 0.5 * ill), 1)


def fits():
    steps = np.linspace(-1, 1, 20)
    draws = {name: np.add.outer(steps, x) for name, x in POINT.items()}
    chains = {name: x.reshape(2, 10, *x.shape[1:]) for name, x in draws.items()}
    marginals = {"level": dist.Normal(LEVELS, 0.5)}
    approximation = Approximation(None, draws, sds={"slope": 0.25}, marginals=marginals)
    evidence = {"history": [-9.0, -4.0], "log_evidence": -4.0, "evidence_kind": "bound"}
    level = chains["level"]
    running = {"means": {"level": LEVELS}, "sds": {"level": np.full(3, 0.6)}}
    thinned = ThinnedDraws(
        chains | {"level": level[:, ::5]},
        {"lp": steps.reshape(2, 10)},
        probs={},
        witnesses={"level": level},
        every=5,
        **running,
    )
    return {
        "thinned": fit_of(radon, ROWS, thinned),
        "draws": fit_of(radon, ROWS, Draws(chains), diagnostics={"max_rhat": np.nan}, seed=7),
        "point": fit_of(radon, ROWS, Point(POINT)),
        "approximation": fit_of(radon, ROWS, approximation, **evidence),
        "finite": exact.fit(screening, seed=0),
        "gaussian": exact.fit(radon, ROWS, seed=0),
    }


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, fit in fits().items():
        fit.save(FOLDER / f"{name}.npz")
    mcmc.fit(radon, ROWS, chains=1, draws=20, seed=0, checkpoint=FOLDER / "checkpoint.npz")
