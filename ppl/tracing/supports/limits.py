"""Finding the limits that observations put on latents, when their supports depend on latents.

Under Uniform(0, theta), for example, theta must exceed the largest observation. The density then
drops to zero inside theta's own support, which defeats every gradient-based engine. So each such
condition is solved for the latent, and made part of its support.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions import constraints
from ppl.distributions.arrays import as_float
from ppl.distributions.restricted import Limits
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.errors import DataError
from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.evaluation import run_in_jax
from ppl.runtime.precision import float_type
from ppl.runtime.types import Model, PyTree
from ppl.runtime.user_code.source import at
from ppl.tracing.problem import Problem, Values
from ppl.tracing.supports.inequalities import Bounds, Solver
from ppl.tracing.survey import SiteInfo
from ppl.tracing.unknowns import UnknownParams, blank_latents

_SPACING_GAPS = 10  # how many of the gaps between the tightest bounds estimate their spacing
_MARGIN = 4  # a limit moves inwards by this many rounding errors, so that it is itself valid


def with_found_limits(problem: Problem, observed: Collection[str]) -> Problem:
    """Restrict the latents' supports to the values under which the `observed` sites are possible.

    A site whose condition cannot be solved for a latent is listed in the result's `hard_bounds`.
    """
    traced, margins, on_intervals, open_sides = _trace_margins(problem, observed)
    latents = dict(zip(traced.block.inputs, sorted(problem.latents), strict=False))
    sites = {slot: problem.sites[name] for slot, name in latents.items()}
    solver = Solver(traced, [slot for slot, site in sites.items() if _is_positive(site)])
    continuous = [x for x in traced.block.inputs if x not in sites or not sites[x].discrete]
    on_continuous = blocks.dependents(traced.block, continuous)
    found: dict[str, list[Bounds]] = defaultdict(list)
    limits, hard_bounds, at_open_end = {}, [], set[str]()

    def require(site: str, side: str, least: np.ndarray) -> None:
        solved, unsolved = solver.solve(margins[site][side], least)
        for bounds in solved:
            if latents.get(bounds.slot) in on_intervals:
                found[latents[bounds.slot]].append(bounds)
                at_open_end.update([latents[bounds.slot]] if (site, side) in open_sides else [])
            else:
                unsolved.add(bounds.slot)
        hard_bounds.extend([site] if unsolved & on_continuous else [])

    for name in observed:
        counted = solver.known(margins[name]["counted"])
        if counted is None:
            hard_bounds.append(name)  # a latent decides which rows count
            continue
        for side in ("above", "below"):
            require(name, side, np.where(counted, 0, -np.inf))
    # A restricted latent may in turn restrict earlier latents, on which its own support depends.
    for name, site in reversed(problem.latents.items()):
        if name in found and (own := _limits(site, found[name])):
            # At an open end, such as a log-normal's, the density falls smoothly to zero. A spacing
            # of 0 selects the plain logarithmic transformation, which suits that.
            limits[name] = own._replace(spacing=own.spacing * (name not in at_open_end))
            if site.support_varies:
                require(name, "high", own.low)
                require(name, "minus low", -own.high)
    return with_limits(replace(problem, hard_bounds=tuple(dict.fromkeys(hard_bounds))), limits)


def with_limits(problem: Problem, limits: Mapping[str, Limits]) -> Problem:
    """Return the problem with these latents restricted to these limits."""
    sites = dict(problem.sites)
    for name, (low, high, _) in limits.items():
        site = sites[name]
        low, high = np.maximum(low, site.bounds[0]), np.minimum(high, site.bounds[1])
        if (is_empty := low > high if site.discrete else low >= high).any():
            entry = tuple(np.argwhere(is_empty)[0].tolist())
            raise DataError(
                f"No value of {name!r}{list(entry) or ''} makes the observations possible: with "
                f"its prior, they need it to be at least {low[entry]:.6g} and at most "
                f"{high[entry]:.6g}. Widen the prior, or correct the data.{at(site.line)}"
            )
        kind = constraints.IntegerInterval if site.discrete else constraints.Interval
        support = f"{kind(low, high)} (given the observations)"
        bounds = float(low.min()), float(high.max())
        sites[name] = replace(site, bounds=bounds, support=support, is_real=False)
    return replace(problem, sites=sites, limits={**problem.limits, **limits})


def for_point_estimates(problem: Problem) -> Problem:
    """Return the problem with a plain logarithmic transformation at each limit.

    On that scale, an optimiser can recognise that the optimum lies at the limit.
    """
    limits = {k: x._replace(spacing=0 * x.spacing) for k, x in problem.limits.items()}
    return replace(problem, limits=limits)


def with_hard_bounds_named(warning: str, problem: Problem) -> str:
    """Add the likely cause to a warning about a fit, if the problem has `hard_bounds`."""
    return f"{warning} {describe_hard_bounds(problem)}" if problem.hard_bounds else warning


def describe_hard_bounds(problem: Problem) -> str:
    """Explain, for a warning, that the density drops to zero inside the latents' supports."""
    return (
        f"The support of {', '.join(map(repr, problem.hard_bounds))} depends on the latents in "
        "a way that cannot be solved for one of them, so the density drops to zero in their "
        "supports. "
        "Make each bound a latent of its own, as in Uniform(low, high), or use smc.fit."
    )


