"""Checking that a distribution that a user has written keeps to the interface.

A log density of the wrong shape would be broadcast over the batch, and so counted too often. It is
checked wherever it is called, because a wrapper such as `Mixture` calls it on other shapes than its
site has.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import jax

from ppl.distributions.arrays import as_array
from ppl.distributions.batched import Batched
from ppl.distributions.constraints import Constraint
from ppl.errors import ModelError
from ppl.runtime.jaxpr.blocks import dependents, trace_block
from ppl.runtime.types import AnyArray, Shape

_PACKAGE = __name__.partition(".")[0]
_VALUE = "the value"  # its name among the inputs of a density, which no parameter can have
# The distribution and the method that are being checked. A call of the parent's method from there
# may return any shape, since the subclass may go on to sum it.
_RUNNING: ContextVar[tuple[int, str] | None] = ContextVar("running_density", default=None)


class DensityError(ModelError):
    """A user's density breaks the interface. The site that evaluated it adds its own name."""


class UntraceableDensityError(DensityError, TypeError):
    """It is a `TypeError`, as JAX's own is, for the analyses that then do without a trace."""


def _is_users(cls: type) -> bool:
    return cls.__module__.partition(".")[0] != _PACKAGE


def require_support(family: str, support: object) -> None:
    """Refuse a support that is not a constraint."""
    if isinstance(support, Constraint):
        return
    if inspect.isroutine(support) and _is_users(support):  # type: ignore[arg-type]
        raise ModelError(f"{family}'s support is a method. Put @property above it.")
    raise ModelError(
        f"{family}'s support must be a constraint, such as dist.constraints.positive or "
        f"dist.constraints.interval(0, 1), but is {support!r:.60}."
    )


def check_class(cls: type) -> None:
    """For a user's class, check its constraints, and make its densities check their results."""
    if not _is_users(cls):
        return
    support = vars(cls).get("support")
    if support is not None and (callable(support) or not hasattr(support, "__get__")):
        require_support(cls.__name__, support)
    _require_arg_constraints(cls.__name__, vars(cls).get("arg_constraints", {}))
    for name in ("log_density", "log_prob"):
        owner = next(base for base in cls.__mro__ if name in vars(base))
        method = vars(owner)[name]
        is_new = owner is cls or not issubclass(owner, Batched)  # else it is checked already
        if is_new and callable(method) and hasattr(method, "__get__"):
            setattr(cls, name, _checked(method, name))


def _require_arg_constraints(family: str, given: object) -> None:
    if hasattr(given, "__get__"):
        return
    if not (isinstance(given, Mapping) and all(isinstance(x, Constraint) for x in given.values())):
        raise ModelError(
            f"{family}'s arg_constraints must map the name of each parameter to a constraint, as "
            f"in {{'scale': dist.constraints.positive}}, but is {given!r:.80}."
        )


def _checked(method: Any, name: str) -> Callable[..., object]:
    @functools.wraps(method)
    def checked(self: Batched, *arguments: object, **keywords: object) -> object:
        return _call_and_check(method, name, self, arguments, keywords)

    return checked


def _call_and_check(
    method: Any,
    name: str,
    distribution: Batched,
    arguments: tuple[object, ...],
    keywords: dict[str, object],
) -> object:
    def density(distribution: Batched, *value: object) -> object:
        token = _RUNNING.set((id(distribution), name))
        try:
            return method.__get__(distribution)(*value, *arguments[1:], **keywords)
        finally:
            _RUNNING.reset(token)

    if not arguments or _RUNNING.get() == (id(distribution), name):
        return density(distribution, *arguments[:1])
    label = f"{type(distribution).__name__}.{name}"
    try:
        result = density(distribution, arguments[0])
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        if isinstance(error, jax.errors.UnexpectedTracerError):
            raise
        raise UntraceableDensityError(
            f"{label} gave a traced value to NumPy, SciPy, `math`, a Python `if` or an index. "
            "Write it with jax.numpy and jax.scipy (jnp.log for np.log, jnp.where for `if`), and "
            "apply jnp.asarray to an array before indexing it."
        ) from error
    if result is None:
        raise DensityError(f"{label} must return one number for each event, but returned None.")
    value, found = as_array(arguments[0]), as_array(result).shape
    _require_one_per_event(label, density, distribution, value, found)
    return result


def _require_one_per_event(
    label: str,
    density: Callable[..., object],
    distribution: Batched,
    value: AnyArray,
    found: Shape,
) -> None:
    """Refuse a result with an axis too many, or without a batch axis of an input that it reads.

    A result that lacks an axis is right if it is constant along it, as a uniform density is.
    """
    batches = {_VALUE: value.shape[: max(value.ndim - distribution.event_dim, 0)]}
    for name, constraint in distribution.arg_constraints.items():
        if (shape := getattr(vars(distribution).get(name), "shape", None)) is not None:
            batches[name] = shape[: len(shape) - constraint.event_dim]
    advice = None
    if not _fits_within(found, distribution.batch_shape, *batches.values()):
        advice = "Sum over the axes of the event, and over no others"
    else:
        lacking = [
            name
            for name, shape in batches.items()
            if not _fits_within(shape, found)
            and (name == _VALUE or _fits_within(shape, distribution.batch_shape))
        ]
        if lacking and _reads(density, distribution, value, lacking):
            advice = "Do not sum over the rows or the batch, as ppl does that"
    if advice:
        raise DensityError(
            f"{label} must return one number for each event, but returned the shape {found} for a "
            f"value of shape {value.shape}, with batch shape {distribution.batch_shape} and event "
            f"shape {distribution.event_shape}. {advice}. If one draw is a vector, pass "
            "event_shape= to the base constructor, and sum with axis=-1."
        )


def _fits_within(shape: Shape, *others: Shape) -> bool:
    """Whether each axis has size 1, or the size that one of the `others` has there."""
    aligned = itertools.zip_longest(shape[::-1], *(x[::-1] for x in others), fillvalue=1)
    return all(size in (1, *sizes) for size, *sizes in aligned)


def _reads(
    density: Callable[..., object], distribution: Batched, value: AnyArray, names: list[str]
) -> bool:
    """Whether the density is computed from the numbers in any of the named inputs."""

    def of_inputs(inputs: dict[str, jax.Array]) -> object:
        parameters = {name: x for name, x in inputs.items() if name != _VALUE}
        return density(distribution._replace(**parameters), inputs.get(_VALUE, value))

    arrays = {**vars(distribution), _VALUE: value}
    try:
        block = trace_block(of_inputs, {name: arrays[name] for name in names})[0].block
    except (TypeError, IndexError):  # it has passed one of them to NumPy
        return True
    return not dependents(block, block.inputs).isdisjoint(block.outputs)
