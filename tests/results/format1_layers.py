"""A network with dropout in files/format1. Commit 385cfc2 wrote it, by running this file."""

from pathlib import Path

import equinox as eqx
import jax
import numpy as np

import ppl
from ppl import distributions as dist
from ppl.inference import optimize

PATH = Path(__file__).parent / "files" / "format1" / "dropout.npz"
DATA = {"x": np.eye(8), "y": np.arange(1.0, 9)}


def model(x, y=None):
    weights, dropout = ppl.param("net", (np.ones(8), eqx.nn.Dropout(0.5)))
    mean = ppl.deterministic("mean", x @ dropout(weights, key=jax.random.key(0)))
    ppl.factor("decay", -1e-3 * (weights**2).sum())
    ppl.observe("y", dist.Normal(mean, 1), y)


if __name__ == "__main__":
    optimize.fit(model, DATA, seed=0).save(PATH)
