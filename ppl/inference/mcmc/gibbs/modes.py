"""Comparing the modes that the chains are in with those that scouts have found.

A scout is an extra chain from a dispersed start, which runs only in the first stage of warm-up. A
visit is a short run that estimates the mass of one mode.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl.inference.mcmc.gibbs.conjugate import ConjugateDraw
from ppl.inference.mcmc.gibbs.masses import Bounds, Scales, Visit, visit
from ppl.inference.mcmc.gibbs.sweeps import State, Sweeper
from ppl.inference.mixtures import Relabeller
from ppl.inference.mixtures.components import Draws
from ppl.inference.mixtures.label_switching import pooled
from ppl.inference.mixtures.relabelling import spread
from ppl.inference.mixtures.separation import separating_site

_SCOUTS = 12
# Up to this many elements in all sites, running the scouts costs less than compiling.
_SMALL_MODEL = 20_000
# The sweeps that one scout takes, and the share of a run's sweeps that all scouts may take.
_SCOUT_SWEEPS, _SCOUTS_SHARE = 150, 0.25
_LARGEST_STATE = 200_000  # the largest state, in elements, for which a visit can keep every draw
_GLANCE, _VISIT, _KEPT_DRAWS = 20, 150, 10
_MOST_RIVALS, _MOST_TRIES = 4, 3
_PARTS = 10  # a visit is cut into this many parts, whose log densities are compared

# Margins between an upper bound of one mode's log mass and a lower bound of another's. A short
# visit can understate a mode's width, so a chain is moved only past a further margin for that.
_MATTERS, _NEGLIGIBLE, _PER_DIMENSION = 5.0, 10.0, 0.5


class Comparison(NamedTuple):
    heaviest: int  # the chain or scout in the mode with the most mass
    negligible: list[int]  # the chains to move there
    rivals: list[Draws]  # a few draws of other modes that matter


def scout_count(sweeper: Sweeper, sweeps: int) -> int:
    """The number of scouts that is cheap relative to a run of `sweeps` sweeps in total."""
    is_one_draw = len(sweeper.updates) == 1 and isinstance(sweeper.updates[0], ConjugateDraw)
    if is_one_draw or not 0 < _state_size(sweeper) <= _LARGEST_STATE:
        return 0
    is_small = sum(site.size for site in sweeper.joint.problem.sites.values()) <= _SMALL_MODEL
    return _SCOUTS if is_small else min(_SCOUTS, int(_SCOUTS_SHARE * sweeps / _SCOUT_SWEEPS))


def _state_size(sweeper: Sweeper) -> int:
    return sum(sweeper.joint.problem.sites[name].size for name in sweeper.not_summed_out)


def compare_modes(
    sweeper: Sweeper,
    states: list[State],
    levels: np.ndarray,
    chains: int,
    rng: np.random.Generator,
) -> Comparison:
    """Estimate the masses of the modes of `states`: `chains` chains, followed by the scouts.

    `levels` are their mean log densities, which only decide whether the estimate is worth its cost.
    A state from which a visit starts is replaced by the end of that visit.
    """
    best, problem = int(levels.argmax()), sweeper.joint.problem
    dimension = sum(site.size for site in problem.latents.values() if not site.discrete)
    margin = _NEGLIGIBLE + _PER_DIMENSION * dimension
    is_level = len(states) == chains and levels.min() > levels[best] - margin
    if is_level or not 0 < _state_size(sweeper) <= _LARGEST_STATE:
        return Comparison(best, [], [])
    visits = {best: _settled_visit(sweeper, states[best], rng)}
    homes = [_home(sweeper, number, state, visits, rng) for number, state in enumerate(states)]
    for number, seen in visits.items():
        states[number] = seen.end
    if len(visits) == 1:
        return Comparison(best, [], [])
    scales = Scales(sweeper)
    bounds: dict[int, Bounds] = {number: scales.bounds(x, rng) for number, x in visits.items()}
    heaviest = max(bounds, key=lambda number: bounds[number].lower)
    deficits = {number: bounds[heaviest].lower - x.upper for number, x in bounds.items()}
    # A chain is moved only on the evidence of its own visit, not that of a similar chain.
    for chain in range(chains):
        if chain not in visits and deficits[homes[chain]] > margin:
            visits[chain] = _settled_visit(sweeper, states[chain], rng)
            states[chain] = visits[chain].end
            deficits[chain] = bounds[heaviest].lower - scales.bounds(visits[chain], rng).upper
    negligible = [chain for chain in range(chains) if deficits.get(chain, 0) > margin]
    rivals = sorted((x for x in bounds if deficits[x] < _MATTERS), key=lambda x: -bounds[x].lower)
    return Comparison(heaviest, negligible, [_few(visits[x]) for x in rivals[:_MOST_RIVALS]])


def _settled_visit(sweeper: Sweeper, state: State, rng: np.random.Generator) -> Visit:
    """Retry a few times for a visit that stays in one mode, as only that gives useful bounds."""
    for _ in range(_MOST_TRIES):
        seen = visit(sweeper, state, _VISIT, rng)
        parts, state = seen.log_densities.reshape(_PARTS, -1), seen.end
        if not np.ptp(parts.mean(1)) > 3 * np.median(parts.std(1)):
            break
    return seen


def _home(
    sweeper: Sweeper, number: int, state: State, visits: dict[int, Visit], rng: np.random.Generator
) -> int:
    """The number of the visit whose mode a state is in. For a new mode, a visit is added."""
    if number in visits:
        return number
    glance = visit(sweeper, state, _GLANCE, rng)
    for home, known in visits.items():
        # The log density distinguishes a mode that lies within the range of a far wider one.
        is_level = abs(glance.log_densities.mean() - known.log_densities.mean()) < 3 * (
            glance.log_densities.std() + known.log_densities.std()
        )
        if is_level and not _differing_site(sweeper.joint.relabeller, _few(glance), known.draws):
            return home
    visits[number] = _settled_visit(sweeper, glance.end, rng)
    return number


def _few(visit: Visit) -> Draws:
    later = {name: x[len(x) // 2 :] for name, x in visit.draws.items()}
    return spread(later, _KEPT_DRAWS)


def _differing_site(relabeller: Relabeller, draws: Draws, reference: Draws) -> str | None:
    """The site in which two sets of draws lie apart, unless they differ only by labels."""
    if not separating_site(draws, reference):
        return None
    return separating_site(relabeller.align_draws(draws, reference, thorough=False), reference)


def missed_mode(relabeller: Relabeller, rivals: Sequence[Draws], chains: Draws) -> str | None:
    """A site in which one of the `rivals` differs from all the draws, (chain, draw, ...)."""
    for rival in rivals:
        reference = pooled({k: x for k, x in chains.items() if k in rival}, relabeller.problem)
        if site := _differing_site(relabeller, rival, spread(reference, 4000)):
            return site
    return None
