"""Natural-gradient steps for normal guides. Their initialisation serves the other guides too."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ppl.inference.accuracy.candidates import Candidate, Gradients
from ppl.inference.accuracy.surrogates import with_surrogate
from ppl.inference.core.density import Density, value_and_gradient
from ppl.inference.core.gaussians import balanced_normals, paired_normals
from ppl.inference.core.maximization import Climb
from ppl.inference.core.parameters import Layout
from ppl.inference.guides import Guide, Start
from ppl.inference.guides.covariances import Covariance, Dense, Diagonal, Known
from ppl.inference.svi.noise import Minibatches, Purpose, Rows, generator
from ppl.inference.svi.objectives.automatic import GuideBound
from ppl.inference.svi.objectives.written import Result, normal_result
from ppl.inference.svi.steppers.newton import (
    FIXED_DRAWS,
    OVERFLOW,
    PARTICLES,
    RATE,
    START_STEPS,
    START_TOLERANCE,
    BoundNewton,
    Newton,
    climb_far,
)
from ppl.inference.svi.steppers.schedule import Scatter, scatter_of
from ppl.inference.svi.steppers.subsample import subsample_of
from ppl.numerics.bfgs import Ascent
from ppl.numerics.hessians import measure
from ppl.numerics.metrics import LowRankMetric

NARROW = 0.1  # the initial sd of a guide, before any curvature is known
_JUDGING_DRAWS = 256
_FAR = 1e3  # A coordinate this large cannot be the logarithm of a scale.


class NormalStepper(Newton):
    """Natural-gradient steps for a normal guide.

    `point` holds the guide's mean, then the model's params, and then the covariance's parameters.
    """

    def __init__(
        self,
        density: Density,
        matching: Callable[[LowRankMetric, int], Covariance],
        minibatches: Minibatches,
        particles: int,
        seed: int,
    ) -> None:
        super().__init__(minibatches, particles, seed)
        self.density, self.size, self._matching = density, density.latent_size, matching
        scale = np.where(np.arange(density.size) < self.size, NARROW, 1.0)
        self.metric = LowRankMetric.diagonal(scale)
        covariance = matching(self.metric, self.size)
        self._family = type(covariance)
        self._layout = Layout((scale, *covariance.arrays))
        self.point = self._packed(np.zeros(density.size), covariance)
        sites = density.target.problem.sites
        shares = {name: minibatches.share(sites[name].axes) for name in density.target.space.shapes}
        self._local = [name for name, share in shares.items() if share < 1]
        # Lower the rate in two cases. A latent of a minibatched row gets a whole epoch's gradient
        # in one step, and a full covariance gets noise from every pair of coordinates.
        self.rate = RATE * min([1.0, particles / PARTICLES, *shares.values()])
        if self._family is Dense:
            self.rate = min(self.rate, 0.75 * particles / max(self.size, 1))
        self._sample = subsample_of(density, minibatches)
        self._rough = self._sample or density  # for the start and the curvature
        self._has_one_mode = False  # until the start has searched for others
        self._at_draws = self._sample.at_draws if self._sample else density.at
        self.cost = self._sample.cost if self._sample else 1
        # The params of a Gaussian process kernel drift slowly along a ridge with the latents, as a
        # network's weights do, so the same stopping rule applies.
        self.is_deep = self._sample is not None and density.size > self.size

    @property
    def evaluations(self) -> int:
        return self.density.evaluations + (self._sample.evaluations if self._sample else 0)

    def unpacked(self, point: np.ndarray) -> tuple[np.ndarray, Covariance]:
        centre, *arrays = self._layout.unflatten(point)
        return centre, self._family(*arrays)

    def _packed(self, centre: np.ndarray, covariance: Covariance) -> np.ndarray:
        return self._layout.flatten((centre, *covariance.arrays))

    def bound_for(
        self, guide: Guide, centre: np.ndarray | None = None, *, whitens_params: bool = False
    ) -> GuideBound:
        """The ELBO of a guide that starts as this normal, or as this normal moved to `centre`."""
        own, covariance = self.unpacked(self.point)
        loc, params = self.density.split(own if centre is None else centre)
        is_measured = len(self.metric.stretches)
        metric = self.metric if is_measured else LowRankMetric.diagonal(np.ones(self.density.size))
        units = self.density.split(metric.scales)[1] if whitens_params else None
        start = Start(loc, covariance, metric, self.seed)
        return GuideBound(self.density, guide, start, params, units)

    def _around(self, centre: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        points = np.tile(centre, (len(offsets), 1))
        points[:, : self.size] += offsets
        return points

    def start(self) -> Iterator[None]:
        """Start from the Laplace approximation if it is good, or else from a mean-field fit."""
        density = self._rough
        climb = Climb(
            density, self.seed, tolerance=START_TOLERANCE, most_steps=START_STEPS, by_mass=True
        )
        centre = climb.best.x
        self.point = self._packed(centre, self.unpacked(self.point)[1])
        while not climb.finished:
            climb.advance(10)
            yield None
        self._has_one_mode = climb.has_one_mode
        if climb.best.converged:  # It may not, since a centred hierarchical model has no mode.
            centre = climb.best.x
            self.metric = measure(lambda x: density.objective(x)[1], centre, _scale_of(climb.best))
            self.point = self._packed(centre, self._matching(self.metric, self.size))
            if self._is_nearly_normal():
                return
        yield from self._fit_mean_field(centre, climb.best)

    def _fixed_noise(self, size: int) -> np.ndarray:
        return balanced_normals(generator(self.seed, Purpose.START), FIXED_DRAWS, size)

    def _is_nearly_normal(self) -> bool:
        centre, covariance = self.unpacked(self.point)
        offsets = covariance.offsets(self._fixed_noise(covariance.noise_size))
        points = self._around(centre, offsets)
        remainder = self._rough.at(points)[:, 1:] + self.metric.precision_times(points - centre)
        squares = remainder * self.metric.covariance_times(remainder)
        return bool(squares.mean() < 0.25 and squares.mean(axis=0).max() < 2)

    def _fit_mean_field(self, centre: np.ndarray, climbed: Ascent) -> Iterator[None]:
        """Maximise the ELBO on fixed draws (Giordano, Ingram and Broderick, 2024).

        Unlike the density, this objective has a maximum whenever the posterior is proper.
        """
        noise = self._fixed_noise(self.size)

        def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
            centre, log_sd = np.split(x, [self.density.size])
            offsets = noise * np.exp(log_sd)
            results = self._at_draws(self._around(centre, offsets))
            slope = np.mean(results[:, 1 : 1 + self.size] * offsets, axis=0) + 1
            value, gradient = value_and_gradient(np.concatenate([results.mean(axis=0), slope]))
            return value + log_sd.sum(), gradient.astype(results.dtype)

        log_sd = np.log(np.minimum(self.metric.scales[: self.size], NARROW))
        # Even a failed maximisation has found the coordinates whose values are large.
        x = np.concatenate([np.where(np.abs(climbed.x) > _FAR, climbed.x, centre), log_sd])
        end = yield from climb_far(objective, x)
        centre, log_sd = np.split(x if end is None else end, [len(centre)])
        self._measure(centre, Diagonal(log_sd))
        covariance = self._matching(self.metric, self.size)
        self.point = self._packed(centre, covariance)
        narrow = LowRankMetric.diagonal(np.append(np.exp(log_sd), self.metric.scales[self.size :]))
        wary = self._packed(centre, self._matching(narrow, self.size))
        wide, safe = (
            self.estimates(point, generator(self.seed, Purpose.START), FIXED_DRAWS).mean()
            for point in (self.point, wary)
        )
        if not wide > safe:
            self.point = wary

    def _measure(self, centre: np.ndarray, covariance: Covariance) -> None:
        """Set the metric to the curvature, averaged over the guide."""
        offsets = covariance.offsets(self._fixed_noise(covariance.noise_size))

        def gradient(x: np.ndarray) -> np.ndarray:
            return self._at_draws(self._around(x, offsets))[:, 1:].mean(axis=0, dtype=float)

        self.metric = measure(
            gradient, centre, np.append(covariance.sd, self.metric.scales[self.size :])
        )

    def refresh(self, centre: np.ndarray) -> None:
        self._measure(*self.unpacked(centre))

    def anchor_here(self) -> tuple[np.ndarray, np.ndarray] | None:
        centre = self.unpacked(self.point)[0]
        result = self.density.at(centre[None])[0]
        return (centre, result) if np.isfinite(result).all() else None

    def _step(self, step: int, rate: float) -> tuple[float, np.ndarray, Callable[[], str]]:
        centre, covariance = self.unpacked(self.point)
        rng, rows = generator(self.seed, Purpose.STEP, step), self.minibatches.rows(step)
        noise = paired_normals(rng, self.particles, covariance.noise_size)
        points = self._around(centre, covariance.offsets(noise))
        if self.anchor is None:
            results = self.density.at(points, rows)
        else:
            results = self.density.at(np.vstack([points, self.anchor[0]]), rows)
            results = results[:-1] + (self.anchor[1] - results[-1])

        def explain() -> str:
            wrong = ~np.isfinite(results).all(axis=1)
            return self.density.fault_at(points[np.argmax(wrong)]) if wrong.any() else OVERFLOW

        if not np.isfinite(results).all():
            return np.nan, self.point, explain
        gradients = results[:, 1:].astype(float)
        gradient, units = (
            gradients.mean(axis=0),
            np.append(covariance.sd, self.metric.scales[self.size :]),
        )
        if isinstance(covariance, Dense) and len(centre) == self.size:
            white = rate * (gradient @ covariance.factor + noise.mean(axis=0))
            change = covariance.factor @ white / max(1.0, np.abs(white).max())
        else:
            change = self._ascent(gradient, rate, units)
        known = Known(self.metric, self._visits(rows))
        spread = covariance.step(noise, gradients[:, : self.size], known, rate)
        elbo = np.mean(results[:, 0] + covariance.entropies(noise, known))
        return float(elbo), self._packed(centre + change, spread), explain

    def _visits(self, rows: Rows) -> Any:
        """The weight that the minibatch gives to each latent coordinate's own terms."""
        if not self._local:
            return 1.0
        visits, space = np.ones(self.size), self.density.target.space
        for name in self._local:
            own = visits[space.slices[name]].reshape(space.shapes[name])
            for axis, plate in enumerate(space.problem.sites[name].axes):
                if plate in rows:
                    weights = np.zeros(own.shape[axis])
                    weights[rows[plate]] = len(weights) / len(rows[plate])
                    np.moveaxis(own, axis, -1)[...] *= weights
        return visits

    def measure(self, points: list[np.ndarray]) -> Scatter:
        centres, covariances = zip(*map(self.unpacked, points), strict=True)
        sds = np.array([covariance.sd for covariance in covariances])
        units = np.append(sds.mean(axis=0), self.metric.scales[self.size :])
        units = units if self._family is Dense else self._widened(units)
        return scatter_of(np.hstack([(np.array(centres) - centres[0]) / units, np.log(sds)]))

    def estimates(self, point: np.ndarray, rng: np.random.Generator, count: int) -> np.ndarray:
        centre, covariance = self.unpacked(point)
        noise = paired_normals(rng, count, covariance.noise_size)
        log_p = self.density.at(self._around(centre, covariance.offsets(noise)))[:, 0]
        return log_p + covariance.entropies(noise, Known(self.metric))

    def result(self, point: np.ndarray) -> Result:
        centre, covariance = self.unpacked(point)
        result = normal_result(self.density, centre, covariance, self.seed, self._has_one_mode)
        if (sample := self._sample) is None:
            return result

        def on_the_sample() -> Candidate:
            normal = result.candidate()
            assert isinstance(normal, Candidate)
            cheap, exact = (Gradients.of_density(x, centre) for x in (sample, self.density))
            return with_surrogate(normal, cheap, exact)

        return result._replace(candidate=on_the_sample)


