"""Choosing the rewrites for a model, and checking them against its own density."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions.special import LOG_SQRT_2PI
from ppl.errors import ModelError, StructureError
from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.evaluation import SlotValues
from ppl.runtime.precision import float_type
from ppl.runtime.program import stage
from ppl.runtime.types import AnyArray
from ppl.structure.graphs.graph import Numbers
from ppl.structure.rewrites import duplicates, hierarchy, recentring, regression, skew
from ppl.structure.rewrites.effects import Conditional, GroupEffects, find_effects, integrate
from ppl.structure.rewrites.hierarchy import Hierarchy, Recentred
from ppl.structure.rewrites.traced import TracedModel
from ppl.tracing.problem import Problem, Values
from ppl.tracing.survey import SiteInfo
from ppl.tracing.unconstrained import Space

# A problem's log density on its continuous latents, as a function of a vector and of params.
LogDensity = Callable[[jax.Array, Values | None], jax.Array]
DensityOf = Callable[[Problem], LogDensity]
_CHECKS = 3
_MOST_SKEWED = 12  # the most scale sites that get a skew correction, and entries in each


class Rewritten:
    """A model's density in fewer or better coordinates, with the map back to its own coordinates.

    The methods take a `tuning`. For each `recentred` site it holds a Gaussian approximation to the
    likelihood (see `hierarchy`), and for each `skewed` site the parameters of a skew correction
    (see `skew`).
    """

    def __init__(
        self,
        model: TracedModel,
        density_of: DensityOf,
        recentred: Mapping[str, Recentred],
        effects: GroupEffects | None,
        compress: bool,
    ) -> None:
        problem, integrated = model.problem, effects.axes if effects else {}
        recentred = {name: site for name, site in recentred.items() if name not in integrated}
        self.effects, self.hierarchy = effects, Hierarchy(model, recentred, integrated)
        self.recentred = list(recentred)
        self.original = Space(problem, model.free)
        self.space = Space(problem, [name for name in model.free if name not in integrated])
        self.untuned = self.hierarchy.untuned()
        self.noise_shape = (effects.per_group, effects.count) if effects else (0, 0)
        self._groupings = {name: site.grouping for name, site in recentred.items()}
        self._groupings |= {name: hierarchy.own_grouping(model, name) for name in integrated}
        if self._groupings:
            wrapped = recentring.Recentre(problem.model, self._groupings, recentred)
            flat = {
                recentring.likelihood_name(k): recentring.Likelihood.of(self.untuned[k], x.grouping)
                for k, x in recentred.items()
            }
            model = TracedModel(replace(problem, model=wrapped), flat)
        scales = [
            k for k in self.space.shapes if _is_scale(problem.sites[k]) and k not in recentred
        ]
        self.skewed = scales[:_MOST_SKEWED] if self._groupings else []
        self.untuned |= {name: skew.no_skew(self.space.shapes[name]) for name in self.skewed}
        self._model, self._density_of = model, density_of
        self._normals: dict[str, regression.AllRows | regression.CompressedRows] = {}
        self._merged: dict[str, duplicates.MergedRows] = {}
        for name in model.rows if compress else ():
            self._compress(name, self._separation(name))

    def _separation(self, name: str) -> regression.Separation | None:
        """For a site that reads integrated effects, say which rows must not be combined."""
        model, effects = self._model, self.effects
        if effects is None or name not in effects.owners:
            return None
        reached = blocks.dependents(model.block, [model.free[site] for site in effects.axes])
        return regression.Separation(effects.owners[name], reached)

    def _compress(self, name: str, separation: regression.Separation | None) -> None:
        whole = regression.all_rows(self._model, name)
        compressed = whole and regression.compress_rows(self._model, whole, separation)
        if whole and (compressed or separation):
            self._normals[name] = compressed or whole
        elif merged := duplicates.merged_rows(self._model, name):
            self._merged[name] = merged

    def descriptions(self) -> Iterator[str]:
        """Yield a description of each rewrite that was applied."""
        sites = self.space.problem.sites
        for name, site in self._normals.items():
            if isinstance(site, regression.CompressedRows):
                yield f"{name}: {sites[name].size:,} rows shrink to {site.size:,} sufficient ones"
        for name, rows in self._merged.items():
            distinct = np.count_nonzero(rows.counts)
            yield f"{name}: {sites[name].size:,} rows merge into {distinct:,} distinct ones"
        for name in self.effects.axes if self.effects else ():
            yield f"{name}: integrated out, and drawn afterwards"
        yield from self.hierarchy.descriptions()

    def log_density(self, x: AnyArray, tuning: Values) -> jax.Array:
        free, log_jacobian = self._split(x, tuning)
        if self._normals or self._merged:
            return self._evaluate(free, tuning)[0] + log_jacobian
        density = self._density_of(self._model.problem)
        return density(self._join(free), self._likelihoods(free, tuning)[0]) + log_jacobian

    def _split(self, x: AnyArray, tuning: Values) -> tuple[dict[str, AnyArray], jax.Array]:
        free, log_jacobian = self.space.split(x), jnp.zeros((), float_type())
        for name, log_factor in self.hierarchy.log_widenings(free, tuning).items():
            free[name] = free[name] * jnp.exp(log_factor)
            log_jacobian += free[name].size * log_factor
        for name in self.skewed:
            free[name], derivative = skew.apply_skew(free[name], tuning[name])
            log_jacobian += jnp.sum(jnp.log(derivative))
        return free, log_jacobian

    def _likelihoods(self, free: Values, tuning: Values) -> tuple[Values, SlotValues]:
        zeros = self.effects.by_site(np.zeros(self.noise_shape)) if self.effects else {}

        def value_of(name: str, likelihoods: Values) -> AnyArray:
            slot = self._model.maps[name].value
            value = self._model.evaluate(slot, {**free, **zeros}, likelihoods)[slot]
            return self._groupings[name].site(value.T)

        return self.hierarchy.likelihoods(free, tuning, value_of)

    def unskewed(self, points: np.ndarray, tuning: Values) -> np.ndarray:
        """Invert the skew corrections, in rows that hold the scales' own unconstrained values."""
        points = points.copy()
        for name in self.skewed:
            part = self.space.slices[name]
            points[:, part] = skew.invert_skew(points[:, part], tuning[name].reshape(3, -1))
        return points

    def _join(self, free: Values) -> jax.Array:
        return jnp.concatenate([free[name].ravel() for name in self.original.shapes])

    def _evaluate(self, free: Values, tuning: Values) -> tuple[jax.Array, Conditional | None]:
        model, effects = self._model, self.effects
        priors = map(recentring.prior_name, effects.axes if effects else ())
        replaced = {*self._normals, *self._merged, *priors}
        plain = [slot for name, slot in model.totals.items() if name not in replaced]
        slots = plain, [site.slots for site in (self._normals | self._merged).values()]
        likelihoods = self._likelihoods(free, tuning)[0]

        def residuals(z: Values) -> tuple[list[AnyArray], Numbers]:
            values = model.evaluate(slots, {**free, **z}, likelihoods)
            terms = [values[slot] for slot in plain]
            terms += [site.log_normaliser(values) for site in self._normals.values()]
            terms += [site.log_density(values) for site in self._merged.values()]
            parts = [part for site in self._normals.values() for part in site.residuals(values)]
            return parts, sum(terms)

        if effects is None:
            parts, rest = residuals({})
            return rest - sum(jnp.sum(part * part) for part in parts) / 2, None
        owners = [
            labels
            for name, site in self._normals.items()
            for labels in site.owners(effects.owners.get(name, np.array(-1)))
        ]
        conditional, rest = integrate(effects, residuals, owners)
        return rest + conditional.log_evidence, conditional

    def compressed_terms(
        self, x: AnyArray, noise: AnyArray, tuning: Values
    ) -> list[tuple[jax.Array, jax.Array]]:
        """Return each compressed site's log density, from its reduced rows and from all rows."""
        model, sites = self._model, self._normals | self._merged
        free = self._split(x, tuning)[0] | (self.effects.by_site(noise) if self.effects else {})
        slots = [(site.slots, model.totals[name]) for name, site in sites.items()]
        values = model.evaluate(slots, free, self._likelihoods(free, tuning)[0])
        return [(site.log_density(values), values[model.totals[k]]) for k, site in sites.items()]

    def restore(self, x: AnyArray, noise: AnyArray, tuning: Values) -> tuple[jax.Array, jax.Array]:
        """Map `x` and `noise` to the model's own coordinates. Also return the log Jacobian.

        `noise` is standard normal, and is used to draw the sites that were integrated out.
        """
        free, log_jacobian = self._split(x, tuning)
        if self.effects and (conditional := self._evaluate(free, tuning)[1]):
            z, log_volume = conditional.draw(noise)
            log_jacobian += log_volume
            free |= self.effects.by_site(z)
        for name, entries in self._standardised(free, tuning, self._model.maps).items():
            free[name] = self._groupings[name].site(entries.value.T)
            log_jacobian += jnp.sum(entries.log_width)
        return self._join(free), log_jacobian

    def standardised(
        self, x: AnyArray, tuning: Values
    ) -> tuple[dict[str, recentring.Standardised], dict[str, recentring.Likelihood]]:
        """The recentred sites at `x`, and their `Hierarchy.unit_likelihoods`."""
        zeros = self.effects.by_site(np.zeros(self.noise_shape)) if self.effects else {}
        free = self._split(x, tuning)[0] | zeros
        entries = self._standardised(free, tuning, self.recentred)
        for name, log_factor in self.hierarchy.log_widenings(self.space.split(x), tuning).items():
            entries[name] = entries[name].widened(log_factor)
        return entries, self.hierarchy.unit_likelihoods(self._likelihoods(free, tuning)[1])

    def _standardised(
        self, free: Values, tuning: Values, names: Collection[str]
    ) -> dict[str, recentring.Standardised]:
        slots = {name: self._model.maps[name] for name in names}
        values = self._model.evaluate(slots, free, self._likelihoods(free, tuning)[0])
        return jax.tree.map(values.__getitem__, slots)


