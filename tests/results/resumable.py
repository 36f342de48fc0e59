"""Runs that save often. As a script, one of them stays alive until it is killed."""

import sys
import time

import numpy as np

import ppl
from ppl import distributions as dist
from ppl.inference import guides, mcmc, svi
from ppl.runtime import stepping as driver

Y = np.random.default_rng(0).normal(1, 2, 40)
OFTEN = {"_CHUNK_SECONDS": 0.002, "_CHECKPOINT_SECONDS": 0, "_CHECKPOINT_SHARE": np.inf}


def model(y):
    mean = ppl.sample("mean", dist.Normal(0, 5))
    spread = ppl.sample("spread", dist.HalfNormal(5))
    with ppl.plate("row", len(y), batch_size=20) as rows:
        ppl.observe("y", dist.Normal(mean, spread), y[rows])


def run(engine, **options):
    if engine == "nuts":
        return mcmc.fit(model, Y, chains=2, draws=1500, **options)
    return svi.fit(model, guides.MeanField(), Y, **options)


if __name__ == "__main__":
    vars(driver).update(OFTEN)
    run(sys.argv[1], seed=3, checkpoint=sys.argv[2])
    time.sleep(600)
