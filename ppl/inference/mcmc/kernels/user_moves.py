"""A user's proposal, and its Hastings correction to the Metropolis ratio.

A point mass in a proposal is a deterministic map. The move is then valid only if the reverse
proposal can undo it, and the ratio is multiplied by the map's Jacobian (Green, 1995).
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from ppl.distributions import Censored, Delta, Distribution, Mixture, ZeroInflated
from ppl.distributions.arrays import append_axes
from ppl.distributions.base import Independent
from ppl.distributions.nesting import parts_of
from ppl.effects.recording import Trace, total
from ppl.errors import ModelError
from ppl.inference.mcmc.kernels.base import Proposal
from ppl.inference.mcmc.kernels.randomness import TracedMove
from ppl.runtime.batching import map_rows_on_host
from ppl.runtime.randomness import key_for_name
from ppl.runtime.user_code.source import at
from ppl.tracing.checks.sites import unknown_name
from ppl.tracing.checks.translation import translated_errors
from ppl.tracing.frozen.freezing import freeze
from ppl.tracing.problem import Problem, Values
from ppl.tracing.unconstrained import Space

_PROBES, _KEYS = (0.3, 1.0, -1.0, 2.5, -2.5), 16  # the test points and keys for reversibility


class UserMove:
    """Wraps `proposal`, which maps all latents' values to a distribution for each of `names`."""

    def __init__(self, problem: Problem, proposal: Proposal, names: Sequence[str]) -> None:
        self.problem, self.proposal, self.names = problem, freeze(proposal), names
        self._check_randomness()
        self._require_reversible()

    def propose(self, key: Array, old: Values) -> tuple[dict[str, Array], Array]:
        """Return proposed values, and the log Hastings correction."""
        forward = self._distributions(old)
        new = self._draw(forward, key, old)
        backward, returns = self._reverse(forward, old, new)
        log_reverse = total({name: backward[name].log_prob(old[name]) for name in self.names})
        log_forward = total({name: forward[name].log_prob(new[name]) for name in self.names})
        if not returns:
            return new, log_reverse - log_forward
        correction = log_reverse - log_forward + self._log_jacobian(forward, key, old, new)
        return new, jnp.where(jnp.stack(list(returns.values())).all(), correction, -jnp.inf)

    def _draw(
        self, proposed: Mapping[str, Distribution], key: Array, old: Values
    ) -> dict[str, Array]:
        return {k: x.sample(key_for_name(key, k)).astype(old[k].dtype) for k, x in proposed.items()}

    def _with_atoms(self, proposed: Mapping[str, Distribution]) -> list[str]:
        """The continuous latents whose proposals have point masses."""
        kinds = (Delta, Censored, ZeroInflated)
        continuous = (name for name in self.names if not self.problem.sites[name].discrete)
        return [name for name in continuous if any(parts_of(proposed[name], x) for x in kinds)]

    def _reverse(
        self, forward: Mapping[str, Distribution], old: Values, new: Values
    ) -> tuple[dict[str, Distribution], dict[str, Array]]:
        """The reverse proposal, and for each site with point masses whether it can undo the move.

        A move to a point mass must be undone by a move to a point mass, since the ratio of a
        probability mass to a density is undefined.
        """
        backward, returns = self._distributions({**old, **new}), {}
        for name in self._with_atoms(forward):
            backward[name] = _rounded_to(backward[name], old[name], abs(new[name] - old[name]))
            atoms = _at_atoms(forward[name], new[name]), _at_atoms(backward[name], old[name])
            returns[name] = (atoms[0] == atoms[1]).all()
        return backward, returns

    def _log_jacobian(
        self, forward: Mapping[str, Distribution], key: Array, old: Values, new: Values
    ) -> Array | float:
        """The log Jacobian determinant of the map on the elements that moved to point masses."""
        names = [k for k in self._with_atoms(forward) if not _stays(forward[k], old[k])]
        if not names:
            return 0.0
        # A simplex or a constrained matrix has fewer degrees of freedom than entries, so its
        # Jacobian is taken in unconstrained coordinates.
        sites = [self.problem.sites[name] for name in names]
        manifold = Space(self.problem, [x.name for x in sites if x.unconstrained_shape != x.shape])

        def coordinates(values: Values) -> dict[str, Array]:
            own = {name: values[name] for name in manifold.shapes}
            free = manifold.inverted(np.zeros(manifold.dimension), own, values) if own else {}
            return {name: values[name] for name in names} | free

        def run_at(free: Values, values: Values) -> Trace:
            others = {name: x for name, x in values.items() if name not in manifold.shapes}
            return self.problem.trace(others, unconstrained={k: free[k] for k in manifold.shapes})

        def mapped(flat: Array) -> Array:
            values = {**old, **(free := unravel(flat))}
            if manifold.shapes:
                run = run_at(free, values)
                values |= {name: run[name].value for name in manifold.shapes}
            proposed = self._distributions(values)
            moved = self._draw({name: proposed[name] for name in names}, key, values)
            return ravel_pytree(coordinates({**old, **new, **moved}))[0]

        start, unravel = ravel_pytree(coordinates(old))
        atoms = {name: _at_atoms(forward[name], new[name]) for name in names}
        volume = 0.0
        if manifold.shapes:
            # Rows that moved at random keep their old values here, so they add nothing to the
            # Jacobian.
            ends = {**old, **new} | {
                k: jnp.where(atoms[k], new[k], old[k]) for k in manifold.shapes
            }
            before, after = (manifold.log_jacobian(run_at(coordinates(x), x)) for x in (old, ends))
            volume = after - before
        for name, shape in manifold.shapes.items():
            rows = atoms[name].reshape(*shape[:-1], -1).all(-1, keepdims=True)
            atoms[name] = jnp.broadcast_to(rows, shape)
        is_mapped = ravel_pytree(atoms)[0]
        matrix = jnp.where(
            is_mapped[:, None] & is_mapped, jax.jacfwd(mapped)(start), np.eye(len(start))
        )
        return jnp.linalg.slogdet(matrix)[1] + volume

    def _check_randomness(self) -> None:
        def draw(key: Array, old: Values) -> Values:
            return self._draw(self._distributions(old), key, old)

        move = TracedMove(draw, np.zeros(2, np.uint32), self.problem.probe_values(_PROBES[0]))
        move.require_fresh_numbers(
            f"The proposal for {tuple(self.names)}",
            "Draw nothing in it: return distributions, and ppl draws from them. To choose among "
            "moves at random, return a dist.Mixture.",
        )

    def _require_reversible(self) -> None:
        """Refuse a deterministic move that is not reversible at any of many test points."""
        points = [self.problem.probe_values(position) for position in _PROBES[:1]]
        found: list[str] = []
        jax.eval_shape(
            lambda values: found.extend(self._with_atoms(self._distributions(values))), points[0]
        )
        if not found:
            return

        def returns(old: Values, words: Array) -> dict[str, Array]:
            forward = self._distributions(old)
            return self._reverse(forward, old, self._draw(forward, words, old))[1]

        points += [self.problem.probe_values(position) for position in _PROBES[1:]]
        starts = jax.tree.map(lambda *x: np.repeat(x, _KEYS, 0), *points)
        words = np.random.default_rng(0).integers(
            2**32, size=(len(points) * _KEYS, 2), dtype=np.uint32
        )
        for name, is_undone in map_rows_on_host(returns, starts, words).items():
            if not is_undone.any():
                raise ModelError(
                    f"The proposal moves {name!r} to a point from which it never proposes the way "
                    "back, so no move could be accepted. A deterministic map must undo itself, as "
                    "x -> 1 / x does, or be in a dist.Mixture with its inverse."
                    + at(self.problem.sites[name].line)
                )

    def _distributions(self, values: Values) -> dict[str, Distribution]:
        """Call the user's proposal, and check that it suits the latents."""
        with translated_errors():
            given = self.proposal(dict(values))
        if not isinstance(given, Mapping):
            raise ModelError(f"The proposal must return {{name: distribution}}, not {given!r:.80}.")
        for name in given:
            if name not in values:
                raise unknown_name(name, "The proposal", values, "latent")
        checked = {}
        for name in self.names:
            site, distribution = self.problem.sites[name], given.get(name)
            if not isinstance(distribution, Distribution):
                raise ModelError(
                    f"The proposal must give a distribution for every latent, but for {name!r} "
                    f"gives {distribution!r:.60}."
                )
            if site.discrete and not distribution._effective_support.is_discrete:
                raise ModelError(f"{name!r} is discrete, so its proposal must be discrete too.")
            if not site.discrete and distribution.support.is_discrete:
                raise ModelError(f"{name!r} is continuous, so its proposal must be continuous too.")
            try:
                checked[name] = distribution.expand(
                    site.shape[: len(site.shape) - distribution.event_dim]
                )
            except ModelError:
                checked[name] = distribution
            if checked[name].shape() != site.shape:
                raise ModelError(
                    f"The proposal for {name!r} has shape {distribution.shape()}, but the site has "
                    f"shape {site.shape}."
                )
        return checked


