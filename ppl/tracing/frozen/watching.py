"""Detecting that a fitted model has changed, even though it was frozen.

A frozen copy cannot capture everything: the model may read a file, or a variable of a library.
"""

import contextvars
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import jax

from ppl.errors import ModelError
from ppl.runtime.calls import current_call, one_call
from ppl.runtime.precision import precision
from ppl.runtime.trace_cache import forget_stale_traces
from ppl.runtime.user_code.source import at
from ppl.tracing.frozen.freezing import Frozen, frozen_within
from ppl.tracing.frozen.site_inputs import input_digests, simulates_in_numpy
from ppl.tracing.problem import Problem

_Result = TypeVar("_Result")
_IS_CHECKING = contextvars.ContextVar("is checking", default=False)


def watch(problem: Problem) -> None:
    """From here on, raise if the model's traced program changes.

    Call this when a model or a guide becomes part of a result.
    """
    if frozen := frozen_within(problem.written):
        frozen.writes.flush()  # a simulator in NumPy runs after the model has returned
        frozen.check = frozen.check or _ProgramCheck(replace(problem, chunks=None), frozen)


class _ProgramCheck:
    """Compares the traced program with the fitted one, once per call of ppl that runs the model."""

    def __init__(self, problem: Problem, frozen: Frozen) -> None:
        self._problem, self._frozen, self._jax = problem, frozen, jax.__version__
        # A NumPy simulator is not called: it adds nothing to the trace, and may be slow.
        self._simulates = not self._call_isolated(simulates_in_numpy)
        self._fitted = self._digests()
        self._passed_in = current_call()

    def __call__(self) -> None:
        if _IS_CHECKING.get() or self._passed_in is current_call():
            return
        if self._jax != jax.__version__:  # unpickled under a JAX that may trace differently
            self._jax, self._fitted = jax.__version__, self._digests()
        forget_stale_traces(self._frozen.shared_functions)
        try:
            now = self._digests()
        except Exception as error:  # it ran on these data before, so any error shows a change
            raise _changed_model_error(f"it now raises {error!r:.200}") from None
        for name in (*self._fitted, *now):
            if now.get(name) != self._fitted.get(name):
                site = self._problem.sites.get(name)
                raise _changed_model_error(
                    f"the site {name!r} differs", site.line if site else None
                )
        self._passed_in = current_call()

    def _digests(self) -> dict[str, str]:
        return self._call_isolated(input_digests, python_calls=False, simulates=self._simulates)

    def _call_isolated(self, function: Callable[..., _Result], **options: bool) -> _Result:
        """Call `function(problem)` in a fresh context, free of the caller's handlers."""

        def call() -> _Result:
            _IS_CHECKING.set(True)
            with one_call(), precision(self._frozen.dtype):
                return function(self._problem, **options)

        return contextvars.Context().run(call)


def _changed_model_error(difference: str, line: tuple[str, int] | None = None) -> ModelError:
    return ModelError(
        f"The model or its guide has changed since the fit: {difference}. It reads something that "
        "a fit cannot keep a copy of, such as a file, a library's variable, a huge array or "
        "random numbers. Put that back as it was, or pass it in the data and fit again." + at(line)
    )
