"""A partition of the space, with one region around each peak."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ppl.inference.mode_search.peaks import Peak


@dataclass(frozen=True)
class Regions:
    """Each two peaks are separated by a hyperplane, placed where their normals have equal density.

    A hyperplane ignores the directions in which two peaks do not differ, so heavy tails there do
    not put a point in the wrong region. Region i lies where `normals[i, j] @ x > offsets[i, j]`.
    """

    normals: np.ndarray
    offsets: np.ndarray

    @classmethod
    def around(cls, peaks: Sequence[Peak]) -> "Regions":
        count = len(peaks)
        normals, offsets = np.zeros((count, count, len(peaks[0].x))), np.zeros((count, count))
        for i, j in itertools.combinations(range(count), 2):
            normals[i, j], offsets[i, j] = _wall(peaks[i], peaks[j])
            normals[j, i], offsets[j, i] = -normals[i, j], -offsets[i, j]
        return cls(normals, offsets)

    def of(self, points: np.ndarray) -> np.ndarray:
        """The region of each row: that of the peak which wins the most pairwise comparisons."""
        count = len(self.offsets)
        sides = points @ self.normals.reshape(count * count, -1).T > self.offsets.ravel()
        return sides.reshape(len(points), count, count).sum(2).argmax(1)


def _wall(one: Peak, other: Peak) -> tuple[np.ndarray, float]:
    line = other.x - one.x
    white = [peak.metric.whiten(line) for peak in (one, other)]
    a, b = (z @ z for z in white)
    # The fraction t of the way at which one.value - a t² / 2 = other.value - b (1 - t)² / 2.
    c = one.value - other.value + b / 2
    fraction = 2 * c / (b + np.sqrt(max(b * b - 2 * (b - a) * c, 0)))
    # The hyperplane stays a standard deviation from either peak, if there is room for that.
    even = np.sqrt(b) / (np.sqrt(a) + np.sqrt(b))
    fraction = np.clip(fraction, min(a**-0.5, even), max(1 - b**-0.5, even))
    normal = -fraction * one.metric.unwhiten_gradients(white[0])
    normal -= (1 - fraction) * other.metric.unwhiten_gradients(white[1])
    return normal, float(normal @ (one.x + fraction * line))
