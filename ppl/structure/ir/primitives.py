"""Properties of JAX's primitives that the structure layer uses, and functions to run them."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from ppl.numerics.backend import namespace
from ppl.runtime import internals
from ppl.runtime.internals import ClosedJaxpr, Equation, Params, aval_of
from ppl.runtime.jaxpr.blocks import CUMULATIVE, MATRIX_OPERATIONS, POINTWISE
from ppl.runtime.jaxpr.evaluation import apply_on_host
from ppl.runtime.jaxpr.numpy_rules import apply_rule
from ppl.runtime.types import AnyArray
from ppl.structure.graphs.graph import Numbers

CALLS = frozenset(["jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint"])
CUSTOM_DERIVATIVES = frozenset(["custom_jvp_call", "custom_vjp_call"])

IDEMPOTENT = frozenset(["reduce_and", "reduce_or", "reduce_max", "reduce_min"])
REDUCTIONS = IDEMPOTENT | {"reduce_prod", "reduce_xor", "argmax", "argmin"}
KEEP_REPEATS = POINTWISE | IDEMPOTENT | {"broadcast_in_dim", "squeeze", "transpose", "reduce_sum"}


def apply(equation: Equation, operands: Sequence[AnyArray], **changed: Hashable) -> list[AnyArray]:
    """Run an equation with any `changed` parameters, in NumPy unless an operand is a JAX array."""
    primitive, params = equation.primitive, equation.params | changed
    if namespace(*operands) is jnp:
        return internals.bind(primitive, operands, params)
    operands = [np.asarray(operand) for operand in operands]
    dtypes = [aval_of(variable).dtype for variable in equation.outvars]
    if primitive.name in CUSTOM_DERIVATIVES | CALLS:
        return run(body(equation), operands)
    with np.errstate(all="ignore"):
        return apply_on_host(primitive, operands, params, dtypes)


def move(equation: Equation, operands: Sequence[np.ndarray]) -> list[Numbers]:
    """Run an equation that only rearranges elements, on integers instead of its own dtype."""
    dtypes = [operands[0].dtype] * len(equation.outvars)
    return apply_on_host(equation.primitive, operands, equation.params, dtypes)


def body(equation: Equation) -> ClosedJaxpr:
    """The jaxpr that a call runs."""
    return internals.called_jaxpr(equation) or equation.params["jaxpr"]


def run(closed: ClosedJaxpr, operands: Sequence[AnyArray]) -> list[Numbers]:
    """Run a jaxpr in NumPy, using JAX only for results that depend on JAX arrays."""
    return internals.interpret(closed, operands, apply, internals.on_host)


def retrace(closed: ClosedJaxpr, operands: Sequence[AnyArray]) -> list[AnyArray]:
    """Run a jaxpr wholly in JAX, with its equations pointing at the lines that they came from."""

    def step(equation: Equation, arrays: Sequence[AnyArray]) -> list[AnyArray]:
        with internals.traced_at(equation):
            return internals.bind(equation.primitive, arrays, equation.params)

    return internals.interpret(closed, operands, step, internals.on_host)


def tangent_jaxpr(equation: Equation) -> ClosedJaxpr:
    """Return the jaxpr of an equation's JVP. It takes the operands, then the floats' tangents."""
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(aval_of, equation.invars)]
    real = [i for i, shape in enumerate(shapes) if jnp.issubdtype(shape.dtype, jnp.floating)]

    def differential(operands: list[jax.Array], tangents: list[jax.Array]) -> list[AnyArray]:
        def function(*varied: jax.Array) -> list[AnyArray]:
            merged = dict(enumerate(operands)) | dict(zip(real, varied, strict=True))
            return internals.bind(equation.primitive, list(merged.values()), equation.params)

        return jax.jvp(function, [operands[i] for i in real], tangents)[1]

    return jax.make_jaxpr(differential)(shapes, [shapes[i] for i in real])


def core_axes(name: str, params: Params, rank: int) -> tuple[int, ...] | None:
    """Return the axes that an operation acts on if the others are batch axes, or else None."""
    if name in REDUCTIONS:
        return tuple(params["axes"])
    if name in MATRIX_OPERATIONS:
        return rank - 2, rank - 1
    if name in CUMULATIVE or name == "sort":
        return (params["dimension" if name == "sort" else "axis"],)
    return None


def core_axes_last(name: str, params: Params, leading: int) -> Params:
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
    dtype: np.dtype
    variant: int | None
    equation: Equation = field(compare=False, repr=False)

    @classmethod
    def of(cls, equation: Equation) -> "Operation":
        name, params = equation.primitive.name.removesuffix("_any"), equation.params
        variant = params.get("y", params.get("rounding_method"))
        return cls(name, aval_of(equation.outvars[0]).dtype, variant, equation)

    def __call__(self, operands: Sequence[AnyArray]) -> Numbers:
        xp = namespace(*operands)
        if xp is np:
            with np.errstate(all="ignore"):
                result = apply_rule(self.name, [*map(np.asarray, operands)], self.equation.params)
                if result is not NotImplemented:
                    return np.asarray(result, self.dtype)
        return apply(self.equation, xp.broadcast_arrays(*operands))[0]


@functools.cache
def operation_of(
    function: Callable[..., object], *dtypes: np.dtype, **options: Hashable
) -> Operation:
    """The operation that a pointwise function of `jax.lax` applies to operands of these types."""
    shapes = [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes]
    with jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(lambda *operands: function(*operands, **options))(*shapes)
    return Operation.of(jaxpr.eqns[-1])


def cast_operation(source: np.dtype, target: DTypeLike) -> Operation:
    return operation_of(lax.convert_element_type, source, new_dtype=np.dtype(target))


def select_operation(dtype: np.dtype) -> Operation:
    return operation_of(lax.select_n, np.dtype(bool), dtype, dtype)
