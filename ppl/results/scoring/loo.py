"""Leave-one-out scores of all the rows of a fit, in bounded memory."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl.effects.recording import total
from ppl.errors import DataError, InferenceError, StructureError
from ppl.results import diagnostics, pareto
from ppl.results.fit import Fit
from ppl.results.posteriors.kinds import Arrays, Draws, Point
from ppl.results.prediction.sampling import flat_chains
from ppl.results.scoring.likelihood import Pointwise, counted, pointwise, pointwise_on
from ppl.results.scoring.psis import LeftOut, Scores, is_even, tail_length
from ppl.results.storage.contents import fitted_observations
from ppl.runtime.batching import map_rows, map_rows_on_host
from ppl.runtime.precision import precision
from ppl.runtime.program import stage
from ppl.runtime.randomness import resolve_seed
from ppl.structure.elimination import Elimination
from ppl.structure.graphs.models import placeholders
from ppl.tracing.chunks import Windows
from ppl.tracing.observations import observations

_FEWEST_DRAWS, _FEWEST_EFFECTIVE_DRAWS = 100, 20
_HELD_ENTRIES = 2**23  # of the rows' largest weights
_CHUNK_ENTRIES = 2**22  # of the log likelihoods that are computed at once
_MOST_JUDGED = 1000  # elements of a site whose effective sample sizes are averaged


@dataclass(frozen=True)
class Loo:
    """The scores of a fit's observations, site after site."""

    elpd: np.ndarray
    in_sample: np.ndarray
    is_unreliable: np.ndarray
    flaw: str | None  # of the correction for an approximate posterior


def all_observations(name: str, fit: Fit) -> Mapping[str, np.ndarray]:
    """The observed values, with NaN in the gaps. Data that are read in parts take a pass."""
    if (windows := _windows(name, fit)) is None:
        return fitted_observations(fit)
    with precision(fit.dtype):
        return windows.joined(map(observations, windows.as_fitted()))


def loo(name: str, fit: Fit, sites: list[str]) -> Loo:
    """PSIS-LOO of the observations of these sites. `name` is the fit's, for messages."""
    if isinstance(fit._posterior, Point):
        raise InferenceError(
            f"LOO needs a posterior, but {name!r} is a point estimate. Use mcmc.fit or laplace.fit."
        )
    with precision(fit.dtype):
        windows, fitted, seed = _windows(name, fit), fit._origin.problem, resolve_seed(fit.seed)
        leading, draws = flat_chains(fit, seed)
        if windows:
            draws = _shared_draws(name, windows, draws)
        log_ratios, flaw = _log_ratios(fit, windows, draws, math.prod(leading))
        score = functools.partial(_score, name, log_ratios, _efficiency(fit))
        if windows is None:
            by_site = score(pointwise(fit, None, seed, by_row=True), observations(fitted))
        else:
            terms = functools.partial(pointwise_on, fit, draws=draws, count=len(log_ratios))
            by_site = windows.joined(score(terms(part), observations(part)) for part in windows)
    table = np.concatenate([by_site[site].reshape(-1, len(Scores._fields)) for site in sites])
    elpd, in_sample, k = table[~np.isnan(table[:, 0])].T
    return Loo(elpd, in_sample, k > _highest_k(len(log_ratios)), flaw)


def _highest_k(draws: int) -> float:
    """Fewer draws need a lighter tail (Vehtari, Simpson, Gelman, Yao & Gabry, 2024)."""
    return min(1 - 1 / math.log10(draws), pareto.UNRELIABLE)


def _windows(name: str, fit: Fit) -> Windows | None:
    """The parts in which the fit's data were read, if they were."""
    if "rows_held" not in fit.diagnostics:
        return None
    if (windows := fit._origin.windows) is None:
        raise DataError(
            f"The fit {name!r} read {fit.diagnostics['rows']:,} rows in parts, and a stored fit "
            f"keeps only {fit.diagnostics['rows_held']:,} of them. Compare such fits before they "
            "are stored, or score held-out rows with fit.log_likelihood(rows)."
        )
    return windows


def _shared_draws(name: str, windows: Windows, draws: Arrays) -> Arrays:
    """The draws of the latents that all the parts have. The others must be summed out."""
    latents = windows.first.latents
    for site in latents.values():
        if windows.plate in site.axes and not site.finite:
            raise StructureError(
                f"The fit {name!r} read its rows in parts, so it has draws of {site.name!r} for "
                "only some of them. Score held-out rows with fit.log_likelihood(rows)."
            )
    return {key: draws[key] for key, site in latents.items() if windows.plate not in site.axes}


