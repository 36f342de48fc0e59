"""The leapfrog integrator and the Metropolis step, in NumPy, for many short chains at once.

The accuracy check and the search for modes use them with a density that is already compiled, and so
compile no sampler. The last axis of an array holds the coordinates, and the others the chains.
"""

from typing import NamedTuple

import numpy as np

from ppl.numerics.evaluation import Evaluate
from ppl.numerics.metrics import Metric


class ChainStates(NamedTuple):
    """The position of each chain, with the log density and its gradient there."""

    positions: np.ndarray
    log_densities: np.ndarray
    gradients: np.ndarray

    @classmethod
    def at(cls, evaluate: Evaluate, positions: np.ndarray) -> "ChainStates":
        values, gradients = evaluate(positions.reshape(-1, positions.shape[-1]))
        shape = positions.shape
        return cls(positions, values.reshape(shape[:-1]), gradients.reshape(shape))

    def moved_to(self, proposal: "ChainStates", is_accepted: np.ndarray) -> "ChainStates":
        """The states after the chains in which `is_accepted` have moved to their proposals."""
        return ChainStates(
            np.where(is_accepted[..., None], proposal.positions, self.positions),
            np.where(is_accepted, proposal.log_densities, self.log_densities),
            np.where(is_accepted[..., None], proposal.gradients, self.gradients),
        )


class Trajectories(NamedTuple):
    """The proposals of Hamiltonian Monte Carlo.

    Attributes:
        end: Where each trajectory ended.
        log_ratios: The log of its Metropolis ratio, which is the fall of the energy.
        stayed_in_support: Whether the log density was finite at each of its steps.
    """

    end: ChainStates
    log_ratios: np.ndarray
    stayed_in_support: np.ndarray


def leapfrog(
    evaluate: Evaluate,
    start: ChainStates,
    momenta: np.ndarray,
    metric: Metric,
    step_sizes: np.ndarray,
    steps: int,
) -> Trajectories:
    """Integrate Hamilton's equations from each chain's state.

    Args:
        evaluate: The log density.
        start: The chains' states.
        momenta: Standard normal momenta, in the coordinates that `metric` whitens.
        metric: The square root of the inverse mass matrix.
        step_sizes: A step size for each chain.
        steps: The number of steps.
    """
    sizes, first_momenta = step_sizes[..., None], momenta
    states, forces = start, metric.whiten_gradients(start.gradients)
    stayed_in_support = np.ones(step_sizes.shape, bool)
    for _ in range(steps):
        momenta = momenta + sizes / 2 * forces
        states = ChainStates.at(evaluate, states.positions + sizes * metric.unwhiten(momenta))
        stayed_in_support &= states.log_densities > -np.inf
        forces = metric.whiten_gradients(states.gradients)
        momenta = momenta + sizes / 2 * forces
    kinetic_fall = (first_momenta**2 - momenta**2).sum(axis=-1) / 2
    log_ratios = states.log_densities - start.log_densities + kinetic_fall
    return Trajectories(states, log_ratios, stayed_in_support)


def acceptance_probabilities(log_ratios: np.ndarray) -> np.ndarray:
    """The Metropolis probabilities of accepting proposals. It is 0 where a ratio is NaN."""
    return np.where(np.isnan(log_ratios), 0, np.exp(np.minimum(log_ratios, 0)))
