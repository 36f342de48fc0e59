"""Label switching in mixtures: aligning labels across chains, and diagnosing what remains."""

import itertools
from collections.abc import Iterator

import numpy as np

from ppl.inference.mixtures.components import Draws, swap
from ppl.inference.mixtures.relabelling import Mixture, Relabeller, spread
from ppl.inference.mixtures.separation import separating_site
from ppl.results import diagnostics
from ppl.runtime.batching import map_rows_on_host
from ppl.runtime.jaxpr.blocks import trace_block
from ppl.tracing.problem import Problem

_LARGEST_RHAT = 1.05  # chains disagree if R-hat is above this
_MOST_SORTED = 1000  # elements of a site
_IMPORTANCE_DRAWS, _COMPARED_DRAWS = 20, 1000
# A labelling matters if its mass, relative to the sampled one, is above this.
_LEAST_LOG_MASS = np.log(1e-3)
_NEGLIGIBLE_LOG_WEIGHT = -100.0  # if the first log weight is below this, no further draws are tried
_WIDEST_SWAPPED = 2**22  # entries of an array in the log joint, which a swap evaluates twice
_MOST_PAIRED = 12  # with up to this many components, every pair is tried in a swap


def aligned(relabeller: Relabeller, chains: Draws) -> tuple[dict[str, np.ndarray], tuple[int, ...]]:
    """Relabel whole chains to match the first. Returns the draws and the chains that changed."""
    problem, result, changed = relabeller.problem, dict(chains), []
    count, length = chains[next(iter(problem.latents))].shape[:2]
    for chain in range(1, count) if length > 1 else ():
        first, own = ({k: chains[k][number] for k in problem.latents} for number in (0, chain))
        if (draws := relabeller.align_draws(own, first)) is own:
            continue
        for name, array in _with_deterministics(problem, draws, length).items():
            if array is not own.get(name):
                result[name] = result[name].copy() if result[name] is chains[name] else result[name]
                result[name][chain] = array
        changed.append(chain)
    return result, tuple(changed)


def _with_deterministics(problem: Problem, draws: Draws, length: int) -> Draws:
    def recorded(values: Draws, _: np.ndarray) -> Draws:
        run = problem.trace(values)
        return {name: run[name].value for name in problem.of_kind("deterministic")}

    if not problem.of_kind("deterministic"):
        return draws
    return {**draws, **map_rows_on_host(recorded, draws, np.arange(length))}


def pooled(chains: Draws, problem: Problem) -> Draws:
    """The draws of the latents in `chains`, with the chains one after another."""
    latents = {name: x for name, x in chains.items() if name in problem.latents}
    return {k: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for k, x in latents.items()}


def switched_site(relabeller: Relabeller, chains: Draws) -> tuple[Mixture, str] | None:
    """A site of a mixture on which the chains agree far better once its components are sorted."""
    shape, draws = next(iter(chains.values())).shape[:2], pooled(chains, relabeller.problem)
    small = {name: x for name, x in draws.items() if x[0].size <= _MOST_SORTED}
    for mixture in relabeller.mixtures:
        for name, coordinates in mixture.components.coordinates(small).items():
            values = coordinates.reshape(*shape, *coordinates.shape[1:])
            before, after = (
                np.nan_to_num(diagnostics.convergence(x).rhat).max(0)
                for x in (values, np.sort(values, 2))
            )
            if ((before > _LARGEST_RHAT) & (after - 1 < (before - 1) / 3)).any():
                return mixture, name
    return None


def missed_labelling(relabeller: Relabeller, chains: Draws) -> tuple[Mixture, str] | None:
    """Find a labelling that has real mass but no draws, and return a site in which it differs.

    Its mass is estimated by importance sampling, from the draws with two components swapped.
    """
    for found in relabeller.mixtures:
        draws = spread(pooled(chains, relabeller.problem), _COMPARED_DRAWS)
        few, components = spread(draws, _IMPORTANCE_DRAWS), found.components
        mixture = relabeller.rechecked(found, few)
        for order in _unequal_swaps(mixture):
            if _log_mass(relabeller, mixture, few, order) < _LEAST_LOG_MASS:
                continue
            if site := separating_site(components.permuted(few, order), draws):
                return mixture, site
    return None


def is_swappable(problem: Problem, mixture: Mixture) -> bool:
    """Whether a Gibbs sweep should swap the components. It leaves exchangeable ones in place."""
    count = mixture.components.count
    if len(set(mixture.kinds)) < count or not mixture.components.allows(np.roll(range(count), 1)):
        return False
    traced = trace_block(problem.log_terms, problem.probe_values())[0]
    return max(map(traced.size, range(len(traced.types)))) <= _WIDEST_SWAPPED


def _log_mass(relabeller: Relabeller, mixture: Mixture, draws: Draws, order: np.ndarray) -> float:
    """The log mass of the mode with components in `order`, relative to the sampled mode."""
    # If the likelihood is symmetric in the components, only the far cheaper priors are needed.
    sites = relabeller.problem.of_kind("sample", "factor") if mixture.is_alike_in_data else None
    changes = relabeller.log_weights(mixture.components, draws, order, sites)
    if not (first := next(changes)) > _NEGLIGIBLE_LOG_WEIGHT:
        return -np.inf
    weights = [first, *changes]
    return float(np.logaddexp.reduce(weights) - np.log(len(weights)))


def _unequal_swaps(mixture: Mixture) -> Iterator[np.ndarray]:
    """Swaps of two components that are not exchangeable: if there are many, of neighbours only."""
    count = mixture.components.count
    numbers = range(count)
    pairs = (
        itertools.combinations(numbers, 2) if count <= _MOST_PAIRED else itertools.pairwise(numbers)
    )
    orders = (swap(count, i, j) for i, j in pairs if mixture.kinds[i] != mixture.kinds[j])
    return filter(mixture.components.allows, orders)
