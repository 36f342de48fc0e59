"""Replacing JAX's long errors about a model by short ones that point to the user's line."""

import contextlib
import re
import traceback
from collections.abc import Iterator, Sequence

import jax

from ppl.distributions.conformance import DensityError
from ppl.errors import DataError, Error, ModelError
from ppl.runtime.internals import users_line
from ppl.runtime.user_code.source import at
from ppl.tracing.data.groups import DATES_AS_NUMBERS, Groups, gap_error, noting_gaps

_TRACED = "a latent, a param or a result of jax.numpy, whose value is not known while tracing"
_MESSAGES: dict[type[Exception], str] = {
    jax.errors.TracerBoolConversionError: (
        f"Python's `if`, `while`, `and`, `or`, `min` or `max` met {_TRACED}. "
        "Use jnp.where(condition, a, b), & and |, or jnp.minimum and jnp.maximum."
    ),
    jax.errors.TracerArrayConversionError: (
        f"NumPy met {_TRACED}. Use jax.numpy's function (jnp.exp for np.exp), and to index an "
        "array that is not an argument of the model, write jnp.asarray(table)[z]."
    ),
    jax.errors.TracerIntegerConversionError: (
        f"A list index or a `range` met {_TRACED}. Index an array, as in jnp.asarray(table)[z], "
        "and compute sizes from the data with NumPy."
    ),
    jax.errors.NonConcreteBooleanIndexError: (
        f"A boolean index depends on {_TRACED}. Use jnp.where, or the `mask=` of ppl.observe."
    ),
    jax.errors.ConcretizationTypeError: (
        f"A fixed number is needed here, as by float(), int(), math or a shape, but this is "
        f"{_TRACED}. Use jax.numpy on latents, and NumPy for sizes that come from the data."
    ),
    jax.errors.UnexpectedTracerError: (
        "A value was kept from an earlier run of the model, or left a loop by a side effect. "
        "Return it instead, or record it with ppl.deterministic."
    ),
}


@contextlib.contextmanager
def translated_errors() -> Iterator[None]:
    """Within this block, errors from a model's misuse of arrays are replaced by clearer ones."""
    try:
        with noting_gaps() as with_gaps:
            yield
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        line = users_line(reversed([(frame.f_code.co_filename, n) for frame, n in frames]))
        short = _error_about_columns(error, with_gaps) or _reworded(error)
        if short is None:
            raise
        message = str(short)
        raise type(short)(message if "\n  at " in message else message + at(line)) from None


def _error_about_columns(error: Exception, with_gaps: Sequence[Groups]) -> Error | None:
    """Return a clearer error if dates were used as numbers, or missing labels as integer codes."""
    causes: list[BaseException] = [error]
    while causes[-1].__context__ is not None:
        causes.append(causes[-1].__context__)
    text = " ".join(str(x) for x in causes if isinstance(x, TypeError | ValueError | IndexError))
    if re.search(r"datetime64|DateTime64|[<>]M8", text):
        return DataError(f"Dates are used as numbers. {DATES_AS_NUMBERS}")
    if re.search(r"timedelta64|TimeDelta64|[<>]m8", text):
        return DataError(
            "Durations are used as numbers. Give them a unit, as in wait / np.timedelta64(1, 'D')."
        )
    if with_gaps and re.search("integer|Cannot cast", text):
        return gap_error(repr(with_gaps[-1].name), with_gaps[-1]._codes < 0)
    return None


def _reworded(error: Exception) -> Error | None:
    """Return a clearer error for a known mistake, or None if the error is not recognised."""
    if isinstance(error, DensityError):
        return error
    if isinstance(error, Error) and type(error) in (ModelError, DataError):
        return error
    for kind, message in _MESSAGES.items():
        if isinstance(error, kind):
            return ModelError(message)
    if "carry" in str(error) and "float32[" in str(error) and "float64[" in str(error):
        return ModelError(
            "A loop starts from float32 values, but its steps return float64, or the reverse. "
            'Cast the initial state with .astype(float), or fit with dtype="float32".'
        )
    if "callbacks do not support" in str(error):
        return ModelError(
            "This engine needs the gradient of a jax.pure_callback or io_callback that reads a "
            "latent. Wrap a pure_callback in jax.custom_jvp and give its derivative."
        )
    if isinstance(error, NotImplementedError) and "vmap_method" in str(error):
        return ModelError(
            "ppl runs the model on many draws at once: give jax.pure_callback "
            'vmap_method="sequential".'
        )
    if type(error).__name__ == "TraceContextError":
        return ModelError(
            "A Flax layer changes its state, as dropout and batch statistics do, but was made "
            "outside the model or is under jax.vmap. Get the network from ppl.param and call it on "
            "all rows at once, or call net.eval() before the fit."
        )
    if not isinstance(error, TypeError | ValueError | IndexError):
        return None
    text = str(error).strip().partition("\n")[0].rstrip(".")
    if "Groups" in text:
        return ModelError(
            "A column of labels is used as numbers. Index with its `.codes`, as in "
            "effect[group.codes]; if it should hold numbers, convert the column first."
        )
    if "'NoneType'" in text or "got None" in text:
        return DataError(f"{text}. An argument that the model needs here is missing from the data.")
    if "has no len()" in text or "len() of unsized" in text:
        return DataError(f"{text}. Pass even a single row as a list, as in {{'x': [1.0]}}.")
    if "integer" in text and ("Indexer" in text or "indices" in text):
        return ModelError(
            f"{text:.160}. An index must hold whole numbers, with none missing: convert it with "
            ".astype(int), or wrap IDs in ppl.Groups and use `.codes`."
        )
    if "out of bounds" in text:
        return DataError(f"{text}. Indices run from 0: subtract 1 from 1-based codes.")
    if "shape" in text.lower():
        return ModelError(f"{text}. Line up the axes with [:, None], .ravel() or .T.")
    return None
