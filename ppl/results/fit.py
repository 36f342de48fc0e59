"""The result of every engine."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ppl.distributions import Distribution
from ppl.errors import InferenceError, ModelError, suggest
from ppl.results.deferred import Resolving
from ppl.results.origin import Origin
from ppl.results.posteriors import Arrays, Draws, Posterior, read_only
from ppl.runtime.precision import resolve_dtype
from ppl.tracing.problem import Problem
from ppl.tracing.survey import SiteInfo

if TYPE_CHECKING:
    from ppl.results.table import Table

_MOST_STATES = 10**6


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A posterior, and how it was found. It is immutable, and its arrays are NumPy.

    >>> import ppl
    >>> from ppl import distributions as dist
    >>> from ppl.inference import mcmc
    >>> def coin(flips=None):
    ...     bias = ppl.sample("bias", dist.Beta(1, 1))
    ...     with ppl.plate("flip", 4):
    ...         ppl.observe("flips", dist.Bernoulli(bias), flips)
    >>> fit = mcmc.fit(coin, [1, 1, 1, 0], seed=0)
    >>> round(float(fit.mean("bias")), 1), fit.predict(draws=200)["flips"].shape
    (0.7, (200, 4))
    """

    _origin: Origin
    _posterior: Posterior
    method: str
    seed: int | None
    dtype: str
    converged: bool
    diagnostics: Mapping[str, Any]
    history: np.ndarray  # the objective at each step, higher being better; empty if there is none
    params: Mapping[str, Any]  # the learnt values of the `param` sites
    log_evidence: float | None
    evidence_kind: str | None  # "exact", "bound" or "estimate"

    @property
    def draws(self) -> Arrays:
        """The Markov chains, `{name: (chain, draw, ...)}`, deterministic sites included."""
        if not isinstance(self._posterior, Draws):
            raise InferenceError(
                f"A fit by {self.method} has no chains: mcmc.fit gives those. "
                "For draws from this posterior, use fit.sample(n)."
            )
        return _ByName(self._posterior.values)

    def mean(self, name: str) -> np.ndarray:
        """The posterior mean of a site. For a point estimate, the point."""
        if self._is_param(name):
            return self.params[name]
        if self._posterior.knows_probs(self._site(name).name):
            return read_only(self.probs(name) @ self._states(name))
        return read_only(self._posterior.mean(name))

    def sd(self, name: str) -> np.ndarray:
        """The posterior standard deviation of a site."""
        if self._posterior.knows_probs(self._site(name).name):
            deviations = self._states(name) - self.mean(name)[..., None]
            return read_only(np.sqrt((self.probs(name) * deviations**2).sum(-1)))
        return read_only(self._posterior.sd(name))

    def probs(self, name: str) -> np.ndarray:
        """The probabilities of a finite site's states, from its lowest, along a last axis."""
        return read_only(self._posterior.probs(name, self._states(name)))

    def marginal(self, name: str) -> Distribution:
        """The posterior of a site as a distribution, where the engine has it in closed form."""
        marginal = self._posterior.marginal(self._site(name).name)
        if marginal is None:
            raise InferenceError(
                f"This fit by {self.method} has no closed form for {name!r}. exact.fit, bp.fit, "
                "laplace.fit and svi.fit have them for some latents; or use fit.sample(n)."
            )
        return marginal

    def sample(self, n: int, data: Any = None, *, seed: int | None = None) -> dict[str, np.ndarray]:
        """Draw from the posterior: `{name: (n, ...)}`.

        With new observed rows as `data`, global sites keep their posterior, and the rows' own
        latents are inferred.
        """
        from ppl.results.sampling import sample

        return sample(self, n, data, seed)

    def predict(
        self,
        data: Any = None,
        *,
        draws: int = 1000,
        seed: int | None = None,
        model: Callable[..., Any] | None = None,
        keep_observed: bool = False,
    ) -> dict[str, np.ndarray]:
        """Draw from the posterior predictive: `{name: (draws, ...)}`.

        Observed entries are drawn afresh, or left as they are with `keep_observed`. Missing entries
        are drawn given the observed ones of their own row or series, so a longer series that ends
        in NaN is a forecast. With new `data`, seen labels keep their posterior, and unseen ones
        come from the hierarchy. `model` may be the fitted one under `ppl.do`. Row i of every call
        with the same number of `draws` uses the same posterior draw.
        """
        from ppl.results.prediction import predict

        return predict(self, data, draws, seed, model, keep_observed)

    def reconstruct(
        self, data: Any = None, *, draws: int = 1, seed: int | None = None
    ) -> dict[str, np.ndarray]:
        """Infer the latents of these rows, as `sample` does, and draw the observed sites afresh.

        An autoencoder encodes and decodes. The result is `{name: (draws, ...)}`, for all sites.
        """
        from ppl.results.prediction import reconstruct

        return reconstruct(self, data, draws, seed)

    def log_likelihood(self, data: Any = None, *, seed: int | None = None) -> dict[str, np.ndarray]:
        """Each observation's log density at each draw: `{name: (chain, draw, ...)}`.

        The terms of missing and masked rows are 0. `data` may hold rows that were not fitted.
        """
        from ppl.results.likelihood import log_likelihood

        return log_likelihood(self, data, seed)

    def summary(
        self,
        names: Collection[str] | None = None,
        *,
        quantiles: Sequence[float] = (0.05, 0.5, 0.95),
    ) -> "Table":
        """A table with a row for each element of these sites, by default of all."""
        from ppl.results.summary import summarise

        return summarise(self, names, quantiles)

    def to_arviz(self, *, log_likelihood: bool = True, predictive: bool = False) -> Any:
        """The fit as the installed ArviZ holds one, with the plates' labels as coordinates."""
        from ppl.results.export import to_arviz

        return to_arviz(self, log_likelihood, predictive)

    def plot(self, names: Collection[str] | None = None) -> Any:
        """A Matplotlib figure of the chains, or of the objective and the marginals."""
        from ppl.results.plots import plot

        return plot(self, names)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit and its data to one file, for `ppl.load`."""
        from ppl.results.storage import save

        save(self, path)

    def __reduce__(self) -> tuple[Any, ...]:
        from ppl.results.pickling import reduced

        return reduced(self)

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _is_param(self, name: str) -> bool:
        return isinstance(name, str) and name in self.params

    def _site(self, name: str) -> SiteInfo:
        """The description of a site that the posterior covers."""
        sites, names = self._origin.sites, self._posterior.names
        if isinstance(name, str) and name in names:
            return sites[name]
        if self._is_param(name):
            raise ModelError(f"{name!r} is a param, which has no posterior: see fit.params.")
        if not isinstance(name, str) or name not in sites:
            raise ModelError(f"There is no site {name!r}. {suggest(name, [*names, *self.params])}")
        if sites[name].kind == "observe":
            mend = "see fit.predict()"
            if not sites[name].complete:
                mend = "fit.predict(keep_observed=True) fills in its missing entries"
            raise ModelError(f"{name!r} is observed, so it has no posterior: {mend}.")
        raise InferenceError(
            f"This fit by {self.method} holds no posterior of the {sites[name].kind} site {name!r}."
            " fit.predict() draws every latent and deterministic site."
        )

    def _states(self, name: str) -> np.ndarray:
        """The values that a finite site can take."""
        site = self._site(name)
        low, high = site.bounds
        if site.discrete and not site.finite and site.kind == "deterministic":
            draws = self._posterior.chains[name]
            low, high = min(0, int(draws.min())), 1 if draws.dtype == bool else int(draws.max())
        if not site.discrete or not high - low < _MOST_STATES:
            raise ModelError(
                f"probs needs a site with a fixed, finite set of states, but {name!r} is "
                f"{site.support or 'continuous'}. Use fit.mean, fit.sd or fit.sample."
            )
        return np.arange(int(low), int(high) + 1)


class _ByName(Mapping[str, np.ndarray]):
    """Arrays by site, which offers the nearest name for a misspelt one."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            raise KeyError(f"There are no draws of {name!r}. {suggest(name, self._arrays)}")
        return self._arrays[name]

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    def __iter__(self) -> Any:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ByName, (dict(self._arrays),)

    def __repr__(self) -> str:
        return repr(dict(self._arrays))


