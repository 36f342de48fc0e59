"""Whether a run that has reached its planned length should go on, and for how long."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ppl.inference.mcmc.convergence.verdict import Mixing

DEFAULT_DRAWS = 1000
# A run is nearly long enough if it should pass the checks at this multiple of its first length.
_NEARLY = 5
_LONGEST = 256  # the multiple of its first length that a run may reach for the sake of `min_ess`
# The chains make no progress if a run this many times as long has gained so little in ESS.
_PATIENCE, _LEAST_GAIN = 8, 1.5
_FEWEST_JUDGED = 100  # Fewer draws say too little about the length that is needed.
# Thinning wastes little while the effective sample size stays under this share of the draws.
_THINNED_SHARE = 0.5
# More draws are planned with a margin, since the effective sample size is only an estimate.
_MARGIN, _MOST_GROWTH = 1.15, 4


class Decision(NamedTuple):
    """How a run goes on. By default it ends."""

    doubles_thinning: bool = False  # It drops every second draw, and runs as long again.
    more_draws: int = 0  # the draws that each chain adds
    shortfall: str = ""  # why it ends without the effective sample size that the user asked for


@dataclass
class Length:
    """The length of a run, and its aims. `vars` of it can go in a checkpoint."""

    draws: int  # of each chain
    min_ess: float | None
    is_default: bool  # whether the user left the number of draws open
    thinning: int = 1  # the factor by which going on has multiplied the thinning
    # Each earlier length, in draws before any was dropped, with its effective sample size.
    earlier: list[list[float]] = field(default_factory=list)

    def decide(
        self,
        mixing: Mixing,
        chains: int,
        obstacle: Callable[[], str],
        can_hold: Callable[[int], bool],
    ) -> Decision:
        """Decide from the draws at the planned length.

        `obstacle` names any fault that a longer run would not mend, and `can_hold` says whether
        there is room for so many draws of each chain.
        """
        if self.min_ess is not None and not mixing.ess.value >= self.min_ess:
            decision = self._toward(self.min_ess, mixing.ess.value, chains, can_hold)
            if reason := obstacle() or decision.shortfall:
                return Decision(
                    shortfall=f"The run stopped short of min_ess={self.min_ess:.10g}, at "
                    f"{mixing.ess.value:.0f} for {mixing.ess.element}, because {reason}."
                )
            return decision
        needed = mixing.length_factor
        is_near = needed > 1 and needed * self._length <= _NEARLY * self._first_length
        return Decision(doubles_thinning=self.is_default and is_near and not obstacle())

    def extend(self, decision: Decision, ess: float) -> None:
        """Plan the longer run. `ess` is the effective sample size at the present length."""
        if self.draws >= _FEWEST_JUDGED:
            self.earlier = [*self.earlier, [self._length, ess]]
        self.draws += decision.more_draws
        self.thinning *= 2 if decision.doubles_thinning else 1

    @property
    def _length(self) -> int:
        return self.draws * self.thinning

    @property
    def _first_length(self) -> float:
        return max(self.earlier[0][0] if self.earlier else self._length, DEFAULT_DRAWS)

    def _toward(
        self, wanted: float, ess: float, chains: int, can_hold: Callable[[int], bool]
    ) -> Decision:
        """The next step toward an effective sample size, or the bare reason to take none."""
        if self.draws < _FEWEST_JUDGED:
            return Decision(more_draws=_FEWEST_JUDGED - self.draws)
        if math.isnan(ess):
            return Decision(shortfall="its draws are too alike to be judged")
        shorter = [old for length, old in self.earlier if _PATIENCE * length <= self._length]
        if shorter and ess < _LEAST_GAIN * shorter[-1]:
            return Decision(shortfall=f"running {_PATIENCE} times as long has hardly raised it")
        needed, longest = wanted / ess, _LONGEST * self._first_length
        if needed * self._length > longest:
            return Decision(
                shortfall=f"it would have to be about {needed:,.1f} times as long, which is over "
                f"the limit of {_LONGEST} times its first length. Ask for less, or raise the limit "
                "with draws= or thin="
            )
        is_thinnable = min(wanted, 2 * ess) <= _THINNED_SHARE * chains * self.draws
        if is_thinnable and 2 * self._length <= longest:
            return Decision(doubles_thinning=True)
        growth = min(_MARGIN * needed, _MOST_GROWTH, longest / self._length)
        draws = math.ceil(growth * self.draws)
        if not can_hold(draws):
            return Decision(shortfall=f"{draws:,} draws of each chain would take too much memory")
        return Decision(more_draws=draws - self.draws)
