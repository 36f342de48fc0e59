"""Derives a factor graph from a log joint, by enumerating its finite variables.

In each term, a read `z[i]` is replaced with a new index over the states of that variable. The
term, evaluated over those indices, is then a batch of log tables.
"""

import contextlib
import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jax import lax

from ppl.errors import StructureError
from ppl.numerics.backend import namespace
from ppl.runtime.types import AnyArray
from ppl.runtime.user_code.source import Line
from ppl.structure.dependence import scopes
from ppl.structure.graphs.graph import FactorBatch, FactorGraph, Numbers
from ppl.structure.graphs.verification import Parts, lay_out, too_large, verify, verify_uniform
from ppl.structure.ir import expressions as ex
from ppl.structure.ir.derivatives import sparsity
from ppl.structure.ir.evaluation import Evaluator
from ppl.structure.ir.expressions import Expression, Index, Variable
from ppl.structure.ir.lowering import Lowering
from ppl.structure.ir.program import LogTerms, Program, Values, blame, trace_program
from ppl.structure.ir.repeats import Distinct, distinct_rows
from ppl.structure.ir.terms import Expand, Term, split

MOST_ENTRIES = 2**29  # in the tables of one batch
_CHECKS = 2  # random states at which the tables are compared with the log joint
_MANY_VARIABLES = 2**16  # With this many variables, one random state is check enough.


@dataclass(frozen=True, eq=False)
class TableFormula:
    """A batch of factors whose tables are still an expression in the `rows` and `states`.

    `elements` gives each row's flat position in its site's log density. It is None unless each row
    corresponds to exactly one element.
    """

    site: str
    variables: np.ndarray
    expression: Expression
    rows: tuple[Index, ...]
    states: tuple[Index, ...]
    elements: np.ndarray | None

    @functools.cached_property
    def _distinct(self) -> Distinct | None:
        has_one_axis = len(self.rows) == 1 and self.states and not self.expression.is_static
        return distinct_rows(self.expression, self.rows[0]) if has_one_axis else None

    def tables(self, evaluate: Evaluator) -> Numbers:
        """Return a log table for each row, or a single one if all the rows share it."""
        if (distinct := self._distinct) is not None:
            return evaluate(distinct.expression).expanded((distinct.rows, *self.states))[
                distinct.labels
            ]
        result = evaluate(self.expression)
        is_shared = set(self.rows).isdisjoint(result.indices)
        tables = result.expanded(self.states if is_shared else self.rows + self.states)
        return tables.reshape(-1, *(state.size for state in self.states))


