"""A distribution that can be simulated but has no density."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from ppl.distributions import constraints
from ppl.distributions.arrays import ShapeInput, as_shape, describe, is_concrete
from ppl.distributions.base import Distribution
from ppl.distributions.nesting import parts_of
from ppl.distributions.pytree import derived
from ppl.errors import ModelError, StructureError
from ppl.runtime.host_calls import host_call
from ppl.runtime.jaxpr import blocks
from ppl.runtime.types import AnyArray, Shape

NO_DENSITY = "Fit such a model with ppl.inference.sbi.fit, which only simulates."
_KEY = np.zeros(2, np.uint32)
# The values tried for the latent inputs, to find the shape of a NumPy function's result.
_TRIAL_VALUES = (0.5, 1.0, 0.1)


class Simulator(Distribution):
    """A distribution that is defined by a simulator, and has no density. `sbi.fit` fits it.

    If the site has further leading axes, such as plates, the simulator is called for each entry.

    Args:
        function: The simulator, `function(key, *inputs)`. It may be written in JAX, or in NumPy
            with `np.random.default_rng(key)`. It returns one array, which holds NaN if it has
            failed.
        *inputs: Its other arguments, such as latents and covariates.
        shape: The shape of its result, for a NumPy function that a trial call would not suit.

    Raises:
        ModelError: If `function` is not callable.

    >>> import jax, numpy as np
    >>> from ppl import distributions as dist
    >>> def walk(key, drift):
    ...     return np.random.default_rng(key).normal(drift, 1, size=10).cumsum()
    >>> dist.Simulator(walk, 0.5).sample(jax.random.key(0), 3).shape
    (3, 10)
    """

    allows_partial = True

    def __init__(
        self, function: Callable[..., object], *inputs: object, shape: ShapeInput | None = None
    ) -> None:
        if not callable(function):
            raise ModelError(
                "Simulator takes a function first, and then its inputs, as in "
                f"dist.Simulator(simulate, rate), but got {describe(function):.80}."
            )
        leaves, structure = jax.tree.flatten(inputs)
        self._traced = [leaf for leaf in leaves if not is_concrete(leaf)]
        fixed = {i: leaf for i, leaf in enumerate(leaves) if is_concrete(leaf)}
        self._call = _Call(function, structure, fixed)
        self._declared = None if shape is None else as_shape(shape)

    def _is_child(self, name: str, value: object) -> bool:
        return name == "_traced"

    @derived
    def event_shape(self) -> Shape:  # type: ignore[override]
        vars(self)["event_shape"] = self._result_shape()
        return vars(self)["event_shape"]

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.event_dim)

    def _result_shape(self) -> Shape:
        if self._declared is not None:
            return self._declared
        shape = self._call.shape_in_jax(self._traced)
        return self._call.shape_on_trial(self._traced) if shape is None else shape

    def draw(self, key: Array, shape: Shape) -> Array:
        site_shape, call = self.shape(), self._call
        result_shape = call.shape_in_jax(self._traced)
        if result_shape is None:
            keys = jax.random.split(key, math.prod(shape) // max(math.prod(self.batch_shape), 1))
            run: Callable[..., Array] = functools.partial(
                host_call, functools.partial(call.on_host, site_shape), site_shape
            )
        else:
            call.repeats(result_shape, site_shape)
            keys = jax.random.split(
                key, math.prod(shape + self.event_shape) // math.prod(result_shape)
            )
            run = call
        draws = jax.vmap(lambda key: run(key, *self._traced))(jax.random.key_data(keys))
        return draws.reshape(shape + self.event_shape)

    def log_density(self, value: AnyArray) -> Array:
        raise StructureError(f"A dist.Simulator has no density. {NO_DENSITY}")

    def __repr__(self) -> str:
        return f"Simulator({self._call.name})"


def at_site(simulator: Simulator, plates: Shape, observed: Shape | None) -> Simulator:
    """Give a simulator the batch shape of its site's plates.

    If the site is observed, the shape of its value is used, so that no trial call is needed.
    """
    shape = simulator._result_shape() if observed is None else observed
    event = shape[len(plates) :] if shape[: len(plates)] == plates else shape
    return simulator._replace(batch_shape=plates, event_shape=event)


def is_simulated(distribution: object) -> bool:
    """Return whether a distribution is a simulator or is made from one, and so has no density."""
    return bool(parts_of(distribution, Simulator))


def inputs_of(simulator: Simulator) -> list[ArrayLike]:
    """Return the simulator's numeric inputs, both traced and concrete."""
    numbers = (np.ndarray, np.number, jax.Array, int, float)
    fixed = [leaf for leaf in simulator._call.fixed.values() if isinstance(leaf, numbers)]
    return [*simulator._traced, *(x for x in fixed if np.result_type(x).kind in "biuf")]


