"""Finding barren entries of latents: those that have no observed descendant (Shachter, 1986).

Barren entries sum or integrate to one, whatever their parents are. A mean-field approximation
misses this, and would treat them as data about their parents.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ppl import distributions as dist
from ppl.distributions.arrays import broadcast
from ppl.distributions.nesting import unwrapped
from ppl.runtime.types import AnyArray
from ppl.structure.conjugacy.derivation import flat, nested
from ppl.structure.dependence import scopes
from ppl.structure.ir import expressions as ex
from ppl.structure.ir.evaluation import Evaluator, Labelled, joint_indices
from ppl.structure.ir.lowering import Lowering
from ppl.structure.ir.program import Array, trace_program
from ppl.tracing.problem import Problem, Values


class Barren(NamedTuple):
    """The barren entries of a model.

    For each site that has some, `informed` is a mask of its terms that are not barren. `roots`
    names those of the sites whose densities read no other site.
    """

    informed: dict[str, np.ndarray]
    roots: frozenset[str]


def _is_normalised(distribution: dist.Distribution) -> bool:
    """Whether a distribution is known to be normalised, and can be sampled."""
    own, base = type(distribution), dist.Distribution
    if own._has_own_density or (own.draw is base.draw and own.sample is base.sample):
        return False
    return distribution._wrapped is None or _is_normalised(distribution._wrapped)


def finest_terms(distribution: dist.Distribution, value: AnyArray, in_support: bool) -> AnyArray:
    """Return a log density for each entry with its own conditional, such as a chain's step."""
    base = unwrapped(distribution)
    if isinstance(base, dist.MarkovChain):
        return base.step_log_densities(value)
    terms = base.log_density(value) if in_support else base.log_prob(value)
    return broadcast(terms, base.batch_shape)


def find_barren(problem: Problem, params: Values, kept: Collection[str] = ()) -> Barren:
    """Find the barren entries from the traced model. The `kept` sites count as observed."""
    evidence = {*kept, *problem.of_kind("observe", "factor")}

    def terms(values: Values) -> dict[str, AnyArray]:
        # A parent may matter through the support alone.
        run = problem.trace(nested(values, params), in_support=False)
        found = run.log_terms()
        for name in problem.latents:
            site = run[name]
            is_scaled = site.has_own_scale or site.mask is not None
            is_flat = problem.sites[name].is_improper or problem.sites[name].is_gap
            if is_scaled or is_flat or not _is_normalised(site.distribution):
                evidence.add(name)
            elif site.stacked_log_prob is None:
                found[name] = finest_terms(site.distribution, site.value, in_support=False)
        return found

    latents = problem.latents
    values = {x: np.zeros(s.shape, int if s.discrete else float) for x, s in latents.items()}
    outputs = trace_program(terms, values | flat(params), latents).outputs
    informed = _Ancestry(outputs, list(latents)).of(evidence)
    informed = {name: x for name, x in informed.items() if not x.all()}
    return Barren(informed, frozenset(x for x in informed if outputs[x].sites <= {x}))


class _Ancestry:
    """The dependency graph of latent entries. Each is identified by the number of its term."""

    def __init__(self, terms: Mapping[str, Array], latents: list[str]) -> None:
        self._terms, self._latents = terms, latents
        ends = np.cumsum([terms[name].size for name in latents], dtype=int)
        self._spans = {
            x: slice(end - terms[x].size, end) for x, end in zip(latents, ends, strict=True)
        }
        self._count = int(ends[-1]) if latents else 0
        self._lowering, self._static = Lowering(frozenset(latents), {}), Evaluator({})

    def of(self, evidence: Collection[str]) -> dict[str, np.ndarray]:
        """Which terms of each latent belong to the evidence or its ancestors."""
        marked = np.zeros(self._count, bool)
        for name in set(evidence) & set(self._latents):
            marked[self._spans[name]] = True
        unfinished: list[str] = []
        for name in reversed(list(self._terms)):
            if marked.all():
                break
            if name in self._spans and not marked[self._spans[name]].all():
                unfinished.append(name)
                continue
            for _, parents in self._links(name, by_row=False):
                marked[parents] = True
        if unfinished and not marked.all():
            marked = self._closure(marked, unfinished)
        return {x: marked[span].reshape(self._terms[x].shape) for x, span in self._spans.items()}

    def _closure(self, marked: np.ndarray, sites: list[str]) -> np.ndarray:
        """Extend `marked` to its ancestors through these sites, by one breadth-first search."""
        from scipy.sparse import coo_array, csgraph

        top = self._count
        links = [(np.full(marked.sum(), top), np.flatnonzero(marked))]
        for name in sites:
            for rows, parents in self._links(name, by_row=True):
                starts = (
                    np.full(len(parents), top) if rows is None else self._spans[name].start + rows
                )
                links.append((starts, parents))
        ends = tuple(np.concatenate(side).astype(np.int32) for side in zip(*links, strict=True))
        graph = coo_array((np.ones(len(ends[0]), bool), ends), shape=(top + 1, top + 1)).tocsr()
        reached = csgraph.breadth_first_order(graph, top, return_predecessors=False)
        return np.bincount(reached, minlength=top + 1)[:top] > 0

    def _links(self, name: str, by_row: bool) -> Iterator[tuple[np.ndarray | None, np.ndarray]]:
        """Yield arrays of a site's terms and the entries that they read. None means any term."""
        array = self._terms[name]
        position = ex.new_indices(array.shape)
        rows = [index for index in position if isinstance(index, ex.Index)]
        whole = self._lowering.element(array, position)
        relevant = scopes.relevance(whole, self._static)
        for read in whole.variables:
            numbers = self._numbers(read)
            indices = joint_indices([numbers, Labelled(None, tuple(rows))])
            has_rows = by_row and math.prod(x.size for x in indices) <= scopes.MOST_READS
            indices = indices if has_rows else numbers.indices
            is_read = scopes.any_but(relevant[read], set(indices)).expanded(indices)
            found = None
            if has_rows:
                found = self._static(ex.flat_position(position, array.shape)).expanded(indices)
            yield found if found is None else found[is_read], numbers.expanded(indices)[is_read]

    def _numbers(self, read: ex.Variable) -> Labelled:
        """Return the entries that a read may refer to. An index set by a latent may be any."""
        shape = self._terms[read.site].shape
        position = [
            index if index.is_static else ex.Index(size)
            for index, size in zip(read.arguments, shape, strict=False)
        ]
        span = self._spans[read.site]
        if (
            math.prod(i.size for i in frozenset().union(*(x.free for x in position)))
            > scopes.MOST_READS
        ):
            position = list(ex.new_indices(shape))
        offsets = self._static(ex.flat_position(position, shape))
        numbers = np.clip(span.start + np.asarray(offsets.values, int), span.start, span.stop - 1)
        return Labelled(np.asarray(numbers), offsets.indices)
