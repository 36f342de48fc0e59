"""Numbering a program's tracked sites, and checking derived structure against the program."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike, DTypeLike

from ppl.errors import StructureError
from ppl.structure.graphs.graph import SiteLayout, consecutive_layouts
from ppl.structure.ir import expressions as ex
from ppl.structure.ir.evaluation import Evaluator
from ppl.structure.ir.lowering import Lowering
from ppl.structure.ir.program import Array, ArrayValues, Program, Values

_MOST_ENTRIES = 2**24  # in an array that is made only for a check

Parts = Mapping[str, Sequence[np.ndarray]]


def lay_out(program: Program, lowest: Mapping[str, int]) -> dict[str, SiteLayout]:
    """Number the elements of the tracked sites, in the model's order."""
    shapes = {name: x.shape for name, x in program.inputs.items() if name in program.tracked}
    return consecutive_layouts(shapes, lowest)


def verify(program: Program, values: Values, derived: Parts, skip: Collection[str] = ()) -> None:
    """Raise unless each site's `derived` parts add up to its log density at `values`."""
    evaluate = ArrayValues({name: np.asarray(value) for name, value in values.items()})
    for site, array in program.outputs.items():
        if site not in skip:
            _compare(site, np.asarray(evaluate(array)), derived.get(site, ()))


def too_large(program: Program) -> list[str]:
    """List the sites whose densities need a huge array, like `table[z]` of rows × vocabulary."""
    return [site for site, x in program.outputs.items() if largest_array(x) > _MOST_ENTRIES]


def verify_uniform(program: Program, values: Values, derived: Parts, sites: Sequence[str]) -> None:
    """Like `verify`, at values that are constant within each tracked site.

    `table[z]` is then a single row, so no huge array is needed.
    """
    lowering = Lowering(program.tracked, {})
    evaluate = Evaluator({name: np.asarray(value) for name, value in values.items()})
    for site in sites:
        position = ex.new_indices(program.outputs[site].shape)
        whole = lowering.element(program.outputs[site], position)
        constants = {x: ex.literal(np.ravel(values[x.site])[0], x.dtype) for x in whole.variables}
        axes = [index for index in position if isinstance(index, ex.Index)]
        own = evaluate(ex.substitute(whole, constants)).expanded(axes)
        _compare(site, np.asarray(own), derived.get(site, ()))


class Comparison(NamedTuple):
    """A log density as the model gives it, and as the structure derived from the model gives it."""

    expected: float
    found: float
    agree: bool  # whether they are finite, and equal up to rounding


def compare_sums(terms: ArrayLike, parts: Sequence[ArrayLike], dtype: DTypeLike) -> Comparison:
    """Compare the sum of a model's `terms` with the sum of the derived `parts`.

    The tolerance grows with the size of the summands, since they may cancel. `dtype` is the
    precision in which they were computed.
    """
    arrays = [np.asarray(x) for x in (terms, *parts)]
    with np.errstate(all="ignore"):
        expected, *totals = (float(x.sum(dtype=float)) for x in arrays)
        scale = 1 + sum(float(np.abs(x).sum(dtype=float)) for x in arrays)
    found, tolerance = sum(totals, 0.0), scale * float(np.finfo(np.dtype(dtype)).eps) ** 0.5
    return Comparison(expected, found, abs(found - expected) <= tolerance < np.inf)


def _compare(site: str, own: np.ndarray, parts: Sequence[np.ndarray]) -> None:
    expected, found, agree = compare_sums(own, parts, np.result_type(own, np.float32))
    # The model may be undefined at this point, provided that the derived value is too.
    if not (agree or np.array_equal(found, expected, equal_nan=True)):
        raise StructureError(
            f"The structure found for site {site!r} gives a log density of {found:.10g} where "
            f"the model gives {expected:.10g}, so it is not used. This happens when infinite "
            "terms cancel; write the term with `jnp.where` so that they do not."
        )


def largest_array(root: Array) -> int:
    """Return the size of the largest array that is made in computing `root`."""
    seen, waiting = {root}, [root]
    while waiting:
        call = waiting.pop().call
        fresh = set(call.operands if call else ()) - seen
        seen |= fresh
        waiting += fresh
    return max(array.size for array in seen)
