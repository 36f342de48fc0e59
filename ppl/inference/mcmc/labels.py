"""Gives the components of a mixture the same labels in every chain.

What belongs to a component is guessed from the sites' shapes. A guess is used only if relabelling
by it leaves the model's density unchanged, so R-hat still shows any difference but one of labels.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.runtime.batching import map_rows_on_host
from ppl.structure.sampled import Sampled
from ppl.tracing.problem import Problem, Values
from ppl.tracing.survey import SiteInfo

_MOST_GUESSES = 48
_MOST_LABELS = 1000
_COMPARED_DRAWS, _CHECKED_DRAWS = 100, 3

Draws = Mapping[str, np.ndarray]  # with the draws along a first axis


@dataclass(frozen=True)
class _Axes:
    """The components run along these axes of a site."""

    name: str
    axes: tuple[int, ...]

    @property
    def names(self) -> Sequence[str]:
        return (self.name,)

    def permuted(self, draws: Draws, order: np.ndarray) -> Draws:
        array = draws[self.name]
        for axis in self.axes:
            array = array.take(order, axis + 1)
        return {self.name: array}

    def components(self, draws: Draws) -> np.ndarray:
        array, axes = draws[self.name], [axis + 1 for axis in self.axes]
        if len(axes) == 2:
            array, axes = array.diagonal(0, *axes), [-1]
        return np.moveaxis(array, axes[0], 1)


@dataclass(frozen=True)
class _Sites:
    """Each row names a site for each component, as ("low", "high") does."""

    rows: tuple[Sequence[str], ...]

    @property
    def names(self) -> Sequence[str]:
        return [name for row in self.rows for name in row]

    def permuted(self, draws: Draws, order: np.ndarray) -> Draws:
        return {row[new]: draws[row[old]] for row in self.rows for new, old in enumerate(order)}

    def components(self, draws: Draws) -> np.ndarray:
        table = np.array([[draws[name] for name in row] for row in self.rows])
        return np.moveaxis(table, (2, 1), (0, 1))


@dataclass(frozen=True)
class _Share:
    """A site is the weight of one of two components."""

    name: str

    @property
    def names(self) -> Sequence[str]:
        return (self.name,)

    def permuted(self, draws: Draws, order: np.ndarray) -> Draws:
        return {self.name: 1 - draws[self.name]} if order[0] else {}

    def components(self, draws: Draws) -> np.ndarray:
        return np.stack([draws[self.name], 1 - draws[self.name]], 1)


@dataclass(frozen=True)
class _States:
    """The values of a finite site are labels."""

    name: str
    lowest: int

    def permuted(self, draws: Draws, order: np.ndarray) -> Draws:
        labels = (np.argsort(order) + self.lowest).astype(draws[self.name].dtype)
        return {self.name: labels[draws[self.name] - self.lowest]}


@dataclass(frozen=True)
class Guess:
    """Where the latents tell `count` components apart."""

    count: int
    continuous: Sequence[Any]
    finite: Sequence[_States]

    def permuted(self, draws: Draws, order: np.ndarray) -> dict[str, np.ndarray]:
        """The draws in which component k is what component `order[k]` was."""
        result = dict(draws)
        for part in (*self.continuous, *self.finite):
            result |= part.permuted(result, order)
        return result

    def components(self, draws: Draws) -> np.ndarray:
        """The continuous latents as (draw, component, coordinate)."""
        parts = [part.components(draws) for part in self.continuous]
        return np.concatenate([x.reshape(len(x), self.count, -1) for x in parts], -1, dtype=float)


def state_count(site: SiteInfo) -> int:
    return int(site.bounds[1] - site.bounds[0]) + 1


def label_site(latents: Mapping[str, SiteInfo]) -> SiteInfo | None:
    """The finite latent that is most likely to assign rows to components."""
    finite = [x for x in latents.values() if x.finite and 1 < state_count(x) <= _MOST_LABELS]
    return max((site for site in finite if site.size), key=lambda site: site.size, default=None)


def guesses(latents: Mapping[str, SiteInfo], count: int) -> Iterator[Guess]:
    """The likeliest guess, and then those that differ from it in one choice, in two, and so on."""
    choices = list(_choices(latents, count))
    changes = [(number, x) for number, options in enumerate(choices) for x in options[1:]]

    def all_guesses() -> Iterator[Guess]:
        for size in range(min(len(choices), 3) + 1):
            for changed in map(dict, itertools.combinations(changes, size)):
                parts = [changed.get(i, options[0]) for i, options in enumerate(choices)]
                finite = [part for part in parts if isinstance(part, _States)]
                continuous = [part for part in parts if part and part not in finite]
                if len(changed) == size and continuous:
                    yield Guess(count, continuous, finite)

    if any(not isinstance(options[0], _States) for options in choices):
        yield from itertools.islice(all_guesses(), _MOST_GUESSES)


def _choices(latents: Mapping[str, SiteInfo], count: int) -> Iterator[list[Any]]:
    """For each site or set of like sites, how it may hold the components. None is not at all."""
    alike = _like_sites(latents)
    sets = [names for names in alike if len(names) % count == 0]
    for names in sets:
        rows = len(names) // count
        in_runs = _Sites(tuple(names[i * count : (i + 1) * count] for i in range(rows)))
        in_turn = _Sites(tuple(names[i::rows] for i in range(rows)))
        yield [*dict.fromkeys([in_runs, in_turn]), None]
    for name, site in latents.items():
        is_in_set = any(name in names for names in sets)
        axes = [axis for axis, size in enumerate(site.shape) if size == count and site.size]
        along = [_Axes(name, x) for x in (*zip(axes), *itertools.combinations(axes, 2))]
        if site.finite and state_count(site) == count:
            is_main = site is label_site(latents)
            yield [_States(name, int(site.bounds[0])), *[None] * (not is_main)]
        elif along and not site.discrete:
            yield [None, *along] if is_in_set else [*along, None]
        if count == 2 and site.bounds == (0, 1) and not (site.discrete or site.event_dim):
            yield [None, _Share(name)] if is_in_set or along else [_Share(name), None]


def _like_sites(latents: Mapping[str, SiteInfo]) -> list[tuple[str, ...]]:
    groups = defaultdict(list)
    for name, site in latents.items():
        if site.size and not site.discrete:
            groups[site.family, site.shape].append(name)
    return [tuple(names) for names in groups.values()]


def best_order(scores: np.ndarray) -> np.ndarray:
    """The column for each row, all different, with the highest total score."""
    if len(set(best := scores.argmax(1))) == len(scores):
        return best
    from scipy.optimize import linear_sum_assignment  # which takes a second to import

    return linear_sum_assignment(scores, maximize=True)[1]


def rounding(level: Any, dtype: Any) -> Any:
    """How much a log density may change when its terms are added in another order."""
    return 1000 * np.finfo(dtype).eps ** 0.75 * (1 + abs(level)) ** 0.5


class Terms(Sampled):
    """A model's terms: all those of continuous latents, and at most `most` of any other site."""

    def __init__(self, problem: Problem, example: Values, most: float = np.inf) -> None:
        continuous = [name for name, site in problem.latents.items() if not site.discrete]
        log_terms = functools.partial(problem.log_terms, in_support=False)
        super().__init__(log_terms, example, most, whole=continuous)

    def totals(self, draws: Draws) -> np.ndarray:
        """The log joint at each draw, up to a constant."""
        rows = (dict(zip(draws, row, strict=True)) for row in zip(*draws.values(), strict=True))
        return np.array([sum(x.sum() for x in self(row).values()) for row in rows])