class Factorisation:
    """A log joint as a factor graph on its finite sites, for any values of its other sites.

    `log_terms` maps the sites' values to the log density of each, as an array. `values` holds a
    valid value of every site, and `states` the values that each finite site can take. The sites
    in `pointwise` keep one factor for each element of their log density. `lines` says where the
    sites were declared, for messages.

    >>> import jax.numpy as jnp
    >>> def log_terms(v):
    ...     return {"agree": v["strength"] * (v["z"][1:] == v["z"][:-1])}
    >>> values = {"z": np.zeros(4, int), "strength": 1.0}
    >>> graph = Factorisation(log_terms, values, {"z": range(2)}).graph({"strength": 2.0})
    >>> graph.batches[0].variables.tolist(), graph.batches[0].log_tables.tolist()
    ([[1, 0], [2, 1], [3, 2]], [[[2.0, 0.0], [0.0, 2.0]]])
    """

    def __init__(
        self,
        log_terms: LogTerms,
        values: Values,
        states: Mapping[str, range],
        *,
        pointwise: Collection[str] = (),
        lines: Mapping[str, Line] | None = None,
    ) -> None:
        self.program: Program = trace_program(log_terms, values, states)
        self.states, self._pointwise, self._lines = states, pointwise, lines or {}
        for name, span in states.items():
            if len(span) > scopes.MOST_STATES:
                raise StructureError(
                    f"Site {name!r} has {len(span):,} states, and at most {scopes.MOST_STATES:,} "
                    "can be summed out. Give mcmc.MetropolisHastings a proposal."
                )
        self.sites = lay_out(self.program, {name: span.start for name, span in states.items()})
        sizes = [layout.size for layout in self.sites.values()]
        self.cardinalities = np.repeat([len(states[name]) for name in self.sites], sizes).astype(
            int
        )
        self.formulas = self._checked_formulas(values)

    def graph(self, values: Values) -> FactorGraph:
        """Return the graph given the other sites, in NumPy unless it depends on JAX arrays."""
        evaluate = Evaluator(values)
        batches, constant = [], 0.0
        for formula in self.formulas:
            tables = formula.tables(evaluate)
            if formula.states:
                child = self._child(formula, tables)
                batches.append(FactorBatch(formula.variables, tables, formula.site, child))
            else:
                constant = constant + tables.sum() * (len(formula.variables) // len(tables))
        return FactorGraph(self.cardinalities, tuple(batches), constant, self.sites)

    def _child(self, formula: TableFormula, tables: AnyArray) -> int | None:
        """Return the column of the site's own variable if the tables sum to one over it."""
        if (
            formula.site not in self.sites
            or formula.elements is None
            or namespace(tables) is not np
        ):
            return None
        layout, variables = self.sites[formula.site], formula.variables
        is_own = variables == layout.start + formula.elements[:, None]
        if self.program.outputs[formula.site].shape != layout.shape or not is_own.all(0).any():
            return None
        column = int(is_own.all(0).argmax())
        with np.errstate(all="ignore"):
            error = np.abs(np.exp(tables).sum(1 + column) - 1).max()
        return column if error < 1000 * np.finfo(tables.dtype).eps else None

    def _formulas(self, attempts: Sequence[Expand]) -> Iterator[TableFormula]:
        lowering = Lowering(self.program.tracked, self.states)
        for site, array in self.program.outputs.items():
            if array.size:
                position = ex.new_indices(array.shape)
                axes = tuple(index for index in position if isinstance(index, Index))
                yield from self._factors(
                    site, Term(axes, lowering.element(array, position)), attempts
                )

    def _factors(self, site: str, whole: Term, attempts: Sequence[Expand]) -> list[TableFormula]:
        """Split a site's log density with the first of `attempts` that leaves no term too wide."""
        parts = [Term((), whole.expression)]
        if site not in self._pointwise:
            parts = split(whole.expression, attempts[0])
        is_whole = len(parts) == 1 and not parts[0].indices
        formulas: list[TableFormula] = []
        for indices, expression in parts:
            try:
                formulas += self._enumerate(
                    site, Term(whole.indices + indices, expression), is_whole
                )
            except scopes.TooWide as error:
                if len(attempts) > 1:
                    with contextlib.suppress(StructureError):  # the first error is more informative
                        return self._factors(site, whole, attempts[1:])
                raise _too_wide(site, expression, error, self._lines.get(site)) from None
        return formulas

    def _enumerate(self, site: str, term: Term, is_whole: bool) -> Iterator[TableFormula]:
        keep_rows = site in self._pointwise
        static = Evaluator({})
        ids = scopes.read_ids(term.expression, term.indices, self.sites, static)
        # Rows that read the same variables are added up, and need no table each.
        varied = {index for labelled in ids.values() for index in labelled.indices}
        rows = tuple(index for index in term.indices if keep_rows or index in varied)
        has_elements = is_whole and rows == term.indices
        for scope in scopes.find_scopes(ids, rows, self.cardinalities):
            states = tuple(Index(int(size)) for size in self.cardinalities[scope.variables[0]])
            labels, replacements = _some_rows(rows, scope.rows)
            for read, slots in scope.slots.items():
                own = scopes.own_indices(ids[read], rows)
                replacements[read] = self._value(read, slots, labels, own, states)
            expression = ex.substitute(term.expression, replacements)
            is_masked = any((slots < 0).any() for slots in scope.slots.values())
            if is_masked and not keep_rows and not static(sparsity(expression)).values.any():
                continue
            expression = ex.sum_over([i for i in term.indices if i not in rows], expression)
            entries = math.prod(index.size for index in expression.free | set(states))
            if entries > MOST_ENTRIES:
                raise StructureError(
                    f"The tables of site {site!r} would hold {entries:,} numbers, and the limit "
                    f"is {MOST_ENTRIES:,}. Use fewer rows or states at once."
                )
            elements = scope.rows if has_elements else None
            yield TableFormula(site, scope.variables, expression, labels, states, elements)

    def _value(
        self,
        read: Variable,
        slots: np.ndarray,
        rows: Sequence[Index],
        own: Sequence[Index],
        states: Sequence[Index],
    ) -> Expression:
        """Express a read's value in terms of the state indices of its factor's variables."""
        lowest, used = self.states[read.site].start, np.unique(slots[slots >= 0])
        if not used.size:
            return ex.literal(lowest, read.dtype)
        state: Expression = states[used[0]]
        if used.size > 1:
            choice = np.searchsorted(used, slots).astype(ex.INDEX)
            if (choice == choice[0]).all():
                choice, rows = choice[0], ()
            position = [*rows, *own]
            which = ex.lookup(choice.reshape([index.size for index in position]), position)
            state = ex.select(which, [states[slot] for slot in used])
        return ex.cast(ex.apply(lax.add, state, lowest), read.dtype)

    def _checked_formulas(self, values: Values) -> list[TableFormula]:
        """Split terms as finely as possible, and check the tables against the log joint.

        A coarser split is used if the fine one gives NaN or +inf.
        """
        formulas = list(self._formulas([Expand.SINGLE_FACTORS, Expand.PRODUCTS_OF_SUMS]))
        given = {name: np.asarray(values[name]) for name in self.program.given}
        tables = _all_tables(formulas, given)
        if not all((table < np.inf).all() for table in tables):
            with contextlib.suppress(StructureError):
                formulas = list(self._formulas([Expand.CONSTANT_FACTORS]))
                tables = _all_tables(formulas, given)

        def at(state: np.ndarray) -> tuple[Values, Parts]:
            derived: dict[str, list[np.ndarray]] = {}
            for formula, table in zip(formulas, tables, strict=True):
                derived.setdefault(formula.site, []).append(entries_at(formula, table, state))
            point = {name: site.take(state) + site.lowest for name, site in self.sites.items()}
            return given | point, derived

        rng, large = np.random.default_rng(0), too_large(self.program)
        for _ in range(_CHECKS if len(self.cardinalities) < _MANY_VARIABLES else 1):
            verify(self.program, *at(rng.integers(self.cardinalities)), skip=large)
            if large:
                uniform = (rng.random() * self.cardinalities).astype(int)
                verify_uniform(self.program, *at(uniform), large)
        return formulas


def _all_tables(formulas: Sequence[TableFormula], values: Values) -> list[np.ndarray]:
    evaluate = Evaluator(values)
    return [formula.tables(evaluate) for formula in formulas]


def entries_at(formula: TableFormula, tables: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Each factor's log value where the variables are in `state`."""
    rows = np.arange(len(formula.variables)) % len(tables)
    return tables[(rows, *state[formula.variables].T)]


def _some_rows(
    rows: tuple[Index, ...], members: np.ndarray
) -> tuple[tuple[Index, ...], dict[Expression, Expression]]:
    """Return indices that run over the rows in `members`, and the old indices in their terms."""
    shape = [index.size for index in rows]
    if len(members) == math.prod(shape):
        return rows, {}
    member = Index(len(members))
    position = zip(rows, np.unravel_index(members, shape), strict=True)
    return (member,), {old: ex.lookup(new.astype(ex.INDEX), [member]) for old, new in position}


def _too_wide(
    site: str, expression: Expression, error: scopes.TooWide, line: Line
) -> StructureError:
    read = error.read
    joins = [
        node
        for node in ex.walk(expression)
        if node.origin and read in node.variables and not read.free <= node.free
    ]
    origin = (joins[0] if joins else expression).origin
    return StructureError(
        f"The finite site {read.site!r} cannot be summed out: one term of {site!r} reads "
        f"{error.count} or more variables at once, so its table would have over "
        f"{scopes.MOST_STATES:,} entries. Let each term read a few elements, or give "
        "mcmc.MetropolisHastings a proposal. They are joined by "
        f"{blame(origin, line)}"
    )
