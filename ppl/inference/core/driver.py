"""The driver, which runs every iterative engine.

An engine supplies a `Run`, which holds its algorithm. The driver alone chooses the seed, reads and
writes the checkpoint, shows progress, handles Ctrl-C and issues the warnings.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from ppl.errors import ConvergenceWarning, DataWarning
from ppl.results.checkpoint import Checkpoint
from ppl.results.fit import Fit
from ppl.results.origin import Origin
from ppl.runtime.stepping import Steppable, run_in_chunks
from ppl.runtime.types import FilePath, PyTree
from ppl.runtime.user_code.source import warn
from ppl.tracing.problem import Problem


class RunOptions(NamedTuple):
    """The arguments that every engine's `fit` passes on to the driver."""

    seed: int | None = None
    progress: bool | None = None
    checkpoint: FilePath | None = None


class Outcome(NamedTuple):
    """How a run ended.

    Attributes:
        fit: The result.
        warning: Why the result should not be trusted, or None if it can be.
        data_warning: Something about the data or the simulations that the user should know.
    """

    fit: Fit
    warning: str | None = None
    data_warning: str | None = None


class Run(Steppable, Protocol):
    """An algorithm in progress, which can be stopped after any step and resumed later."""

    def state(self) -> PyTree:
        """Return all that `restore` needs, as nested dicts and lists of arrays and numbers."""

    def restore(self, state: PyTree) -> None:
        """Continue from what `state` returned in an earlier run with the same seed and settings."""

    def fit_so_far(self) -> Fit | None:
        """Return the fit for a checkpoint, or None if there is none yet. The run is unaffected."""

    def conclude(self) -> Outcome:
        """Check and report the result. This is called once, whether or not the run has finished."""


def drive(
    start: Callable[[int], Run],
    problem: Problem | Origin,
    options: RunOptions,
    *,
    method: str,
    settings: Mapping[str, object],
) -> Fit:
    """Run an algorithm until it finishes or Ctrl-C is pressed, and return its fit.

    Call it in the precision of the run.

    Args:
        start: Makes a fresh run from a seed.
        problem: The model and its data, by which a checkpoint is recognised. An `Origin` is asked
            for its problem only if there is a checkpoint, or there are several processes.
        options: The user's seed, progress setting and checkpoint path.
        method: The algorithm's name, for the progress bar and the checkpoint.
        settings: Every option that changes the result. A checkpoint that was made with other
            settings is refused.

    Raises:
        OtherRunError: If the checkpoint comes from another model, other data or another call.
    """
    checkpoint = Checkpoint(
        options.checkpoint, problem, method=method, settings=settings, seed=options.seed
    )
    run = start(checkpoint.seed)
    if checkpoint.state is not None:
        run.restore(checkpoint.state)

    def save() -> None:
        if (fit := run.fit_so_far()) is not None:
            checkpoint.save(fit, run.state())

    run_in_chunks(
        run, label=method, progress=options.progress, save=save if checkpoint.path else None
    )
    # The checks of the result may take further steps, which a resumed run must take again.
    state = run.state() if checkpoint.path else None
    outcome = run.conclude()
    checkpoint.save(outcome.fit, state)
    return announce(outcome)


def announce(outcome: Outcome) -> Fit:
    """Issue an outcome's warnings at the user's line, and return its fit."""
    if outcome.data_warning:
        warn(outcome.data_warning, DataWarning)
    if outcome.warning:
        warn(outcome.warning, ConvergenceWarning)
    return outcome.fit
