"""Fewer and quicker logarithms and exponentials, which are most of the cost of a likelihood."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.runtime.jaxpr import elementary
from ppl.runtime.jaxpr.blocks import Operation
from ppl.runtime.jaxpr.passes.editor import MANY_ROWS, Editor

_HALVINGS = 4  # One logarithm serves 2⁴ terms of a sum.


def simplify_logarithms(editor: Editor) -> None:
    """Cancel `log(exp(x))`, shorten sums of `log1p`, and compute `exp` without a division."""

    def rule(operation: Operation) -> int | None:
        if operation.name not in ("log", "log1p", "exp") or operation.params.get("accuracy"):
            return None
        (x,), (result,) = operation.inputs, operation.outputs
        shape, dtype = editor.shape(x), editor.dtype(x)
        if editor.size(x) < MANY_ROWS or dtype not in (np.float32, np.float64):
            return None
        if operation.name == "exp":
            return editor.emit(elementary.exp, [x], shape) if dtype == np.float64 else None
        if operation.name == "log":
            if not _is_exponential(editor, x):
                return None
            return editor.emit(_with_limits, [_exponent(editor, x), x], shape)
        if _is_at_most_one(editor, x) and _is_only_summed(editor, result):
            return editor.emit(_mean_log1p, [x], shape)
        return None

    editor.apply(rule)


def _is_exponential(editor: Editor, slot: int) -> bool:
    """Whether an array is an exponential, perhaps scaled or masked, or the root of one."""
    step = editor.producers.get(slot)
    if step is None or step.name not in ("exp", "sqrt", "mul", "select_n"):
        return False
    parts = step.inputs[step.name == "select_n" :]
    others = [part for part in parts if not _has_cheap_log(editor, part)]
    return step.name == "exp" or (len(others) == 1 and _is_exponential(editor, others[0]))


def _has_cheap_log(editor: Editor, slot: int) -> bool:
    if step := editor.made_by(slot, "broadcast_in_dim"):
        return editor.size(step.inputs[0]) == 1
    return editor.size(slot) == 1 or editor.known(slot) is not None


def _exponent(editor: Editor, slot: int) -> int:
    """Add the logarithm of an exponential's size. Two of its factors may be negative."""
    shape = editor.shape(slot)
    if editor.size(slot) > 1 and (data := editor.known(slot)) is not None:
        with np.errstate(all="ignore"):
            return editor.constant(np.log(np.abs(data)))
    if _has_cheap_log(editor, slot):
        return editor.emit(_log_size, [slot], shape)
    step = editor.producers[slot]
    if step.name == "exp":
        return step.inputs[0]
    if step.name == "select_n":
        cases = [_exponent(editor, case) for case in step.inputs[1:]]
        return editor.repeat(step, [step.inputs[0], *cases], shape)
    terms = [_exponent(editor, part) for part in step.inputs]
    return editor.emit(jnp.add if step.name == "mul" else _half, terms, shape)


def _log_size(x: Array) -> Array:
    return jnp.log(jnp.abs(x))


def _half(x: Array) -> Array:
    return 0.5 * x


def _with_limits(exponent: Array, power: Array) -> Array:
    """`log(power)`, given the `exponent` that it equals unless the power is out of range."""
    logarithm = jnp.where(power == np.inf, np.inf, exponent)
    return jnp.where(power > 0, logarithm, jnp.where(power == 0, -np.inf, np.nan))


def _is_at_most_one(editor: Editor, slot: int) -> bool:
    """Whether a slot is `exp(-abs(x))`, as in softplus and `logaddexp`."""
    for name in ("exp", "neg", "abs"):
        if (step := editor.made_by(slot, name)) is None:
            return False
        slot = step.inputs[0]
    return True


def _is_only_summed(editor: Editor, slot: int) -> bool:
    """Whether the program depends on an array only through the sum of its entries."""
    while (step := editor.only_reader(slot)) is not None:
        result = step.outputs[0]
        if step.name == "reduce_sum" and not editor.shape(result):
            return True
        is_scaled = step.name == "mul" and min(map(editor.size, step.inputs)) == 1
        if not is_scaled and step.name not in ("add", "sub", "neg", "reshape", "reduce_sum"):
            return False
        slot = result
    return False


def _mean_log1p(x: Array) -> Array:
    """An array with the same sum as `log1p(x)`, for x from 0 to 1.

    log1p(a) + log1p(b) = log1p(a + b + ab), which keeps its digits however small a and b are.
    """
    whole, rest = jnp.split(x.ravel(), [x.size - x.size % 2**_HALVINGS])
    for _ in range(_HALVINGS):
        a, b = jnp.split(whole, 2)
        whole = a + b + a * b
    total = jnp.log1p(lax.optimization_barrier(whole)).sum() + jnp.log1p(rest).sum()
    return jnp.full_like(x, total / x.size)
