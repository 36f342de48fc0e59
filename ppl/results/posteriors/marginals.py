"""Posteriors that are given by their marginals, which message passing computes.

After exact inference they also keep their factor graph, so that they can make joint draws.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np

from ppl import distributions as dist
from ppl.errors import InferenceError
from ppl.results.posteriors.base import Arrays, Posterior, read_only_arrays
from ppl.runtime.limits import require_memory
from ppl.runtime.types import PyTree
from ppl.structure.graphs.graph import FactorBatch, FactorGraph, GaussianGraph, SiteLayout
from ppl.structure.solve import MEMORY_LIMIT, plan_discrete, plan_gaussian

_LARGEST_COVARIANCE = 2000  # The marginal of a site with more elements leaves out correlations.

_Graph = TypeVar("_Graph", FactorGraph, GaussianGraph)


class FiniteMarginals(Posterior):
    """The marginal probabilities of sites with finitely many states.

    Args:
        probs: The probabilities of each site, with its states along the last axis.
        lowest: The value of each site's first state. The others count up from it.
        states: The names of each site's states, where it has them.
        graph: The factor graph, or None if the engine gives no joint distribution.
        memory: The most bytes that drawing from the graph may use.
    """

    kind = "finite marginals"

    def __init__(
        self,
        probs: Arrays,
        lowest: Mapping[str, int],
        states: Mapping[str, Sequence[str] | None],
        graph: FactorGraph | None = None,
        memory: float = MEMORY_LIMIT,
    ) -> None:
        self._probs, self._lowest, self._states = probs, lowest, states
        self._graph, self._memory = graph, memory

    @functools.cached_property
    def names(self) -> Sequence[str]:
        return tuple(self._probs)

    def knows_probs(self, name: str) -> bool:
        return True

    def probs(self, name: str, states: np.ndarray) -> np.ndarray:
        return self._probs[name]

    def quantiles(self, name: str, levels: Sequence[float]) -> np.ndarray:
        cumulative = np.cumsum(self._probs[name], -1)[..., :-1]
        below = [((cumulative < level - 1e-12) | (cumulative == 0)).sum(-1) for level in levels]
        return self._lowest[name] + np.array(below, int).reshape(-1, *cumulative.shape[:-1])

    def marginal(self, name: str) -> dist.Distribution | None:
        probs, lowest = self._probs[name], self._lowest[name]
        if lowest < 0:
            return None
        probs = np.pad(probs, [(0, 0)] * (probs.ndim - 1) + [(lowest, 0)])
        return dist.Categorical(probs, states=self._states.get(name))

    def sample(self, n: int, seed: int) -> Arrays:
        graph = _require_graph(self._graph, n)
        plan = plan_discrete(graph, memory=self._memory)
        states = plan.draw(np.random.default_rng(seed), graph.tables, n)
        return {
            name: np.add(site.take(states), site.lowest, dtype=int)
            for name, site in graph.sites.items()
        }

    def state(self) -> dict[str, object]:
        return {
            "probs": self._probs,
            "lowest": self._lowest,
            "states": {name: tuple(map(str, x)) for name, x in self._states.items() if x},
            "graph": self._graph and _graph_state(self._graph),
            "memory": self._memory,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, PyTree]) -> "FiniteMarginals":
        if graph := state["graph"]:
            batches = tuple(FactorBatch(**batch) for batch in graph["batches"])
            graph = FactorGraph(**{**graph, "batches": batches, "sites": _site_layouts(graph)})
        return cls(**{**state, "graph": graph})


class GaussianMarginals(Posterior):
    """The means and standard deviations of jointly Gaussian sites.

    Args:
        means: The mean of each site.
        sds: The standard deviation of each site.
        graph: The Gaussian graph, or None if the engine gives no joint distribution.
        memory: The most bytes that solving the graph may use.
        vectors: The sites whose `marginal` includes the covariance between their elements.
    """

    kind = "Gaussian marginals"

    def __init__(
        self,
        means: Arrays,
        sds: Arrays,
        graph: GaussianGraph | None = None,
        memory: float = MEMORY_LIMIT,
        vectors: Collection[str] = (),
    ) -> None:
        self._means, self._sds = read_only_arrays(means), read_only_arrays(sds)
        self._graph, self._memory, self._vectors = graph, memory, tuple(vectors)

    @property
    def names(self) -> Sequence[str]:
        return tuple(self._means)

    def mean(self, name: str) -> np.ndarray:
        return self._means[name]

    def sd(self, name: str) -> np.ndarray:
        return self._sds[name]

    def quantiles(self, name: str, levels: Sequence[float]) -> np.ndarray:
        from scipy.special import ndtri

        return self._means[name] + np.multiply.outer(ndtri(levels), self._sds[name])

    def marginal(self, name: str) -> dist.Distribution:
        graph, mean = self._graph, self._means[name]
        if graph is None or name not in self._vectors or mean.size > _LARGEST_COVARIANCE:
            return dist.Normal(mean, self._sds[name])
        plan = plan_gaussian(graph, memory=self._memory)
        covariance = plan.covariance(graph.precision, graph.sites[name].ids)
        return dist.MultivariateNormal(mean, covariance_matrix=covariance)

    def sample(self, n: int, seed: int) -> Arrays:
        graph = _require_graph(self._graph, n)
        plan = plan_gaussian(graph, memory=self._memory)
        draws = plan.draw(np.random.default_rng(seed), graph.precision, graph.linear, n)
        draws += graph.reference
        return {name: site.take(draws) for name, site in graph.sites.items()}

    def state(self) -> dict[str, object]:
        return {
            "means": self._means,
            "sds": self._sds,
            "graph": self._graph and _graph_state(self._graph),
            "memory": self._memory,
            "vectors": self._vectors,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, PyTree]) -> "GaussianMarginals":
        graph = state["graph"]
        graph = graph and GaussianGraph(**{**graph, "sites": _site_layouts(graph)})
        return cls(**{**state, "graph": graph})


def _require_graph(graph: _Graph | None, n: int) -> _Graph:
    """Return the graph, after checking that there is one and that `n` draws fit in memory."""
    if graph is None:
        raise InferenceError(
            "This fit holds each site's marginal but no joint distribution to draw from. "
            "exact.fit and mcmc.fit give joint draws."
        )
    require_memory(8 * n * graph.size, "Ask for fewer draws.")
    return graph


def _graph_state(graph: FactorGraph | GaussianGraph) -> dict[str, object]:
    fields = {**vars(graph), "sites": {name: vars(site) for name, site in graph.sites.items()}}
    if isinstance(graph, FactorGraph):
        fields["batches"] = [vars(batch) for batch in graph.batches]
    return fields


def _site_layouts(graph: Mapping[str, PyTree]) -> dict[str, SiteLayout]:
    return {name: SiteLayout(**fields) for name, fields in graph["sites"].items()}
