"""Training networks that have dropout (Srivastava et al., 2014)."""

from dataclasses import replace

import jax

from ppl.effects.layers import training
from ppl.errors import StructureError
from ppl.inference.guides.base import Params
from ppl.inference.svi.noise import Noise, NoiseShape, Rows
from ppl.inference.svi.objectives.base import BoundWrapper
from ppl.tracing.checks.dropout import DROPOUT_OFF, has_dropout
from ppl.tracing.problem import Problem


class WithDropout(BoundWrapper):
    """An objective whose noise has one more key, from which each estimate draws dropout masks."""

    def noise_shape(self, rows: Rows) -> NoiseShape:
        shape = self.inner.noise_shape(rows)
        return replace(shape, keys=shape.keys + 1)

    def elbo(self, free: Params, noise: Noise, rows: Rows) -> jax.Array:
        normals, keys = noise
        with training(keys[-1]):
            return self.inner.elbo(free, (normals, keys[:-1]), rows)

    def diagnose(self, free: Params, noise: Noise, rows: Rows) -> str | None:
        return self.inner.diagnose(free, (noise[0], noise[1][:-1]), rows)


def check_dropout(problem: Problem, guide: Problem | None) -> None:
    """Refuse dropout with a summed-out latent: the sum is planned once, so its masks are fixed."""
    for name, site in problem.latents.items():
        is_summed = site.discrete and not (guide and name in guide.latents)
        if is_summed and has_dropout(problem):
            raise StructureError(
                f"Site {name!r} is summed out, which cannot be done through the dropout of the "
                f"model's network. {DROPOUT_OFF}. Or write a guide that samples the site."
            )
