"""Updates that the user writes: a conditional, or a proposal."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.effects.recording import total
from ppl.effects.stack import isolated
from ppl.errors import ModelError
from ppl.inference.mcmc.gibbs.settings import Conditional
from ppl.inference.mcmc.gibbs.updates import Controls, Joint, Move, Tunings, Update, floored
from ppl.inference.mcmc.kernels.base import Proposal
from ppl.inference.mcmc.kernels.randomness import TracedMove
from ppl.inference.mcmc.kernels.user_moves import UserMove
from ppl.runtime.light_keys import light_key
from ppl.runtime.program import Program, stage
from ppl.tracing.checks.translation import translated_errors
from ppl.tracing.frozen.freezing import freeze
from ppl.tracing.problem import Values
from ppl.tracing.unknowns import blank_latents


def _standard_key(key: Array) -> Array:
    """Derive a threefry key, since some of JAX's samplers accept no other kind."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), np.uint32), impl="threefry2x32")


class CustomConditional(Update):
    """A draw from a conditional that the user wrote."""

    method, is_custom = "your conditional", True

    def __init__(self, joint: Joint, names: Sequence[str], conditional: Conditional) -> None:
        self.joint, self.names, self.conditional = joint, tuple(names), freeze(conditional)
        what = f"The conditional of {self.names}"
        fix = "Draw with jax.random, from the key that is its first argument."
        move = TracedMove(
            lambda words, values: self._draw(light_key(words), values),
            np.zeros(2, np.uint32),
            blank_latents(joint.problem),
        )
        move.require_fresh_numbers(what, fix)
        move.require_random(what, fix)

    def move(self, key: Array, values: Values, tuning: Tunings, controls: Controls) -> Move:
        arrays = self._draw(key, values)
        terms = self.joint.checked_terms({**values, **arrays})
        return Move(arrays, is_valid=jnp.isfinite(total({name: terms[name] for name in arrays})))

    def _draw(self, key: Array, values: Values) -> dict[str, Array]:
        """Call the user's conditional, and check that its result suits the latents."""
        problem = self.joint.problem
        with isolated(), translated_errors():
            drawn = self.conditional(_standard_key(key), dict(values), dict(problem.data.arguments))
        if not isinstance(drawn, Mapping) or set(drawn) != set(self.names):
            found = list(drawn) if isinstance(drawn, Mapping) else drawn
            raise ModelError(
                f"The conditional of {self.names} must return {{name: value}} for just these "
                f"sites, but gives {found!r:.80}."
            )
        arrays = {name: jnp.asarray(drawn[name]) for name in self.names}
        for name, array in arrays.items():
            site = problem.sites[name]
            if array.shape != site.shape:
                raise ModelError(
                    f"The conditional gives {name!r} the shape {array.shape}, but the site has "
                    f"shape {site.shape}."
                )
            if site.discrete and array.dtype.kind == "f":
                raise ModelError(
                    f"{name!r} is discrete, but its conditional gives {array.dtype}. Return "
                    "integers, as .astype(int) does."
                )
        return arrays


class CustomProposal(Update):
    """A Metropolis-Hastings step with a proposal that the user wrote."""

    method, is_custom = "Metropolis-Hastings with your proposal", True

    def __init__(self, joint: Joint, names: Sequence[str], proposal: Proposal) -> None:
        self.joint, self.names = joint, tuple(names)
        self._move = UserMove(joint.problem, proposal, self.names)

    def move(self, key: Array, values: Values, tuning: Tunings, controls: Controls) -> Move:
        key, test_key = jax.random.split(key)
        new, log_ratio = self._move.propose(_standard_key(key), values)
        before, after = (
            self.joint.checked_terms(values),
            self.joint.checked_terms({**values, **new}),
        )
        changes = {site: floored(after[site]) - floored(before[site]) for site in before}
        log_ratio += self.joint.log_conditional(self.names, changes)
        is_accepted = jnp.log1p(-jax.random.uniform(test_key)) < log_ratio
        return Move({name: jnp.where(is_accepted, new[name], values[name]) for name in new})


def custom_programs(updates: Sequence[Update]) -> list[Program]:
    """The traced program of each update that the user wrote."""

    def program(update: CustomConditional | CustomProposal) -> Program:
        def move(key: Array, values: Values) -> Values:
            return update.move(key, values, {}, Controls()).values

        return stage(move, jax.random.key(0), blank_latents(update.joint.problem))

    return [program(x) for x in updates if isinstance(x, CustomConditional | CustomProposal)]
