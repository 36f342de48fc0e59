"""Short runs of HMC in NumPy, each confined to the region of one peak."""

from collections.abc import Callable, Sequence

import numpy as np

from ppl.inference.mode_search.maximizations import Evaluate
from ppl.inference.mode_search.peaks import Peak
from ppl.inference.mode_search.regions import Regions
from ppl.numerics.metric_estimation import fisher_metric
from ppl.numerics.metrics import LowRankMetric

_ACCEPTANCE = 0.75


class Walkers:
    """`count` chains in each of the regions numbered `homes`. Arrays are (home, chain, ...)."""

    def __init__(
        self,
        evaluate: Evaluate,
        peaks: Sequence[Peak],
        regions: Regions,
        homes: Sequence[int],
        count: int,
    ) -> None:
        self.evaluate, self.regions, self.homes = evaluate, regions, np.array(homes)
        own = [peaks[home] for home in homes]
        self.metrics = [peak.metric for peak in own]
        self.x = np.array([[peak.x] * count for peak in own])
        self.tops = self.x
        self.values = np.array([[peak.value] * count for peak in own])
        self.gradients = np.array([[peak.gradient] * count for peak in own], float)
        # How often a chain would have moved from each home to each region, had it not been
        # confined.
        self.crossings = np.zeros((len(own), len(peaks)), int)
        self.log_steps = np.full(len(own), -0.25 * np.log(self.x.shape[2]))

    def run(
        self, transitions: int, leapfrogs: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the draws, their log densities and their gradients, as (home, draw, ...)."""
        states = []
        for number in range(transitions):
            acceptance = self._transition(leapfrogs, rng)
            self.log_steps += 2 * (acceptance - _ACCEPTANCE) / np.sqrt(1 + number)
            self._stretch(rng)
            states.append((self.x, self.values, self.gradients))
        draws, values, gradients = (np.hstack(arrays) for arrays in zip(*states, strict=True))
        return draws, values, gradients

    def adapt(self, draws: np.ndarray, gradients: np.ndarray) -> None:
        """Estimate each home's metric afresh."""
        triples = zip(draws, gradients, self.metrics, strict=True)
        self.metrics = [fisher_metric(*triple) for triple in triples]
        self.log_steps = self.log_steps.clip(np.log(0.05), 0)

    def _by_home(
        self, method: Callable[[LowRankMetric, np.ndarray], np.ndarray], rows: np.ndarray
    ) -> np.ndarray:
        return np.array([method(*pair) for pair in zip(self.metrics, rows, strict=True)])

    def _transition(self, leapfrogs: int, rng: np.random.Generator) -> np.ndarray:
        """Make one HMC transition. Returns each home's mean acceptance, ignoring confinement."""
        shape, x = self.x.shape, self.x
        steps = np.exp(self.log_steps)[:, None, None] * rng.uniform(0.2, 1.2, (*shape[:2], 1))
        first = rng.standard_normal(shape)
        momenta, forces = first, self._by_home(LowRankMetric.whiten_gradients, self.gradients)
        is_finite = np.ones(shape[:2], bool)
        for _ in range(leapfrogs):
            momenta = momenta + steps / 2 * forces
            x = x + steps * self._by_home(LowRankMetric.unwhiten, momenta)
            values, gradients = self._at(x)
            is_finite &= values > -np.inf
            forces = self._by_home(LowRankMetric.whiten_gradients, gradients)
            momenta = momenta + steps / 2 * forces
        gains = values - self.values + (first**2 - momenta**2).sum(2) / 2
        chances = np.where(is_finite & ~np.isnan(gains), np.exp(np.minimum(gains, 0)), 0)
        is_accepted = rng.random(shape[:2]) < chances
        regions = self._move(x, values, gradients, is_accepted)
        rows, columns = np.nonzero(is_accepted & (regions != self.homes[:, None]))
        np.add.at(self.crossings, (rows, regions[rows, columns]), 1)
        return chances.mean(1)

    def _stretch(self, rng: np.random.Generator) -> None:
        """Propose to scale the distance from the peak, which HMC changes slowly in heavy tails."""
        shape, dimension = self.values.shape, self.x.shape[2]
        logs = rng.standard_normal(shape) * rng.choice([0.3, 1.0], shape)
        x = self.tops + np.exp(logs)[..., None] * (self.x - self.tops)
        values, gradients = self._at(x)
        gains = values - self.values + dimension * logs
        self._move(x, values, gradients, -rng.standard_exponential(shape) < gains)

    def _at(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = self.evaluate(x.reshape(-1, x.shape[2]))
        return values.reshape(x.shape[:2]), gradients.reshape(x.shape)

    def _move(
        self, x: np.ndarray, values: np.ndarray, gradients: np.ndarray, is_accepted: np.ndarray
    ) -> np.ndarray:
        """Take the accepted proposals that stay in their region. Returns each one's region."""
        regions = self.regions.of(x.reshape(-1, x.shape[2])).reshape(x.shape[:2])
        is_taken = is_accepted & (regions == self.homes[:, None])
        self.x = np.where(is_taken[..., None], x, self.x)
        self.gradients = np.where(is_taken[..., None], gradients, self.gradients)
        self.values = np.where(is_taken, values, self.values)
        return regions
