"""What a subclass of a distribution may inherit.

A subclass that only adds to its parent is treated as the parent. One that changes the density
loses the parent's sampler, moments and CDF, which would describe another distribution.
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
# True while a subclass's own code runs. That code may build on its parent's closed forms.
_IN_OWN_CODE = ContextVar("in_own_code", default=False)
_Family = TypeVar("_Family")
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def family_of(distribution: object) -> type:
    """The distribution's class, passing over any subclass that overrides nothing."""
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
    """If `cls` overrides a density, let the closed forms that it inherits check that they hold.

    `root` is the base class of all distributions, whose methods assume no particular density.
    """
    classes = [c for c in cls.__mro__ if c is not root]
    authors = [c for c in classes if any(name in vars(c) for name in _DENSITIES)]
    if len(authors) < 2 or authors[0].__module__.startswith(f"{__package__}."):
        return
    if authors[0] is not cls and issubclass(authors[0], authors[1]):
        return  # the class that overrode the density already has the guards
    own = {name for c in classes[: classes.index(authors[0]) + 1] for name in vars(c)}
    parent = authors[1]
    cls._has_own_density = True
    for name in own.intersection(_DENSITIES + _CLOSED_FORMS):
        if callable(method := getattr(cls, name)):
            setattr(cls, name, _as_own_code(method))
    if "log_density" not in own:  # engines call `log_density`, so it must lead to the override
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
    return next(vars(c)[name] for c in cls.__mro__ if name in vars(c))


def _as_own_code(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(method)
    def marked(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        token = _IN_OWN_CODE.set(True)
        try:
            return method(*arguments, **keywords)
        finally:
            _IN_OWN_CODE.reset(token)

    return marked


def _guard(inherited: object, general: object, parent: type) -> object:
    """An attribute that is `inherited` while the density is the parent's, and else `general`."""

    def choose(distribution: object) -> object:
        holds = _IN_OWN_CODE.get() or _has_density_of(distribution, parent)
        chosen = inherited if holds else general
        return chosen.__get__(distribution) if hasattr(chosen, "__get__") else chosen

    return derived(choose)


@_as_own_code
def _has_density_of(distribution: Any, parent: Any) -> bool:
    """Whether the overriding density traces to the very program of the parent's."""
    value = jax.ShapeDtypeStruct(distribution.shape(), jax.dtypes.canonicalize_dtype(float))

    def program(density: Callable[..., jax.Array]) -> object:
        return internals.hashable(jax.make_jaxpr(lambda *x: density(*x))(distribution, value))

    try:
        return bool(program(type(distribution).log_density) == program(parent.log_density))
    except TypeError:  # it needs concrete parameters, so nothing can be shown
        return False