class _Call:
    """A user's simulator, with its concrete inputs already bound.

    Those inputs are never traced, so the simulator can use them as sizes or in conditions.

    Stored fits identify a NumPy simulator by a hash that covers the code of `on_host`, `__call__`
    and `_keys_from`, including their docstrings, and the names of this class and its attributes.
    """

    def __init__(
        self, function: Callable[..., object], structure: PyTreeDef, fixed: dict[int, object]
    ) -> None:
        self.function, self.structure, self.fixed = function, structure, fixed
        self.name = getattr(function, "__name__", type(function).__name__)

    def _raw(self, key: AnyArray, traced: Sequence[AnyArray]) -> object:
        """Call the function with its traced and its concrete inputs, and return its result."""
        rest, positions = iter(traced), range(self.structure.num_leaves)
        leaves = [self.fixed[i] if i in self.fixed else next(rest) for i in positions]
        return self.function(key, *self.structure.unflatten(leaves))

    def __call__(self, key: AnyArray, *traced: AnyArray) -> Array:
        return jnp.asarray(self._raw(key, traced), float)

    def shape_in_jax(self, traced: Sequence[AnyArray]) -> Shape | None:
        """Return the shape of the result, or None if the function must run in NumPy.

        Tracing would freeze any randomness that does not come from the key. So the function is
        traced only if it reads its key or closes over latents, and two traces contain the same
        constants.
        """
        try:
            first, second = (blocks.trace_block(self, _KEY, *traced)[0] for _ in range(2))
        except Exception:
            # Usually NumPy was given a tracer. Any other error is raised again on the host.
            return None
        (result,) = first.block.outputs
        reads_key = result in blocks.dependents(first.block, first.block.inputs[:1])
        if not reads_key and is_concrete(first.constants):
            return None
        numbers = [
            [x.tobytes() for x in run.constants.values() if isinstance(x, np.ndarray)]
            for run in (first, second)
        ]
        return first.types[result].shape if numbers[0] == numbers[1] else None

    def _in_numpy(self, key: AnyArray, inputs: Sequence[AnyArray]) -> np.ndarray:
        """Call the function on concrete inputs, and check that it returns concrete numbers."""
        try:
            result = self._raw(key, inputs)
            if is_concrete(result):
                return self._as_numbers(result)
        except (jax.errors.JAXTypeError, jax.errors.UnexpectedTracerError):
            pass
        raise ModelError(
            f"The simulator {self.name} runs in NumPy, but reads a latent that is not among its "
            "inputs. Pass each one that it needs: dist.Simulator(function, first, second)."
        )

    def _as_numbers(self, result: object) -> np.ndarray:
        with contextlib.suppress(TypeError, ValueError):
            if result is not None:
                return np.asarray(result, float)
        raise ModelError(
            f"The simulator {self.name} must return one array of numbers, or NaN if it has failed, "
            f"but returned {result!r:.80}. Join several with np.concatenate."
        )

    def shape_on_trial(self, traced: Sequence[AnyArray]) -> Shape:
        """Find the shape of the result by calling the function at made-up values of the latents."""
        failure: Exception | None = None
        for value in _TRIAL_VALUES:
            inputs = [
                np.full(x.shape, value if x.dtype.kind == "f" else 1, x.dtype) for x in traced
            ]
            try:
                with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
                    result = self._in_numpy(_KEY.copy(), [x[()] for x in inputs])
            except ModelError:
                raise
            except Exception as error:
                failure = error
                continue
            if result.ndim or np.isfinite(result):
                return result.shape
        cause = "returned NaN" if failure is None else f"raised {failure!r:.200}"
        raise ModelError(
            f"The simulator {self.name} {cause} on the made-up inputs that show the shape of its "
            "result. If it is right, give that shape: dist.Simulator(..., shape=)."
        )

    def on_host(self, whole: Shape, key: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
        """A value of the shape `whole`, from as many calls as that takes."""
        results: list[np.ndarray] = []
        for own_key in _keys_from(key):
            try:
                result = self._in_numpy(own_key, [x.copy() for x in inputs])
            except Exception as error:
                error.add_note(
                    f"The simulator {self.name} was given the latents {inputs!r:.300}. To count "
                    "a run as failed and go on, return NaN."
                )
                raise
            if not result.ndim and np.isnan(result):
                return np.full(whole, np.nan)
            results.append(result)
            if len(results) >= self.repeats(result.shape, whole):
                break
        return np.reshape(results, whole)

    def repeats(self, shape: Shape, whole: Shape) -> int:
        """Return how many results of this shape fill a site of the shape `whole`."""
        split = len(whole) - len(shape)
        if split < 0 or whole[split:] != shape or 0 in shape:
            raise ModelError(
                f"The simulator {self.name} returned the shape {shape}, but its site has the shape "
                f"{whole}. Every run must have the shape of the observation, or of one of its "
                "rows: apply the same summaries to both."
            )
        return math.prod(whole[:split])


def _keys_from(key: np.ndarray) -> Iterator[np.ndarray]:
    yield key.copy()
    rng = np.random.default_rng([*key, 1])  # not the stream that the function makes of the key
    while True:
        yield rng.integers(2**32, size=2, dtype=np.uint32)
