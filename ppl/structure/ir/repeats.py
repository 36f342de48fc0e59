"""Finding rows at which an expression has the same value, so that it is computed only once.

For example, the likelihood of a topic model depends on a token only through its word, so one table
for each word of the vocabulary serves all the tokens.
"""

from typing import NamedTuple

import numpy as np

from ppl.numerics.unique_rows import group_rows
from ppl.structure.ir import expressions as ex
from ppl.structure.ir.evaluation import Evaluator
from ppl.structure.ir.expressions import Expression, Index
from ppl.structure.ir.lowering import opened

_FEWEST_ROWS = 2**14  # With fewer rows, the search is not worth its cost.


class Distinct(NamedTuple):
    """An expression over the distinct `rows`. `labels` maps each original row to one of them."""

    expression: Expression
    rows: Index
    labels: np.ndarray


def distinct_rows(expression: Expression, rows: Index) -> Distinct | None:
    """Restrict an expression to its distinct rows. Return None if over half are distinct."""
    if rows.size < _FEWEST_ROWS:
        return None
    expression = opened(expression, expression.sites)
    keys = _keys(expression, rows)
    if not keys or any(key is rows for key in keys):
        return None
    columns = (Evaluator({})(key).expanded([rows]) for key in keys)
    if (labels := group_rows(columns, rows.size, rows.size // 2)) is None:
        return None
    labels, count = labels.astype(ex.INDEX), int(labels.max()) + 1
    members, few = np.empty(count, ex.INDEX), Index(count)
    members[labels] = np.arange(rows.size)
    return Distinct(ex.substitute(expression, {rows: ex.lookup(members, [few])}), few, labels)


def _keys(expression: Expression, rows: Index) -> list[Expression]:
    """Return the largest data-only subexpressions that vary with `rows` and no other index."""
    keys, seen, waiting = [], {expression}, [expression]
    while waiting:
        node = waiting.pop()
        if node.is_static and node.free == {rows}:
            keys.append(node)
            continue
        fresh = [x for x in dict.fromkeys(node.arguments) if rows in x.free and x not in seen]
        seen.update(fresh)
        waiting += fresh
    return keys
