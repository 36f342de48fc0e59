"""The run for a model whose latents are all summed out, so that its draws are exact."""

import math

import numpy as np

from ppl.inference.core.driver import Outcome
from ppl.inference.mcmc.base import Sizes
from ppl.inference.mcmc.draws import AnyTarget, exact_probs, require_room_for_draws
from ppl.results.fit import make_fit
from ppl.results.posteriors.kinds import Draws
from ppl.runtime.precision import float_type
from ppl.runtime.types import PyTree


class ExactRun:
    """A `Run` with no steps. Its independent draws depend on the seed alone."""

    step, total, finished = 0, 0, True

    def __init__(self, target: AnyTarget, method: str, sizes: Sizes, seed: int) -> None:
        self.target, self.method, self.seed = target, method, seed
        chains = sizes["chains"]
        self.shape = chains, max(sizes["draws"], math.ceil((sizes["min_ess"] or 0) / chains))
        require_room_for_draws(target.problem, math.prod(self.shape))

    def advance(self, most: int) -> None:
        pass

    def status(self) -> str:
        return ""

    def state(self) -> PyTree:
        return {}

    def restore(self, state: PyTree) -> None:
        pass

    def fit_so_far(self) -> None:
        return None

    def conclude(self) -> Outcome:
        target, count = self.target, self.shape[0] * self.shape[1]
        flat = target.draws(np.zeros((count, 0)), None, self.seed)
        values = {name: x.reshape(*self.shape, *x.shape[1:]) for name, x in flat.items()}
        diagnostics = {"max_rhat": 1.0, "min_ess": float(count), "sampling_seconds": 0.0}
        fit = make_fit(
            target.problem,
            Draws(values, probs=exact_probs(target, values)),
            method=self.method,
            seed=self.seed,
            dtype=float_type(),
            converged=True,
            diagnostics={**diagnostics, "gradient_evaluations": 0, "divergences": 0},
        )
        return Outcome(fit)
