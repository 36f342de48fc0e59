"""Short runs of HMC in NumPy, each confined to the region around one local maximum."""

from collections.abc import Sequence

import numpy as np

from ppl.inference.mode_search.maxima import LocalMaximum
from ppl.inference.mode_search.regions import Regions
from ppl.numerics.evaluation import Evaluate
from ppl.numerics.host_hmc import ChainStates, acceptance_probabilities, leapfrog
from ppl.numerics.host_metrics import BlockMetric
from ppl.numerics.metric_estimation import fisher_metric

_TARGET_ACCEPTANCE = 0.75


class RegionChains:
    """`count` chains in each of the regions numbered `chosen`. Arrays are (region, chain, ...)."""

    def __init__(
        self,
        evaluate: Evaluate,
        maxima: Sequence[LocalMaximum],
        regions: Regions,
        chosen: Sequence[int],
        count: int,
    ) -> None:
        self._evaluate, self._regions, self._chosen = evaluate, regions, np.array(chosen)
        starts = [maxima[number] for number in chosen]
        self._centres = np.array([[start.x] * count for start in starts])
        self._states = ChainStates(
            self._centres,
            np.array([[start.value] * count for start in starts]),
            np.array([[start.gradient] * count for start in starts], float),
        )
        self.metrics = [start.metric for start in starts]
        self.log_steps = np.full(len(starts), -0.25 * np.log(self._centres.shape[2]))
        # How often a chain would have moved from each chosen region to each other one.
        self.crossings = np.zeros((len(starts), len(maxima)), int)

    def run(self, transitions: int, leapfrogs: int, rng: np.random.Generator) -> ChainStates:
        """Sample, and adapt the step sizes. Returns the draws, as (region, draw, ...)."""
        history = []
        for number in range(transitions):
            acceptance = self._hmc_move(leapfrogs, rng)
            self.log_steps += 2 * (acceptance - _TARGET_ACCEPTANCE) / np.sqrt(1 + number)
            self._radial_move(rng)
            history.append(self._states)
        return ChainStates(*(np.hstack(arrays) for arrays in zip(*history, strict=True)))

    def adapt_metrics(self, draws: ChainStates) -> None:
        """Estimate each region's metric afresh."""
        triples = zip(draws.positions, draws.gradients, self.metrics, strict=True)
        self.metrics = [fisher_metric(*triple) for triple in triples]
        self.log_steps = self.log_steps.clip(np.log(0.05), 0)

    def _hmc_move(self, leapfrogs: int, rng: np.random.Generator) -> np.ndarray:
        """Returns each region's mean acceptance probability, ignoring the confinement."""
        shape, metric = self._centres.shape, BlockMetric(self.metrics)
        sizes = np.exp(self.log_steps)[:, None] * rng.uniform(0.2, 1.2, shape[:2])
        momenta = rng.standard_normal(shape)
        end, log_ratios, stayed_in_support = leapfrog(
            self._evaluate, self._states, momenta, metric, sizes, leapfrogs
        )
        probabilities = np.where(stayed_in_support, acceptance_probabilities(log_ratios), 0)
        is_accepted = rng.random(shape[:2]) < probabilities
        regions = self._move_within_regions(end, is_accepted)
        rows, columns = np.nonzero(is_accepted & (regions != self._chosen[:, None]))
        np.add.at(self.crossings, (rows, regions[rows, columns]), 1)
        return probabilities.mean(1)

    def _radial_move(self, rng: np.random.Generator) -> None:
        """Rescale the distance from the maximum, which HMC changes slowly in heavy tails."""
        shape, dimension = self._centres.shape[:2], self._centres.shape[2]
        log_factors = rng.standard_normal(shape) * rng.choice([0.3, 1.0], shape)
        offsets = np.exp(log_factors)[..., None] * (self._states.positions - self._centres)
        proposal = ChainStates.at(self._evaluate, self._centres + offsets)
        log_ratios = proposal.log_densities - self._states.log_densities + dimension * log_factors
        self._move_within_regions(proposal, -rng.standard_exponential(shape) < log_ratios)

    def _move_within_regions(self, proposal: ChainStates, is_accepted: np.ndarray) -> np.ndarray:
        """Take the accepted proposals that stay in their region. Returns each one's region."""
        x = proposal.positions
        regions = self._regions.of(x.reshape(-1, x.shape[2])).reshape(x.shape[:2])
        is_inside = regions == self._chosen[:, None]
        self._states = self._states.moved_to(proposal, is_accepted & is_inside)
        return regions
