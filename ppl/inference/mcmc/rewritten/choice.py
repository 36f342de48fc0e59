"""Choosing the form of a model's density that a gradient kernel will sample most quickly."""

import numpy as np

from ppl.inference.core.target import Target
from ppl.inference.mcmc.rewritten.base import RewrittenTarget
from ppl.inference.mcmc.rewritten.effects import EffectsTarget, find_rewrites
from ppl.structure.rewrites.traced import TracedModel


def rewritten(plain: Target) -> Target | RewrittenTarget:
    """Return the target to sample, which is `plain` itself if no rewrite helps."""
    with np.errstate(all="ignore"):
        form = find_rewrites(plain, TracedModel(plain.problem, {}))
        return plain if form is None else EffectsTarget(plain, form)
