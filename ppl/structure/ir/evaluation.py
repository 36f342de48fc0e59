"""Evaluates an expression for all values of its indices at once.

Each node is computed over its own indices only. So with `z` replaced by an index over its K
states, `cholesky(cov[z[n]])` costs K factorisations however many rows there are.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ppl.numerics.backend import namespace
from ppl.runtime.precision import product_precision
from ppl.runtime.types import AnyArray
from ppl.structure.graphs.graph import Numbers
from ppl.structure.ir import expressions as ex
from ppl.structure.ir import primitives
from ppl.structure.ir.expressions import Expression, Index
from ppl.structure.ir.program import ArrayValues, Values
from ppl.structure.ir.recursion import Steps, each, recurse

_MOST_PRODUCTS = 8


class Labelled(NamedTuple):
    """An array with one axis for each of `indices`. It is constant along any other index."""

    values: Numbers
    indices: tuple[Index, ...] = ()

    def aligned(self, indices: Sequence[Index]) -> Numbers:
        """The values with an axis for each of `indices`, of size 1 where they do not vary."""
        if tuple(indices) == self.indices:
            return self.values
        order = [self.indices.index(index) for index in indices if index in self.indices]
        shape = [index.size if index in self.indices else 1 for index in indices]
        return self.values.transpose(order).reshape(shape)

    def expanded(self, indices: Sequence[Index]) -> Numbers:
        """Return the values broadcast to a full axis for each of `indices`."""
        shape = tuple(index.size for index in indices)
        return namespace(self.values).broadcast_to(self.aligned(indices), shape)


def joint_indices(arrays: Iterable[Labelled]) -> tuple[Index, ...]:
    """All the indices of some arrays, with the longest last, where loops are fastest."""
    indices = {index for array in arrays for index in array.indices}
    return tuple(sorted(indices, key=lambda index: (index.size, index.number)))


def combine(function: Callable[..., ArrayLike], *arrays: Labelled) -> Labelled:
    """Align the arrays by their indices, and apply a broadcasting function to them."""
    indices = joint_indices(arrays)
    return Labelled(function(*[array.aligned(indices) for array in arrays]), indices)


class Evaluator:
    """Evaluates expressions at the sites' `values`, using NumPy unless an input is a JAX array."""

    def __init__(self, values: Values, known: dict[Expression, Labelled] | None = None) -> None:
        self.arrays = ArrayValues(values)
        self._memo = known or {}
        self._calls: dict[Hashable, tuple[list[AnyArray], tuple[Index, ...]]] = {}

    def __call__(self, expression: Expression) -> Labelled:
        with np.errstate(all="ignore"):
            return recurse(self._step, expression, self._memo)

    def _step(self, node: Expression) -> Steps[Labelled]:
        match node:
            case ex.Literal():
                return Labelled(node.detail)
            case ex.Index():
                return Labelled(np.arange(node.size, dtype=node.dtype), (node,))
            case ex.Read():
                return read_at(self.arrays(node.detail), (yield from each(node.arguments)))
            case ex.Sum():
                return (yield from _sum(node))
            case ex.Core():
                return (yield from self._core(node))
            case ex.Custom():
                return node.detail((yield from each(node.arguments)))
        if node.detail.name == "select_n" and node.arguments[0].is_static:
            which = (yield node.arguments[0]).values
            if which.size and (which == which.flat[0]).all():
                cases = node.arguments[1:]
                return (yield cases[np.clip(int(which.flat[0]), 0, len(cases) - 1)])
        arguments = yield from each(node.arguments)
        return combine(lambda *operands: node.detail(operands), *arguments)

    def _core(self, node: ex.Core) -> Steps[Labelled]:
        detail = node.detail
        key = (detail.call, detail.axes, node.operands)
        if key not in self._calls:
            self._calls[key] = _call(detail, (yield from each(node.operands)))
        results, batch = self._calls[key]
        return read_at(results[detail.output], (yield from each([*batch, *node.position])))


def read_at(array: AnyArray, position: Sequence[Labelled]) -> Labelled:
    """Index an array, using slices instead of gathers wherever possible."""
    slices, sliced, gathered = [], {}, {}
    for axis, index in enumerate(position):
        others = {i for other in position if other is not index for i in other.indices}
        is_alone = others.isdisjoint(index.indices) and sum(i is index for i in position) == 1
        window = _as_slice(index) if is_alone or not index.indices else None
        slices.append(window or slice(None))
        if window is None:
            gathered[axis] = index
        else:
            sliced[axis] = index.indices
    kept = tuple(index for indices in sliced.values() for index in indices)
    sizes = [index.size for index in kept]
    if slices:
        array = array[tuple(slices)].transpose([*gathered, *sliced])
        array = array.reshape([*array.shape[: len(gathered)], *sizes])
    if not gathered:
        return Labelled(array, kept)
    indices = joint_indices(gathered.values())
    where = tuple(index.aligned(indices) for index in gathered.values())
    return Labelled(namespace(array, *where).asarray(array)[where], indices + kept)


