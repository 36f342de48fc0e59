"""Posteriors that are known by their marginals, as message passing finds them.

Those of exact inference also keep their graph, from which they draw jointly.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ppl import distributions as dist
from ppl.errors import InferenceError
from ppl.results.posteriors.kinds import Arrays, Posterior, frozen
from ppl.runtime.limits import require_memory
from ppl.structure.graphs.graph import FactorBatch, FactorGraph, GaussianGraph, SiteLayout
from ppl.structure.solve import MEMORY_LIMIT, plan_discrete, plan_gaussian

_LARGEST_COVARIANCE = 2000  # elements of a site


class FiniteMarginals(Posterior):
    """The probabilities of finite sites, states last, each counting up from its `lowest` value.

    `states` holds the names of a site's states, where it has them.
    """

    kind = "finite marginals"

    def __init__(
        self,
        probs: Arrays,
        lowest: Mapping[str, int],
        states: Mapping[str, Any],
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
        graph = _to_draw_from(self._graph, n)
        plan = plan_discrete(graph, memory=self._memory)
        states = plan.draw(np.random.default_rng(seed), graph.tables, n)
        return {
            name: np.add(site.take(states), site.lowest, dtype=int)
            for name, site in graph.sites.items()
        }

    def state(self) -> dict[str, Any]:
        return {
            "probs": self._probs,
            "lowest": self._lowest,
            "states": {name: tuple(map(str, x)) for name, x in self._states.items() if x},
            "graph": self._graph and _fields(self._graph),
            "memory": self._memory,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "FiniteMarginals":
        if graph := state["graph"]:
            batches = tuple(FactorBatch(**batch) for batch in graph["batches"])
            graph = FactorGraph(**{**graph, "batches": batches, "sites": _layouts(graph)})
        return cls(**{**state, "graph": graph})


class GaussianMarginals(Posterior):
    """The means and standard deviations of jointly Gaussian sites.

    The marginal of a site in `vectors` keeps the covariance between its elements.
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
        self._means, self._sds = frozen(means), frozen(sds)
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
        graph = _to_draw_from(self._graph, n)
        plan = plan_gaussian(graph, memory=self._memory)
        draws = plan.draw(np.random.default_rng(seed), graph.precision, graph.linear, n)
        draws += graph.reference
        return {name: site.take(draws) for name, site in graph.sites.items()}

    def state(self) -> dict[str, Any]:
        return {
            "means": self._means,
            "sds": self._sds,
            "graph": self._graph and _fields(self._graph),
            "memory": self._memory,
            "vectors": self._vectors,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "GaussianMarginals":
        graph = state["graph"]
        graph = graph and GaussianGraph(**{**graph, "sites": _layouts(graph)})
        return cls(**{**state, "graph": graph})


def _to_draw_from(graph: Any, n: int) -> Any:
    if graph is None:
        raise InferenceError(
            "This fit holds each site's marginal but no joint distribution to draw from. "
            "exact.fit and mcmc.fit give joint draws."
        )
    require_memory(8 * n * graph.size, "Ask for fewer draws.")
    return graph


def _fields(graph: FactorGraph | GaussianGraph) -> dict[str, Any]:
    fields = {**vars(graph), "sites": {name: vars(site) for name, site in graph.sites.items()}}
    if isinstance(graph, FactorGraph):
        fields["batches"] = [vars(batch) for batch in graph.batches]
    return fields


def _layouts(graph: Mapping[str, Any]) -> dict[str, SiteLayout]:
    return {name: SiteLayout(**fields) for name, fields in graph["sites"].items()}
