"""What the search knows of a density's coordinates."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ppl.tracing.problem import Problem


@dataclass(frozen=True)
class Layout:
    """The coordinates of each site. A site is `bounded` unless its support is the real line."""

    real: list[slice]
    bounded: list[slice]

    @classmethod
    def of(cls, problem: Problem, slices: Mapping[str, slice]) -> "Layout":
        layout = cls([], [])
        for name, part in slices.items():
            is_bounded = np.isfinite(problem.sites[name].bounds).any()
            if part.stop > part.start:
                (layout.bounded if is_bounded else layout.real).append(part)
        return layout

    def is_bounded(self, dimension: int) -> np.ndarray:
        """A mask of the coordinates of the bounded sites."""
        mask = np.zeros(dimension, bool)
        for part in self.bounded:
            mask[part] = True
        return mask
