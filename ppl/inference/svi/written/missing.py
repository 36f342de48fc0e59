"""Extending a written guide to the missing values that the model reads."""

import numpy as np

from ppl import distributions as dist
from ppl.distributions import constraints
from ppl.distributions.bijectors import biject_to
from ppl.effects import Handler, param, sample
from ppl.runtime.types import Model
from ppl.tracing.missing.gaps import Gap, Gaps


class WithMissingValues(Handler):
    """Gives each continuous missing value a normal of its own, in unconstrained coordinates."""

    def __init__(self, guide: Model, gaps: Gaps) -> None:
        super().__init__(guide)
        self.gaps = gaps

    def __call__(self, /, *arguments: object, **keywords: object) -> object:
        result = self.function(*arguments, **keywords)
        for gap in self.gaps.values():
            sample(gap.latent, _normal_for(gap))
        return result


def _normal_for(gap: Gap) -> dist.Distribution:
    bijector = biject_to(gap.prior.support)
    shape = bijector.inverse_shape(gap.prior.shape())
    loc = param(f"{gap.latent}.loc", np.full(shape, gap.prior.centre))
    scale = param(f"{gap.latent}.scale", np.full(shape, gap.prior.spread / 4), constraints.positive)
    normal = dist.Normal(loc, scale).independent(len(shape) - 1)
    is_real = gap.prior.support == constraints.real
    return normal if is_real else dist.Transformed(normal, bijector)