class GuideNewton(BoundNewton):
    """Newton steps on the parameters of any guide, initialised like a normal guide."""

    def __init__(self, guide: Guide, starter: NormalStepper) -> None:
        self._guide, self._starter = guide, starter
        bound = starter.bound_for(guide)
        super().__init__(bound, starter.minibatches, starter.particles, starter.seed)

    @property
    def evaluations(self) -> int:
        return super().evaluations + self._starter.evaluations

    def start(self) -> Iterator[None]:
        yield from self._starter.start()
        self._begin(self._starter.bound_for(self._guide))
        first = self.point
        yield from super().start()
        # A flexible family can overfit the fixed draws, so compare both points on new draws.
        before, after = (
            self.estimates(point, generator(self.seed, Purpose.JUDGING), _JUDGING_DRAWS).mean()
            for point in (first, self.point)
        )
        if not after > before:
            self.point, self._previous = first, None
            self.refresh(first)

    def state(self) -> dict[str, Any]:
        return super().state() | {"starter": self._starter.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._starter.restore(state["starter"])
        self._begin(self._starter.bound_for(self._guide))
        super().restore(state)


def _scale_of(ascent: Ascent) -> np.ndarray | None:
    """Each coordinate's conditional sd given the others, if BFGS has measured the Hessian."""
    return (
        None if ascent.root is None else 1 / np.linalg.norm(np.linalg.pinv(ascent.root, 0), axis=0)
    )
