"""The kinds of posterior that a `Fit` can hold."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from ppl import distributions as dist
from ppl.errors import InferenceError
from ppl.results import diagnostics
from ppl.results.scoring.ratios import LogRatios
from ppl.tracing.problem import Problem

Arrays = Mapping[str, np.ndarray]
Sampler = Callable[[int, int], Arrays]  # (n, seed) -> {name: (n, ...)}
RowSampler = Callable[[Problem, Arrays, int, int], Arrays]

REFERENCE_DRAWS = 1000
_SLICE_ENTRIES = 2**20


def read_only(array: Any) -> np.ndarray:
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def frozen(arrays: Mapping[str, Any] | None) -> Arrays:
    return MappingProxyType({name: read_only(array) for name, array in (arrays or {}).items()})


class Posterior(ABC):
    """A posterior over the sites in `names`. Every other method may assume that a name is there.

    A kind gives `names`, `sample` and its stored form. The rest has defaults that use draws.
    A subclass that sets `kind` is found by `ppl.load`, once `ppl.results.loading` imports it.
    """

    kind: ClassVar[str]
    kinds: ClassVar[dict[str, type["Posterior"]]] = {}

    # Infers the latents of new rows. It takes their problem, draws of the latents that keep their
    # posterior, their number and a seed, and returns a draw of the other latents for each.
    row_sampler: RowSampler | None = None
    # Diagnostics of how near an approximation is to the posterior, for the engine to report.
    verdict: Mapping[str, Any] = MappingProxyType({})
    # Of an approximation that has a density, at each draw of `chains`, in their order.
    log_ratios: LogRatios | None = None

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            Posterior.kinds[cls.kind] = cls

    @property
    @abstractmethod
    def names(self) -> Sequence[str]:
        """The latents and deterministic sites that it covers."""

    @abstractmethod
    def sample(self, n: int, seed: int) -> Arrays:
        """Joint draws, `{name: (n, ...)}`. Deterministic sites may be left out."""

    def sample_of(self, names: Collection[str], n: int, seed: int) -> Arrays:
        """As `sample`, where sites other than `names` may be left out."""
        return self.sample(n, seed)

    def evenly_spaced(self, names: Collection[str], n: int) -> Arrays:
        """The same `n` draws at every call: from `chains`, or from a fixed seed if they are few."""
        if n > REFERENCE_DRAWS or type(self).sample_of is not Posterior.sample_of:
            return self.sample_of(names, n, 0)
        is_enough = all(x.shape[0] * x.shape[1] >= n for x in self.chains.values())
        return spaced_draws(self.chains, n) if is_enough else self.sample(n, 0)

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What a file keeps: nested dicts, lists and tuples of arrays and of JSON's values."""

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Posterior":
        return cls(**state)

    def with_problem(self, problem: Problem) -> "Posterior":
        """The same posterior, once a loaded fit has its model again."""
        return self

    @functools.cached_property
    def chains(self) -> Arrays:
        """A fixed set of draws, `{name: (chain, draw, ...)}`, for summaries and for ArviZ."""
        return frozen({name: x[None] for name, x in self.sample(REFERENCE_DRAWS, 0).items()})

    @property
    def is_empty(self) -> bool:
        """Whether the run was stopped before it had anything to show."""
        return False

    def mean(self, name: str) -> np.ndarray:
        return self.chains[name].mean((0, 1), dtype=float)

    def sd(self, name: str) -> np.ndarray:
        draws = self.chains[name]
        ddof = int(draws.shape[0] * draws.shape[1] > 1)
        return _in_slices(lambda part: part.std(0, dtype=float, ddof=ddof), draws)

    def quantiles(self, name: str, levels: Sequence[float]) -> np.ndarray:
        """An array of shape (levels, ...)."""
        draws = self.chains[name]
        method: Any = "linear" if draws.dtype.kind == "f" else "inverted_cdf"
        return _in_slices(lambda x: np.quantile(x.astype(float), levels, 0, method=method), draws)

    def probs(self, name: str, states: np.ndarray) -> np.ndarray:
        """The probability of each of the values `states`, along a last axis."""
        draws = self.chains[name]
        return np.stack([(draws == state).mean((0, 1)) for state in states], axis=-1)

    def marginal(self, name: str) -> dist.Distribution | None:
        """The site's distribution, if it is known in closed form."""
        return None

    def knows_probs(self, name: str) -> bool:
        """Whether `probs` is more exact than counting draws, so that moments should use it."""
        return False


