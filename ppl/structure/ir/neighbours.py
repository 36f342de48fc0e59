"""Lowering rules for sums over neighbours: convolutions and segment sums."""

import functools

import jax
import numpy as np
from jax import lax

from ppl.structure.ir import expressions as ex
from ppl.structure.ir import primitives
from ppl.structure.ir.expressions import Expression, Position
from ppl.structure.ir.indexing import clamped
from ppl.structure.ir.program import Array, ArrayValues, Call
from ppl.structure.ir.recursion import Steps

_MOST_MEMBERS = 2**26  # the most entries in the table from `segment_members`


def is_plain_convolution(call: Call) -> bool:
    return call.name == "conv_general_dilated" and {1} == {
        call.params["feature_group_count"],
        call.params["batch_group_count"],
        *call.params["lhs_dilation"],
    }


def convolved(array: Array, call: Call, position: Position) -> Steps[Expression]:
    """An element of a convolution, as a sum over the kernel's channels and taps."""
    (image, kernel), params = call.operands, call.params
    image_axes, kernel_axes, result_axes = params["dimension_numbers"]
    batch, feature, *pixel = (position[axis] for axis in result_axes)
    channel, *taps = summed = ex.new_indices(kernel.shape[axis] for axis in kernel_axes[1:])
    place, all_inside = [batch, channel], ex.literal(True, bool)
    for i, axis in enumerate(image_axes[2:]):
        corner = ex.apply(lax.mul, pixel[i], params["window_strides"][i])
        reach = ex.apply(lax.mul, taps[i], params["rhs_dilation"][i])
        wanted = ex.apply(lax.sub, ex.apply(lax.add, corner, reach), params["padding"][i][0])
        index, inside = clamped(wanted, image.shape[axis] - 1)
        place.append(index)
        all_inside = ex.apply(lax.bitwise_and, all_inside, inside)
    value = yield image, tuple(place[i] for i in np.argsort(image_axes))
    weight = yield kernel, tuple((feature, *summed)[i] for i in np.argsort(kernel_axes))
    product = ex.apply(lax.mul, ex.cast(value, array.dtype), ex.cast(weight, array.dtype))
    return ex.sum_over(summed, ex.only_if(all_inside, product))


def segment_members(call: Call, constants: ArrayValues) -> np.ndarray | None:
    """For each element of `x.at[i].add(updates)`, list the flat positions of its updates.

    The lists are padded with -1. Returns None if the indices depend on a site, if `x` is boolean,
    or if the table would be too large.
    """
    operand, indices, _ = call.operands
    if indices.sites or operand.dtype == bool:
        return None
    targets = _targets(call, constants(indices)).ravel()
    order = np.argsort(targets, kind="stable")[(targets < 0).sum() :]
    counts = np.bincount(targets[order], minlength=operand.size)
    if operand.size * counts.max() > _MOST_MEMBERS:
        return None
    members = np.full((operand.size, int(counts.max(initial=1))), -1, ex.INDEX)
    members[np.arange(members.shape[1]) < counts[:, None]] = order
    return members.reshape(*operand.shape, -1)


def _targets(call: Call, indices: np.ndarray) -> np.ndarray:
    """Return the target position of each update, or -1, by running the transposed gather."""
    (operand, _, updates), numbers = call.operands, call.params["dimension_numbers"]
    window = (updates.shape[axis] for axis in numbers.update_window_dims)
    dropped = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    gather = functools.partial(
        lax.gather,
        dimension_numbers=lax.GatherDimensionNumbers(*numbers),
        slice_sizes=[1 if axis in dropped else next(window) for axis in range(len(operand.shape))],
        mode="clip" if call.params["mode"] == lax.GatherScatterMode.CLIP else "fill",
        fill_value=-1,
    )
    serial = np.arange(operand.size, dtype=ex.INDEX).reshape(operand.shape)
    return primitives.run(jax.make_jaxpr(gather)(serial, indices), [serial, indices])[0]


def segment_sum(call: Call, members: np.ndarray, position: Position) -> Steps[Expression]:
    """An element of `x.at[i].add(updates)`, given its `segment_members`."""
    operand, _, updates = call.operands
    place = (*position, *ex.new_indices(members.shape[-1:]))
    axes = np.unravel_index(np.maximum(members, 0), updates.shape) if updates.shape else ()
    update = yield updates, tuple(ex.lookup(axis.astype(ex.INDEX), place) for axis in axes)
    added = ex.sum_over(place[-1:], ex.only_if(ex.lookup(members >= 0, place), update))
    return ex.apply(lax.add, (yield operand, position), added)
