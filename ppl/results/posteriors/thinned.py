"""Markov chains in which the largest sites keep running summaries, and only some draws."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppl.results import diagnostics
from ppl.results.posteriors.kinds import Arrays, Draws, frozen

_WITNESSES = 32


def witness_positions(size: int) -> np.ndarray:
    """The elements of a thinned site that keep all their draws, so that it can be judged."""
    return np.unique(np.linspace(0, size - 1, _WITNESSES).astype(int))


class ThinnedDraws(Draws):
    """The sites in `witnesses` hold only draws number 0, `every`, 2 * `every`, ...

    Their `probs`, or else their `means` and `sds`, come from all the draws.
    """

    kind = "thinned draws"

    def __init__(
        self,
        values: Arrays,
        stats: Arrays,
        probs: Arrays,
        means: Arrays,
        sds: Arrays,
        witnesses: Arrays,
        every: int,
    ) -> None:
        super().__init__(values, stats, probs)
        self._means, self._sds, self._witnesses = frozen(means), frozen(sds), frozen(witnesses)
        self.every = every

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stats["lp"].shape

    @functools.cached_property
    def _all(self) -> Draws:
        return Draws(self.values)

    @functools.cached_property
    def chains(self) -> Arrays:
        """The draws that all the sites have."""
        values, thinned = self._all.chains, self._witnesses
        return {name: x if name in thinned else x[:, :: self.every] for name, x in values.items()}

    def mean(self, name: str) -> np.ndarray:
        return self._means[name] if name in self._means else self._all.mean(name)

    def sd(self, name: str) -> np.ndarray:
        return self._sds[name] if name in self._sds else self._all.sd(name)

    def quantiles(self, name: str, levels: Sequence[float]) -> np.ndarray:
        return self._all.quantiles(name, levels)

    def probs(self, name: str, states: np.ndarray) -> np.ndarray:
        return self._probs[name] if name in self._probs else self._all.probs(name, states)

    def convergence(self, names: Sequence[str] | None = None) -> dict[str, diagnostics.Convergence]:
        """As for `Draws`, but of a thinned site only the witnesses are judged."""
        for name in set(self._witnesses).difference(self._convergence):
            shape = self.values[name].shape[2:]
            measures = np.full((3, math.prod(shape)), np.nan)
            measures[:, witness_positions(math.prod(shape))] = diagnostics.convergence(
                self._witnesses[name]
            )
            self._convergence[name] = diagnostics.Convergence(*measures.reshape(3, *shape))
        return super().convergence(names)

    def state(self) -> dict[str, Any]:
        running = {"means": self._means, "sds": self._sds, "witnesses": self._witnesses}
        return {**super().state(), **running, "every": self.every}
