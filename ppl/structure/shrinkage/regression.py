"""A shrinkage regression in the form that its sampler takes, and deriving that from a model."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions.special import LOG_SQRT_2PI
from ppl.runtime.jaxpr.evaluation import SlotValues, run_on_host
from ppl.runtime.program import stage
from ppl.runtime.types import AnyArray
from ppl.structure.shrinkage import MOST_GLOBALS
from ppl.structure.shrinkage.locality import Variance, find_locals, find_summands
from ppl.structure.shrinkage.predictor import (
    NoShrinkage,
    choose_coefficients,
    find_multipliers,
    linear_form,
)
from ppl.structure.shrinkage.terms import Response, Terms
from ppl.tracing.problem import Problem

_LARGEST_MATRIX = 2**24  # entries


class Scales(NamedTuple):
    """All that the global and the local latents decide.

    The first three have an entry for each shrunk coefficient.
    """

    variances: jax.Array  # of the coefficients, each of which is a site's entry times a multiplier
    multipliers: jax.Array
    local_terms: jax.Array  # the terms of the log density that each one's local latents change
    global_term: jax.Array  # the rest, without the coefficients' priors and the squared residuals
    precision: jax.Array  # of the noise in each row, or in all


class Rows(NamedTuple):
    """The likelihood: `offset + shrunk @ β + fixed @ α + shifts @ globals` predicts `values`."""

    shrunk: np.ndarray
    fixed: np.ndarray
    shifts: np.ndarray
    offset: np.ndarray
    values: np.ndarray


class Regression:
    """A linear or logistic regression with a global-local prior.

    Attributes:
        shrunk: The sites of the coefficients β, whose prior variances depend on other latents.
        fixed: The sites of the coefficients α, whose priors are flat or fully known.
        global_sites: The global latents.
        local_sites: For each local latent, the number of the first coefficient that it scales.
        rows: The likelihood, which is compressed to sufficient statistics if possible.
        fixed_means: The prior means of α. `rows` are those of α less these.
        fixed_precisions: The prior precisions of α, which are 0 under a flat prior.
    """

    def __init__(self, terms: Terms, name: str) -> None:
        """Raises `NoShrinkage` unless the observed site `name` is the response of one."""
        self.terms, self._response = terms, terms.responses[name]
        response: Response = self._response
        if not terms.varying.isdisjoint([response.value, response.weight]):
            raise NoShrinkage
        sites = choose_coefficients(terms, name)
        if not sites or self.size(sites) * terms.size(response.value) > _LARGEST_MATRIX:
            raise NoShrinkage
        self._multipliers = find_multipliers(terms, response.predictor, sites)
        self.shrunk = [k for k in sites if self._variance_of(k).parts]
        self.fixed = [k for k in sites if k not in self.shrunk]
        if not self.shrunk or any(terms.priors[k].scale is None for k in self.shrunk):
            raise NoShrinkage
        others = [slot for k, slot in terms.totals.items() if k not in (name, *sites)]
        self._summands = find_summands(terms, others)
        self._split_scales([k for k in terms.free if k not in sites])
        self._read_priors()
        self._read_rows()

    @property
    def is_logistic(self) -> bool:
        return self._response.scale is None

    def size(self, sites: Sequence[str]) -> int:
        return sum(self.terms.size(self.terms.free[name]) for name in sites)

    def _variance_of(self, name: str) -> Variance:
        terms, parts = self.terms, [(x.slot, x.shape) for x in self._multipliers[name]]
        if (scale := terms.priors[name].scale) in terms.varying:
            parts.append((scale, terms.shape(terms.free[name])))
        return Variance(self.size([name]), parts)

    def _split_scales(self, names: list[str]) -> None:
        """Divide the latents that are not coefficients into local and global ones."""
        variances = [self._variance_of(name) for name in self.shrunk]
        noise = [] if self.is_logistic else [self._response.scale]
        unshifted = [name for name in names if name not in self._multipliers]
        self._locals = find_locals(self.terms, unshifted, variances, self._summands, noise)
        self.local_sites = {k: self._locals.sites[k] for k in names if k in self._locals.sites}
        self.global_sites = [name for name in names if name not in self.local_sites]
        if not self.local_sites or self.size(self.global_sites) > MOST_GLOBALS:
            raise NoShrinkage

    def _known(self, slot: int | None, name: str, default: float) -> np.ndarray:
        """A parameter of a prior, for each of the site's entries."""
        if slot in self.terms.varying:
            raise NoShrinkage
        value = default if slot is None else self.terms.data(slot)
        return np.broadcast_to(value, self.terms.shape(self.terms.free[name])).ravel()

    def _read_priors(self) -> None:
        priors = self.terms.priors
        if any(self._known(priors[name].loc, name, 0.0).any() for name in self.shrunk):
            raise NoShrinkage
        self.fixed_means = np.hstack([[], *(self._known(priors[k].loc, k, 0) for k in self.fixed)])
        scales = np.hstack([[], *(self._known(priors[k].scale, k, np.inf) for k in self.fixed)])
        self.fixed_precisions = scales**-2.0

    def _read_rows(self) -> None:
        terms, response = self.terms, self._response
        offset, matrices = linear_form(terms, response.predictor, self._multipliers)
        weights = np.broadcast_to(terms.data(response.weight), terms.shape(response.value)).ravel()
        self._is_used = weights != 0
        self._weights = weights = weights[self._is_used].astype(float)

        def joined(names: list[str]) -> np.ndarray:
            parts = [matrices.get(k, np.zeros((len(offset), self.size([k])))) for k in names]
            return np.hstack([np.zeros((len(offset), 0)), *parts])

        shrunk, fixed, shifts = map(joined, [self.shrunk, self.fixed, self.global_sites])
        values = terms.data(response.value).ravel().astype(float)
        parts = shrunk, fixed, shifts, offset + fixed @ self.fixed_means, values
        self.rows = rows = Rows(*(part[self._is_used] for part in parts))
        is_weighted = (weights != 1).any() if self.is_logistic else (weights < 0).any()
        if is_weighted or not weights.size or not all(np.isfinite(x).all() for x in rows):
            raise NoShrinkage
        flat = rows.fixed[:, self.fixed_precisions == 0]
        if flat.size and np.linalg.matrix_rank(flat) < flat.shape[1]:
            raise NoShrinkage  # The posterior is improper, which NUTS explains.
        if not self.is_logistic:
            self.rows = _compressed(rows, np.sqrt(weights), self._has_one_scale)

    @property
    def _has_one_scale(self) -> bool:
        return self.terms.size(self.terms.origin(self._response.scale)) == 1

    def scales(self, global_values: AnyArray, local_values: AnyArray) -> Scales:
        """The scales at the flat, unconstrained values of these latents. It can be traced."""
        terms = self.terms
        free = self.by_site(global_values, self.global_sites)
        free |= self.by_site(local_values, list(self.local_sites))
        slots = [x.slot for x in self._summands]
        slots += [x.slot for name in self.shrunk for x in self._multipliers[name]]
        slots += [terms.priors[name].scale for name in self.shrunk]
        slots += [] if self.is_logistic else [terms.origin(self._response.scale)]
        values = terms.evaluate(slots, free, {})
        sds, multipliers = zip(*(self._sd(name, values) for name in self.shrunk), strict=True)
        variances = jnp.concatenate(sds) ** 2
        global_term, precision = self._noise(values)
        local_terms = jnp.zeros_like(variances)
        for slot, weight in self._summands:
            own = weight * jnp.ravel(values[slot])
            if (start := self._locals.summands.get(slot)) is None:
                global_term += own.sum()
            else:
                local_terms += jnp.pad(own, (start, len(variances) - start - len(own)))
        return Scales(variances, jnp.concatenate(multipliers), local_terms, global_term, precision)

    def by_site(self, vector: AnyArray, names: Sequence[str]) -> dict[str, AnyArray]:
        """Split a vector that holds the entries of some sites in turn."""
        ends = np.cumsum([0, *(self.size([name]) for name in names)])
        shapes = [self.terms.shape(self.terms.free[name]) for name in names]
        pieces = zip(names, ends, ends[1:], shapes, strict=False)
        return {name: vector[start:end].reshape(shape) for name, start, end, shape in pieces}

    def _sd(self, name: str, values: SlotValues) -> tuple[jax.Array, jax.Array]:
        """The prior sds of a site's coefficients, up to their signs, and their multipliers."""
        product = jnp.ones(self.size([name]))
        for slot, shape, divides in self._multipliers[name]:
            own = jnp.broadcast_to(values[slot], shape) if shape else jnp.ravel(values[slot])[:1]
            product = product / own.ravel() if divides else product * own.ravel()
        scale = _if_positive(values[self.terms.priors[name].scale])
        return product * jnp.broadcast_to(
            scale, self.terms.problem.sites[name].shape
        ).ravel(), product

    def _noise(self, values: SlotValues) -> tuple[jax.Array, jax.Array]:
        """The log normalising constant of the likelihood, and the precision of its noise."""
        if self.is_logistic:
            return jnp.zeros(()), jnp.ones(1)
        scale = _if_positive(values[self.terms.origin(self._response.scale)])
        if self._has_one_scale:
            scale, weights = scale.ravel(), self._weights.sum()
        else:
            scale = jnp.broadcast_to(scale, self.terms.shape(self._response.value)).ravel()
            scale, weights = scale if self._is_used.all() else scale[self._is_used], self._weights
        return -jnp.sum(weights * (jnp.log(scale) + LOG_SQRT_2PI)), scale**-2

    def agrees_with_model(self) -> bool:
        """Whether this form has the model's log density, up to a constant, at three points."""
        rng, terms, rows = np.random.default_rng(0), self.terms, self.rows
        groups = self.global_sites, list(self.local_sites), self.shrunk, self.fixed
        program = stage(self.scales, *(np.zeros(self.size(names)) for names in groups[:2]))
        totals, errors = [], []
        for _ in range(3):
            point = [rng.uniform(-1, 1, self.size(names)) for names in groups]
            free = self.by_site(np.concatenate(point), [k for names in groups for k in names])
            found = run_on_host(terms.block, terms.types, terms.constants, jax.tree.leaves(free))
            totals.append(sum(found[: len(terms.totals)]))
            scales, fixed = program.on_host(*point[:2]), point[3] - self.fixed_means
            shrunk = scales.multipliers * point[2]
            errors.append(totals[-1] - self._log_prior(scales, shrunk, fixed))
            predictor = rows.offset + rows.shifts @ point[0] + rows.shrunk @ shrunk
            errors[-1] -= self._log_likelihood(scales, predictor + rows.fixed @ fixed)
        return bool(np.ptp(errors) <= 1e-9 * (1 + np.abs(totals).max()))

    def _log_prior(self, scales: Scales, shrunk: np.ndarray, fixed: np.ndarray) -> float:
        squares = shrunk**2 / scales.variances + np.log(scales.variances / scales.multipliers**2)
        total = scales.global_term + scales.local_terms.sum()
        return float(total - (squares.sum() + self.fixed_precisions @ fixed**2) / 2)

    def _log_likelihood(self, scales: Scales, predictor: np.ndarray) -> float:
        if self.is_logistic:
            return -np.logaddexp(0, (1 - 2 * self.rows.values) * predictor).sum()
        return float(-np.sum(scales.precision * (self.rows.values - predictor) ** 2) / 2)


def _if_positive(scale: AnyArray) -> jax.Array:
    return jnp.where(scale > 0, scale, math.nan)


def _compressed(rows: Rows, root_weights: np.ndarray, has_one_scale: bool) -> Rows:
    """Give normal rows unit weights, and replace them by a triangular factor if that is shorter."""
    table = np.column_stack([*rows[:3], rows.values - rows.offset]) * root_weights[:, None]
    if has_one_scale and len(table) > table.shape[1]:
        table = np.asarray(np.linalg.qr(table, mode="r"))
    shrunk, fixed, shifts, values = np.split(table, np.cumsum([x.shape[1] for x in rows[:3]]), 1)
    return Rows(shrunk, fixed, shifts, np.zeros(len(table)), values[:, 0])


def find_regression(problem: Problem) -> Regression | None:
    """The model as a shrinkage regression, if it is one. Its latents must all be continuous."""
    terms = Terms(problem)
    for name in terms.responses:
        try:
            with np.errstate(all="ignore"):
                regression = Regression(terms, name)
                if regression.agrees_with_model():
                    return regression
        except NoShrinkage:
            continue
    return None
