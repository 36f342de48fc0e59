"""Running the field sampler, with NUTS in reserve for a posterior that it proves not to suit."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ppl.errors import listed
from ppl.inference.core.driver import Outcome, Run
from ppl.inference.core.reuse import as_given
from ppl.inference.mcmc.base import Options, Plan
from ppl.inference.mcmc.draws import require_room_for_draws
from ppl.inference.mcmc.fields.explorer import Unsuited
from ppl.inference.mcmc.fields.posterior import FieldPosterior
from ppl.inference.mcmc.fields.run import METHOD, FieldRun
from ppl.inference.mcmc.kernels.built_in import NUTS
from ppl.results.fit import Fit
from ppl.runtime.types import PyTree

_RIVALS = (
    "The field of {sites} has separate modes, as it does if some rows can be either signal or "
    "outliers, and the chains have not weighed them. Use priors that rule out all but "
    "one, or smc.fit."
)


@contextlib.contextmanager
def plan_field(posterior: FieldPosterior, options: Options) -> Iterator[Plan]:
    problem, sizes = as_given(posterior.own.problem), options.sizes
    require_room_for_draws(problem, sizes["draws"] * sizes["chains"])
    with contextlib.ExitStack() as stack:

        def start(seed: int) -> Run:
            def start_reserve(point: np.ndarray | None) -> Run:
                own = options
                if point is not None and not options.init:
                    own = options._replace(init=posterior.latents_at(point))
                return stack.enter_context(NUTS()._plan(problem, own)).start(seed)

            first = FieldRun(posterior, options.init, seed, sizes)
            return _Handover(first, start_reserve, _RIVALS.format(sites=listed(posterior.sites)))

        yield Plan(start, METHOD, {"rewrites": (posterior.description,)})


class _Handover:
    """A run that is replaced by another if it raises `Unsuited`, before it has kept any draws."""

    def __init__(
        self, first: Run, start_reserve: Callable[[np.ndarray | None], Run], about_rivals: str
    ) -> None:
        self._run, self._start_reserve, self._about_rivals = first, start_reserve, about_rivals
        self._reason: Unsuited | None = None

    def _hand_over(self, reason: Unsuited) -> None:
        self._reason, self._run = reason.with_traceback(None), self._start_reserve(reason.start)

    @property
    def step(self) -> int:
        return self._run.step

    @property
    def total(self) -> int | None:
        return self._run.total

    @property
    def finished(self) -> bool:
        return self._run.finished

    def status(self) -> str:
        return self._run.status()

    def advance(self, most: int) -> None:
        try:
            return self._run.advance(most)
        except Unsuited as raised:
            reason = raised
        self._hand_over(reason)
        self._run.advance(1)

    def state(self) -> PyTree:
        return {"reason": self._reason and vars(self._reason), "run": self._run.state()}

    def restore(self, state: PyTree) -> None:
        if state["reason"]:
            self._hand_over(Unsuited(**state["reason"]))
        self._run.restore(state["run"])

    def fit_so_far(self) -> Fit | None:
        return self._run.fit_so_far()

    def conclude(self) -> Outcome:
        outcome = self._run.conclude()
        if not (self._reason and self._reason.has_rivals) or outcome.fit.diagnostics["modes"] > 1:
            return outcome
        warning = " ".join(filter(None, [outcome.warning, self._about_rivals]))
        return outcome._replace(fit=replace(outcome.fit, converged=False), warning=warning)
