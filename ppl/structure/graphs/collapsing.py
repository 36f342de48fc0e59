"""Extracting sufficient statistics from factor tables, for collapsing conjugate sites.

Dirichlet and Normal-Wishart sites can be collapsed (integrated out). That requires each table to
depend on a Dirichlet site only through terms `weight * log(site[cell])`, and on the mean and
precision of a Gaussian component only through the density of one point. The extracted terms are
checked numerically against the tables.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl.errors import StructureError
from ppl.runtime.program import stage
from ppl.structure.graphs.tables import TableFormula, entries_at
from ppl.structure.ir import expressions as ex
from ppl.structure.ir.evaluation import Evaluator, Labelled, combine
from ppl.structure.ir.expressions import Expression, Index
from ppl.structure.ir.lowering import opened
from ppl.structure.ir.program import Values
from ppl.structure.ir.terms import Expand, split


class NotCollapsible(StructureError):
    """A site cannot be collapsed. The message completes the sentence "the terms of site ..."."""


class CountTerms(NamedTuple):
    """Row i adds `weights[i] * log(site[starts[i] + slopes @ state[variables[i]]])`."""

    variables: np.ndarray  # (rows, arity)
    starts: np.ndarray  # (rows, axes of the site)
    slopes: np.ndarray  # (axes of the site, arity)
    weights: np.ndarray

    def cells(self, states: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple((self.starts + states[self.variables] @ self.slopes.T).T)


def count_terms(formula: TableFormula, name: str, values: Values) -> list[CountTerms]:
    """Find the count terms through which a batch of factors depends on the simplex `name`.

    `values` is an arbitrary valid point, at which the terms are extracted and checked.
    """
    found = []
    for own, term in split(opened(formula.expression, frozenset([name])), Expand.CONSTANT_FACTORS):
        # Skip reads that are summed over inside the term. They can only form the simplex's total,
        # which is 1.
        for read in (x for x in ex.in_order(term.variables) if x.free <= term.free):
            if term.sites != {name}:
                raise NotCollapsible(f"join it with {min(term.sites - {name})!r}")
            found.append(_counts(formula, own, term, read, values))
    uniform = {**values, name: np.full_like(values[name], 1 / values[name].shape[-1])}
    logs = np.log(values[name] / uniform[name])
    derived = [lambda state, x=x: x.weights @ logs[x.cells(state)] for x in found]
    _verify(formula, values, uniform, derived, "are not counts times its logarithm")
    return [terms for terms in found if len(terms.weights)]


def _counts(
    formula: TableFormula, own: Sequence[Index], term: Expression, read: ex.Variable, values: Values
) -> CountTerms:
    def term_at(value: float) -> Labelled:
        return Evaluator(values, {read: Labelled(np.asarray(value, read.dtype))})(term)

    # The weight is the coefficient of log(read) in the term. Taking a difference removes the term's
    # share of a normalising constant.
    weight = combine(
        lambda a, b: _snap_to_integers((a - b) / math.log(0.5)), term_at(0.5), term_at(1.0)
    )
    rows, states, static = (*formula.rows, *own), formula.states, Evaluator({})
    shape = [index.size for index in rows]
    weights = weight.aligned([*rows, *states])
    first = (..., *[0] * len(states))
    if not (weights >= 0).all() or np.ptp(weights, tuple(range(len(rows), weights.ndim))).any():
        raise NotCollapsible("give it counts that are negative, or that vary with the finite sites")
    starts, slopes = [], []
    for argument in read.arguments:
        places = static(argument).aligned([*rows, *states])
        starts.append(np.broadcast_to(places[first], shape).ravel())
        slopes.append(
            _index_coefficients(
                places - places[first].reshape(*places[first].shape, *[1] * len(states)),
                len(states),
            )
        )
    weights = np.broadcast_to(weights[first], shape).ravel()
    kept = np.flatnonzero(weights)
    variables = formula.variables[kept // math.prod(index.size for index in own)]
    return CountTerms(variables, np.stack(starts, -1)[kept], np.array(slopes), weights[kept])


def _snap_to_integers(numbers: np.ndarray) -> np.ndarray:
    """Round the numbers that are within rounding error of an integer."""
    whole = np.round(numbers)
    return np.where(np.abs(numbers - whole) < _tolerance(numbers) * (1 + whole), whole, numbers)


def _tolerance(numbers: np.ndarray) -> float:
    return float(np.finfo(numbers.dtype).eps ** 0.5)


def _index_coefficients(steps: np.ndarray, arity: int) -> list[int]:
    """Return the coefficients of an index that must be linear in the states on the last axes."""
    table = steps.reshape(-1, *steps.shape[-arity:])[0]
    slopes = [
        int(np.moveaxis(table, axis, -1).flat[min(1, table.shape[axis] - 1)])
        for axis in range(arity)
    ]
    if (steps != np.tensordot(slopes, np.indices(table.shape), 1)).any():
        raise NotCollapsible(
            "pick its elements through a table, and not by the finite sites' values"
        )
    return slopes


def gaussian_points(
    formula: TableFormula, mean: str, values: Values
) -> tuple[jax.Array, jax.Array]:
    """Return each factor's data point and weight, assuming a K-component Gaussian mixture.

    `values` must give every component a zero mean and the identity matrix. This can be traced.
    """
    first = ex.substitute(formula.expression, {formula.states[0]: ex.literal(0)})
    zero = jnp.zeros_like(values[mean])

    def terms(means: jax.Array) -> jax.Array:
        return Evaluator({**values, mean: means})(first).expanded(formula.rows).ravel()

    differential = jax.linearize(terms, zero)[1]
    units = np.broadcast_to(
        np.eye(zero.shape[1], dtype=zero.dtype)[:, None], (zero.shape[1], *zero.shape)
    )
    curvature = jax.jvp(lambda at: jax.jvp(terms, (at,), (units[0],))[1], (zero,), (units[0],))[1]
    return jnp.stack([differential(unit) for unit in units], -1), -curvature


def check_gaussian(
    formula: TableFormula, mean: str, matrix: str, precisions: np.ndarray, values: Values
) -> None:
    """Raise `NotCollapsible` unless `gaussian_points` reproduces the tables at `values`.

    `precisions` holds the components' precision matrices at those values.
    """
    if [state.size for state in formula.states] != [*values[mean].shape[:-1]]:
        raise NotCollapsible("do not pick one component by one finite variable")
    plain = {**values, **neutral_gaussians(values, mean, matrix)}
    points, weights = stage(lambda: gaussian_points(formula, mean, plain)).on_host()
    if not np.isin(_snap_to_integers(weights), (0, 1)).all():
        raise NotCollapsible("are not each the density of one whole point in a component")
    log_dets = np.linalg.slogdet(precisions)[1]

    def derived(state: np.ndarray) -> Iterator[float]:
        for k, (centre, precision) in enumerate(zip(values[mean], precisions, strict=True)):
            own = points[(state[formula.variables[:, 0]] == k) & (weights > 0.5)]
            squares = ((own - centre) @ precision * (own - centre)).sum() - (own**2).sum()
            yield (len(own) * log_dets[k] - squares) / 2

    _verify(formula, values, plain, [lambda state: sum(derived(state))], "are not Gaussian in it")


def neutral_gaussians(values: Values, mean: str, matrix: str) -> dict[str, np.ndarray]:
    """Return zero means and identity matrices, so that no component is favoured."""
    shape, dtype = values[matrix].shape, values[matrix].dtype
    unit = np.broadcast_to(np.eye(shape[-1], dtype=dtype), shape)
    return {mean: np.zeros(values[mean].shape, dtype), matrix: unit}


def _verify(
    formula: TableFormula,
    new: Values,
    old: Values,
    derived: Sequence[Callable[[np.ndarray], float]],
    reason: str,
) -> None:
    """Check at a few random states that the `derived` functions sum to the tables' change.

    The change is from the values `old` to `new`. `reason` is the message to raise on a mismatch.
    """
    tables = [formula.tables(Evaluator(values)) for values in (new, old)]
    rng, state = np.random.default_rng(0), np.zeros(formula.variables.max() + 1, int)
    for _ in range(3):
        for column, index in zip(formula.variables.T, formula.states, strict=True):
            state[column] = rng.integers(index.size, size=len(column))
        after, before = (entries_at(formula, table, state) for table in tables)
        if not np.isfinite(before).all():
            raise NotCollapsible("rule some states out")
        error = (after - before).sum() - sum(part(state) for part in derived)
        size = 1 + np.linalg.norm(after) + np.linalg.norm(before)
        if not abs(error) <= _tolerance(after) * size:
            raise NotCollapsible(reason)
