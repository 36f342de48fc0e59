"""Fits of data with gaps in files/format1. Commit 385cfc2 wrote them, by running this file."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np

import ppl
from ppl import distributions as dist
from ppl.inference import laplace

FOLDER = Path(__file__).parent / "files" / "format1"
DATA = {"rain": [1, np.nan, 0, 1], "wet": [1, 0, np.nan, 1]}


def garden(rain, read):
    chance = ppl.sample("chance", dist.Beta(2, 2))
    with ppl.plate("day", len(rain)):
        read(ppl.observe("rain", dist.Bernoulli(chance), rain))


def unread(rain, wet):
    garden(rain, lambda _: ppl.observe("wet", dist.Bernoulli(0.5), wet))


def recorded(rain, wet):
    garden(rain, lambda seen: ppl.deterministic("twice", 2 * seen))


def read_as_true(rain, wet):
    garden(rain, lambda seen: ppl.observe("wet", dist.Bernoulli(jnp.where(seen, 0.9, 0.1)), wet))


if __name__ == "__main__":
    for model in (unread, recorded, read_as_true):
        laplace.fit(model, DATA, seed=0).save(FOLDER / f"gaps_{model.__name__}.npz")
