"""Markov chains in which the largest sites are thinned, to save memory."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ppl.results import diagnostics
from ppl.results.posteriors.base import Arrays, read_only_arrays
from ppl.results.posteriors.kinds import Draws

_MONITORED_ELEMENTS = 32


def monitored_positions(size: int) -> np.ndarray:
    """Return the flat positions of the elements of a thinned site that keep all their draws.

    The site's convergence is diagnosed from these elements.
    """
    return np.unique(np.linspace(0, size - 1, _MONITORED_ELEMENTS).astype(int))


class ThinnedDraws(Draws):
    """Markov chains in which some sites keep only draws 0, `every`, 2 * `every`, and so on.

    The probabilities or moments of those sites were accumulated from all the draws during the run.

    Args:
        values: The stored draws of each site, as `{name: (chain, draw, ...)}`.
        stats: The sampler's statistics at every draw.
        probs: The probabilities of the finite sites that were thinned or summed out.
        means: The means of the other thinned sites.
        sds: Their standard deviations.
        witnesses: For each thinned site, all the draws of its elements at `monitored_positions`.
        every: The thinning interval.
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
        self._means, self._sds, self._witnesses = (
            read_only_arrays(means),
            read_only_arrays(sds),
            read_only_arrays(witnesses),
        )
        self.every = every

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stats["lp"].shape

    @functools.cached_property
    def _stored(self) -> Draws:
        """All the stored draws, whose number differs between sites."""
        return Draws(self.values)

    @functools.cached_property
    def chains(self) -> Arrays:
        """The draws of every site, at the iterations that the thinned sites have kept."""
        values, thinned = self._stored.chains, self._witnesses
        return {name: x if name in thinned else x[:, :: self.every] for name, x in values.items()}

    def mean(self, name: str) -> np.ndarray:
        return self._means[name] if name in self._means else self._stored.mean(name)

    def sd(self, name: str) -> np.ndarray:
        return self._sds[name] if name in self._sds else self._stored.sd(name)

    def quantiles(self, name: str, levels: Sequence[float]) -> np.ndarray:
        return self._stored.quantiles(name, levels)

    def probs(self, name: str, states: np.ndarray) -> np.ndarray:
        return self._probs[name] if name in self._probs else self._stored.probs(name, states)

    def convergence(self, names: Sequence[str] | None = None) -> dict[str, diagnostics.Convergence]:
        """Return the diagnostics, which are NaN for the elements that have been thinned."""
        for name in set(self._witnesses).difference(self._convergence):
            shape = self.values[name].shape[2:]
            measures = np.full((3, math.prod(shape)), np.nan)
            measures[:, monitored_positions(math.prod(shape))] = diagnostics.convergence(
                self._witnesses[name]
            )
            self._convergence[name] = diagnostics.Convergence(*measures.reshape(3, *shape))
        return super().convergence(names)

    def state(self) -> dict[str, object]:
        running = {"means": self._means, "sds": self._sds, "witnesses": self._witnesses}
        return {**super().state(), **running, "every": self.every}
