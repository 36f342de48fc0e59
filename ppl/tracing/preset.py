"""Arbitrary values for a model's random sites, with which runs on other data can be compared."""

import zlib
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions import GaussianProcess
from ppl.distributions.arrays import append_axes
from ppl.distributions.bijectors import biject_to
from ppl.distributions.nesting import parts_of
from ppl.effects import Handler, Site, Trace, trace
from ppl.effects.stack import Forward, isolated
from ppl.tracing.data.binding import Data
from ppl.tracing.data.labels import value_of
from ppl.tracing.survey import is_learnt

Model = Callable[..., Any]


def _number(key: Any) -> float:
    """An arbitrary number from 0.5 to 1, which the key decides."""
    return 0.5 + zlib.crc32(repr(key).encode()) / 2**33


class AllAlike(Handler):
    """Gives all the entries of a random site one value, which differs from site to site."""

    def run(self, data: Data, like: Model) -> Trace:
        with isolated():
            return data.call(trace(self), like)

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind == "param":  # as JAX arrays, so that a latent can index them
            site = forward(request)
            value = jax.tree.map(lambda x: jnp.asarray(x) if is_learnt(x) else x, site.value)
            return site.replace(value=value)
        if request.distribution is None or request.fixed:
            return forward(request)
        return forward(request.replace(value=self.value(request), mask=None))

    def value(self, request: Site) -> Any:
        support, shape = request.distribution.support, request.distribution.shape()
        if support.is_discrete:
            return jnp.asarray(support.feasible_like(np.ones(shape, int)))
        bijector = biject_to(support)
        return bijector(jnp.asarray(self.unconstrained(request, bijector.inverse_shape(shape))))

    def unconstrained(self, request: Site, shape: tuple[int, ...]) -> np.ndarray:
        return np.full(shape, _number(request.name))


class ByIdentity(AllAlike):
    """Gives an entry of a latent a value that follows its label, its input or its position.

    So it is the same wherever a prediction would take it for the same entry. The latents named in
    `of_rows` are drawn afresh, so their entries are all alike. Observed values stay.
    """

    def __init__(self, model: Model, of_rows: Collection[str]) -> None:
        super().__init__(model)
        self.of_rows = of_rows

    def value(self, request: Site) -> Any:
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
            numbers = np.array([_number(value_of(label)) for label in labels or range(size)])
            values = values * append_axes(numbers, len(shape) - axis - 1)
        return values