def make_fit(
    problem: Problem | Origin,
    posterior: Posterior,
    *,
    method: str,
    seed: int | None,
    dtype: Any,
    converged: bool,
    diagnostics: Mapping[str, Any],
    history: Any = None,
    params: Mapping[str, Any] | None = None,
    log_evidence: float | None = None,
    evidence_kind: str | None = None,
) -> Fit:
    """Build an engine's result. An `Origin` in place of the problem saves tracing the model."""
    windows = None
    if isinstance(problem, Problem) and (windows := problem.windows):
        held = problem.plates[windows.plate].size
        diagnostics = {**diagnostics, "rows": windows.size, "rows_held": held}
        problem = replace(problem, windows=None)
    origin = Origin.of(problem)
    if windows:
        origin.windows = windows
    return Fit(
        origin,
        posterior,
        method=method,
        seed=seed,
        dtype=resolve_dtype(dtype),
        converged=bool(converged),
        diagnostics=Resolving({key: _on_host(x) for key, x in diagnostics.items()}),
        history=read_only(np.array(() if history is None else history, float)),
        params=MappingProxyType(
            {name: jax.tree.map(_array_on_host, tree) for name, tree in (params or {}).items()}
        ),
        log_evidence=None if log_evidence is None else float(log_evidence),
        evidence_kind=evidence_kind,
    )


def _array_on_host(leaf: Any) -> Any:
    is_array = isinstance(leaf, np.ndarray | jax.Array) and isinstance(leaf.dtype, np.dtype)
    return read_only(np.array(leaf)) if is_array else leaf


def _on_host(value: Any) -> Any:
    value = _array_on_host(value)
    return value.item() if isinstance(value, np.ndarray | np.generic) and not value.ndim else value
