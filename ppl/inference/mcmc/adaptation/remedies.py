"""What warm-up does about transitions that diverge, or nearly do.

There are two remedies. A shorter step slows every transition, and mends only rare divergences.
Refinement (see `kernels.refinement`) shortens the steps just where they are too long, but takes a
second compilation. So rare trouble is first met with a shorter step, and trouble that is frequent
or that returns is met with refinement. Where the density has a wall or a jump, no step is
short enough, and refinement is given up. So it is in a funnel that is too deep to afford.
"""

from dataclasses import dataclass

from ppl.inference.mcmc.kernels.transition import Transitions

_FREQUENT_SHARE, _FREQUENT_COUNT = 0.04, 8
# A larger share of divergences than this is beyond a shorter step, or shows that refinement fails.
_RARE_SHARE, _RARE_COUNT = 0.005, 2
# Refinement may take this many evaluations for each transition. One visit to the neck of a funnel
# can take far more, so there is an advance for a further `_BURST` transitions.
_MOST_EVALUATIONS, _BURST = 1024, 2000
_LONGEST_UNREVIEWED = 500


@dataclass
class Remedies:
    """The remedies that were tried so far."""

    can_refine: bool = False  # The kernel can adapt its steps within a trajectory, and it may help.
    refines: bool = False  # It does so.
    has_shortened: bool = False
    refined_transitions: int = 0  # of each chain
    next_review: int = 10  # The first comes soon, since a step that fails is very costly.
    refined_divergences: int = 0  # of all the chains, as are the evaluations
    refined_evaluations: int = 0

    def refine_if_frequent(self, troubled: int, transitions: int) -> bool:
        """Turn refinement on if many transitions diverged or nearly did. Return whether it did."""
        is_frequent = troubled >= max(_FREQUENT_COUNT, _FREQUENT_SHARE * transitions)
        return is_frequent and self._begin_refining()

    def refine_or_shorten(self, troubled: int, transitions: int) -> bool:
        """Meet trouble at a fixed step size. Return True to refine, or False for a shorter step."""
        if (self.has_shortened or not is_rare(troubled, transitions)) and self._begin_refining():
            return True
        self.has_shortened = True
        return False

    def until_review(self, most: int) -> int:
        """How many transitions each chain makes next: at most `most`, and none past a review."""
        return min(most, self.next_review - self.refined_transitions) if self.refines else most

    def review_refinement(self, made: Transitions) -> None:
        """Count some transitions. At a review, give up refinement if it fails or costs too much."""
        if not self.refines:
            return
        chains, count, _ = made.table.shape
        self.refined_transitions += count
        self.refined_divergences += int(made.stat("diverging").sum())
        self.refined_evaluations += int(made.stat("n_steps").sum(dtype=float))
        if self.refined_transitions < self.next_review:
            return
        self.next_review += min(self.next_review, _LONGEST_UNREVIEWED)
        total = chains * self.refined_transitions
        is_affordable = self.refined_evaluations <= _MOST_EVALUATIONS * (total + _BURST)
        self.can_refine = self.refines = is_affordable and is_rare(self.refined_divergences, total)

    def _begin_refining(self) -> bool:
        begins = self.can_refine and not self.refines
        self.refines |= begins
        return begins


def is_rare(count: int, transitions: int) -> bool:
    return count <= max(_RARE_COUNT, _RARE_SHARE * transitions)
