"""The observed values of a problem."""

from typing import Any

import numpy as np

from ppl.runtime.program import stage
from ppl.tracing.problem import Problem


def observations(problem: Problem) -> dict[str, np.ndarray]:
    """The value of each observed site, with NaN where it is missing or masked."""

    def observed(values: Any) -> dict[str, Any]:
        run = problem.trace(values)
        return {name: (run[name].value, run[name].present) for name in problem.of_kind("observe")}

    values = problem.probe_values()
    found = stage(observed, values).on_host(values)
    return {
        name: np.asarray(value) if present is None else np.where(present, value, np.nan)
        for name in problem.of_kind("observe")
        for value, present in [found[name]]
    }
