"""`scan` and `vmap` for bodies that hold sites.

The body is traced once for all the steps, so the handlers outside see each site as it is in a
single step. A site is recorded only after the loop has stacked its arrays over the steps.
"""

import collections
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ppl.distributions import Distribution
from ppl.distributions.constraints import Constraint
from ppl.distributions.simulator import is_simulated
from ppl.effects.recording import Recorder
from ppl.effects.site import Plate, Site
from ppl.effects.stack import Forward, Handler, handling
from ppl.errors import ModelError
from ppl.runtime.internals import calling_line, trace_state
from ppl.runtime.types import AnyArray, PyTree
from ppl.runtime.user_code.source import at

# Identifies a handler's read of a whole-site array: the site's name, and the number of the read.
_Read = tuple[str, int]
# What a loop slices besides the user's own arrays: the step numbers, and the whole-site arrays.
_Extras = tuple[AnyArray, list[AnyArray]]


def scan(
    step: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    init: PyTree,
    xs: PyTree = None,
    length: int | None = None,
    *,
    reverse: bool = False,
) -> tuple[PyTree, PyTree]:
    """Loop as `jax.lax.scan` does, over a step that may hold sites.

    Each site in the step gains a leading axis, with an entry for each step.

    Args:
        step: A function `step(carry, x)` that returns the next carry and an output.
        init: The first carry.
        xs: An array or a pytree of arrays. Each step gets one slice along their leading axis.
        length: The number of steps. It is needed only if there are no `xs`.
        reverse: Whether to run from the last slice to the first.

    Returns:
        The last carry, and the outputs stacked along a leading axis.

    Raises:
        ModelError: If neither `xs` nor `length` is given, or their lengths disagree.

    >>> import ppl
    >>> from ppl import distributions as dist
    >>> def walk():
    ...     def step(position, _):
    ...         position = ppl.sample("position", dist.Normal(position, 1))
    ...         return position, position
    ...     ppl.scan(step, 0.0, length=20)
    >>> ppl.simulate(walk, draws=5)["position"].shape
    (5, 20)
    """
    lengths = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(xs)}
    lengths |= set() if length is None else {(length,)}
    if len(lengths) != 1 or () in lengths:
        raise ModelError(
            "ppl.scan needs a `length`, or `xs` whose arrays share a leading axis, but got the "
            f"lengths {sorted(lengths)}.{at(calling_line())}"
        )

    def run(inside: Callable[..., PyTree], extras: _Extras) -> tuple[PyTree, PyTree]:
        def body(carry: PyTree, sliced: PyTree) -> tuple[PyTree, PyTree]:
            (following, y), records = inside(sliced[1], step, carry, sliced[0])
            return _typed_like(carry, following), (y, records)

        carry, (ys, records) = jax.lax.scan(body, init, (xs, extras), reverse=reverse)
        return (carry, ys), records

    return _loop(lengths.pop()[0], run, is_series=not reverse)


def _typed_like(carry: PyTree, following: PyTree) -> PyTree:
    """Cast the integers in the next carry to floats wherever the current carry holds floats.

    Counts with missing values are stored as floats but drawn as integers, so a carry may be given
    both.
    """
    if len({jax.tree.structure(carry), jax.tree.structure(following)}) > 1:
        return following  # `lax.scan` explains the mistake

    def typed(before: jax.Array, after: ArrayLike) -> ArrayLike:
        is_count = jnp.issubdtype(jnp.result_type(after), jnp.integer)
        is_float = jnp.issubdtype(before.dtype, jnp.floating)
        return jnp.asarray(after, before.dtype) if is_count and is_float else after

    return jax.tree.map(typed, carry, following)


def vmap(
    function: Callable[..., PyTree], in_axes: PyTree = 0, out_axes: PyTree = 0
) -> Callable[..., PyTree]:
    """Vectorise, as `jax.vmap` does, a function that may hold sites.

    Each site in the function gains a leading axis, with an entry for each slice of the arguments.

    Args:
        function: The function to apply to each slice. It takes positional arguments only.
        in_axes: The axis to map over, for all arguments or for each. None shares an argument.
        out_axes: Where the mapped axis goes in the results.

    Returns:
        The vectorised function.

    >>> import numpy as np, ppl
    >>> from ppl import distributions as dist, effects
    >>> def group(y):
    ...     ppl.observe("y", dist.Exponential(1), y)
    >>> effects.trace(ppl.vmap(group))(np.ones((4, 2)))["y"].value.shape
    (4, 2)
    """
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    def mapped(*arguments: PyTree) -> PyTree:
        def run(inside: Callable[..., PyTree], extras: _Extras) -> tuple[PyTree, PyTree]:
            def body(sliced: PyTree, extra: _Extras) -> tuple[PyTree, PyTree]:
                return inside(extra, function, *sliced)

            return jax.vmap(body, (in_axes, 0), (out_axes, 0))(arguments, extras)

        count = jax.eval_shape(lambda: jax.vmap(lambda *_: 0, in_axes)(*arguments))
        return _loop(len(count), run)

    return mapped


