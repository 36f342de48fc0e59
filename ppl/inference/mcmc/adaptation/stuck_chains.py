"""Finding the chains that warm-up has left in a mode of negligible mass."""

from collections.abc import Collection, Sequence

import numpy as np

from ppl.inference.mcmc.adaptation.window import Window
from ppl.inference.mcmc.chains import Chain
from ppl.inference.mode_search.masses import estimate_masses
from ppl.inference.mode_search.maxima import LocalMaximum

_APART = 8  # standard deviations
_WORK_OF_A_TEST = 1e9  # A costly density has the masses estimated by fewer chains.


def find_stuck_chains(
    window: Window, chains: Sequence[Chain], is_stationary: np.ndarray, exempt: Collection[int]
) -> tuple[list[int], list[int]]:
    """Split the chains that seem stuck in a minor mode into two lists: negligible modes and others.

    A low log density is not proof, since a wide mode has one too, so the mode's mass is estimated
    by sampling. `is_stationary` flags the chains whose log density has stopped rising. The `exempt`
    chains are known to be in a mode with real mass, and are not tested.
    """
    sampler, draws = chains[0].sampler, np.asarray(window.draws)
    centres, log_densities = draws.mean(1), window.transitions.stat("lp")
    log_masses = window.mean_log_density + np.array([chain.metric.log_det for chain in chains])
    best = int(log_masses.argmax())

    def apart_from(number: int) -> np.ndarray:
        width = np.maximum(draws[number].std(0), chains[number].metric.scales)
        return (np.abs(centres - centres[number]) > _APART * width).any(1)

    def mode_of(number: int) -> LocalMaximum:
        """Approximate a chain's mode by its best draw or its mean, whichever is more probable."""
        points = np.array([centres[number], draws[number, log_densities[number].argmax()]])
        values, gradients = sampler.with_gradients(points)
        higher = values.argmax()
        return LocalMaximum(
            points[higher], float(values[higher]), gradients[higher], chains[number].metric
        )

    is_low = log_masses < log_masses[best] - 4 - window.tolerance
    is_suspect = is_low & apart_from(best) & is_stationary
    is_suspect[list(exempt)] = False
    negligible: list[int] = []
    substantial: list[int] = []
    while sampler.can_maximize and is_suspect.any():
        suspect = int(is_suspect.argmax())
        group = np.flatnonzero(is_suspect & ~apart_from(suspect)).tolist()
        modes = [mode_of(best), mode_of(suspect)]
        budget = _WORK_OF_A_TEST / sampler.step_work
        kept, _ = estimate_masses(sampler.with_gradients, modes, chains[best].rng, budget)
        (substantial if modes[1] in kept else negligible).extend(group)
        is_suspect[group] = False
    return negligible, substantial
