"""Checking that a model does not mistake the order of the rows for the order of the levels.

With exactly one row per group, a pandas Series that is indexed by the group labels could hold one
value per row or one per level. The model receives it in the order of the rows, which is wrong if it
then computes `u[group.codes]`, or uses `u` in the prior of the group effects.

A model that reads the Series row by row has at least one of two symmetries in all but unusual
cases: its terms stay the same when the rows are shuffled, or when the levels are renumbered. A
model that reads it level by level has neither. So the check looks for one of these symmetries, at
an arbitrary value of the latents, and refuses the data if it finds none.
"""

import functools
import itertools
from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace

import jax
import numpy as np

from ppl.distributions.arrays import to_common_backend
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.errors import DataError, Error, listed
from ppl.runtime.precision import float_type
from ppl.runtime.program import stage
from ppl.runtime.types import PyTree
from ppl.tracing.data.alignment import AmbiguousOrder, take_rows
from ppl.tracing.data.groups import Groups
from ppl.tracing.missing.gaps import as_drawn, with_fillers
from ppl.tracing.problem import Problem, Values
from ppl.tracing.unknowns import UnknownParams

_MAX_ATTEMPTS = 32  # for each symmetry; every attempt traces the model once


def check_group_order(problem: Problem, ambiguous: AmbiguousOrder) -> None:
    """Raise unless the model can be shown to read the ambiguous arguments row by row."""
    search = _SymmetrySearch(problem, ambiguous)
    if search.finds_symmetry():
        return
    name, levels = search.groups.name, search.groups.levels
    rows = tuple(levels[code] for code in ambiguous.codes)
    raise DataError(
        f"The index of {listed([repr(keys[-1]) for keys in ambiguous.arguments])} holds the labels "
        f"of {name!r}, which has one row for each group, so the values could belong to the rows, "
        f"in the order {rows!r:.60}, or to the levels, in the order {levels!r:.60}. The model "
        f"seems to read some of them by level, as in u[{name}.codes] or in a plate over "
        f"{name}.levels. Sort the rows into the order of the levels, as with `.sort_index()`. Or "
        "pass plain arrays: `u.loc[list(levels)].to_numpy()` for a value per level, and "
        "`y.to_numpy()` for a value per row."
    )