def _loop(
    length: int, run: Callable[..., tuple[PyTree, PyTree]], is_series: bool = False
) -> PyTree:
    """Run a loop whose body holds sites, and record those sites stacked over the steps.

    A handler may hold an array for a whole site, such as a latent's values at every step. Indexing
    it inside the body would make the cost of the gradient quadratic in the length. So the loop is
    traced twice: first to find which such arrays the handlers read, and then with those arrays as
    inputs that the loop itself slices.

    Args:
        length: The number of steps.
        run: `run(inside, extras)` runs the JAX loop over the user's arrays and `extras`, and calls
            the user's function through `inside`. It returns the loop's result and the stacked
            arrays of its sites.
        is_series: Whether the steps run forwards in time, so that a forecast can add more.
    """
    wholes: dict[_Read, AnyArray] = {}
    steps: list[_Step] = []
    outside = trace_state()

    def trace_loop(given: dict[_Read, AnyArray]) -> tuple[PyTree, PyTree]:
        def inside(
            extras: _Extras, function: Callable[..., PyTree], *arguments: PyTree
        ) -> tuple[PyTree, PyTree]:
            position, parts = extras
            own = dict(zip(given, parts, strict=True))
            steps.append(_Step(length, position, own, wholes, is_series))
            with handling(steps[-1], outside):
                result = function(*arguments)
                return result, [_arrays_of(site) for _, site in steps[-1].deferred]

        return run(inside, (np.arange(length), list(given.values())))

    jax.eval_shape(lambda: trace_loop({}))
    result, records = trace_loop(dict(wholes))
    for (recorder, site), arrays in zip(steps[-1].deferred, records, strict=True):
        recorder.record(_stacked(site, arrays, length))
    return result


class _Step(Handler):
    """The handler around one traced step of a loop, which gives handlers that step's slices."""

    sees_blocked = True

    def __init__(
        self,
        length: int,
        position: AnyArray,
        parts: dict[_Read, AnyArray],
        wholes: dict[_Read, AnyArray],
        is_series: bool,
    ) -> None:
        self.length, self.position = length, position
        self.is_series = is_series  # whether a forecast can add steps after the last
        self.deferred: list[tuple[Recorder, Site]] = []
        self._parts, self._wholes = parts, wholes
        self._reads: collections.Counter[tuple[str, _Step]] = collections.Counter()

    def handle(self, request: Site, forward: Forward) -> Site:
        return forward(request.replace(loops=(self, *request.loops)))

    def current(self, site: Site, whole: AnyArray) -> AnyArray:
        """Return this step's slice of an array that has a leading axis of steps.

        In the first of the two traces, it only notes the array and returns zeros.
        """
        if np.shape(whole)[:1] != (self.length,):
            raise site.error(
                f"it is in a loop of {self.length} steps, so what is given for it needs a leading "
                f"axis of that size, but has shape {np.shape(whole)}."
            )
        # Several handlers may read for the same site, and they do so again whenever an inner loop
        # is traced. So the reads are numbered afresh for each trace of the innermost loop.
        self._reads[site.name, site.loops[-1]] += 1
        key = site.name, self._reads[site.name, site.loops[-1]]
        if key in self._parts:
            return self._parts[key]
        self._wholes[key] = whole
        return np.zeros(np.shape(whole)[1:], whole.dtype)

    def defer(self, recorder: Recorder, site: Site) -> None:
        """Postpone the recording of a site until the loop has stacked it."""
        self.deferred.append((recorder, site))


def _arrays_of(site: Site) -> dict[str, PyTree]:
    """Return the fields of a site that the loop must stack over its steps."""
    return {
        "value": site.value,
        "distribution": site.distribution,
        "mask": site.mask,
        "notes": dict(site.notes),
        "stacked_log_prob": None if is_simulated(site.distribution) else site.log_prob,
    }


def _stacked(site: Site, arrays: dict[str, PyTree], length: int) -> Site:
    """Return the site for the whole loop, given its `arrays` stacked over the steps."""
    if arrays["distribution"] is not None:
        arrays["distribution"] = Stacked(arrays["distribution"], length)
    plates = (Plate(None, length), *site.plates)
    return site.replace(
        **arrays,
        plates=plates,
        loops=site.loops[:-1],
        key=None,
        scale=None,
        recorded=None,
        censored=None,
    )


class Stacked(Distribution):
    """The distributions of a site at all the steps of a loop, each given the steps before it."""

    def __init__(self, steps: Distribution, length: int) -> None:
        self.steps = steps  # every array in it has a leading axis of steps
        super().__init__((length, *steps.batch_shape), steps.event_shape)

    @property
    def support(self) -> Constraint:
        return self.steps.support

    def draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        leading = shape[: len(shape) - len(self.batch_shape)]
        draw = jax.vmap(lambda step, key: step.sample(key, leading), out_axes=len(leading))
        return draw(self.steps, jax.random.split(key, self.batch_shape[0]))

    def log_density(self, value: AnyArray) -> jax.Array:
        axis = np.ndim(value) - len(self.shape())
        return jax.vmap(lambda step, x: step.log_prob(x), (0, axis), axis)(self.steps, value)

    def log_prob(self, value: PyTree) -> jax.Array:
        return self.log_density(value)
