"""The importance weights of a factorised posterior, which give its ELBO and its Pareto k-hat."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from ppl.effects.recording import total
from ppl.inference.coordinate.derived import Derived
from ppl.inference.coordinate.sweeps import Position
from ppl.inference.core.pareto_k import judge, weigher
from ppl.structure.conjugacy.derivation import nested

_TERMS_A_PARAMETER = 8  # the cost of drawing for one parameter of q, in model terms
_ELBO_TERMS, _FEWEST_DRAWS, _MOST_DRAWS = 2**23, 64, 4096
_MARGIN = 3  # standard errors


def keys(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.integers(2**32, size=(count, 2), dtype=np.uint32)


def log_weight_of(derived: Derived, position: Position) -> Callable[[Any], Any]:
    """A function from a key to log p - log q at a joint draw, mixtures' assignments included."""
    position = jax.tree.map(np.asarray, position)
    points = nested(position.state, derived.params)
    fixed = {name: points[name] for name in (*derived.params, *derived.estimated)}
    qs = {unit: position.of(unit) for unit in derived.units if not derived.is_point(unit)}
    left_out = () if derived.priors else derived.estimated

    def log_weight(words: Any) -> Any:
        own_keys = jax.random.split(jax.random.wrap_key_data(words, impl="threefry2x32"), len(qs))
        values = dict(fixed)
        for key, (unit, q) in zip(own_keys, qs.items(), strict=True):
            values |= unit.sample(key, q)
        log_q = sum(unit.log_density(values, q) for unit, q in qs.items())
        terms = derived.problem.log_terms(values)
        return total({name: x for name, x in terms.items() if name not in left_out}) - log_q

    return log_weight


def lower_bound(derived: Derived, position: Position, objective: float, seed: int) -> float:
    """Return the ELBO, given the `objective` that the run has maximized.

    An objective that was optimised on fixed draws is biased upwards. The ELBO is then estimated
    from fresh draws, and lowered by three standard errors so that it remains a bound.
    """
    if all(rule.is_grid for rule in derived.rules.values()):
        return objective
    terms = sum(site.size for site in derived.problem.sites.values())
    count = int(np.clip(_ELBO_TERMS // terms, _FEWEST_DRAWS, _MOST_DRAWS))
    log_weights = weigher(log_weight_of(derived, position), keys, seed)(count).astype(float)
    if not np.isfinite(log_weights).all():
        return -np.inf
    return float(log_weights.mean() - _MARGIN * log_weights.std(ddof=1) / np.sqrt(count))


def verdict(derived: Derived, position: Any, seed: int, is_exact: bool) -> Mapping[str, Any]:
    qs = [position.of(unit) for unit in derived.units if not derived.is_point(unit)]
    if is_exact or not qs:  # all the weights agree
        return {"pareto_k": 0.0} if qs else {}
    cost = _TERMS_A_PARAMETER * sum(map(np.size, jax.tree.leaves(qs)))
    return judge(derived.problem, log_weight_of(derived, position), keys, seed, cost=cost)
