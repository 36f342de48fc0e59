"""The observed values of a problem."""

from typing import Any

import numpy as np

from ppl.runtime.program import stage
from ppl.tracing.problem import Problem


def observations(problem: Problem) -> dict[str, np.ndarray]:
    """The value of each observed site, with NaN where it is missing or masked."""

    def values_of(values: Any) -> dict[str, Any]:
        run = problem.trace(values)
        return {name: (run[name].value, run[name].present) for name in problem.of_kind("observe")}

    values = problem.probe_values()
    found = stage(values_of, values).on_host(values)
    observed = {}
    for name in problem.of_kind("observe"):
        value, present = found[name]
        if name in problem.gaps:
            present = ~problem.gaps[name].missing & (True if present is None else present)
        observed[name] = np.asarray(value) if present is None else np.where(present, value, np.nan)
    return observed
