"""Starting points, which must break the symmetry of a mixture or a factor model."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ppl.errors import ModelError
from ppl.inference.coordinate.derived import site_of
from ppl.inference.coordinate.sweeps import Sweep
from ppl.inference.mixtures import AssignmentStarts
from ppl.runtime.program import stage
from ppl.structure.conjugacy.families import Arrays
from ppl.structure.conjugacy.normals import Real
from ppl.tracing.problem import Problem
from ppl.tracing.survey import SiteInfo
from ppl.tracing.unconstrained import checked_init

_SMALL = 1e-3  # the size of the noise that moves a start off a saddle point


class Start(NamedTuple):
    """An initial state. `held` lists the sites to keep fixed in each preparatory sweep."""

    state: Arrays
    held: list[set[str]]


def checked_init_values(problem: Problem, init: object) -> tuple[Arrays, Arrays]:
    """The values that `init` gives continuous latents, and the probabilities for finite ones."""
    if init is not None and not isinstance(init, Mapping):
        raise ModelError(f"init takes a mapping from site names to values, not {init!r:.60}.")
    latents = problem.latents
    given = {name: x for name, x in (init or {}).items() if name not in problem.param_names}
    finite = [name for name in given if name in latents and latents[name].finite]
    values = checked_init(latents, {name: x for name, x in given.items() if name not in finite})
    return values, {name: _probabilities(latents[name], given[name]) for name in finite}


def _probabilities(site: SiteInfo, given: object) -> np.ndarray:
    states = np.arange(site.bounds[0], site.bounds[1] + 1)
    try:
        probs = np.asarray(given, float)
        if probs.shape != (*site.shape, len(states)):
            probs = np.broadcast_to(probs, site.shape)[..., None] == states
        if (probs >= 0).all() and np.allclose(probs.sum(-1), 1, atol=1e-4):
            return probs / probs.sum(-1, keepdims=True)
    except (TypeError, ValueError):
        pass
    raise ModelError(
        f"init gives {site.name!r} {given!r:.60}, but needs states from {states[0]:g} to "
        f"{states[-1]:g} of shape {site.shape}, or their probabilities along a further axis."
    )


class Initializer:
    """Draws starts for finite sites and latent factors. The other sites are updated from these."""

    def __init__(self, sweep: Sweep, values: Arrays, probs: Arrays) -> None:
        self._sweep, self._derived = sweep, sweep.derived
        fitted = sweep.derived.problem.latents  # the others are drawn afterwards
        self._values, self._probs = (
            {name: x for name, x in given.items() if name in fitted} for given in (values, probs)
        )
        self._finite = sweep.derived.finite
        self._assignments = AssignmentStarts(sweep.plan, sweep.derived.original, self._finite)
        self._check_supports()
        self._factors = set(self._local_factors())
        self.has_factors = bool(self._factors)
        # If there are no competing optima, one start is as good as many.
        self.has_local_optima = bool(self._finite) and len(self._derived.units) > 1

    def _check_supports(self) -> None:
        maps = {site: x for unit in self._derived.nonconjugate for site, x in unit.maps.items()}
        for name, value in self._values.items():
            support = self._derived.supports[name]
            is_inside = np.all(stage(support.check, value).on_host(value))
            if is_inside and name in maps:
                is_inside = np.isfinite(stage(maps[name].inverse, value).on_host(value)).all()
            if not (is_inside and np.isfinite(value).all()):
                raise ModelError(
                    f"init gives {name!r} the value {value!s:.80}, but it must be {support}"
                    + (", and not on the boundary." if name in maps else ".")
                )

    def _local_factors(self) -> Iterator[str]:
        """The real row latents that multiply another real site, as in factor analysis."""
        plan, supports = self._sweep.plan, self._derived.supports
        for node in self._sweep.local:
            for product in self._derived.products_of(node) if isinstance(node, Real) else ():
                others = {x.site for x in product.term.statistics if x.kind == "offset"}
                others |= {x for x in map(site_of, product.given) if x in plan.given}
                others -= set(node.sites)
                is_square = len(product.term.of(node.sites)) == 2
                if is_square and any(np.isinf(supports[x].bounds).all() for x in others):
                    yield from node.sites

    def draw(self, number: int, rng: np.random.Generator, *, use_init: bool = True) -> Start:
        """Draw the start with this `number`. It ignores `init` unless `use_init` is set."""
        derived, sweep = self._derived, self._sweep
        given_values, given_probs = (self._values, self._probs) if use_init else ({}, {})

        def free(name: str, shape: tuple[int, ...]) -> np.ndarray:
            if name in derived.plan.given:
                return rng.normal(size=shape) * (_SMALL if number % 2 == 0 else 1)
            return rng.normal(size=shape) * derived.problem.sites[name].is_real

        values = derived.values_at(free) | given_values
        for key in values.keys() & derived.points - set(derived.estimated):
            # A param that starts at all zeros may be at a saddle point, which no update can leave.
            if not values[key].any() and np.isinf(derived.supports[site_of(key)].bounds).all():
                values[key] = _SMALL * np.random.default_rng(number).normal(size=values[key].shape)
        given = set(given_values) | (set() if number else set(derived.params))
        # Starting values break the symmetry between states only if their sites share a term with
        # the rows' latents. Those of hyperparameters do not.
        given_units = [
            unit for unit in sweep.shared if not given.isdisjoint(map(site_of, unit.sites))
        ]
        is_symmetry_broken = any(
            derived.are_coupled([x, y]) for x in given_units for y in sweep.local
        )
        probs = {
            site: np.full(shape, 1 / shape[-1])
            if is_symmetry_broken
            else self._assignments.draw(site, number, rng)
            for site, shape in self._finite.items()
            if site not in given_probs
        }
        state = derived.state_at(values, probs | given_probs, derived.units)
        everything = {site_of(key) for key in state}
        reals = {x for unit in sweep.local if isinstance(unit, Real) for x in unit.sites}
        drawn = set(self._finite) | self._factors | given
        held = []
        if reals - drawn:  # Fit a latent chain to the data before estimating any noise scale.
            locations = {x for unit in sweep.order if isinstance(unit, Real) for x in unit.sites}
            held.append((everything - locations) | drawn)
        if (probs or self._factors - given) and everything - drawn:
            held.append(drawn)
        if given_units:
            held.append(given | set(given_probs))
        return Start(state, held)
