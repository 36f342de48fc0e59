"""Recovering draws, probabilities and pointwise likelihoods for sites that were eliminated.

`draws` maps sites to arrays with a leading axis of draws. The latents in it are conditioned on, and
the model's other latents are summed or integrated out.
"""

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl.errors import InferenceError, StructureError
from ppl.runtime.batching import map_rows
from ppl.runtime.compilation import jit
from ppl.runtime.limits import require_memory
from ppl.runtime.program import Program, stage
from ppl.runtime.types import AnyArray, PyTree
from ppl.runtime.user_code.source import at
from ppl.structure.elimination import Elimination, Given
from ppl.structure.graphs.tables import Factorisation, TableFormula
from ppl.structure.ir.evaluation import Evaluator
from ppl.structure.solve import plan_discrete
from ppl.tracing.problem import Problem, Values


def draw_missing(
    problem: Problem, draws: Values, params: Values | None, seed: int, count: int | None = None
) -> dict[str, np.ndarray]:
    """Draw the other latents from their exact conditional, once for each of the `count` draws."""
    given = _latent_draws(problem, draws)
    elimination = _eliminate_others(problem, given)
    if not elimination.names:
        return {}
    count = len(next(iter(draws.values()))) if count is None else count
    return draw_eliminated(elimination, count, seed, params, values=given)


def draw_eliminated(
    elimination: Elimination, count: int, seed: int, params: Values | None, **rows: Values
) -> dict[str, np.ndarray]:
    """Draw once for each row of `values` or `unconstrained`, which hold the other latents."""
    size = sum(elimination.problem.sites[name].size for name in elimination.names)
    require_memory(
        8 * count * size,
        f"They include site {elimination.names[0]!r}. Take fewer draws, or sum it out in the "
        "model, as dist.Mixture does.",
    )
    words = np.random.default_rng([seed, 1]).integers(2**32, size=(count, 2), dtype=np.uint32)

    def draw(words: jax.Array, row: dict[str, Values]) -> tuple[Values, AnyArray]:
        return elimination.draw(
            jax.random.wrap_key_data(words, impl="threefry2x32"), **_given(params, row)
        )

    drawn, log_partition = _for_each_row(draw, words, rows)
    for position in np.flatnonzero(~np.isfinite(log_partition))[:1]:
        cause = elimination.fault(
            **_given(params, jax.tree.map(operator.itemgetter(position), rows))
        )
        raise InferenceError(
            f"Site {elimination.names[0]!r} has no posterior to draw from. {cause}"
        )
    return drawn


@jit
def _total(program: Program, rows: PyTree) -> PyTree:
    function = program.unpacked()
    shapes = jax.eval_shape(function, jax.tree.map(lambda array: array[0], rows))

    def add(total: PyTree, row: PyTree) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, total, function(row)), None

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), rows)[0]


def average_probs(
    elimination: Elimination, params: Values | None, **rows: Values
) -> dict[str, np.ndarray]:
    """Average the finite sites' exact probabilities over rows, as in `draw_eliminated`.

    This Rao-Blackwellised estimate has less noise than counting draws of the sites themselves
    (Gelfand & Smith, 1990).
    """

    def probs(row: dict[str, Values]) -> dict[str, AnyArray | None]:
        return {name: x.probs for name, x in elimination.moments(**_given(params, row)).items()}

    first = jax.tree.map(operator.itemgetter(0), rows)
    totals = _total(stage(probs, first), rows) if jax.tree.leaves(rows) else probs(first)
    return {name: x / x.sum(-1, keepdims=True) for name, x in jax.device_get(totals).items()}


def log_likelihood(problem: Problem, draws: Values, params: Values | None) -> dict[str, np.ndarray]:
    """For each draw, the log density of each observation given all the other observations."""
    given = _latent_draws(problem, draws)
    terms = left_out_terms(problem, given, params)
    count = len(next(iter(draws.values()))) if draws else 1
    return _for_each_row(lambda _, row: terms(row), np.arange(count), given)


