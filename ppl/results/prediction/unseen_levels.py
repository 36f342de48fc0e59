"""Refusing a model that would take the code of an unseen level for a number.

That code is arbitrary, so the sites must not change when it does. The model runs twice with a
spare level, once before the unseen ones and once after them. Within each site all entries are
equal, so it makes no difference which of them a code picks.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ppl.distributions.arrays import append_axes
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.errors import DataError
from ppl.runtime.precision import float_type
from ppl.runtime.program import stage
from ppl.runtime.user_code.source import at
from ppl.tracing.data.arrays import as_data_array
from ppl.tracing.data.groups import Groups
from ppl.tracing.data.labels import label_text
from ppl.tracing.preset import AllAlike
from ppl.tracing.problem import Problem

Model = Callable[..., Any]
_SPARE = object()


def refuse_codes_as_numbers(
    model_with: Callable[[list[Groups]], Model],
    fitted: Problem,
    new: Problem,
    made: Sequence[tuple[Groups, Groups]],
) -> None:
    """Check each column with unseen levels, among the arguments or `made` by the model.

    `made` pairs fitted groups with new ones. `model_with(groups)` continues those groups' codes.
    """
    before = dict(jax.tree.flatten_with_path(dict(fitted.data.arguments))[0])
    now = jax.tree.flatten_with_path(dict(new.data.arguments))[0]
    given = [(before.get(path), leaf) for path, leaf in now if isinstance(leaf, Groups)]
    for old, groups in (*given, *made):
        if not isinstance(old, Groups) or not (groups._codes >= len(old.levels)).any():
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                first, last = (
                    _sites_with_spare(model_with, new, [x for _, x in made], groups, position)
                    for position in (len(old.levels), len(groups.levels))
                )
        except Exception:  # It looks each level up, or it needs just so many.
            continue
        for name in first:
            if _differ(first[name], last[name]):
                label = label_text(groups.levels[groups._codes.max()])
                raise DataError(
                    f"{groups.name!r} holds the label {label!r}, which is not among the fitted "
                    f"{list(map(label_text, old.levels))!r:.200}, and site {name!r} takes its code "
                    "for a number. Correct or drop such rows; or give each level an effect, in "
                    "ppl.plate(name, group.levels), and index that with the codes."
                    + at(new.sites[name].line)
                )


def _sites_with_spare(
    model_with: Callable[[list[Groups]], Model],
    problem: Problem,
    made: list[Groups],
    groups: Groups,
    position: int,
) -> dict[str, np.ndarray]:
    """The terms or value of each site that keeps its shape, with a spare level at `position`."""
    count = len(groups.levels)

    def widened(value: Any) -> Any:
        if isinstance(value, Groups) and value.levels == groups.levels:
            levels = (*value.levels[:position], _SPARE, *value.levels[position:])
            codes = value._codes + (value._codes >= position)
            return Groups.from_codes(codes, levels, name=value.name)
        if isinstance(value, np.ndarray) and value.shape[:1] == (count,) != groups.shape[:1]:
            return as_data_array(np.insert(value, position, value[-1], 0))  # an entry per level
        return value

    data = replace(problem.data, arguments=jax.tree.map(widened, problem.data.arguments))
    inner = model_with(list(map(widened, made)))
    model = AllAlike(_SpareAddsNothing(inner) if _is_sorted(groups.levels) else inner)

    def arrays() -> dict[str, Any]:
        run = model.run(data, problem.like)
        return {
            name: run[name].value if site.kind == "deterministic" else run[name].log_prob
            for name, site in problem.of_kind("sample", "observe", "deterministic").items()
            if name in run and np.shape(run[name].value) == site.shape and not site.simulated
        }

    return stage(arrays).on_host()


def _is_sorted(levels: Sequence[Any]) -> bool:
    return len(set(map(type, levels))) == 1 and list(levels) == sorted(levels)


class _SpareAddsNothing(Handler):
    """Later days may continue a running sum over the levels, so the spare one must not move it."""

    def handle(self, request: Site, forward: Forward) -> Site:
        site = forward(request)
        for axis, plate in enumerate(request.plates if request.kind == "sample" else ()):
            is_real = np.array([label is not _SPARE for label in plate.labels or [None]])
            site = site.replace(value=site.value * append_axes(is_real, site.value.ndim - axis - 1))
        return site


def _differ(x: np.ndarray, y: np.ndarray) -> bool:
    rounding = np.finfo(float_type()).eps ** 0.5
    return x.shape == y.shape and not np.allclose(x, y, rounding, rounding, equal_nan=True)
