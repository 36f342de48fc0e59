"""Finding which latents can be summed or integrated out, and describing their graph."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl.errors import StructureError
from ppl.structure.elimination import Elimination, Given
from ppl.structure.graphs.graph import FactorGraph, GaussianGraph
from ppl.structure.graphs.quadratic import NotGaussian
from ppl.structure.solve import plan_discrete, plan_gaussian
from ppl.tracing.problem import Problem

_MOST_ATTEMPTS = 8  # at finding linear-Gaussian sites; each one traces the model


class Finding(NamedTuple):
    """The result of analysing the latents `names`, conditional on all the others.

    `layout` describes their graph, and is empty if they have none. `obstacle` says why they cannot
    be eliminated exactly, and is empty if they can.
    """

    names: tuple[str, ...]
    layout: str = ""
    obstacle: str = ""


def find_discrete(problem: Problem) -> Finding:
    """Examine all the discrete latents."""
    names = tuple(name for name, site in problem.latents.items() if site.discrete)
    try:
        return _examine(problem, names)
    except StructureError as error:
        return Finding(names, obstacle=str(error))


def find_gaussian(problem: Problem) -> tuple[Finding, str]:
    """Search greedily for a large set of latents that are linear-Gaussian given the rest.

    Also returns the reason for excluding the first continuous latent that was left out.
    """
    continuous = [site for site in problem.latents.values() if not site.discrete]
    names = tuple(site.name for site in continuous if site.is_real)
    reasons = [
        f"Site {site.name!r} ({site.family}) must be {site.support}, so it is not Gaussian."
        for site in continuous
        if not site.is_real
    ]
    for _ in range(_MOST_ATTEMPTS):
        try:
            return _examine(problem, names), next(iter(reasons), "")
        except NotGaussian as error:
            reasons.append(str(error))
            smallest = min(error.sites, key=lambda name: problem.sites[name].size)
            names = tuple(name for name in names if name != smallest)
        except StructureError as error:
            reasons.append(str(error))
            break
    return Finding(()), reasons[0]


def _examine(problem: Problem, names: Sequence[str]) -> Finding:
    if not names:
        return Finding(())
    elimination = Elimination(problem, names)
    others = problem.probe_values() if len(names) < len(problem.latents) else {}
    given = Given({name: x for name, x in others.items() if name not in names}, {}, {})
    graph = elimination.form(given).graph(given.flatten()[0])
    layout = describe(graph)
    try:
        width = (plan_discrete(graph) if elimination.is_finite else plan_gaussian(graph)).width
    except StructureError as error:
        return Finding(elimination.names, layout, str(error))
    has_width = elimination.is_finite and width > 1
    return Finding(elimination.names, f"{layout}, of width {width}" if has_width else layout)


def describe(graph: FactorGraph | GaussianGraph) -> str:
    """Say in words how a graph's variables are linked, from its ids alone.

    >>> from ppl.structure.graphs.graph import FactorBatch
    >>> links = FactorBatch(np.array([[0, 1], [1, 2]]), np.zeros((1, 2, 2)))
    >>> describe(FactorGraph(np.array([2, 2, 2]), (links,)))
    '3 variables in a chain'
    """
    from scipy import sparse

    size, edges = graph.size, _edges(graph)
    if not edges.size:
        return "1 variable" if size == 1 else f"{size:,} independent variables"
    links = sparse.coo_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(size, size))
    parts = sparse.csgraph.connected_components(links, directed=False)[0]
    if edges.shape[1] == size - parts:
        kind = "chain" if np.bincount(edges.ravel()).max() <= 2 else "tree"
    else:
        kind = _lattice(graph, edges) or "graph with loops"
    if parts == 1:
        return f"{size:,} variables in a {kind}"
    return f"{size:,} variables in {parts:,} separate parts, each at most a {kind}"


def _edges(graph: FactorGraph | GaussianGraph) -> np.ndarray:
    """Each pair of variables that share a factor, once, as the two rows of an array."""
    if isinstance(graph, GaussianGraph):
        pairs = [np.stack([graph.rows, graph.columns])]
    else:
        pairs = [np.zeros((2, 0), int)] + [
            batch.variables[:, [i, j]].T
            for batch in graph.batches
            for i in range(batch.arity)
            for j in range(i)
        ]
    low, high = np.sort(np.concatenate(pairs, axis=1).astype(np.int64), axis=0)
    return np.stack(np.divmod(np.unique((low * graph.size + high)[low != high]), graph.size))


def _lattice(graph: FactorGraph | GaussianGraph, edges: np.ndarray) -> str:
    """Name the pattern, if all links join near neighbours within one two-dimensional site."""
    for site in graph.sites.values():
        offsets = edges - site.start
        if len(site.shape) != 2 or offsets.min() < 0 or offsets.max() >= site.size:
            continue
        down, across = (np.abs(axis[0] - axis[1]) for axis in np.unravel_index(offsets, site.shape))
        steps = np.minimum(down, site.shape[0] - down) + np.minimum(across, site.shape[1] - across)
        if (steps == 1).all() and down.any() and across.any():
            return f"{site.shape[0]} × {site.shape[1]} grid"
        if down.max() == 1 and site.shape[0] > 2:
            return "chain of vectors"
    return ""
