"""A fit as ArviZ holds one: an `InferenceData` before version 1, and a `DataTree` since."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ppl.results.origin import axis_labels
from ppl.results.posteriors.kinds import Arrays, Draws
from ppl.results.prediction.predictive import replicate
from ppl.results.record import FitRecord
from ppl.results.reports.extras import require
from ppl.results.scoring import likelihood
from ppl.results.storage.contents import fitted_observations

_DRAW_AXES = ("chain", "draw")


def to_arviz(fit: FitRecord, log_likelihood: bool, predictive: bool) -> Any:
    require("arviz", "to_arviz")
    posterior, observed = fit._posterior, fitted_observations(fit)
    groups = {"posterior": _dataset(fit, posterior.chains)}
    if isinstance(posterior, Draws) and posterior.stats:
        groups["sample_stats"] = dataset_of_draws(posterior.stats)
    rows: dict[str, np.ndarray] = {}
    if observed and log_likelihood and fit._origin.has_model and not _is_simulated(fit):
        terms = likelihood.log_likelihood(fit, None, None, by_row=True)
        rows = {name: likelihood.counted(observed[name], x.ndim - 2) for name, x in terms.items()}
        groups["log_likelihood"] = _dataset_of_rows(fit, terms, rows)
    if observed:
        groups["observed_data"] = _dataset_of_rows(fit, observed, rows, leading=())
    if observed and predictive:
        groups["posterior_predictive"] = _dataset_of_rows(fit, replicate(fit), rows)
    return container(groups)


def _is_simulated(fit: FitRecord) -> bool:
    return any(site.simulated for site in fit._origin.sites.values())


def container(groups: Mapping[str, Any]) -> Any:
    arviz = require("arviz", "This")
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**groups)
    return require("xarray", "This").DataTree.from_dict(groups)


def dataset_of_draws(arrays: Arrays) -> Any:
    """A dataset of arrays (chain, draw, ...) that belong to no site."""
    variables = {
        name: ([*_DRAW_AXES, *(f"{name}_dim_{i}" for i in range(x.ndim - 2))], np.array(x))
        for name, x in arrays.items()
    }
    return _numbered(require("xarray", "This").Dataset(variables))


def _numbered(dataset: Any) -> Any:
    sizes = dataset.sizes.items()
    numbers = {axis: np.arange(size) for axis, size in sizes if axis not in dataset.coords}
    return dataset.assign_coords(numbers).assign_attrs(inference_library="ppl")


def _dataset(fit: FitRecord, arrays: Arrays, leading: Sequence[str] = _DRAW_AXES) -> Any:
    variables, coords = {}, dict[str, np.ndarray]()
    for name, array in arrays.items():
        site, rank = fit._origin.sites[name], array.ndim - len(leading)
        axes = [_axis_name(fit, name, axis) for axis in range(rank)]
        labels = map(_coordinate, axis_labels(site, fit._origin.plates))
        coords.update(zip(axes, labels, strict=False))
        variables[_variable_name(name)] = [*leading, *axes], np.array(array)
    return _numbered(require("xarray", "to_arviz").Dataset(variables, coords))


def _variable_name(name: str) -> str:
    """A slash would be taken for a path, and a site named like an axis would be dropped."""
    return name.replace("/", ".") + "_" * (name in _DRAW_AXES)


def _axis_name(fit: FitRecord, name: str, axis: int) -> str:
    axes = fit._origin.sites[name].axes
    plate = axes[axis] if axis < len(axes) else None
    chosen = f"{name}_dim_{axis}" if plate is None else plate
    while chosen in fit._origin.sites or chosen in _DRAW_AXES:
        chosen += "_dim"
    return chosen.replace("/", ".")


def _coordinate(labels: Sequence[Any]) -> np.ndarray:
    kinds = set(map(type, labels))
    is_plain = len(kinds) == 1 and np.isscalar(labels[0])
    return np.array(labels if is_plain else [str(label) for label in labels])


def _dataset_of_rows(
    fit: FitRecord, arrays: Arrays, rows: Arrays, leading: Sequence[str] = _DRAW_AXES
) -> Any:
    """Observed sites with only these `rows`, as LOO would count a missing one as an observation."""
    partial = {name: flags for name, flags in rows.items() if not flags.all()}
    dataset = _dataset(fit, {name: x for name, x in arrays.items() if name not in partial}, leading)
    for name, flags in partial.items():
        if flags.any():
            axis = f"{_variable_name(name)}_present"
            labels = axis_labels(fit._origin.sites[name], fit._origin.plates)[0]
            positions = _coordinate(labels)[flags] if flags.ndim == 1 else np.flatnonzero(flags)
            ranks = range(flags.ndim, arrays[name].ndim - len(leading))
            axes = *leading, axis, *(_axis_name(fit, name, rank) for rank in ranks)
            index: Any = (*[slice(None)] * len(leading), flags)
            dataset[_variable_name(name)] = axes, arrays[name][index]
            dataset = dataset.assign_coords({axis: positions})
    return _numbered(dataset)
