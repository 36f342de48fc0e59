"""Code that depends on the internals of JAX and XLA, tested on the oldest and newest JAX."""

import dis
import functools
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

# JAX 0.10 still has an older code generator. It compiles a third faster, and its code is about
# as fast.
_EMITTERS = ["xla_cpu_use_fusion_emitters"] if jax.__version_info__ < (0, 11) else []
# JAX 0.10.2 miscompiles a sum over a matrix product unless these fusions are off.
CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "", **dict.fromkeys(_EMITTERS, False)}
LARGE_PRODUCT_OPTIONS = {
    **dict.fromkeys(_EMITTERS, True),
    # The library multiplies matrices with the widest vectors, and fuses nothing into them.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_copy_insertion_use_region_analysis": True,  # or a loop copies each matrix it updates
}
# From JAX 0.12.2, XLA may decline to fuse a function whose parts could run in parallel. Its inner
# loops must then be hoisted into fused functions of their own, or they run ten times slower.
_HOISTING = ["small-while-loop-hoisting"] if jax.__version_info__ < (0, 12, 2) else []
ONE_KERNEL_OPTIONS = {
    **CPU_OPTIONS,
    "xla_cpu_prefer_vector_width": 512,  # where the processor has such vectors
    # These passes split a loop into pieces that cannot be fused into one function.
    "xla_disable_hlo_passes": ",".join(["tree_reduction_rewriter", *_HOISTING]),
}

# Newer JAX tags messages between CPUs with the program that sends them, so processes that run
# different programs cannot communicate.
UNLIKE_PROGRAMS_MEET = jax.__version_info__ < (0, 11)

_CALLS = {"jit", "pjit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call"}
_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(jax.__file__) + os.sep,
    os.path.dirname(np.__file__) + os.sep,
    os.path.dirname(os.__file__) + os.sep + "contextlib.py",
    os.path.dirname(os.__file__) + os.sep + "functools.py",
    "<frozen",
)

Literal = core.Literal
jaxprs_among: Callable[[dict[str, Any]], Iterable[Any]] = core.jaxprs_in_params


