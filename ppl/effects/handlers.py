"""The standard handlers. Each wraps a function and returns one with the same arguments."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np

from ppl.distributions.arrays import is_concrete, namespace
from ppl.effects import shapes
from ppl.effects.recording import duplicate_error
from ppl.effects.site import Site
from ppl.effects.stack import Forward, Handler
from ppl.effects.states import encode_states
from ppl.errors import ModelError, suggest
from ppl.runtime.randomness import key_for_name, key_words, resolve_seed

Function = Callable[..., Any]
_HAS_TERMS = ("sample", "observe", "factor")


class ByName(Handler):
    """Acts on the sites of given names, and refuses a name that the run never meets."""

    kinds: tuple[str, ...]

    def __init__(self, function: Function, names: Collection[str]) -> None:
        super().__init__(function)
        self.names = (names,) if isinstance(names, str) else tuple(names)
        self._wanted = frozenset(self.names)
        self._met: dict[str, str] = {}

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        run = copy.copy(self)  # each call has its own record, so threads can share the handler
        run._met = {}
        result = Handler.__call__(run, *arguments, **keywords)
        for name in self.names:
            if run._met.get(name) not in self.kinds:
                raise self._unmet_error(name, run._met)
        return result

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind != "plate":
            self._met[request.name] = request.kind
        if request.name in self._wanted and request.kind in self.kinds:
            return self.act(request, forward)
        return forward(request)

    def act(self, request: Site, forward: Forward) -> Site:
        """Handle a site that was named."""
        return forward(request)

    def _unmet_error(self, name: str, met: dict[str, str]) -> ModelError:
        verb = type(self).__name__.lower()
        if name in met:
            return ModelError(
                f"{verb} names {name!r}, which is a {met[name]} site, but it acts only on these "
                f"kinds: {', '.join(self.kinds)}."
            )
        return ModelError(f"{verb} names {name!r}, but there is no such site. {suggest(name, met)}")


class _Giving(ByName):
    takes_draws = False  # whether its numbers come from ppl, and so are positions among the states

    def __init__(self, function: Function, values: Mapping[str, Any]) -> None:
        if not hasattr(values, "keys"):  # a pandas frame of cases will do
            raise ModelError(
                f"{type(self).__name__.lower()} takes a mapping from site names to values, "
                f"but got {values!r:.80}."
            )
        self.values = dict(values)
        super().__init__(function, self.values)

    def value_for(self, request: Site) -> Any:
        value = self.values[request.name]
        if states := getattr(request.distribution, "states", None):
            value = encode_states(request.name, states, value, self.takes_draws)
        return request.part_of(shapes.numbers(request, value))


class Condition(_Giving):
    kinds = ("sample", "observe")

    def act(self, request: Site, forward: Forward) -> Site:
        if self.values[request.name] is not None:
            value = self.value_for(request)
        elif request.kind == "sample":
            return forward(request)
        else:
            value = np.full(request.distribution.shape(), np.nan)
        observed = shapes.with_observation(request, value)
        return forward(observed.replace(kind="observe", fixed=True, in_support=False))


def condition(function: Function, values: Mapping[str, Any]) -> Function:
    """Observe the named sites at these values. They stay fixed in `simulate` and `predict`.

    A value of None is no evidence, and neither is an entry that is None or NaN.

    >>> import ppl
    >>> from ppl import distributions as dist
    >>> float(ppl.condition(lambda: ppl.sample("x", dist.Normal(0, 1)), {"x": 2.0})())
    2.0
    """
    return Condition(function, values)


class Do(_Giving):
    kinds = ("sample", "observe", "deterministic", "param", "constant")

    def act(self, request: Site, forward: Forward) -> Site:
        if request.kind == "param":
            return request.replace(value=self.values[request.name])
        distribution = request.distribution
        shape = np.shape(request.value) if distribution is None else distribution.shape()
        xp, value = namespace(shapes.aligned(request, self.value_for(request), "value", shape))
        if distribution is not None and distribution.support.is_discrete and xp is np:
            value = _as_states(request, value)
        return forward(
            request.replace(
                kind="deterministic",
                value=xp.broadcast_to(value, shape),
                distribution=None,
                mask=None,
                fixed=True,
            )
        )


def _as_states(request: Site, value: np.ndarray) -> np.ndarray:
    support = request.distribution.support
    inside = support.check(np.broadcast_to(value, request.distribution.shape()))
    if is_concrete(inside) and not np.all(inside):
        raise request.error(f"do sets it to {value!s:.60}, but it must be {support}.")
    return value.astype(int)


def do(function: Function, values: Mapping[str, Any]) -> Function:
    """Intervene: set the named sites, and cut them off from their causes (Pearl, 2009).

    Unlike `condition`, this tells nothing about the sites that come before them.
    """
    return Do(function, values)


class Substitute(_Giving):
    kinds = ("sample", "observe", "param", "constant")
    takes_draws = True

    def act(self, request: Site, forward: Forward) -> Site:
        if request.kind == "param":
            return forward(request.replace(value=self.values[request.name]))
        value = self.value_for(request)
        if request.kind == "observe":
            return forward(shapes.with_observation(request, value))
        if request.kind == "sample":
            value = shapes.exactly_shaped(request, value)
        return forward(request.replace(value=value))


def substitute(function: Function, values: Mapping[str, Any]) -> Function:
    """Give the named sites these values. Latents stay latents."""
    return Substitute(function, values)


class _Replay(Handler):
    def __init__(self, function: Function, earlier: Mapping[str, Site]) -> None:
        super().__init__(function)
        self.earlier = earlier

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind in ("sample", "param") and request.name in self.earlier:
            value = self.earlier[request.name].value
            if request.kind == "sample":
                value = shapes.exactly_shaped(request, request.part_of(value))
            request = request.replace(value=value)
        return forward(request)


def replay(function: Function, trace: Mapping[str, Site]) -> Function:
    """Give latents and params the values that they have in another trace, where they have one."""
    return _Replay(function, trace)


class _Seed(Handler):
    sees_blocked = True

    def __init__(self, function: Function, key: Any) -> None:
        super().__init__(function)
        self.key = key
        self._drawn: set[tuple[Any, ...]] = set()

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return Handler.__call__(_Seed(self.function, self.key), *arguments, **keywords)

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.distribution is None or request.key is not None or request.value is not None:
            return forward(request)
        if (request.name, *request.loops) in self._drawn:  # it would get the same draw again
            raise duplicate_error(request)
        self._drawn.add((request.name, *request.loops))
        key = key_for_name(self.key, request.name)
        for loop in request.loops:
            key = jax.random.fold_in(key, loop.position)
        return forward(request.replace(key=key))


def seed(function: Function, key_or_int: Any) -> Function:
    """Draw the sites that have no value. A site's draw depends on the seed and its name alone."""
    is_key = isinstance(key_or_int, jax.Array | np.ndarray)
    if is_key and key_or_int.shape == () and jax.numpy.issubdtype(key_or_int.dtype, np.integer):
        return _Seed(function, jax.random.key(key_or_int))
    return _Seed(function, key_or_int if is_key else key_words(resolve_seed(key_or_int)))


