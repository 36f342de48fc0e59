"""One trace of a model, which finds its sites and gathers what the checks look at.

The latents are put at a probe point that one scalar moves. Whatever does not depend on that scalar
is data. The trace runs in NumPy, so it costs no compilation.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions import (
    Censored,
    Delta,
    Flat,
    GaussianProcess,
    MarkovChain,
    Mixture,
    constraints,
)
from ppl.distributions.arrays import namespace
from ppl.distributions.bijectors import biject_to
from ppl.distributions.missing import Missing
from ppl.distributions.nesting import is_made_from, parts_of
from ppl.distributions.simulator import is_simulated
from ppl.effects import Handler, Site, Trace, trace
from ppl.effects.site import Plate
from ppl.effects.stack import Forward, isolated
from ppl.errors import ModelError
from ppl.runtime.internals import is_traced
from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.evaluation import run_on_host
from ppl.runtime.user_code.source import Line
from ppl.tracing.checks.indices import IndexWatch
from ppl.tracing.checks.translation import translated_errors
from ppl.tracing.data.binding import Data
from ppl.tracing.missing.gaps import as_drawn, with_fillers

# Where the probe is put. Finite latents take their highest, their lowest and a middle state.
PROBES = (1.0, -1.0, 0.0, 2.5, -2.5)
_ALWAYS_CHECKED = 2**22  # entries of a parameter


@dataclass(frozen=True)
class SiteInfo:
    """What is known of a site before any inference. It holds no arrays."""

    name: str
    kind: str
    shape: tuple[int, ...]
    axes: tuple[str | None, ...] = ()  # the plate of each leading axis; None for a loop's
    line: Line = None
    fixed: bool = False  # by `condition` or `do`
    family: str = ""  # for messages only: decide by the `is_` and `has_` fields
    support: str = ""  # in words, for messages only
    event_dim: int = 0
    discrete: bool = False
    states: tuple[str, ...] | None = None
    bounds: tuple[float, float] = (-np.inf, np.inf)  # over all entries; infinite if they move
    support_moves: bool = False  # with other latents
    unconstrained_shape: tuple[int, ...] | None = None  # None for a discrete site
    has_data: bool = False  # an `observe` whose value is not None
    complete: bool = True  # no entry is NaN
    simulated: bool = False  # by a `Simulator`, so it has no density
    has_process: bool = False  # its distribution is a `GaussianProcess`, or is made from one
    has_mixture: bool = False  # likewise for `Mixture`
    is_improper: bool = False  # likewise for `Flat`
    is_gap: bool = False  # it stands for the missing entries of an observed site
    is_censored: bool = False
    is_chain: bool = False  # a `MarkovChain`, under any wrappers
    is_point_mass: bool = False  # a `Delta`, under any wrappers
    is_real: bool = False  # its unconstrained form is the value itself
    has_fixed_total: bool = False  # its entries are counts with a given sum
    is_weight: bool = False  # one of a network's arrays, from `sample_weights`

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def finite(self) -> bool:
        """Whether it is discrete, with a bounded number of states."""
        return self.discrete and bool(np.isfinite(self.bounds).all())


@dataclass
class Survey:
    """The sites of a model, and their notes (see `_Probe`) at each probe point."""

    sites: dict[str, Site]  # their arrays are stale tracers: read those from `notes`
    plates: dict[str, Plate]
    facts: dict[str, dict[str, Any]]  # the notes that are not arrays
    indices: IndexWatch
    _traced: blocks.Traced
    _structure: Any
    _notes: dict[float, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        block = self._traced.block
        moving = blocks.dependents(block, block.inputs)
        # For each note, whether it depends on latents or params.
        self.moves = self._structure.unflatten([slot in moving for slot in block.outputs])

    @property
    def is_concrete(self) -> bool:
        """False if the caller is itself being traced, with data that are not known yet."""
        return not any(map(is_traced, self._traced.constants.values()))

    def notes(self, probe: float = PROBES[0]) -> dict[str, dict[str, Any]]:
        return self._evaluate(probe)[0]

    def index_values(self, probe: float) -> list[np.ndarray]:
        return self._evaluate(probe)[1]

    def _evaluate(self, probe: float) -> tuple[Any, list[np.ndarray]]:
        if probe not in self._notes:
            traced, count = self._traced, len(self._traced.block.outputs)
            point = np.asarray(probe, traced.types[traced.block.inputs[0]].dtype)
            results = run_on_host(self.indices.block, traced.types, traced.constants, [point])
            self._notes[probe] = self._structure.unflatten(results[:count]), results[count:]
        return self._notes[probe]


def survey(model: Callable[..., Any], data: Data, like: Callable[..., Any] | None = None) -> Survey:
    """Trace a model, or a guide that takes the arguments of the model `like`."""
    runs: list[Trace] = []
    facts: dict[str, dict[str, Any]] = {}

    def probe(position: Any) -> dict[str, Any]:
        with isolated(), translated_errors():
            runs.append(data.call(trace(_Probe(model, position, facts)), like or model))
        return {name: dict(site.notes) for name, site in runs[-1].items()}

    traced, structure = blocks.trace_block(probe, 0.0)
    run = runs[-1]
    return Survey(dict(run), run.plates, facts, IndexWatch(traced), traced, structure)


class _Probe(Handler):
    """Puts the latents at the probe point, and notes on each site what the checks need."""

    def __init__(self, model: Callable[..., Any], position: Any, facts: dict[str, Any]) -> None:
        super().__init__(model)
        self.position, self.facts = position, facts

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind == "plate":
            return forward(request)
        if request.kind == "param":
            return forward(request.replace(value=jax.tree.map(self._attach, _param_value(request))))
        if request.distribution is None:
            notes = {"value": request.value, "mask": request.mask}
            return forward(request.replace(notes=notes))
        facts = self.facts[request.name] = _describe(request)
        if request.value is None:
            request = request.replace(value=self._point(request, facts), complete=True)
        facts["parameters"], notes = parameter_notes(request.distribution)
        support, present = request.distribution.support, request.present
        notes |= {"bounds": support.bounds, "support": jax.tree.leaves(support)}
        if facts["given"]:
            data = _as_recorded(request)
            inside = support.check(data.filled_value())
            notes |= {"value": data.value, "inside": inside, "present": present}
            notes["mask"] = request.mask
        return _without_gaps(forward(request.replace(notes=notes)))

    def _attach(self, leaf: Any) -> Any:
        return leaf + (0 * self.position).astype(_canonical(leaf)) if is_learnt(leaf) else leaf

    def _point(self, request: Site, facts: dict[str, Any]) -> Any:
        support, shape = request.distribution.support, request.distribution.shape()
        if not support.is_discrete:
            noise = np.random.default_rng(len(self.facts)).uniform(-1, 1, facts["free_shape"])
            return biject_to(support)(self.position * noise)
        middle = jnp.asarray(support.feasible_like(np.zeros(shape, int))).astype(int)
        low = high = middle
        if isinstance(constraints.elementwise(support), constraints.IntegerInterval):
            low, high = (jnp.where(jnp.isfinite(b), b, middle).astype(int) for b in support.bounds)
        return jnp.where(self.position > 0, high, jnp.where(self.position < 0, low, middle))


def _as_recorded(request: Site) -> Site:
    """The site with the value that the user gave, before any gaps in it were filled."""
    if request.recorded is None:
        return request
    return request.replace(value=request.recorded, complete=False)


def _without_gaps(site: Site) -> Site:
    """Hide NaN from the site's readers, so that gaps in their values are gaps of their own."""
    if site.kind != "observe":
        return site
    if site.replace(mask=None).present is None:
        return as_drawn(site)
    xp, value = namespace(site.value)
    filled = with_fillers(site, xp.isnan(value))
    return site.replace(value=filled)


