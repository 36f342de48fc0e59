"""Distributions over the weights of a network."""

from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import KeyPath

from ppl.distributions import Distribution
from ppl.effects.layers import ready_to_call, weight_flags
from ppl.effects.params import in_precision
from ppl.effects.primitives import sample_weight
from ppl.errors import ModelError
from ppl.runtime.internals import calling_line
from ppl.runtime.types import AnyArray, PyTree
from ppl.runtime.user_code.source import at


def sample_weights(
    name: str,
    network: PyTree,
    distribution: Distribution | Callable[[str, AnyArray], Distribution | None],
) -> PyTree:
    """Put a prior on the weights of a neural network, or on the arrays of any other pytree.

    Each floating-point array becomes a latent site. State such as batch statistics stays as it is.

    Args:
        name: The prefix of the sites, which are named by their paths, as in "net.layers.0.weight".
        network: The pytree. Its arrays give the shapes of the sites.
        distribution: The prior of every entry, or a function that takes a site's name and the
            network's own array there, and returns its prior. Where it returns None, the array stays
            as it is.

    Returns:
        A pytree like `network` that holds the latents' values.

    Raises:
        ModelError: If `network` holds no floating-point array, or a prior does not broadcast to the
            shape of its array.

    >>> import numpy as np, ppl
    >>> from ppl import distributions as dist
    >>> def model():
    ...     layer = {"weight": np.zeros((3, 2)), "bias": np.zeros(3)}
    ...     ppl.sample_weights("layer", layer, dist.Normal(0, 1))
    >>> {name: x.shape for name, x in ppl.simulate(model, draws=5).items()}
    {'layer.bias': (5, 3), 'layer.weight': (5, 3, 2)}
    """
    flags = weight_flags(network)
    if not isinstance(name, str) or not any(jax.tree.leaves(flags)):
        raise ModelError(
            "ppl.sample_weights takes a name and then a pytree that holds floating arrays, but got "
            f"{name!r:.40} and {network!r:.60}.{at(calling_line())}"
        )
    is_function = callable(distribution) and not isinstance(distribution, type)

    def latent(path: KeyPath, leaf: PyTree, is_weight: bool) -> PyTree:
        if not is_weight:
            return in_precision(leaf)
        site = ".".join([name, *(jax.tree_util.keystr((key,), simple=True) for key in path)])
        chosen = distribution(site, leaf) if is_function else distribution  # type: ignore[operator]
        if is_function and chosen is None:
            return in_precision(leaf)
        return sample_weight(site, _as_one_event(site, chosen, leaf.shape))

    return ready_to_call(name, jax.tree.map_with_path(latent, network, flags))


def _as_one_event(site: str, distribution: Any, shape: tuple[int, ...]) -> Any:
    """Expand a prior to the shape of an array, and treat the whole array as a single event."""
    if not isinstance(distribution, Distribution):
        return distribution  # for `sample` to refuse
    own, batch = distribution.shape(), shape[: len(shape) - len(distribution.event_shape)]
    fits = all(a in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False))
    if not fits or len(own) > len(shape) or batch + distribution.event_shape != shape:
        raise ModelError(
            f"Site {site!r}: its distribution has shape {own}, which does not broadcast to the "
            f"array's {shape}. Pass a function that chooses one for each array.{at(calling_line())}"
        )
    return distribution.expand(batch).independent(len(batch))