def left_out_terms(
    problem: Problem, given: Collection[str], params: Values | None
) -> Callable[[Values], dict[str, AnyArray]]:
    """Return a traceable function from one draw of the `given` latents to pointwise terms.

    Each term is the log density of an observation given all the others, with the finite latents
    summed out. For a row that has its own latent, this is the mixture density. In a chain it
    conditions on both past and future, as leave-one-out requires.
    """
    elimination = _eliminate_others(problem, given)
    observed = list(problem.of_kind("observe"))
    if elimination.names and not elimination.is_finite:
        raise StructureError(
            f"The pointwise likelihood needs draws of the continuous site {elimination.names[0]!r}."
            + at(problem.sites[elimination.names[0]].line)
        )

    def terms(draw: Values) -> dict[str, AnyArray]:
        values = {**(params or {}), **draw}
        if not elimination.names:
            return {name: x for name, x in problem.log_terms(values).items() if name in observed}
        known = Given(values, {}, {})
        return _left_out(elimination.form(known, observed), known.flatten()[0], observed)

    return terms


def _given(params: Values | None, row: dict[str, Values]) -> dict[str, Any]:
    """The arguments of an `Elimination`'s methods, for one row."""
    values = {**(params or {}), **row.get("values", {})}
    return {"values": values, "unconstrained": row.get("unconstrained"), "jacobian": True}


def _eliminate_others(problem: Problem, given: Collection[str]) -> Elimination:
    """Eliminate all the latents that are not `given`."""
    return Elimination(problem, [name for name in problem.latents if name not in given])


def _latent_draws(problem: Problem, draws: Values) -> dict[str, np.ndarray]:
    return {name: np.asarray(draws[name]) for name in problem.latents if name in draws}


def _for_each_row(function: Callable[..., PyTree], *rows: PyTree) -> PyTree:
    return map_rows(stage(function, *jax.tree.map(lambda array: array[0], rows)), *rows)


def _left_out(form: Factorisation, values: Values, observed: Sequence[str]) -> dict[str, AnyArray]:
    """Average each observation's factor over its cavity: the posterior without that factor."""
    evaluate = Evaluator(values)
    tables = {formula: jnp.asarray(formula.tables(evaluate)) for formula in form.formulas}
    factors = [formula for formula in form.formulas if formula.states]
    floored = {f: _floored(f, tables[f]) for f in factors if f.site in observed}
    plan = plan_discrete(form.graph(values))
    beliefs = jax.grad(
        lambda varied: plan.log_partition(
            [(tables | dict(zip(floored, varied, strict=True)))[f] for f in factors]
        )
    )(list(floored.values()))
    terms = dict(tables)
    for (formula, used), belief in zip(floored.items(), beliefs, strict=True):
        axes = tuple(range(1, used.ndim))
        cavity = jnp.log(belief) - used
        joint = jax.nn.logsumexp(cavity + tables[formula], axes)
        terms[formula] = joint - jax.nn.logsumexp(cavity, axes)
    return {site: _in_site_order(form, site, terms) for site in observed}


def _floored(formula: TableFormula, tables: jax.Array) -> jax.Array:
    """Return one table per row, floored above zero so that the factor can be divided out."""
    tables = jnp.broadcast_to(tables, (len(formula.variables), *tables.shape[1:]))
    top = tables.max(tuple(range(1, tables.ndim)), keepdims=True)
    floor = 0.8 * math.log(jnp.finfo(tables.dtype).tiny)
    return jnp.maximum(tables - jnp.where(jnp.isfinite(top), top, 0), floor)


def _in_site_order(
    form: Factorisation, site: str, terms: Mapping[TableFormula, AnyArray]
) -> AnyArray:
    formulas = [formula for formula in form.formulas if formula.site == site]
    shape = form.program.outputs[site].shape
    if not formulas:
        return np.zeros(shape)
    parts = [jnp.broadcast_to(terms[formula], len(formula.variables)) for formula in formulas]
    order = np.argsort(np.concatenate([np.asarray(formula.elements) for formula in formulas]))
    return jnp.concatenate(parts)[order].reshape(shape)
