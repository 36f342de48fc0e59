"""The statement that declares a point parameter."""

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions import Distribution, constraints
from ppl.effects.layers import ready_to_call
from ppl.effects.primitives import _site
from ppl.effects.stack import send
from ppl.runtime.types import PyTree


def param(name: str, init: PyTree, constraint: constraints.Constraint = constraints.real) -> PyTree:
    """Declare a parameter that has no prior, and is fitted as a point estimate.

    Plates do not change its shape, and all the steps of a loop share it.

    Args:
        name: The name under which `fit.params` reports it.
        init: The starting value: a number, an array or any pytree, such as a neural network. Its
            floating-point arrays are fitted, except for state such as batch statistics.
        constraint: The continuous set, from `dist.constraints`, in which the value must stay. By
            default it is the real line.

    Returns:
        The current value, with the structure of `init`.

    Raises:
        ModelError: If `init` does not hold numbers, or `constraint` is not a continuous constraint.

    >>> import ppl
    >>> from ppl import distributions as dist
    >>> float(ppl.param("scale", 2.0, dist.constraints.positive))
    2.0
    """
    request = _site(name, "param", init=init, constraint=constraint).replace(plates=(), scale=None)
    if not isinstance(constraint, constraints.Constraint) or constraint.is_discrete:
        raise request.error(
            f"its constraint is {constraint!r:.80}, but must be a continuous one from "
            "dist.constraints, such as `positive`."
        )
    if init is None or isinstance(init, Distribution | str):
        raise request.error(f"its initial value is {init!r:.80}, but must hold numbers.")
    site = send(request.replace(init=jax.tree.map(in_precision, _learnable(init))))
    return ready_to_call(name, site.value)


def in_precision(leaf: PyTree) -> PyTree:
    """Cast a floating-point array to the current precision, and return any other leaf unchanged.

    A network may have been built in another precision, and a convolution refuses mixed types.
    """
    if not (isinstance(leaf, np.ndarray | jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)):
        return leaf
    have, wanted = map(jax.dtypes.canonicalize_dtype, (leaf.dtype, float))
    return leaf if have == wanted else leaf.astype(wanted)


def _learnable(init: PyTree, outermost: bool = True) -> PyTree:
    """Convert the numbers in plain dicts, lists and tuples to float arrays, so they are estimated.

    Numbers inside any other object, such as a network, are its settings and stay as they are.
    """
    if type(init) is dict:
        return {key: _learnable(part, False) for key, part in init.items()}
    if type(init) in (list, tuple):
        if outermost and init and None not in _entries(init):
            return np.asarray(init, float)
        return type(init)(_learnable(part, False) for part in init)
    if isinstance(init, float) or (outermost and isinstance(init, int)):
        return np.asarray(init, float)
    is_whole = outermost and isinstance(init, np.ndarray | jax.Array) and init.dtype.kind in "iu"
    return init.astype(float) if is_whole else init


def _entries(nested: object) -> list[float | None]:
    """Flatten nested lists to their Python numbers, with None in place of anything else."""
    if isinstance(nested, list | tuple):
        return [entry for part in nested for entry in _entries(part)]
    return [nested if isinstance(nested, int | float) else None]
