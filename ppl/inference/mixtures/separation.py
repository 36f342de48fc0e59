"""Testing whether a small set of draws lies in a region that a reference sample never reaches."""

from collections.abc import Sequence

import numpy as np

from ppl.inference.mixtures.components import Draws

_LEAST_GAP = 4.0  # in standard deviations of the reference sample
_DISCRETE_VARIANCE = 0.01  # added to the variance of a discrete element, which may be constant


def separating_site(draws: Draws, reference: Draws) -> str | None:
    """The site in which `draws` differ most from `reference`, if the two lie apart.

    A narrow mode may lie in the middle of a wide one, so distances from it are compared too.
    """
    names = sorted(draws.keys() & reference.keys())
    if site := _by_location(names, draws, reference):
        return site
    continuous = [name for name in names if draws[name].dtype.kind == "f"]
    centres = {name: draws[name][: len(draws[name]) // 2].mean(0) for name in continuous}
    own, others = (
        {k: np.log(abs(x[k] - centre).astype(float) + 1e-300) for k, centre in centres.items()}
        for x in (draws, reference)
    )
    return _by_location(continuous, own, others)


def _by_location(names: Sequence[str], draws: Draws, reference: Draws) -> str | None:
    """Choose a direction with the first half of the draws, and test the second half along it.

    In high dimensions every point is extreme along its own direction, so the same draws cannot
    serve for both.
    """
    scores, reference_scores, squares = np.zeros(1), np.zeros(1), {}
    for name in names:
        own, others = (x[name].reshape(len(x[name]), -1).astype(float) for x in (draws, reference))
        centre, half = others.mean(0), len(own) // 2
        variance = others.var(0) + _DISCRETE_VARIANCE * (draws[name].dtype.kind != "f")
        gap = own[:half].mean(0) - centre
        direction = np.divide(gap, variance, out=np.zeros_like(gap), where=variance > 0)
        scores = scores + (own[half:] - centre) @ direction
        reference_scores = reference_scores + (others - centre) @ direction
        squares[name] = gap @ direction
    is_separate = scores.min() > max(reference_scores.max(), _LEAST_GAP * reference_scores.std())
    return max(squares, key=squares.__getitem__) if is_separate else None
