"""Finding finite variables that come in bags, such as a document's tokens or a genome's loci.

Independent noise on each variable averages out over a bag, so a random start barely breaks the
symmetry between states. Starts cluster the bags instead.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ppl.structure.conjugacy import Plan, Term
from ppl.structure.conjugacy.families import Dirichlet
from ppl.structure.ir import expressions as ex
from ppl.structure.ir.evaluation import Evaluator

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Bags(NamedTuple):
    """The bag of each variable, and a sparse table of each observed label's count in each bag."""

    bag_of: np.ndarray
    counts: "csr_array"


def bags_of(plan: Plan, site: str) -> Bags | None:
    """Return a site's bags, or None if it has none.

    It has bags if the data select both its prior probabilities and its emission probabilities.
    """
    found = [(x.source == site, ids) for x in plan.terms if (ids := _lookups(plan, x, site))]
    priors, emissions = ([ids for own, ids in found if own == side] for side in (True, False))
    if not priors or not emissions:
        return None
    (bag_of, _, states), (labels, weights, _) = priors[0], emissions[0]
    if not states <= bag_of.max() + 1 < len(bag_of):
        return None
    from scipy.sparse import csr_array

    return Bags(bag_of, csr_array((weights, (bag_of, labels))))


def _lookups(plan: Plan, term: Term, site: str) -> tuple[np.ndarray, np.ndarray, int] | None:
    """Analyse a term that reads one log probability for each variable and state.

    Returns the index that each variable looks up, its weight, and the number of states. Returns
    None for any other term.
    """
    if len(term.statistics) != 2 or len(term.of([site])) != 1:
        return None
    own, other = sorted(term.statistics, key=lambda x: x.site != site)
    node, (*rows, state) = plan.node_of[other.site], own.position
    if not isinstance(node, Dirichlet) or state not in other.position:
        return None
    position = [ex.literal(0) if x is state else x for x in other.position]
    parts = [ex.flat_position(position, node.shapes[node.log]), *term.factors]
    sizes = [x.size if isinstance(x, ex.Index) else 1 for x in own.position]
    if not all(x.is_static and x.free <= set(rows) for x in parts):
        return None
    if [tuple(sizes)] != list(plan.node_of[site].shapes.values()):
        return None
    static, indices = Evaluator({}), [x for x in rows if isinstance(x, ex.Index)]
    ids, *factors = (static(x).expanded(indices).ravel() for x in parts)
    ids = (np.cumsum(np.bincount(ids) > 0) - 1)[ids]  # numbered without gaps
    return ids, np.abs(np.prod([np.ones(len(ids)), *factors], 0)), sizes[-1]
