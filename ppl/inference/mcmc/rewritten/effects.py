"""Sampling a model whose group effects are integrated out or recentred, or its rows merged."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from ppl.inference.core.target import Target
from ppl.inference.mcmc.compiled import Sampler
from ppl.inference.mcmc.rewritten.base import RewrittenStarts, RewrittenTarget, measure_skew
from ppl.numerics.bfgs import BFGSState
from ppl.numerics.evaluation import Evaluate, Objective
from ppl.runtime.batching import map_rows_on_host
from ppl.runtime.precision import float_type
from ppl.runtime.program import Program, stage
from ppl.structure.rewrites import Rewritten, rewrite, skew
from ppl.structure.rewrites.recentring import Standardised
from ppl.structure.rewrites.traced import TracedModel
from ppl.tracing.problem import Problem, Values

# Each round maximises for some steps and measures the likelihood's curvature again.
_ROUNDS, _STEPS = 5, 20
_TOLERANCE = 0.01
_PROBES = 16
# The rounds stop once no random effect's width changes by more than this factor.
_WIDTH_TOLERANCE = np.log(1.2)
_MOST_PASSES = 10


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

    def log_density(self, x: jax.Array, tuning: Values) -> jax.Array:
        return self.form.log_density(x, tuning)

    def restore(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        form = self.form
        if not (form.effects or form.recentred):
            return points
        noise = rng.standard_normal((len(points), *form.noise_shape), float_type())
        return map_rows_on_host(lambda x, z: form.restore(x, z, self.tuning)[0], points, noise)

    def starts(self, init: Values | None) -> "EffectsStarts":
        return EffectsStarts(self, init)


class EffectsStarts(RewrittenStarts):
    """The starts of an `EffectsTarget`, and its tuning."""

    def __init__(self, target: EffectsTarget, init: Values | None) -> None:
        super().__init__(target.plain, init, target.form.space.slices)
        self.target, self.form = target, target.form
        if self.form.recentred:
            example = np.zeros(target.dimension), target.tuning
            self._standardise = stage(self.form.standardised, *example)

    def disperse(self, count: int, rng: np.random.Generator, tied: bool) -> np.ndarray:
        return self._convert_rows(self.plain.disperse(count, rng, tied))

    def _convert_rows(self, points: np.ndarray) -> np.ndarray:
        """Convert points to the new coordinates. Recentred sites start around 0."""
        form, columns = self.form, []
        for name in form.space.shapes:
            part = form.original.slices[name]
            values = points[:, part] - self.plain.centre[part] * (name in form.recentred)
            if name in form.skewed:
                values = skew.invert_skew(values, self.target.tuning[name].reshape(3, -1))
            columns.append(values)
        return np.hstack(columns)

    def _convert(self, point: np.ndarray) -> np.ndarray:
        """As `_convert_rows`, but with recentred sites where `init` puts them."""
        wanted = self.form.original.split(point)
        given = {name: wanted[name] for name in self.form.recentred if name in self.init}
        return self._moved_to(self._convert_rows(point[None])[0], given)

    def _in_plain(self, x: np.ndarray) -> np.ndarray:
        return self._restore.on_host(x, np.zeros(self.form.noise_shape), self.target.tuning)[0]

    @functools.cached_property
    def _restore(self) -> Program:
        examples = np.zeros(self.target.dimension), np.zeros(self.form.noise_shape)
        return stage(self.form.restore, *examples, self.target.tuning)

    def _moved_to(self, x: np.ndarray, values: Values) -> np.ndarray:
        """`x` with some recentred sites at given values. Each pass fixes one level of nesting."""
        x = x.copy()
        for _ in range(_MOST_PASSES if values else 0):
            entries, before = self._entries(x), x.copy()
            for name, value in values.items():
                x[self.form.space.slices[name]] += entries[name].shift(value)
            if np.allclose(x, before, atol=1e-6):
                break
        return x

    def _entries(self, x: np.ndarray) -> dict[str, Standardised]:
        return self._standardise.on_host(x, self.target.tuning)

    def tune(self, sampler: Sampler, rng: np.random.Generator) -> bool:
        """Tune the reparameterisation to the posterior near a mode.

        Unlike the centred density, this one has a mode. It lies near the mode of the
        hyperparameters' marginal posterior.
        """
        if not self.target.tuning:
            return True
        optimizer = BFGSState(*self.draw(sampler.evaluate, rng), tolerance=_TOLERANCE)
        optimizer.run(sampler.evaluate, _STEPS)
        for _ in range(_ROUNDS if self.form.recentred else 0):
            optimizer, has_converged = self._recentre(optimizer, sampler, rng)
            if has_converged:
                break
        skews = {
            name: self._skews(name, optimizer, sampler.evaluate_all) for name in self.form.skewed
        }
        self.target.use_tuning({**self.target.tuning, **skews}, sampler)
        return True

    def _recentre(
        self, optimizer: BFGSState, sampler: Sampler, rng: np.random.Generator
    ) -> tuple[BFGSState, bool]:
        """Update each random effect's centring from its likelihood's curvature, and maximise again.

        Returns the new state of the optimiser, and whether the widths have stopped changing.
        """
        old, before, slices = self.target.tuning, self._entries(optimizer.x), self.form.space.slices
        measured = {}
        for name, entries in before.items():
            shape, part = entries.width.shape, slices[name]
            curvature = _curvature(sampler.evaluate, optimizer, part, shape[-1], rng).reshape(shape)
            measured[name] = entries.evidence(optimizer.gradient[part], curvature)
        self.target.use_tuning({**old, **measured}, sampler)
        x = self._moved_to(optimizer.x, {name: entries.value for name, entries in before.items()})
        value, gradient = sampler.evaluate(x)
        if not value > -np.inf:
            self.target.use_tuning(old, sampler)
            return optimizer, True
        changes = [after.log_width - before[k].log_width for k, after in self._entries(x).items()]
        has_converged = all((np.abs(change) < _WIDTH_TOLERANCE).all() for change in changes)
        optimizer = BFGSState(x, value, gradient, tolerance=_TOLERANCE)
        return optimizer.run(sampler.evaluate, _STEPS), has_converged

    def _skews(self, name: str, optimizer: BFGSState, evaluate: Evaluate) -> np.ndarray:
        part = self.form.space.slices[name]
        skews = [measure_skew(evaluate, optimizer.x, at) for at in range(part.start, part.stop)]
        return np.transpose(skews).reshape(3, *self.form.space.shapes[name])


def _curvature(
    objective: Objective, optimizer: BFGSState, part: slice, size: int, rng: np.random.Generator
) -> np.ndarray:
    """Minus the Hessian within each of a site's events, which have `size` coordinates each.

    Each finite difference moves many events at once with random signs. That is exact if the events
    do not interact.
    """
    events = np.arange(part.start, part.stop).reshape(-1, size)
    curvature = np.zeros((len(events), size, size))
    length = np.finfo(optimizer.gradient.dtype).eps ** 0.4
    for first, entry in np.ndindex(min(_PROBES, len(events)), size):
        moved, x = events[first::_PROBES], optimizer.x.copy()
        step = length * rng.choice([-1.0, 1.0], len(moved))
        x[moved[:, entry]] += step
        value, gradient = objective(x)
        if value > -np.inf:
            change = (optimizer.gradient - gradient)[moved]
            curvature[first::_PROBES, entry] = change / step[:, None]
    return curvature
