"""Checking a mean-field fit with Gibbs chains that start from its draws.

The chains reuse the fit's closed-form conditionals, so a sweep costs about as much as a step of the
fit. Averaging the conditionals' moments instead of the draws (Rao-Blackwellisation) leaves so
little noise that a few short chains suffice.
"""

from collections.abc import Iterator

import jax
import numpy as np

from ppl.inference.accuracy.comparison import Errors, Moments, compare
from ppl.inference.accuracy.report import Accuracy, verdict_on
from ppl.inference.coordinate.keys import as_key, random_key_data
from ppl.inference.coordinate.sweeps import Position, Sweep, call
from ppl.results.origin import element_name
from ppl.runtime import hosts
from ppl.runtime.placing import place
from ppl.runtime.program import stage
from ppl.structure.conjugacy import Node
from ppl.structure.conjugacy.families import Arrays
from ppl.structure.conjugacy.finite import Finite

_WORK = 2**26  # array entries that all the sweeps may touch, unless that leaves too few sweeps
_FEWEST_CHAINS, _MOST_CHAINS = 6, 48
_FEWEST_SWEEPS, _MOST_SWEEPS = 8, 32
_WARMUP = 0.4  # of each chain
_RARE = 0.01  # is added to an indicator's variance, since short chains miss rare states

BySite = dict[str, tuple[np.ndarray, np.ndarray]]  # means and variances
Qs = dict[str, Arrays]  # each unit's `q`, keyed by its first site


def site_moments(sweep: Sweep, qs: Qs) -> BySite:
    """Return the closed-form moments. For a finite site, these are of its states' indicators."""
    found: BySite = {}
    for unit in sweep.order:
        if unit.sites[0] in qs and not sweep.derived.is_point(unit):
            q = jax.tree.map(np.asarray, qs[unit.sites[0]])
            if isinstance(unit, Finite):
                found |= {x: (p, p * (1 - p) + _RARE) for x, p in unit.probs(q).items()}
            else:
                found |= unit.moments(q)
    return {name: x for name, x in found.items() if name in sweep.derived.original.sites}


def all_qs(sweep: Sweep, position: Position) -> Qs:
    return {x.sites[0]: position.of(x) for x in sweep.order if not sweep.derived.is_point(x)}


@np.errstate(all="ignore")
def check_by_gibbs(sweep: Sweep, position: Position, work: int, seed: int) -> Accuracy:
    """Compare `q` with Gibbs chains. Every latent must have a closed-form conditional.

    `work` is the cost of one sweep, in array entries.
    """
    chains = int(np.clip(np.sqrt(_WORK / work), _FEWEST_CHAINS, _MOST_CHAINS))
    sweeps = int(np.clip(_WORK / work / chains, _FEWEST_SWEEPS, _MOST_SWEEPS))
    warmup = int(_WARMUP * sweeps)
    own = site_moments(sweep, all_qs(sweep, position))
    mean, variance = _flat(own)
    shift, chain_squares, squares, within = np.zeros((4, len(mean)))
    for chain in _chains(sweep, position, chains, sweeps, seed):
        chain_shift = np.zeros(len(mean))
        for step, qs in enumerate(chain):
            if step >= warmup:
                conditional_mean, conditional_variance = _flat(site_moments(sweep, qs))
                chain_shift += (conditional_mean - mean) / (sweeps - warmup)
                squares += (conditional_mean - mean) ** 2
                within += conditional_variance
        shift, chain_squares = shift + chain_shift / chains, chain_squares + chain_shift**2 / chains
    count = chains * (sweeps - warmup)
    between = np.maximum(squares / count - shift**2, 0)
    total = within / count + between
    # When the error is near the tolerance, the autocorrelation time is about two sweeps.
    mean_variance = np.maximum((chain_squares - shift**2) / (chains - 1), 2 * between / count)
    log_sd_error = np.minimum(between / total, 0.5) / np.sqrt(count)
    reference = Moments(mean + shift, np.sqrt(total), np.sqrt(mean_variance), log_sd_error)
    errors = compare(Moments.exact(mean, np.sqrt(finite_or_nan(variance))), reference)
    problem = _describe(sweep, own, errors)
    if hosts.gathered(problem is not None).any() and problem is None:
        problem = "the approximation is far from the posterior in another process's rows."
    return Accuracy.of(errors, problem, chains * sweeps)


def finite_or_nan(moments: np.ndarray) -> np.ndarray:
    """Replace infinite moments with NaN, since no sample can confirm them.

    They arise, for example, in an empty cluster with a vague prior.
    """
    return np.where(np.isfinite(moments), moments, np.nan)


def _flat(moments: BySite) -> list[np.ndarray]:
    pairs = [np.broadcast_arrays(*pair) for pair in moments.values()]
    return [
        np.concatenate([x.ravel() for x in side], dtype=float) for side in zip(*pairs, strict=True)
    ]


def _chains(
    sweep: Sweep, position: Position, chains: int, sweeps: int, seed: int
) -> Iterator[Iterator[Qs]]:
    """For each chain and each sweep, the conditionals from which the nodes were drawn."""
    derived, plan = sweep.derived, sweep.plan
    nodes = [node for node in plan.nodes if not derived.is_point(node)]
    points = {key: position.state[key] for key in derived.points if key in position.state}
    is_own = np.array([node.sites[0] in derived.problem.own_rows for node in nodes])

    def draw(node: Node, key_data: jax.Array, q: Arrays) -> Arrays:
        return node.sample(as_key(key_data), q)

    def start(qs: Qs, key_data: jax.Array) -> Arrays:
        draws = [draw(x, y, qs[x.sites[0]]) for x, y in zip(nodes, key_data, strict=True)]
        return {name: value for part in draws for name, value in part.items()}

    def advance(values: Arrays, key_data: jax.Array) -> tuple[Arrays, Qs]:
        qs = {}
        for node, own in zip(nodes, key_data, strict=True):
            qs[node.sites[0]] = plan.update(node, plan.at(points | values), sweep.message)
            drawn = draw(node, own, qs[node.sites[0]])
            values = values | {name: x.astype(values[name].dtype) for name, x in drawn.items()}
        return values, qs

    # All processes use the same random stream for the shared sites, and their own for their rows.
    streams = (
        np.random.default_rng([seed, 0]),
        np.random.default_rng([seed, 1 + jax.process_index()]),
    )

    def fresh_key_data() -> np.ndarray:
        common, own = (random_key_data(x, len(nodes)) for x in streams)
        return np.where(is_own[:, None], own, common)

    fitted, key_data = all_qs(sweep, position), fresh_key_data()
    first = place(stage(start, fitted, key_data))
    later = place(stage(advance, call(first, fitted, key_data), key_data))

    def chain() -> Iterator[Qs]:
        values = call(first, fitted, fresh_key_data())
        for _ in range(sweeps):
            values, qs = call(later, values, fresh_key_data())
            yield qs

    return (chain() for _ in range(chains))


def _describe(sweep: Sweep, moments: BySite, errors: Errors) -> str | None:
    problem, names = sweep.derived.original, list(moments)
    ends = np.cumsum([0, *(np.broadcast(*pair).size for pair in moments.values())])

    def label(entry: int) -> str:
        number = int(np.searchsorted(ends, entry, side="right")) - 1
        site, entry = problem.sites[names[number]], entry - ends[number]
        element, state = divmod(entry, (ends[number + 1] - ends[number]) // site.size)
        name = element_name(site, problem.plates, element)
        return f"{name} == {int(site.bounds[0]) + state}" if site.finite else name

    return verdict_on(errors, map(slice, ends[:-1], ends[1:]), label).failure
