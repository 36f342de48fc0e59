"""Mixtures, in which a component is chosen at random and the value is drawn from it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.distributions import constraints, special
from ppl.distributions.arrays import (
    ArrayInput,
    append_axes,
    as_array,
    as_float,
    broadcast,
    is_concrete,
    last_axes,
    to_common_backend,
)
from ppl.distributions.base import Distribution, require_distribution
from ppl.distributions.batched import Parameters, prefixed
from ppl.distributions.categorical import Bernoulli, Categorical, pick
from ppl.distributions.constraints import Constraint
from ppl.distributions.counts import Poisson
from ppl.distributions.gamma import Exponential, Gamma
from ppl.distributions.normal import LogNormal
from ppl.distributions.pytree import derived
from ppl.distributions.supports import bounding_box
from ppl.distributions.univariate import (
    LocationScale,
    Tails,
    Univariate,
    from_smaller_tail,
    log_tails,
)
from ppl.errors import ModelError
from ppl.runtime.types import AnyArray, Shape

_Result = TypeVar("_Result")
# Families in which every parameter of one member is a single number.
_SCALAR_FAMILIES = (LocationScale, LogNormal, Gamma, Exponential, Poisson)


class Mixture(Univariate):
    """A finite mixture, in which the choice of component is summed out.

    Args:
        weights: The probability of each component, along the last axis. They must sum to 1. A
            `Categorical` may be given instead.
        components: A list of distributions of the same event shape, or one distribution whose last
            batch axis runs over the components.

    Raises:
        ModelError: If the numbers of weights and of components differ, or the components have
            different event shapes.

    >>> from ppl import distributions as dist
    >>> float(dist.Mixture([0.25, 0.75], dist.Normal([0, 4], 1)).mean)
    3.0
    """

    arg_constraints = {"weights": constraints.simplex}
    weights: AnyArray | Categorical
    components: Any  # a tuple of distributions, or one with the components as its last batch axis

    def __init__(
        self, weights: ArrayInput | Categorical, components: Distribution | Sequence[Distribution]
    ) -> None:
        self.weights = (
            weights if isinstance(weights, Categorical) else self._read("weights", weights)
        )
        if isinstance(components, list | tuple) and components:
            self.components = tuple(components)
            count, batch_shape = len(components), self._check_list()
        else:
            require_distribution(self, "components", components)
            self.components = components
            shape = self.components.batch_shape
            count, batch_shape = shape[-1] if shape else 1, shape[:-1]
            self.components = self.components.expand((*batch_shape, count))
        if count != self.mixing._size:
            raise ModelError(
                f"Mixture has {self.mixing._size} weights, but {count} components. Give a list, "
                "or one distribution whose last batch axis runs over the components."
            )
        batch_shape = self._common_shape(weights=self.mixing.batch_shape, components=batch_shape)
        super().__init__(batch_shape, self._parts[0].event_shape)

    def _check_list(self) -> Shape:
        """Check a list of components, and return their common batch shape."""
        for part in self.components:
            require_distribution(self, "component", part)
        if len({part.event_shape for part in self.components}) > 1:
            shapes = [part.event_shape for part in self.components]
            raise ModelError(f"Mixture's components have different event shapes: {shapes}.")
        shapes_by_name = {f"component {k}": c.batch_shape for k, c in enumerate(self.components)}
        return self._common_shape(**shapes_by_name)

    @property
    def mixing(self) -> Categorical:
        """The categorical distribution of the component's index."""
        return self.weights if isinstance(self.weights, Categorical) else Categorical(self.weights)

    @property
    def _is_list(self) -> bool:
        return isinstance(self.components, tuple)

    @property
    def _parts(self) -> tuple[Distribution, ...]:
        return self.components if self._is_list else (self.components,)

    @property
    def reparameterised(self) -> bool:  # type: ignore[override]
        return False

    @property
    def allows_partial(self) -> bool:
        return all(part.allows_partial for part in self._parts)

    def parameters(self) -> Parameters:
        if isinstance(self.weights, Categorical):
            yield from prefixed("weights", self.weights.parameters())
        else:
            yield "weights", self.weights, constraints.simplex
        for k, part in enumerate(self._parts):
            yield from prefixed(
                f"components[{k}]" if self._is_list else "components", part.parameters()
            )

    @property
    def _shares_support(self) -> bool:
        """Whether all the components are known to have the same support."""
        supports = [part._effective_support for part in self._parts]
        varies = not self._is_list and any(np.ndim(bound) for bound in supports[0].bounds)
        return not varies and all(support == supports[0] for support in supports[1:])

    @property
    def support(self) -> Constraint:
        """The smallest interval that contains the supports of all the components."""
        if self._shares_support:
            return self._parts[0]._effective_support
        axis = None if self._is_list else -1 - self.event_dim
        return bounding_box([part._effective_support for part in self._parts], axis)

    @property
    def _domain(self) -> Constraint:
        domains = [part._domain for part in self._parts]
        return domains[0] if self._shares_support and len(set(domains)) == 1 else self.support

    def _is_atom(self, value: ArrayInput) -> AnyArray | bool:
        atoms = self._for_each_component(
            lambda part, x: part._is_atom(x) & (part.log_prob(x) > -jnp.inf), value
        )
        return self._stacked(atoms).any(-1)

    def _for_each_component(
        self, compute: Callable[..., _Result], *values: ArrayInput
    ) -> list[_Result]:
        """Return `compute(component, *values)` for each component in the list.

        If the components are one batch, there is one call, and the values gain an axis for them.
        """
        if not self._is_list:
            where = (..., None, *[slice(None)] * self.event_dim)
            values = tuple(as_array(value)[where] for value in values)
        return [compute(part, *values) for part in self._parts]

    def _stacked(self, results: list[Array], event_dim: int = 0) -> Array:
        """Stack the components' results in one array, along an axis before the event axes."""
        if self._is_list:
            return jnp.stack(jnp.broadcast_arrays(*results), -1 - event_dim)
        return broadcast(results[0], (self.mixing._size, *[1] * event_dim))

    def _mix(self, log_terms: list[Array]) -> Array:
        """Return the logarithm of the weighted sum of the components' probabilities."""
        # Traced weights are not renormalised, which would subtract 1 from each of their
        # derivatives.
        # The derivative with respect to weight k is thus p(x | k) / p(x).
        if isinstance(self.weights, Categorical) or is_concrete(self.weights):
            weights = self.mixing._probs
        else:
            weights = special.if_simplex(as_float(self.weights))
        if weights.shape[-1] == 2:
            first, second = (
                log_terms if self._is_list else jnp.unstack(self._stacked(log_terms), axis=-1)
            )
            return special.log_mix_pair(*jnp.unstack(weights, axis=-1), first, second)
        return special.log_mix(weights, self._stacked(log_terms))

    def _log_densities(self, value: AnyArray) -> list[Array]:
        """Return the components' log densities, checking their supports only if those differ."""
        if self._shares_support:
            return self._for_each_component(lambda part, x: part.log_density(x), value)
        return self._for_each_component(lambda part, x: part.log_prob(x), value)

    def _as_pair(self) -> "Mixture":
        """Turn a batch of two scalar components into a list of two, where that is possible.

        This is faster, because XLA does not vectorise well over a short last axis.
        """
        batch = self.components
        if self._is_list or self.mixing._size != 2 or not isinstance(batch, _SCALAR_FAMILIES):
            return self

        def member(k: int) -> Distribution:
            arrays = {name: as_array(x) for name, x, _ in batch.parameters()}
            parameters = {name: x[..., k % x.shape[-1]] for name, x in arrays.items() if x.ndim}
            return batch._replace(batch_shape=batch.batch_shape[:-1], _ranks=(), **parameters)

        return self._replace(components=(member(0), member(1)))

    def log_density(self, value: AnyArray) -> Array:
        return self._as_pair()._log_density(value)

    def _log_density(self, value: AnyArray) -> Array:
        terms = self._log_densities(value)
        if isinstance(constraints.elementwise(self.support), constraints.WithAtoms):
            # Where any component has a point mass, the components with only a density contribute
            # nothing.
            atoms = self._for_each_component(lambda part, x: part._is_atom(x), value)
            on_atom = (self._stacked(atoms) & (self._stacked(terms) > -jnp.inf)).any(-1)
            on_atom = on_atom if self._is_list else on_atom[..., None]
            pairs = zip(terms, atoms, strict=True)
            terms = [jnp.where(on_atom > atom, -jnp.inf, term) for term, atom in pairs]
        if "logits" in vars(self.mixing):  # stay on the log scale, as weights could underflow
            return jax.nn.logsumexp(self.mixing.log_probs + self._stacked(terms), -1)
        return self._mix(terms)

    def _partial_terms(self, value: AnyArray, present: AnyArray) -> list[Array]:
        """Return the components' marginal log densities of the present entries."""

        def marginal(part: Distribution, value: AnyArray, present: AnyArray) -> Array:
            if self._shares_support:
                return part.partial_log_density(value, present)
            entries = constraints.elementwise(part.support)
            xp, value, present, inside = to_common_backend(value, present, entries.check(value))
            outside = present & ~append_axes(inside, entries.event_dim)
            density = part.partial_log_density(value, present & ~outside)
            return jnp.where(xp.any(outside, last_axes(self.event_dim)), -jnp.inf, density)

        return self._for_each_component(marginal, value, present)

    def partial_log_density(self, value: AnyArray, present: AnyArray) -> Array:
        if not self.event_shape:
            return super().partial_log_density(value, present)
        return self._per_event(self._mix(self._partial_terms(value, present)))

    def _select(self, index: Array, draws: list[Array]) -> Array:
        """Take each value from the draws of the component that `index` names."""
        stacked = jnp.moveaxis(self._stacked(draws, self.event_dim), -1 - self.event_dim, -1)
        return pick(stacked, append_axes(index, self.event_dim))

    def draw(self, key: Array, shape: Shape) -> Array:
        index_key, *keys = jax.random.split(key, len(self._parts) + 1)
        draw_shape = shape if self._is_list else (*shape, self.mixing._size)
        draws = [
            part.expand(draw_shape).sample(k) for part, k in zip(self._parts, keys, strict=True)
        ]
        return self._select(self.mixing.draw(index_key, shape), draws)

    def complete(self, key: Array, value: AnyArray, present: AnyArray) -> Array:
        if not self.event_shape:
            return super().complete(key, value, present)
        index_key, fill_key = jax.random.split(key)
        value, present = (broadcast(as_array(x), self.shape()) for x in (value, present))
        logits = self.mixing.log_probs + self._stacked(self._partial_terms(value, present))
        # Only one component's draw is kept, so they can share a key.
        filled = self._for_each_component(
            lambda part, x, kept: part.complete(fill_key, x, kept), value, present
        )
        return self._select(Categorical(logits=logits).sample(index_key), filled)

    def _tails_at_any_value(self, value: ArrayInput) -> Tails:
        if self.event_shape:
            raise self._undefined("cdf for vectors")
        pairs = self._for_each_component(log_tails, value)
        below, above = (self._per_event(self._mix([pair[k] for pair in pairs])) for k in (0, 1))
        return from_smaller_tail(jnp.where(below < above, below, above), below < above)

    def _average(self, moments: Array) -> Array:
        """Return the weighted average of the components' moments."""
        weights = append_axes(self.mixing._probs, self.event_dim)
        return self._per_entry(special.times(weights, moments).sum(-1 - self.event_dim))

    @property
    def mean(self) -> Array:
        return self._average(self._stacked([part.mean for part in self._parts], self.event_dim))

    @property
    def variance(self) -> Array:
        moments = self._for_each_component(
            lambda part, mean: part.variance + (part.mean - mean) ** 2, self.mean
        )
        return self._average(self._stacked(moments, self.event_dim))