class _SymmetrySearch:
    """Compares the model's terms before and after rotating the rows, or the levels, by one place.

    Each latent or other argument of a matching length must move with either the rows or the levels.
    Which one is not known, so the search tries the likeliest assignments first. Latents are
    identified by their names, and arguments by their tuples of keys.
    """

    def __init__(self, problem: Problem, ambiguous: AmbiguousOrder) -> None:
        self._problem, self._size = _without_absent_values(problem), len(ambiguous.codes)
        leaves, self._structure = jax.tree.flatten_with_path(dict(problem.data.arguments))
        self._arguments = {tuple(getattr(k, "key", k) for k in path): x for path, x in leaves}
        self.groups: Groups = self._arguments[ambiguous.groups]
        levels = self.groups.levels
        # The baseline numbers the levels in the order of the index, so both readings agree there.
        others = np.setdiff1d(np.arange(len(levels)), ambiguous.codes)
        self._level_order = np.concatenate([ambiguous.codes, others])
        self._values = _arbitrary_values(self._problem)

        self._lengths = lengths = {self._size, len(levels)}
        columns = [
            keys
            for keys, x in self._arguments.items()
            if isinstance(x, np.ndarray | Groups) and lengths.intersection(x.shape[:1])
        ]
        self._axes: dict[str, int] = {}  # the axis of each latent that may have to move
        self._by_level: set[Hashable] = set()  # those that are known to move with the levels
        for name, site in self._problem.latents.items():
            labels = [problem.plates[plate].labels if plate else None for plate in site.axes]
            if levels in labels:
                self._axes[name] = labels.index(levels)
                self._by_level.add(name)
            elif axes := [axis for axis, size in enumerate(site.shape) if size in lengths]:
                self._axes[name] = axes[0]
        self._movable: list[Hashable] = [*self._axes, *columns]
        known = {ambiguous.groups, *ambiguous.arguments, *self._by_level}
        if self._size == len(levels) == 2:
            # A swap is its own inverse, so data that are misread would pass for data by level.
            known.update(columns, problem.of_kind("observe"))
        self._unknown = [key for key in self._movable if key not in known]

    def finds_symmetry(self) -> bool:
        baseline = self._terms((), rotate_levels=False)
        for by_level in self._assignments():
            by_row = [key for key in self._movable if key not in by_level]
            if self._agree(baseline, self._terms(by_row, rotate_levels=False)):
                return True
            if self._agree(baseline, self._terms(by_level, rotate_levels=True)):
                return True
        return False

    def _assignments(self) -> Iterator[set[Hashable]]:
        """Yield the sets of latents and arguments that may move with the levels, smallest first."""
        sizes = range(len(self._unknown) + 1)
        subsets = (x for size in sizes for x in itertools.combinations(self._unknown, size))
        return (self._by_level.union(x) for x in itertools.islice(subsets, _MAX_ATTEMPTS))

    def _rotation(self, length: int) -> np.ndarray:
        """Rotate the first entries. In a prediction, levels that have no row follow them."""
        return np.append(np.roll(np.arange(self._size), 1), np.arange(self._size, length))

    def _terms(self, moved: Collection[Hashable], rotate_levels: bool) -> Values | None:
        """Return each site's terms after rotating the `moved` arrays, or None if the run fails."""
        levels, order = self.groups.levels, self._level_order
        order = order[self._rotation(len(order))] if rotate_levels else order
        leaves: list[PyTree] = []
        for keys, x in self._arguments.items():
            if isinstance(x, Groups) and x.levels == levels:
                codes = np.append(np.argsort(order), -1)[np.asarray(x._codes)]
                x = Groups.from_codes(codes, [levels[i] for i in order], name=x.name)
            leaves.append(take_rows(x, self._rotation(len(x))) if keys in moved else x)
        values = dict(self._values)
        for name, axis in self._axes.items():
            if name in moved:
                values[name] = values[name].take(self._rotation(values[name].shape[axis]), axis)
        data = replace(self._problem.data, arguments=jax.tree.unflatten(self._structure, leaves))
        problem = replace(self._problem, data=data)

        def terms(values: Values, scalar: jax.Array) -> Values:
            handler = functools.partial(UnknownParams, scalar=scalar)
            return problem.trace(values, in_support=False, handler=handler).log_terms()

        try:
            return stage(terms, values, 0.7).on_host(values, 0.7)
        except (Error, ValueError, IndexError, AssertionError):  # it may insist on an order
            return None

    def _agree(self, before: Values | None, after: Values | None) -> bool:
        if before is None or after is None or before.keys() != after.keys():
            return False
        return all(self._are_same_terms(before[name], after[name]) for name in before)

    def _are_same_terms(self, before: np.ndarray, after: np.ndarray) -> bool:
        """Whether a site's terms have stayed in place, or have moved with the rotation."""
        if before.shape != after.shape:
            return False
        axes = [(axis, size) for axis, size in enumerate(before.shape) if size in self._lengths]
        if not axes:  # a reshape may have merged the rows with another axis
            before, after = np.sort(before, None), np.sort(after, None)
        expected = [before, *(before.take(self._rotation(size), axis) for axis, size in axes)]
        tolerance = float(np.finfo(float_type()).eps) ** 0.5
        return any(np.allclose(x, after, tolerance, tolerance, equal_nan=True) for x in expected)


def _arbitrary_values(problem: Problem) -> dict[str, np.ndarray]:
    """Return values of the latents that vary between entries, so that a wrong pairing shows."""
    values = problem.probe_values()
    for name, site in problem.latents.items():
        if site.discrete and not site.has_fixed_total and site.shape:
            alternating = (1 + np.indices(site.shape).sum(0)) % 2
            values[name] = np.minimum(values[name] + alternating, site.bounds[1]).astype(int)
    return values


def _without_absent_values(problem: Problem) -> Problem:
    sites = {
        name: replace(site, kind="sample") if site.kind == "observe" and not site.has_data else site
        for name, site in problem.sites.items()
    }
    return replace(problem, model=_FillAbsentValues(problem.model), sites=sites)


class _FillAbsentValues(Handler):
    """Turns observed sites that have no data into latents, and fills in missing entries."""

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind != "observe":
            return forward(request)
        if request.value is None:
            return forward(request.replace(kind="sample"))
        if request.replace(mask=None).present is None:
            return as_drawn(forward(request))
        xp, value = to_common_backend(request.value)
        return forward(request.replace(value=with_fillers(request, xp.isnan(value))))
