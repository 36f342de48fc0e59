"""Properties of JAX's primitives that the structure layer uses, and functions to run them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ppl.numerics.backend import namespace
from ppl.runtime import internals
from ppl.runtime.jaxpr.blocks import CUMULATIVE, MATRIX_OPERATIONS, POINTWISE
from ppl.runtime.jaxpr.evaluation import apply_on_host
from ppl.runtime.jaxpr.numpy_rules import apply_rule
from ppl.structure.graphs.graph import Numbers

CALLS = frozenset(["jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint"])
CUSTOM_DERIVATIVES = frozenset(["custom_jvp_call", "custom_vjp_call"])

IDEMPOTENT = frozenset(["reduce_and", "reduce_or", "reduce_max", "reduce_min"])
REDUCTIONS = IDEMPOTENT | {"reduce_prod", "reduce_xor", "argmax", "argmin"}
KEEP_REPEATS = POINTWISE | IDEMPOTENT | {"broadcast_in_dim", "squeeze", "transpose", "reduce_sum"}

library = namespace


def apply(equation: Any, operands: Sequence[Numbers], **changed: Any) -> list[Numbers]:
    """Run an equation with any `changed` parameters, in NumPy unless an operand is a JAX array."""
    primitive, params = equation.primitive, equation.params | changed
    if namespace(*operands) is jnp:
        return internals.bind(primitive, operands, params)
    operands = [np.asarray(operand) for operand in operands]
    dtypes = [variable.aval.dtype for variable in equation.outvars]
    if primitive.name in CUSTOM_DERIVATIVES | CALLS:
        return run(body(equation), operands)
    with np.errstate(all="ignore"):
        return apply_on_host(primitive, operands, params, dtypes)


def move(equation: Any, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Run an equation that only rearranges elements, on integers instead of its own dtype."""
    dtypes = [operands[0].dtype] * len(equation.outvars)
    return apply_on_host(equation.primitive, operands, equation.params, dtypes)


def body(equation: Any) -> Any:
    """The jaxpr that a call runs."""
    return internals.called_jaxpr(equation) or equation.params["jaxpr"]


def run(closed: Any, operands: Sequence[Numbers]) -> list[Numbers]:
    """Run a jaxpr in NumPy, using JAX only for results that depend on JAX arrays."""
    return internals.interpret(closed, operands, apply, internals.on_host)


def retrace(closed: Any, operands: Sequence[Numbers]) -> list[Numbers]:
    """Run a jaxpr wholly in JAX, with its equations pointing at the lines that they came from."""

    def step(equation: Any, arrays: Sequence[Numbers]) -> list[Numbers]:
        with internals.traced_at(equation):
            return internals.bind(equation.primitive, arrays, equation.params)

    return internals.interpret(closed, operands, step, internals.on_host)


def tangent_jaxpr(equation: Any) -> Any:
    """Return the jaxpr of an equation's JVP. It takes the operands, then the floats' tangents."""
    shapes = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in equation.invars]
    real = [i for i, shape in enumerate(shapes) if jnp.issubdtype(shape.dtype, jnp.floating)]

    def differential(operands: list[Any], changes: list[Any]) -> Any:
        def function(*varied: Any) -> Any:
            merged = dict(enumerate(operands)) | dict(zip(real, varied, strict=True))
            return internals.bind(equation.primitive, list(merged.values()), equation.params)

        return jax.jvp(function, [operands[i] for i in real], changes)[1]

    return jax.make_jaxpr(differential)(shapes, [shapes[i] for i in real])


def core_axes(name: str, params: dict[str, Any], rank: int) -> tuple[int, ...] | None:
    """Return the axes that an operation acts on if the others are batch axes, or else None."""
    if name in REDUCTIONS:
        return tuple(params["axes"])
    if name in MATRIX_OPERATIONS:
        return rank - 2, rank - 1
    if name in CUMULATIVE or name == "sort":
        return (params["dimension" if name == "sort" else "axis"],)
    return None


def core_axes_last(name: str, params: dict[str, Any], leading: int) -> dict[str, Any]:
    """The parameters that change when an operation's own axes follow `leading` batch axes."""
    if name in REDUCTIONS:
        return {"axes": tuple(range(leading, leading + len(params["axes"])))}
    if name in MATRIX_OPERATIONS:
        return {}
    return {"dimension" if name == "sort" else "axis": leading}


@dataclass(frozen=True)
class Operation:
    """An elementwise primitive, without shapes. `variant` is its exponent or rounding method."""

    name: str
    dtype: Any
    variant: Any
    equation: Any = field(compare=False, repr=False)

    @classmethod
    def of(cls, equation: Any) -> "Operation":
        name, params = equation.primitive.name.removesuffix("_any"), equation.params
        variant = params.get("y", params.get("rounding_method"))
        return cls(name, equation.outvars[0].aval.dtype, variant, equation)

    def __call__(self, operands: Sequence[Numbers]) -> Numbers:
        xp = namespace(*operands)
        if xp is np:
            with np.errstate(all="ignore"):
                result = apply_rule(self.name, [*map(np.asarray, operands)], self.equation.params)
                if result is not NotImplemented:
                    return np.asarray(result, self.dtype)
        return apply(self.equation, xp.broadcast_arrays(*operands))[0]


@functools.cache
def operation_of(function: Callable[..., Any], *dtypes: Any, **options: Any) -> Operation:
    """The operation that a pointwise function of `jax.lax` applies to operands of these types."""
    shapes = [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes]
    with jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(lambda *operands: function(*operands, **options))(*shapes)
    return Operation.of(jaxpr.eqns[-1])


def cast_operation(source: Any, target: Any) -> Operation:
    return operation_of(lax.convert_element_type, source, new_dtype=np.dtype(target))


def select_operation(dtype: Any) -> Operation:
    return operation_of(lax.select_n, np.dtype(bool), dtype, dtype)
