"""Approximating a Hessian by finite differences of the gradient, in O(D k) time and memory.

D is the dimension, and k is the number of eigenvectors that are kept.
"""

from collections.abc import Callable

import numpy as np

from ppl.numerics.metrics import LowRankMetric

Gradient = Callable[[np.ndarray], np.ndarray]

_STEP = 1e-2  # of a finite difference, in units in which the curvature is about 1
_EXACT_UP_TO = 128  # In more dimensions than this, only the extreme eigenvectors are found.
_DIRECTIONS = 48
_PROBES = 8
_MOST_ROUNDS = 12
_MOST_RESCALING = 1e3  # in one round
_FLATTEST = 1e-10


def measure(gradient: Gradient, x: np.ndarray, scale: np.ndarray | None = None) -> LowRankMetric:
    """Return the metric whose precision approximates minus the Hessian at `x`.

    `scale` is a first guess at each coordinate's scale.
    """
    rng, here = np.random.default_rng(0), gradient(x)

    def product(scale: np.ndarray, direction: np.ndarray) -> np.ndarray:
        for step in (_STEP, -_STEP, _STEP**2):  # the first may leave the domain
            change = (here - gradient(x + step * scale * direction)) * scale / step
            if np.isfinite(change).all():
                return change
        return direction * _MOST_RESCALING

    with np.errstate(all="ignore"):
        scale = _equilibrate(product, np.ones(len(x)) if scale is None else scale, x, rng)
        return LowRankMetric.from_curvatures(
            scale, *_lanczos(lambda v: product(scale, v), len(x), rng)
        )


def _equilibrate(
    product: Callable[..., np.ndarray], scale: np.ndarray, x: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Rescale the axes until the Hessian's rows have a length of about 1 (Ruiz, 2001)."""
    size = len(scale)
    least, most = 1e-12 * np.abs(x) + 1e-150, 1e12 * (1 + np.abs(x))
    for _ in range(_MOST_ROUNDS):
        probes = np.eye(size) if size <= _PROBES else rng.choice([-1.0, 1.0], (_PROBES, size))
        squares = sum(product(scale, probe) ** 2 for probe in probes)
        lengths = np.sqrt(squares / (1 if size <= _PROBES else _PROBES))
        # An axis that nothing depends on keeps its scale.
        change = np.where(lengths > 0, lengths**-0.5, 1).clip(1 / _MOST_RESCALING, _MOST_RESCALING)
        scale = np.clip(scale * change, least, most)
        if np.all(np.abs(np.log(change)) < 1):
            break
    return scale


def _lanczos(product: Gradient, size: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Find the extreme eigenvectors of a symmetric linear map by the Lanczos method.

    Returns the eigenvectors as rows, and the length of the image of each.
    """
    count = size if size <= _EXACT_UP_TO else _DIRECTIONS
    basis, images = np.zeros((2, count, size))
    for i in range(count):
        # A little noise lets the iteration continue once it has found an invariant subspace.
        vector = images[i - 1] + 1e-6 * (1 + np.abs(images[i - 1]).max()) * rng.normal(size=size)
        for _ in range(2):
            vector -= (basis @ vector) @ basis
        basis[i] = vector / np.linalg.norm(vector)
        images[i] = product(basis[i])
    projected = basis @ images.T
    rotation = np.linalg.eigh(projected + projected.T)[1].T
    # The image's length is at least |eigenvalue|, so it is the safer curvature for an inexact
    # vector.
    return rotation @ basis, np.maximum(np.linalg.norm(rotation @ images, axis=1), _FLATTEST)
