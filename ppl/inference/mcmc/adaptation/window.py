"""Summaries of one warm-up window, and the metrics that are estimated from its draws."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ppl.inference.mcmc.chains import Chain, Rows
from ppl.numerics import metric_estimation
from ppl.numerics.metrics import LowRankMetric


class Window:
    """A finished window. Arrays are (chain, draw, dimension)."""

    def __init__(self, rows: Rows, chains: Sequence[Chain]) -> None:
        self.chains, self.rows, self.draws = chains, rows, rows.positions
        self.uses_gradients = chains[0].sampler.kernel.uses_gradients
        pairs = zip(chains, rows.whitened_gradients, strict=True)
        self.gradients = np.stack([chain.metric.unwhiten_gradients(g) for chain, g in pairs])
        self.dimension = self.draws.shape[-1]
        # How much the mean log densities of short runs on one posterior can differ by chance.
        self.slack = 3 + 2 * np.sqrt(self.dimension)

    def chains_agree(self) -> bool:
        """Whether the chains agree in log density and location, so their draws can be pooled."""
        # The range of many chains is wider by chance alone.
        crowd = max(1.0, np.sqrt(np.log(len(self.chains)) / np.log(4)))
        if np.ptp(self.rows.stat("lp").mean(1)) > (self.slack + 2) * crowd:
            return False
        within = np.maximum(self.draws.std(1).mean(0), self.chains[0].metric.scales)
        return bool((self.draws.mean(1).std(0) < 4 * within).all())

    def misfit(self) -> float:
        """The Fisher divergence of the chains' common metric; infinite if it cannot be judged."""
        metric, draws = self.chains[0].metric, _pool(self.draws)
        is_common = all(np.array_equal(c.metric.scales, metric.scales) for c in self.chains)
        has_moved = self.rows.stat("acceptance_rate").mean() > 0.5 and len(draws) >= 10
        if not (self.uses_gradients and is_common and has_moved):
            return np.inf
        return metric_estimation.fisher_divergence(metric, draws, _pool(self.gradients))

    def autocorrelation_time(self) -> float:
        """The autocorrelation time of the slowest coordinate, treated as an AR(1) process."""
        jumps = (np.diff(self.draws, axis=1) ** 2).mean((0, 1))
        return float(np.nan_to_num(4 * self.draws.var((0, 1)) / jumps - 1, posinf=0).max())

    def with_earlier(self, earlier: Any) -> tuple[np.ndarray, np.ndarray]:
        if earlier is None:
            return self.draws, self.gradients
        return np.hstack([earlier[0], self.draws]), np.hstack([earlier[1], self.gradients])

    def update_metrics(self, draws: np.ndarray, gradients: np.ndarray, pooled: bool) -> None:
        shared = self._estimate(draws, gradients, self.chains[0].metric) if pooled else None
        for number, chain in enumerate(self.chains):
            own = slice(number, number + 1)
            metric = shared or self._estimate(draws[own], gradients[own], chain.metric)
            if metric is not chain.metric:
                # A poor metric may have forced a tiny step size, which the new metric does not
                # need.
                shrinkage = np.abs(np.log(metric.scales / chain.metric.scales)).max()
                floor = min(np.log(0.1), chain.log_step + shrinkage)
                chain.log_step = np.clip(chain.log_step, floor, np.log(3))
                chain.set_metric(metric)

    def _estimate(
        self, draws: np.ndarray, gradients: np.ndarray, old: LowRankMetric
    ) -> LowRankMetric:
        moves = int((draws[:, 1:] != draws[:, :-1]).any(-1).sum())
        if moves < 3 or not float(np.abs(draws).max()) < 1e100:
            return old
        if self.uses_gradients:
            return metric_estimation.fisher_metric(_pool(draws), _pool(gradients), old)
        return metric_estimation.covariance_metric(_pool(draws), moves, old)


def _pool(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(-1, rows.shape[-1])
