"""Distinguishing a new mode from a label-switched copy of a known one."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ppl.inference.core.target import Target
from ppl.inference.mode_search.peaks import Peak
from ppl.runtime import hosts
from ppl.runtime.program import Program, stage
from ppl.tracing.problem import Values

_DRAWS = 8  # draws around a peak, to estimate the sd of each latent


class LabelCopies:
    """Tests whether a point is a label-switched copy of a peak (an `IsCopy`).

    The model is not traced until two peaks are equally high. If the search runs in other
    coordinates, `to_target` maps them to the target's.
    """

    def __init__(
        self,
        target: Target,
        params: Values | None = None,
        to_target: Callable[[np.ndarray], np.ndarray] = lambda x: x,
    ) -> None:
        self.target, self.params, self.to_target = target, params, to_target

    def __call__(self, x: np.ndarray, peak: Peak) -> bool:
        return bool(hosts.gathered(self._is_copy_on_own_rows(x, peak)).all())

    def _is_copy_on_own_rows(self, x: np.ndarray, peak: Peak) -> bool:
        if not self._relabeller.mixtures:
            return False
        own, wanted = self._values(x), self._values(peak.x)
        aligned = self._relabeller.align(own, wanted)
        if all(np.array_equal(aligned[name], own[name]) for name in own):
            return False
        offsets = peak.metric.unwhiten(np.random.default_rng(0).standard_normal((_DRAWS, len(x))))
        around = [self._values(peak.x + offset) for offset in offsets]
        return all(
            (abs(aligned[name] - value) <= np.std([near[name] for near in around], 0) + 1e-12).all()
            for name, value in wanted.items()
        )

    def _values(self, x: np.ndarray) -> dict[str, np.ndarray]:
        return self._constrain.on_host(self.to_target(x))

    @functools.cached_property
    def _relabeller(self) -> Any:
        from ppl.inference.mixtures import Relabeller  # most fits never need it

        return Relabeller(self.target.problem)

    @functools.cached_property
    def _constrain(self) -> Program:
        space = self.target.space

        def values(x: np.ndarray) -> dict[str, Any]:
            run = space.trace(x, space.completed(self.params))
            return {name: run[name].value for name in space.shapes}

        return stage(values, np.zeros(space.dimension))
