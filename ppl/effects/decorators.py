"""The decorators that mark a function as a model or as a guide."""

from typing import TypeVar

from ppl.errors import ModelError
from ppl.runtime.types import Model

Function = TypeVar("Function", bound=Model)


def model(function: Function) -> Function:
    """Mark a function as a model.

    The mark is optional. It lets `svi.fit` notice when a model and its guide have been swapped.

    Args:
        function: A function whose arguments are the data, and whose body declares the sites.

    Returns:
        The same function. It stays callable, so models can call other models.

    Raises:
        ModelError: If `function` is not callable.

    >>> import ppl
    >>> from ppl import distributions as dist
    >>> @ppl.model
    ... def coin(flips=None):
    ...     bias = ppl.sample("bias", dist.Beta(1, 1))
    ...     ppl.observe("flips", dist.Bernoulli(bias), flips)
    """
    return _mark(function, "model")


def guide(function: Function) -> Function:
    """Mark a function as a guide, that is, as a variational family for `svi.fit`.

    Args:
        function: A function that takes the model's arguments and samples its latents, from
            distributions whose parameters it declares with `ppl.param`.

    Returns:
        The same function.

    Raises:
        ModelError: If `function` is not callable.

    >>> import ppl
    >>> from ppl import distributions as dist
    >>> @ppl.guide
    ... def guide(y):
    ...     ppl.sample("mean", dist.Normal(ppl.param("loc", 0.0), 1))
    """
    return _mark(function, "guide")


def role(function: object) -> str | None:
    """Return "model" or "guide" if the function has that mark, and otherwise None."""
    return getattr(function, "_ppl_role", None)


def _mark(function: Function, name: str) -> Function:
    if not callable(function):
        raise ModelError(f"@ppl.{name} goes on a function, but got {function!r:.80}.")
    if not hasattr(function, "__self__"):  # a bound method takes no attributes
        function._ppl_role = name  # type: ignore[attr-defined]
    return function