def _param_value(request: Site) -> Any:
    return request.init if request.value is None else request.value


def _canonical(leaf: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(leaf.dtype)


def is_learnt(leaf: Any) -> bool:
    """Whether a leaf of a param is one of the floating arrays that are learnt."""
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.floating)
    return is_array and jnp.issubdtype(leaf.dtype, jnp.floating)


def parameter_notes(distribution: Any) -> tuple[list[tuple[str, str]], dict[str, Any]]:
    """Each parameter's name and what it must be; and as notes, its value and where it is so.

    One that dwarfs its site, as topics[z] does, is not worth building. If it is invalid, the
    density is NaN, and the engine reports that.
    """
    largest = max(_ALWAYS_CHECKED, 4 * int(np.prod(distribution.shape())))
    parameters = [
        (name, value, constraint)
        for name, value, constraint in distribution.parameters()
        if not is_traced(value) or np.size(value) <= largest
    ]
    notes = {
        "parameters": [value for _, value, _ in parameters],
        "valid": [constraint.check(value) for _, value, constraint in parameters],
    }
    return [(name, str(constraint)) for name, _, constraint in parameters], notes


def _describe(request: Site) -> dict[str, Any]:
    distribution = request.distribution
    support, given = distribution.support, request.value is not None
    free_shape = None
    if not support.is_discrete and not (given and request.kind == "observe"):
        try:
            free_shape = biject_to(support).inverse_shape(distribution.shape())
        except ModelError as error:
            raise request.error(str(error)) from None
    return {
        "family": type(distribution).__name__,
        "support": str(support),
        "discrete": support.is_discrete,
        "event_dim": len(distribution.event_shape),
        "allows_partial": distribution.allows_partial,
        "has_chain": bool(parts_of(distribution, MarkovChain)),
        "states": getattr(distribution, "states", None),
        "free_shape": free_shape,
        "given": given,
        "is_filled": request.recorded is not None,
        "simulated": is_simulated(distribution),
        "traits": _traits(distribution),
    }


