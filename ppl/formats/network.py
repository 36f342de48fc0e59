"""`Network`, the model that the file readers return, which is defined by tables."""

import functools
import graphlib
import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

import jax.numpy as jnp
import numpy as np

from ppl.distributions import Categorical
from ppl.effects import factor, sample
from ppl.errors import DataWarning
from ppl.formats.source import Source
from ppl.runtime.types import AnyArray
from ppl.runtime.user_code.source import warn
from ppl.structure.graphs.graph import FactorBatch, FactorGraph, SiteLayout

ROUNDING = 1e-4  # a row whose sum is this close to 1 is renormalised silently
TOLERANCE = 0.02  # one that is this close, as 0.33 0.33 0.33 is, is renormalised with a warning


@dataclass(frozen=True, eq=False)
class Variable:
    """A finite variable and its conditional probability table.

    `table` has an axis for each parent, and then an axis for the variable, along which it sums to
    1.
    """

    name: str
    states: tuple[str, ...] | None
    parents: tuple[str, ...]
    table: np.ndarray

    def __post_init__(self) -> None:
        self.table.flags.writeable = False


@dataclass(frozen=True, eq=False)
class Potential:
    """A term of the log joint. `log_table` has an axis per variable of `scope`."""

    name: str
    scope: tuple[str, ...]
    log_table: np.ndarray

    def __post_init__(self) -> None:
        self.log_table.flags.writeable = False


@dataclass(frozen=True, eq=False, repr=False)
class Network:
    """A model that samples `variables`, parents first, and then adds `potentials`.

    Calling it returns the variables' values by name, so other models can build on it.
    """

    name: str
    variables: tuple[Variable, ...]
    potentials: tuple[Potential, ...] = ()

    def __call__(self) -> dict[str, AnyArray]:
        values: dict[str, AnyArray] = {}
        for variable in self.variables:
            probs = _look_up(variable.table, [values[parent] for parent in variable.parents])
            values[variable.name] = sample(
                variable.name, Categorical(probs, states=variable.states)
            )
        for potential in self.potentials:
            states = [values[name] for name in potential.scope]
            factor(potential.name, _look_up(potential.log_table, states))
        return values

    @functools.cached_property
    def states(self) -> Mapping[str, tuple[str, ...]]:
        """The names of each variable's states, where the file gives them."""
        return MappingProxyType({each.name: each.states for each in self.variables if each.states})

    @functools.cached_property
    def graph(self) -> FactorGraph:
        """The model's factor graph, which spares engines from deriving it by tracing."""
        ids = {variable.name: i for i, variable in enumerate(self.variables)}

        def batch(
            name: str, scope: tuple[str, ...], table: np.ndarray, child: int | None
        ) -> FactorBatch:
            return FactorBatch(np.array([[ids[each] for each in scope]]), table[None], name, child)

        with np.errstate(divide="ignore"):
            batches = [
                batch(each.name, (*each.parents, each.name), np.log(each.table), len(each.parents))
                for each in self.variables
            ]
        batches += [
            batch(each.name, each.scope, each.log_table, None)
            for each in self.potentials
            if each.scope
        ]
        return FactorGraph(
            np.array([variable.table.shape[-1] for variable in self.variables]),
            tuple(batches),
            sum(float(each.log_table) for each in self.potentials if not each.scope),
            {name: SiteLayout(i) for name, i in ids.items()},
        )

    @property
    def __name__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<Network {self.name!r} of {len(self.variables):,} variables>"


def _look_up(table: np.ndarray, states: list[AnyArray]) -> AnyArray:
    return jnp.asarray(table)[tuple(states)] if states else table


def normalised(
    source: Source, table: np.ndarray, locate: Callable[[tuple[int, ...]], tuple[int, str]]
) -> np.ndarray:
    """Rescale each row to sum to 1, with a warning or an error if one was far from it.

    `locate(row)` returns the line of the file that gave a row, and a description of that row.
    """
    with np.errstate(over="ignore"):
        sums = table.sum(axis=-1)
    worst = tuple(map(int, np.unravel_index(np.argmax(np.abs(sums - 1)), sums.shape)))
    distance = abs(sums[worst] - 1)
    if distance > ROUNDING:
        line, row = locate(worst)
        problem = f"the probabilities of {row} sum to {sums[worst]:.6g}, not 1."
        if distance > TOLERANCE and not math.isclose(distance, TOLERANCE):
            raise source.error(line, f"{problem} Correct that row.")
        message = str(source.error(line, f"{problem} The table's rows were rescaled."))
        warn(message, DataWarning)
    return table / sums[..., None]


def parents_first(
    source: Source, variables: Sequence[Variable], line_of: Callable[[str], int]
) -> tuple[Variable, ...]:
    """Sort variables topologically, keeping their order wherever the arcs allow it."""
    position: Mapping[str, int] = {variable.name: i for i, variable in enumerate(variables)}
    sorter = graphlib.TopologicalSorter({each.name: each.parents for each in variables})
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        arcs = " -> ".join(cycle if len(cycle) <= 12 else [*cycle[:10], "...", cycle[-1]])
        problem = f"the arcs {arcs} form a cycle. Remove one of them."
        raise source.error(line_of(cycle[0]), problem) from None
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, position[name])
        ordered.append(variables[heapq.heappop(ready)])
        sorter.done(ordered[-1].name)
    return tuple(ordered)
