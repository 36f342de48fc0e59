"""The statements of a model."""

import math
from typing import Any

import jax.numpy as jnp

from ppl.distributions import Distribution, Simulator
from ppl.distributions.simulator import at_site
from ppl.effects import shapes
from ppl.effects.plates import open_plates
from ppl.effects.site import Site
from ppl.effects.stack import send
from ppl.errors import ModelError
from ppl.runtime.internals import calling_line
from ppl.runtime.source import at


def sample(name: str, distribution: Distribution) -> Any:
    """Declare a latent variable, and return its value.

    >>> import ppl
    >>> from ppl import distributions as dist, effects
    >>> effects.seed(lambda: ppl.sample("x", dist.Normal(0, 1).expand(3)), 0)().shape
    (3,)
    """
    return send(_random_site(name, "sample", distribution)).value


def sample_weight(name: str, distribution: Distribution) -> Any:
    """As `sample`, for an array of a network, whose marginals engines need not get right."""
    return send(_random_site(name, "sample", distribution).replace(is_weight=True)).value


def observe(name: str, distribution: Distribution, value: Any, mask: Any = None) -> Any:
    """Declare data, and return them.

    NaN entries are missing, and entries where `mask` is false are left out too. A `value` of None
    means "simulate it", which is right for `simulate` and `predict` and an error in a fit.
    """
    request = _random_site(name, "observe", distribution, value)
    if value is not None:
        request = shapes.with_observation(request, value)
    return send(request if mask is None else shapes.with_mask(request, mask)).value


def factor(name: str, log_weight: Any) -> None:
    """Add the sum of `log_weight` to the log joint. Inside plates it counts once for each row.

    A log weight that is already summed over the rows of its own plate is refused.
    """
    request = _site(name, "factor")
    value = shapes.numbers(request, log_weight, "its log weight")
    shape = shapes.spread_over_plates(request, value.shape, "the shape of its log weight")
    spread = value if shape == value.shape else jnp.broadcast_to(value, shape)
    send(request.replace(value=spread, written=(value.shape, shape)))


def deterministic(name: str, value: Any) -> Any:
    """Record a value, so that a fit reports it. Returns the value."""
    return send(_recorded(name, "deterministic", value)).value


def constant(name: str, value: Any) -> Any:
    """Record a value computed from the data, such as a mean to centre on, and return it.

    A fit stores it, and predictions on new data reuse it.
    """
    return send(_recorded(name, "constant", value)).value


def _site(name: str, kind: str, **fields: Any) -> Site:
    line, plates = calling_line(), open_plates()
    if not isinstance(name, str) or not name:
        raise ModelError(f"ppl.{kind} takes a name first, but got {name!r:.80}.{at(line)}")
    scale = math.prod(plate.scale() for plate in plates)
    return Site(name, kind, plates=plates, scale=None if scale == 1 else scale, line=line, **fields)


def _random_site(name: str, kind: str, distribution: Distribution, value: Any = None) -> Site:
    request = _site(name, kind)
    if not isinstance(distribution, Distribution):
        raise request.error(
            f"it needs a distribution from ppl.distributions, such as dist.Normal(0, 1), "
            f"but got {distribution!r:.80}."
        )
    if isinstance(distribution, Simulator):
        observed = None if value is None else shapes.numbers(request, value).shape
        distribution = at_site(distribution, tuple(p.length for p in request.plates), observed)
    what = "the batch shape of its distribution"
    expanded = distribution.expand(
        shapes.spread_over_plates(request, distribution.batch_shape, what)
    )
    return request.replace(distribution=expanded, written=(distribution, expanded))


def _recorded(name: str, kind: str, value: Any) -> Site:
    request = _site(name, kind)
    value = shapes.numbers(request, value)
    lengths = tuple(plate.length for plate in request.plates)
    has_plate_axes = value.shape[: len(lengths)] == lengths
    return request.replace(value=value, plates=request.plates if has_plate_axes else ())
