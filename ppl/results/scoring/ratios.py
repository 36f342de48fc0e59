"""The importance ratios that carry an approximation's draws over to the posterior."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ppl.runtime import hosts
from ppl.runtime.batching import map_rows
from ppl.runtime.jaxpr.work import work_of
from ppl.runtime.precision import float_type, precision
from ppl.runtime.program import stage

_MOST_WORK_TO_STORE = 2e9  # about a second


class LogRatios:
    """log p - log q at each of the fixed draws from q, computed when first needed.

    `sources()` makes those draws again, or the noise behind them, along a leading axis.
    `log_weight` is a traceable function of one of them.
    """

    def __init__(self, log_weight: Callable[[Any], Any], sources: Callable[[], Any]) -> None:
        self._log_weight, self._sources, self._dtype = log_weight, sources, float_type()
        self._values: np.ndarray | None = None

    @classmethod
    def if_local(
        cls, log_weight: Callable[[Any], Any], sources: Callable[[], Any]
    ) -> "LogRatios | None":
        """None if other processes hold some of the rows, as they would all have to take part."""
        return cls(log_weight, sources) if hosts.count() == 1 else None

    @classmethod
    def from_state(cls, values: np.ndarray | None) -> "LogRatios | None":
        if values is None:
            return None
        ratios = cls(np.asarray, values.copy)
        ratios._values = values
        return ratios

    def values(self) -> np.ndarray:
        return np.array(self._computed(np.inf), float)

    def state(self) -> np.ndarray | None:
        """What a file keeps: nothing, if computing them would hold up the saving."""
        return self._computed(_MOST_WORK_TO_STORE)

    def _computed(self, most_work: float) -> np.ndarray | None:
        if self._values is None:
            with precision(self._dtype):
                sources = self._sources()
                program = stage(self._log_weight, jax.tree.map(lambda x: x[0], sources))
                if work_of(program) * len(jax.tree.leaves(sources)[0]) <= most_work:
                    self._values = map_rows(program, sources)
        return self._values
