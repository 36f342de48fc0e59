"""Initialising the chains, by maximising from random starts and keeping modes with real mass."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ppl.inference.core.starts import Starts
from ppl.inference.core.target import Target
from ppl.inference.mcmc.chains import Chain
from ppl.inference.mcmc.compiled import Sampler
from ppl.inference.mode_search import Modes, find_modes
from ppl.inference.mode_search.copies import LabelCopies
from ppl.inference.mode_search.layout import Layout
from ppl.inference.mode_search.masses import NEGLIGIBLE
from ppl.inference.mode_search.maxima import LocalMaximum
from ppl.numerics.evaluation import Objective
from ppl.numerics.metrics import LowRankMetric
from ppl.numerics.quasi_newton import DENSE_LIMIT
from ppl.tracing.problem import Problem, Values

_SUPERCHAINS = 8
_FEWEST_STARTS = 4
_MOST_DRAWS = 20  # attempts to draw a start at which the density is not extremely low
# A start is extremely low if it falls short of the best log density by this multiple of it.
_EXTREME_SHORTFALL = 1e4
# A typical draw's log density is below the mode's by less than this plus the dimension.
_TYPICAL_DROP = 3

Start = tuple[np.ndarray, float, np.ndarray]  # a point, its log density and its gradient


class StartSource(Protocol):
    """`Starts`, in the coordinates that a kernel works in."""

    problem: Problem

    @property
    def slices(self) -> dict[str, slice] | None:
        """Each site's slice of the coordinates, or None if modes cannot be searched for in them."""

    def draw(self, objective: Objective, rng: np.random.Generator) -> Start: ...

    def disperse(self, count: int, rng: np.random.Generator, tied: bool) -> np.ndarray: ...

    def is_copy(self, x: np.ndarray, mode: LocalMaximum, /) -> bool: ...


class TargetStarts(Starts):
    """The `StartSource` of a `Target`."""

    def __init__(self, target: Target, init: Values | None) -> None:
        super().__init__(target, init)
        self.problem = target.problem
        self.slices, self.is_copy = target.space.slices, LabelCopies(target)


def superchains(chains: int) -> int:
    """The number of distinct starting points. Chain n shares that of chain n % superchains.

    Nested R-hat needs groups of chains with a common start, and a few optimisations then serve any
    number of chains.
    """
    return chains if chains < 2 * _SUPERCHAINS else _SUPERCHAINS


def start_chains(chains: Sequence[Chain], source: StartSource, rng: np.random.Generator) -> Modes:
    """Put each chain at a random start, and search for modes from these and dispersed points."""
    sampler = chains[0].sampler
    streams = [chain.rng for chain in chains] + [rng] * (_FEWEST_STARTS - len(chains))
    starts = [source.draw(sampler.evaluate, stream) for stream in streams]
    modes = Modes.unknown(len(starts))
    if source.slices is not None and sampler.can_maximize:
        points = np.array([x for x, _, _ in starts])
        layout = Layout.of(source.problem, source.slices)
        modes = find_modes(
            sampler.with_gradients, source.disperse, rng, points, source.is_copy, layout
        )
    highest = max(modes.best.value if modes.best else -np.inf, *(value for _, value, _ in starts))
    for chain, start, mode in zip(chains, starts, modes.reached, strict=False):
        # No sampler recovers from an extremely poor start, as where a recursion explodes.
        for _ in range(_MOST_DRAWS if mode is None else 0):
            if start[1] > highest - _EXTREME_SHORTFALL * (100 + abs(highest)):
                break
            start = max(start, source.draw(sampler.evaluate, chain.rng), key=lambda x: x[1])
        _place_at_start(chain, start)
    return modes


def _place_at_start(chain: Chain, start: Start) -> None:
    x, value, gradient = start
    size = np.clip(np.abs(gradient), 1e-2, 1e20) if chain.sampler.kernel.uses_gradients else 1.0
    chain.place(x, value, gradient, LowRankMetric.diagonal(np.ones(len(x)) / np.sqrt(size)))
    chain.log_step = np.log(0.25)


def move_to_modes(
    chains: Sequence[Chain],
    modes: Modes,
    wanted: Sequence[LocalMaximum],
    *,
    spread: bool,
    at_modes: bool,
) -> list[int]:
    """Move chains to the `wanted` modes, and list those whose starts led to negligible modes.

    With `spread`, the chains are assigned to the modes in turn, and otherwise each keeps its own.
    `at_modes` says that the chains should start at their modes. Without either, only the chains
    that were heading for a negligible mode are moved.
    """
    if modes.best is None:
        return []
    dimension, moved = chains[0].sampler.dimension, []
    for number, chain in enumerate(chains):
        own = modes.reached[number]
        if own is None and modes.final_values[number] > modes.best.value - NEGLIGIBLE - dimension:
            if not spread:
                continue  # it may be heading for a region with mass but no mode, such as a funnel
        elif own not in modes.maxima:
            moved.append(number)
        elif not (spread or (at_modes and dimension <= DENSE_LIMIT)):
            continue
        chosen = own if own in modes.maxima and not spread else wanted[number % len(wanted)]
        _place_at_mode(chain, chosen or modes.best)
    return moved


def _place_at_mode(chain: Chain, mode: LocalMaximum) -> None:
    adaptation = chain.sampler.kernel.adaptation
    if adaptation.is_adaptive:
        chain.place(mode.x, mode.value, mode.gradient, mode.metric)
        chain.log_step = first_log_step(chain.sampler)
    elif adaptation.starts_near_mode:
        _place_at_start(chain, _draw_near(mode, chain))
    else:
        _place_at_start(chain, (mode.x, mode.value, mode.gradient))


def _draw_near(mode: LocalMaximum, chain: Chain) -> Start:
    """Draw from the normal approximation at a mode, or take the mode if the draw is far too low.

    A kernel whose step suits the bulk of the posterior can reject every move from the mode itself,
    or from a steep tail. Nothing shortens an untuned step, so it must start in the bulk.
    """
    x = mode.x + mode.metric.unwhiten(chain.rng.standard_normal(len(mode.x)))
    value, gradient = chain.sampler.evaluate(x)
    if value > mode.value - len(x) - _TYPICAL_DROP:
        return x, value, gradient
    return mode.x, mode.value, mode.gradient


def first_log_step(sampler: Sampler) -> float:
    """The log step for a standard normal (for a random walk, Gelman, Roberts & Gilks, 1996)."""
    if sampler.kernel.uses_gradients:
        return -0.25 * np.log(sampler.dimension)
    return np.log(2.38 / np.sqrt(sampler.dimension))
