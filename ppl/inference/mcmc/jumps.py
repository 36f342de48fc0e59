"""Sampling a posterior with several known modes, so that the draws weight them correctly.

Each transition has two parts, and both leave the posterior invariant even if the search's estimates
are wrong. First the kernel moves under the metric of the chain's region, and a move out of the
region is rejected. Then the chain may jump, by iterated importance resampling (Tjelmeland, 2004)
among its own point and new draws from a mixture that is fitted to the modes.
"""

from collections.abc import Sequence

import numpy as np

from ppl.inference.mcmc.chains import Chain, advance_all
from ppl.inference.mcmc.compiled import Controls
from ppl.inference.mcmc.kernels.transition import Transitions
from ppl.inference.mcmc.starting import first_log_step
from ppl.inference.mode_search import Modes
from ppl.inference.mode_search.masses import LEAST_OVERLAP
from ppl.inference.mode_search.student_t import MultivariateTMixture
from ppl.numerics.backend import put
from ppl.numerics.metrics import LowRankMetric
from ppl.runtime.types import PyTree

WORTH_JUMPS = 1e-3  # modes with a smaller share of the mass do not call for jumps
# With this overlap, jumps beat a kernel that can move between the modes by itself.
_GOOD_OVERLAP = 0.6
_PROPOSALS = 8  # proposals for each jump
_SHORTER_IF_UNTUNED = np.log(0.6)  # for a step size that warm-up has not tuned


def can_jump(modes: Modes) -> bool:
    """Whether several modes matter, and jumps are the best way to move between them.

    Label-switched copies rule jumps out, because modes can differ in how many copies they have.
    """
    wanted = modes.holding(WORTH_JUMPS)
    numbers = [number for number, mode in enumerate(modes.competing) if mode.maximum in wanted]
    are_separated = len(set(modes.groups[numbers])) > 1
    least = LEAST_OVERLAP if are_separated else _GOOD_OVERLAP if modes.is_complete else np.inf
    fits = all(modes.competing[number].overlap > least for number in numbers)
    return len(numbers) > 1 and fits and not modes.has_copies


class Jumps:
    """Transitions with jumps. `tunings` has a metric and a log step size for each mode."""

    def __init__(self, modes: Modes, tunings: Sequence[tuple[LowRankMetric, float]]) -> None:
        assert modes.regions is not None
        self.regions, self.tunings = modes.regions, tunings
        self._centres = [mode.ellipse.center for mode in modes.competing]
        self.proposal = MultivariateTMixture(
            [mode.ellipse for mode in modes.competing], modes.shares
        )

    @classmethod
    def after_warmup(cls, modes: Modes, chains: Sequence[Chain]) -> "Jumps":
        """Each mode takes the tuning of a chain that warmed up in it, or else the search's."""
        assert modes.regions is not None
        sampler = chains[0].sampler
        tunings = [
            (mode.ellipse.metric, min(mode.log_step, first_log_step(sampler)) + _SHORTER_IF_UNTUNED)
            for mode in modes.competing
        ]
        for chain in chains:
            tunings[modes.regions.of(chain.position[None])[0]] = chain.metric, chain.log_step
        return cls(modes, tunings)

    def change_log_steps(self, change: float) -> None:
        self.tunings = [(metric, log_step + change) for metric, log_step in self.tunings]

    def state(self) -> PyTree:
        return [{"metric": vars(metric), "log_step": float(step)} for metric, step in self.tunings]

    @classmethod
    def restored(cls, modes: Modes, state: PyTree) -> "Jumps":
        return cls(
            modes, [(LowRankMetric(**saved["metric"]), saved["log_step"]) for saved in state]
        )

    def advance(self, chains: Sequence[Chain], controls: Controls) -> Transitions:
        """As `advance_all`, with a chance to jump after every transition."""
        tables = []
        for number in range(controls.iteration, controls.iteration + controls.transitions):
            made = self._move_within(chains, controls._replace(transitions=1, iteration=number))
            with np.errstate(all="ignore"):
                self._jump(chains)
            put(made.positions, np.s_[:, 0], np.array([chain.position for chain in chains]))
            put(made.stat("lp"), np.s_[:, 0], np.array([chain.log_density for chain in chains]))
            tables.append(made.table)
        return Transitions(np.concatenate(tables, axis=1))

    def _move_within(self, chains: Sequence[Chain], controls: Controls) -> Transitions:
        before = [chain.point for chain in chains]
        regions = self.regions.of(np.array([chain.position for chain in chains]))
        for chain, point, region in zip(chains, before, regions, strict=True):
            metric, chain.log_step = self.tunings[region]
            # A user's kernel may depend on the origin, which then must not follow the chain.
            is_built_in = chain.sampler.kernel.is_built_in
            chain.place(*point, metric, None if is_built_in else self._centres[region])
        made = advance_all(chains, controls, in_threads=False)
        for number in np.flatnonzero(
            self.regions.of(np.asarray(made.positions[:, 0])) != regions
        ).tolist():
            chains[number].place(*before[number], chains[number].metric)
        return made

    def _jump(self, chains: Sequence[Chain]) -> None:
        sampler, rng = chains[0].sampler, chains[0].rng
        proposals = self.proposal.sample(len(chains) * _PROPOSALS, rng).astype(sampler.dtype)
        values, gradients = sampler.evaluate_all(proposals)
        points = np.concatenate([[chain.position for chain in chains], proposals])
        weights = np.append([chain.log_density for chain in chains], values)
        weights += rng.gumbel(size=len(points)) - self.proposal.log_density(points)
        choices = weights.reshape(1 + _PROPOSALS, len(chains)).argmax(0)
        for number in np.flatnonzero(choices).tolist():
            chain, row = chains[number], (choices[number] - 1) * len(chains) + number
            chain.place(proposals[row].astype(float), values[row], gradients[row], chain.metric)
