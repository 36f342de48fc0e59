"""Checking that an optimiser ended at a proper maximum, and explaining why if it did not."""

from dataclasses import dataclass

import numpy as np

from ppl.inference.accuracy.assessment import has_network
from ppl.inference.core.density import Density
from ppl.numerics.bfgs import Ascent
from ppl.numerics.flatness import flat_direction
from ppl.numerics.hessians import measure
from ppl.runtime.precision import float_type

_MOST_ROUNDS = 5  # rounds of refining the whitening axes
_REACH = 0.1  # The log density must be nearly quadratic within this many sds of a mode.
_FAR_OUT = 8.0  # an unconstrained coordinate beyond this is at the edge of its support


@dataclass(frozen=True)
class Peak:
    """The point where a maximisation ended. If it is not a proper mode, `flaw` says why."""

    point: np.ndarray
    value: float
    axes: np.ndarray | None  # rows A with AᵀA the inverse of minus the Hessian
    flaw: str | None = None
    is_only_mode: bool = False  # as far as a search from dispersed starts shows


def examine(density: Density, ascent: Ascent, *, dense: bool, edges_count: bool) -> Peak:
    """Check whether a maximisation ended at a proper mode.

    If `edges_count`, an optimum on the boundary of a support is accepted. Unless `dense`, the
    Hessian is not computed and the check is rougher.
    """
    x = ascent.x
    with np.errstate(all="ignore"):
        if not dense:
            return Peak(x, ascent.value, None, _rough_flaw(density, ascent, edges_count))
        axes = _whitening_axes(density, ascent)
        ahead, behind = (density.at(x + sign * _REACH * axes)[:, 1:] for sign in (1, -1))
        # The curvature on either side along each whitened axis. Both are 1 at a quadratic mode.
        bends = np.stack([np.sum(-ahead * axes, axis=1), np.sum(behind * axes, axis=1)]) / _REACH
        odd = ~np.all((bends > 1 / 3) & (bends < 3), axis=0)
        if not odd.any():
            if (flat := _unresolved_axis(axes, (behind - ahead) / (2 * _REACH))) is not None:
                return Peak(x, ascent.value, None, _singular(density, flat))
            polished = x + (axes @ ascent.gradient) @ axes
            value = density.objective(polished)[0]
            gained = value >= ascent.value - 1e-6 * (1 + abs(value))
            return Peak(polished, value, axes) if gained else Peak(x, ascent.value, axes)
        flaw = _flaw(density, ascent, axes[odd], bends[:, odd], edges_count)
        return Peak(x, ascent.value, axes, flaw)


def _unresolved_axis(axes: np.ndarray, images: np.ndarray) -> np.ndarray | None:
    """Return a direction in which the Hessian is singular, or None.

    `images` holds the products of minus the Hessian with the whitening `axes`. Whitening stretches
    a flat direction until rounding error makes it look curved. This shows either as axes that are
    linearly dependent, or as an sd too large for the floating-point precision.
    """
    conditional_sds = 1 / np.linalg.norm(images, axis=0)
    scaled = axes / conditional_sds
    longest = scaled[np.argmax(np.linalg.norm(scaled, axis=1))]
    product = images @ axes.T
    is_dependent = np.linalg.eigvalsh((product + product.T) / 2)[0] < 0.1
    is_beyond_precision = np.abs(longest).max() * np.finfo(float_type()).eps > 0.01
    return longest if is_dependent or is_beyond_precision else None


def _singular(density: Density, direction: np.ndarray) -> str:
    """The message for a density that is flat along `direction`, given in rescaled coordinates."""
    listed = _named(density, np.nan_to_num(np.abs(direction)))
    return (
        f"the Hessian is singular, or this is a saddle, along {listed}. If the data cannot tell "
        "these apart or do not bound them, remove one or give them proper priors."
    )


def _named(density: Density, weights: np.ndarray) -> str:
    """List up to three sites with the largest weights, each by its largest coordinate."""
    by_site: dict[str, int] = {}
    for position in np.argsort(-weights)[: int(np.sum(weights > weights.max() / 100))].tolist():
        by_site.setdefault(density.owner(position), position)
    return ", ".join(repr(density.label(position)) for position in list(by_site.values())[:3])


def _whitening_axes(density: Density, ascent: Ascent) -> np.ndarray:
    """Find axes along which minus the Hessian is about the identity, by central differences."""
    x, eps = ascent.x, np.finfo(float_type()).eps
    if ascent.root is not None:
        axes = ascent.root.T
    else:
        axes = measure(lambda y: density.objective(y)[1], x).unwhiten(np.eye(len(x)))
    for _ in range(_MOST_ROUNDS):
        # Far from the origin, a step must be long enough to survive rounding.
        grain = eps * np.max(np.abs(x) / np.linalg.norm(axes, axis=0))
        step = np.clip(np.cbrt(max(grain, eps * abs(ascent.value), eps)) * 3, 1e-4, _REACH)
        ahead, behind = x + step * axes, x - step * axes
        product = (density.at(behind) - density.at(ahead))[:, 1:] @ axes.T / (2 * step)
        if not np.isfinite(product).all():
            break
        curvatures, rotation = np.linalg.eigh((product + product.T) / 2)
        axes = rotation.T @ axes / np.sqrt(np.maximum(np.abs(curvatures), 1e-4))[:, None]
        if np.all((np.abs(curvatures) > 0.25) & (np.abs(curvatures) < 4)):
            break
    return axes


