"""Normal likelihoods as standardised residuals, which can be compressed if they are linear.

The sum of squares |y - X b|² is unchanged by a rotation of the rows, so the triangular QR factor of
[X y] can replace the data. Unlike XᵀX, it loses no precision when the data have large offsets.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions import Normal
from ppl.distributions.special import LOG_SQRT_2PI
from ppl.numerics.unique_rows import group_rows
from ppl.runtime.jaxpr.evaluation import SlotValues
from ppl.runtime.types import AnyArray
from ppl.structure.rewrites.affine import Affine, Expansion, NotAffine, Term
from ppl.structure.rewrites.traced import TracedModel

FEWEST_ROWS = 32


class Separation(NamedTuple):
    """Says which rows a rotation must not mix, so that effects can still be integrated out."""

    labels: np.ndarray  # the group of effects that each entry reads, or -1
    slots: Collection[int]  # the slots that depend on the effects


class _Residuals(ABC):
    """A normal likelihood, written as a normaliser and standardised residuals."""

    @abstractmethod
    def residuals(self, values: SlotValues) -> list[AnyArray]: ...

    @abstractmethod
    def log_normaliser(self, values: SlotValues) -> jax.Array: ...

    def log_density(self, values: SlotValues) -> jax.Array:
        squares = sum(jnp.sum(part * part) for part in self.residuals(values))
        return self.log_normaliser(values) - squares / 2


@dataclass(frozen=True, eq=False)
class AllRows(_Residuals):
    """A normal site with a residual for each of its entries."""

    loc: int
    scale: int
    value: np.ndarray
    weight: np.ndarray

    @property
    def slots(self) -> list[int]:
        return [self.loc, self.scale]

    def residuals(self, values: SlotValues) -> list[AnyArray]:
        return [(self.value - values[self.loc]) * (np.sqrt(self.weight) / values[self.scale])]

    def log_normaliser(self, values: SlotValues) -> jax.Array:
        return -jnp.sum(self.weight * (jnp.log(values[self.scale]) + LOG_SQRT_2PI))

    def owners(self, of_entries: np.ndarray) -> list[np.ndarray]:
        """Return each residual's group, given the group of each entry. -1 means no group."""
        return [np.broadcast_to(of_entries, self.value.shape)]


