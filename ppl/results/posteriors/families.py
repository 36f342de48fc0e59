"""Storing a closed-form marginal in a file, as the name of its family and its parameters."""

import numpy as np

from ppl import distributions as dist
from ppl.results.posteriors.base import Arrays
from ppl.runtime.types import Shape

# The families whose constructors accept exactly what `Distribution.parameters` returns.
_STORED_FAMILIES = (
    *("Normal", "LogNormal", "StudentT", "HalfNormal", "Exponential", "Gamma", "InverseGamma"),
    *("Beta", "Dirichlet", "MultivariateNormal", "Wishart", "Bernoulli", "Categorical", "Poisson"),
    *("InverseWishart", "MultivariateStudentT"),
)


def stored_form(marginal: dist.Distribution) -> dict[str, object] | None:
    """Return the arguments of `from_stored_form`, or None if the family cannot be stored."""
    independent = 0
    while isinstance(marginal, dist.Independent):
        independent, marginal = independent + marginal.reinterpreted_batch_ndims, marginal.base
    family = type(marginal).__name__
    if family not in _STORED_FAMILIES or type(marginal) is not getattr(dist, family):
        return None
    parameters = {name: np.asarray(value) for name, value, _ in marginal.parameters()}
    shape = marginal.batch_shape
    return {"family": family, "parameters": parameters, "shape": shape, "independent": independent}


def from_stored_form(
    family: str, parameters: Arrays, shape: Shape, independent: int
) -> dist.Distribution:
    """Rebuild a distribution, with the last `independent` axes of `shape` in its event."""
    if family not in _STORED_FAMILIES:  # a file must not be able to call anything else
        raise ValueError(f"unknown family {family!r}")
    return getattr(dist, family)(**parameters).expand(shape).independent(independent)
