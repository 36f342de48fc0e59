"""Finding what multiplies a non-centred site, such as `sd` and `L` in `sd * (raw @ L.T)`.

The likelihood of the product, the effect, does not depend on these loadings. So it is measured
once, and then gives the likelihood of the raw site for any hyperparameters.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.blocks import Loop, Operation
from ppl.runtime.jaxpr.evaluation import SlotValues
from ppl.runtime.types import AnyArray
from ppl.structure.rewrites.recentring import Grouping
from ppl.structure.rewrites.traced import TracedModel

_DEEPEST = 40  # the most operations between a site and its last loading


@dataclass(frozen=True, eq=False)
class Scaling:
    """Multiplies or divides each effect by an entry of the array in `slot`."""

    slot: int
    # Of shape (effects, groups), or (effects, 1) if all groups agree. -1 leaves an effect as it is.
    positions: np.ndarray
    divides: bool

    def pull_back(self, rows: AnyArray, array: jax.Array) -> jax.Array:
        flat, positions = jnp.ravel(array), self.positions
        if np.array_equal(positions.ravel(), np.arange(flat.size)):
            factors = flat.reshape(positions.shape)
        else:
            factors = jnp.where(positions < 0, 1, flat[np.maximum(positions, 0)])
        return rows * (1 / factors if self.divides else factors)


@dataclass(frozen=True)
class Mixing:
    """Multiplies each group's vector of effects by the matrix in `slot`."""

    slot: int
    summed_axis: int  # of the matrix

    def pull_back(self, rows: AnyArray, array: jax.Array) -> jax.Array:
        matrix = jnp.moveaxis(array, self.summed_axis, 1)
        return jnp.sum(rows[:, :, None] * matrix[..., None], 1)


Loading = Scaling | Mixing


def pull_back(loadings: Sequence[Loading], rows: AnyArray, values: SlotValues) -> AnyArray:
    """Turn linear functions of the effects into functions of the raw site.

    `rows` holds their coefficients, with the shape (functions, effects, groups).
    """
    for loading in reversed(loadings):
        rows = loading.pull_back(rows, values[loading.slot])
    return rows


class _Branch(NamedTuple):
    """An array whose entries are multiples of single effects."""

    slot: int
    effects: np.ndarray  # each entry's position in the flattened table of (effects, groups)
    is_part: bool = False  # whether other branches hold some of the effects


class LoadingSearch:
    """Follows sites through the operations that compute the observed sites' parameters."""

    def __init__(self, model: TracedModel) -> None:
        self.model = model
        self._ends = {slot for rows in model.rows.values() for slot in rows.parameters}
        self._uses: dict[int, list[Operation | Loop]] = defaultdict(list)
        for step in blocks.leading_to(model.block, self._ends).steps:
            for slot in step.inputs:
                self._uses[slot].append(step)

    def loadings(self, name: str, grouping: Grouping) -> list[Loading]:
        """A site's loadings in the order in which they apply, or none if no latent affects them."""
        table = np.arange(grouping.size * grouping.count).reshape(grouping.size, -1)
        found = self._follow(_Branch(self.model.free[name], grouping.site(table)), grouping, 0)
        return found if any(loading.slot in self.model.varying for loading in found) else []

    def _follow(self, branch: _Branch, grouping: Grouping, depth: int) -> list[Loading]:
        if branch.slot in self._ends or depth > _DEEPEST:
            return []
        found: list[Loading] = []
        branches: list[_Branch] = []
        for step in self._uses[branch.slot]:
            if isinstance(step, Loop):
                return []
            if moved := self._moved(step, branch):
                branches += moved
            elif len(self._uses[branch.slot]) == 1 and (
                after := self._times(step, branch, grouping)
            ):
                found, branches = after[0], [after[1]]
            else:
                return []
        # An effect that is used in two ways has no further loading that both uses share.
        if len(branches) > 1:
            used = np.concatenate([np.unique(part.effects) for part in branches])
            if len(np.unique(used)) < len(used):
                return []
            branches = [part._replace(is_part=True) for part in branches]
        return found + [x for part in branches for x in self._follow(part, grouping, depth + 1)]

    def _moved(self, operation: Operation, branch: _Branch) -> list[_Branch]:
        """The results of an operation that only rearranges the branch's entries."""
        moved = []
        for slot in operation.outputs:
            move = self.model.move(slot)
            if move is None or move.operands != (branch.slot,):
                return []
            moved.append(branch._replace(slot=slot, effects=branch.effects.ravel()[move.positions]))
        return moved

    def _times(
        self, operation: Operation, branch: _Branch, grouping: Grouping
    ) -> tuple[list[Loading], _Branch] | None:
        """The loading that a product applies, if any, and its result."""
        side, result = operation.inputs.index(branch.slot), operation.outputs[0]
        if operation.name == "dot_general":
            return self._mixed(operation, side, branch, grouping)
        if operation.name != "mul" and (operation.name, side) != ("div", 0):
            return None
        other = operation.inputs[1 - side]
        effects = np.broadcast_to(branch.effects, self.model.shape(result))
        branch = branch._replace(slot=result, effects=effects)
        if other not in self.model.varying:
            return [], branch  # A constant, such as a covariate, counts as part of the likelihood.
        slot, positions = self._origin(other)
        table = _by_effect(np.broadcast_to(positions, branch.effects.shape), branch, grouping)
        return None if table is None else ([Scaling(slot, table, operation.name == "div")], branch)

    def _mixed(
        self, operation: Operation, side: int, branch: _Branch, grouping: Grouping
    ) -> tuple[list[Loading], _Branch] | None:
        (summed, batch), size = operation.params["dimension_numbers"], grouping.size
        matrix = operation.inputs[1 - side]
        if any(batch) or len(summed[0]) != 1 or self.model.shape(matrix) != (size, size):
            return None
        vectors = np.moveaxis(branch.effects, summed[side][0], -1)
        if (vectors != vectors[..., :1] + grouping.count * np.arange(size)).any():
            return None
        effects = np.moveaxis(vectors, -1, 0) if side else vectors
        result = branch._replace(slot=operation.outputs[0], effects=effects)
        return [Mixing(matrix, summed[1 - side][0])], result

    def _origin(self, slot: int) -> tuple[int, np.ndarray]:
        """The array that a slot's entries are copied from, and their positions in it."""
        model = self.model
        positions = np.arange(model.size(slot)).reshape(model.shape(slot))
        while slot in model.producers and (move := model.move(slot)) and len(move.operands) == 1:
            slot, positions = move.operands[0], move.positions.ravel()[positions]
        return slot, positions


def _by_effect(positions: np.ndarray, branch: _Branch, grouping: Grouping) -> np.ndarray | None:
    """The position that goes with each effect, or None if the copies of one effect disagree."""
    table = np.full(grouping.size * grouping.count, -1)
    table[branch.effects] = positions
    if (table[branch.effects] != positions).any():
        return None
    table = table.reshape(grouping.size, -1)
    shared = table.max(1, keepdims=True)
    is_unused = (table < 0) & (not branch.is_part)
    return shared if ((table == shared) | is_unused).all() else table
