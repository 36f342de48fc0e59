"""Checking a mean-field fit with Gibbs chains that start from its draws.

The chains reuse the fit's closed-form conditionals, so a sweep costs about as much as a step of the
fit. Averaging the conditionals' moments instead of the draws (Rao-Blackwellisation) leaves so
little noise that a few short chains suffice.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ppl.inference.accuracy.comparison import Errors, Moments, compare
from ppl.inference.accuracy.report import Accuracy, describe
from ppl.inference.coordinate.sweeps import Position, Sweep, call
from ppl.results.origin import element_name
from ppl.runtime import hosts
from ppl.runtime.placing import place
from ppl.runtime.program import stage
from ppl.structure.conjugacy.finite import Finite

_WORK = 2**26  # entries that all sweeps may touch, unless they would be too few
_FEWEST_CHAINS, _MOST_CHAINS = 6, 48
_FEWEST_SWEEPS, _MOST_SWEEPS = 8, 32
_WARMUP = 0.4  # of each chain
_RARE = 0.01  # is added to an indicator's variance, since short chains miss rare states

BySite = dict[str, tuple[np.ndarray, np.ndarray]]  # means and variances


def site_moments(sweep: Sweep, qs: dict[str, Any]) -> BySite:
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


def all_qs(sweep: Sweep, position: Position) -> dict[str, Any]:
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
                given_mean, given_variance = _flat(site_moments(sweep, qs))
                chain_shift += (given_mean - mean) / (sweeps - warmup)
                squares += (given_mean - mean) ** 2
                within += given_variance
        shift, chain_squares = shift + chain_shift / chains, chain_squares + chain_shift**2 / chains
    count = chains * (sweeps - warmup)
    between = np.maximum(squares / count - shift**2, 0)
    total = within / count + between
    # When the error is near the tolerance, the autocorrelation time is about two sweeps.
    mean_variance = np.maximum((chain_squares - shift**2) / (chains - 1), 2 * between / count)
    log_sd_error = np.minimum(between / total, 0.5) / np.sqrt(count)
    better = Moments(mean + shift, np.sqrt(total), np.sqrt(mean_variance), log_sd_error)
    errors = compare(Moments.exact(mean, np.sqrt(finite_or_nan(variance))), better)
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
) -> Iterator[Iterator[dict[str, Any]]]:
    """For each chain and each sweep, the conditionals from which the nodes were drawn."""
    derived, plan = sweep.derived, sweep.plan
    nodes = [node for node in plan.nodes if not derived.is_point(node)]
    points = {key: position.state[key] for key in derived.points if key in position.state}
    is_own = np.array([node.sites[0] in derived.problem.own_rows for node in nodes])

    def draw(node: Any, words: Any, q: Any) -> dict[str, Any]:
        return node.sample(jax.random.wrap_key_data(words, impl="threefry2x32"), q)

    def start(qs: dict[str, Any], words: Any) -> dict[str, Any]:
        draws = [draw(x, y, qs[x.sites[0]]) for x, y in zip(nodes, words, strict=True)]
        return {name: value for part in draws for name, value in part.items()}

    def advance(values: dict[str, Any], words: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        qs = {}
        for node, own in zip(nodes, words, strict=True):
            qs[node.sites[0]] = plan.update(node, plan.at(points | values), sweep.message)
            drawn = draw(node, own, qs[node.sites[0]])
            values = values | {name: x.astype(values[name].dtype) for name, x in drawn.items()}
        return values, qs

    # All processes use the same random stream for the shared sites, and their own for their rows.
    streams = (
        np.random.default_rng([seed, 0]),
        np.random.default_rng([seed, 1 + jax.process_index()]),
    )

    def fresh_words() -> np.ndarray:
        common, own = (x.integers(2**32, size=(len(nodes), 2), dtype=np.uint32) for x in streams)
        return np.where(is_own[:, None], own, common)

    fitted, words = all_qs(sweep, position), fresh_words()
    first = place(stage(start, fitted, words))
    later = place(stage(advance, call(first, fitted, words), words))

    def chain() -> Iterator[dict[str, Any]]:
        values = call(first, fitted, fresh_words())
        for _ in range(sweeps):
            values, qs = call(later, values, fresh_words())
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

    faulty = errors.far_off
    spans = [span for span in map(slice, ends[:-1], ends[1:]) if faulty[:, span].any()]
    return describe(errors, faulty, spans, label) if spans else None
