"""The result of every engine."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import jax
import numpy as np

from ppl.results import export, likelihood, pickling, plots, prediction, sampling, storage, summary
from ppl.results.deferred import Resolving
from ppl.results.origin import Origin
from ppl.results.posteriors import Posterior, read_only
from ppl.results.record import FitRecord
from ppl.results.table import Table
from ppl.runtime.precision import resolve_dtype
from ppl.tracing.problem import Problem


@dataclass(frozen=True, eq=False, repr=False)
class Fit(FitRecord):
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

    def sample(self, n: int, data: Any = None, *, seed: int | None = None) -> dict[str, np.ndarray]:
        """Draw from the posterior: `{name: (n, ...)}`.

        With new observed rows as `data`, global sites keep their posterior, and the rows' own
        latents are inferred.
        """
        return sampling.sample(self, n, data, seed)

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
        return prediction.predict(self, data, draws, seed, model, keep_observed)

    def reconstruct(
        self, data: Any = None, *, draws: int = 1, seed: int | None = None
    ) -> dict[str, np.ndarray]:
        """Infer the latents of these rows, as `sample` does, and draw the observed sites afresh.

        An autoencoder encodes and decodes. The result is `{name: (draws, ...)}`, for all sites.
        """
        return prediction.reconstruct(self, data, draws, seed)

    def log_likelihood(self, data: Any = None, *, seed: int | None = None) -> dict[str, np.ndarray]:
        """Each observation's log density at each draw: `{name: (chain, draw, ...)}`.

        The terms of missing and masked rows are 0. `data` may hold rows that were not fitted.
        """
        return likelihood.log_likelihood(self, data, seed)

    def summary(
        self,
        names: Collection[str] | None = None,
        *,
        quantiles: Sequence[float] = (0.05, 0.5, 0.95),
    ) -> Table:
        """A table with a row for each element of these sites, by default of all."""
        return summary.summarise(self, names, quantiles)

    def to_arviz(self, *, log_likelihood: bool = True, predictive: bool = False) -> Any:
        """The fit as the installed ArviZ holds one, with the plates' labels as coordinates."""
        return export.to_arviz(self, log_likelihood, predictive)

    def plot(self, names: Collection[str] | None = None) -> Any:
        """A Matplotlib figure of the chains, or of the objective and the marginals."""
        return plots.plot(self, names)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit and its data to one file, for `ppl.load`."""
        storage.save(self, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduced(self)

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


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
