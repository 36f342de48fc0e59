"""One MCMC run, which the driver advances through initialisation, warm-up and sampling."""

import itertools
import time
from typing import Any

import numpy as np

from ppl.errors import InferenceError
from ppl.inference.mcmc.adaptation.warmup import Warmup, plan_burn_in, plan_warmup
from ppl.inference.mcmc.chains import Chain, Rows, advance_all
from ppl.inference.mcmc.compiled import STATS, Controls, Sampler
from ppl.inference.mcmc.convergence.visits import MOST_MISSED, warning_about_modes
from ppl.inference.mcmc.jumps import WORTH_JUMPS, Jumps, can_jump
from ppl.inference.mcmc.rewritten import RewrittenStarts
from ppl.inference.mcmc.starting import move_to_modes, start_chains, superchains
from ppl.inference.mode_search import Modes
from ppl.inference.mode_search.spikes import Slab, find_slab

# Draws are kept in blocks, so that each can be freed once it is converted. The allocator gives
# memory back to the system only in pieces of over 32 MB.
_BLOCK_ENTRIES = 2**22 + 2**19
_PART_ENTRIES = 2**21  # converted at a time, which takes several temporary copies
_WORTH_THREADS_SECONDS = 1.5e-3
_REVIEWS = (250, 500, 1000)  # the numbers of draws after which divergences are reviewed
_MODES_ADVICE = "Constrain the model so that it has one mode, or use smc.fit with proper priors."
_INIT_ADVICE = "Leave out init, so that they may jump, or constrain the model to the mode you want."


