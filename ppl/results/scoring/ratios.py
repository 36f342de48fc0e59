"""The importance ratios that reweight an approximation's draws towards the posterior."""

from collections.abc import Callable

import jax
import numpy as np

from ppl.runtime import hosts
from ppl.runtime.batching import map_rows
from ppl.runtime.jaxpr.work import work_of
from ppl.runtime.precision import float_type, precision
from ppl.runtime.program import stage
from ppl.runtime.types import AnyArray, PyTree

_MOST_WORK_TO_STORE = 2e9  # roughly a second of arithmetic


class LogRatios:
    """The values of log p - log q at an approximation's fixed draws, computed when first needed.

    Args:
        log_weight: A traceable function that gives log p - log q for one draw.
        sources: A function that returns the argument of `log_weight` for every draw, stacked along
            a leading axis. That is either the draws themselves or the noise that they are made
            from.
    """

    def __init__(
        self, log_weight: Callable[[PyTree], AnyArray], sources: Callable[[], PyTree]
    ) -> None:
        self._log_weight, self._sources, self._dtype = log_weight, sources, float_type()
        self._values: np.ndarray | None = None

    @classmethod
    def if_local(
        cls, log_weight: Callable[[PyTree], AnyArray], sources: Callable[[], PyTree]
    ) -> "LogRatios | None":
        """Return the ratios, or None if the rows are divided among several processes.

        All the processes would have to compute them together, and only one may ask for them.
        """
        return cls(log_weight, sources) if hosts.count() == 1 else None

    @classmethod
    def from_state(cls, values: np.ndarray | None) -> "LogRatios | None":
        if values is None:
            return None
        ratios = cls(np.asarray, values.copy)
        ratios._values = values
        return ratios

    def values(self) -> np.ndarray:
        """Return a copy of the ratios, in the order of the draws."""
        return np.array(self._computed(np.inf), float)

    def state(self) -> np.ndarray | None:
        """Return the ratios for a file, or None if computing them would make saving slow."""
        return self._computed(_MOST_WORK_TO_STORE)

    def _computed(self, most_work: float) -> np.ndarray | None:
        """Return the ratios, or None if they are not known yet and would cost over `most_work`."""
        if self._values is None:
            with precision(self._dtype):
                sources = self._sources()
                program = stage(self._log_weight, jax.tree.map(lambda x: x[0], sources))
                if work_of(program) * len(jax.tree.leaves(sources)[0]) <= most_work:
                    self._values = map_rows(program, sources)
        return self._values