def _in_slices(statistic: Callable[[np.ndarray], np.ndarray], draws: np.ndarray) -> np.ndarray:
    """Reduce over chains and draws a few elements at a time, as NumPy would copy them all."""
    chains, length, *shape = draws.shape
    flat = draws.reshape(chains, length, math.prod(shape))
    step = max(1, _SLICE_ENTRIES // (chains * length))
    parts = (flat[..., start : start + step] for start in range(0, flat.shape[2] or 1, step))
    with np.errstate(invalid="ignore"):
        results = [statistic(part.reshape(chains * length, part.shape[2])) for part in parts]
    return np.concatenate(results, axis=-1).reshape((*results[0].shape[:-1], *shape))


def pick_draws(chains: Arrays, n: int, seed: int) -> dict[str, np.ndarray]:
    """Choose `n` of the draws at random. None comes again until all have been used."""
    if not chains:
        return {}
    count, length = next(iter(chains.values())).shape[:2]
    rng, total = np.random.default_rng(seed), count * length
    picks = np.concatenate([np.arange(n // total * total), rng.permutation(total)[: n % total]])
    rng.shuffle(picks)
    return {name: x[picks % total // length, picks % length] for name, x in chains.items()}


def spaced_draws(chains: Arrays, n: int) -> dict[str, np.ndarray]:
    """Choose `n` draws at even steps through the chains, laid end to end."""
    count, length = next((x.shape[:2] for x in chains.values()), (1, 1))
    picks = np.arange(n) * (count * length) // n
    return {name: x[picks // length, picks % length] for name, x in chains.items()}


class Draws(Posterior):
    """Markov chains: `values` and the sampler's `stats` are `{name: (chain, draw, ...)}`.

    `probs` holds Rao-Blackwellised probabilities of the finite sites that were summed out.
    """

    kind = "draws"

    def __init__(
        self, values: Arrays, stats: Arrays | None = None, probs: Arrays | None = None
    ) -> None:
        self.values, self.stats, self._probs = frozen(values), frozen(stats), frozen(probs)
        self._convergence: dict[str, diagnostics.Convergence] = {}

    @property
    def names(self) -> Sequence[str]:
        return tuple(self.values)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of chains, and of draws in each."""
        return next((x.shape[:2] for x in (*self.values.values(), *self.stats.values())), (0, 0))

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @functools.cached_property
    def chains(self) -> Arrays:
        if self.is_empty:
            raise InferenceError(
                "This fit has no draws: its run was stopped during warm-up. Run it again; with "
                "the same checkpoint= it goes on from where it stopped."
            )
        return self.values

    def sample(self, n: int, seed: int) -> Arrays:
        return pick_draws(self.chains, n, seed)

    def evenly_spaced(self, names: Collection[str], n: int) -> Arrays:
        return spaced_draws(self.chains, n)

    def probs(self, name: str, states: np.ndarray) -> np.ndarray:
        return self._probs[name] if name in self._probs else super().probs(name, states)

    def knows_probs(self, name: str) -> bool:
        return name in self._probs

    def convergence(self, names: Sequence[str] | None = None) -> dict[str, diagnostics.Convergence]:
        """The diagnostics of these sites, by default of all. Each is computed once."""
        names = self.names if names is None else names
        for name in names:
            if name not in self._convergence:
                self._convergence[name] = diagnostics.convergence(self.values[name])
        return {name: self._convergence[name] for name in names}

    def state(self) -> dict[str, Any]:
        return {"values": self.values, "stats": self.stats, "probs": self._probs}


class Point(Posterior):
    """A point estimate. `rest` is the posterior, given it, of the sites integrated out."""

    kind = "point"

    def __init__(self, values: Arrays, rest: Posterior | None = None) -> None:
        self.values, self.rest = frozen(values), rest

    @property
    def names(self) -> Sequence[str]:
        return tuple(dict.fromkeys([*self.values, *(self.rest.names if self.rest else ())]))

    def sample(self, n: int, seed: int) -> Arrays:
        copies = {name: np.broadcast_to(x, (n, *x.shape)) for name, x in self.values.items()}
        return {**(self.rest.sample(n, seed) if self.rest else {}), **copies}

    def evenly_spaced(self, names: Collection[str], n: int) -> Arrays:
        return self.sample(n, 0)

    @functools.cached_property
    def chains(self) -> Arrays:
        rest = self.rest.chains if self.rest else {}
        leading = next((x.shape[:2] for x in rest.values()), (1, 1))
        copies = {name: np.broadcast_to(x, leading + x.shape) for name, x in self.values.items()}
        return frozen({**rest, **copies})

    def _rest_for(self, name: str) -> Posterior | None:
        return None if name in self.values else self.rest

    def mean(self, name: str) -> np.ndarray:
        return rest.mean(name) if (rest := self._rest_for(name)) else self.values[name]

    def sd(self, name: str) -> np.ndarray:
        if rest := self._rest_for(name):
            return rest.sd(name)
        raise InferenceError(
            f"This fit holds a point estimate of {name!r}, which has no sd. "
            "laplace.fit, svi.fit and mcmc.fit give one."
        )

    def quantiles(self, name: str, levels: Sequence[float]) -> np.ndarray:
        rest = self._rest_for(name)
        return rest.quantiles(name, levels) if rest else super().quantiles(name, levels)

    def probs(self, name: str, states: np.ndarray) -> np.ndarray:
        rest = self._rest_for(name)
        return rest.probs(name, states) if rest else super().probs(name, states)

    def knows_probs(self, name: str) -> bool:
        return rest.knows_probs(name) if (rest := self._rest_for(name)) else False

    def marginal(self, name: str) -> dist.Distribution | None:
        return rest.marginal(name) if (rest := self._rest_for(name)) else None

    def state(self) -> dict[str, Any]:
        rest = self.rest and {"kind": self.rest.kind, "state": self.rest.state()}
        return {"values": self.values, "rest": rest}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Point":
        rest = state["rest"]
        return cls(state["values"], rest and cls.kinds[rest["kind"]].from_state(rest["state"]))


class Approximation(Posterior):
    """A fitted distribution, as of SVI or Laplace's method.

    `sampler` draws from it. `reference` is `{name: (n, ...)}`, or a function that makes it when it
    is first needed; it serves summaries, and stands in for the sampler in a loaded fit. `means`,
    `sds`, `probs` and `marginals` hold what is known more exactly than from those draws.
    """

    kind = "approximation"

    def __init__(
        self,
        sampler: Sampler | None,
        reference: Arrays | Callable[[], Arrays],
        *,
        means: Arrays | None = None,
        sds: Arrays | None = None,
        probs: Arrays | None = None,
        marginals: Mapping[str, dist.Distribution] | None = None,
        row_sampler: RowSampler | None = None,
    ) -> None:
        self._sampler, self._reference, self.row_sampler = sampler, reference, row_sampler
        self._means, self._sds, self._probs = frozen(means), frozen(sds), frozen(probs)
        self._marginals = dict(marginals or {})

    @property
    def names(self) -> Sequence[str]:
        return tuple(self.chains)

    @functools.cached_property
    def chains(self) -> Arrays:
        draws = self._reference() if callable(self._reference) else self._reference
        return frozen({name: np.asarray(x)[None] for name, x in draws.items()})

    @property
    def exact_moments(self) -> tuple[Arrays, Arrays, Arrays]:
        """The means, sds and probabilities that do not come from draws."""
        return self._means, self._sds, self._probs

    def sample(self, n: int, seed: int) -> Arrays:
        return self._sampler(n, seed) if self._sampler else pick_draws(self.chains, n, seed)

    def mean(self, name: str) -> np.ndarray:
        return self._means[name] if name in self._means else super().mean(name)

    def sd(self, name: str) -> np.ndarray:
        return self._sds[name] if name in self._sds else super().sd(name)

    def probs(self, name: str, states: np.ndarray) -> np.ndarray:
        return self._probs[name] if name in self._probs else super().probs(name, states)

    def knows_probs(self, name: str) -> bool:
        return name in self._probs

    def marginal(self, name: str) -> dist.Distribution | None:
        return self._marginals.get(name)

    def state(self) -> dict[str, Any]:
        recipes = {name: _recipe(marginal) for name, marginal in self._marginals.items()}
        return {
            "reference": {name: draws[0] for name, draws in self.chains.items()},
            "means": self._means,
            "sds": self._sds,
            "probs": self._probs,
            "marginals": {name: recipe for name, recipe in recipes.items() if recipe},
            "log_ratios": self.log_ratios and self.log_ratios.state(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Approximation":
        marginals = {name: _from_recipe(**recipe) for name, recipe in state["marginals"].items()}
        fields = {key: x for key, x in state.items() if key != "log_ratios"}
        posterior = cls(None, **{**fields, "marginals": marginals})
        posterior.log_ratios = LogRatios.from_state(state.get("log_ratios"))
        return posterior


# The families that their named parameters rebuild.
_STORED_FAMILIES = (
    *("Normal", "LogNormal", "StudentT", "HalfNormal", "Exponential", "Gamma", "InverseGamma"),
    *("Beta", "Dirichlet", "MultivariateNormal", "Wishart", "Bernoulli", "Categorical", "Poisson"),
    *("InverseWishart", "MultivariateStudentT"),
)


def _recipe(marginal: dist.Distribution) -> dict[str, Any] | None:
    independent = 0
    while isinstance(marginal, dist.Independent):
        independent, marginal = independent + marginal.reinterpreted_batch_ndims, marginal.base
    family = type(marginal).__name__
    if family not in _STORED_FAMILIES or type(marginal) is not getattr(dist, family):
        return None
    parameters = {name: np.asarray(value) for name, value, _ in marginal.parameters()}
    shape = marginal.batch_shape
    return {"family": family, "parameters": parameters, "shape": shape, "independent": independent}


def _from_recipe(family: str, parameters: Arrays, shape: Any, independent: int) -> Any:
    if family not in _STORED_FAMILIES:
        raise ValueError(f"unknown family {family!r}")
    return getattr(dist, family)(**parameters).expand(shape).independent(independent)
