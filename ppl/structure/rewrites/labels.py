"""Finding the group whose effects each entry of an array depends on.

An array's labels hold that group's number, or -1 for an entry that depends on none.
"""

from collections.abc import Mapping

import numpy as np

from ppl.runtime.jaxpr import blocks
from ppl.structure.rewrites.traced import TracedModel, align_product

_LARGEST_ARRAY = 2**26

Labels = Mapping[int, np.ndarray]  # by slot


class Coupled(Exception):
    """An entry depends on the effects of two groups, or on effects in a way that is not allowed."""


def linear_labels(model: TracedModel, slot: int, known: Labels) -> np.ndarray:
    """The labels of a slot, from those of its operands. It must be linear in the effects."""
    if slot not in model.producers or model.size(slot) > _LARGEST_ARRAY:
        raise Coupled
    if (move := model.move(slot)) is not None:
        parts = [
            known[s].ravel() if s in known else np.full(model.size(s), -1) for s in move.operands
        ]
        return np.concatenate(parts)[move.positions]
    operation, shape = model.producers[slot], model.shape(slot)
    sides = [side for side, source in enumerate(operation.inputs) if source in known]
    labels = [known[operation.inputs[side]] for side in sides]
    is_scaled = (operation.name == "mul" and len(sides) == 1) or (operation.name, sides) == (
        "div",
        [0],
    )
    if operation.name in ("add", "sub", "neg") or is_scaled:
        return _shared(labels, shape)
    if operation.name == "reduce_sum":
        return _single(labels[0], tuple(operation.params["axes"]))
    if operation.name == "dot_general" and len(sides) == 1:
        ranks = [len(model.shape(source)) for source in operation.inputs]
        aligned = align_product(operation, sides[0], labels[0], ranks)
        return np.broadcast_to(_single(aligned, tuple(range(len(shape), aligned.ndim))), shape)
    raise Coupled


def rows_read_one_group(model: TracedModel, name: str, labels: np.ndarray) -> bool:
    """Whether only observed rows read a latent site, and each reads at most one of its groups.

    A function with a custom derivative is taken to be pointwise if it keeps its operands' shape.
    So the answer may guide a choice of coordinates, but is no proof.
    """
    reached = blocks.dependents(model.block, [model.free[name]])
    readers = {site for site, slot in model.totals.items() if slot in reached} - {name}
    if not readers <= model.rows.keys():
        return False
    rows = [model.rows[site] for site in readers]
    ends = {s: model.shape(site.value) for site in rows for s in site.parameters if s in reached}
    known = {model.free[name]: labels}
    try:
        for step in blocks.leading_to(model.block, ends).steps:
            for slot in reached.intersection(step.outputs):
                known[slot] = _any_labels(model, slot, known)
        for slot, shape in ends.items():
            # Axes after the rows' own hold a row's parameters, such as its categories' logits.
            by_row = _single(known[slot], tuple(range(len(shape), known[slot].ndim)))
            np.broadcast_to(by_row, shape)
    except (Coupled, ValueError):  # ValueError means that the shapes do not match.
        return False
    return bool(ends)


def _any_labels(model: TracedModel, slot: int, known: Labels) -> np.ndarray:
    operation = model.producers.get(slot)
    if operation is None or model.size(slot) > _LARGEST_ARRAY:
        raise Coupled
    labels = [known[source] for source in operation.inputs if source in known]
    if operation.name in blocks.POINTWISE or operation.name.startswith("custom_"):
        return _shared(labels, model.shape(slot))
    if operation.name in blocks.CUMULATIVE:
        axis = operation.params["axis"]
        return _shared([np.expand_dims(_single(labels[0], (axis,)), axis)], model.shape(slot))
    if operation.name == "reduce_max":
        return _single(labels[0], tuple(operation.params["axes"]))
    return linear_labels(model, slot, known)


def _shared(labels: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """The labels of the result of a pointwise operation."""
    labels = [np.broadcast_to(x, shape) for x in labels]
    return labels[0] if len(labels) == 1 else _single(np.stack(labels), (0,))


def _single(labels: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Return the single label along `axes`, ignoring -1. Raise `Coupled` if there are two."""
    highest = labels.max(axes, keepdims=True, initial=-1)
    if ((labels != highest) & (labels >= 0)).any():
        raise Coupled
    return highest.squeeze(axes)
