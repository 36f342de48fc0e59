"""What every MCMC run has in common: its options, its progress, and its result."""

import abc
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Generic, NamedTuple, TypedDict, TypeVar

import numpy as np

from ppl.inference.core.driver import Outcome, Run, RunOptions
from ppl.inference.mcmc.adaptation.schedule import Schedule
from ppl.inference.mcmc.convergence.causes import Setup
from ppl.inference.mcmc.convergence.verdict import check_convergence
from ppl.inference.mixtures import Relabeller
from ppl.results.fit import Fit, make_fit
from ppl.results.posteriors.kinds import Draws
from ppl.runtime.blas import one_blas_thread
from ppl.runtime.precision import float_type
from ppl.runtime.types import Devices, PyTree
from ppl.tracing.problem import Problem, Values

_WORTH_THREADS_SECONDS = 1.5e-3
_Warmup = TypeVar("_Warmup", bound=Schedule)


class Sizes(TypedDict):
    """The arguments of `mcmc.fit` that set the length of a run."""

    draws: int
    warmup: int | None
    chains: int
    thin: int


class Options(NamedTuple):
    """The arguments of `mcmc.fit`, apart from the model, the data and the kernel."""

    sizes: Sizes
    rewrite: bool
    init: Values | None
    devices: "Devices | None"
    run: RunOptions


class Plan(NamedTuple):
    """A kernel's run, ready for the driver."""

    start: Callable[[int], Run]  # makes the run from a seed
    method: str
    settings: Mapping[str, object]  # all that changes the draws, apart from the sizes and `init`


class MCMCRun(abc.ABC, Generic[_Warmup]):
    """Chains that the driver advances through initialisation, warm-up and sampling.

    Each chain has its own random stream, so the draws do not depend on how the run is divided into
    chunks or threads.
    """

    def __init__(
        self, problem: Problem, method: str, seed: int, sizes: Sizes, warmup: _Warmup
    ) -> None:
        self.problem, self.method, self.seed, self.warmup = problem, method, seed, warmup
        self.chain_count, self.draws, self._thin = sizes["chains"], sizes["draws"], sizes["thin"]
        # The transitions of each chain in the two phases, and two totals over the chains.
        self.counts = {"warmup": 0, "sampled": 0, "evaluations": 0, "divergences": 0}
        self.seconds = 0.0
        self._is_initialized = False
        self._seconds_per_step = 0.0

    @abc.abstractmethod
    def _initialize(self) -> None:
        """Choose the chains' starts."""

    @abc.abstractmethod
    def _warm_up(self, most: int) -> int:
        """Make from one to `most` transitions of the current window, and return their number."""

    @abc.abstractmethod
    def _sample(self, most: int) -> None:
        """Make from one to `most` transitions, keep their draws, and count them."""

    @abc.abstractmethod
    def _report(self, is_final: bool) -> Outcome:
        """The result so far. If `is_final`, the run may give up its draws to save memory."""

    @property
    def thin(self) -> int:
        """Transitions per kept draw: as requested, or more if warm-up found slow mixing."""
        return max(self._thin, self.warmup.thinning)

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
        return "warming up" if self.warmup.windows else f"{self.counts['divergences']} divergences"

    @one_blas_thread()  # Compiling the model may have loaded another BLAS since the fit began.
    def advance(self, most: int) -> None:
        started = time.perf_counter()
        if not self._is_initialized:
            self._initialize()
            self._is_initialized = True
        if self.warmup.windows:
            self.counts["warmup"] += self._warm_up(most)
        else:
            self._sample(min(most, self.total - self.step))
        self.seconds += time.perf_counter() - started

    def state(self) -> PyTree:
        return {"warmup": vars(self.warmup), "counts": self.counts, "seconds": self.seconds}

    def restore(self, state: PyTree) -> None:
        self.warmup = type(self.warmup)(**state["warmup"])
        self.counts, self.seconds = state["counts"], state["seconds"]
        self._is_initialized = self.step > 0

    def fit_so_far(self) -> Fit:
        return self._report(is_final=False).fit

    def conclude(self) -> Outcome:
        return self._report(is_final=True)

    @contextlib.contextmanager
    def _timed(self, steps: int) -> Iterator[bool]:
        """Time some steps of all the chains. Yields whether they take long enough for threads."""
        started = time.perf_counter()
        yield steps * self._seconds_per_step > _WORTH_THREADS_SECONDS
        self._seconds_per_step = (time.perf_counter() - started) / steps

    def _check(
        self, posterior: Draws, relabeller: Relabeller, setup: Setup
    ) -> tuple[dict[str, float], str]:
        """Return the measures of convergence, and a warning or ""."""
        if not self.finished:
            when = f"after {self.kept} of {self.draws} draws" if self.kept else "during warm-up"
            return {"max_rhat": np.nan, "min_ess": np.nan}, f"The run was interrupted {when}."
        divergences, transitions = self.counts["divergences"], self.counts["sampled"]
        return check_convergence(
            posterior, relabeller, setup, divergences, transitions * self.chain_count
        )

    def _outcome(
        self, posterior: Draws, diagnostics: Mapping[str, object], warning: str
    ) -> Outcome:
        """Make the fit, with the diagnostics that all runs have after the given ones."""
        common = {
            "divergences": self.counts["divergences"],
            "sampling_seconds": self.seconds,
            "warmup": self.counts["warmup"],
            "thin": self.thin,
            "restarted_chains": tuple(self.warmup.restarted),
        }
        fit = make_fit(
            self.problem,
            posterior,
            method=self.method,
            seed=self.seed,
            dtype=float_type(),
            converged=not warning,
            diagnostics={**diagnostics, **common},
            history=np.mean(posterior.stats["lp"], 0),
        )
        return Outcome(fit, warning or None)
