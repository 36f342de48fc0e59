"""The importance-weighted bound (Burda, Grosse and Salakhutdinov, 2016).

The gradient is doubly reparameterised where that is valid (Tucker, Lawson, Gu and Maddison, 2019).
Simply dropping the score term of log q, as the ELBO does, would be biased here. Discrete sites get
the score-function gradient with the leave-one-out baseline of Mnih and Rezende (2016).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from ppl.effects.recording import total
from ppl.errors import StructureError
from ppl.inference.guides.base import Params
from ppl.inference.svi.noise import Minibatches, Noise, NoiseShape, Rows
from ppl.inference.svi.objectives.base import Bound, BoundWrapper, first_diagnosis
from ppl.inference.svi.objectives.rows import RowTerms, Terms
from ppl.inference.svi.objectives.written import WrittenBound
from ppl.runtime.user_code.source import at
from ppl.tracing.problem import Problem, Values

_HINT = "Remove its batch_size, or use svi.ELBO."

# The log weight of each row, the sum of the other terms, and each row's discrete log q.
_Weights = tuple[jax.Array, jax.Array, jax.Array]


def _log_mean(log_weights: jax.Array) -> jax.Array:
    """The log mean weight over the leading axis, or -inf if any draw's weight is not finite."""
    mean = jax.nn.logsumexp(log_weights, axis=0) - np.log(len(log_weights))
    return mean + stop_gradient(jnp.where(jnp.isfinite(log_weights).all(axis=0), 0, -jnp.inf))


def _gradient_of(x: jax.Array) -> jax.Array:
    """A term whose value is zero, and whose gradient is that of x."""
    return x - stop_gradient(x)


def _doubly_reparameterised(by_path: jax.Array, by_model: jax.Array | None) -> jax.Array:
    """The bound, with the doubly reparameterised gradient.

    Both arguments are the log weights. Gradients flow through `by_path` only by way of the draws,
    and through `by_model` only by way of the model's params.
    """
    weights = jax.nn.softmax(stop_gradient(by_path), axis=0)
    surrogate = weights**2 * _gradient_of(by_path)
    if by_model is not None:
        surrogate += weights * _gradient_of(by_model)
    return _log_mean(stop_gradient(by_path)) + surrogate.sum(axis=0)


def _learning_signals(log_weights: jax.Array) -> jax.Array:
    """Each particle's learning signal for the score-function gradient.

    It is the bound, minus the bound with this particle's weight replaced by the geometric mean of
    the other weights.
    """
    count = len(log_weights)
    if count == 1:
        return log_weights
    others = (log_weights.sum(axis=0) - log_weights) / (count - 1)
    nothing = jnp.full_like(log_weights[:1], -jnp.inf)
    before = jax.lax.cumlogsumexp(jnp.concatenate([nothing, log_weights[:-1]]))
    after = jax.lax.cumlogsumexp(jnp.concatenate([log_weights[1:], nothing]), reverse=True)
    without = jnp.logaddexp(jnp.logaddexp(before, after), others)
    return jax.nn.logsumexp(log_weights, axis=0) - without


def require_all_rows(minibatches: Minibatches) -> None:
    """Refuse minibatches, for a bound in which all the rows share one weight."""
    for name in minibatches.sizes:
        raise StructureError(
            f"svi.IWAE weighs latents that all rows of the plate {name!r} share, and a minibatch "
            f"inside its logarithm would bias it. {_HINT}"
        )


class WeightedAutomatic(BoundWrapper):
    """The bound for an automatic guide, whose `elbo` is a log weight without the score term."""

    def __init__(self, inner: Bound, particles: int) -> None:
        super().__init__(inner)
        self.particles = particles

    def noise_shape(self, rows: Rows) -> NoiseShape:
        return self.inner.noise_shape(rows).times(self.particles)

    def elbo(self, free: Params, noise: Noise, rows: Rows) -> jax.Array:
        draws = self.inner.noise_shape(rows).split(noise, self.particles)
        frozen = stop_gradient(free)

        def log_weights(guide: Params, model: Params) -> jax.Array:
            mixed = {**guide, "params": model["params"]}
            return jax.vmap(lambda draw: self.inner.elbo(mixed, draw, rows))(draws)

        by_model = log_weights(frozen, free) if free["params"] else None
        return _doubly_reparameterised(log_weights(free, frozen), by_model)

    def diagnose(self, free: Params, noise: Noise, rows: Rows) -> str | None:
        draws = self.inner.noise_shape(rows).split(noise, self.particles)
        return first_diagnosis(lambda draw: self.inner.diagnose(free, draw, rows), draws)


