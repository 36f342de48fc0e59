"""A partition of the space, with one region around each local maximum."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ppl.inference.mode_search.maxima import LocalMaximum


@dataclass(frozen=True)
class Regions:
    """A hyperplane separates each two maxima, at the point where their normals have equal density.

    A hyperplane ignores the directions in which two maxima do not differ, so heavy tails there do
    not put a point in the wrong region. Region i lies where `normals[i, j] @ x > offsets[i, j]`.
    """

    normals: np.ndarray
    offsets: np.ndarray

    @classmethod
    def around(cls, maxima: Sequence[LocalMaximum]) -> "Regions":
        count = len(maxima)
        normals, offsets = np.zeros((count, count, len(maxima[0].x))), np.zeros((count, count))
        for i, j in itertools.combinations(range(count), 2):
            normals[i, j], offsets[i, j] = _hyperplane(maxima[i], maxima[j])
            normals[j, i], offsets[j, i] = -normals[i, j], -offsets[i, j]
        return cls(normals, offsets)

    def of(self, points: np.ndarray) -> np.ndarray:
        """The region of each row: that of the maximum which wins the most pairwise comparisons."""
        count = len(self.offsets)
        sides = points @ self.normals.reshape(count * count, -1).T > self.offsets.ravel()
        return sides.reshape(len(points), count, count).sum(2).argmax(1)


def _hyperplane(one: LocalMaximum, other: LocalMaximum) -> tuple[np.ndarray, float]:
    line = other.x - one.x
    whitened = [maximum.metric.whiten(line) for maximum in (one, other)]
    a, b = (z @ z for z in whitened)
    # The fraction t of the way at which one.value - a t² / 2 = other.value - b (1 - t)² / 2.
    c = one.value - other.value + b / 2
    fraction = 2 * c / (b + np.sqrt(max(b * b - 2 * (b - a) * c, 0)))
    # The hyperplane stays a standard deviation from either maximum, if there is room for that.
    equidistant = np.sqrt(b) / (np.sqrt(a) + np.sqrt(b))
    fraction = np.clip(fraction, min(a**-0.5, equidistant), max(1 - b**-0.5, equidistant))
    normal = -fraction * one.metric.unwhiten_gradients(whitened[0])
    normal -= (1 - fraction) * other.metric.unwhiten_gradients(whitened[1])
    return normal, float(normal @ (one.x + fraction * line))
