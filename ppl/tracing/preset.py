"""Handlers that give random sites arbitrary but repeatable values.

They make it possible to compare runs of one model on different data.
"""

import zlib
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions import GaussianProcess
from ppl.distributions.arrays import append_axes
from ppl.distributions.bijectors import biject_to
from ppl.distributions.nesting import parts_of
from ppl.effects import Handler, Site, Trace, trace
from ppl.effects.stack import Forward, isolated
from ppl.runtime.types import AnyArray, Model
from ppl.tracing.data.binding import Data
from ppl.tracing.data.labels import value_of
from ppl.tracing.survey import is_trainable


def _arbitrary_number(key: object) -> float:
    """Hash a key to an arbitrary number between 0.5 and 1."""
    return 0.5 + zlib.crc32(repr(key).encode()) / 2**33


class UniformPresets(Handler):
    """Gives all the entries of a random site the same value, which differs from site to site."""

    def run(self, data: Data, like: Model) -> Trace:
        with isolated():
            return data.call(trace(self), like)

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind == "param":  # convert to JAX arrays, so that a latent can index them
            site = forward(request)
            value = jax.tree.map(lambda x: jnp.asarray(x) if is_trainable(x) else x, site.value)
            return site.replace(value=value)
        if request.distribution is None or request.fixed:
            return forward(request)
        return forward(request.replace(value=self.value(request), mask=None))

    def value(self, request: Site) -> AnyArray:
        support, shape = request.distribution.support, request.distribution.shape()
        if support.is_discrete:
            return jnp.asarray(support.feasible_like(np.ones(shape, int)))
        bijector = biject_to(support)
        return bijector(jnp.asarray(self.unconstrained(request, bijector.inverse_shape(shape))))

    def unconstrained(self, request: Site, shape: tuple[int, ...]) -> np.ndarray:
        return np.full(shape, _arbitrary_number(request.name))


class LabelledPresets(UniformPresets):
    """Gives each entry of a latent a value that depends on what the entry stands for.

    That is its label, its input if it is part of a Gaussian process, or else its position. So two
    entries get the same value whenever a prediction would treat them as the same entry. The latents
    named in `of_rows` are drawn afresh for new rows, so all their entries get one value. Observed
    values are kept.
    """

    def __init__(self, model: Model, of_rows: Collection[str]) -> None:
        super().__init__(model)
        self.of_rows = of_rows

    def value(self, request: Site) -> AnyArray:
        if request.value is not None:
            return request.value
        shape = request.distribution.shape()
        for process in parts_of(request.distribution, GaussianProcess):
            if shape[-1:] == process.event_shape:
                inputs = jnp.reshape(process.x, (shape[-1], -1))
                return jnp.broadcast_to(jnp.exp(jnp.sin(inputs.sum(1))), shape)
        return super().value(request)

    def unconstrained(self, request: Site, shape: tuple[int, ...]) -> np.ndarray:
        values = super().unconstrained(request, shape)
        for axis, size in enumerate(() if request.name in self.of_rows else shape):
            labels = request.plates[axis].labels if axis < len(request.plates) else None
            numbers = np.array(
                [_arbitrary_number(value_of(label)) for label in labels or range(size)]
            )
            values = values * append_axes(numbers, len(shape) - axis - 1)
        return values
