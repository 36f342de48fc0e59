"""A model on one part of its rows at a time, for engines that take minibatches."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ppl.distributions.restricted import Limits
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.errors import DataError, Error, StructureError
from ppl.runtime.jaxpr.digests import digest
from ppl.runtime.user_code.source import at
from ppl.tracing.checks import rows
from ppl.tracing.data.binding import Data
from ppl.tracing.data.parts import FileParts, Parts, parts_of
from ppl.tracing.frozen.freezing import freeze
from ppl.tracing.preparation import prepare, prepare_part
from ppl.tracing.problem import Problem
from ppl.tracing.supports.limits import tightest, with_limits


class _Resized(Handler):
    """For a model that sizes its plate by the number of all the rows, not by len(...)."""

    def __init__(self, model: Callable[..., Any], size: int, length: int) -> None:
        super().__init__(model)
        self.size, self.length = size, length

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind == "plate" and request.plates[0].size == self.size:
            plate = request.plates[0]
            batch = plate.batch_size if (plate.batch_size or 0) < self.length else None
            plate = replace(plate, size=self.length, labels=None, batch_size=batch)
            request = request.replace(plates=(plate,))
        return forward(request)


class Windows:
    """Each window is an ordinary, checked problem. `first` is the one that a fit describes."""

    def __init__(self, model: Callable[..., Any], parts: Parts) -> None:
        self._model, self._parts = freeze(model), parts
        self.size, self.count = parts.size, parts.count
        self._checked: dict[int, Problem] = {}  # without their data
        self._digests: dict[int, str] = {}  # of each part, as it was first read
        self._limits: dict[str, Limits] = {}  # that all the rows put on the latents
        self.first = self._prepare(0, parts.read(0))

    def check_rows(self) -> None:
        """Find the plate of the rows, and make sure that each row has terms of its own."""
        length = self._parts.length(0)
        model_on = functools.partial(self.resized, self._model)
        self._of_rows, self.half = rows.sites_of_rows(self.first, length, model_on)
        self._facts = rows.common_facts(self.first, self._of_rows)
        plates = self.first.plates.items()
        names = [name for name, plate in plates if plate.size != self.half.plates[name].size]
        self.plate = names[0] if names else ""
        for site in self.first.of_kind("sample", "observe", "factor").values():
            if site.name in self._of_rows and self.plate not in site.axes:
                raise StructureError(
                    f"The data are read in parts, so site {site.name!r} must be in the one plate "
                    "of the rows: `with ppl.plate('row', len(y), batch_size=1000) as index`."
                    + at(site.line)
                )
        if not names:
            raise StructureError("No site of the model reads the rows of the data.")
        if any(site.support_moves for site in self.first.of_kind("observe").values()):
            self._limits = tightest((window.limits for window in self), but=self._of_rows)
            self._checked = {k: with_limits(x, self._limits) for k, x in self._checked.items()}
            self.first = with_limits(self.first, self._limits)

    def resized(self, function: Callable[..., Any], length: int) -> Callable[..., Any]:
        return _Resized(function, self.size, length)

    def share(self, number: int) -> float:
        return self._parts.length(number) / self.size

    def weighted(self, problem: Problem) -> Problem:
        """Let the rows of a window, for a model or a guide, stand for all the rows."""
        if (plate := problem.plates.get(self.plate)) is None:
            return problem
        heavy = replace(plate, weight=self.size / plate.size)
        return replace(problem, plates={**problem.plates, self.plate: heavy})

    def digest(self) -> str:
        """A hash of all the rows, which takes a pass over them."""
        parts = map(self._parts.read, range(self.count))
        return digest([_digest_of(part) for part in parts])

    def as_fitted(self) -> Iterator[Problem]:
        """The windows again. It refuses rows that are not those of the first reading."""
        for number, window in enumerate(self):
            if _digest_of(window.data) != self._digests[number]:
                raise DataError(
                    "The data were read in parts, and reading them again gives other rows than the "
                    "fitted ones. Fit a stream or a file whose rows are the same at every pass."
                )
            yield window

    def joined(self, parts: Iterable[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """Put together arrays by site, one set for each window, in the order of all the rows."""
        whole: dict[str, np.ndarray] = {}
        for number, arrays in enumerate(parts):
            index = self._parts.row(number, np.arange(self._parts.length(number)))
            for name, array in arrays.items():
                if self.plate not in (axes := self.first.sites[name].axes):
                    whole.setdefault(name, array)
                    continue
                axis = axes.index(self.plate)
                if name not in whole:
                    whole[name] = np.empty(
                        (*array.shape[:axis], self.size, *array.shape[axis + 1 :])
                    )
                whole[name][(*[slice(None)] * axis, index)] = array
        return whole

    def __iter__(self) -> Iterator[Problem]:
        return map(self.read, range(self.count))

    def read(self, number: int) -> Problem:
        data = self._parts.read(number)
        if number not in self._digests:
            self._digests[number] = _digest_of(data)
        if number in self._checked:
            return replace(self._checked[number], data=data)
        problem = with_limits(self._prepare(number, data), self._limits)
        facts = rows.common_facts(problem, self._of_rows)
        rows.require_same_facts(self._facts, facts, "Two parts of the data")
        if isinstance(self._parts, FileParts):
            self._checked[number] = replace(problem, data=Data({}))
        return problem

    def _prepare(self, number: int, data: Data) -> Problem:
        def in_the_whole(match: re.Match[str]) -> str:
            position = int(match[1])
            return f"row {self._parts.row(number, position) if position < length else position}"

        length = self._parts.length(number)
        try:
            return prepare_part(self.resized(self._model, length), data)
        except DataError as error:
            raise DataError(re.sub(r"\brow (\d+)", in_the_whole, str(error))) from None


def _digest_of(data: Data) -> str:
    return digest(list(data.arguments.items()))


def prepare_in_windows(model: Callable[..., Any], data: Any, **options: Any) -> Problem:
    """As `prepare`. If the data are too large to hold, it is of the first of its `windows`."""
    parts = parts_of(model, data)
    if parts is None or parts.count == 1:
        return prepare(model, data if parts is None else parts.read(0), **options)
    if not isinstance(parts, FileParts):
        windows = Windows(model, parts)
    elif (windows := _if_batched(model, parts)) is None:  # type: ignore[assignment]
        return prepare(model, data, **options)
    windows.check_rows()
    return replace(windows.first, windows=windows)


def _if_batched(model: Callable[..., Any], parts: FileParts) -> Windows | None:
    """A model that does not ask for minibatches gets all of a file, like any other array."""
    try:
        windows = Windows(model, parts)
    except DataError:
        raise
    except (Error, IndexError):  # it may need all the rows; if not, the error comes again
        return None
    plates = windows.first.plates.values()
    return windows if any(x.batch_size and x.size == parts.length(0) for x in plates) else None