class ChainsRun:
    """The chains of one run.

    Each chain has its own random stream, so the draws do not depend on how the run is divided into
    chunks or threads.
    """

    def __init__(
        self,
        sampler: Sampler,
        starts: Any,
        *,
        seed: int,
        chains: int,
        warmup: int | None,
        draws: int,
        thin: int,
    ) -> None:
        self.sampler, self.starts, self.draws, self._thin = sampler, starts, draws, thin
        self.chains = [Chain(sampler, np.random.default_rng([seed, n])) for n in range(chains)]
        kernel, dimension = sampler.kernel, sampler.dimension
        if kernel._is_whitened:
            goal = kernel.acceptance_goal(dimension) or 0.0
            self.warmup = plan_warmup(warmup, dimension, kernel.uses_gradients, goal)
        else:
            self.warmup = plan_burn_in(warmup)
        self.warmup.length = kernel._first_trajectory_length
        self.superchains = superchains(chains)
        self.block_size = max(1, _BLOCK_ENTRIES // (chains * dimension))
        self.blocks: list[np.ndarray] = []  # of (chain, draw, position and stats)
        self.counts = {"warmup": 0, "sampled": 0, "evaluations": 0, "divergences": 0}
        self.seconds = 0.0
        self._is_placed, self._is_rewritten = False, isinstance(starts, RewrittenStarts)
        self._seed, self._seconds_per_step = seed, 0.0
        self.modes = Modes.unknown(chains)
        self._jumps: Jumps | None = None
        self._slab: Slab | None = None
        self._will_jump = False

    @property
    def thin(self) -> int:
        """Transitions per kept draw: as requested, or more if warm-up found slow mixing."""
        return max(self._thin, self.warmup.repeats)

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

    @property
    def _can_jump(self) -> bool:
        return self.sampler.kernel._is_whitened and can_jump(self.modes)

    def status(self) -> str:
        return "warming up" if self.warmup.windows else f"{self.counts['divergences']} divergences"

    def advance(self, most: int) -> None:
        started, evaluations = time.perf_counter(), self.sampler.evaluations
        if not self._is_placed:
            if self._is_rewritten:
                with np.errstate(all="ignore"):
                    self.starts.tune(self.sampler, np.random.default_rng([self._seed, 0, 1]))
            self._place()
        most = min(most, 1 + self.block_size // 4)
        if self.warmup.windows:
            rows = self._transitions(self.warmup.controls(most))
            self.counts["warmup"] += rows.table.shape[1]
            self.warmup.absorb(rows, self.chains)
            if self._will_jump and not self.warmup.windows:
                self._jumps = Jumps.after_warmup(self.modes, self.chains)
        else:
            self._sample(most)
        self.counts["evaluations"] += self.sampler.evaluations - evaluations
        self.seconds += time.perf_counter() - started

    def _sample(self, most: int) -> None:
        """Sample up to `most` transitions.

        After each number of draws in `_REVIEWS`, if a small share of the transitions diverged, the
        draws are discarded and sampling restarts with a smaller step size.
        """
        sampled, wanted = self.counts["sampled"], self.draws * self.thin
        reviews = [min(draws * self.thin, wanted) for draws in _REVIEWS]
        end = min([review for review in reviews if review > sampled], default=wanted)
        self._keep(self._transitions(Controls(None, None, min(most, end - sampled))))
        if self.counts["sampled"] not in reviews:
            return
        diverged = self.counts["divergences"] / (end * len(self.chains))
        if retreat := self.warmup.retreat_for_retry(diverged):
            self.counts |= {"warmup": self.step, "sampled": 0, "divergences": 0}
            self.blocks = []
            for chain in self.chains:
                chain.log_step += retreat
            if self._jumps:
                self._jumps.tunings = [(x, step + retreat) for x, step in self._jumps.tunings]
            self.warmup.fit_steps(self.chains)

    def _place(self) -> None:
        """Search for modes and initialise the chains. The outcome depends only on the seed."""
        leaders, rng = self.chains[: self.superchains], np.random.default_rng([self._seed, 0, 2])
        with np.errstate(all="ignore"):
            self.modes = modes = start_chains(leaders, self.starts, rng)
            if modes.best and not modes.rivals:
                evaluate = self.sampler.evaluate_all
                self._slab = find_slab(evaluate, modes.best, self.starts.slices, rng)
        adapts = bool(self.warmup.windows) and self.sampler.kernel._starts_at_modes
        # If the user gave `init`, the chains stay in the mode that it leads to.
        spread = adapts and bool(modes.rivals) and not self.starts.init
        self._will_jump = spread and self._can_jump
        wanted = modes.holding(WORTH_JUMPS if self._will_jump else MOST_MISSED)
        # A chain that started in a narrow spike of the density would never leave it.
        adapts = adapts and not self._slab
        self.warmup.restarted = move_to_modes(leaders, modes, wanted, spread=spread, adapts=adapts)
        self.warmup.cleared = list(range(len(self.chains))) if spread and len(wanted) > 1 else []
        for chain, leader in zip(self.chains[len(leaders) :], itertools.cycle(leaders)):
            chain.set_metric(leader.metric, like=leader)
            chain.log_step = leader.log_step
        self.warmup.fit_steps(self.chains)
        self._is_placed = True

    def _transitions(self, controls: Controls) -> Rows:
        started = time.perf_counter()
        controls = controls._replace(most_steps=self.warmup.most_steps, number=self.step)
        in_parallel = controls.count * self._seconds_per_step > _WORTH_THREADS_SECONDS
        if self._jumps is None:
            rows = advance_all(self.chains, controls, in_parallel)
        else:
            rows = self._jumps.advance(self.chains, controls)
        if not self.sampler.kernel._is_built_in:
            self._require_possible(rows)
        self._seconds_per_step = (time.perf_counter() - started) / controls.count
        self.counts["evaluations"] += int(rows.stat("n_steps").sum(dtype=float))
        return rows

    def _require_possible(self, rows: Rows) -> None:
        if not (np.isfinite(rows.stat("lp")).all() and np.isfinite(rows.positions).all()):
            raise InferenceError(
                f"The kernel {self.sampler.kernel._name} moved a chain to a point where the "
                "position or the log density is not finite. It must reject such a proposal. If it "
                "has no Metropolis-Hastings test, give it a smaller step size."
            )

    def _keep(self, rows: Rows) -> None:
        filled, first = self.kept, (-self.counts["sampled"] - 1) % self.thin
        self.counts["sampled"] += rows.table.shape[1]
        self.counts["divergences"] += int(rows.stat("diverging").sum())
        fresh = np.concatenate([rows.positions, rows.stats], axis=-1)[:, first :: self.thin]
        while fresh.shape[1]:
            offset = filled % self.block_size
            if offset == 0:
                length = min(self.block_size, self.draws - filled)
                self.blocks.append(np.zeros((len(fresh), length, fresh.shape[2]), fresh.dtype))
            count = min(fresh.shape[1], self.block_size - offset)
            self.blocks[-1][:, offset : offset + count] = fresh[:, :count]
            filled, fresh = filled + count, fresh[:, count:]

    def warning_about_modes(self) -> str:
        """A warning if the draws may weight the modes wrongly, or "". Call before `take_blocks`."""
        if self._slab and not self._slab.is_dominant:
            return (
                f"The posterior of {self._slab.site!r} has a narrow spike on top of a wide slab, "
                "and no chain can move between the two to weigh them. Fit a model with each alone."
            )
        regions = self.modes.regions
        if regions is None or not self.finished:
            return ""
        parts = [[regions.of(x[:, : -len(STATS)]) for x in block] for block in self.blocks]
        warning = warning_about_modes(self.modes, np.hstack(parts), self.starts.slices)
        advice = _INIT_ADVICE if self.starts.init and self._can_jump else _MODES_ADVICE
        return warning and f"{warning} {advice}"

    def take_blocks(self, release: bool, width: int) -> Any:
        """Yield the positions and sampler statistics so far, a few draws at a time.

        `width` is the size of a draw after conversion. With `release`, blocks are freed on the way.
        """
        length = max(1, _PART_ENTRIES // (len(self.chains) * width))
        blocks, remaining = self.blocks if release else list(self.blocks), self.kept
        while blocks:
            block = blocks.pop(0)[:, :remaining]
            remaining -= block.shape[1]
            for part in np.split(block, range(length, block.shape[1], length), axis=1):
                yield part[..., : -len(STATS)], part[..., -len(STATS) :]

    def snapshot(self) -> dict[str, Any]:
        return {
            "chains": [chain.snapshot() for chain in self.chains],
            "warmup": vars(self.warmup),
            "blocks": self.blocks,
            "counts": self.counts,
            "seconds": self.seconds,
            "jumps": self._jumps and self._jumps.snapshot(),
            "tuning": self.starts.target.tuning if self._is_rewritten else None,
        }

    def restore(self, state: dict[str, Any]) -> None:
        if self._is_rewritten:
            self.starts.use_tuning(state["tuning"], self.sampler)
        self._place()  # repeats the search, which is cheaper than storing its modes
        if state.get("jumps"):
            self._jumps = Jumps.restored(self.modes, state["jumps"])
        for chain, saved in zip(self.chains, state["chains"], strict=True):
            chain.restore(saved)
        self.warmup, self.counts = Warmup(**state["warmup"]), state["counts"]
        self.blocks = [np.array(block) for block in state["blocks"]]
        self.seconds = state["seconds"]
