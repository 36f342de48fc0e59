"""The limits that observations put on latents, where their supports depend on those latents.

Under Uniform(0, theta), theta must exceed the largest observation. Left as it is, that is a wall
inside theta's support, which stops every engine that follows gradients.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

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
from ppl.runtime.user_code.source import at
from ppl.tracing.problem import Problem
from ppl.tracing.supports.inequalities import Bounds, Solver
from ppl.tracing.survey import SiteInfo
from ppl.tracing.unknowns import UnknownParams, blank_latents

_TIGHTEST = 10  # gaps between bounds, from which their spacing is taken
_MARGIN = 4  # roundings, by which a limit moves inwards so that the limit itself is possible


def with_found_limits(problem: Problem, observed: Collection[str]) -> Problem:
    """Narrow the latents' supports to what the `observed` sites allow.

    A site whose bound cannot be solved for a latent is listed in `walls`.
    """
    traced, margins, plain, open_sides = _trace_margins(problem, observed)
    latents = dict(zip(traced.block.inputs, sorted(problem.latents), strict=False))
    sites = {slot: problem.sites[name] for slot, name in latents.items()}
    solver = Solver(traced, [slot for slot, site in sites.items() if _is_positive(site)])
    continuous = [x for x in traced.block.inputs if x not in sites or not sites[x].discrete]
    smooth = blocks.dependents(traced.block, continuous)
    found: dict[str, list[Bounds]] = defaultdict(list)
    limits, walls, gentle = {}, [], set[str]()

    def require(site: str, side: str, least: np.ndarray) -> None:
        solved, stuck = solver.solve(margins[site][side], least)
        for bounds in solved:
            if latents.get(bounds.slot) in plain:
                found[latents[bounds.slot]].append(bounds)
                gentle.update([latents[bounds.slot]] if (site, side) in open_sides else [])
            else:
                stuck.add(bounds.slot)
        walls.extend([site] if stuck & smooth else [])

    for name in observed:
        counted = solver.known(margins[name]["counted"])
        if counted is None:
            walls.append(name)  # a latent decides which rows count
            continue
        for side in ("above", "below"):
            require(name, side, np.where(counted, 0, -np.inf))
    # A narrowed latent may in turn bound the earlier ones on which its own support depends.
    for name, site in reversed(problem.latents.items()):
        if name in found and (own := _limits(site, found[name])):
            # At an open end, as of a log-normal, the density fades, which suits a log scale.
            limits[name] = own._replace(spacing=own.spacing * (name not in gentle))
            if site.support_moves:
                require(name, "high", own.low)
                require(name, "minus low", -own.high)
    return with_limits(replace(problem, walls=tuple(dict.fromkeys(walls))), limits)


def with_limits(problem: Problem, limits: Mapping[str, Limits]) -> Problem:
    """The problem in which these latents are searched within these limits."""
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
    """With limits on the logarithmic scale, on which an optimiser can tell that it is at one."""
    limits = {k: x._replace(spacing=0 * x.spacing) for k, x in problem.limits.items()}
    return replace(problem, limits=limits)


def with_walls_named(complaint: str, problem: Problem) -> str:
    """A complaint about a fit, followed by its likely cause if the problem has `walls`."""
    return f"{complaint} {describe_walls(problem)}" if problem.walls else complaint


def describe_walls(problem: Problem) -> str:
    """Sentences for the warning of a fit that has run into one of the problem's `walls`."""
    return (
        f"The support of {', '.join(map(repr, problem.walls))} depends on the latents in a way "
        "that cannot be solved for one of them, so the density drops to zero in their supports. "
        "Make each bound a latent of its own, as in Uniform(low, high), or use smc.fit."
    )