def _rough_flaw(density: Density, ascent: Ascent, edges_count: bool) -> str | None:
    x, edges = ascent.x, density.at_edges(ascent.x, _FAR_OUT)
    if cause := funnel(density, ascent, edges):
        return cause
    farthest = int(np.argmax(np.where(edges & edges_count, 0, np.abs(x))))
    if abs(x[farthest]) > 1 and density.objective(2 * x)[0] >= ascent.value:
        is_allowed = edges[farthest] and edges_count
        return _flat_within(density, x, edges) if is_allowed else _runaway(density, x, farthest)
    if not ascent.converged:
        return _unfinished(ascent)
    return _flat_within(density, x, edges)


def _flat_within(density: Density, x: np.ndarray, edges: np.ndarray) -> str | None:
    """Look for a flat or rising direction among the coordinates that are not on a boundary."""
    if edges.all() or has_network(density.target.problem):  # a network's optimum is never unique
        return None

    def spread(inner: np.ndarray, others: np.ndarray) -> np.ndarray:
        whole = others.astype(float)
        whole[~edges] = inner
        return whole

    def gradient(inner: np.ndarray) -> np.ndarray:
        return density.objective(spread(inner, x))[1][~edges]

    flat = flat_direction(gradient, x[~edges], float(np.finfo(float_type()).eps))
    return None if flat is None else _singular(density, spread(flat, np.zeros(len(x))))


def _flaw(
    density: Density, ascent: Ascent, axes: np.ndarray, bends: np.ndarray, edges_count: bool
) -> str | None:
    """Explain why the log density is not quadratic along `axes`. `bends` holds its curvatures."""
    x, edges = ascent.x, density.at_edges(ascent.x, _FAR_OUT)
    if cause := funnel(density, ascent, edges):
        return cause
    if not ascent.finished:
        return _unfinished(ascent)
    if edges.any():
        name = density.label(int(np.argmax(edges)))
        # An estimate may lie on the boundary if the other coordinates are at their optimum.
        is_best = ascent.converged or np.abs(ascent.gradient * x).max() < 1e-3
        if edges_count and is_best:
            return _flat_within(density, x, edges)
        return (
            f"{name!r} has reached the edge of its support. Give it a prior that avoids the edge."
        )
    weights = np.nan_to_num(np.abs(axes) / (1 + np.abs(x))).max(axis=0)
    listed = _named(density, weights)
    if not np.isfinite(bends).all():
        return (
            f"the log density stops being finite close by, along {listed}. Give the latents "
            "supports within which the model is defined."
        )
    if np.any((bends < -1 / 3).all(axis=0)):
        return f"{listed} is at a saddle point. Start it elsewhere with init=."
    flat, steep = np.abs(bends) < 1 / 3, np.abs(bends) > 3
    outward = density.objective(2 * x)[0] >= ascent.value and np.abs(x).max() > 1
    is_one_sided = np.any(flat.any(axis=0) & ~flat.all(axis=0))
    is_lopsided = np.any(steep.all(axis=0) & (np.abs(np.log(bends[0] / bends[1])) > 1))
    if is_one_sided or (outward and not flat.all()) or (ascent.converged and is_lopsided):
        farthest = int(np.argmax(np.abs(x) * (weights > weights.max() / 10)))
        # A curved ridge is asymmetric too, but there the density does fall further out.
        alone = np.where(np.arange(len(x)) == farthest, 2 * x, x)
        if max(density.objective(point)[0] for point in (2 * x, alone)) > ascent.value - 1:
            return _runaway(density, x, farthest)
    return (
        f"the Hessian is singular, or the density has a kink, along {listed}. If the data cannot "
        "tell these apart or do not bound them, remove one or give them proper priors."
    )


def funnel(density: Density, ascent: Ascent, edges: np.ndarray) -> str | None:
    """Return a message if the density is unbounded at the boundary of a support.

    Near a boundary, the gradient of a bounded density in unconstrained coordinates tends to zero.
    If the gradient does not vanish, the density has no maximum.
    """
    rising = edges & (np.abs(ascent.gradient) > 0.01)
    if ascent.converged or not rising.any():
        return None
    name = density.label(int(np.argmax(np.where(rising, np.abs(ascent.x), 0))))
    return (
        f"the density grows without bound as {name!r} nears the edge of its support, so it has no "
        "mode. That is a funnel, as in a centred hierarchy: use ppl.effects.noncentre, or svi.fit "
        "or mcmc.fit, which need no mode."
    )


def _runaway(density: Density, x: np.ndarray, position: int) -> str:
    return (
        f"the density has no mode: it never falls as {density.label(position)!r} runs off to "
        f"infinity (its coordinate is now {x[position]:.4g}). That happens when classes are "
        "perfectly separable, or the posterior is otherwise improper. Give it a proper prior."
    )


def _unfinished(ascent: Ascent) -> str:
    return (
        f"the density was still rising after {ascent.steps} steps. It may have no mode; if it "
        "has, start nearer with init=, or put the data on a scale of about 1."
    )
