"""Comparing the modes that the chains are in with those that pilot chains have found.

A pilot is an extra chain from a dispersed start, which runs only in the initial stage of warm-up.
The mass of each mode is estimated from a short run in it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl.inference.mcmc.gibbs.conjugate import ConjugateDraw
from ppl.inference.mcmc.gibbs.masses import Bounds, MassEstimator, ShortRun, short_run
from ppl.inference.mcmc.gibbs.sweeps import State, Sweeper
from ppl.inference.mixtures import Relabeller
from ppl.inference.mixtures.components import Draws
from ppl.inference.mixtures.label_switching import pooled
from ppl.inference.mixtures.relabelling import spread
from ppl.inference.mixtures.separation import separating_site

_PILOTS = 12
# Up to this many elements in all sites, running the pilots costs less than compiling.
_SMALL_MODEL = 20_000
# The sweeps that one pilot takes, and the share of a run's sweeps that all pilots may take.
_PILOT_SWEEPS, _PILOTS_SHARE = 150, 0.25
_LARGEST_STATE = 200_000  # elements; a short run could not keep every draw of a larger state
_PROBE_SWEEPS, _RUN_SWEEPS, _KEPT_DRAWS = 20, 150, 10
_MOST_MODES, _MOST_TRIES = 4, 3
_PARTS = 10  # a short run is cut into this many parts, whose log densities are compared

# Margins between an upper bound of one mode's log mass and a lower bound of another's. A short
# run can understate a mode's width, so a chain is moved only past a further margin for that.
_MATTERS, _NEGLIGIBLE, _PER_DIMENSION = 5.0, 10.0, 0.5


class Comparison(NamedTuple):
    heaviest: int  # the chain or pilot in the mode with the most mass
    negligible: list[int]  # the chains to move there
    modes: list[Draws]  # a few draws of each mode that matters, if there are several


def pilot_count(sweeper: Sweeper, sweeps: int) -> int:
    """The number of pilots that is cheap relative to a run of `sweeps` sweeps in total."""
    is_one_draw = len(sweeper.updates) == 1 and isinstance(sweeper.updates[0], ConjugateDraw)
    if is_one_draw or not 0 < _state_size(sweeper) <= _LARGEST_STATE:
        return 0
    is_small = sum(site.size for site in sweeper.joint.problem.sites.values()) <= _SMALL_MODEL
    return _PILOTS if is_small else min(_PILOTS, int(_PILOTS_SHARE * sweeps / _PILOT_SWEEPS))


def _state_size(sweeper: Sweeper) -> int:
    return sum(sweeper.joint.problem.sites[name].size for name in sweeper.not_summed_out)


def compare_modes(
    sweeper: Sweeper,
    states: list[State],
    log_densities: np.ndarray,
    chains: int,
    rng: np.random.Generator,
) -> Comparison:
    """Estimate the masses of the modes of `states`: `chains` chains, followed by the pilots.

    Their mean `log_densities` only decide whether the estimate is worth its cost. A state from
    which a short run starts is replaced by the end of that run.
    """
    best, problem = int(log_densities.argmax()), sweeper.joint.problem
    dimension = sum(site.size for site in problem.latents.values() if not site.discrete)
    margin = _NEGLIGIBLE + _PER_DIMENSION * dimension
    are_alike = len(states) == chains and log_densities.min() > log_densities[best] - margin
    if are_alike or not 0 < _state_size(sweeper) <= _LARGEST_STATE:
        return Comparison(best, [], [])
    runs = {best: _stationary_run(sweeper, states[best], rng)}
    mode_keys = [_mode_of(sweeper, number, state, runs, rng) for number, state in enumerate(states)]
    for number, run in runs.items():
        states[number] = run.end
    if len(runs) == 1:
        return Comparison(best, [], [])
    estimator = MassEstimator(sweeper)
    bounds: dict[int, Bounds] = {number: estimator.bounds(x, rng) for number, x in runs.items()}
    heaviest = max(bounds, key=lambda number: bounds[number].lower)
    deficits = {number: bounds[heaviest].lower - x.upper for number, x in bounds.items()}
    # A chain is moved only on the evidence of its own short run, not that of a similar chain.
    for chain in range(chains):
        if chain not in runs and deficits[mode_keys[chain]] > margin:
            runs[chain] = _stationary_run(sweeper, states[chain], rng)
            states[chain] = runs[chain].end
            deficits[chain] = bounds[heaviest].lower - estimator.bounds(runs[chain], rng).upper
    negligible = [chain for chain in range(chains) if deficits.get(chain, 0) > margin]
    modes = sorted((x for x in bounds if deficits[x] < _MATTERS), key=lambda x: -bounds[x].lower)
    return Comparison(heaviest, negligible, [_few_draws(runs[x]) for x in modes[:_MOST_MODES]])


def _stationary_run(sweeper: Sweeper, state: State, rng: np.random.Generator) -> ShortRun:
    """Retry a few times for a run that stays in one mode, as only that gives useful bounds."""
    for _ in range(_MOST_TRIES):
        run = short_run(sweeper, state, _RUN_SWEEPS, rng)
        parts, state = run.log_densities.reshape(_PARTS, -1), run.end
        if not np.ptp(parts.mean(1)) > 3 * np.median(parts.std(1)):
            break
    return run


def _mode_of(
    sweeper: Sweeper, number: int, state: State, runs: dict[int, ShortRun], rng: np.random.Generator
) -> int:
    """The key in `runs` of the mode that a state is in. For a new mode, a run is added."""
    if number in runs:
        return number
    probe, relabeller = short_run(sweeper, state, _PROBE_SWEEPS, rng), sweeper.joint.relabeller
    for key, known in runs.items():
        # The log density distinguishes a mode that lies within the range of a far wider one.
        own, other = probe.log_densities, known.log_densities
        is_alike = abs(own.mean() - other.mean()) < 3 * (own.std() + other.std())
        if is_alike and not _differing_site(relabeller, _few_draws(probe), known.draws):
            return key
    runs[number] = _stationary_run(sweeper, probe.end, rng)
    return number


def _few_draws(run: ShortRun) -> Draws:
    later = {name: x[len(x) // 2 :] for name, x in run.draws.items()}
    return spread(later, _KEPT_DRAWS)


def _differing_site(relabeller: Relabeller, draws: Draws, reference: Draws) -> str | None:
    """The site in which two sets of draws lie apart, unless they differ only by labels."""
    if not separating_site(draws, reference):
        return None
    return separating_site(relabeller.align_draws(draws, reference, thorough=False), reference)


def missed_mode(relabeller: Relabeller, modes: Sequence[Draws], chains: Draws) -> str | None:
    """A site in which one of the `modes` differs from all the draws, (chain, draw, ...)."""
    for mode in modes:
        reference = pooled({k: x for k, x in chains.items() if k in mode}, relabeller.problem)
        if site := _differing_site(relabeller, mode, spread(reference, 4000)):
            return site
    return None
