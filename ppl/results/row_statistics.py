"""Refusing new data on which a model would recompute a statistic of its rows, such as a mean.

The model is traced on the fitted rows, on the new ones, and on both together. What it computes
from the data for either set must be the same beside the other set as alone. Only the data at hand
are tried, so a statistic that has kept its value passes, however it is written.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ppl.errors import DataError
from ppl.results.matching import row_plates
from ppl.runtime.assignments import Assignment, assignments
from ppl.runtime.internals import is_traced
from ppl.runtime.precision import float_type
from ppl.runtime.program import stage
from ppl.runtime.source import Line, at
from ppl.tracing.binding import Data
from ppl.tracing.data_inputs import DataInputs, Model, Place, run_blank
from ppl.tracing.pooled import PooledRows, row_counts
from ppl.tracing.preset import ByIdentity
from ppl.tracing.problem import Problem

Inputs = Mapping[Place, np.ndarray]
# Whether two values agree on the rows that two runs share.
Agreement = Callable[[np.ndarray, np.ndarray], bool]

_MOST_TABLES = 3  # A list of separate series would have one for each.
_MARGIN = 32  # rows that a lag or a moving window may reach
_MOST_LINES = 3


class _CannotRun(Exception):
    """The model does not accept a selection of rows."""


def refuse_recomputed_statistics(model: Model, fitted: Problem, new: Problem) -> None:
    """Raise if `model`, which has the fitted constants, would treat new rows on other terms."""
    if fitted.windows or fitted.own_rows:
        return  # Rows that are held in parts were checked for this before the fit.
    for sizes in row_counts(fitted.data, new.data)[:_MOST_TABLES]:
        rows = PooledRows(fitted.data, new.data, sizes)
        if rows.are_the_same:
            continue
        try:
            _Comparison(model, fitted, new, rows).on_all_rows()
        except _CannotRun:
            with contextlib.suppress(_CannotRun):
                _Comparison(model, fitted, new, rows).at_fixed_size()


class _Comparison:
    """Runs of a model on selections of the fitted and the new rows."""

    def __init__(self, model: Model, fitted: Problem, new: Problem, rows: PooledRows) -> None:
        self.model, self.fitted, self.new, self.rows = model, fitted, new, rows
        self.names: list[str] = []

    def on_all_rows(self) -> None:
        old, new = self.rows.fitted, self.rows.new
        joint = self._trace(self.rows.take(np.r_[old, new]))
        shapes = {name: site.shape for name, site in self.new.sites.items()}
        self._choose_sites(
            {k for k, x in joint.sites.items() if np.shape(x.value) != shapes.get(k)}
        )
        if not self.names:
            return
        with _running():
            old_first = joint.of(self.names)
        old_alone, new_alone = self._inputs(old), self._inputs(new)
        if not (_changed(old_alone, old_first, _starts) or _changed(new_alone, old_first, _ends)):
            return
        new_first = self._inputs(np.r_[new, old])
        repeating = functools.cache(lambda: self._repeating(np.r_[old, new], old_first))
        for own, others, alone, first, last in (
            (new, old, new_alone, new_first, old_first),
            (old, new, old_alone, old_first, new_first),
        ):
            by_later, by_earlier = _changed(alone, first, _starts), _changed(alone, last, _ends)
            one_way = by_later ^ by_earlier
            suspects = (by_later & by_earlier) | (one_way and one_way & repeating())
            self._check(own, others, {place: x for place, x in alone.items() if place in suspects})

    def _choose_sites(self, of_rows: set[str]) -> None:
        """The sites that new data compute afresh. A prior has no part once it has a posterior.

        With no observed rows, the statistics are the observation, and are meant to be the new ones.
        """
        if of_rows & self.new.of_kind("observe").keys():
            for name, site in self.new.of_kind("sample", "observe", "deterministic").items():
                has_grown = site.shape != self.fitted.sites.get(name, site).shape
                if name in of_rows or has_grown or site.kind == "deterministic":
                    self.names.append(name)

    def _repeating(self, rows: np.ndarray, once: Inputs) -> set[Place]:
        """The values of rows that repeat when the rows do.

        A lag or a running sum looks one way only, and is meant to: it goes on through a repeated
        series. Codes in order of appearance and `t - t[0]` look one way too, but they repeat.
        """
        twice = self._inputs(np.r_[rows, rows])
        of_rows = _changed(once, twice, lambda x, y: x.shape == y.shape)
        return of_rows - _changed(once, twice, _starts) - _changed(once, twice, _ends)

    def _check(self, own: np.ndarray, others: np.ndarray, suspects: Inputs) -> None:
        """Refuse a suspect that depends on what distant rows hold, and not just on their number."""
        if not suspects:
            return
        middle = own.take(np.arange(-_MARGIN, len(own) + _MARGIN), mode="wrap")
        length = len(others) * math.ceil(len(middle) / len(others))
        among_own, among_others = (
            self.rows.take(np.r_[np.resize(side, length), middle, np.resize(side, length)])
            for side in (own, others)
        )
        total = 2 * length + len(middle)

        def agree(alone: np.ndarray | None, x: np.ndarray, y: np.ndarray) -> bool:
            if x.ndim != y.ndim:
                return True
            like = x.shape if alone is None or alone.ndim != x.ndim else alone.shape
            kept = [len(own) if size == total else size for size in like]
            grown = np.greater(x.shape, kept)
            return _close(_centre(x, kept, grown), _centre(y, kept, grown))

        control, mixed = self._inputs_on(among_own), self._inputs_on(among_others)
        changed = [
            place
            for place, alone in suspects.items()
            if place in control and place in mixed
            if not agree(alone, control[place], mixed[place])
        ]
        self._refuse(changed, among_own, among_others, total, functools.partial(agree, None))

    def at_fixed_size(self) -> None:
        """For a model that needs just so many rows: swap half of the new rows for fitted ones."""
        new, count = self.rows.new, len(self.rows.new)
        sites = self.new.sites.items()
        plates = {name for name, plate in self.new.plates.items() if plate.size == count}
        of_rows = {name for name, site in sites if count in site.shape}
        if count < 2 or self.rows.hold_the_same_numbers:
            return
        self._choose_sites(of_rows | (self.new.of_kind("observe").keys() if plates else set()))
        old = np.resize(self.rows.fitted, count)
        for half in np.array_split(np.arange(count), 2) if self.names else ():
            own, rest, others = new[half], np.delete(new, half), np.delete(old, half)
            # The rows at the two ends are left out, since np.roll joins them.
            edge = int(len(own) > 2)
            changed = []
            for start in (0, len(rest)):
                pair = [
                    self.rows.take(np.r_[side[:start], own, side[start:]], keep_labels=True)
                    for side in (rest, others)
                ]
                agree = functools.partial(
                    _agree_within, slice(start + edge, start + len(own) - edge), count
                )
                changed.append(_changed(self._inputs_on(pair[0]), self._inputs_on(pair[1]), agree))
            self._refuse(sorted(changed[0] & changed[1]), pair[0], pair[1], count, agree)

    def _trace(self, data: Data) -> DataInputs:
        with _running():
            return DataInputs(self.model, data, self.new.like)

    def _inputs(self, rows: np.ndarray) -> Inputs:
        return self._inputs_on(self.rows.take(rows))

    def _inputs_on(self, data: Data) -> Inputs:
        with _running():
            return self._trace(data).of(self.names)

    def _refuse(
        self, places: list[Place], control: Data, mixed: Data, count: int, agree: Agreement
    ) -> None:
        """Raise for values that differ between two runs on `count` rows, if that matters."""
        if not places:
            return
        run = self._trace(control)
        # A model that draws numbers of its own differs on the same rows too.
        unsteady = _changed(run.of(self.names), self._inputs_on(control), _close)
        places = [place for place in places if place not in unsteady]
        if not places or self._is_renumbering(control, mixed, count, agree):
            return
        use = run.line(places[0])
        lines = dict.fromkeys([*self._sources(use, control, mixed, agree)[:_MOST_LINES], use])
        raise DataError(
            "The model computes a statistic across the rows of its data, such as a mean, a "
            "maximum, ranks or codes. The new rows would give it another value than the fit used. "
            "Keep the fitted value with ppl.constant, outside the rows' plate, as in "
            "x - ppl.constant('centre', x.mean()); make codes with ppl.Groups(ids).codes. If the "
            "new rows' own value is meant, compute it outside the model and pass it in."
            + "".join(map(at, lines))
        )

    def _is_renumbering(self, control: Data, mixed: Data, count: int, agree: Agreement) -> bool:
        """Whether latents are only numbered otherwise, and each row still gets its own.

        The codes of np.unique are right if its values label a plate, or are a process's inputs.
        """
        layouts = [
            [(site.plates, np.shape(site.value)) for site in self._trace(data).sites.values()]
            for data in (control, mixed)
        ]
        latents = self.new.latents
        if layouts[0] == layouts[1] and not any(site.has_process for site in latents.values()):
            return False
        rows = row_plates(self.fitted)
        model = ByIdentity(self.model, [k for k, x in latents.items() if rows & set(x.axes)])

        def of_rows(data: Data) -> dict[Any, Any]:
            run = model.run(data, self.new.like)
            sites = {name: (run[name].distribution, run[name].value) for name in self.names}
            leaves = jax.tree.flatten_with_path(sites)[0]
            return {str(path): x for path, x in leaves if count in np.shape(x)}

        with contextlib.suppress(_CannotRun), _running():
            found = [stage(functools.partial(of_rows, x)).on_host() for x in (control, mixed)]
            return not _changed(found[0], found[1], agree)
        return False

    def _sources(self, use: Line, control: Data, mixed: Data, agree: Agreement) -> list[Line]:
        """The lines that set a variable to a value that differs between two runs."""
        if use is None:
            return []
        with contextlib.suppress(_CannotRun), _running():
            before, after = (self._variables(data, use[0]) for data in (control, mixed))
            return [key[0] for key, x in before.items() if not agree(x, after.get(key, x))]
        return []

    def _variables(self, data: Data, file: str) -> dict[Assignment, np.ndarray]:
        """The numbers that the model computes from its data, and assigns in this file."""
        found: dict[Assignment, Any] = {}

        def run(scalar: Any) -> None:
            model = functools.partial(run_blank, self.model, data, self.new.like, scalar)
            with jax.ensure_compile_time_eval():  # so that jnp.mean(x) has a value
                found.update(assignments(model, file))

        jax.eval_shape(run, 0.0)
        return {
            key: np.asarray(x)
            for key, x in found.items()
            if isinstance(x, np.ndarray | np.number | jax.Array | float | int) and not is_traced(x)
        }


@contextlib.contextmanager
def _running() -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except Exception as error:  # The user's code may fail in any way on rows it never expected.
        raise _CannotRun from error


def _changed(before: Inputs, after: Inputs, agree: Agreement) -> set[Place]:
    return {place for place, x in before.items() if place in after and not agree(x, after[place])}


def _close(x: np.ndarray, y: np.ndarray) -> bool:
    if x.shape != y.shape or x.dtype.kind != "f" or y.dtype.kind != "f":
        return np.array_equal(x, y)
    rounding = np.finfo(float_type()).eps ** 0.5 * np.abs(x).max(initial=0, where=np.isfinite(x))
    return np.allclose(x, y, 0, rounding, equal_nan=True)


def _starts(part: np.ndarray, whole: np.ndarray) -> bool:
    return part.ndim == whole.ndim and _close(part, whole[tuple(map(slice, part.shape))])


def _ends(part: np.ndarray, whole: np.ndarray) -> bool:
    return _starts(np.flip(part), np.flip(whole)) if part.ndim else _starts(part, whole)


def _centre(array: np.ndarray, shape: list[int], grown: np.ndarray) -> np.ndarray:
    """A block of this shape: from the middle of the `grown` axes, and the start of the others."""
    starts = np.where(grown, np.subtract(array.shape, shape).clip(0) // 2, 0).astype(int)
    return array[tuple(map(slice, starts, starts + np.array(shape, int)))]


def _agree_within(rows: slice, count: int, x: np.ndarray, y: np.ndarray) -> bool:
    """Compare some of `count` rows. Arrays of another length may be any subset, and pass."""
    if x.shape != y.shape or (x.size > 1 and count not in x.shape):
        return True
    index = tuple(rows if size == count else slice(None) for size in x.shape)
    return _close(x[index], y[index])