class ZeroInflated(Univariate):
    """A distribution with an extra point mass at zero.

    With a continuous base it is a hurdle model, since all the zeros then come from the gate.

    Args:
        base_dist: The distribution of the other draws, which must be of single numbers.
        gate: The probability of an extra zero, from 0 to 1.
        gate_logits: Its log odds. Give exactly one of `gate` and `gate_logits`.

    Raises:
        ModelError: If the base is not a distribution of single numbers.

    >>> from ppl import distributions as dist
    >>> float(dist.ZeroInflated(dist.Poisson(4), gate=0.25).mean)
    3.0
    """

    arg_constraints = {"gate": constraints.unit_interval, "gate_logits": constraints.extended_real}

    def __init__(
        self,
        base_dist: Distribution,
        gate: ArrayInput | None = None,
        gate_logits: ArrayInput | None = None,
    ) -> None:
        require_distribution(self, "base", base_dist)
        if base_dist.event_shape:
            raise ModelError(f"ZeroInflated needs a base of single numbers, but got {base_dist}.")
        self.base = base_dist
        super().__init__(base_dist.batch_shape, **self._one_of(gate=gate, gate_logits=gate_logits))

    @derived
    def gate(self) -> AnyArray:
        return self._gate.probs

    @property
    def _gate(self) -> Bernoulli:
        """The distribution of whether a draw is an extra zero."""
        return Bernoulli(vars(self).get("gate"), vars(self).get("gate_logits"))

    @property
    def support(self) -> Constraint:
        return bounding_box([self.base._effective_support, constraints.integer_interval(0, 0)])

    def draw(self, key: Array, shape: Shape) -> Array:
        gate_key, base_key = jax.random.split(key)
        is_extra_zero = self._gate.draw(gate_key, shape)
        return jnp.where(is_extra_zero == 1, 0, self.base.expand(shape).sample(base_key))

    def _is_atom(self, value: ArrayInput) -> AnyArray | bool:
        return (as_float(value) == 0) | self.base._is_atom(value)

    def _mix(self, at_zero: AnyArray, log_base: Array) -> Array:
        """Return log(gate × at_zero + (1 - gate) × exp(log_base))."""
        log_zero = jnp.where(at_zero, 0.0, -jnp.inf)
        if "gate" in vars(self):
            return special.log_mix_pair(*self._gate._outcome_probs, log_zero, log_base)
        log_gate, log_not_gate = self._gate._log_outcome_probs
        return special.logaddexp(log_gate + log_zero, log_not_gate + log_base)

    def log_density(self, value: AnyArray) -> Array:
        xp, value = to_common_backend(value)
        zero = value == 0
        if self.base.support.is_discrete:
            return self._mix(zero, self.base.log_prob(value))
        # The base's density must not count at 0. Infinity is outside every support, so gives -inf.
        density = self.base.log_prob(xp.where(zero, np.inf, value))
        if isinstance(self.base.support, constraints.WithAtoms):
            base_has_mass = zero & self.base._is_atom(value)
            density = jnp.where(base_has_mass, self.base.log_prob(value), density)
        return self._mix(zero, density)

    def _tails_at_any_value(self, value: ArrayInput) -> Tails:
        value = as_float(value)
        below, above = log_tails(self.base, value)
        below, above = self._mix(value >= 0, below), self._mix(value < 0, above)
        smaller = self._per_event(jnp.where(below < above, below, above))
        return from_smaller_tail(smaller, below < above)

    @property
    def mean(self) -> Array:
        return self._per_entry(self._gate._outcome_probs[1] * self.base.mean)

    @property
    def variance(self) -> Array:
        gate, not_gate = self._gate._outcome_probs
        return self._per_entry(not_gate * (self.base.variance + gate * self.base.mean**2))
