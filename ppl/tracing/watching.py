"""Keeping a fitted model as it was."""

from ppl.tracing.freezing import frozen_within
from ppl.tracing.problem import Problem


def watch(problem: Problem) -> None:
    """Call this when a model or a guide becomes part of a result."""
    if frozen := frozen_within(problem.written):
        frozen.writes.flush()  # a simulator in NumPy runs after the model has returned