def as_one_kernel(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Ask XLA on CPU to emit `function`, which returns one array, as a single native function."""
    from jax.experimental.xla_metadata import set_xla_metadata

    def kernel(*arguments: Any) -> jax.Array:
        # XLA aborts the process if it finds an argument unused, even after simplifying.
        arguments = jax.tree.map(lambda x: x if x.size else jnp.zeros(x.shape, x.dtype), arguments)
        return after(function(*arguments), [x for x in jax.tree.leaves(arguments) if x.size])

    def marked(*arguments: Any) -> jax.Array:
        result = jax.jit(kernel)(*arguments)
        return set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")

    return marked


def after(result: jax.Array, arrays: Sequence[jax.Array]) -> jax.Array:
    """Return `result` unchanged, but with a dependency on `arrays` that XLA cannot remove."""

    def corner(x: jax.Array) -> jax.Array:
        return jax.lax.slice(x, (0,) * x.ndim, (1,) * x.ndim)

    total = sum(corner(x).reshape(()).astype(np.float32) for x in arrays)
    unchanged = jnp.where((total < 0) & (total > 0), 0, corner(result))
    return jax.lax.dynamic_update_slice(result, unchanged, (0,) * result.ndim)


@functools.cache
def inline_cpu() -> Any:
    """A CPU device that computes on the calling thread. JAX has only a global switch for that."""
    from jaxlib.xla_client import make_cpu_client

    client: Any = make_cpu_client(asynchronous=False, num_devices=1)
    return client.devices()[0]


def jitted_like(jitted: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` of another function, with the same static arguments."""
    if function is jitted.__wrapped__:
        return jitted
    options = jitted._jit_info
    static = {"static_argnums": options.static_argnums, "static_argnames": options.static_argnames}
    return jax.jit(function, **static)


def trace_state() -> object:
    """A token that differs inside and outside of every JAX transformation."""
    return core.get_opaque_trace_state()


def is_transforming() -> bool:
    """Whether the caller is inside `jit`, `vmap`, `grad` or the like."""
    from jax._src.core import trace_state_clean

    return not trace_state_clean()


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def bind(primitive: Any, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """Apply a primitive through JAX."""
    result = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(result) if primitive.multiple_results else [result]


def bind_throughout(
    inner: Callable[..., list[Any]], primitive: Any, operands: Sequence[Any], params: dict[str, Any]
) -> list[Any]:
    """As `bind`, but the equations in the primitive's bodies are applied by `inner`."""

    def run(closed: Any, *inputs: Any) -> list[Any]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> Any:
            kind = atom.aval
            return np.asarray(atom.val, kind.dtype) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = inner(equation.primitive, [*map(read, equation.invars)], equation.params)
            values.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def retraced(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(retraced, value))
        if isinstance(value, core.ClosedJaxpr):
            return jax.make_jaxpr(functools.partial(run, value))(*value.in_avals)
        return value

    if primitive.name in _CALLS | {"remat2", "checkpoint"}:
        return run(params.get("jaxpr") or params["call_jaxpr"], *operands)
    return bind(primitive, operands, {name: retraced(x) for name, x in params.items()})


def called_jaxpr(equation: Any) -> Any:
    """The closed jaxpr that a call such as `jit` or `custom_jvp` runs, or else None."""
    if equation.primitive.name not in _CALLS:
        return None
    return equation.params.get("jaxpr") or equation.params.get("call_jaxpr")


def inner_primitives(params: dict[str, Any]) -> Iterable[str]:
    """The names of all primitives in the jaxprs among an equation's parameters."""
    for jaxpr in core.jaxprs_in_params(params):
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            yield from inner_primitives(equation.params)


def scan_layout(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def hashable(value: Any) -> Any:
    """Return a hashable key for an equation's parameter. Equal keys imply the same computation."""
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        return _jaxpr_key(value)
    if isinstance(value, dict):
        return tuple((name, hashable(entry)) for name, entry in sorted(value.items()))
    if type(value) in (tuple, list):
        return tuple(map(hashable, value))
    if isinstance(value, np.ndarray | float):  # by bytes, since NaN is not equal to itself
        return np.shape(value), np.asarray(value).dtype, np.asarray(value).tobytes()
    try:
        hash(value)
    except TypeError:
        return object()
    return value


def _jaxpr_key(closed: Any) -> tuple[Any, ...]:
    jaxpr = getattr(closed, "jaxpr", closed)
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Any:
        kind = atom.aval
        if isinstance(atom, Literal):
            return hashable(np.asarray(atom.val, kind.dtype))
        return numbers.setdefault(atom, len(numbers)), kind

    def describe(equation: Any) -> tuple[Any, ...]:
        call = called_jaxpr(equation)
        params = hashable(equation.params if call is None else call)
        return equation.primitive, params, *map(name, [*equation.invars, *equation.outvars])

    return (
        hashable(list(getattr(closed, "consts", ()))),
        tuple(map(name, [*jaxpr.constvars, *jaxpr.invars])),
        tuple(map(describe, jaxpr.eqns)),
        tuple(map(name, jaxpr.outvars)),
    )


def jaxpr_parts(value: Any) -> list[Any] | None:
    """A jaxpr as nested lists of names, numbers and parameters. None for anything else."""
    if not isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        return None
    jaxpr: Any = getattr(value, "jaxpr", value)
    numbers = {variable: i for i, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def names(atoms: Iterable[Any]) -> list[Any]:
        return [
            np.asarray(x.val) if isinstance(x, Literal) else numbers.setdefault(x, len(numbers))
            for x in atoms
        ]

    equations = [
        [x.primitive.name, called_jaxpr(x) or x.params, names(x.invars), names(x.outvars)]
        for x in jaxpr.eqns
    ]
    return [list(getattr(value, "consts", ())), equations, names(jaxpr.outvars)]


def users_line(frames: Iterable[tuple[str, int]]) -> tuple[str, int] | None:
    """Return the first (file, line) pair in the user's code. List `frames` innermost first."""
    return next((frame for frame in frames if not frame[0].startswith(_LIBRARIES)), None)


def equation_line(source_info: Any) -> tuple[str, int] | None:
    """The user's line from which an equation was traced."""
    frames = source_info.traceback.frames if source_info.traceback else ()
    return users_line((frame.file_name, frame.line_num) for frame in frames)


def is_traced_by_ppl(source_info: Any) -> bool:
    """Whether the code that called JAX for an equation is ppl's own."""
    frames = source_info.traceback.frames if source_info.traceback else ()
    files = (frame.file_name for frame in frames)
    caller = next((name for name in files if not name.startswith(_LIBRARIES[1:])), "")
    return caller.startswith(_LIBRARIES[0])


def keywords_of_call(source_info: Any) -> tuple[str, ...]:
    """The names of the keyword arguments in the user's call from which an equation was traced."""
    frames = source_info.traceback.raw_frames() if source_info.traceback else ((), ())
    for code, offset in zip(*frames, strict=True):
        if not code.co_filename.startswith(_LIBRARIES):
            steps = [x for x in dis.get_instructions(code) if x.offset <= offset]
            *_, before, call = (x for x in steps if x.opname not in ("EXTENDED_ARG", "PRECALL"))
            # Python loads the names just before the call: by KW_NAMES up to version 3.12.
            for step in (before, call):
                is_names = step.opname == "KW_NAMES" and (step is call or call.opname == "CALL")
                if is_names or (step is before and call.opname == "CALL_KW"):
                    return code.co_consts[step.arg]
            break
    return ()


def calling_line() -> tuple[str, int] | None:
    """The user's line that is running now."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame and (frame.f_code.co_filename, frame.f_lineno)
