"""The tempered densities from the prior to the posterior.

Throughout this package, `beta` is the inverse temperature: 0 at the prior and 1 at the posterior.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions import Flat
from ppl.distributions.missing import Missing
from ppl.distributions.nesting import parts_of
from ppl.effects import Handler, Site
from ppl.effects.recording import total
from ppl.effects.stack import Forward
from ppl.errors import StructureError
from ppl.inference.core.target import Target
from ppl.runtime.batching import map_rows
from ppl.runtime.precision import float_type
from ppl.runtime.program import stage
from ppl.runtime.randomness import key_words
from ppl.runtime.types import AnyArray
from ppl.structure.elimination import Elimination
from ppl.structure.ir.program import trace_program
from ppl.tracing.problem import Values
from ppl.tracing.survey import SiteInfo

_CLIPPED = 0.999  # a value this far toward a float's limit counts as clipped, allowing for rounding


def near_limits(site: SiteInfo, values: AnyArray, fraction: float) -> AnyArray:
    """Flag values that lie more than `fraction` of the way, in logs, to a float's limits."""
    limits = np.finfo(float_type())
    is_near = ((values > 0) & (values <= limits.tiny**fraction)) | (
        values >= limits.tiny**-fraction
    )
    if site.bounds == (0, 1) and not site.event_dim:
        return is_near | (1 - values <= limits.epsneg**fraction)
    return is_near


class _Prior(Handler):
    """Gives each latent the density that it is drawn from: unscaled and unmasked."""

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind != "sample":
            return forward(request)
        if isinstance(request.distribution, Missing):
            request = request.replace(distribution=request.distribution.stand_in)
        if parts_of(request.distribution, Flat):
            raise request.error(
                "smc.fit starts from draws of the prior, but a flat prior has none, and gives the "
                "model no evidence. Give the site a proper prior, or use mcmc.fit.",
                StructureError,
            )
        return forward(request.replace(scale=None, mask=None))


class Path:
    """The density prior^(1 - beta) × joint^beta, in a target's unconstrained coordinates.

    If a continuous latent's prior depends on finite latents, those are summed out of it. Fixing
    them at one state could miss the modes that belong to the other states.
    """

    def __init__(self, target: Target) -> None:
        self.target, self.space = target, target.space
        self.prior = replace(
            target.problem, model=_Prior(target.problem.model), truncates_priors=True
        )
        self.hidden = self._read_by_prior(target.hidden.names) if target.hidden else None

    def _read_by_prior(self, finite: tuple[str, ...]) -> Elimination | None:
        """The sum over the finite latents, unless no continuous latent's prior reads one."""

        def terms(values: Values) -> dict[str, AnyArray]:
            run = self.prior.trace(values, in_support=False)  # a support may read one too
            return {name: run[name].log_prob for name in self.space.shapes}

        outputs = trace_program(terms, self.prior.probe_values(), finite).outputs
        is_read = any(output.sites.intersection(finite) for output in outputs.values())
        return Elimination(self.prior, finite) if is_read else None

    def prior_draws(self, count: int, seed: int) -> np.ndarray:
        """Draws of the prior, with NaN for those that were clipped to the range of a float.

        The moves cannot leave that range, so keeping such draws would bring in mass from outside
        it.
        """
        root, fixed = key_words(seed), {} if self.hidden else self.space.completed(None)

        def draw(number: jax.Array) -> jax.Array:
            run = self.prior.trace(fixed, key=jax.random.fold_in(root, number))
            given = {name: run[name].value for name in self.prior.latents}
            values = {name: given[name] for name in self.space.shapes}
            free = self.space.inverted(np.zeros(self.space.dimension), values, given)
            clipped = [near_limits(self.prior.sites[k], values[k], _CLIPPED).any() for k in values]
            x = jnp.concatenate([part.ravel() for part in free.values()])
            return jnp.where(jnp.any(jnp.array(clipped)), np.nan, x)

        numbers = np.arange(count, dtype=np.uint32)
        return map_rows(stage(draw, numbers[0]), numbers)

    def _log_prior(self, x: jax.Array) -> AnyArray:
        if self.hidden:
            free, data = self.space.split(x), tuple(self.prior.of_kind("observe", "factor"))
            return self.hidden.log_joint({}, unconstrained=free, jacobian=True, without=data)

        def density(x: jax.Array) -> AnyArray:
            run = self.prior.trace(self.space.completed(None), unconstrained=self.space.split(x))
            terms = {name: run[name].log_prob for name in self.space.shapes}
            return total(terms) + self.space.log_jacobian(run)

        return self.prior.differentiable(density, x)

    def evaluate(self, x: jax.Array, beta: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The log density, its gradient, and its derivative in `beta`: the log likelihood."""

        def tempered(x: jax.Array) -> tuple[AnyArray, AnyArray]:
            prior, joint = self._log_prior(x), self.target.log_density(x)
            return (1 - beta) * prior + beta * joint, joint - prior

        (value, log_likelihood), gradient = jax.value_and_grad(tempered, has_aux=True)(x)
        return value, gradient, log_likelihood