def tightest(parts: Iterable[Mapping[str, Limits]], but: Collection[str]) -> dict[str, Limits]:
    """Intersect the limits from several parts of the data.

    The latents named in `but` are skipped, because each part has its own.
    """
    each: dict[str, list[Limits]] = defaultdict(list)
    for part in parts:
        for name in part.keys() - set(but):
            each[name].append(part[name])
    merged = {}
    for name, found in sorted(each.items()):
        low, high, spacings = (np.array(column, float) for column in zip(*found, strict=True))
        spacing = functools.reduce(lambda a, b: np.where(a == 0, b, a), spacings) / len(found)
        merged[name] = Limits(low.max(0), high.min(0), np.asarray(spacing))
    return merged


def _is_positive(site: SiteInfo) -> bool:
    return site.bounds[0] > 0 if site.discrete else site.bounds[0] >= 0


class _Margins(Handler):
    """Notes how far each observation is inside its bounds, and the bounds of each latent."""

    def __init__(self, model: Model, observed: Collection[str]) -> None:
        super().__init__(model)
        self.observed = observed
        self.on_intervals: set[str] = set()  # the latents whose supports are intervals
        self.open_sides: set[tuple[str, str]] = set()  # (site, side) if the bound is excluded

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind != "sample" and request.name not in self.observed:
            return forward(request)
        support, shape = request.distribution.support, request.distribution.shape()
        low, high = (jnp.broadcast_to(as_float(end), shape) for end in support.bounds)
        entries = constraints.elementwise(support)
        if request.kind == "sample":
            if type(entries) in (constraints.Interval, constraints.IntegerInterval):
                self.on_intervals.add(request.name)
            return forward(request.replace(notes={"high": high, "minus low": -low}))
        for side, is_open in (("above", "open_low"), ("below", "open_high")):
            if getattr(entries, is_open, False):
                self.open_sides.add((request.name, side))
        # Missing values are NaN here, so they yield no bound.
        value, counted = as_float(request.value), request.replace(complete=True).present
        counted = jnp.broadcast_to(True if counted is None else counted, shape)
        notes = {"above": value - low, "below": high - value, "counted": counted}
        return forward(request.replace(notes=notes))


