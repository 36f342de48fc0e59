"""Running the field sampler, with NUTS in reserve for a posterior that it proves not to suit."""

import contextlib
from collections.abc import Callable, Iterator

from ppl.inference.core.driver import Outcome, Run
from ppl.inference.core.reuse import as_given
from ppl.inference.mcmc.base import Options, Plan
from ppl.inference.mcmc.draws import require_room_for_draws
from ppl.inference.mcmc.fields.posterior import FieldPosterior
from ppl.inference.mcmc.fields.run import METHOD, FieldRun
from ppl.inference.mcmc.fields.tuning import Unsuited
from ppl.inference.mcmc.kernels.built_in import NUTS
from ppl.results.fit import Fit
from ppl.runtime.types import PyTree


@contextlib.contextmanager
def plan_field(posterior: FieldPosterior, options: Options) -> Iterator[Plan]:
    problem, sizes = as_given(posterior.own.problem), options.sizes
    require_room_for_draws(problem, sizes["draws"] * sizes["chains"])
    with contextlib.ExitStack() as stack:

        def start(seed: int) -> Run:
            def start_reserve() -> Run:
                return stack.enter_context(NUTS()._plan(problem, options)).start(seed)

            return _Handover(FieldRun(posterior, options.init, seed, sizes), start_reserve)

        yield Plan(start, METHOD, {"rewrites": (posterior.description,)})


class _Handover:
    """A run that is replaced by another if it raises `Unsuited`, before it has kept any draws."""

    def __init__(self, first: Run, start_reserve: Callable[[], Run]) -> None:
        self._first = self._run = first
        self._start_reserve = start_reserve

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
        with contextlib.suppress(Unsuited):
            self._run.advance(most)
            return
        self._run = self._start_reserve()
        self._run.advance(1)

    def state(self) -> PyTree:
        return {"in_reserve": self._run is not self._first, "run": self._run.state()}

    def restore(self, state: PyTree) -> None:
        if state["in_reserve"]:
            self._run = self._start_reserve()
        self._run.restore(state["run"])

    def fit_so_far(self) -> Fit | None:
        return self._run.fit_so_far()

    def conclude(self) -> Outcome:
        return self._run.conclude()