@dataclass(frozen=True, eq=False)
class CompressedRows(_Residuals):
    """A linear normal site with a few residuals for each group of rows, and a few shared ones."""

    grouped: Affine | None  # unscaled residuals, as (row of the group's factor, group), flattened
    shared: Affine | None
    scale: Term | None  # with a row for each group, or with one for all
    counts: np.ndarray  # the total weight behind each row of `scale`
    constant: float
    groups: np.ndarray  # the group of each of the site's entries

    @property
    def slots(self) -> list[int]:
        forms = [form for form in (self.grouped, self.shared, self.scale) if form is not None]
        return [slot for form in forms for slot in form.slots]

    @property
    def size(self) -> int:
        return sum(form.offset.size for form in (self.grouped, self.shared) if form is not None)

    def _scale(self, values: SlotValues) -> AnyArray | float:
        return 1.0 if self.scale is None else self.scale.read(values, self.scale.ids[:, 0])

    def residuals(self, values: SlotValues) -> list[AnyArray]:
        parts = [] if self.shared is None else [self.shared.value(values)]
        if self.grouped is not None:
            parts.append(self.grouped.value(values).reshape(-1, self.groups.max() + 1))
        return [part * (1 / self._scale(values)) for part in parts]

    def log_normaliser(self, values: SlotValues) -> jax.Array:
        return self.constant - jnp.sum(self.counts * jnp.log(self._scale(values)))

    def owners(self, of_entries: np.ndarray) -> list[np.ndarray]:
        labels = [] if self.shared is None else [np.full(self.shared.offset.shape, -1)]
        if self.grouped is not None:
            of_groups = np.full(self.groups.max() + 1, -1)
            np.maximum.at(of_groups, self.groups, of_entries.ravel())
            labels.append(np.tile(of_groups, (self.grouped.offset.size // len(of_groups), 1)))
        return labels


def all_rows(model: TracedModel, name: str) -> AllRows | None:
    """Represent an observed site by its residuals, or return None if it is not normal."""
    observed = model.observed(name) if model.families[name] is Normal else None
    if observed is None or not observed[0].size:
        return None
    loc, scale = model.rows[name].parameters
    return AllRows(loc, scale, *observed)


def compress_rows(
    model: TracedModel, site: AllRows, separation: Separation | None
) -> CompressedRows | None:
    """Compress a site to sufficient statistics, or return None if that would not halve it."""
    shape, rows = site.value.shape, site.value.size
    if rows < FEWEST_ROWS:
        return None
    expansion = Expansion(model, rows)
    try:
        loc, scale = (expansion.of(s).broadcast(shape).take(slice(None)) for s in site.slots)
    except NotAffine:
        return None
    known_scale, latent = scale.offset, None
    if scale.terms:
        latent = scale.terms[0]
        if len(scale.terms) > 1 or latent.ids.shape[1] > 1 or known_scale.any():
            return None
        known_scale = latent.coefficients[:, 0]
    if not (known_scale > 0).all():
        return None
    weight = site.weight.ravel().astype(float)
    residual = replace(loc, offset=loc.offset - site.value.ravel().astype(float))
    constant = -float(weight @ (np.log(known_scale) + LOG_SQRT_2PI))
    return _factorise(
        residual.times(np.sqrt(weight) / known_scale), latent, weight, constant, separation
    )


def _factorise(
    residual: Affine,
    scale: Term | None,
    weight: np.ndarray,
    constant: float,
    separation: Separation | None,
) -> CompressedRows | None:
    rows = len(weight)
    local = [term for term in residual.terms if _is_local(term, separation)]
    shared = [term for term in residual.terms if term not in local]
    keys = [column for term in local for column in term.ids.T]
    table = np.vstack([*(term.coefficients.T for term in local + shared), residual.offset])
    scale_varies = scale is not None and bool(np.ptp(scale.ids))
    # Rows with different scales cannot be mixed, so then nothing is shared between groups.
    depth, own_scales = (
        (len(table), [scale.ids[:, 0]]) if scale and scale_varies else (len(keys), [])
    )
    keys += own_scales + ([separation.labels.ravel()] if separation else [])
    groups = group_rows(keys, rows, (rows // 2 - len(table)) // max(depth, 1))
    if groups is None or 2 * len(table) > rows or not np.isfinite(table).all():
        return None
    first = np.unique(groups, return_index=True)[1]
    grouped = remainder = None
    if depth:
        factors = _orthogonalise(table, depth, groups)
        grouped = _from_table(factors, local + shared, np.tile(first, depth))
    if not scale_varies:
        triangle = np.asarray(np.linalg.qr(table[depth:].T, mode="r"))
        remainder = _from_table(triangle, shared, np.zeros(len(triangle), int))
    counts = np.bincount(groups, weight) if scale_varies else weight.sum(keepdims=True)
    scale = scale and scale.mapped(lambda x: x[first[: len(counts)]])
    return CompressedRows(grouped, remainder, scale, counts, constant, groups)


def _is_local(term: Term, separation: Separation | None) -> bool:
    """Whether a term must be kept for each group, as it varies by row or reads an effect."""
    reads_effects = separation is not None and any(slot in separation.slots for slot in term.slots)
    return reads_effects or bool((term.ids != term.ids[0]).any())


def _orthogonalise(table: np.ndarray, depth: int, groups: np.ndarray) -> np.ndarray:
    """Run modified Gram-Schmidt on the first `depth` columns of a table, within each group.

    `table` has shape (columns, rows). It is modified in place, so that the other columns hold their
    residuals. Returns the rows of the groups' triangular factors.
    """
    factors = np.zeros((depth, groups.max() + 1, len(table)))
    for pivot in range(depth):
        norms = np.sqrt(np.bincount(groups, table[pivot] ** 2))
        unit = table[pivot] / np.where(norms > 0, norms, 1)[groups]
        factors[pivot, :, pivot] = norms
        for column in range(pivot + 1, len(table)):
            factors[pivot, :, column] = np.bincount(groups, unit * table[column])
            table[column] -= unit * factors[pivot, groups, column]
    return factors.reshape(-1, len(table))


def _from_table(table: np.ndarray, terms: list[Term], like: np.ndarray) -> Affine:
    """Build an affine form with coefficients from `table`, and the ids of the rows `like`."""
    *parts, offset = np.split(table, np.cumsum([t.ids.shape[1] for t in terms], dtype=int), axis=1)
    pairs = zip(terms, parts, strict=True)
    return Affine(
        offset[:, 0], tuple(replace(t, ids=t.ids[like], coefficients=x) for t, x in pairs)
    )
