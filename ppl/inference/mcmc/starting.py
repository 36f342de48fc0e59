"""Placing the chains: each climbs from its own random start, and keeps a mode if it finds one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.inference.mcmc.chains import Chain
from ppl.inference.quasi_newton import DENSE_LIMIT, Ascent
from ppl.inference.whitening import Metric

_MOST_STEPS = 200
_FEWEST_CLIMBS = 4
_SUPERCHAINS = 8
_EXTRA_CLIMBS = 6  # once two modes have turned up
_NEGLIGIBLE = 10.0  # a mode with e¹⁰ times less mass than the best, by Laplace's estimate


@dataclass(frozen=True, eq=False)
class _Mode:
    x: np.ndarray
    value: float
    gradient: np.ndarray
    metric: Metric

    @property
    def log_mass(self) -> float:
        return self.value + self.metric.log_volume

    def attracts(self, ascent: Ascent) -> bool:
        """Whether a climb is so close, and sees so nearly this mode's Gaussian, as to stop."""
        if not 0 <= self.value - ascent.value + 1e-3 < 2:
            return False
        z = self.metric.whiten(ascent.x - self.x)
        mismatch = z + self.metric.whiten_gradients(ascent.gradient)
        return bool(z @ z < 4 and mismatch @ mismatch < 0.01 + 0.1 * (z @ z))


def superchains(chains: int) -> int:
    """How many different starts there are. Chain n shares that of chain n % superchains.

    Nested R-hat needs such groups, and a few climbs serve any number of chains.
    """
    return chains if chains < 2 * _SUPERCHAINS else _SUPERCHAINS


def place_chains(chains: Sequence[Chain], starts: Any, climb: bool) -> list[int]:
    """Give each chain a position and a metric. Returns those moved out of a negligible mode."""
    sampler = chains[0].sampler
    for chain in chains:
        x, value, gradient = starts.draw(sampler.evaluate, chain.rng)
        steep = np.clip(np.abs(gradient), 1e-2, 1e20) if sampler.kernel.uses_gradients else 1.0
        chain.place(x, value, gradient, Metric.diagonal(np.ones(len(x)) / np.sqrt(steep)))
        chain.log_step = np.log(0.25)
    if not (climb and sampler.kernel.uses_gradients and sampler.dimension <= DENSE_LIMIT):
        return []
    modes: list[_Mode] = []
    reached: list[_Mode | None] = []
    while len(reached) < max(len(chains), _FEWEST_CLIMBS) + _EXTRA_CLIMBS * (len(modes) > 1):
        if len(reached) == 2 and not modes:
            return []  # there may be no mode at all, as in a centred hierarchy
        if len(reached) < len(chains):
            chain = chains[len(reached)]
            start = (
                chain.position,
                chain.log_density,
                chain.metric.restore_gradients(chain.gradient).astype(sampler.dtype),
            )
        else:
            start = starts.draw(sampler.evaluate, chains[0].rng)
        reached.append(_climb(Ascent(*start, tolerance=1e-3), sampler.evaluate, modes))
    return _move_to_modes(chains, reached, modes)


def _climb(ascent: Ascent, objective: Any, modes: list[_Mode]) -> _Mode | None:
    """Climb to a known mode, or to a new one, which joins `modes`."""
    while ascent.steps < _MOST_STEPS and not ascent.finished:
        ascent.step(objective)
        for mode in modes:
            if mode.attracts(ascent):
                return mode
    if not ascent.converged:
        return None
    modes.append(_Mode(ascent.x, ascent.value, ascent.gradient, Metric.from_root(ascent.root)))
    return modes[-1]


def _move_to_modes(
    chains: Sequence[Chain], reached: Sequence[_Mode | None], modes: Sequence[_Mode]
) -> list[int]:
    best = max(mode.log_mass for mode in modes)
    major = [mode for mode in modes if mode.log_mass > best - _NEGLIGIBLE]
    homes, moved = list(reached[: len(chains)]), []
    for number, chain in enumerate(chains):
        home = homes[number]
        if home is None:
            continue  # it starts where it is
        if home not in major:
            # It goes to the emptiest major mode, so that R-hat can show that there are several.
            home = homes[number] = min(major, key=homes.count)
            moved.append(number)
        chain.place(home.x, home.value, home.gradient, home.metric)
        chain.log_step = -0.25 * np.log(len(home.x))
    return moved
