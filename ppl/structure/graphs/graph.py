"""Factor graphs as plain arrays, which the structure layer derives and the solvers take.

Ids, shapes and layouts are always NumPy, so that a plan can be made from them once. The numbers
(tables, precisions, constants) are NumPy or JAX arrays, and may be traced.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from ppl.runtime.types import Shape

# An array whose kind the caller decides: NumPy's if it gave only NumPy arrays, and otherwise JAX's.
# `AnyArray` would make every caller check what it already knows.
Numbers: TypeAlias = Any


@dataclass(frozen=True, eq=False)
class SiteLayout:
    """Where a site sits in a graph: its elements, in C order, have ids `start`, `start + 1`, ...

    State `k` of a discrete variable stands for the value `lowest + k`.
    """

    start: int
    shape: tuple[int, ...] = ()
    lowest: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ids(self) -> np.ndarray:
        """The variable id of each element, in the site's shape."""
        return np.arange(self.start, self.start + self.size).reshape(self.shape)

    def take(self, values: Numbers) -> Numbers:
        """Extract the site from `values`, whose last axis runs over all the variables."""
        block = values[..., self.start : self.start + self.size]
        return block.reshape(values.shape[:-1] + self.shape)


def consecutive_layouts(
    shapes: Mapping[str, Shape], lowest: Mapping[str, int] | None = None
) -> dict[str, SiteLayout]:
    """Number the elements of sites with these shapes from 0, one site after another."""
    layouts, start = {}, 0
    for name, shape in shapes.items():
        layouts[name] = SiteLayout(start, shape, lowest.get(name, 0) if lowest else 0)
        start += math.prod(shape)
    return layouts


@dataclass(frozen=True, eq=False)
class FactorBatch:
    """Factors of one shape. Row `i` adds `log_tables[i][state of each of variables[i]]`.

    `variables` has shape (n, arity), with arity at least 1 and no id twice in a row. `log_tables`
    has shape (n, K1, ..., Kr), or (1, K1, ..., Kr) when all the rows share one table; each K is
    the cardinality of the variables in that column, and -inf stands for probability zero.

    `child` is set when each row is the whole normalised conditional distribution of the variable
    in that column given the others. Such a row may be dropped if nothing else reads its child.
    """

    variables: np.ndarray
    log_tables: Numbers
    site: str = ""
    child: int | None = None

    def __len__(self) -> int:
        return len(self.variables)

    @property
    def arity(self) -> int:
        return self.variables.shape[1]


@dataclass(frozen=True, eq=False)
class FactorGraph:
    """An unnormalised distribution over finite variables: `exp(log_constant + all the factors)`.

    `cardinalities[v]` is the number of states of variable `v`.
    """

    cardinalities: np.ndarray
    batches: tuple[FactorBatch, ...]
    log_constant: Numbers = 0.0
    sites: Mapping[str, SiteLayout] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """The number of variables."""
        return len(self.cardinalities)

    @property
    def tables(self) -> tuple[Numbers, ...]:
        """The log tables of each batch: the argument of a plan's methods."""
        return tuple(batch.log_tables for batch in self.batches)

    def describe(self, variable: int) -> str:
        """Name a variable for a message, as in `z[3]`."""
        return _describe(self.sites, variable)


@dataclass(frozen=True, eq=False)
class GaussianGraph:
    """An unnormalised Gaussian over `size` real variables, in information form.

    With `d = x - reference`, its log density is `log_constant + linear @ d - d @ P @ d / 2`.
    Expanding around a reference point near the data keeps the squares from cancelling.

    The precision `P` is the sum of the entries `P[rows[i], columns[i]] += precision[i]`. Both
    triangles are listed, so that the sum is symmetric, and a position may be listed many times.
    """

    size: int
    rows: np.ndarray
    columns: np.ndarray
    precision: Numbers
    linear: Numbers
    log_constant: Numbers
    reference: Numbers
    sites: Mapping[str, SiteLayout] = field(default_factory=dict)

    def describe(self, variable: int) -> str:
        """Name a variable for a message, as in `level[3]`."""
        return _describe(self.sites, variable)


def _describe(sites: Mapping[str, SiteLayout], variable: int) -> str:
    for name, site in sites.items():
        if site.start <= variable < site.start + site.size:
            position = np.unravel_index(variable - site.start, site.shape)
            return f"{name}[{', '.join(map(str, position))}]" if position else name
    return f"variable {variable}"
