"""A Markov chain as one random variable."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from ppl.distributions import constraints
from ppl.distributions.arrays import (
    ArrayInput,
    append_axes,
    as_array,
    as_float,
    as_index,
    as_shape,
    broadcast,
    describe,
    is_concrete,
    last_axes,
    namespace,
)
from ppl.distributions.base import Distribution, Parameters, prefixed, require_distribution
from ppl.distributions.constraints import Constraint
from ppl.distributions.degenerate import Delta
from ppl.distributions.pytree import Static
from ppl.distributions.special import nan_unless
from ppl.distributions.supports import hull, kind_of
from ppl.errors import ModelError
from ppl.runtime.internals import eval_jaxpr
from ppl.runtime.types import AnyArray, PyTree, Shape


class MarkovChain(Distribution):
    """A Markov chain, whose whole sequence of states is one event.

    In a value, time is the first event axis. The state has the batch axes that `initial` and `step`
    give it, and no others: a plate or `expand` makes independent copies, and `step` sees one at a
    time.

    Args:
        initial: The distribution of the first state.
        step: A function from a state to the distribution of the next one. With `inputs`, it is
            called as `step(state, input)`.
        length: The number of states, including the first, so at least 1.
        inputs: Covariates for the transitions, with `length - 1` entries along their first axis.

    >>> from ppl import distributions as dist
    >>> walk = dist.MarkovChain(dist.Normal(0, 1), lambda x: dist.Normal(x, 0.1), length=50)
    >>> walk.event_shape
    (50,)
    """

    allows_partial = True

    def __init__(
        self,
        initial: Distribution,
        step: Callable[..., Distribution],
        length: int,
        inputs: PyTree = None,
    ) -> None:
        require_distribution(self, "initial", initial)
        if not callable(step):
            raise ModelError(
                "MarkovChain's step must be a function from a state to the distribution of the "
                f"next, such as `lambda x: dist.Normal(x, 1)`, but is {describe(step)}."
            )
        (self.length,) = as_shape((length,))
        if self.length < 1:
            raise ModelError("MarkovChain's length counts the initial state, so it is 1 or more.")
        self.initial, self.step, self.inputs = initial, step, self._read_inputs(inputs)
        self._own_shape, self._discrete = initial.batch_shape, initial._reach.is_discrete
        self._inspect_step()
        super().__init__(self._own_shape, (self.length, *initial.event_shape))

    def _read_inputs(self, inputs: PyTree) -> PyTree:
        inputs = jax.tree.map(as_array, inputs, is_leaf=lambda x: isinstance(x, list))
        for leaf in jax.tree.leaves(inputs):
            if leaf.shape[:1] != (self.length - 1,):
                raise ModelError(
                    f"A MarkovChain of length {self.length} takes {self.length - 1} inputs, one "
                    f"for each step, but got the shape {leaf.shape}."
                )
        return inputs

    def _inspect_step(self) -> None:
        """Trace `step`, without running it, for the state's shape, kind and support."""
        traced, following, reach = self._trace_step()
        shape = self._common_shape(initial=self._own_shape, step=following.batch_shape)
        if (shape, reach.is_discrete) != (self._own_shape, self._discrete):
            self._own_shape, self._discrete = shape, reach.is_discrete
            traced, following, reach = self._trace_step()
        if self._common_shape(state=shape, step=following.batch_shape) != shape:
            raise ModelError(
                f"MarkovChain's step turns states of batch shape {shape} into a distribution of "
                f"batch shape {following.batch_shape}. The two must agree."
            )
        if following.event_shape != self.initial.event_shape:
            raise ModelError(
                f"MarkovChain's initial has event shape {self.initial.event_shape}, but its step "
                f"returns {following.event_shape}. For vector states give both `.independent(1)`."
            )
        is_point = isinstance(self.initial, Delta)
        if self._discrete != self.initial.support.is_discrete and not is_point:
            raise ModelError("MarkovChain's initial and step must both be discrete, or neither.")
        # With one support throughout, no state needs a mask of its own.
        self._later_support = reach
        self._is_plain = self._has_fixed_support and reach == self.initial.support
        self._portable_step = None
        if not is_concrete(traced.consts):
            structure = jax.tree.structure(following)
            self._portable_step = jax.tree_util.Partial(
                _Replay(traced.jaxpr, structure), list(traced.consts)
            )

    def _trace_step(self) -> tuple[Any, Distribution, Constraint]:
        """The jaxpr of a step, its abstract result, and a support that holds for every state."""
        found = []

        def run(state: Array, entry: PyTree) -> Distribution:
            following = self._following(state, entry)
            found.append(_without_traced_bounds(following._reach))
            self._has_fixed_support = found[0] == following.support
            return following

        traced, following = jax.make_jaxpr(run, return_shape=True)(*self._abstract_arguments())
        return traced, following, found[0]

    def _abstract_arguments(self) -> tuple[jax.ShapeDtypeStruct, PyTree]:
        def abstract(shape: Shape, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))

        state = abstract(self._state_shape, int if self._discrete else float)
        return state, jax.tree.map(lambda x: abstract(x.shape[1:], x.dtype), self.inputs)

    def _following(self, state: Array, entry: PyTree) -> Distribution:
        try:
            following = self.step(state) if self.inputs is None else self.step(state, entry)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise ModelError(
                "MarkovChain's step gave a traced value to NumPy or to Python's `if` or `[]`. "
                "Write `jnp.asarray(table)[state]` for a table, and `jnp.where` for a choice."
            ) from error
        require_distribution(self, "step's result", following)
        return following

    def _flatten(self) -> tuple[list[PyTree], Static]:
        # Tracers inside a Python closure could not leave a scan or a vmap; leaves can.
        if self._portable_step is None:
            return super()._flatten()
        return self._replace(step=self._portable_step, _portable_step=None)._flatten()

    def _is_child(self, name: str, value: object) -> bool:
        return name == "inputs" or super()._is_child(name, value)

    @property
    def _state_shape(self) -> Shape:
        return self._own_shape + self.initial.event_shape

    @property
    def states(self) -> tuple[Hashable, ...] | None:
        """The names of the states, if `initial` has them."""
        return getattr(self.initial, "states", None)

    @property
    def support(self) -> Constraint:
        if self._is_plain:
            return constraints.independent(self._later_support, 1)
        first = _without_traced_bounds(self.initial._reach)
        return constraints.independent(hull([first, self._later_support]), 1)

    @property
    def reparameterised(self) -> bool:  # type: ignore[override]
        following = jax.eval_shape(self._following, *self._abstract_arguments())
        return self.initial.reparameterised and following.reparameterised

    def parameters(self) -> Parameters:
        yield from prefixed("initial", self.initial.parameters())
        low, high = self.support.bounds
        is_small = self._discrete and not self.initial.event_shape and high - low < 1000
        listed = self._parameters_by_state(low, high) if is_small else self._fixed_parameters()
        yield from prefixed("step", listed)

    def _parameters_by_state(self, low: int, high: int) -> Parameters:
        """The step's parameters at every state, along a first axis."""
        described: list[tuple[str, Constraint]] = []

        def values(state: AnyArray, entry: PyTree) -> list[AnyArray | float]:
            listed = self._following(jnp.full(self._own_shape, state), entry).parameters()
            kept = [parameter for parameter in listed if is_concrete(parameter[2])]
            described[:] = [(name, constraint) for name, _, constraint in kept]
            return [value for _, value, _ in kept]

        each_step = values if self.inputs is None else jax.vmap(values, (None, 0))
        tables = jax.vmap(each_step, (0, None))(np.arange(low, high + 1), self.inputs)
        for (name, constraint), table in zip(described, tables, strict=True):
            yield name, table, constraint

    def _fixed_parameters(self) -> Parameters:
        """Those of the step's parameters that are the same whatever the state and the input."""
        fixed = []

        def compare(*arguments: tuple[Array, PyTree]) -> None:
            pairs = zip(*(self._following(*pair).parameters() for pair in arguments), strict=True)
            for (name, value, constraint), (_, other, _) in pairs:
                if (value is other or is_concrete(value)) and is_concrete(constraint):
                    fixed.append((name, value, constraint))

        jax.eval_shape(compare, self._abstract_arguments(), self._abstract_arguments())
        return iter(fixed)

    def _as_states(self, value: ArrayInput) -> Array:
        return as_index(value) if self._discrete else as_float(value)

    def _copy_axes(self, shape: Shape) -> list[int]:
        """The axes of a batch shape that run over copies of the chain."""
        extra = len(shape) - len(self._own_shape)
        return [
            k for k, size in enumerate(shape) if k < extra or size != self._own_shape[k - extra]
        ]

    def _draw_one(self, key: Array) -> Array:
        def advance(state: Array, drive: tuple[Array, PyTree]) -> tuple[Array, Array]:
            following = self._following(state, drive[1]).expand(self._own_shape)
            return (self._as_states(following.sample(drive[0])),) * 2

        keys = jax.random.split(key, self.length)
        first = self._as_states(self.initial.expand(self._own_shape).sample(keys[0]))
        _, later = lax.scan(advance, first, (keys[1:], self.inputs))
        return jnp.moveaxis(jnp.concatenate([first[None], later]), 0, len(self._own_shape))

    def draw(self, key: Array, shape: Shape) -> Array:
        axes = self._copy_axes(shape)
        if not axes:
            return self._draw_one(key)
        copies = [shape[axis] for axis in axes]
        rest = [size for axis, size in enumerate(shape) if axis not in axes]
        draws = jax.vmap(self._draw_one)(jax.random.split(key, math.prod(copies)))
        return jnp.moveaxis(
            draws.reshape(*copies, *rest, *self.event_shape), range(len(axes)), axes
        )

    def _terms_of_one(self, value: Array) -> tuple[Array, Array]:
        """The log density of the first state, and those of the later ones along a first axis."""

        def score(distribution: Distribution, state: Array) -> Array:
            density = distribution.log_density if self._is_plain else distribution.log_prob
            return broadcast(density(state), self._own_shape)

        def transition(state: Array, following: Array, entry: PyTree) -> Array:
            return score(self._following(state, entry), following)

        states = jnp.moveaxis(value, len(self._own_shape), 0)
        later = jax.vmap(transition)(states[:-1], states[1:], self.inputs)
        return score(self.initial, states[0]), later

    def _for_each_copy(
        self, function: Callable[..., Array], value: AnyArray, *others: AnyArray
    ) -> Array:
        """Map a function of one chain over `value`, and `others` that have its batch axes."""
        value = broadcast(self._as_states(value), self._own_shape + self.event_shape)
        shape = value.shape[: value.ndim - self.event_dim]
        axes = self._copy_axes(shape)
        if not axes:
            return function(value, *others)
        front, count = range(len(axes)), math.prod(shape[axis] for axis in axes)
        moved = [jnp.moveaxis(x, axes, front) for x in (value, *others)]
        copies = [x.reshape(count, *self._own_shape, *x.shape[len(shape) :]) for x in moved]
        results = jax.vmap(function)(*copies)
        trailing = results.shape[1 + len(self._own_shape) :]
        return jnp.moveaxis(results.reshape(moved[0].shape[: len(shape)] + trailing), front, axes)

    def log_density(self, value: AnyArray) -> Array:
        def total(value: Array) -> Array:
            first, later = self._terms_of_one(value)
            return first + later.sum(0)

        return self._for_each_copy(total, value)

    def step_log_densities(self, value: AnyArray) -> Array:
        """The log density of each state given the one before it, along a last axis."""

        def steps(value: Array) -> Array:
            first, later = self._terms_of_one(value)
            return jnp.moveaxis(jnp.concatenate([first[None], later]), 0, -1)

        return self._for_each_copy(steps, value)

    def _kept_steps(self, value: AnyArray, present: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Which states are there, along a last axis; and whether nothing is missing before them."""
        xp, present = namespace(present)
        present = xp.broadcast_to(present, np.broadcast_shapes(present.shape, np.shape(value)))
        kept, some = (f(present, last_axes(self.initial.event_dim)) for f in (xp.all, xp.any))
        return kept, (kept == some).all(-1) & (kept[..., 1:] <= kept[..., :-1]).all(-1)

    def partial_log_density(self, value: AnyArray, present: AnyArray) -> Array:
        """A chain that ends early has a density. One with an inner gap has none in closed form."""
        kept, ends_early = self._kept_steps(value, present)
        terms = jnp.where(kept, self.step_log_densities(value), 0.0).sum(-1)
        return (
            terms if is_concrete(ends_early) and ends_early.all() else nan_unless(ends_early, terms)
        )

    def complete(self, key: Array, value: AnyArray, present: AnyArray) -> Array:
        value = broadcast(as_array(value), self.shape())
        return self.redraw(key, value, self._kept_steps(value, present)[0])

    def redraw(self, key: Array, value: AnyArray, kept: AnyArray) -> Array:
        """Draw in turn each state that is not `kept`, which has time as its last axis."""

        def choose(key: Array, distribution: Distribution, state: Array, is_kept: Array) -> Array:
            fresh = self._as_states(distribution.expand(self._own_shape).sample(key))
            return jnp.where(append_axes(is_kept, self.initial.event_dim), state, fresh)

        def advance(state: Array, step: tuple[Array, PyTree, Array, Array]) -> tuple[Array, Array]:
            own_key, entry, known, is_kept = step
            return (choose(own_key, self._following(state, entry), known, is_kept),) * 2

        def one(value: Array, kept: Array, number: Array) -> Array:
            keys = jax.random.split(jax.random.fold_in(key, jnp.min(number)), self.length)
            states, kept = (jnp.moveaxis(x, len(self._own_shape), 0) for x in (value, kept))
            first = choose(keys[0], self.initial, states[0], kept[0])
            _, later = lax.scan(advance, first, (keys[1:], self.inputs, states[1:], kept[1:]))
            return jnp.moveaxis(jnp.concatenate([first[None], later]), 0, len(self._own_shape))

        shape = np.shape(kept)[:-1]
        return self._for_each_copy(one, value, kept, np.arange(math.prod(shape)).reshape(shape))


def _without_traced_bounds(support: Constraint) -> Constraint:
    """Widen a support to bounds that are plain numbers."""
    if not any(np.ndim(b) or not is_concrete(b) for b in jax.tree.leaves(support)):
        return support
    low, high = (
        extreme(np.asarray(bound)) if is_concrete(bound) else None
        for extreme, bound in zip((np.min, np.max), support.bounds, strict=True)
    )
    return constraints.independent(kind_of([support])(low, high), support.event_dim)


class _Replay:
    """Runs a traced step on the arrays that it captured."""

    def __init__(self, jaxpr: Any, structure: PyTreeDef) -> None:
        self.jaxpr, self.structure = jaxpr, structure

    def __call__(self, captured: list[Array], *arguments: PyTree) -> Distribution:
        leaves = eval_jaxpr(self.jaxpr, captured, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self.structure, [as_array(leaf) for leaf in leaves])
