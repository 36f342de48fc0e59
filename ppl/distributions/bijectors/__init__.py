"""Invertible maps, for transforming distributions and for unconstraining their supports."""

from ppl.distributions import constraints
from ppl.distributions.bijectors.base import Bijector, Compose, Identity, Independent
from ppl.distributions.bijectors.image import Image, OntoImage
from ppl.distributions.bijectors.scalar import Affine, Bounded, Exp, Log, Power, Sigmoid, Softplus
from ppl.distributions.bijectors.structured import (
    Circular,
    CorrCholesky,
    LowerCholesky,
    Ordered,
    PositiveDefinite,
    PositiveOrdered,
    StickBreaking,
    ZeroSum,
)
from ppl.errors import ModelError

__all__ = [
    "Affine",
    "Bijector",
    "Compose",
    "CorrCholesky",
    "Exp",
    "Identity",
    "Log",
    "LowerCholesky",
    "Ordered",
    "PositiveDefinite",
    "PositiveOrdered",
    "Power",
    "Sigmoid",
    "Softplus",
    "StickBreaking",
    "ZeroSum",
    "biject_to",
]

_BIJECTOR_CLASSES: dict[type, type[Bijector]] = {
    constraints.Circular: Circular,
    constraints.CorrCholesky: CorrCholesky,
    constraints.LowerCholesky: LowerCholesky,
    constraints.OrderedVector: Ordered,
    constraints.PositiveDefinite: PositiveDefinite,
    constraints.PositiveOrderedVector: PositiveOrdered,
    constraints.Simplex: StickBreaking,
}


def biject_to(constraint: constraints.Constraint) -> Bijector:
    """Return the map by which engines reach a continuous set from unconstrained numbers.

    Args:
        constraint: One of `dist.constraints`. A constraint of your own supplies its map as the
            attribute `bijector`.

    Returns:
        A `Bijector` whose codomain is that set.

    Raises:
        ModelError: If the set is discrete or has point masses, or no map onto it is known.

    >>> from ppl.distributions import bijectors, constraints
    >>> bijectors.biject_to(constraints.simplex).inverse_shape((5, 3))
    (5, 2)
    """
    if not isinstance(constraint, constraints.Constraint):
        raise ModelError(f"Expected one of `dist.constraints`, but got {constraint!r}.")
    if hasattr(constraint, "bijector"):
        return constraint.bijector
    if isinstance(constraint, Image):
        return OntoImage(constraint, biject_to(constraint.base))
    if type(constraint) in _BIJECTOR_CLASSES:
        return _BIJECTOR_CLASSES[type(constraint)]()
    if isinstance(constraint, constraints.Independent):
        return Independent(biject_to(constraint.base), constraint.axes)
    if isinstance(constraint, constraints.ZeroSum):
        return ZeroSum(constraint.event_dim)
    if isinstance(constraint, constraints.WithAtoms):
        raise ModelError(
            "A distribution with both a density and point masses can be observed or simulated, "
            "but cannot be fitted as a latent. Sample its continuous part as the latent, and then "
            "clip it or set it to zero in the model."
        )
    if constraint.is_discrete or not isinstance(constraint, constraints.Interval):
        raise ModelError(f"No smooth map leads to values that are {constraint}.")
    if constraint.low is None and constraint.high is None:
        return Identity()
    if isinstance(constraint.low, int) and constraint.low == 0:
        if constraint.high is None:
            return Exp()
        if isinstance(constraint.high, int) and constraint.high == 1:
            return Sigmoid()
    return Bounded(constraint)
