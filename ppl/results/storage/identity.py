"""Telling whether a model and its data are those that a file was made from.

A saved fit must outlive the JAX that traced it, so `ppl.load` knows a model by what it does: its
sites, and its terms at some values of the latents. A checkpoint also compares the traced programs.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ppl.errors import suggest
from ppl.runtime import archive
from ppl.runtime.precision import float_type
from ppl.runtime.program import stage
from ppl.structure.dependence.sampled import Sampled
from ppl.tracing.data.arrays import as_data_array
from ppl.tracing.data.binding import Data
from ppl.tracing.data.groups import Groups
from ppl.tracing.frozen.unread import Unread, masked_like
from ppl.tracing.problem import Problem
from ppl.tracing.stand_ins import OnInputs

_TOLERANCE = {"float64": 1e-10, "float32": 1e-4}
_ARBITRARY_PROBES = 2
_MOST_ENTRIES, _SAMPLED_TERMS = 2**26, 200


def storable_label(label: Any) -> Any:
    return label if archive.is_storable(label) else str(label)


def pack_data(data: Data) -> tuple[dict[str, Any], list[str]]:
    """The arguments in a form for a file, and the names of those that have none."""
    packed = {name: _pack(value) for name, value in data.arguments.items()}
    kept = {name: form for name, form in packed.items() if archive.is_storable(form)}
    return kept, [name for name in packed if name not in kept]


def _pack(value: Any) -> tuple[str, Any]:
    if isinstance(value, Unread):
        return "unread", value._name
    if isinstance(value, Groups):
        return "groups", {"codes": value._codes, "levels": value.levels, "name": str(value.name)}
    if isinstance(value, dict):
        return "dict", {key: _pack(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value).__name__, [_pack(part) for part in value]
    return "value", value


def unpack_data(packed: Mapping[str, Any]) -> Data:
    return Data({name: _unpack(*form) for name, form in packed.items()})


def _unpack(kind: str, body: Any) -> Any:
    if kind == "unread":
        return Unread(body)
    if kind == "groups":
        return Groups.from_codes(**body)
    if kind == "dict":
        return {key: _unpack(*form) for key, form in body.items()}
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(_unpack(*form) for form in body)
    return as_data_array(body) if isinstance(body, np.ndarray) else body


def digests(packed: Mapping[str, Any]) -> dict[str, str]:
    """A hash of each packed argument."""
    return {name: _digest(form) for name, form in packed.items()}


def _digest(form: Any) -> str:
    arrays: dict[str, np.ndarray] = {}
    digest = hashlib.sha256(json.dumps(archive.encode(form, arrays)).encode())
    for array in arrays.values():
        if array.dtype.kind == "f":
            array = np.where(np.isnan(array), np.nan, array)  # NaN has many bit patterns
        digest.update(f"{array.dtype.str}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def data_difference(stored: Mapping[str, str], data: Data) -> str | None:
    """Say how the data differ from those with the stored digests, if they do."""
    now = digests(pack_data(data)[0])
    changed = [name for name in {**stored, **now} if stored.get(name) != now.get(name)]
    return f"the argument {changed[0]!r} differs" if changed else None


def stored_data_difference(packed: Mapping[str, Any], data: Data) -> str | None:
    """Say how the data differ from those in a file, in the parts that the file has kept."""
    return data_difference(digests(packed), masked_like(unpack_data(packed), data))


def fingerprint(
    problem: Problem, params: Mapping[str, Any], draws: Sequence[Mapping[str, Any]] = ()
) -> dict[str, Any]:
    """What identifies a model on its data. Call it in the precision of the fit.

    Learnt `params` stand in for initial values, which may be random, or zeros that hide a term.
    `draws` of the posterior show a change where it matters, however far that is from the probes.
    """
    arrays = {name: params.get(name) for name in problem.param_names}
    arrays = {name: value for name, value in arrays.items() if isinstance(value, np.ndarray)}
    probes = [_probe(problem, number) | arrays for number in range(_ARBITRARY_PROBES)]
    for draw in draws:
        probes.append(probes[0] | {name: x for name, x in draw.items() if name in problem.latents})
    sums, is_sampled = _sums_at(problem, probes)
    return {
        "sites": _site_table(problem),
        "params": sorted(problem.param_names),
        "probes": probes,
        "sums": sums,
        "sampled": is_sampled,
    }


def _sums_at(
    problem: Problem, probes: list[Any], is_sampled: bool | None = None
) -> tuple[dict[str, list[list[float]]], bool]:
    """Each site's sums, and whether they are of some terms only, as in a model with huge arrays."""

    def outcomes(values: Any) -> dict[str, Any]:
        run = problem.trace(values, handler=OnInputs)
        recorded = problem.of_kind("deterministic", "constant")
        return run.log_terms() | {name: run[name].value for name in recorded}

    program = stage(outcomes, probes[0])
    if is_sampled is None:
        is_sampled = any(x.size > _MOST_ENTRIES for x in program.code.types)
    evaluate = Sampled(outcomes, probes[0], _SAMPLED_TERMS) if is_sampled else program.on_host
    runs = [evaluate(probe) for probe in probes]
    return {name: [_sums(run[name]) for run in runs] for name in runs[0]}, is_sampled


