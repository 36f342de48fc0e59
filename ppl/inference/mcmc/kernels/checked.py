"""Running a kernel that a user wrote: checking what it returns, and storing its state."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ppl.errors import Error, ModelError
from ppl.inference.mcmc.adaptation.base import Adaptation
from ppl.inference.mcmc.kernels.randomness import TracedMove
from ppl.inference.mcmc.kernels.staged import KernelMethods, StagedKernel
from ppl.inference.mcmc.kernels.transition import (
    Density,
    Info,
    Noise,
    Point,
    State,
    Tuning,
    finite_or_impossible,
)
from ppl.runtime.jaxpr.digests import digest
from ppl.runtime.precision import float_type
from ppl.runtime.program import Program, stage


@jax.tree_util.register_static
class CheckedKernel(StagedKernel):
    """A user's kernel, wrapped with checks, for a density with `dimension` coordinates.

    Two are equal if their traced steps are. So a second fit compiles nothing, a changed attribute
    or global variable is always noticed, and a checkpoint is resumed only by the same kernel.
    `log_density` is the model's, for an external kernel, which calls it in place of `density`.
    """

    def __init__(
        self,
        kernel: KernelMethods,
        name: str,
        dimension: int,
        log_density: Callable[[Array], Array] | None = None,
    ) -> None:
        self.kernel, self.name, self.dimension = kernel, name, dimension
        self.uses_gradients = bool(kernel.uses_gradients)
        self.adaptation = self._checked_adaptation()
        self._check_randomness(log_density)
        self._layout = StateLayout(self._state_types())
        is_point = isinstance(self._layout.types, Point)
        self.auxiliary_size = 0 if is_point else 1 + self._layout.size
        self.program = self._trace()
        self._digest = digest((self.uses_gradients, repr(self.adaptation), self.program))

    def settings(self) -> Mapping[str, object]:
        return {
            "adaptation": repr(self.adaptation),
            "uses_gradients": self.uses_gradients,
            "code": self.program,
        }

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CheckedKernel) and self._digest == other._digest

    def _checked_adaptation(self) -> Adaptation:
        with explained(f"The adaptation of the kernel {self.name}"):
            adaptation = self.kernel.adaptation(self.dimension)
        if not isinstance(adaptation, Adaptation):
            raise ModelError(
                f"The adaptation of the kernel {self.name} must return mcmc.WindowAdaptation(...), "
                "mcmc.ChEESAdaptation(...) or mcmc.NoAdaptation(), but it returns "
                f"{adaptation!r:.60}."
            )
        return adaptation

    def _check_randomness(self, log_density: Callable[[Array], Array] | None) -> None:
        """Call this before any other trace of the kernel, whose parts JAX may then cache."""
        what, examples = f"The kernel {self.name}", self._examples()

        def first_step(noise: Noise, point: Point, tuning: Tuning) -> State:
            state = self.init(noise.key, point, _stand_in_density)
            return self.step(noise, state, _stand_in_density, tuning)[0]

        model, sources = (
            None,
            "noise.normal, noise.uniform(i) or noise.key in step, and from key in init",
        )
        if log_density is not None:
            model = functools.partial(
                TracedMove, lambda _, x: log_density(x), (), examples[1].position
            )
            sources = "the key that step is given, with jax.random"
        fix = f"Take every random number from {sources}."
        with explained(what):
            move = TracedMove(first_step, *examples)
            move.require_fresh_numbers(what, fix, model)
            move.require_random(what, fix)

    def _trace(self) -> Program:
        """Trace `advance` on a stand-in density. It takes the other arguments in their order."""

        def on_stand_in(noise: Noise, point: Point, auxiliary: Array, tuning: Tuning) -> object:
            return self.advance(noise, point, auxiliary, _stand_in_density, tuning)

        noise, point, tuning = self._examples()
        return stage(on_stand_in, noise, point, np.zeros(self.auxiliary_size), tuning)

    def step(
        self, noise: Noise, state: State, density: Density, tuning: Tuning
    ) -> tuple[State, Info]:
        with explained(f"The step of the kernel {self.name}"):
            result = self.kernel.step(noise, state, self._guarded(density), tuning)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Info)):
            raise ModelError(
                f"The step of the kernel {self.name} must return the next state and an "
                f"mcmc.Info, as mcmc.accept_or_reject does, but it returns {_outline(result)}."
            )
        moved, info = result
        if _shapes(moved) != _shapes(state):
            raise ModelError(
                f"The step of the kernel {self.name} is given the state {_outline(state)}, but "
                f"returns {_outline(moved)}. They must have the same fields and shapes."
            )
        return moved, self._completed(info, _point_of(moved))

    def advance(
        self, noise: Noise, point: Point, auxiliary: Array, density: Density, tuning: Tuning
    ) -> tuple[Point, Array, Info]:
        state, layout = point, self._layout
        if self.auxiliary_size:
            # The first entry says whether the state has been initialised.
            key = jax.random.fold_in(noise.key, np.uint32(2**32 - 1))
            state = lax.cond(
                auxiliary[0] > 0,
                lambda: layout.unpack(auxiliary[1:]),
                lambda: layout.converted(self.init(key, point, density)),
            )
        state, info = self.step(noise, state, density, tuning)
        if self.auxiliary_size:
            auxiliary = jnp.concatenate([jnp.ones(1), layout.pack(state)])
        return jax.tree.map(_as_float, _point_of(state)), auxiliary, info

    def init(self, key: Array, point: Point, density: Density) -> State:
        with explained(f"The init of the kernel {self.name}"):
            state = self.kernel.init(key, point, self._guarded(density))
        if _shapes(_point_of(state)) != _shapes(point):
            raise ModelError(
                f"The init of the kernel {self.name} must return its point, or a named tuple that "
                f"holds it in a field named point, but it returns {_outline(state)}."
            )
        return state

    def _examples(self) -> tuple[Noise, Point, Tuning]:
        arrays = np.zeros(self.dimension), np.zeros(()), np.int32(0), np.zeros(2, np.uint32)
        vector, number, count, seed = cast(tuple[Array, ...], arrays)
        point, tuning = Point(vector, number, vector), Tuning(number, count, number, count)
        return Noise(vector, seed), point, tuning

    def _state_types(self) -> State:
        """The state's types after two steps, which may promote the dtypes that `init` gave."""

        def two_steps(noise: Noise, point: Point, tuning: Tuning) -> State:
            state = self.init(noise.key, point, _stand_in_density)
            for _ in range(2):
                state, _ = self.step(noise, state, _stand_in_density, tuning)
            return state

        with explained(f"The kernel {self.name}"):
            return jax.eval_shape(two_steps, *self._examples())

    def _guarded(self, density: Density) -> Density:
        def evaluate(position: Array) -> Point:
            if np.shape(position) != (self.dimension,):
                raise ModelError(
                    f"The kernel {self.name} gives density {_outline(position)}, but it takes "
                    f"one position of shape ({self.dimension},). Use jax.vmap for several."
                )
            return finite_or_impossible(density(_as_float(position)))

        return evaluate

    def _completed(self, info: Info, point: Point) -> Info:
        if info.energy is None:
            info = info._replace(energy=-point.log_density)
        if any(value is None or np.shape(value) for value in info):
            raise ModelError(
                f"Each field of an mcmc.Info must be one number, but the kernel {self.name} "
                f"returns {_outline(info)}."
            )
        # One NaN would otherwise spoil the step size for the rest of the run.
        acceptance = jnp.clip(jnp.nan_to_num(_as_float(info.acceptance)), 0, 1)
        return info._replace(acceptance=acceptance)