def _log_ratios(
    fit: Fit, windows: Windows | None, draws: Arrays, count: int
) -> tuple[np.ndarray, str | None]:
    """log p - log q at each draw from q, or else zeros and why there is no correction."""
    log_ratios = fit._posterior.log_ratios
    if log_ratios is None:
        is_approximate = fit.diagnostics.get("pareto_k", 0) != 0
        return np.zeros(count), "its density is not known" if is_approximate else None
    from scipy.special import softmax

    found = log_ratios.values()
    for number in range(1, windows.count) if windows else ():
        found += _rows_log_density(windows, number, draws, fit.params, count)
    found[~np.isfinite(found)] = -np.inf
    with np.errstate(invalid="ignore"):
        k, shares = pareto.pareto_k(found), softmax(found)
    is_light = k <= _highest_k(count) or is_even(shares.max(), count)
    if is_light and 1 / (shares**2).sum() >= _FEWEST_EFFECTIVE_DRAWS:
        return found, None
    # Weights that fall on a few draws would score a point estimate, which flatters a large model.
    flaw = f"it is too far from the posterior (the Pareto k of its weights is {k:.1f})"
    return np.where(found > -np.inf, 0, found), flaw


def _rows_log_density(
    windows: Any, number: int, draws: Arrays, params: Mapping[str, Any], count: int
) -> np.ndarray:
    """What the rows of one part add to the log joint, at each draw."""
    part = windows.read(number)
    own = [name for name in part.latents if name not in draws]
    hidden = Elimination(part, own) if own else None

    def log_density(draw: Arrays, _: Any) -> Any:
        values = {**params, **draw}
        terms = part.log_terms({**placeholders(part, own), **values})
        of_rows = {name for name in terms if windows.plate in part.sites[name].axes}
        if hidden is None:
            return total({name: terms[name] for name in of_rows})
        common = total({name: x for name, x in terms.items() if name not in of_rows})
        return hidden.log_joint(values) - common

    rows = draws, np.arange(count)
    return map_rows(stage(log_density, *jax.tree.map(lambda x: x[0], rows)), *rows)


def _efficiency(fit: Fit) -> float:
    """The mean effective sample size of the sites, as a share of the draws, as ArviZ takes it."""
    if not isinstance(fit._posterior, Draws) or fit._posterior.shape[0] == 1:
        return 1.0
    shares, weights = [], []
    for draws in fit._posterior.chains.values():
        flat = draws.reshape(*draws.shape[:2], -1)
        step = flat.shape[2] // _MOST_JUDGED + 1
        shares.append(diagnostics.ess(flat[..., ::step]) / math.prod(draws.shape[:2]))
        weights.append(np.full(len(shares[-1]), step))
    found = np.nan_to_num(np.concatenate([np.empty(0), *shares]), nan=1.0)
    return float(np.average(found, weights=np.concatenate(weights))) if found.size else 1.0


def _score(
    name: str, log_ratios: np.ndarray, efficiency: float, terms: Pointwise, observed: Arrays
) -> dict[str, np.ndarray]:
    """Each site's `Scores` along a last axis, with NaN for the terms that are not there."""
    usable = np.flatnonzero(log_ratios > -np.inf)
    if len(usable) < _FEWEST_DRAWS:
        raise InferenceError(
            f"LOO needs at least {_FEWEST_DRAWS} draws, with finite log likelihoods; {name!r} has "
            f"{len(usable)}. Use mcmc.fit, with more draws."
        )
    shapes = jax.eval_shape(terms.function, *terms.at(0))
    flags = {site: counted(observed[site], x.ndim) for site, x in shapes.items()}
    positions = np.flatnonzero(np.concatenate([x.ravel() for x in flags.values()]))
    table = np.full((sum(x.size for x in flags.values()), len(Scores._fields)), np.nan)
    tail = tail_length(len(usable), efficiency)
    for rows in _even_parts(positions, _HELD_ENTRIES // tail):
        left_out = LeftOut(len(rows), log_ratios[usable], tail)
        evaluate = _evaluator(terms, list(flags), rows, len(usable))
        for draws in _even_parts(usable, _CHUNK_ENTRIES // max(len(rows), terms.width)):
            left_out.add(_finite(name, evaluate(draws)))
        table[rows] = np.column_stack(left_out.scores())
        del left_out  # before the next is made
    tables = np.split(table, np.cumsum([x.size for x in flags.values()])[:-1])
    return {
        site: x.reshape(*flags[site].shape, len(Scores._fields))
        for site, x in zip(flags, tables, strict=True)
    }


def _even_parts(items: np.ndarray, most: int) -> list[np.ndarray]:
    return np.array_split(items, -(-len(items) // max(most, 1))) if len(items) else []


def _evaluator(
    terms: Pointwise, sites: list[str], rows: np.ndarray, count: int
) -> Callable[[np.ndarray], np.ndarray]:
    """A function from the numbers of some draws to the log likelihoods (draw, row) of `rows`."""

    def chosen(*draw: Any) -> Any:
        by_site = terms.function(*draw)
        return jnp.concatenate([jnp.ravel(by_site[site]) for site in sites])[rows]

    if terms.is_light and count * len(rows) <= _CHUNK_ENTRIES:
        return lambda draws: map_rows_on_host(chosen, *terms.at(draws))
    program = stage(chosen, *terms.at(0))
    return lambda draws: map_rows(program, *terms.at(draws))


def _finite(name: str, terms: np.ndarray) -> np.ndarray:
    if not np.isfinite(terms).all():
        raise InferenceError(
            f"LOO needs finite log likelihoods, but {name!r} has a draw at which one is "
            f"{terms[~np.isfinite(terms)][0]}. Use mcmc.fit."
        )
    return terms
