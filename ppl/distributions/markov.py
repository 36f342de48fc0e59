"""A Markov chain as one random variable."""

import math
from collections.abc import Callable, Hashable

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
    to_common_backend,
)
from ppl.distributions.base import Distribution, require_distribution
from ppl.distributions.batched import Parameters, prefixed
from ppl.distributions.constraints import Constraint
from ppl.distributions.degenerate import Delta
from ppl.distributions.pytree import Static
from ppl.distributions.special import nan_unless
from ppl.distributions.supports import bounding_box, interval_class
from ppl.errors import ModelError
from ppl.runtime.internals import ClosedJaxpr, Jaxpr, eval_jaxpr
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

    Raises:
        ModelError: If `initial` and the result of `step` differ in event shape, or only one of them
            is discrete. Also if `length` is below 1, or `inputs` does not match it.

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
        # The batch shape of the state that `step` sees. Any further batch axes run over independent
        # copies of the chain.
        self._state_batch_shape, self._discrete = (
            initial.batch_shape,
            initial._effective_support.is_discrete,
        )
        self._inspect_step()
        super().__init__(self._state_batch_shape, (self.length, *initial.event_shape))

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
        """Trace `step` to find the state's shape, whether it is discrete, and its support."""
        traced, transition, step_support = self._trace_step()
        shape = self._common_shape(initial=self._state_batch_shape, step=transition.batch_shape)
        if (shape, step_support.is_discrete) != (self._state_batch_shape, self._discrete):
            self._state_batch_shape, self._discrete = shape, step_support.is_discrete
            traced, transition, step_support = self._trace_step()
        if self._common_shape(state=shape, step=transition.batch_shape) != shape:
            raise ModelError(
                f"MarkovChain's step turns states of batch shape {shape} into a distribution of "
                f"batch shape {transition.batch_shape}. The two must agree."
            )
        if transition.event_shape != self.initial.event_shape:
            raise ModelError(
                f"MarkovChain's initial has event shape {self.initial.event_shape}, but its step "
                f"returns {transition.event_shape}. For vector states give both `.independent(1)`."
            )
        starts_at_point = isinstance(self.initial, Delta)
        if self._discrete != self.initial.support.is_discrete and not starts_at_point:
            raise ModelError("MarkovChain's initial and step must both be discrete, or neither.")
        # If every state has the same support, one check of the whole chain is enough.
        self._step_support = step_support
        self._has_one_support = self._has_fixed_support and step_support == self.initial.support
        self._traced_step = None
        if not is_concrete(traced.consts):
            structure = jax.tree.structure(transition)
            self._traced_step = jax.tree_util.Partial(
                _TracedStep(traced.jaxpr, structure), list(traced.consts)
            )

    def _trace_step(self) -> tuple[ClosedJaxpr, Distribution, Constraint]:
        """Return the jaxpr of `step`, its abstract result, and a support valid for all states."""
        found = []

        def run(state: Array, step_input: PyTree) -> Distribution:
            transition = self._transition(state, step_input)
            found.append(_without_traced_bounds(transition._effective_support))
            self._has_fixed_support = found[0] == transition.support
            return transition

        traced, transition = jax.make_jaxpr(run, return_shape=True)(*self._abstract_arguments())
        return traced, transition, found[0]

    def _abstract_arguments(self) -> tuple[jax.ShapeDtypeStruct, PyTree]:
        """Return the shapes and dtypes of a state and of one step's input."""

        def abstract(shape: Shape, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))

        state = abstract(self._state_shape, int if self._discrete else float)
        return state, jax.tree.map(lambda x: abstract(x.shape[1:], x.dtype), self.inputs)

    def _transition(self, state: Array, step_input: PyTree) -> Distribution:
        """Return the distribution of the next state, given a state and that step's input."""
        try:
            transition = self.step(state) if self.inputs is None else self.step(state, step_input)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise ModelError(
                "MarkovChain's step gave a traced value to NumPy or to Python's `if` or `[]`. "
                "Write `jnp.asarray(table)[state]` for a table, and `jnp.where` for a choice."
            ) from error
        require_distribution(self, "step's result", transition)
        return transition

    def _flatten(self) -> tuple[list[PyTree], Static]:
        # A traced value that `step` closes over cannot be returned from `scan` or `vmap`. So `step`
        # is replaced by its trace, in which such values are leaves of the pytree.
        if self._traced_step is None:
            return super()._flatten()
        return self._replace(step=self._traced_step, _traced_step=None)._flatten()

    def _is_child(self, name: str, value: object) -> bool:
        return name == "inputs" or super()._is_child(name, value)

    @property
    def _state_shape(self) -> Shape:
        return self._state_batch_shape + self.initial.event_shape

    @property
    def states(self) -> tuple[Hashable, ...] | None:
        """The names of the states, if `initial` has them."""
        return getattr(self.initial, "states", None)

    @property
    def support(self) -> Constraint:
        if self._has_one_support:
            return constraints.independent(self._step_support, 1)
        first = _without_traced_bounds(self.initial._effective_support)
        return constraints.independent(bounding_box([first, self._step_support]), 1)

    @property
    def reparameterised(self) -> bool:  # type: ignore[override]
        transition = jax.eval_shape(self._transition, *self._abstract_arguments())
        return self.initial.reparameterised and transition.reparameterised

    def parameters(self) -> Parameters:
        yield from prefixed("initial", self.initial.parameters())
        low, high = self.support.bounds
        has_few_states = self._discrete and not self.initial.event_shape and high - low < 1000
        listed = (
            self._parameters_by_state(low, high) if has_few_states else self._fixed_parameters()
        )
        yield from prefixed("step", listed)

    def _parameters_by_state(self, low: int, high: int) -> Parameters:
        """Yield the step's parameters at every state, stacked along a new first axis."""
        described: list[tuple[str, Constraint]] = []

        def values(state: AnyArray, step_input: PyTree) -> list[AnyArray | float]:
            listed = self._transition(
                jnp.full(self._state_batch_shape, state), step_input
            ).parameters()
            kept = [parameter for parameter in listed if is_concrete(parameter[2])]
            described[:] = [(name, constraint) for name, _, constraint in kept]
            return [value for _, value, _ in kept]

        each_step = values if self.inputs is None else jax.vmap(values, (None, 0))
        tables = jax.vmap(each_step, (0, None))(np.arange(low, high + 1), self.inputs)
        for (name, constraint), table in zip(described, tables, strict=True):
            yield name, table, constraint

    def _fixed_parameters(self) -> Parameters:
        """Return the step's parameters that depend on neither the state nor the input.

        The step is traced twice with different arguments. Such a parameter is either concrete, or
        the same object both times.
        """
        fixed = []

        def compare(*arguments: tuple[Array, PyTree]) -> None:
            pairs = zip(*(self._transition(*pair).parameters() for pair in arguments), strict=True)
            for (name, value, constraint), (_, other, _) in pairs:
                if (value is other or is_concrete(value)) and is_concrete(constraint):
                    fixed.append((name, value, constraint))

        jax.eval_shape(compare, self._abstract_arguments(), self._abstract_arguments())
        return iter(fixed)

    def _as_states(self, value: ArrayInput) -> Array:
        return as_index(value) if self._discrete else as_float(value)

    def _copy_axes(self, shape: Shape) -> list[int]:
        """Return the axes of a batch shape that run over independent copies of the chain."""
        extra = len(shape) - len(self._state_batch_shape)
        return [
            k
            for k, size in enumerate(shape)
            if k < extra or size != self._state_batch_shape[k - extra]
        ]

    def _draw_one(self, key: Array) -> Array:
        """Draw one copy of the chain."""

        def advance(state: Array, key_and_input: tuple[Array, PyTree]) -> tuple[Array, Array]:
            transition = self._transition(state, key_and_input[1]).expand(self._state_batch_shape)
            return (self._as_states(transition.sample(key_and_input[0])),) * 2

        keys = jax.random.split(key, self.length)
        first = self._as_states(self.initial.expand(self._state_batch_shape).sample(keys[0]))
        _, later = lax.scan(advance, first, (keys[1:], self.inputs))
        return jnp.moveaxis(jnp.concatenate([first[None], later]), 0, len(self._state_batch_shape))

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

    def _log_densities_of_one(self, value: Array) -> tuple[Array, Array]:
        """For one copy of the chain, return the log densities of the first and later states.

        The later ones are along a new first axis.
        """

        def score(distribution: Distribution, state: Array) -> Array:
            density = distribution.log_density if self._has_one_support else distribution.log_prob
            return broadcast(density(state), self._state_batch_shape)

        def transition(state: Array, next_state: Array, step_input: PyTree) -> Array:
            return score(self._transition(state, step_input), next_state)

        states = jnp.moveaxis(value, len(self._state_batch_shape), 0)
        later = jax.vmap(transition)(states[:-1], states[1:], self.inputs)
        return score(self.initial, states[0]), later

    def _for_each_copy(
        self, function: Callable[..., Array], value: AnyArray, *others: AnyArray
    ) -> Array:
        """Apply a function of one chain to every copy in `value`.

        The `others` must have the batch axes of `value`, and are mapped along with it.
        """
        value = broadcast(self._as_states(value), self._state_batch_shape + self.event_shape)
        shape = value.shape[: value.ndim - self.event_dim]
        axes = self._copy_axes(shape)
        if not axes:
            return function(value, *others)
        front, count = range(len(axes)), math.prod(shape[axis] for axis in axes)
        moved = [jnp.moveaxis(x, axes, front) for x in (value, *others)]
        copies = [x.reshape(count, *self._state_batch_shape, *x.shape[len(shape) :]) for x in moved]
        results = jax.vmap(function)(*copies)
        trailing = results.shape[1 + len(self._state_batch_shape) :]
        return jnp.moveaxis(results.reshape(moved[0].shape[: len(shape)] + trailing), front, axes)

    def log_density(self, value: AnyArray) -> Array:
        def total(value: Array) -> Array:
            first, later = self._log_densities_of_one(value)
            return first + later.sum(0)

        return self._for_each_copy(total, value)

    def step_log_densities(self, value: AnyArray) -> Array:
        """Return the log density of each state given the previous one, with time last."""

        def steps(value: Array) -> Array:
            first, later = self._log_densities_of_one(value)
            return jnp.moveaxis(jnp.concatenate([first[None], later]), 0, -1)

        return self._for_each_copy(steps, value)

    def _kept_steps(self, value: AnyArray, present: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Summarise which entries of a chain are present.

        Returns:
            A mask of the states that are wholly present, with time as its last axis. Also, for each
            chain, whether those states come first and all the later ones are wholly missing.
        """
        xp, present = to_common_backend(present)
        present = xp.broadcast_to(present, np.broadcast_shapes(present.shape, np.shape(value)))
        kept, any_present = (f(present, last_axes(self.event_dim - 1)) for f in (xp.all, xp.any))
        return kept, (kept == any_present).all(-1) & (kept[..., 1:] <= kept[..., :-1]).all(-1)

    def partial_log_density(self, value: AnyArray, present: AnyArray) -> Array:
        """Score a chain whose last states are missing. A gap within the chain gives NaN."""
        kept, ends_early = self._kept_steps(value, present)
        terms = jnp.where(kept, self.step_log_densities(value), 0.0).sum(-1)
        return (
            terms if is_concrete(ends_early) and ends_early.all() else nan_unless(ends_early, terms)
        )

    def complete(self, key: Array, value: AnyArray, present: AnyArray) -> Array:
        value = broadcast(as_array(value), self.shape())
        return self.redraw(key, value, self._kept_steps(value, present)[0])

    def redraw(self, key: Array, value: AnyArray, kept: AnyArray) -> Array:
        """Keep the states marked in `kept`, and draw each of the others given the previous one.

        `kept` has time as its last axis.
        """

        def choose(key: Array, distribution: Distribution, state: Array, is_kept: Array) -> Array:
            drawn = self._as_states(distribution.expand(self._state_batch_shape).sample(key))
            return jnp.where(append_axes(is_kept, self.initial.event_dim), state, drawn)

        def advance(state: Array, step: tuple[Array, PyTree, Array, Array]) -> tuple[Array, Array]:
            step_key, step_input, known, is_kept = step
            return (choose(step_key, self._transition(state, step_input), known, is_kept),) * 2

        def redraw_one(value: Array, kept: Array, copy_index: Array) -> Array:
            keys = jax.random.split(jax.random.fold_in(key, jnp.min(copy_index)), self.length)
            states, kept = (jnp.moveaxis(x, len(self._state_batch_shape), 0) for x in (value, kept))
            first = choose(keys[0], self.initial, states[0], kept[0])
            _, later = lax.scan(advance, first, (keys[1:], self.inputs, states[1:], kept[1:]))
            return jnp.moveaxis(
                jnp.concatenate([first[None], later]), 0, len(self._state_batch_shape)
            )

        shape = np.shape(kept)[:-1]
        return self._for_each_copy(
            redraw_one, value, kept, np.arange(math.prod(shape)).reshape(shape)
        )


def _without_traced_bounds(support: Constraint) -> Constraint:
    """Widen a support so that its bounds are concrete scalars. A traced bound is dropped."""
    if not any(np.ndim(b) or not is_concrete(b) for b in jax.tree.leaves(support)):
        return support
    low, high = (
        extreme(np.asarray(bound)) if is_concrete(bound) else None
        for extreme, bound in zip((np.min, np.max), support.bounds, strict=True)
    )
    return constraints.independent(interval_class([support])(low, high), support.event_dim)


class _TracedStep:
    """A step function in traced form, which takes the arrays that it captured as an argument."""

    def __init__(self, jaxpr: Jaxpr, structure: PyTreeDef) -> None:
        self.jaxpr, self.structure = jaxpr, structure

    def __call__(self, captured: list[Array], *arguments: PyTree) -> Distribution:
        leaves = eval_jaxpr(self.jaxpr, captured, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self.structure, [as_array(leaf) for leaf in leaves])
