"""One Gibbs run, which the driver advances through initialisation, warm-up and sampling."""

import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from ppl.errors import InferenceError
from ppl.inference.mcmc.chains import workers
from ppl.inference.mcmc.gibbs.record import Record
from ppl.inference.mcmc.gibbs.starting import Starter
from ppl.inference.mcmc.gibbs.sweeps import Rows, State, Sweeper
from ppl.inference.mcmc.gibbs.updates import Controls
from ppl.inference.mcmc.gibbs.warmup import Warmup
from ppl.runtime.precision import precision
from ppl.runtime.program import stage
from ppl.runtime.user_code.source import at
from ppl.tracing.survey import SiteInfo

_WORTH_THREADS_SECONDS = 1.5e-3
_FIRST_SWEEPS = 2  # the most sweeps in the first call, before their cost is known


class GibbsRun:
    """The chains of one Gibbs run. Only the draws of `sites` are kept.

    Each chain has its own random stream, so the draws do not depend on how the run is divided into
    chunks or threads.
    """

    def __init__(
        self,
        sweeper: Sweeper,
        starter: Starter,
        sites: Mapping[str, SiteInfo],
        memory: float,
        *,
        seed: int,
        chains: int,
        warmup: int | None,
        draws: int,
        thin: int,
    ) -> None:
        self.sweeper, self.starter, self.draws, self.thin = sweeper, starter, draws, thin
        self.chains: list[State] = []
        self.warmup = Warmup.plan(warmup, sweeper, chains, draws * thin)
        self.seed, self._chain_count = seed, chains
        self.rngs = [np.random.default_rng([seed, n]) for n in range(chains + self.warmup.scouts)]
        like = sweeper.row_types
        in_order = {name: like.sites[name] for name in sites if name in like.sites}
        self.record = Record(sites, in_order, like.stats, (chains, draws), memory)
        self.counts = {"warmup": 0, "sampled": 0, "evaluations": 0, "divergences": 0}
        self.seconds = 0.0
        self._seconds_per_sweep = 0.0

    @property
    def step(self) -> int:
        return self.counts["warmup"] + self.counts["sampled"]

    @property
    def total(self) -> int:
        return self.counts["warmup"] + self.warmup.remaining + self.draws * self.thin

    @property
    def finished(self) -> bool:
        return self.step == self.total

    @property
    def kept(self) -> int:
        """How many draws each chain has."""
        return self.counts["sampled"] // self.thin

    def status(self) -> str:
        return "warming up" if self.warmup.windows else "sampling"

    def advance(self, most: int) -> None:
        started = time.perf_counter()
        if not self.chains:
            count = self._chain_count
            self.chains = [self.starter.draw(n, rng) for n, rng in enumerate(self.rngs[:count])]
            self.chains += self.starter.scouts(self.chains[0], self.rngs[count:])
        most = most if self._seconds_per_sweep else min(most, _FIRST_SWEEPS)
        most = min(most, self.sweeper.capacity, self.total - self.step)
        if self.warmup.windows:
            controls = self.warmup.controls(most, self.sweeper)
            parts = self._sweep_all(controls, lambda chain, rows: None)
            self.counts["warmup"] += len(controls)
            self.warmup.absorb(parts, len(controls), self.chains, self.sweeper, self.seed)
        else:
            is_recorded = (self.counts["sampled"] + 1 + np.arange(most)) % self.thin == 0
            controls = np.column_stack(np.broadcast_arrays(*Controls(is_recorded=is_recorded)))
            self._sweep_all(
                controls, lambda chain, x: self.record.add(chain, self.kept, x.sites, x.stats)
            )
            self.counts["sampled"] += most
        self.seconds += time.perf_counter() - started

    def _sweep_all(self, controls: np.ndarray, keep: Callable[[int, Rows], None]) -> list[Rows]:
        """Advance every chain, and return the rows of the sweeps that are recorded."""
        is_recorded = Controls(*controls.T).is_recorded > 0
        chosen = slice(None) if is_recorded.all() else is_recorded

        def advance(chain: int) -> tuple[State, Rows, dict[str, np.ndarray]]:
            with precision(self.sweeper.dtype):
                state, rows = self.sweeper.run(self.chains[chain], self.rngs[chain], controls)
                recorded = jax.tree.map(lambda x: x[chosen], rows)
                if chain < self._chain_count:
                    self._require_finite(recorded)
            keep(chain, recorded)
            return state, recorded._replace(sites={}), rows.stats

        started, chains = time.perf_counter(), range(len(self.chains))
        is_long = len(controls) * self._seconds_per_sweep > _WORTH_THREADS_SECONDS
        in_threads = is_long and len(chains) > 1 and not self.sweeper.is_wide
        mapped: Any = workers(os.getpid()).map if in_threads else map
        self.chains, parts, stats = map(list, zip(*mapped(advance, chains), strict=True))
        self._seconds_per_sweep = (time.perf_counter() - started) / len(controls)
        self.counts["evaluations"] += sum(int(x["n_steps"].sum(dtype=float)) for x in stats)
        if not self.warmup.windows:
            self.counts["divergences"] += sum(int(x["diverging"].sum()) for x in stats)
        return parts

    def _require_finite(self, rows: Rows) -> None:
        broken = np.flatnonzero(~np.isfinite(rows.stats["lp"]))
        if broken.size:
            values = {name: rows.sites[name][broken[0]] for name in self.sweeper.joint.example}
            raise InferenceError(
                f"A chain left the posterior's support soon after sweep {self.step}. "
                + _fault(self.sweeper, values)
            )

    def snapshot(self) -> dict[str, Any]:
        return {
            "chains": [list(state) for state in self.chains],
            "rngs": [rng.bit_generator.state for rng in self.rngs],
            "warmup": vars(self.warmup),
            "record": self.record.snapshot(self.kept),
            "counts": self.counts,
            "seconds": self.seconds,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.chains = [State(*saved) for saved in state["chains"]]
        for rng, saved in zip(self.rngs, state["rngs"], strict=False):
            rng.bit_generator.state = saved
        self.record.restore(state["record"])
        self.warmup, self.counts = Warmup(**state["warmup"]), state["counts"]
        self.seconds = state["seconds"]


def _fault(sweeper: Sweeper, values: dict[str, np.ndarray]) -> str:
    """Name the first update that gave its site an impossible value, or else the first bad term."""
    joint, sites = sweeper.joint, sweeper.joint.problem.sites
    if known := sweeper.updates[-1].fault(values):
        return known
    methods = {name: update.method for update in sweeper.updates for name in update.names}
    suspects = [name for name in methods if not np.isfinite(values[name]).all()]
    if not suspects:
        terms = stage(joint.checked_terms, values).on_host(values)
        suspects = [name for name in sites if not np.isfinite(terms.get(name, 0)).all()]
    for name in suspects:
        if name not in methods:
            return f"Site {name!r} has a log density that is not finite.{at(sites[name].line)}"
        return (
            f"Site {name!r}, which is updated by {methods[name]}, has the value "
            f"{values[name]!s:.80}, where it must be {sites[name].support} and have a finite "
            "density. If its conditional is improper, give it a proper prior. If the data or "
            "covariates lie far from 0, centre and scale them." + at(sites[name].line)
        )
    return "The terms overflow when they are added up."