def tightest(parts: Iterable[Mapping[str, Limits]], but: Collection[str]) -> dict[str, Limits]:
    """The limits that hold for all the parts of the rows together. `but` are the rows' own."""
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
    """Notes how far observations lie inside their bounds, and the bounds of latents."""

    def __init__(self, model: Callable[..., Any], observed: Collection[str]) -> None:
        super().__init__(model)
        self.observed = observed
        self.plain: set[str] = set()  # the latents whose supports are intervals
        self.open_sides: set[tuple[str, str]] = set()  # of observed sites

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind != "sample" and request.name not in self.observed:
            return forward(request)
        support, shape = request.distribution.support, request.distribution.shape()
        low, high = (jnp.broadcast_to(as_float(end), shape) for end in support.bounds)
        entries = constraints.elementwise(support)
        if request.kind == "sample":
            if type(entries) in (constraints.Interval, constraints.IntegerInterval):
                self.plain.add(request.name)
            return forward(request.replace(notes={"high": high, "minus low": -low}))
        for side, is_open in (("above", "open_low"), ("below", "open_high")):
            if getattr(entries, is_open, False):
                self.open_sides.add((request.name, side))
        # Missing values are NaN here, and a NaN bounds nothing.
        value, counted = as_float(request.value), request.replace(complete=True).present
        counted = jnp.broadcast_to(True if counted is None else counted, shape)
        notes = {"above": value - low, "below": high - value, "counted": counted}
        return forward(request.replace(notes=notes))


def _trace_margins(
    problem: Problem, observed: Collection[str]
) -> tuple[blocks.Traced, dict[str, dict[str, int]], set[str], set[tuple[str, str]]]:
    """The program, the slots of each site's notes, the latents that can be narrowed, and the
    sides of observed sites whose supports leave out the bound itself."""
    noter = _Margins(problem.model, observed)
    names = [*observed, *(name for name, site in problem.latents.items() if site.support_moves)]

    def margins(latents: Any, scalar: Any) -> dict[str, Any]:
        run = replace(problem, model=UnknownParams(noter, scalar)).trace(latents)
        return {name: dict(run[name].notes) for name in names}

    examples = blank_latents(problem), 0.0
    traced, layout = blocks.trace_block(margins, *examples, differentiable=True)
    traced.block = blocks.prune(traced.block)
    if any(isinstance(step, blocks.Loop) for step in traced.block.steps):
        side_by_side = functools.partial(_run_side_by_side, traced)
        traced, _ = blocks.trace_block(side_by_side, *examples, differentiable=True)
    # A finite latent is enumerated, which needs no help, and its states must stay as they are.
    fixed = {name for name, x in problem.latents.items() if x.finite or x.is_point_mass}
    return traced, layout.unflatten(traced.block.outputs), noter.plain - fixed, noter.open_sides


def _run_side_by_side(traced: blocks.Traced, *arguments: Any) -> list[Any]:
    """Run a block, with the steps of each loop that carries nothing as one array operation."""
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
    """The tightest bounds on each entry, or None if none is tighter than the prior's."""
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
    if site.discrete:  # it stays endless, so that it has the same states with any data
        side = int(np.isinf(site.bounds[1]))
        ends[side] = np.full(site.shape, np.inf if side else -np.inf)
    if (ends[0] == -np.inf).all() and (ends[1] == np.inf).all():
        return None
    return Limits(ends[0], ends[1], np.where(spacings[0] == 0, spacings[1], spacings[0]))


def _highest(size: int, positions: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At each position, the highest of its values, and the spacing of the highest few.

    That is divided by 3, as the coordinates suffer far less from one too small than too large.
    """
    highest, spacing = np.full(size, -np.inf), np.zeros(size)
    order = np.lexsort((-values, positions))
    positions, values = positions[order], values[order]
    entries, first, counts = np.unique(positions, return_index=True, return_counts=True)
    highest[entries] = values[first]
    # Rounded data tie at the top, so reach down to where the values differ.
    tied = np.bincount(positions, values == highest[positions], size)[entries].astype(int)
    gaps = np.minimum(np.maximum(_TIGHTEST, tied), counts - 1)
    with np.errstate(invalid="ignore"):
        spacing[entries] = (values[first] - values[first + gaps]) / (3 * gaps)
    return highest, np.where(np.isfinite(spacing), spacing, 0)
