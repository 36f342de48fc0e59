"""Short Markov chains that start at an approximation's draws, on bare arrays.

Every move leaves the posterior invariant. So if the approximation is right the chains keep its
moments, and if it is not they drift toward the posterior's (Wang, Kasprzak and Huggins, 2023).
"""

from collections.abc import Sequence

import numpy as np

from ppl.inference.accuracy.whitening import Evaluate, Whitening
from ppl.inference.core.gaussians import paired_normals

_TARGET_ACCEPTANCE = 0.75
# on a standard normal, a trajectory this long gives an independent draw
_QUARTER_PERIOD = np.pi / 2
_MOST_STEP_TRIALS = 12
# This share of the chains takes a shorter step, to get out of regions of high curvature.
_SHORT_STEP_SHARE = 0.2
_MOST_JUMPING_DIMENSIONS = 20  # in more, an independent proposal is hardly ever accepted
_ROUNDS_BEFORE_JUMPS = 4  # chains that are still far from the posterior would accept any jump


class Chains:
    """Hamiltonian Monte Carlo on many chains at once, alternating between some whitenings.

    Adjacent chains get opposite momenta, so that on a symmetric posterior the errors of their means
    cancel. Different pairs are independent, except that they share the step size.
    """

    def __init__(
        self,
        evaluate: Evaluate,
        starts: np.ndarray,
        whitenings: Sequence[Whitening],
        rng: np.random.Generator,
        may_jump: bool = True,
    ) -> None:
        self._evaluate, self._whitenings, self._rng = evaluate, whitenings, rng
        self.positions, self._results = starts.copy(), self._at(starts)
        self._centre, self._dimension = starts.mean(axis=0), starts.shape[1]
        self._jumps = may_jump and self._dimension <= _MOST_JUMPING_DIMENSIONS
        self._leave_impossible_starts()
        self._most_steps = int(4 + 3 * self._dimension**0.25)
        self._step_sizes = [self._first_step_size(whitening) for whitening in whitenings]
        self.rounds = 0

    def advance(self) -> None:
        """Move every chain by one trajectory."""
        turn = self.rounds % len(self._whitenings)
        step_size = self._step_sizes[turn]
        steps = int(min(np.ceil(_QUARTER_PERIOD / (0.8 * step_size)), self._most_steps))
        acceptance = self._trajectory(self._whitenings[turn], step_size, steps)
        self._step_sizes[turn] = min(step_size * np.exp(acceptance - _TARGET_ACCEPTANCE), 1.2)
        if self._jumps and self.rounds >= _ROUNDS_BEFORE_JUMPS:
            self._jump()
        self.rounds += 1

    def _at(self, points: np.ndarray) -> np.ndarray:
        results = self._evaluate(points).astype(float)
        results[~np.isfinite(results).all(axis=1)] = [-np.inf] + [0.0] * points.shape[1]
        return results

    def _leave_impossible_starts(self) -> None:
        is_possible = self._results[:, 0] > -np.inf
        if is_possible.any():
            donors = self._rng.choice(np.flatnonzero(is_possible), int(np.sum(~is_possible)))
            self.positions[~is_possible] = self.positions[donors]
            self._results[~is_possible] = self._results[donors]

    def _first_step_size(self, whitening: Whitening) -> float:
        step_size = 1.2 * self._dimension**-0.25
        for _ in range(_MOST_STEP_TRIALS):
            if self._trajectory(whitening, step_size, 1) > 0.5:
                break
            step_size /= 3
        return step_size

    def _for_pairs(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values, 2, axis=0)

    def _trajectory(self, whitening: Whitening, step_size: float, steps: int) -> float:
        """Take one Metropolis-adjusted trajectory, and return the mean chance of acceptance."""
        rng, pairs = self._rng, len(self.positions) // 2
        is_short = rng.random(pairs) < _SHORT_STEP_SHARE
        shares = np.where(is_short, 10 ** rng.uniform(-1.5, 0, pairs), rng.uniform(0.6, 1, pairs))
        sizes = step_size * self._for_pairs(shares)[:, None]
        momenta = paired_normals(rng, *self.positions.shape)
        before = self._results[:, 0] - 0.5 * np.sum(momenta**2, axis=1)
        positions, force = self.positions, whitening.gradients(self._results[:, 1:])
        for _ in range(steps):
            momenta = momenta + 0.5 * sizes * force
            positions = positions + sizes * whitening.offsets(momenta)
            results = self._at(positions)
            force = whitening.gradients(results[:, 1:])
            momenta = momenta + 0.5 * sizes * force
        after = results[:, 0] - 0.5 * np.sum(momenta**2, axis=1)
        chances = self._accept(positions, results, after - before)
        is_full = ~self._for_pairs(is_short)
        return float(chances[is_full].mean() if is_full.any() else chances.mean())

    def _jump(self) -> None:
        """Propose from a Cauchy distribution, to reach heavy tails that trajectories seldom do."""
        whitening, rng, pairs = self._whitenings[0], self._rng, len(self.positions) // 2
        white = paired_normals(rng, *self.positions.shape)
        white /= self._for_pairs(np.abs(rng.standard_normal((pairs, 1))))
        factor = whitening.offsets(np.eye(self._dimension))
        current = np.linalg.solve(factor.T, (self.positions - self._centre).T).T

        def log_proposal(white: np.ndarray) -> np.ndarray:
            return -0.5 * (self._dimension + 1) * np.log1p(np.sum(white**2, axis=1))

        positions = self._centre + white @ factor
        results = self._at(positions)
        gain = results[:, 0] - self._results[:, 0] + log_proposal(current) - log_proposal(white)
        self._accept(positions, results, gain)

    def _accept(self, positions: np.ndarray, results: np.ndarray, gain: np.ndarray) -> np.ndarray:
        chances = np.nan_to_num(np.exp(np.minimum(gain, 0)))
        moves = self._for_pairs(self._rng.random(len(chances) // 2)) < chances
        self.positions = np.where(moves[:, None], positions, self.positions)
        self._results = np.where(moves[:, None], results, self._results)
        return chances
