"""Rows with the same outcome and the same covariates, as one row with a count."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from ppl.numerics.unique_rows import group_rows
from ppl.runtime import internals
from ppl.runtime.jaxpr.evaluation import SlotValues
from ppl.runtime.types import AnyArray
from ppl.structure.rewrites.affine import Affine, Expansion, NotAffine
from ppl.structure.rewrites.traced import TracedModel

# Merging makes the compiled shapes depend on the data's values, which is not worthwhile for a small
# site.
FEWEST_ROWS = 1000
_LINKS = {"exp", "logistic", "log", "log1p", "expm1", "tanh", "erf", "erfc", "sqrt", "integer_pow"}
_POINTWISE = _LINKS | {"add", "sub", "mul", "div", "neg", "max", "min", "abs", "pow", "square"}
_MOST_OPERATIONS = 50

# Computes a parameter at the kept rows, from the slots' values and the forms' values there.
Formula = Callable[[SlotValues, list[AnyArray]], AnyArray]


@dataclass(frozen=True, eq=False)
class MergedRows:
    """An observed site reduced to its distinct rows, each with a count."""

    layout: PyTreeDef
    parameters: list[Formula]
    forms: list[Affine]
    slots: list[int]
    value: np.ndarray
    counts: np.ndarray

    def log_density(self, values: SlotValues) -> jax.Array:
        forms = [form.value(values) for form in self.forms]
        distribution = self.layout.unflatten([of(values, forms) for of in self.parameters])
        distribution = distribution._replace(batch_shape=self.value.shape)
        return jnp.sum(self.counts * distribution.log_density(self.value))


def merged_rows(model: TracedModel, name: str) -> MergedRows | None:
    """Merge a site's duplicate rows. Return None unless at most a quarter are distinct."""
    slots = model.rows[name]
    observed = model.observed(name) if model.size(slots.value) >= FEWEST_ROWS else None
    if observed is None:
        return None
    value, weight = observed
    reader = _Reader(model, value.shape)
    try:
        parameters = [reader.parameter(slot) for slot in slots.parameters]
    except NotAffine:
        return None
    columns = [value.ravel(), *(column for form in reader.forms for column in form.columns())]
    groups = group_rows(columns, value.size, value.size // 4)
    if groups is None:
        return None
    counts = np.bincount(groups, weight.ravel())
    kept, counts = np.unique(groups, return_index=True)[1][counts > 0], counts[counts > 0]
    if not len(kept):
        return None
    # Padding to a power of two lets similar data share an executable.
    padding = (0, max(16, 1 << (len(kept) - 1).bit_length()) - len(kept))
    kept, counts = np.pad(kept, padding, mode="edge"), np.pad(counts, padding)
    forms = [form.take(kept) for form in reader.forms]
    reads = reader.shared + [slot for form in forms for slot in form.slots]
    return MergedRows(model.layouts[name], parameters, forms, reads, value.ravel()[kept], counts)


class _Reader:
    """Writes parameters as pointwise functions of affine forms."""

    def __init__(self, model: TracedModel, shape: tuple[int, ...]) -> None:
        self.model, self.shape = model, shape
        self.expansion = Expansion(model, int(np.prod(shape)))
        self.forms: list[Affine] = []
        self.shared: list[int] = []
        self._operations = 0

    def parameter(self, slot: int) -> Formula:
        own = self.model.shape(slot)
        if not own or (len(self.shape) == 1 and own[0] != self.shape[0]):
            self.shared.append(slot)
            return lambda values, _: values[slot]
        return self._formula(slot)

    def _formula(self, slot: int) -> Formula:
        try:
            form = self.expansion.of(slot).broadcast(self.shape)
        except (NotAffine, ValueError):  # ValueError means that it has extra axes.
            return self._pointwise(slot)
        number = len(self.forms)
        self.forms.append(form.take(slice(None)))
        return lambda _, forms: jnp.asarray(forms[number])

    def _pointwise(self, slot: int) -> Formula:
        operation = self.model.producers.get(slot)
        self._operations += 1
        if not operation or operation.name not in _POINTWISE or self._operations > _MOST_OPERATIONS:
            raise NotAffine
        operands = [self._formula(source) for source in operation.inputs]
        return lambda *known: internals.bind(
            operation.primitive, [of(*known) for of in operands], operation.params
        )[0]
