"""One transition of a kernel, such as NUTS, on some continuous latents, given the others."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.distributions.bijectors import biject_to
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.errors import ModelError
from ppl.inference.mcmc.gibbs.updates import Controls, Joint, Move, Update
from ppl.inference.mcmc.kernels.base import Kernel
from ppl.inference.mcmc.kernels.checked import CheckedKernel
from ppl.inference.mcmc.kernels.transition import SEED_COLUMNS, Noise, Point, Tuning
from ppl.numerics import metric_estimation
from ppl.numerics.metrics import LowRankMetric, Whitening
from ppl.runtime.program import stage
from ppl.tracing.problem import Values
from ppl.tracing.unconstrained import Space


class Tuned(Update):
    """One transition of a kernel, whose step size and metric are adapted during warm-up.

    Its tuning holds its unconstrained position `x`. Code that changes the latents' values from
    outside must set that to NaN, so that it is recomputed.
    """

    def __init__(self, joint: Joint, names: Sequence[str], kernel: Kernel, reason: str) -> None:
        self.joint, self.reason = joint, reason
        self.space = Space(joint.problem, names)
        self.names = tuple(self.space.shapes)
        is_walk = kernel._is_built_in and not kernel.uses_gradients
        self.method = "a random walk" if is_walk else kernel._name
        self.kernel = kernel if kernel._is_built_in else CheckedKernel(kernel, self.space.dimension)
        if self.kernel._memory_size:
            raise ModelError(
                f"blocks gives {self.names} the kernel {self.method}, whose init makes a state of "
                "its own, which a sweep cannot keep. Use a kernel whose state is just its Point."
            )

    def first_metric(self) -> LowRankMetric:
        return LowRankMetric.diagonal(np.ones(self.space.dimension))

    def first_tuning(self) -> dict[str, np.ndarray]:
        x = np.full(self.space.dimension, np.nan)
        return {"x": x, "log_step": np.log(0.1), "metric": self.first_metric().packed()}

    def move(self, key: Array, values: Values, tuning: Any, controls: Controls) -> Move:
        others = {name: value for name, value in values.items() if name not in self.names}
        x = self._position(values, tuning["x"])
        whitening, evaluate = Whitening(x, tuning["metric"]), self._density(x, others)

        def density(z: Array) -> Point:
            value, gradient = evaluate(whitening.position(z), others)
            whitened = jnp.zeros_like(z) if gradient is None else whitening.gradient(gradient)
            return Point(z, value, whitened)

        start, step = density(jnp.zeros_like(x)), jnp.exp(tuning["log_step"])
        noise = Noise.from_normals(jax.random.normal(key, (len(x) + SEED_COLUMNS,)))
        end, info = self.kernel.step(noise, start, density, Tuning(step, controls.depth_limit))
        x = whitening.position(end.position)
        goal = self.kernel.acceptance_goal(len(x))
        miss = 0.0 if goal is None else info.acceptance - goal
        tuning = {**tuning, "x": x, "log_step": tuning["log_step"] + controls.rate * miss}
        moved = self.space.constrain(x, others)
        if not self.kernel.uses_gradients:
            return Move({name: moved[name] for name in self.names}, tuning, lesson=x[None])
        # The start and the end are under the same conditional. So their differences in position and
        # gradient show its shape, however far the other latents move it between sweeps.
        return Move(
            {name: moved[name] for name in self.names},
            tuning,
            evaluations=info.evaluations + 1,
            diverged=info.diverged,
            lesson=jnp.stack([x - whitening.origin, end.gradient - start.gradient]),
        )

    def learn(self, lessons: np.ndarray, metric: LowRankMetric) -> LowRankMetric:
        """Estimate a new metric from `lessons`, the samples that `move` gave under `metric`."""
        if not self.kernel.uses_gradients:
            moves = int(np.diff(lessons[:, 0], axis=0).any(1).sum())
            return (
                metric_estimation.covariance_metric(lessons[:, 0], moves, metric)
                if moves > 2
                else metric
            )
        lessons = lessons[lessons[:, 0].any(1) & (np.abs(lessons) < 1e100).all((1, 2))]
        if len(lessons) < 3:
            return metric
        gradients = metric.unwhiten_gradients(lessons[:, 1])
        return metric_estimation.fisher_metric(lessons[:, 0], gradients, metric)

    def _density(self, x: Array, others: Values) -> Callable[..., tuple[Array, Any]]:
        joint = self.joint

        def from_trace(inputs: tuple[Array, Values]) -> Array:
            run = self.space.trace(*inputs, in_support=joint.in_support)
            return joint.log_conditional(self.names, run.log_terms()) + self.space.log_jacobian(run)

        def log_density(x: Array, others: Values) -> Array:
            return joint.problem.differentiable(from_trace, (x, others))

        if not self.kernel.uses_gradients:
            return lambda x, others: (log_density(x, others), None)
        # On the device, the data's scalars stay arguments of the kernel's loops.
        return jax.device_put(stage(jax.value_and_grad(log_density), x, others)).unpacked()

    def _position(self, values: Values, kept: Array) -> Array:
        """The stored coordinates, recomputed from `values` where NaN or where a support moves."""
        problem = self.joint.problem
        run = problem.trace(values, handler=lambda f: _NotesCoordinates(f, self.names, values))
        x = jnp.concatenate([run[name].notes["coordinates"].ravel() for name in self.names])
        moves = np.zeros(len(x), bool)
        for name, part in self.space.slices.items():
            moves[part] = problem.sites[name].support_moves
        return jnp.where(moves | jnp.isnan(kept), x, kept)


class _NotesCoordinates(Handler):
    def __init__(self, model: Callable[..., Any], names: Sequence[str], values: Values) -> None:
        super().__init__(model)
        self.values = {name: values[name] for name in names}

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind == "sample" and request.name in self.values:
            value = request.part_of(self.values[request.name])
            coordinates = biject_to(request.distribution.support).inverse(value)
            request = request.replace(notes={"coordinates": coordinates})
        return forward(request)
