"""The JAX settings that ppl computes under, regardless of those of the calling program."""

import contextlib
from collections.abc import Callable, Iterator

import jax

from ppl.errors import ModelError
from ppl.runtime import internals
from ppl.runtime.calls import is_within_call, one_call
from ppl.runtime.user_code.source import at

_SETTINGS: tuple[tuple[Callable[..., contextlib.AbstractContextManager[object]], object], ...] = (
    # NaN marks a missing value or a rejected step, and -inf an impossible state. Engines name the
    # site at fault where either is a mistake.
    (jax.debug_nans, False),
    (jax.debug_infs, False),
    # Keys are made in NumPy as two words, and a seed must give the same draws in every program.
    (jax.default_prng_impl, "threefry2x32"),
    (jax.threefry_partitionable, True),
    (jax.legacy_prng_key, "allow"),
    (jax.debug_key_reuse, False),
    # Engines pass NumPy arrays to compiled code, and keep the traced sites of a model.
    (jax.transfer_guard, "allow"),
    (jax.check_tracer_leaks, False),
    (jax.disable_jit, False),
)


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """Let distributions broadcast their parameters, and mix counts with real numbers."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """Apply ppl's JAX settings on this thread, for a call that returns concrete results."""
    if not is_within_call() and internals.is_transforming():
        raise ModelError(
            "ppl cannot fit, simulate or predict inside jax.jit, vmap, grad or scan, as it "
            "compiles its own steps and reads their results. Call it outside, in a Python loop: "
            "data of the same shapes reuse the compiled code. For a density that JAX can "
            f"transform, use ppl.log_joint.{at(internals.calling_line())}"
        )
    with one_call(), default_settings():
        yield


@contextlib.contextmanager
def default_settings() -> Iterator[None]:
    """Undo, on this thread, the program's changes to the JAX settings that ppl relies on."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(usual_promotion())
        for setting, value in _SETTINGS:
            stack.enter_context(setting(value))
        yield
