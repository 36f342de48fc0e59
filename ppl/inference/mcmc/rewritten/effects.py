"""Sampling a model whose group effects are integrated out or recentred, or its rows merged."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from ppl.inference.core.reuse import once
from ppl.inference.core.target import Target
from ppl.inference.mcmc.compiled import Sampler
from ppl.inference.mcmc.rewritten.base import RewrittenStarts, RewrittenTarget
from ppl.inference.mcmc.rewritten.tuning import RecentredSites, Tuner
from ppl.runtime.batching import HostMap
from ppl.runtime.precision import float_type
from ppl.runtime.program import Program, stage
from ppl.structure.rewrites import Rewritten, rewrite
from ppl.structure.rewrites.traced import TracedModel
from ppl.tracing.problem import Problem, Values

# The starts of heavy-tailed effects shrink by this factor, or some would be astronomically large.
_NEAR_CENTRE = 0.1
_TUNING_STARTS = 8  # Recentring begins at the best of these, since a wild one can mislead it.


def find_rewrites(target: Target, model: TracedModel) -> Rewritten | None:
    """The rewrites of a target's effects and rows. `model` is the trace of its problem."""
    targets = {id(target.problem): target}

    def density_of(problem: Problem) -> Callable[..., jax.Array]:
        if id(problem) not in targets:
            targets[id(problem)] = Target(problem)
        return targets[id(problem)].log_density

    with np.errstate(all="ignore"):
        return rewrite(model, density_of)


class EffectsTarget(RewrittenTarget):
    """The target that a `Rewritten` defines."""

    def __init__(self, plain: Target, form: Rewritten) -> None:
        super().__init__(plain, form.space.dimension, form.untuned)
        self.form, self.recentred = form, form.recentred
        self.descriptions = tuple(form.descriptions())
        self._restoring = HostMap(lambda x, noise, tuning: form.restore(x, noise, tuning)[0])

    def log_density(self, x: jax.Array, tuning: Values) -> jax.Array:
        return self.form.log_density(x, tuning)

    def restore(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        form = self.form
        if not (form.effects or form.recentred):
            return points
        noise = rng.standard_normal((len(points), *form.noise_shape), float_type())
        return self._restoring(points, noise, shared=(self.tuning,))

    def starts(self, init: Values | None) -> "EffectsStarts":
        return EffectsStarts(self, init)


class EffectsStarts(RewrittenStarts):
    """The starts of an `EffectsTarget`, and its tuning."""

    def __init__(self, target: EffectsTarget, init: Values | None) -> None:
        super().__init__(target.plain, init, target.form.space.slices)
        self.target, self.form = target, target.form
        self._sites = RecentredSites(self.form)

    def disperse(self, count: int, rng: np.random.Generator, tied: bool) -> np.ndarray:
        return self._convert_rows(self.plain.disperse(count, rng, tied))

    def _convert_rows(self, points: np.ndarray) -> np.ndarray:
        """Convert points to the new coordinates. Recentred sites start around 0."""
        form, columns = self.form, []
        for name in form.space.shapes:
            part = form.original.slices[name]
            values = points[:, part] - self.plain.centre[part] * (name in form.recentred)
            columns.append(values * (_NEAR_CENTRE if name in form.hierarchy.stretched else 1))
        return form.unskewed(np.hstack(columns), self.target.tuning)

    def _convert(self, point: np.ndarray) -> np.ndarray:
        """As `_convert_rows`, but with recentred sites where `init` puts them."""
        wanted, sites = self.form.original.split(point), self.form.hierarchy.sites
        given = {k: site.grouping.table(wanted[k]).T for k, site in sites.items() if k in self.init}
        return self._sites.moved_to(self._convert_rows(point[None])[0], given, self.target.tuning)

    def _in_plain(self, x: np.ndarray) -> np.ndarray:
        return self._restore.on_host(x, np.zeros(self.form.noise_shape), self.target.tuning)[0]

    @functools.cached_property
    def _restore(self) -> Program:
        return once(self.problem, _stage_restore, self.form)

    def tune(self, sampler: Sampler, rng: np.random.Generator) -> bool:
        if self.target.tuning:
            use = functools.partial(self.target.use_tuning, sampler=sampler)
            tuner = Tuner(self._sites, sampler.evaluate_all, use, rng)
            count = _TUNING_STARTS if self.form.recentred else 1
            starts = [self.draw(sampler.evaluate, rng) for _ in range(count)]
            tuner.tune(max(starts, key=lambda start: start[1])[0])
        return True


def _stage_restore(_: Problem, form: Rewritten) -> Program:
    examples = np.zeros(form.space.dimension), np.zeros(form.noise_shape)
    return stage(form.restore, *examples, form.untuned)