class WeightedBound(WrittenBound):
    """The bound for a written guide, taken separately for each row if the rows are independent.

    With minibatches, latents outside the rows' plate are `shared`: they are drawn once, and have
    the same terms as in the ELBO (Geffner and Domke, 2022).
    """

    _uses_analytic_kl = False

    def __init__(
        self,
        problem: Problem,
        guide: Problem,
        minibatches: Minibatches,
        init: Values | None,
        particles: int,
    ) -> None:
        super().__init__(problem, guide, minibatches, init)
        self.particles = particles
        self.rows = self._batched_rows(minibatches) if minibatches else self._own_rows()
        self.shared = [name for name in guide.latents if self.rows and name not in self.rows.local]
        self.is_doubly_reparameterised = self.sticky == set(guide.latents) and not self.shared

    def _row_terms(self, plate: str, rows: Rows) -> RowTerms:
        params = self.parameters.values(self.start)
        return RowTerms(self.problem, plate, self.samplers[bool(rows)], params, rows)

    def _own_rows(self) -> RowTerms | None:
        """The rows of a plate that holds all latents, if they are independent."""
        latents = self.problem.latents.values()
        for plate in self.problem.plates if self._summed_out is None else ():
            if all(plate in site.axes for site in latents):
                try:
                    return self._row_terms(plate, {})
                except StructureError:
                    continue
        return None

    def _batched_rows(self, minibatches: Minibatches) -> RowTerms:
        plate, *others = minibatches.sizes
        if others or not any(plate in site.axes for site in self.guide.latents.values()):
            require_all_rows(minibatches)
        for name, site in self.problem.latents.items():
            if name not in self.guide.latents or (site.discrete and plate not in site.axes):
                raise StructureError(
                    f"On minibatches, svi.IWAE needs the discrete site {name!r} in the guide, "
                    f"and in the plate {plate!r}. {_HINT}{at(site.line)}"
                )
        try:
            return self._row_terms(plate, minibatches.rows(0))
        except StructureError as error:
            raise StructureError(f"{error}\n{_HINT}") from None

    def noise_shape(self, rows: Rows) -> NoiseShape:
        return super().noise_shape(rows).times(self.particles)

    def elbo(
        self, free: Params, noise: Noise, rows: Rows, score_weight: jax.Array | None = None
    ) -> jax.Array:
        sampler, params = self.samplers[bool(rows)], self.parameters.constrain(free)
        draws, kept = sampler.noise_shape.split(noise, self.particles), {}
        if self.shared:
            first = sampler.run(params, (draws[0][0], draws[1][0]), rows)
            kept = {name: first[name].value for name in self.shared}
        # A minibatch's scale belongs on each row's bound, not on the terms inside its logarithm.
        scale = np.prod([self.problem.plates[name].scale(len(x)) for name, x in rows.items()])

        def weigh(guide: Values, model: Values, for_log_q: Values | None) -> _Weights:
            def particle(draw: Noise) -> _Weights:
                run = sampler.run(guide, draw, rows, kept)
                each, rest = self._split(self.terms(model, run, rows, for_log_q))
                scores = {
                    ("guide", n): run[n].distribution.log_prob(run[n].value) for n in discrete
                }
                return each / scale, rest, self._split(scores)[0]

            return jax.vmap(particle)(draws)

        discrete = self.discrete
        if self.is_doubly_reparameterised:
            frozen = self.detached_params(free)
            by_path, rest, _ = weigh(params, frozen, frozen)
            by_model = None
            if self.problem.param_names:
                by_model, rest, _ = weigh(frozen, params, frozen)
            return scale * _doubly_reparameterised(by_path, by_model).sum() + rest.mean()
        log_weights, rest, scores = weigh(params, params, None)
        bound = _log_mean(log_weights).sum()
        if discrete:
            bound += jnp.sum(_learning_signals(stop_gradient(log_weights)) * _gradient_of(scores))
        return scale * bound + rest.mean()

    def _split(self, terms: Terms) -> tuple[jax.Array, jax.Array]:
        return (total(terms), jnp.zeros(())) if self.rows is None else self.rows.split(terms)

    def diagnose(
        self, free: Params, noise: Noise, rows: Rows, kept: Values | None = None
    ) -> str | None:
        draws, diagnose = super().noise_shape(rows).split(noise, self.particles), super().diagnose
        return first_diagnosis(lambda draw: diagnose(free, draw, rows), draws)
