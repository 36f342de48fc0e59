"""The state of each chain between compiled calls, and advancing several chains in parallel."""

import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.inference.mcmc.compiled import CYCLE, STATS, Controls, Sampler
from ppl.numerics.metrics import LowRankMetric
from ppl.runtime.precision import precision


@dataclass(frozen=True)
class Rows:
    """What the compiled sampler returns for some transitions, with a row for each."""

    table: np.ndarray

    @property
    def positions(self) -> np.ndarray:
        return self.table[..., : (self.table.shape[-1] - len(STATS)) // 2]

    @property
    def whitened_gradients(self) -> np.ndarray:
        return self.table[..., self.positions.shape[-1] : -len(STATS)]

    @property
    def stats(self) -> np.ndarray:
        return self.table[..., -len(STATS) :]

    def stat(self, name: str) -> np.ndarray:
        return self.stats[..., STATS.index(name)]


class Chain:
    """One chain. Its state stays whitened between calls, so chunking changes no rounding."""

    log_step: float  # the log step size, which is set at initialisation and then adapted

    def __init__(self, sampler: Sampler, rng: np.random.Generator) -> None:
        self.sampler, self.rng = sampler, rng

    def place(
        self,
        x: np.ndarray,
        value: float,
        gradient: np.ndarray,
        metric: LowRankMetric,
        origin: np.ndarray | None = None,
    ) -> None:
        """Put the chain at `x`, in coordinates that `metric` whitens around `origin` or `x`."""
        kernel = self.sampler.kernel
        if not kernel._is_whitened:
            origin, metric = np.zeros(len(x)), LowRankMetric.diagonal(np.ones(len(x)))
        self.position, self.origin = x, x if origin is None else origin
        self.z = np.zeros(len(x)) if origin is None else metric.whiten(x - origin)
        self.log_density, self.gradient = value, metric.whiten_gradients(gradient)
        self.memory = np.zeros(kernel._memory_size)  # The kernel will make its state anew.
        self._use(metric)

    @property
    def point(self) -> tuple[np.ndarray, float, np.ndarray]:
        """The position, its log density and its gradient, as `place` takes them."""
        return self.position, self.log_density, self.metric.unwhiten_gradients(self.gradient)

    def _use(self, metric: LowRankMetric) -> None:
        if metric is not getattr(self, "metric", None):
            self.metric, self._packed = metric, metric.packed().astype(self.sampler.dtype)

    def set_metric(self, metric: LowRankMetric, like: "Chain | None" = None) -> None:
        """Change the metric. If `like` is given, also move to that chain's position."""
        self.place(*(like or self).point, metric)

    def inputs(self, controls: Controls) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What the sampler takes for one call."""
        noise = self.sampler.empty_noise()
        self.rng.standard_normal(out=noise[: controls.count], dtype=noise.dtype)
        own = self.log_density, self.log_step, *controls[2:]
        state = np.concatenate([self.origin, self.z, self.gradient, self.memory, own])
        return state, self._packed, noise

    def follow(self, table: np.ndarray, count: int) -> np.ndarray:
        """Update the chain from a call's output, and return the rows of its `count` transitions."""
        last = Rows(table[count - 1].astype(float))
        self.z, self.position = table[-1, : self.sampler.dimension].copy(), last.positions
        self.gradient, (self.log_density, self.log_step) = last.whitened_gradients, last.stats[:2]
        self.memory = table[self.sampler.capacity :].ravel()[: len(self.memory)].copy()
        return table[:count]

    def snapshot(self) -> dict[str, Any]:
        arrays = {name: getattr(self, name) for name in ("origin", "position", "z", "gradient")}
        scalars = np.array([self.log_density, self.log_step])
        return {
            **arrays,
            "memory": self.memory,
            "scalars": scalars,
            "metric": vars(self.metric),
            "rng": self.rng.bit_generator.state,
        }

    def restore(self, state: dict[str, Any]) -> None:
        for name in ("origin", "position", "z", "gradient"):
            setattr(self, name, state[name])
        self.memory = state.get("memory", np.zeros(0))
        self.log_density, self.log_step = state["scalars"]
        self.rng.bit_generator.state = state["rng"]
        self._use(LowRankMetric(**state["metric"]))


@functools.cache
def workers(process: int) -> ThreadPoolExecutor:
    """A pool for each process, since a forked child inherits no threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="ppl-chain")


def advance_all(chains: Sequence[Chain], controls: Controls, in_parallel: bool) -> Rows:
    """Advance every chain. The executable releases the GIL, so threads use all the cores."""
    sampler = chains[0].sampler
    calls = [
        controls._replace(
            count=min(sampler.capacity, controls.count - done),
            clock=controls.clock + done,
            number=(controls.number + done) % CYCLE,
        )
        for done in range(0, controls.count, sampler.capacity)
    ]

    def advance(chain: Chain) -> np.ndarray:
        with precision(sampler.dtype):
            tables = [chain.follow(sampler.run(*chain.inputs(call)), call.count) for call in calls]
        return np.concatenate(tables)

    def advance_together(call: Controls) -> np.ndarray:
        pairs = zip(chains, sampler.run_all([x.inputs(call) for x in chains]), strict=True)
        return np.stack([chain.follow(table, call.count) for chain, table in pairs])

    if sampler.is_vectorised:
        return Rows(np.concatenate([advance_together(call) for call in calls], axis=1))
    each = workers(os.getpid()).map if in_parallel and len(chains) > 1 else map
    return Rows(np.stack(list(each(advance, chains))))
