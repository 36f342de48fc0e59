"""A uniform way to call any optax optimiser, and to save its state to a file."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from ppl.errors import Error, ModelError
from ppl.runtime.program import stage
from ppl.runtime.randomness import is_key
from ppl.runtime.types import AnyArray, PyTree

if TYPE_CHECKING:
    import optax

# What an optimiser raises when it does not suit the params or the extra arguments.
_MISMATCH_ERRORS = (AttributeError, IndexError, KeyError, TypeError, ValueError)


def check_optimizer(optimizer: object) -> None:
    """Refuse anything that lacks the two functions of an optax optimiser."""
    if not all(callable(getattr(optimizer, method, None)) for method in ("init", "update")):
        hint = " Call it with a learning rate." if callable(optimizer) else ""
        raise ModelError(
            "optimizer must be one of optax's, such as optax.adam(0.01), but is "
            f"{optimizer!r:.60}.{hint}"
        )


class Optimizer:
    """An optax optimiser for params like `example`. Its methods can be traced."""

    def __init__(self, optimizer: "optax.GradientTransformation", example: PyTree) -> None:
        import optax

        rule = optax.with_extra_args_support(optimizer)
        self._rule = _on_fast_weights(rule) if _looks_ahead(rule, example) else rule

    def init(self, params: PyTree) -> "optax.OptState":
        with _explained():
            return self._rule.init(params)

    def update(
        self, loss: Callable[[PyTree], jax.Array], params: PyTree, state: "optax.OptState"
    ) -> tuple[jax.Array, PyTree, "optax.OptState"]:
        """The loss, the changes to the params, and the optimiser's next state."""
        value, gradient = jax.value_and_grad(loss)(params)
        for_search = {"value": value, "grad": gradient, "value_fn": loss}
        for_sophia = {**for_search, "obj_fn": loss}
        for_sam = {"grad_fn": lambda params, _: jax.grad(loss)(params)}
        with _explained():
            step = functools.partial(self._rule.update, gradient, state, params)
            changes, after = _with_first_accepted(step, [for_search, for_sophia, for_sam])
            if _shapes(changes) != _shapes(params):
                raise ValueError("its updates have other shapes than the params")
            after = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), after, state)
        return value, changes, after


def _with_first_accepted(
    step: Callable[..., PyTree], offers: Sequence[Mapping[str, object]]
) -> PyTree:
    """Try each set of extra arguments, as optimisers do not declare which ones they accept."""
    errors = []
    for extras in offers:
        try:
            return step(**extras)
        except (TypeError, ValueError) as error:
            errors.append(error)
    raise errors[0]


def _shapes(tree: PyTree) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except _MISMATCH_ERRORS as error:
        raise ModelError(
            f"The optimizer cannot step these params: {error!s:.300}\nIt gets the gradient of the "
            "whole objective, not of each row, and a dict of params. Check any masks or labels "
            "that it has, or use another, such as optax.adam(0.01)."
        ) from error


def _looks_ahead(rule: "optax.GradientTransformation", params: PyTree) -> bool:
    """Whether this is Lookahead, which needs a slow copy of the params (Zhang et al., 2019)."""
    import optax

    def is_lookahead(node: object) -> bool:
        return isinstance(node, optax.LookaheadState)

    with contextlib.suppress(*_MISMATCH_ERRORS):
        state = jax.eval_shape(rule.init, optax.LookaheadParams(params, params))
        return any(map(is_lookahead, jax.tree.leaves(state, is_lookahead)))
    return False


def _on_fast_weights(
    rule: "optax.GradientTransformationExtraArgs",
) -> "optax.GradientTransformationExtraArgs":
    """Lookahead on plain params. Its state holds how far the slow copy is from them."""
    import optax

    def init(params: PyTree) -> PyTree:
        gap = jax.tree.map(jnp.zeros_like, params)
        return gap, rule.init(optax.LookaheadParams(params, params))

    def update(gradient: PyTree, state: PyTree, params: PyTree, **extras: object) -> PyTree:
        gap, inner = state
        both = optax.LookaheadParams(params, jax.tree.map(jnp.add, params, gap))
        changes, inner = rule.update(gradient, inner, both, **extras)
        gap = jax.tree.map(lambda gap, fast, slow: gap + slow - fast, gap, *changes)
        return changes.fast, (gap, inner)

    return optax.GradientTransformationExtraArgs(init, update)


def stored_state(state: PyTree) -> list[np.ndarray]:
    """An optimiser's state as plain arrays. It may hold random keys, and floats of 16 bits."""

    def plain(leaf: jax.Array) -> np.ndarray:
        array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        return array if array.dtype.kind in "biufc" else array.astype(np.float32)

    return list(map(plain, jax.tree.leaves(state)))


def restored_state(arrays: Sequence[np.ndarray], like: PyTree) -> PyTree:
    """The inverse of `stored_state`."""

    def typed(array: np.ndarray, old: jax.Array) -> AnyArray:
        if is_key(old):
            return jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(old))
        return np.asarray(array, old.dtype)

    leaves, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(structure, map(typed, arrays, leaves))


def update_rule(optimizer: "optax.GradientTransformation | None") -> list[object] | None:
    """The data that identify an optimiser in a checkpoint.

    The traced update holds the schedules. The functions hold any masks and labels of params.
    """
    if optimizer is None:
        return None
    x, functions = np.ones((2, 2)), [optimizer.init, optimizer.update]
    rule = Optimizer(optimizer, x)

    def update(x: jax.Array, gradient: jax.Array, state: PyTree) -> PyTree:
        return rule.update(lambda y: (y * gradient).sum(), x, state)[1:], rule.init(x)

    try:
        return [stage(update, x, x, jax.eval_shape(rule.init, x)), *functions]
    except Error:  # This optimiser needs the params as a dict of names.
        return functions