class StateLayout:
    """Packs a pytree of arrays into one vector of the run's floats, and back, without loss."""

    def __init__(self, types: State) -> None:
        self.types = types
        self._leaves, self._structure = jax.tree.flatten(types)
        self._sizes = [jax.eval_shape(_encode, leaf).size for leaf in self._leaves]
        self.size = sum(self._sizes)

    def converted(self, state: State) -> State:
        """The state, with each array in the type that it is stored in."""
        return jax.tree.map(
            lambda x, kind: x if _is_key(kind) else jnp.asarray(x, kind.dtype), state, self.types
        )

    def pack(self, state: State) -> Array:
        return jnp.concatenate([_encode(leaf) for leaf in jax.tree.leaves(self.converted(state))])

    def unpack(self, vector: Array) -> State:
        parts = jnp.split(vector, np.cumsum(self._sizes)[:-1])
        return jax.tree.unflatten(self._structure, map(_decode, parts, self._leaves))


def _is_key(array: Array | jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _encode(array: Array) -> Array:
    """Flatten an array into floats. Any dtype but the run's float takes one number per byte."""
    flat = jnp.ravel(jax.random.key_data(array) if _is_key(array) else array)
    return flat if flat.dtype == float_type() else _as_float(flat.view(np.uint8))


def _decode(vector: Array, kind: jax.ShapeDtypeStruct) -> Array:
    if _is_key(kind):
        words = _decode(vector, jax.eval_shape(jax.random.key_data, kind))
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(jnp.zeros((), kind.dtype)))
    flat = vector if kind.dtype == float_type() else vector.astype(np.uint8).view(kind.dtype)
    return flat.reshape(kind.shape)


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn a failure in a user's code into a `ModelError` that keeps its traceback as the cause."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        reason, hint = str(error).partition("\n")[0], ""
        if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
            hint = " JAX traces it, so use jax.numpy, and jnp.where in place of an if on an array."
        raise ModelError(f"{what} raised {type(error).__name__}: {reason:.300}{hint}") from error


def _stand_in_density(position: Array) -> Point:
    """Takes the model's place while a kernel is traced by itself. It is never evaluated."""
    return Point(position, jnp.sin(position).sum(), jnp.cos(position))


def _point_of(state: State) -> Point:
    return state.point if hasattr(state, "point") else state


def _as_float(value: ArrayLike) -> Array:
    return jnp.asarray(value, float_type())


def _shapes(tree: object) -> tuple[object, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [np.shape(leaf) for leaf in leaves]


def _outline(tree: object) -> str:
    """Describe a value for a message, with the shape of each array in place of its tracer."""
    shown = jax.tree.map(lambda x: f"<array {x.shape}>" if hasattr(x, "shape") else x, tree)
    return f"{shown!r:.200}".replace("'", "")
