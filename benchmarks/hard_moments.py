"""The means and sds of runs on the hard suite, and the reference that the peers' runs make."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import hard
from ppl.results.diagnostics import mcse

_CONSTANT = 1e-9  # An entry with a smaller sd is fixed by its constraint.


class Moments(NamedTuple):
    """For each entry of the latents. The errors are Monte Carlo standard errors."""

    labels: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    mean_error: np.ndarray
    variance_error: np.ndarray


def _path(folder, name, configuration, seed):
    return Path(folder, f"{name}.{configuration.replace(' ', '_')}.{seed}.npz")


def save(folder, name, configuration, seed, draws):
    labels, columns = [], []
    for site, x in sorted(draws.items()):
        labels += [f"{site}{list(index) or ''}" for index in np.ndindex(x.shape[2:])]
        rescale = hard.HEAVY_TAILED.get(name, {}).get(site, np.asarray)
        columns.append(rescale(x).reshape(*x.shape[:2], -1))
    values = np.concatenate(columns, axis=-1)
    mean = values.mean((0, 1))
    squares = (values - mean) ** 2
    moments = Moments(np.array(labels), mean, squares.mean((0, 1)), mcse(values), mcse(squares))
    Path(folder).mkdir(parents=True, exist_ok=True)
    np.savez(_path(folder, name, configuration, seed), **moments._asdict())


def load(folder, name, configuration, seed):
    with np.load(_path(folder, name, configuration, seed)) as arrays:
        return Moments(**arrays)


def pooled(runs):
    """The moments of independent runs of equal length, taken together."""
    labels, means, variances, *errors = map(np.array, zip(*runs, strict=True))
    errors = (np.linalg.norm(x, axis=0) / len(runs) for x in errors)
    return Moments(labels[0], means.mean(0), variances.mean(0) + means.var(0), *errors)


class Error(NamedTuple):
    size: float
    noise: float  # the reference's own standard error there, in the same units
    label: str


def worst_errors(run, reference):
    """That of a mean in reference sds, and that of an sd as a ratio, either way up."""
    assert np.array_equal(run.labels, reference.labels)
    varies = reference.variance > _CONSTANT**2
    run, reference = (Moments(*(x[varies] for x in each)) for each in (run, reference))
    sd, ratio = np.sqrt(reference.variance), np.sqrt(run.variance / reference.variance)
    of_means = np.abs(run.mean - reference.mean) / sd, reference.mean_error / sd
    of_sds = np.maximum(ratio, 1 / ratio), reference.variance_error / (2 * reference.variance)
    return [max(map(Error, sizes, noises, run.labels)) for sizes, noises in (of_means, of_sds)]
