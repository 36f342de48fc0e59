"""Integrating out normal group effects that enter normal likelihoods linearly.

In non-centred form the effects are standard normal, and each residual is r + b·z, where z holds the
effects of one group. So each group is a small ridge regression, whose marginal likelihood and
posterior have closed forms.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions import MultivariateNormal, Normal
from ppl.numerics import small_linalg
from ppl.numerics.backend import namespace
from ppl.runtime.jaxpr import blocks
from ppl.runtime.types import AnyArray, PyTree
from ppl.structure.rewrites.labels import Coupled, linear_labels
from ppl.structure.rewrites.regression import AllRows
from ppl.structure.rewrites.traced import TracedModel

FEWEST_GROUPS = 3
_MOST_PER_GROUP = 4  # the most effects in a group, as their Cholesky factor is unrolled


@dataclass(frozen=True, eq=False)
class GroupEffects:
    """Latent sites that share one axis of groups."""

    count: int
    axes: dict[str, int]  # each site's axis of groups
    shapes: dict[str, tuple[int, ...]]
    owners: dict[str, np.ndarray]  # the group that each entry of an observed site reads, or -1

    @property
    def per_group(self) -> int:
        return sum(int(np.prod(shape)) for shape in self.shapes.values()) // self.count

    def by_site(self, table: AnyArray) -> dict[str, AnyArray]:
        """Split an array of shape (effects, groups) into the values of the sites."""
        sites, start, xp = {}, 0, namespace(table)
        for name, shape in self.shapes.items():
            others = shape[: self.axes[name]] + shape[self.axes[name] + 1 :]
            end = start + int(np.prod(others))
            part = table[start:end].reshape(*others, self.count)
            sites[name], start = xp.moveaxis(part, -1, self.axes[name]), end
        return sites


def find_effects(model: TracedModel, normals: Mapping[str, AllRows]) -> GroupEffects | None:
    """Find the largest site that can be integrated out, and others that share its groups."""
    sites, found = model.problem.sites, None
    names = [k for k in model.spreads if model.families[k] in (Normal, MultivariateNormal)]
    for name in sorted(names, key=lambda name: -sites[name].size):
        for axis, count in enumerate(sites[name].shape):
            if count < FEWEST_GROUPS or (found and (name in found.axes or count != found.count)):
                continue
            axes = {**(found.axes if found else {}), name: axis}
            effects = GroupEffects(count, axes, {k: sites[k].shape for k in axes}, {})
            if effects.per_group <= _MOST_PER_GROUP and len(axes) < len(model.free):
                try:
                    effects.owners.update(_owners(model, effects, normals))
                    found = effects if effects.owners else found
                except Coupled:
                    continue
    return found


def _owners(
    model: TracedModel, effects: GroupEffects, normals: Mapping[str, AllRows]
) -> dict[str, np.ndarray]:
    """Propagate group labels from the effects to the means, to find each observation's group."""
    reached: set[int] = set()
    for name in effects.axes:
        own = blocks.dependents(model.block, [model.free[name]])
        readers = {site for site, slot in model.totals.items() if slot in own} - {name}
        if not all(site in normals and normals[site].scale not in own for site in readers):
            raise Coupled
        reached |= own
    labels = effects.by_site(np.tile(np.arange(effects.count), (effects.per_group, 1)))
    known = {model.free[name]: np.asarray(array) for name, array in labels.items()}
    readers = {site for site in normals if normals[site].loc in reached}
    means = tuple(normals[site].loc for site in readers)
    for step in blocks.prune(blocks.Block((), model.block.steps, means)).steps:
        for slot in reached.intersection(step.outputs):
            known[slot] = linear_labels(model, slot, known)
    return {
        site: np.broadcast_to(known[normals[site].loc], normals[site].value.shape)
        for site in sorted(readers)
    }


class Conditional(NamedTuple):
    """The Gaussian conditional of the effects given the other latents.

    Lists run over the effects of a group, and arrays run over the groups.
    """

    log_evidence: jax.Array  # the log marginal likelihood, without the likelihoods' normalisers
    mean: list[jax.Array]
    factor: small_linalg.Triangle  # the lower Cholesky factor of the precision

    def draw(self, noise: AnyArray) -> tuple[jax.Array, jax.Array]:
        """Transform standard normal `noise` into effects. Also return the log Jacobian."""
        offsets = small_linalg.solve_upper(self.factor, list(noise))
        return jnp.stack(self.mean) + jnp.stack(offsets), -small_linalg.log_diagonal(self.factor)


def integrate(
    effects: GroupEffects,
    residuals: Callable[[dict[str, AnyArray]], tuple[list[AnyArray], PyTree]],
    owners: list[np.ndarray],
) -> tuple[Conditional, PyTree]:
    """Integrate out the effects, and return their conditional and the extras.

    `residuals` maps the effects to a list of standardised residual arrays, and to extras that are
    passed through. `owners` gives the group of each residual, or -1 for none.
    """
    size, count = effects.per_group, effects.count
    zeros = effects.by_site(np.zeros((size, count)))
    at_zero, differential, extras = jax.linearize(residuals, zeros, has_aux=True)
    columns = [
        differential(effects.by_site(np.outer(unit, np.ones(count)))) for unit in np.eye(size)
    ]
    owned = [number for number, labels in enumerate(owners) if labels.max() >= 0]

    def inner(left: list[jax.Array], right: list[jax.Array]) -> Any:
        return sum(_sum_by(owners[n], left[n] * right[n], count) for n in owned)

    factor = small_linalg.cholesky(
        [[inner(columns[i], columns[j]) + (i == j) for j in range(i + 1)] for i in range(size)]
    )
    mean = small_linalg.solve_upper(
        factor, small_linalg.solve_lower(factor, [-inner(b, at_zero) for b in columns])
    )
    # Evaluate the squares at the mean. Subtracting from their value at 0 would lose precision.
    at_mean = list(at_zero)
    for n in owned:
        at_mean[n] += sum(
            b[n] * _by_entry(owners[n], m) for b, m in zip(columns, mean, strict=True)
        )
    squares = sum(jnp.sum(x * x) for x in at_mean + mean)
    return Conditional(-squares / 2 - small_linalg.log_diagonal(factor), mean, factor), extras


def _is_last_axis(labels: np.ndarray, count: int) -> bool:
    return labels.shape[-1:] == (count,) and bool((labels == np.arange(count)).all())


def _sum_by(labels: np.ndarray, values: jax.Array, count: int) -> jax.Array:
    if _is_last_axis(labels, count):
        return values.reshape(-1, count).sum(0) if labels.size > count else values.ravel()
    totals = jnp.zeros(count, values.dtype).at[np.maximum(labels, 0).ravel()]
    return totals.add(values.ravel(), mode="promise_in_bounds")  # An entry with no group adds 0.


def _by_entry(labels: np.ndarray, values: jax.Array) -> jax.Array:
    if _is_last_axis(labels, len(values)):
        return values
    return values[np.maximum(labels, 0).ravel()].reshape(labels.shape)
