"""Finding which sites each term reads, and which of their axes line up with the term's axes.

For example, if `y[i, j]` reads all of `z[i, :]` and no other row of `z`, then axis 0 of `z` is
aligned with axis 0 of `y`.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from ppl.runtime.types import AnyArray, PyTree
from ppl.structure.ir import expressions as ex
from ppl.structure.ir.evaluation import Evaluator
from ppl.structure.ir.expressions import Position
from ppl.structure.ir.lowering import Lowering
from ppl.structure.ir.program import Array, Call, Values, trace_program
from ppl.structure.ir.recursion import Steps

Pairs = frozenset[tuple[int, int]]  # (axis of a site, axis of the term that it is aligned with)
Key = TypeVar("Key")

_MOST_COMPARED = 2**24  # entries of an index that is computed from the data


class Reads:
    """The sites on which each term depends, and the axes along which it does so row by row.

    The analysis is conservative: it may report a dependence that does not exist, but misses none.

    Args:
        function: Takes `values` and `given`, and returns the terms as a dict of arrays.
        values: An example value of each site.
        given: An example of the other inputs, such as params. Their numbers are treated as unknown,
            so the result holds for any inputs of the same shapes.

    >>> def terms(values, weights):
    ...     return {"rows": values["z"] @ weights, "all": values["z"].sum()}
    >>> reads = Reads(terms, {"z": np.zeros((5, 3))}, np.ones(3))
    >>> set(reads.pairs("rows", "z")), set(reads.pairs("all", "z"))
    ({(0, 0)}, set())
    """

    def __init__(
        self,
        function: Callable[[Values, PyTree], Mapping[Any, AnyArray]],
        values: Values,
        given: PyTree,
    ) -> None:
        leaves, structure = jax.tree.flatten(given)
        arrays = {f"\0{i}": x for i, x in enumerate(leaves) if _is_plain_array(x)}

        def terms(inputs: Values) -> Mapping[str, AnyArray]:
            now = [inputs.get(f"\0{i}", leaf) for i, leaf in enumerate(leaves)]
            return function(
                {name: inputs[name] for name in values}, jax.tree.unflatten(structure, now)
            )

        self._program = trace_program(terms, {**values, **arrays}, values)
        self._lowering = _ImagewiseLowering(self._program.tracked, {})
        self._element = functools.cache(self._lower)
        self.sites = {
            term: [name for name in values if name in array.sites]
            for term, array in self._program.outputs.items()
        }

    def pairs(self, term: Any, site: str) -> Pairs:
        """Return the (site axis, term axis) pairs that are aligned in every read of `site`."""
        position, expression = self._element(term)
        found = [
            _aligned_axes(variable, position)
            for variable in expression.variables
            if variable.site == site
        ]
        return frozenset.intersection(*found) if found else frozenset()

    def _lower(self, term: Any) -> tuple[tuple[ex.Expression, ...], ex.Expression]:
        array = self._program.outputs[term]
        position = ex.new_indices(array.shape)
        return position, self._lowering.element(array, position)


class _ImagewiseLowering(Lowering):
    """Lowers a convolution or pooling so that each output depends on its own image alone."""

    def _result(self, array: Array, call: Call, position: Position) -> Steps[ex.Expression]:
        kept = _untouched_axes(call)
        if not kept or any(self.tracked & other.sites for other in call.operands[1:]):
            return (yield from super()._result(array, call, position))
        image = call.operands[0]
        mixed = {axis: ex.Index(n) for axis, n in enumerate(image.shape) if axis not in kept}
        place = (position[kept[i]] if i in kept else mixed[i] for i in range(len(image.shape)))
        entry = yield image, tuple(place)
        detail = ex.CoreCall(call, array.output, (tuple(mixed.values()),), False)
        return ex.node(ex.Core, detail, [entry, *position], array.dtype)


def _untouched_axes(call: Call) -> dict[int, int]:
    """Map each axis of the first operand that passes through unchanged to its result axis."""
    params = call.params
    if call.name == "conv_general_dilated" and params["batch_group_count"] == 1:
        image, _, result = params["dimension_numbers"]
        return {image[0]: result[0]}
    if not call.name.startswith("reduce_window"):
        return {}
    names = "window_dimensions", "window_strides", "base_dilation", "padding"
    windows = zip(*(params[name] for name in names), strict=True)
    return {axis: axis for axis, window in enumerate(windows) if window == (1, 1, 1, (0, 0))}


def _is_plain_array(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray | jax.Array) and isinstance(leaf.dtype, np.dtype)


def _aligned_axes(read: ex.Variable, position: tuple[ex.Expression, ...]) -> Pairs:
    aligned = {
        term_axis: site_axis
        for site_axis, argument in enumerate(read.arguments)
        for term_axis, index in enumerate(position)
        if isinstance(index, ex.Index)
        and index.size == read.detail.shape[site_axis]
        and _equals(argument, index)
    }
    return frozenset((site_axis, term_axis) for term_axis, site_axis in aligned.items())


def _equals(argument: ex.Expression, index: ex.Index) -> bool:
    """Whether an index formula, such as one produced by a reshape, always equals `index`."""
    if argument is index:
        return True
    entries = math.prod(other.size for other in argument.free)
    if index not in argument.free or not argument.is_static or entries > _MOST_COMPARED:
        return False
    found = Evaluator({})(argument)
    if index not in found.indices:
        return False
    along = np.moveaxis(found.values, found.indices.index(index), -1)
    return bool((along == np.arange(index.size)).all())


def with_ancestors(
    reads: Mapping[Key, Mapping[str, Pairs]], parents: Mapping[str, Mapping[str, Pairs]]
) -> dict[Key, dict[str, Pairs]]:
    """Add each term's indirect dependencies, when each site is drawn given its `parents`."""
    closed = {}
    for term, direct in reads.items():
        found, waiting = dict(direct), list(direct)
        while waiting:
            site = waiting.pop()
            for parent, link in parents[site].items():
                path = frozenset((a, c) for a, b in link for b2, c in found[site] if b == b2)
                path &= found.get(parent, path)
                if found.get(parent) != path:
                    found[parent] = path
                    waiting.append(parent)
        closed[term] = found
    return closed