def _trace_margins(
    problem: Problem, observed: Collection[str]
) -> tuple[blocks.Traced, dict[str, dict[str, int]], set[str], set[tuple[str, str]]]:
    """Trace the model under `_Margins`.

    Returns:
        The traced program, the slots of each site's notes, the latents that can be restricted, and
            the sides of observed sites on which the support excludes the bound itself.
    """
    margin_handler = _Margins(problem.model, observed)
    names = [*observed, *(name for name, site in problem.latents.items() if site.support_varies)]

    def margins(latents: Values, scalar: jax.Array) -> Values:
        run = replace(problem, model=UnknownParams(margin_handler, scalar)).trace(latents)
        return {name: dict(run[name].notes) for name in names}

    examples = blank_latents(problem), 0.0
    traced, layout = blocks.trace_block(margins, *examples, differentiable=True)
    traced.block = blocks.prune(traced.block)
    if any(isinstance(step, blocks.Loop) for step in traced.block.steps):
        vectorized = functools.partial(_run_vectorized, traced)
        traced, _ = blocks.trace_block(vectorized, *examples, differentiable=True)
    # A finite latent is enumerated, so it needs no limits, and its states must not change.
    fixed = {name for name, x in problem.latents.items() if x.finite or x.is_point_mass}
    return (
        traced,
        layout.unflatten(traced.block.outputs),
        margin_handler.on_intervals - fixed,
        margin_handler.open_sides,
    )


def _run_vectorized(traced: blocks.Traced, *arguments: PyTree) -> list[jax.Array]:
    """Run a block, vectorising each loop that has no carry so that the solver can see into it."""
    values = traced.constants | dict(
        zip(traced.block.inputs, jax.tree.leaves(arguments), strict=True)
    )
    for step in traced.block.steps:
        if isinstance(step, blocks.Loop) and not step.carried:
            body = functools.partial(run_in_jax, step.body, values)
            results = jax.vmap(body, axis_size=step.length)([values[x] for x in step.inputs])
        else:
            results = run_in_jax(blocks.Block((), (step,), step.outputs), values, ())
        values.update(zip(step.outputs, results, strict=True))
    return [values[slot] for slot in traced.block.outputs]


def _limits(site: SiteInfo, found: list[Bounds]) -> Limits | None:
    """Return the tightest bounds on each entry, or None if none is tighter than the prior's."""
    positions, thresholds, signs = (np.concatenate(x) for x in list(zip(*found, strict=True))[1:])
    ends, spacings = [], []
    for sign, prior in zip((1, -1), site.bounds, strict=True):
        chosen = (signs == sign) & (sign * thresholds > sign * prior)
        end, spacing = _highest(site.size, positions[chosen], sign * thresholds[chosen])
        if site.discrete:
            end = np.ceil(end)
        else:
            end *= 1 + np.sign(end) * _MARGIN * np.finfo(float_type()).eps
        ends.append((sign * end).reshape(site.shape))
        spacings.append((sign * spacing).reshape(site.shape))
    # Keep an unbounded side unbounded, so that the latent has the same states for any data.
    if site.discrete:
        side = int(np.isinf(site.bounds[1]))
        ends[side] = np.full(site.shape, np.inf if side else -np.inf)
    if (ends[0] == -np.inf).all() and (ends[1] == np.inf).all():
        return None
    return Limits(ends[0], ends[1], np.where(spacings[0] == 0, spacings[1], spacings[0]))


def _highest(size: int, positions: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each position, its highest value and the typical gap between its highest values.

    The gap sets the scale of the transformation near the limit. It is divided by 3, because a scale
    that is too small does far less harm than one that is too large.
    """
    highest, spacing = np.full(size, -np.inf), np.zeros(size)
    order = np.lexsort((-values, positions))
    positions, values = positions[order], values[order]
    entries, first, counts = np.unique(positions, return_index=True, return_counts=True)
    highest[entries] = values[first]
    # Rounded data may tie for the highest value, so go down far enough to find a different one.
    tied = np.bincount(positions, values == highest[positions], size)[entries].astype(int)
    gaps = np.minimum(np.maximum(_SPACING_GAPS, tied), counts - 1)
    with np.errstate(invalid="ignore"):
        spacing[entries] = (values[first] - values[first + gaps]) / (3 * gaps)
    return highest, np.where(np.isfinite(spacing), spacing, 0)