def _stays(proposal: Distribution, value: Array) -> bool:
    """Whether a proposal is `Delta(value)` for that same array object, so that nothing moves."""
    while isinstance(proposal, Independent):
        proposal = proposal.base
    return isinstance(proposal, Delta) and proposal.v is value


def _at_atoms(proposal: Distribution, value: Array) -> Array:
    """For each entry of a value, whether it lies at a point mass of the proposal."""
    if isinstance(proposal, Independent):
        return _at_atoms(proposal.base, value)
    is_atom = proposal._is_atom(value) & (proposal.log_prob(value) > -jnp.inf)
    return jnp.broadcast_to(append_axes(is_atom, proposal.event_dim), value.shape)


def _rounded_to(proposal: Distribution, value: Array, step: Array) -> Distribution:
    """Move each point mass of the proposal to `value`, if they differ only by rounding."""
    if isinstance(proposal, Delta):
        eps = jnp.finfo(value.dtype).eps
        is_near = abs(proposal.v - value) <= 64 * eps * abs(value) + eps**0.5 * step
        return proposal._replace(v=jnp.where(is_near, value, proposal.v), _ranks=())
    if isinstance(proposal, Independent):
        return proposal._replace(base=_rounded_to(proposal.base, value, step))
    if not parts_of(proposal, Delta):
        return proposal
    if not isinstance(proposal, Mixture):
        raise ModelError(
            f"The proposal has a dist.Delta inside a {type(proposal).__name__}, whose Jacobian is "
            "unknown. Apply the map yourself, and give its result to dist.Delta."
        )
    if isinstance(proposal.components, tuple):
        return proposal._replace(
            components=tuple(_rounded_to(x, value, step) for x in proposal.components)
        )
    widened = (jnp.expand_dims(x, -1 - proposal.event_dim) for x in (value, step))
    return proposal._replace(components=_rounded_to(proposal.components, *widened))
