"""The ELBO of a guide that has discrete sites, through whose draws no gradient flows.

A finite site is summed out under the guide if each term depends on at most one of its entries,
since setting all entries to each state in turn then covers every case. Any other site gets the
score-function gradient. Each entry's signal includes only the terms that depend on it (Ranganath,
Gerrish and Blei, 2014), minus their mean over the other particles (Kool et al., 2019).
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions import Distribution, constraints
from ppl.distributions.arrays import is_concrete
from ppl.effects import Trace
from ppl.effects.recording import total
from ppl.inference.guides.base import Params
from ppl.inference.svi.noise import Minibatches, Noise, NoiseShape, Rows
from ppl.inference.svi.objectives.rows import Terms
from ppl.inference.svi.objectives.written import WrittenBound
from ppl.inference.svi.open_data import reads_for_any_data
from ppl.runtime.types import AnyArray
from ppl.structure.dependence.alignment import Pairs, with_ancestors
from ppl.structure.graphs.models import placeholders
from ppl.tracing.problem import Problem, Values

Dependencies = Mapping[tuple[str, str], Mapping[str, Pairs]]  # of each term, on discrete sites

_MOST_STATES = 64  # the most joint states of the summed sites, as each costs a run of the model
_PARTICLES, _NETWORK_PARTICLES = 16, 4


class DiscreteBound(WrittenBound):
    """The ELBO with discrete sites. Those in `scored` get the score-function gradient.

    If there are any, one estimate takes several `particles`, which provide each other's baselines.
    """

    _uses_analytic_kl = False

    def __init__(
        self,
        problem: Problem,
        guide: Problem,
        minibatches: Minibatches,
        init: Values | None,
        particles: int | None,
    ) -> None:
        super().__init__(problem, guide, minibatches, init)
        self._same_states: set[str] = set()  # the sites whose entries all have the same states
        batches = {bool(rows): rows for rows in ({}, self.first_rows)}
        self.dependencies = {key: self._dependencies(rows) for key, rows in batches.items()}
        self.summed: dict[str, range] = {}
        for name in filter(self._can_be_summed, self.discrete):
            low, high = map(int, guide.sites[name].bounds)
            if (high - low + 1) * math.prod(map(len, self.summed.values())) <= _MOST_STATES:
                self.summed[name] = range(low, high + 1)
        default = _NETWORK_PARTICLES if self.is_network else _PARTICLES
        self.particles = max(particles or default, 2) if self.scored else 1

    @property
    def scored(self) -> list[str]:
        return [name for name in self.discrete if name not in self.summed]

    def _dependencies(self, rows: Rows) -> Dependencies:
        sampler = self.samplers[bool(rows)]

        def terms(states: Values, given: tuple[Params, Noise, Rows]) -> Terms:
            free, noise, rows = given
            params = self.parameters.constrain(free)
            guided = sampler.run(params, noise, rows, states)
            self._same_states.update(
                name for name in states if _has_same_states(guided[name].distribution)
            )
            scores = {("score", name): x for name, x in self._scores(guided).items()}
            return self.terms(params, guided, rows, None) | scores

        states = placeholders(self.guide, self.discrete, rows)
        states = {name: x.astype(int) for name, x in states.items()}
        reads = reads_for_any_data(terms, states, (self.start, sampler.noise_shape.zeros(), rows))
        direct: dict[Any, dict[str, Pairs]] = {
            term: {name: reads.pairs(term, name) for name in names}
            for term, names in reads.sites.items()
        }
        return with_ancestors(direct, {name: direct.pop(("score", name)) for name in states})

    def _can_be_summed(self, name: str) -> bool:
        site = self.guide.sites[name]
        axes = {axis for axis, size in enumerate(site.shape) if size > 1}
        reads = [each.get(name) for terms in self.dependencies.values() for each in terms.values()]
        is_aligned = all(axes <= dict(pairs).keys() for pairs in reads if pairs is not None)
        return site.finite and name in self._same_states and is_aligned

    def _scores(self, guided: Trace) -> dict[str, jax.Array]:
        """The log probability of each discrete draw, ignoring any mask or scale on its term."""
        return {n: guided[n].distribution.log_prob(guided[n].value) for n in self.discrete}

    def noise_shape(self, rows: Rows) -> NoiseShape:
        return super().noise_shape(rows).times(self.particles)

    def elbo(
        self, free: Params, noise: Noise, rows: Rows, score_weight: jax.Array | None = None
    ) -> jax.Array:
        params, frozen = self.parameters.constrain(free), self.detached_params(free, score_weight)

        def particle(noise: Noise) -> tuple[Terms, dict[str, jax.Array]]:
            return jax.vmap(lambda case: self._weighted_terms(params, frozen, noise, rows, case))(
                cases
            )

        cases = np.array(list(itertools.product(*self.summed.values())), int)
        terms, scores = jax.vmap(particle)(super().noise_shape(rows).split(noise, self.particles))
        estimate = total(terms)
        for name in self.scored:
            signal = jax.lax.stop_gradient(self._signal(name, terms, rows, scores[name].ndim))
            score = scores[name] - jax.lax.stop_gradient(scores[name])  # zero, with a gradient
            estimate += jnp.sum(self._centred(signal) * score)
        return estimate / self.particles

    def _weighted_terms(
        self, params: Values, frozen: Values, noise: Noise, rows: Rows, case: jax.Array
    ) -> tuple[Terms, dict[str, jax.Array]]:
        """What one joint state of the summed sites adds to each term's expectation."""
        guided = self.samplers[bool(rows)].run(params, noise, rows, self._states(case, rows))
        terms, scores = self.terms(params, guided, rows, frozen), self._scores(guided)
        for name in self.discrete:  # this gradient has mean zero, and so is only noise
            terms["guide", name] = jax.lax.stop_gradient(terms["guide", name])
        for key, reads in self.dependencies[bool(rows)].items():
            weight: jax.Array | float = 1.0
            for name, states in self.summed.items():
                if name in reads:
                    weight *= _align_axes(jnp.exp(scores[name]), reads[name], jnp.ndim(terms[key]))
                else:
                    weight /= len(states)
            if self.summed:
                terms[key] = weight * jnp.where(weight == 0, 0, terms[key])
        return terms, scores

    def _states(self, case: jax.Array | tuple[int, ...], rows: Rows) -> dict[str, jax.Array]:
        blanks = placeholders(self.guide, self.summed, rows)
        return {name: jnp.full(blanks[name].shape, case[i]) for i, name in enumerate(self.summed)}

    def _signal(self, name: str, terms: Terms, rows: Rows, rank: int) -> jax.Array:
        """For each particle, case and entry of a site, the sum of the terms that depend on it."""
        signal = jnp.zeros((1,) * rank)
        for key, reads in self.dependencies[bool(rows)].items():
            if name in reads:
                pairs = {(theirs + 2, own + 2) for own, theirs in reads[name] if own + 2 < rank}
                signal += _align_axes(terms[key], frozenset({(0, 0), (1, 1), *pairs}), rank)
        return signal

    def _centred(self, signal: jax.Array) -> jax.Array:
        """Each particle's signal, minus the mean signal of the other particles."""
        return (signal - signal.mean(axis=0)) * (self.particles / (self.particles - 1))

    def diagnose(
        self, free: Params, noise: Noise, rows: Rows, kept: Values | None = None
    ) -> str | None:
        for draw in zip(*super().noise_shape(rows).split(noise, self.particles), strict=True):
            for case in itertools.product(*self.summed.values()):
                if cause := super().diagnose(free, draw, rows, self._states(case, rows)):
                    return cause
        return None


def _has_same_states(distribution: Distribution) -> bool:
    """Whether every entry ranges over the same, fixed integers."""
    support = distribution.support
    if distribution.event_shape or not isinstance(support, constraints.IntegerInterval):
        return False
    return all(is_concrete(bound) and np.min(bound) == np.max(bound) for bound in support.bounds)


def _align_axes(array: AnyArray, pairs: Pairs, rank: int) -> jax.Array:
    """Move each axis `a` of the `pairs` (a, b) to place `b` among `rank`, and sum over the rest."""
    sources = {b: a for a, b in pairs}
    kept = jnp.einsum(array, list(range(jnp.ndim(array))), [sources[b] for b in sorted(sources)])
    return jnp.expand_dims(kept, [axis for axis in range(rank) if axis not in sources])