def _is_scale(site: SiteInfo) -> bool:
    return site.bounds[0] == 0 and not site.event_dim and 0 < site.size <= _MOST_SKEWED


def rewrite(model: TracedModel, density_of: DensityOf) -> Rewritten | None:
    """Apply as many rewrites as agree with the model's own density. Return None if none does."""
    problem = model.problem
    centred = hierarchy.centred_sites(model)
    # The other rewrites need the individual terms. Those are not available if sites are summed out,
    # or if the problem is shielded.
    compress = len(model.free) == len(problem.latents) and not problem.shielded
    normals = {name: regression.all_rows(model, name) for name in model.rows if compress}
    effects = find_effects(model, {name: site for name, site in normals.items() if site})
    integrated = effects.axes if effects else ()
    recentred = centred | (hierarchy.noncentred_sites(model, integrated) if compress else {})
    attempts = [
        (recentred, effects, compress),
        (recentred, None, compress),
        (centred, None, False),
    ]
    for number, attempt in enumerate(attempts):
        if attempt in attempts[:number]:
            continue
        rewritten = Rewritten(model, density_of, *attempt)
        if not any(rewritten.descriptions()):
            return None
        if _agrees(rewritten, density_of(problem)):
            return rewritten
    return None


def _agrees(rewritten: Rewritten, log_density: LogDensity) -> bool:
    """Whether the rewritten and original densities agree at random values of `x` and `noise`.

    Each compressed site is also compared separately. Far from the mode, the rounding error of a
    site with large data can exceed the whole log density of another site.
    """

    def both(x: AnyArray, noise: AnyArray, tuning: Values) -> list[tuple[jax.Array, jax.Array]]:
        point, log_jacobian = rewritten.restore(x, noise, tuning)
        found = rewritten.log_density(x, tuning) - jnp.sum(noise * noise / 2 + LOG_SQRT_2PI)
        whole = found, log_density(point, None) + log_jacobian
        return [whole, *rewritten.compressed_terms(x, noise, tuning)]

    rng = np.random.default_rng(0)
    points = [
        (
            rng.uniform(-1, 1, rewritten.space.dimension),
            rng.normal(size=rewritten.noise_shape),
            {name: rng.uniform(0.5, 1, x.shape) for name, x in rewritten.untuned.items()},
        )
        for _ in range(_CHECKS)
    ]
    try:
        program = stage(both, *points[0])
    except (TypeError, ValueError, ModelError, StructureError):
        return False  # as when a distribution cannot be rebuilt on fewer rows
    found, expected = np.array([program.on_host(*point) for point in points]).T
    # Treat NaN as -inf, since both mean zero density. At least one point must have a finite log
    # density.
    found, expected = (np.where(np.isnan(x), -np.inf, x) for x in (found, expected))
    tolerance = np.finfo(float_type()).eps ** 0.6
    return bool(
        np.isfinite(expected[0]).any() and np.allclose(found, expected, tolerance, tolerance)
    )
