"""Finding the chains that warm-up has left in a mode of negligible mass."""

from collections.abc import Collection

import numpy as np

from ppl.inference.mcmc.adaptation.window import Window
from ppl.inference.mode_search.masses import weigh
from ppl.inference.mode_search.peaks import Peak

_APART = 8  # standard deviations


def weigh_stragglers(
    window: Window, resting: np.ndarray, cleared: Collection[int]
) -> tuple[list[int], list[int]]:
    """Split the chains that seem stuck in a minor mode into two lists: negligible modes and others.

    A low log density is not proof, since a wide mode has one too, so the mode's mass is estimated
    by sampling. `resting` flags the chains whose log density has stopped rising. Chains that an
    earlier window `cleared` are not tested again.
    """
    sampler, centers = window.chains[0].sampler, window.draws.mean(1)
    volumes = np.array([chain.metric.log_det for chain in window.chains])
    masses = window.rows.stat("lp").mean(1) + volumes
    best = int(masses.argmax())

    def apart_from(number: int) -> np.ndarray:
        width = np.maximum(window.draws[number].std(0), window.chains[number].metric.scales)
        return (np.abs(centers - centers[number]) > _APART * width).any(1)

    is_suspect = (masses < masses[best] - 4 - window.slack) & apart_from(best) & resting
    is_suspect[list(cleared)] = False
    negligible: list[int] = []
    weighty: list[int] = []
    while sampler.can_climb and is_suspect.any():
        suspect = int(is_suspect.argmax())
        group = np.flatnonzero(is_suspect & ~apart_from(suspect)).tolist()
        peaks = [_peak_of(window, best), _peak_of(window, suspect)]
        kept, _ = weigh(sampler.with_gradients, peaks, window.chains[best].rng)
        (weighty if peaks[1] in kept else negligible).extend(group)
        is_suspect[group] = False
    return negligible, weighty


def _peak_of(window: Window, number: int) -> Peak:
    """Approximate a chain's mode by its best draw or its mean, whichever has higher density."""
    chain, draws = window.chains[number], window.draws[number]
    points = np.array([draws.mean(0), draws[window.rows.stat("lp")[number].argmax()]])
    values, gradients = chain.sampler.with_gradients(points)
    top = values.argmax()
    return Peak(points[top], float(values[top]), gradients[top], chain.metric)
