"""A uniform way to call any optax optimiser, and to save its state to a file."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl.errors import Error, ModelError
from ppl.runtime.program import stage
from ppl.runtime.randomness import is_key

_MISFITS = (AttributeError, IndexError, KeyError, TypeError, ValueError)


def check_optimizer(optimizer: Any) -> None:
    if not all(callable(getattr(optimizer, method, None)) for method in ("init", "update")):
        mend = " Call it with a learning rate." if callable(optimizer) else ""
        raise ModelError(
            "optimizer must be one of optax's, such as optax.adam(0.01), but is "
            f"{optimizer!r:.60}.{mend}"
        )


class Optimizer:
    """An optax optimiser for params like `example`. Its methods can be traced."""

    def __init__(self, optimizer: Any, example: Any) -> None:
        import optax

        rule = optax.with_extra_args_support(optimizer)
        self._rule = _on_fast_weights(rule) if _looks_ahead(rule, example) else rule

    def init(self, params: Any) -> Any:
        with _explained():
            return self._rule.init(params)

    def update(self, loss: Callable[[Any], Any], params: Any, memory: Any) -> tuple[Any, Any, Any]:
        """The loss, the changes to the params, and the optimiser's next state."""
        value, gradient = jax.value_and_grad(loss)(params)
        for_search = {"value": value, "grad": gradient, "value_fn": loss}
        for_sophia = {**for_search, "obj_fn": loss}
        for_sam = {"grad_fn": lambda params, _: jax.grad(loss)(params)}
        with _explained():
            step = functools.partial(self._rule.update, gradient, memory, params)
            changes, after = _with_first_accepted(step, [for_search, for_sophia, for_sam])
            if _shapes(changes) != _shapes(params):
                raise ValueError("its updates have other shapes than the params")
            after = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), after, memory)
        return value, changes, after


def _with_first_accepted(step: Callable[..., Any], offers: list[dict[str, Any]]) -> Any:
    """Try each set of extra arguments, as optimisers do not declare which ones they accept."""
    errors = []
    for extras in offers:
        try:
            return step(**extras)
        except (TypeError, ValueError) as error:
            errors.append(error)
    raise errors[0]


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except _MISFITS as error:
        raise ModelError(
            f"The optimizer cannot step these params: {error!s:.300}\nIt gets the gradient of the "
            "whole objective, not of each row, and a dict of params. Check any masks or labels "
            "that it has, or use another, such as optax.adam(0.01)."
        ) from error


def _looks_ahead(rule: Any, params: Any) -> bool:
    """Whether this is Lookahead, which needs a slow copy of the params (Zhang et al., 2019)."""
    import optax

    def is_lookahead(node: Any) -> bool:
        return isinstance(node, optax.LookaheadState)

    with contextlib.suppress(*_MISFITS):
        state = jax.eval_shape(rule.init, optax.LookaheadParams(params, params))
        return any(map(is_lookahead, jax.tree.leaves(state, is_lookahead)))
    return False


def _on_fast_weights(rule: Any) -> Any:
    """Lookahead on plain params. Its state holds how far the slow copy is from them."""
    import optax

    def init(params: Any) -> Any:
        gap = jax.tree.map(jnp.zeros_like, params)
        return gap, rule.init(optax.LookaheadParams(params, params))

    def update(gradient: Any, state: Any, params: Any, **extras: Any) -> Any:
        gap, memory = state
        both = optax.LookaheadParams(params, jax.tree.map(jnp.add, params, gap))
        changes, memory = rule.update(gradient, memory, both, **extras)
        gap = jax.tree.map(lambda gap, fast, slow: gap + slow - fast, gap, *changes)
        return changes.fast, (gap, memory)

    return optax.GradientTransformationExtraArgs(init, update)


def stored_memory(memory: Any) -> list[np.ndarray]:
    """An optimiser's state as plain arrays. It may hold random keys, and floats of 16 bits."""

    def plain(leaf: Any) -> np.ndarray:
        array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        return array if array.dtype.kind in "biufc" else array.astype(np.float32)

    return list(map(plain, jax.tree.leaves(memory)))


def restored_memory(arrays: Sequence[Any], like: Any) -> Any:
    """The inverse of `stored_memory`."""

    def typed(array: Any, old: Any) -> Any:
        if is_key(old):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(old))
        return np.asarray(array, old.dtype)

    leaves, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(structure, map(typed, arrays, leaves))


def update_rule(optimizer: Any) -> Any:
    """The data that identify an optimiser in a checkpoint.

    The traced update holds the schedules. The functions hold any masks and labels of params.
    """
    if optimizer is None:
        return None
    x, functions = np.ones((2, 2)), [optimizer.init, optimizer.update]
    rule = Optimizer(optimizer, x)

    def update(x: Any, gradient: Any, memory: Any) -> Any:
        return rule.update(lambda y: (y * gradient).sum(), x, memory)[1:], rule.init(x)

    try:
        return [stage(update, x, x, jax.eval_shape(rule.init, x)), *functions]
    except Error:  # This optimiser needs the params as a dict of names.
        return functions
