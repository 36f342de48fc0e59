"""Training networks that have dropout (Srivastava et al., 2014)."""

from dataclasses import replace
from typing import Any

from ppl.effects.layers import training
from ppl.errors import StructureError
from ppl.inference.svi.noise import Noise, NoiseShape, Rows
from ppl.inference.svi.objectives.written import Bound, Result
from ppl.tracing.checks.dropout import DROPOUT_OFF, has_dropout
from ppl.tracing.problem import Problem


class WithDropout:
    """An objective whose noise has one more key, from which each estimate draws dropout masks."""

    def __init__(self, inner: Bound) -> None:
        self.inner, self.particles = inner, getattr(inner, "particles", 1)
        self.start, self.layout, self.parameters = inner.start, inner.layout, inner.parameters
        self.is_network, self.bounds_evidence = inner.is_network, inner.bounds_evidence

    def noise_shape(self, rows: Rows) -> NoiseShape:
        shape = self.inner.noise_shape(rows)
        return replace(shape, keys=shape.keys + 1)

    def elbo(self, free: Any, noise: Noise, rows: Rows) -> Any:
        normals, keys = noise
        with training(keys[-1]):
            return self.inner.elbo(free, (normals, keys[:-1]), rows)

    def fault(self, free: Any, noise: Noise, rows: Rows) -> str | None:
        return self.inner.fault(free, (noise[0], noise[1][:-1]), rows)

    def result(self, free: Any, seed: int) -> Result:
        return self.inner.result(free, seed)


def check_dropout(problem: Problem, guide: Problem | None) -> None:
    """Refuse dropout with a summed-out latent: the sum is planned once, so its masks are fixed."""
    for name, site in problem.latents.items():
        is_summed = site.discrete and not (guide and name in guide.latents)
        if is_summed and has_dropout(problem):
            raise StructureError(
                f"Site {name!r} is summed out, which cannot be done through the dropout of the "
                f"model's network. {DROPOUT_OFF}. Or write a guide that samples the site."
            )
