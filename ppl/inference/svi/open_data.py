"""A problem some of whose data arrays are left open, to be supplied later as traced values.

Objectives are planned once, on example data. So that no plan rests on the example's values, each
analysis of the model's structure takes the open arrays as inputs.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

from ppl.effects import Trace
from ppl.inference.core.target import Target
from ppl.runtime.types import AnyArray, PyTree
from ppl.structure.dependence.alignment import Reads
from ppl.structure.elimination import Elimination, Given
from ppl.structure.graphs.quadratic import QuadraticForm
from ppl.structure.graphs.tables import Factorisation
from ppl.tracing.data.binding import Data
from ppl.tracing.problem import Problem, Values

Arrays = Mapping[str, ArrayLike]  # some leaves of a model's arguments, by their names
Key = TypeVar("Key")

_SUPPLIED: ContextVar[Arrays | None] = ContextVar("supplied data", default=None)
_DATA_KEY = "\0data"  # holds the arrays among the sites' values; no site can have this name


def leaf_name(path: jax.tree_util.KeyPath) -> str:
    """The name of a leaf of the arguments, such as "y" or "data['y']"."""
    return str(path[0].key) + jax.tree_util.keystr(path[1:])


def named_leaves(data: Data) -> dict[str, PyTree]:
    return {leaf_name(path): x for path, x in jax.tree.flatten_with_path(dict(data.arguments))[0]}


def with_arrays(data: Data, arrays: Arrays) -> Data:
    """The data with these arrays in place of their own."""
    new = jax.tree.map_with_path(lambda at, x: arrays.get(leaf_name(at), x), dict(data.arguments))
    return replace(data, arguments={name: new[name] for name in data.arguments})


@contextlib.contextmanager
def supplying(arrays: Arrays) -> Iterator[None]:
    """Within this, an `OpenProblem` runs on these arrays in place of the example's."""
    token = _SUPPLIED.set(arrays)
    try:
        yield
    finally:
        _SUPPLIED.reset(token)


@dataclass(frozen=True)
class OpenProblem(Problem):
    """A problem that reads the arrays that are being supplied. `open_arrays` makes one."""

    def trace(self, values: Values | None = None, **options: Any) -> Trace:
        arrays = (values or {}).get(_DATA_KEY, _SUPPLIED.get())
        problem = replace(self, data=with_arrays(self.data, arrays)) if arrays else self
        return Problem.trace(problem, values, **options)


def reads_for_any_data(
    function: Callable[[Values, PyTree], Mapping[Key, AnyArray]], values: Values, given: PyTree
) -> Reads:
    """Find which entries of `values` each term reads, for any values of the supplied arrays."""

    def terms(values: Values, inputs: tuple[PyTree, Arrays]) -> Mapping[Key, AnyArray]:
        with supplying(inputs[1]):
            return function(values, inputs[0])

    return Reads(terms, values, (given, _SUPPLIED.get() or {}))


class _OpenElimination(Elimination):
    """Treats the supplied arrays like params, so its cached formulas hold none of their values."""

    def _given(self, values: Values | None, *arguments: Any, **options: Any) -> Given:
        values = {**(values or {}), _DATA_KEY: dict(_SUPPLIED.get() or {})}
        return super()._given(values, *arguments, **options)

    def _example(self, given: Given) -> Given:
        leaves, example = named_leaves(self.problem.data), super()._example(given)
        supplied = given.values[_DATA_KEY]
        arrays = {name: np.asarray(leaves[name], x.dtype) for name, x in supplied.items()}
        return replace(example, values={**example.values, _DATA_KEY: arrays})

    def _derive(self, given: Given, pointwise: Collection[str]) -> Factorisation | QuadraticForm:
        with supplying({}):  # the formulas are verified on the example
            return super()._derive(given, pointwise)


def eliminated(problem: Problem, names: Collection[str]) -> Elimination:
    """The problem with these latents summed out, for whatever data it is run on."""
    return (_OpenElimination if isinstance(problem, OpenProblem) else Elimination)(problem, names)


def for_any_data(target: Target) -> Target:
    """Make a new target sum its latents out for whatever data its problem is run on."""
    if target.hidden is not None and isinstance(target.problem, OpenProblem):
        target.hidden = eliminated(target.problem, target.hidden.names)
    return target