class Block(ByName):
    kinds = (*_HAS_TERMS, "param", "deterministic", "constant")

    def handle(self, request: Site, forward: Forward) -> Site:
        return super().handle(request, forward) if self.names else self.act(request, forward)

    def act(self, request: Site, forward: Forward) -> Site:
        return forward(request.replace(hidden=True))


def block(function: Function, names: Collection[str] | None = None) -> Function:
    """Hide the named sites, or all of them, from the handlers outside. `seed` still draws them."""
    if names is not None and not len(names):
        return function
    return Block(function, names or ())


class _Mask(Handler):
    def __init__(self, function: Function, keep: Any) -> None:
        super().__init__(function)
        self.keep = keep

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind in _HAS_TERMS:
            request = shapes.with_mask(request, _for_site(request, self.keep))
        return forward(request)


def mask(function: Function, mask: Any) -> Function:
    """Leave out of the log joint the terms where `mask` is false."""
    return _Mask(function, mask)


class _Scale(Handler):
    def __init__(self, function: Function, weight: Any) -> None:
        super().__init__(function)
        if is_concrete(weight) and not np.all(np.isfinite(weight) & np.greater_equal(weight, 0)):
            raise ModelError(f"scale takes finite weights of 0 or more, but got {weight!r:.80}.")
        self.weight = weight

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind in _HAS_TERMS:
            weight = _for_site(request, self.weight)
            weight = shapes.aligned(request, weight, "scale", shapes.terms_shape(request))
            request = request.replace(
                scale=weight * (1 if request.scale is None else request.scale)
            )
        return forward(request)


def scale(function: Function, scale: Any) -> Function:
    """Multiply the terms of the log joint by a weight, or by an array of them."""
    return _Scale(function, scale)


def _for_site(request: Site, array: Any) -> Any:
    array = shapes.numbers(request, array)
    return request.part_of(array) if array.ndim else array


class _Scope(Handler):
    sees_blocked = True

    def __init__(self, function: Function, prefix: str) -> None:
        super().__init__(function)
        self.prefix = prefix

    def handle(self, request: Site, forward: Forward) -> Site:
        return forward(request.replace(name=f"{self.prefix}/{request.name}"))


def scope(function: Function, prefix: str) -> Function:
    """Rename the sites and plates inside to "prefix/name", so that a model can be called twice."""
    return _Scope(function, prefix)
