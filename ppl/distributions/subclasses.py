"""Deciding which closed forms a user's subclass of a distribution may inherit.

A subclass that only adds members to its parent is treated as the parent. One that changes the
density does not inherit the parent's sampler, moments and CDF, because they would describe another
distribution.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn, ParamSpec, TypeGuard, TypeVar

import jax

from ppl.distributions.arrays import ArrayInput
from ppl.distributions.pytree import derived
from ppl.runtime import internals

_DENSITIES = ("log_density", "log_prob")
_CLOSED_FORMS = (
    *("draw", "mean", "variance", "entropy", "log_cdf", "log_sf", "icdf"),
    *("allows_partial", "partial_log_density", "complete"),
)
# True while a method of the user's subclass runs. Such a method may use its parent's closed forms,
# as when a density refers to `self.variance`.
_IN_OWN_CODE = ContextVar("in_own_code", default=False)
_Family = TypeVar("_Family")
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def family_of(distribution: object) -> type:
    """Return the class of a distribution, skipping any subclasses that override nothing.

    Code that relies on the formulas of a family uses this rather than `isinstance`.
    """
    classes = type(distribution).__mro__
    for position, candidate in enumerate(classes):
        names = [name for name in vars(candidate) if not name.startswith("__")]
        if any(name in vars(parent) for parent in classes[position + 1 :] for name in names):
            return candidate
    return classes[0]


def has_family(distribution: object, family: type[_Family]) -> TypeGuard[_Family]:
    """Return whether `family_of(distribution)` is `family`, in a way that narrows the type."""
    return family_of(distribution) is family


def guard_closed_forms(cls: Any, root: type) -> None:
    """If a user's class overrides a density, guard the closed forms that it inherits.

    Each guard applies the inherited closed form only if the new density is the same computation as
    the parent's.

    Args:
        cls: A class that has just been defined.
        root: The base class of all distributions, whose methods assume no particular density.
    """
    classes = [c for c in cls.__mro__ if c is not root]
    with_density = [c for c in classes if any(name in vars(c) for name in _DENSITIES)]
    if len(with_density) < 2 or with_density[0].__module__.startswith(f"{__package__}."):
        return
    if with_density[0] is not cls and issubclass(with_density[0], with_density[1]):
        return  # the class that overrode the density already has the guards
    own = {name for c in classes[: classes.index(with_density[0]) + 1] for name in vars(c)}
    parent = with_density[1]
    cls._has_own_density = True
    for name in own.intersection(_DENSITIES + _CLOSED_FORMS):
        if callable(method := getattr(cls, name)):
            setattr(cls, name, _as_own_code(method))
    if "log_density" not in own:  # engines call it, so it must lead to the overriding `log_prob`
        cls._formula, cls.log_density = cls.log_density, lambda self, value: self.log_prob(value)
    for name in set(_CLOSED_FORMS) - own:
        inherited, general = (_lookup(c, name) for c in (cls, root))
        if name == "log_cdf" and "cdf" not in own:
            general = _no_cdf
        if inherited is not general:
            setattr(cls, name, _guard(inherited, general, parent))


def _no_cdf(distribution: Any, value: ArrayInput) -> NoReturn:
    raise distribution._undefined("cdf")


def _lookup(cls: type, name: str) -> object:
    """Return an attribute as it is stored in the class, without invoking its descriptor."""
    return next(vars(c)[name] for c in cls.__mro__ if name in vars(c))


def _as_own_code(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Wrap a method so that the guards allow the inherited closed forms while it runs."""

    @functools.wraps(method)
    def marked(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        token = _IN_OWN_CODE.set(True)
        try:
            return method(*arguments, **keywords)
        finally:
            _IN_OWN_CODE.reset(token)

    return marked


def _guard(inherited: object, general: object, parent: type) -> object:
    """Return an attribute that is `inherited` if the density is the parent's, or `general`."""

    def choose(distribution: object) -> object:
        holds = _IN_OWN_CODE.get() or _has_density_of(distribution, parent)
        chosen = inherited if holds else general
        return chosen.__get__(distribution) if hasattr(chosen, "__get__") else chosen

    return derived(choose)


@_as_own_code
def _has_density_of(distribution: Any, parent: Any) -> bool:
    """Return whether the overriding density traces to exactly the same program as the parent's."""
    value = jax.ShapeDtypeStruct(distribution.shape(), jax.dtypes.canonicalize_dtype(float))

    def program(density: Callable[..., jax.Array]) -> object:
        return internals.hashable(jax.make_jaxpr(lambda *x: density(*x))(distribution, value))

    try:
        return bool(program(type(distribution).log_density) == program(parent.log_density))
    except TypeError:  # the density cannot be traced, so equality cannot be shown
        return False
