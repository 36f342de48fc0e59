"""Refusing new data if the model would use the code of an unseen label as a number.

That code is arbitrary, so no site may change when the code does. To test this, the model is run
twice with an extra, unused level, which is put once before the unseen levels and once after them.
All the entries of each latent are set to one value, so a code that is only used as an index makes
no difference.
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
from ppl.runtime.types import Model
from ppl.runtime.user_code.source import at
from ppl.tracing.data.arrays import as_data_array
from ppl.tracing.data.groups import Groups
from ppl.tracing.data.labels import label_text
from ppl.tracing.preset import UniformPresets
from ppl.tracing.problem import Problem

_SPARE = object()  # the label of the extra level


def refuse_codes_as_numbers(
    model_with: Callable[[list[Groups]], Model],
    fitted: Problem,
    new: Problem,
    made: Sequence[tuple[Groups, Groups]],
) -> None:
    """Raise a `DataError` if any site depends on the numerical code of an unseen level.

    Args:
        model_with: A function that returns the model, set to continue the codes of the given
            groups.
        fitted: The model on the fitted data.
        new: The model on the new data. The `Groups` among its arguments are checked.
        made: Each `Groups` that the model itself creates, as a pair of the fitted and the new one.
            These are checked too.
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
        except Exception:  # The model looks each level up, or needs an exact number of levels.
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
    """Run the model with an extra level at `position` in `groups`.

    Returns:
        The log density terms, or the deterministic value, of each site whose shape is unchanged.
    """
    count = len(groups.levels)

    def widened(value: object) -> object:
        if isinstance(value, Groups) and value.levels == groups.levels:
            levels = (*value.levels[:position], _SPARE, *value.levels[position:])
            codes = value._codes + (value._codes >= position)
            return Groups.from_codes(codes, levels, name=value.name)
        if isinstance(value, np.ndarray) and value.shape[:1] == (count,) != groups.shape[:1]:
            return as_data_array(np.insert(value, position, value[-1], 0))  # one for each level
        return value

    data = replace(problem.data, arguments=jax.tree.map(widened, problem.data.arguments))
    inner = model_with(jax.tree.map(widened, made))
    model = UniformPresets(_ZeroAtSpareLevel(inner) if _is_sorted(groups.levels) else inner)

    def arrays() -> dict[str, jax.Array]:
        run = model.run(data, problem.like)
        return {
            name: run[name].value if site.kind == "deterministic" else run[name].log_prob
            for name, site in problem.of_kind("sample", "observe", "deterministic").items()
            if name in run and np.shape(run[name].value) == site.shape and not site.simulated
        }

    return stage(arrays).on_host()


def _is_sorted(levels: Sequence[Any]) -> bool:
    return len(set(map(type, levels))) == 1 and list(levels) == sorted(levels)


class _ZeroAtSpareLevel(Handler):
    """Sets each latent to zero at the extra level.

    Sorted levels, such as days, may be summed cumulatively, and the extra one must not alter the
    sum.
    """

    def handle(self, request: Site, forward: Forward) -> Site:
        site = forward(request)
        for axis, plate in enumerate(request.plates if request.kind == "sample" else ()):
            is_real = np.array([label is not _SPARE for label in plate.labels or [None]])
            site = site.replace(value=site.value * append_axes(is_real, site.value.ndim - axis - 1))
        return site


def _differ(x: np.ndarray, y: np.ndarray) -> bool:
    rounding = np.finfo(float_type()).eps ** 0.5
    return x.shape == y.shape and not np.allclose(x, y, rounding, rounding, equal_nan=True)