def aligned(problem: Problem, chains: Draws) -> tuple[dict[str, np.ndarray], tuple[int, ...]]:
    """Relabel whole chains, (chain, draw, ...), to match the first. Also says which ones were."""
    result, changed = dict(chains), []
    candidates = [x for count in component_counts(problem) for x in guesses(problem.latents, count)]
    count, length = chains[next(iter(problem.latents))].shape[:2]
    terms = functools.cache(lambda: Terms(problem, {k: chains[k][0, 0] for k in problem.latents}))
    for chain in range(1, count) if candidates and length > 1 else ():
        first, own = ({k: chains[k][number] for k in problem.latents} for number in (0, chain))
        if (draws := _relabelled(terms, candidates, own, first)) is not None:
            for name, array in _with_deterministics(problem, draws, length).items():
                if array is not own.get(name):
                    result[name] = (
                        result[name].copy() if result[name] is chains[name] else result[name]
                    )
                    result[name][chain] = array
            changed.append(chain)
    return result, tuple(changed)


def component_counts(problem: Problem) -> list[int]:
    """How many components there may be. A factor may be a mixture's density, written out."""
    counts = {state_count(site)} if (site := label_site(problem.latents)) else set()
    if any(site.has_mixture or site.kind == "factor" for site in problem.sites.values()):
        sizes = {n for x in problem.latents.values() if not x.discrete for n in x.shape}
        counts |= sizes | {2, *map(len, _like_sites(problem.latents))}
    return sorted(count for count in counts if 1 < count <= _MOST_LABELS)


def _relabelled(
    terms: Callable[[], Terms], candidates: list[Guess], own: Draws, model: Draws
) -> Draws | None:
    few = _spread(own, _CHECKED_DRAWS)
    compared = _spread(own, _COMPARED_DRAWS), _spread(model, _COMPARED_DRAWS)
    for guess in candidates:
        distances = _distances(*map(guess.components, compared))
        order = best_order(-distances)
        if np.trace(distances) - np.trace(distances[:, order]) < 1:
            continue  # the chains are alike as they are, as when each visits every labelling
        before, after = terms().totals(few), terms().totals(guess.permuted(few, order))
        if (abs(after - before) <= rounding(before, before.dtype)).all():
            return guess.permuted(own, order)
    return None


def _spread(draws: Draws, count: int) -> Draws:
    return {name: x[:: -(-len(x) // count)] for name, x in draws.items()}


def _distances(own: np.ndarray, model: np.ndarray) -> np.ndarray:
    """Squared, in sds, between the mean of each component of `model` and each of `own`."""
    with np.errstate(all="ignore"):
        scale, centre = np.sqrt((own.var(0) + model.var(0)).mean(0)), model.mean((0, 1))
        rows, columns = (
            np.nan_to_num((x.mean(0) - centre) / scale, posinf=0, neginf=0) for x in (model, own)
        )
    return (rows**2).sum(1)[:, None] - 2 * rows @ columns.T + (columns**2).sum(1)


def _with_deterministics(problem: Problem, draws: Draws, length: int) -> Draws:
    def recorded(values: Draws, _: Any) -> dict[str, Any]:
        run = problem.trace(values)
        return {name: run[name].value for name in problem.of_kind("deterministic")}

    if not problem.of_kind("deterministic"):
        return draws
    return {**draws, **map_rows_on_host(recorded, draws, np.arange(length))}
