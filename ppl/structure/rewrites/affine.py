"""Writing a large array as an affine function of a few small arrays of latents.

An example is `level[group] + X @ beta`, whose coefficients come from the data.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from ppl.runtime.jaxpr.blocks import Operation
from ppl.runtime.jaxpr.evaluation import SlotValues
from ppl.runtime.jaxpr.moves import Move
from ppl.runtime.jaxpr.numpy_rules import has_rule
from ppl.runtime.types import AnyArray, Shape
from ppl.structure.rewrites.traced import TracedModel, align_product

_DEEPEST = 100  # the most operations between a large array and the small ones


class NotAffine(Exception):
    """The array has no affine form, or that form would be much larger than the data."""


@dataclass(frozen=True, eq=False)
class Term:
    """The sum over the last axis of `coefficients * source.ravel()[ids]`, times some scalars."""

    source: int
    ids: np.ndarray
    coefficients: np.ndarray
    scalars: tuple[int, ...] = ()

    @property
    def slots(self) -> tuple[int, ...]:
        return self.source, *self.scalars

    def mapped(self, change: Callable[[np.ndarray], np.ndarray]) -> "Term":
        return replace(self, ids=change(self.ids), coefficients=change(self.coefficients))

    def read(self, values: SlotValues, ids: np.ndarray) -> AnyArray:
        """Some entries of the source, times the scalars."""
        flat = jnp.ravel(values[self.source])
        for slot in self.scalars:
            flat = flat * jnp.reshape(values[slot], ())
        is_whole = np.array_equal(ids.ravel(), np.arange(flat.size))
        return (flat if is_whole else flat[ids.ravel()]).reshape(ids.shape)

    def value(self, values: SlotValues) -> AnyArray:
        """Evaluate a term that has a single axis of rows."""
        if (self.ids == self.ids[0]).all():
            entries = self.read(values, self.ids[0])
            is_single = len(entries) == 1
            return self.coefficients[:, 0] * entries if is_single else self.coefficients @ entries
        return (self.coefficients * self.read(values, self.ids)).sum(-1)


@dataclass(frozen=True, eq=False)
class Affine:
    """A constant offset plus some terms. All of their arrays have the same leading axes."""

    offset: np.ndarray
    terms: tuple[Term, ...] = ()

    @property
    def slots(self) -> list[int]:
        return [slot for term in self.terms for slot in term.slots]

    def broadcast(self, shape: tuple[int, ...]) -> "Affine":
        terms = [t.mapped(lambda x: np.broadcast_to(x, (*shape, x.shape[-1]))) for t in self.terms]
        return Affine(np.broadcast_to(self.offset, shape), tuple(terms))

    def take(self, rows: np.ndarray | slice) -> "Affine":
        """The entries at some positions of the flattened array."""
        terms = [t.mapped(lambda x: x.reshape(-1, x.shape[-1])[rows]) for t in self.terms]
        return Affine(self.offset.reshape(-1)[rows], tuple(terms))

    def times(self, data: np.ndarray) -> "Affine":
        terms = [replace(t, coefficients=t.coefficients * data[..., None]) for t in self.terms]
        offset = self.offset * data
        return Affine(offset, tuple(terms)).broadcast(offset.shape)

    def summed(self, axes: Iterable[int]) -> "Affine":
        axes = tuple(axes)
        offset, last = self.offset.sum(axes), range(-len(axes), 0)

        def fold(x: np.ndarray) -> np.ndarray:
            return np.moveaxis(x, axes, last).reshape(*offset.shape, -1)

        return Affine(offset, tuple(term.mapped(fold) for term in self.terms))

    def value(self, values: SlotValues) -> AnyArray:
        return sum((term.value(values) for term in self.terms), self.offset)

    def columns(self) -> Iterator[np.ndarray]:
        """Yield the columns of numbers that together distinguish one row from another."""
        yield self.offset
        for term in self.terms:
            yield from (*term.coefficients.T, *term.ids.T)


class Expansion:
    """Expands arrays through linear operations, down to arrays of at most `rows / 2` entries."""

    def __init__(self, model: TracedModel, rows: int) -> None:
        self.model, self.rows = model, rows
        self._most_entries = 2**22 + 8 * model.largest_data()
        self._known: dict[int, Affine] = {}

    def of(self, slot: int, depth: int = 0) -> Affine:
        if slot not in self._known:
            self._known[slot] = self._expand(slot, depth + 1)
            self._require_small(self._known[slot], self.model.size(slot))
        return self._known[slot]

    def _require_small(self, form: Affine, size: int) -> None:
        if size * sum(term.ids.shape[-1] for term in form.terms) > self._most_entries:
            raise NotAffine

    def _expand(self, slot: int, depth: int) -> Affine:
        model, shape = self.model, self.model.shape(slot)
        if not model.size(slot):
            return Affine(np.zeros(shape))
        if slot not in model.varying:
            return Affine(model.data(slot))
        if 2 * model.size(slot) <= self.rows:
            ids = np.arange(model.size(slot)).reshape(*shape, 1)
            return Affine(np.zeros(shape), (Term(slot, ids, np.ones(ids.shape)),))
        if slot not in model.producers or depth > _DEEPEST or model.size(slot) > self._most_entries:
            raise NotAffine
        if (move := model.move(slot)) is not None:
            return self._moved(move, depth)
        operation = model.producers[slot]
        if operation.name not in ("add", "sub", "neg", "mul", "div", "reduce_sum", "dot_general"):
            raise NotAffine
        if not has_rule(operation.name, operation.params):
            raise NotAffine
        parts = [self.of(source, depth) for source in operation.inputs]
        return self._arithmetic(operation, parts, shape).broadcast(shape)

    def _moved(self, move: Move, depth: int) -> Affine:
        parts, start = [], 0
        for source in move.operands:
            part, size = self.of(source, depth), self.model.size(source)
            self._require_small(part, move.positions.size)
            is_own = (move.positions >= start) & (move.positions < start + size)
            if is_own.any():
                part = part.take(np.where(is_own, move.positions - start, 0))
                parts.append(part if is_own.all() else part.times(is_own))
            start += size
        return _added(parts, move.positions.shape)

    def _arithmetic(self, operation: Operation, parts: list[Affine], shape: Shape) -> Affine:
        name, first, last = operation.name, parts[0], parts[-1]
        if name == "reduce_sum":
            return first.summed(operation.params["axes"])
        if name in ("neg", "sub"):
            parts = [*parts[:-1], last.times(np.array(-1.0))]
        if name in ("add", "neg", "sub"):
            return _added(parts, shape)
        if name == "dot_general":
            return self._product(operation, parts, len(shape))
        if not last.terms:
            return first.times(last.offset if name == "mul" else 1 / last.offset)
        if name == "mul" and not first.terms:
            return last.times(first.offset)
        for slot, other in zip(operation.inputs, parts[::-1], strict=True):
            if name == "mul" and self.model.size(slot) == 1:
                return _scaled(other, slot)
        raise NotAffine

    def _product(self, operation: Operation, parts: list[Affine], rank: int) -> Affine:
        if parts[0].terms and parts[1].terms:
            raise NotAffine
        side, ranks = int(bool(parts[1].terms)), [part.offset.ndim for part in parts]

        def align(x: np.ndarray, side: int = side) -> np.ndarray:
            return align_product(operation, side, x, ranks)

        data = align(parts[1 - side].offset, 1 - side)
        form = Affine(align(parts[side].offset), tuple(t.mapped(align) for t in parts[side].terms))
        self._require_small(form, math.prod(np.broadcast_shapes(data.shape, form.offset.shape)))
        return form.times(data).summed(range(rank, data.ndim))


def _added(parts: list[Affine], shape: tuple[int, ...]) -> Affine:
    parts = [part.broadcast(shape) for part in parts]
    offset = sum((part.offset for part in parts), np.zeros(shape))
    return Affine(offset, tuple(term for part in parts for term in part.terms))


def _scaled(form: Affine, scalar: int) -> Affine:
    """The form times a latent scalar."""
    terms = [replace(term, scalars=(*term.scalars, scalar)) for term in form.terms]
    if form.offset.any():
        terms.append(Term(scalar, np.zeros((*form.offset.shape, 1), int), form.offset[..., None]))
    return Affine(np.zeros(form.offset.shape), tuple(terms))
