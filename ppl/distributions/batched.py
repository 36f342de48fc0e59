"""How a distribution stores its parameters, and derives its shapes from them."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self

import numpy as np
from jax import Array

from ppl.distributions import constraints
from ppl.distributions.arrays import (
    ArrayInput,
    ShapeInput,
    as_array,
    as_float,
    as_shape,
    broadcast,
    describe,
)
from ppl.distributions.constraints import Constraint
from ppl.distributions.pytree import Pytree, Static
from ppl.errors import ModelError
from ppl.runtime.types import AnyArray, PyTree, Shape

# The name of each parameter, its value, and the constraint that it must satisfy.
Parameters = Iterator[tuple[str, AnyArray | float, Constraint]]


class Batched(Pytree):
    """The part of `Distribution` that handles parameters and shapes, and no probability."""

    arg_constraints: ClassVar[dict[str, Constraint]] = {}
    batch_shape: Shape = ()
    event_shape: Shape = ()
    _ranks: tuple[tuple[str, int], ...] = ()

    def __init__(
        self, batch_shape: ShapeInput = (), event_shape: ShapeInput = (), **parameters: ArrayInput
    ) -> None:
        """Store the parameters as attributes, and broadcast their batch shapes together."""
        try:
            shapes, self.event_shape = {"the rest": as_shape(batch_shape)}, as_shape(event_shape)
        except ModelError as error:
            if parameters or not self.arg_constraints:
                raise
            name = next(iter(self.arg_constraints))
            raise ModelError(
                f"{error} {type(self).__name__} must pass its parameters to the base class by "
                f"name, as in super().__init__({name}={name})."
            ) from None
        for name, value in parameters.items():
            value = self._read(name, value)
            vars(self)[name] = value
            event_dim = self.arg_constraints.get(name, constraints.real).event_dim
            shapes[name] = value.shape[: value.ndim - event_dim]
        self.batch_shape = self._common_shape(**shapes)
        # The attributes that carry the first batch axis, each with its number of axes. If one comes
        # back from JAX with fewer, then `vmap` has removed that axis.
        self._ranks = tuple(
            (name, _ndim(value))
            for name, value in sorted(vars(self).items())
            if (name in parameters and len(shapes[name]) == len(self.batch_shape) > 0)
            or (isinstance(value, Batched) and len(value.batch_shape) >= len(self.batch_shape) > 0)
        )

    @classmethod
    def _unflatten(cls, static: Static, children: Iterable[PyTree]) -> Self:
        """Rebuild the object, without any leading batch axes that `vmap` has mapped over."""
        rebuilt = super()._unflatten(static, children)
        ndims = [(name, _ndim(vars(rebuilt)[name], ndim), ndim) for name, ndim in rebuilt._ranks]
        mapped = max((before - after for _, after, before in ndims), default=0)
        if mapped > 0:
            rebuilt.batch_shape = rebuilt.batch_shape[mapped:]
            rebuilt._ranks = tuple((name, after) for name, after, before in ndims if after < before)
        return rebuilt

    def _read(self, name: str, value: object) -> AnyArray:
        """Convert a parameter to an array, and check that it has the axes of its constraint."""
        try:
            value = as_array(value)
        except ModelError as error:
            hint = " Draw it first with `ppl.sample`." if isinstance(value, Batched) else ""
            raise ModelError(f"{type(self).__name__}'s {name}: {error}{hint}") from None
        event_dim = self.arg_constraints.get(name, constraints.real).event_dim
        if value.ndim < event_dim:
            kind = "vector" if event_dim == 1 else "matrix"
            raise ModelError(
                f"{type(self).__name__}'s {name} must be a {kind} or a batch of them, "
                f"but has shape {value.shape}."
            )
        return value

    def _common_shape(self, **shapes: Shape) -> Shape:
        """Broadcast shapes together. Their names appear in the error if that fails."""
        try:
            return np.broadcast_shapes(*shapes.values())
        except ValueError:
            listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items() if shape)
            raise ModelError(
                f"{type(self).__name__}'s parameters have shapes that do not broadcast: {listed}."
            ) from None

    def _one_of(self, **choices: ArrayInput | None) -> dict[str, Any]:
        """Of several alternative parameters, return the one that is not None, with its name."""
        given = {name: value for name, value in choices.items() if value is not None}
        if len(given) != 1:
            raise ModelError(
                f"{type(self).__name__} takes exactly one of {' and '.join(choices)}, "
                f"but got {' and '.join(given) or 'none'}."
            )
        return given

    def _is_child(self, name: str, value: object) -> bool:
        return name in self.arg_constraints or super()._is_child(name, value)

    @property
    def event_dim(self) -> int:
        """The number of event axes."""
        return len(self.event_shape)

    def shape(self, sample_shape: ShapeInput = ()) -> Shape:
        """Return the shape of the array that `sample` returns.

        Args:
            sample_shape: The shape of the array of independent draws.

        Returns:
            `sample_shape + batch_shape + event_shape`.
        """
        return as_shape(sample_shape) + self.batch_shape + self.event_shape

    def parameters(self) -> Parameters:
        """List the parameters, including those of any distribution that this one is made from.

        Yields:
            The name of each parameter that was given, its value, and the constraint that it must
            satisfy.
        """
        for name, constraint in self.arg_constraints.items():
            if vars(self).get(name) is not None:
                yield name, vars(self)[name], constraint
        for name, value in vars(self).items():
            if isinstance(value, Batched):
                yield from prefixed(name, value.parameters())

    def _as_events(self, value: ArrayInput) -> AnyArray:
        """Convert a value to an array, and check its shape against the batch and the event."""
        value = as_array(value)
        split = value.ndim - self.event_dim
        try:
            np.broadcast_shapes(value.shape[:split], self.batch_shape)
            if split >= 0 and value.shape[split:] == self.event_shape:
                return value
        except ValueError:
            pass
        raise ModelError(
            f"A value of shape {value.shape} does not fit {type(self).__name__} with batch shape "
            f"{self.batch_shape} and event shape {self.event_shape}."
        )

    def _per_entry(self, value: ArrayInput) -> Array:
        """Broadcast a result, such as the mean, to the batch and event shapes."""
        return broadcast(as_float(value), self.shape())

    def _per_event(self, value: ArrayInput) -> Array:
        """Broadcast a result, such as the entropy, against the batch shape."""
        return broadcast(as_float(value), self.batch_shape)

    def __repr__(self) -> str:
        shown = [
            f"{name}={describe(value)}"
            for name, value in vars(self).items()
            if name[0] != "_" and value is not None and not name.endswith("_shape")
        ]
        shapes = {"batch_shape": self.batch_shape, "event_shape": self.event_shape}
        shown += [f"{name}={shape}" for name, shape in shapes.items() if shape]
        return f"{type(self).__name__}({', '.join(shown)})"


def _ndim(value: object, default: int = 0) -> int:
    """Return the number of axes of an array, or of batch axes of a distribution."""
    if isinstance(value, Batched):
        return len(value.batch_shape)
    return getattr(value, "ndim", default)


def prefixed(prefix: str, parameters: Parameters) -> Parameters:
    """Prefix the names of a nested object's parameters with the attribute that holds it."""
    for name, value, constraint in parameters:
        yield f"{prefix}.{name}", value, constraint
