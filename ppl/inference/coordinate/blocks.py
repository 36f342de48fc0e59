"""Finding the axes along which no term couples the entries of some sites."""

from collections.abc import Mapping, Sequence

from ppl.structure.conjugacy.monomials import product as multiplied
from ppl.structure.conjugacy.plan import Product
from ppl.structure.ir import expressions as ex
from ppl.structure.ir.lowering import opened
from ppl.structure.ir.terms import Expand, split


def uncoupled_axes(
    batch_shapes: Mapping[str, tuple[int, ...]], products: Sequence[Product]
) -> list[int]:
    """The axes that all the sites share, and of which each term reads just one entry."""
    sizes = enumerate(map(set, zip(*batch_shapes.values(), strict=False)))
    axes = [axis for axis, own in sizes if len(own) == 1 and own != {1}]
    sites = frozenset(batch_shapes)
    for product in products if axes else ():
        if any(not sites.isdisjoint(read.sites) for read in product.reads.values()):
            return []
        whole = multiplied([opened(factor, sites) for factor in product.factors])
        for _, term in split(whole, Expand.SINGLE_FACTORS):
            axes = [axis for axis in axes if _reads_one_entry(term, axis)]
    return axes


def _reads_one_entry(term: ex.Expression, axis: int) -> bool:
    """Whether a term reads one entry along `axis`. An index that is not free is summed over."""
    indices = {variable.arguments[axis] for variable in term.variables}
    return len(indices) <= 1 and all(x.is_static and x.free <= term.free for x in indices)