def _as_slice(index: Labelled) -> slice | None:
    values = index.values
    if isinstance(values, jax.Array) or values.ndim > 1 or values.size == 0:
        return None
    first, last = int(values.flat[0]), int(values.flat[-1])
    if values.size == 1:
        return slice(first, first + 1)
    step = int(values[1]) - first
    return slice(first, last + 1, step) if step > 0 and (np.diff(values) == step).all() else None


def _sum(node: Expression) -> Steps[Labelled]:
    summed = []
    while isinstance(node, ex.Sum):
        summed.append(node.detail)
        node = node.arguments[0]
    totals = []
    for factors in _products(node, node.free):
        totals.append(_sum_product((yield from each(factors)), summed, node.dtype))
    return combine(lambda *arrays: sum(arrays[1:], start=arrays[0]), *totals)


def _products(node: Expression, whole: frozenset[Index], depth: int = 10) -> list[list[Expression]]:
    """Expand a summand into a sum of products, so that it is never stored as one full array."""
    if not isinstance(node, ex.Pointwise) or node.free != whole or len(whole) < 2 or not depth:
        return [[node]]
    name, (first, *rest) = node.detail.name, node.arguments
    nonzero = [case for case in rest if not ex.is_literal(case, 0)]
    if name == "select_n" and len(nonzero) == 1:  # A mask can be applied to each factor instead.

        def masked(factor: Expression) -> Expression:
            return ex.select(first, [factor if case is nonzero[0] else case for case in rest])

        return [list(map(masked, factors)) for factors in _products(nonzero[0], whole, depth - 1)]
    if name in ("mul", "add") and first.dtype == node.dtype:
        left, right = (_products(argument, whole, depth - 1) for argument in node.arguments)
        products = left + right if name == "add" else [a + b for a in left for b in right]
        is_smaller = all(factor.free != whole for factors in products for factor in factors)
        if is_smaller and len(products) <= _MOST_PRODUCTS:
            return products
    return [[node]]


def _sum_product(factors: list[Labelled], summed: list[Index], dtype: np.dtype) -> Labelled:
    present = joint_indices(factors)
    kept = tuple(index for index in present if index not in summed)
    if max(len(factor.indices) for factor in factors) == len(present):
        # The product is no larger than one of its factors, so there is nothing to contract.
        product = combine(lambda *arrays: math.prod(arrays[1:], start=arrays[0]), *factors)
        axes = tuple(axis for axis, index in enumerate(present) if index in summed)
        total = product.values.sum(axes, dtype=dtype)
    else:
        total = _contract(factors, present, kept)
    repeats = math.prod(index.size for index in summed if index not in present)
    return Labelled(total if repeats == 1 else total * np.asarray(repeats, dtype), kept)


def _contract(factors: list[Labelled], present: Sequence[Index], kept: Sequence[Index]) -> AnyArray:
    operands: list[Any] = []
    for factor in factors:
        operands += [factor.values, [present.index(index) for index in factor.indices]]
    operands.append([present.index(index) for index in kept])
    if namespace(*(factor.values for factor in factors)) is np:
        return np.einsum(*operands, optimize="greedy")
    return jnp.einsum(*operands, precision=product_precision())


def _call(core: ex.CoreCall, operands: list[Labelled]) -> tuple[list[AnyArray], tuple[Index, ...]]:
    """Run a `CoreCall`. Return its results, and the batch indices of their leading axes."""
    own = {index for axes in core.axes for index in axes}
    batch = tuple(index for index in joint_indices(operands) if index not in own)
    call = core.call

    def run(*arrays: AnyArray, leading: int = 0) -> list[AnyArray]:
        changed = (
            primitives.core_axes_last(call.name, call.params, leading) if core.is_batched else {}
        )
        return primitives.apply(call.equation, arrays, **changed)

    pairs = list(zip(operands, core.axes, strict=True))
    if namespace(*[operand.values for operand in operands]) is jnp:
        mapped: Callable[..., list[AnyArray]] = run
        for index in reversed(batch):
            mapped = jax.vmap(mapped, tuple(0 if index in x.indices else None for x in operands))
        arrays = [x.expanded([*(i for i in batch if i in x.indices), *axes]) for x, axes in pairs]
        return mapped(*map(jnp.asarray, arrays)), batch
    arrays = [x.expanded([*batch, *axes]) for x, axes in pairs]
    if core.is_batched or not batch:
        return run(*arrays, leading=len(batch)), batch
    shape = tuple(index.size for index in batch)
    results = [run(*[array[place] for array in arrays]) for place in np.ndindex(shape)]
    stacks = [np.stack(column) for column in zip(*results, strict=True)]
    return [stack.reshape(shape + stack.shape[1:]) for stack in stacks], batch