def _traits(distribution: Any) -> dict[str, bool]:
    """The fields of `SiteInfo` by which engines tell kinds of distribution apart."""
    entries: Any = constraints.elementwise(distribution.support)
    is_gap = isinstance(distribution, Missing)
    is_interval = isinstance(entries, constraints.Interval) and not hasattr(entries, "bijector")
    is_smooth = not (entries.is_discrete or isinstance(entries, constraints.WithAtoms))
    return {
        "has_process": bool(parts_of(distribution, GaussianProcess)),
        "has_mixture": bool(parts_of(distribution, Mixture)),
        "is_improper": bool(parts_of(distribution, Flat)) and not is_gap,
        "is_gap": is_gap,
        "is_censored": isinstance(distribution, Censored),
        "is_chain": is_made_from(distribution, MarkovChain),
        "is_point_mass": is_made_from(distribution, Delta),
        "is_real": is_interval and is_smooth and entries.low is entries.high is None,
        "has_fixed_total": isinstance(entries, constraints.Multinomial),
    }


def site_infos(found: Survey) -> dict[str, SiteInfo]:
    """The description of every site but the params."""
    return {
        name: _site_info(found, site) for name, site in found.sites.items() if site.kind != "param"
    }


def _site_info(found: Survey, site: Site) -> SiteInfo:
    axes = tuple(plate.name for plate in site.plates)
    common = site.name, site.kind, np.shape(site.value), axes, site.line, site.fixed
    if site.distribution is None:
        return SiteInfo(*common, discrete=np.result_type(site.value).kind in "biu")
    facts, moves = found.facts[site.name], found.moves[site.name]
    notes: Mapping[str, Any] = found.notes()[site.name] if found.is_concrete else {}
    low, high = (
        limit if not notes or moves["bounds"][i] else reduce(notes["bounds"][i], initial=-limit)
        for i, (limit, reduce) in enumerate([(-np.inf, _least), (np.inf, _greatest)])
    )
    steps = tuple(plate.size for plate in site.plates if plate.name is None)
    free_shape = facts["free_shape"]
    may_leave = moves.get("value", False) and not facts["traits"]["is_real"]
    described = ("family", "support", "event_dim", "discrete", "states", "simulated")
    return SiteInfo(
        *common,
        **{key: facts[key] for key in described} | facts["traits"],
        is_weight=site.is_weight,
        bounds=(low, high),
        support_moves=not notes or any(moves["support"]) or may_leave,
        unconstrained_shape=None if free_shape is None else steps + free_shape,
        has_data=facts["given"] and site.kind == "observe",
        complete=bool(notes) and not np.isnan(notes.get("value", 0)).any(),
    )


def _least(values: Any, initial: float) -> float:
    return float(np.min(np.asarray(values, float), initial=initial))


def _greatest(values: Any, initial: float) -> float:
    return float(np.max(np.asarray(values, float), initial=initial))
