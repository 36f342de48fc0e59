"""Comparing fits by how well they predict left-out observations."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from ppl.errors import ConvergenceWarning, DataError, ModelError
from ppl.results.fit import Fit
from ppl.results.reports.table import Table
from ppl.runtime.user_code.source import warn
from ppl.tracing.checks.sites import unknown_name

if TYPE_CHECKING:
    from ppl.results.scoring.loo import Loo


def compare(fits: Mapping[str, Fit], *, site: str | None = None) -> Table:
    """Rank fits of the same observations by leave-one-out cross-validation.

    The estimate is PSIS-LOO (Vehtari, Gelman & Gabry, 2017), so nothing is refitted. The draws of
    an approximate posterior are first weighted toward the true one (Magnusson et al., 2019). A
    `ConvergenceWarning` says if an estimate is unreliable.

    Args:
        fits: Maps a name of your choice to each `Fit`.
        site: The one observed site to score, as when one of the models also imputes a covariate. By
            default all observed sites are scored.

    Returns:
        A table with a row for each fit, best first. `elpd` is the expected log predictive density,
        and `se` its standard error. `elpd_diff` is how far a fit is below the best, and `diff_se`
        the standard error of that. `p_loo` is the effective number of parameters. `high_k` counts
        the observations whose Pareto k is too high for their estimate to be trusted.

    Raises:
        ModelError: If `fits` is not a mapping of fits, or `site` is not observed in each of them.
        DataError: If the fits are not of the same observations in the same order.
        InferenceError: If a fit is a point estimate, or has too few draws.

    >>> import ppl
    >>> from ppl import distributions as dist
    >>> from ppl.inference import laplace
    >>> def model(y, prior_mean):
    ...     mean = ppl.sample("mean", dist.Normal(prior_mean, 0.1))
    ...     ppl.observe("y", dist.Normal(mean, 1), y)
    >>> y = [0.3, -0.8, 0.1, 0.5]
    >>> far, near = laplace.fit(model, (y, 3), seed=0), laplace.fit(model, (y, 0), seed=0)
    >>> ppl.compare({"far": far, "near": near}).index
    ('near', 'far')
    """
    from ppl.results.scoring.loo import loo  # here, to keep `import ppl` quick

    if not (isinstance(fits, Mapping) and fits and all(isinstance(f, Fit) for f in fits.values())):
        raise ModelError("compare takes fits by name, as in {'pooled': fit, 'partial': other}.")
    sites = _paired_sites(fits, site)
    results = {name: loo(name, fit, sites[name]) for name, fit in fits.items()}
    first, *others = fits
    for name in others:
        if (counts := [len(results[key].elpd) for key in (first, name)])[0] != counts[1]:
            raise _not_comparable(first, name, f"they have {counts[0]:,} and {counts[1]:,} terms")
    pointwise = np.array([scores.elpd for scores in results.values()])
    elpd, root_n = pointwise.sum(1), np.sqrt(pointwise.shape[1])
    order = np.argsort(-elpd, kind="stable")
    columns = {
        "elpd": elpd,
        "se": root_n * pointwise.std(1),
        "elpd_diff": elpd.max() - elpd,
        "diff_se": root_n * (pointwise - pointwise[order[0]]).std(1),
        "p_loo": np.array([scores.in_sample.sum() for scores in results.values()]) - elpd,
        "high_k": np.array([scores.is_unreliable.sum() for scores in results.values()]),
    }
    notes = [note for name in results if (note := _reliability_warning(name, results[name]))]
    notes += [f"The fit {name!r} has not converged." for name in fits if not fits[name].converged]
    if notes:
        warn(" ".join(notes), ConvergenceWarning)
    return Table(
        [str(list(fits)[i]) for i in order],
        {name: column[order] for name, column in columns.items()},
        title=f"PSIS-LOO on {pointwise.shape[1]:,} observations, best first",
        notes=notes,
        decimals={**dict.fromkeys(columns, 1), "high_k": 0},
    )


def _reliability_warning(name: str, scores: "Loo") -> str | None:
    """Return a sentence on why a fit's score cannot be trusted, or None if it can."""
    if scores.uncorrected_reason:
        return (
            f"LOO is unreliable for {name!r}, an approximation that is scored uncorrected: "
            f"{scores.uncorrected_reason}. Do not rank it by this table: fit it with mcmc.fit."
        )
    if count := scores.is_unreliable.sum():
        return (
            f"LOO is unreliable for {count} of the observations in {name!r}: each has too much "
            "influence on the posterior. Hold rows out, and score them with "
            "fit.log_likelihood(rows)."
        )
    return None


def _paired_sites(fits: Mapping[str, Fit], only: str | None) -> dict[str, list[str]]:
    """Return the sites to score in each fit, ordered so that their observations line up.

    Raises:
        DataError: If the fits are not of the same observations.
    """
    from ppl.results.scoring.loo import all_observations

    first = next(iter(fits))
    sites: dict[str, list[str]] = {}
    for name, fit in fits.items():
        observed = all_observations(name, fit)
        if only is not None and only not in observed:
            raise unknown_name(only, f"For the fit {name!r}, site", observed, "observed site")
        observed = observed if only is None else {only: observed[only]}
        if not observed:
            raise DataError(f"The fit {name!r} has no observed site, so nothing to leave out.")
        # Sites are paired by name if the names agree, and otherwise by their order.
        sites[name] = sites[first] if set(sites.get(first, ())) == set(observed) else list(observed)
        values = np.concatenate([observed[site].ravel() for site in sites[name]]).astype(float)
        values = values[~np.isnan(values)]
        kinds = {fit._origin.sites[site].discrete for site in observed}
        if name == first:
            expected, expected_kinds = values, kinds
        elif difference := _difference(expected, values):
            raise _not_comparable(first, name, difference)
        elif kinds != expected_kinds:
            difference = "one gives them probabilities and the other densities"
            raise _not_comparable(first, name, difference)
    return sites


def _difference(expected: np.ndarray, values: np.ndarray) -> str | None:
    """Describe the first difference between two vectors of observations, if there is one."""
    if len(expected) != len(values):
        return f"they have {len(expected):,} and {len(values):,} terms"
    for i in np.flatnonzero(~np.isclose(expected, values, rtol=1e-6, atol=0))[:1]:
        return f"observed value {i} is {expected[i]:.8g} and {values[i]:.8g}"
    return None


def _not_comparable(first: str, other: str, difference: str) -> DataError:
    return DataError(
        f"{first!r} and {other!r} cannot be compared: {difference}. Fit both to the same "
        "observations, in the same order and on the same scale, or choose one with site=."
    )
