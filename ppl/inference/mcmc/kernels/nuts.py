"""The No-U-Turn sampler (Hoffman & Gelman, 2014), with multinomial sampling (Betancourt, 2017).

The tree is built without recursion. Its points are numbered as they are made, and merge like the
digits of a binary counter: point number 0b0111 completes subtrees of 2, 4 and 8 points.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.inference.mcmc.kernels.refinement import refined_step, whole_step
from ppl.inference.mcmc.kernels.transition import (
    Density,
    Info,
    Noise,
    Point,
    choose,
    energy,
    relative_weight,
)

# The status of a tree. After a U-turn or an irreversible step inside its newest half, or after a
# divergence, that half must be discarded.
_GROWING, _TURNED, _CUT_SHORT, _DIVERGED = map(np.int32, range(4))
# A depth. Loops start it from a NumPy scalar, which is cheaper to trace than a JAX array.
_Depth = Array | np.int32


class _End(NamedTuple):
    point: Point
    momentum: Array


class _Tree(NamedTuple):
    end: _End  # the end that grows
    size: Array
    # For the latest subtree of each depth: its first momentum, its last, and the sum of all.
    spans: Array
    sample: Point  # drawn from the points so far, in proportion to their weights
    weight: Array
    acceptance: Array  # summed over the points
    highest_energy: Array
    status: Array
    extra_evaluations: Array  # beyond one for each step


# The depth, the signed step size, the end that is not growing, and the tree.
_Doubling = tuple[_Depth, Array, _End, _Tree]
# The depth, the first momentum, the sum of the momenta, and whether there was a U-turn.
_Merging = tuple[_Depth, Array, Array, Array | np.bool_]


def nuts_transition(
    density: Density,
    start: Point,
    step: Array,
    noise: Noise,
    depth_limit: Array,
    max_depth: int,
    refines: bool = False,
) -> tuple[Point, Info]:
    """Double a trajectory until it makes a U-turn. `max_depth` statically bounds `depth_limit`.

    If `refines`, a step that changes the energy too much is taken in parts. It counts as rejected
    in the acceptance rate, so that warm-up still finds a step size that usually needs no parts.
    """
    take_step = refined_step if refines else whole_step
    start_energy = energy(start, noise.normal)

    def add_point(tree: _Tree, signed_step: Array, depth: _Depth) -> _Tree:
        new = take_step(density, *tree.end, signed_step)
        point, momentum, point_energy = new[:3]
        weight, diverged = relative_weight(start_energy, point_energy)
        total = tree.weight + weight
        sample = choose(noise.uniform(tree.size) * total < weight, point, tree.sample)
        spans, merged, turned = _merge(tree.spans, tree.size, momentum)
        status = jnp.where(turned, jnp.where(merged > depth, _TURNED, _CUT_SHORT), _GROWING)
        acceptance, extra_evaluations = jnp.minimum(weight, 1.0), tree.extra_evaluations
        if refines:
            status = jnp.where(new.is_reversible, status, _CUT_SHORT)
            acceptance *= new.evaluations == 1
            extra_evaluations += new.evaluations - 1
        return _Tree(
            _End(point, momentum),
            tree.size + 1,
            spans,
            sample,
            total,
            tree.acceptance + acceptance,
            jnp.maximum(tree.highest_energy, point_energy),
            jnp.where(diverged, _DIVERGED, status),
            extra_evaluations,
        )

    def double(state: _Doubling) -> _Doubling:
        depth, signed_step, other_end, tree = state
        reverses = noise.uniform(-1 - 2 * depth) < 0.5
        signed_step = jnp.where(reverses, -signed_step, signed_step)
        end, other_end = choose(reverses, (other_end, tree.end), (tree.end, other_end))
        whole = jnp.stack([other_end.momentum, end.momentum, _span_at(tree.spans, depth)[2]])
        grown = lax.while_loop(
            lambda half: (half.status == _GROWING) & (half.size < 2 * tree.size),
            lambda half: add_point(half, signed_step, depth),
            tree._replace(end=end, spans=_store(tree.spans, depth, whole), weight=zero),
        )
        # Favouring the new half moves the chain further, and keeps the posterior invariant.
        prefer_new = noise.uniform(-2 - 2 * depth) * tree.weight < grown.weight
        sample = choose(prefer_new & (grown.status <= _TURNED), grown.sample, tree.sample)
        grown = grown._replace(sample=sample, weight=tree.weight + grown.weight)
        return depth + 1, signed_step, other_end, grown

    zero, end = jnp.zeros_like(step), _End(start, noise.normal)
    spans = jnp.broadcast_to(noise.normal, (max_depth + 1, 3, len(noise.normal)))
    one, none = np.int32(1), np.int32(0)
    tree = _Tree(end, one, spans, start, zero + 1, zero, start_energy, _GROWING, none)  # type: ignore[arg-type]
    undoubled: _Doubling = none, step, end, tree
    *_, tree = lax.while_loop(
        lambda state: (state[3].status == _GROWING) & (state[0] < depth_limit), double, undoubled
    )
    steps, error = tree.size - 1, tree.highest_energy - start_energy
    evaluations, diverged = steps + tree.extra_evaluations, tree.status == _DIVERGED
    return tree.sample, Info(tree.acceptance / steps, evaluations, diverged, start_energy, error)


def _merge(spans: Array, number: Array, momentum: Array) -> tuple[Array, _Depth, Array | np.bool_]:
    """Merge the subtrees that a new point completes.

    Returns the new spans, the depth that was reached, and whether there was a U-turn.
    """

    def completes(state: _Merging) -> Array:
        depth, *_, turned = state
        return ((number >> depth) & 1 == 1) & ~turned

    def merge(state: _Merging) -> _Merging:
        depth, first, total, _ = state
        old_first, old_last, old_total = _span_at(spans, depth)
        # Test the merged tree for a U-turn and, as in Stan, also each half extended by the nearest
        # point of the other half.
        whole, left, right = old_total + total, old_total + first, old_last + total
        products = [whole * old_first, whole * momentum, left * old_first, left * first]
        products += [right * old_last, right * momentum]
        return depth + 1, old_first, whole, jnp.min(jnp.sum(jnp.stack(products), axis=1)) <= 0

    alone: _Merging = np.int32(0), momentum, momentum, np.False_
    depth, first, total, turned = lax.while_loop(completes, merge, alone)
    return _store(spans, depth, jnp.stack([first, momentum, total])), depth, turned


def _span_at(spans: Array, depth: _Depth) -> Array:
    return lax.dynamic_index_in_dim(spans, depth, keepdims=False, allow_negative_indices=False)


def _store(spans: Array, depth: _Depth, span: Array) -> Array:
    return lax.dynamic_update_index_in_dim(spans, span, depth, 0, allow_negative_indices=False)