def _site_table(problem: Problem) -> dict[str, tuple[Any, ...]]:
    return {name: (site.kind, site.shape) for name, site in problem.sites.items()}


def _probe(problem: Problem, number: int) -> dict[str, Any]:
    values = dict(problem.probe_values(1 - 1.7 * number))
    for name, site in problem.latents.items():
        if site.finite:  # visit several states, so that more than one branch is seen
            low, high = map(int, site.bounds)
            steps = np.arange(site.size).reshape(site.shape) - number
            values[name] = low + steps % (high - low + 1)
    return jax.tree.map(np.asarray, values)


def _sums(terms: np.ndarray) -> list[float]:
    """Two sums of the finite terms: one that heeds their order, and one that gives the scale."""
    flat = np.asarray(terms, float).ravel()
    flat = np.where(np.abs(flat) < 1e200, flat, 0.5)
    return [float(flat @ (2 + np.cos(np.arange(flat.size)))), float(np.abs(flat).sum())]


def model_difference(stored: Mapping[str, Any], problem: Problem, *, strict: bool) -> str | None:
    """Say how a model differs from the stored fingerprint, if it does.

    Unless `strict`, it may have further deterministic sites, which do not change the posterior.
    """
    before, now = stored["sites"], _site_table(problem)
    for name in {**before, **now}:
        if name not in now:
            return f"the site {name!r} is gone. {suggest(name, now)}".rstrip(".")
        if name not in before and (strict or now[name][0] != "deterministic"):
            return f"the site {name!r} is new"
        if name in before and before[name] != now[name]:
            return "{!r} was a {} site of shape {}, and is a {} site of shape {}".format(
                name, *before[name], *now[name]
            )
    if stored["params"] != sorted(problem.param_names):
        return f"the params were {stored['params']}, and are {sorted(problem.param_names)}"
    sums = _sums_at(problem, stored["probes"], stored.get("sampled", False))[0]
    # Near the mode, residuals cancel, and so lose more digits.
    is_draw = np.arange(len(stored["probes"]))[:, None] >= _ARBITRARY_PROBES
    tolerance = _TOLERANCE[float_type().name] ** np.where(is_draw, 0.6, 1)
    for name in filter(stored["sums"].__contains__, problem.sites):
        old, new = np.array(stored["sums"][name]), np.array(sums[name])
        if (np.abs(new - old) > tolerance * (1 + old[:, 1:])).any():
            what = "value" if now[name][0] in ("deterministic", "constant") else "log density"
            return f"the {what} of {name!r} has changed"
    return None
