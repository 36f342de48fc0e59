"""One transition of a kernel, such as NUTS, on some continuous latents, given the others."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.distributions.bijectors import biject_to
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.errors import ModelError
from ppl.inference.mcmc.adaptation.window import log_step_for_new_metric
from ppl.inference.mcmc.gibbs.updates import Controls, Joint, Move, Tunings, Update
from ppl.inference.mcmc.kernels.base import Kernel, stage_kernel
from ppl.inference.mcmc.kernels.transition import SEED_COLUMNS, Noise, Point, Tuning
from ppl.numerics import metric_estimation
from ppl.numerics.metrics import LowRankMetric, Whitening
from ppl.runtime.program import stage
from ppl.runtime.types import AnyArray, Model
from ppl.tracing.problem import Values
from ppl.tracing.unconstrained import Space


class KernelUpdate(Update):
    """One transition of a kernel, whose step size and metric are adapted during warm-up.

    Its tuning holds its unconstrained position `x`. Code that changes the latents' values from
    outside must set that to NaN, so that it is recomputed.
    """

    def __init__(self, joint: Joint, names: Sequence[str], kernel: Kernel, reason: str) -> None:
        self.joint, self.reason = joint, reason
        self.space = Space(joint.problem, names)
        self.names = tuple(self.space.shapes)
        self.kernel = stage_kernel(kernel, self.space.dimension)
        self.is_custom = not self.kernel.is_built_in
        is_walk = self.kernel.is_built_in and not self.kernel.uses_gradients
        self.method = "a random walk" if is_walk else self.kernel.name
        if self.kernel.auxiliary_size:
            raise ModelError(
                f"blocks gives {self.names} the kernel {self.method}, whose init makes a state of "
                "its own, which a sweep cannot keep. Use a kernel whose state is just its Point."
            )

    def first_metric(self) -> LowRankMetric:
        return LowRankMetric.diagonal(np.ones(self.space.dimension))

    def first_tuning(self) -> Tunings:
        origin = np.zeros(self.space.dimension)
        coordinates = self._coordinates(origin, self.first_metric())
        return {"x": np.full_like(origin, np.nan), "log_step": np.log(0.1), **coordinates}

    def _coordinates(self, origin: AnyArray, metric: LowRankMetric) -> Tunings:
        """The part of the tuning that defines the whitened coordinates.

        A built-in kernel does not depend on the origin, which can therefore follow the chain. For
        any other the origin must stay fixed, so the position has to be whitened at each sweep.
        """
        if self.kernel.is_built_in:
            return {"metric": metric.packed()}
        # Under this metric, whitening a gradient is what whitening a position is under `metric`.
        dual = LowRankMetric(1 / metric.scales, metric.directions, 1 / metric.stretches)
        return {"metric": metric.packed(), "dual_metric": dual.packed(), "origin": origin}

    def move(self, key: Array, values: Values, tuning: Tunings, controls: Controls) -> Move:
        others = {name: value for name, value in values.items() if name not in self.names}
        x = self._position(values, jnp.asarray(tuning["x"]))
        whitening, evaluate = Whitening(x, jnp.asarray(tuning["metric"])), self._density(x, others)
        first_z = jnp.zeros_like(x)
        if self.is_custom:
            dual = Whitening(x, jnp.asarray(tuning["dual_metric"]))
            first_z = dual.gradient(x - tuning["origin"])

        def position(z: Array) -> Array:
            """Measured from the start, so that a rejected move leaves `x` exactly as it is."""
            return whitening.position(z - first_z if self.is_custom else z)

        def density(z: Array) -> Point:
            value, gradient = evaluate(position(z), others)
            whitened = jnp.zeros_like(z) if gradient is None else whitening.gradient(gradient)
            return Point(z, value, whitened)

        start, log_step = density(first_z), jnp.asarray(tuning["log_step"])
        noise = Noise.from_normals(jax.random.normal(key, (len(x) + SEED_COLUMNS,)))
        chosen = Tuning(jnp.exp(log_step), jnp.asarray(controls.depth_limit))
        end, _, info = self.kernel.advance(noise, start, x[:0], density, chosen)
        new_x, learning_rate = position(end.position), jnp.asarray(controls.learning_rate)
        log_step = self.kernel.adaptation.update(log_step, info, learning_rate)
        moved = self.space.constrain(new_x, others)
        move = Move(
            {name: moved[name] for name in self.names},
            {**tuning, "x": new_x, "log_step": log_step},
            adaptation_sample=new_x[None],
        )
        if not self.kernel.uses_gradients:
            return move
        # The start and the end are under the same conditional. So their differences in position and
        # gradient show its shape, however far the other latents move it between sweeps.
        return move._replace(
            evaluations=info.evaluations + 1,
            diverged=info.diverged,
            adaptation_sample=jnp.stack([new_x - x, end.gradient - start.gradient]),
        )

    def end_window(
        self, samples: np.ndarray, metric: LowRankMetric, tuning: Tunings
    ) -> tuple[LowRankMetric, Tunings]:
        """Return a new metric and tuning, from the adaptation samples of one chain's window."""
        if not self.kernel.adaptation.is_adaptive:
            return metric, tuning
        new = self._estimate_metric(samples, metric)
        origin = np.where(np.isnan(tuning["x"]), tuning.get("origin", 0), tuning["x"])
        log_step = log_step_for_new_metric(tuning["log_step"], metric, new)
        return new, {**tuning, "log_step": log_step, **self._coordinates(origin, new)}

    def _estimate_metric(self, samples: np.ndarray, metric: LowRankMetric) -> LowRankMetric:
        if not self.kernel.uses_gradients:
            return metric_estimation.updated_metric(metric, samples[None, :, 0], None)
        samples = samples[samples[:, 0].any(1) & (np.abs(samples) < 1e100).all((1, 2))]
        if len(samples) < 3:
            return metric
        gradients = metric.unwhiten_gradients(samples[:, 1])
        return metric_estimation.fisher_metric(samples[:, 0], gradients, metric)

    def _density(self, x: Array, others: Values) -> Callable[..., tuple[Array, Array | None]]:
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

    def _position(self, values: Values, stored: Array) -> Array:
        """The stored coordinates, recomputed from `values` where NaN or where a support moves."""
        problem = self.joint.problem
        run = problem.trace(values, handler=lambda f: _NotesCoordinates(f, self.names, values))
        x = jnp.concatenate([run[name].notes["coordinates"].ravel() for name in self.names])
        moves = np.zeros(len(x), bool)
        for name, part in self.space.slices.items():
            moves[part] = problem.sites[name].support_varies
        return jnp.where(moves | jnp.isnan(stored), x, stored)


class _NotesCoordinates(Handler):
    def __init__(self, model: Model, names: Sequence[str], values: Values) -> None:
        super().__init__(model)
        self.values = {name: values[name] for name in names}

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind == "sample" and request.name in self.values:
            value = request.part_of(self.values[request.name])
            coordinates = biject_to(request.distribution.support).inverse(value)
            request = request.replace(notes={"coordinates": coordinates})
        return forward(request)
