"""A Metropolis move between the labellings of a mixture whose priors tell its components apart.

Each labelling is then a mode with a mass of its own, and no other update passes between them.
"""

import jax
import jax.numpy as jnp
from jax import Array

from ppl.effects.recording import total
from ppl.inference.mcmc.gibbs.updates import Controls, Joint, Update
from ppl.inference.mixtures.components import Components
from ppl.inference.mixtures.relabelling import permuted
from ppl.tracing.problem import Values


def swap_labels(
    joint: Joint, components: Components, last: Update, key: Array, values: Values
) -> tuple[Values, Array]:
    """Propose another labelling before the `last` update. Returns it, and whether to accept it."""
    count = components.count
    draws = jax.random.uniform(key, (count + 2,))
    shuffled = jnp.argsort(draws[:count])
    # A swap of two suits dissimilar components, and a full shuffle suits nearly identical ones.
    pair = jnp.arange(count).at[shuffled[:2]].set(shuffled[1::-1])
    moved = permuted(components, values, jnp.where(draws[count] < 0.5, pair, shuffled))
    before, after = joint.checked_terms(values), joint.checked_terms(moved)
    if last.is_exact_block:
        # Its sites are drawn afresh next, so they are summed out. A chain that must begin in a
        # known state could otherwise never be relabelled.
        old, new = (last.move(key, x, {}, Controls()).log_density for x in (values, moved))
        assert old is not None and new is not None
        sites = joint.problem.latents.items()
        priors = total({name: after[name] for name, site in sites if not site.discrete})
        log_ratio = jnp.where(jnp.isfinite(priors), new - old, -jnp.inf)
    else:
        log_ratio = total({name: after[name] - before[name] for name in before})
    return moved, jnp.log1p(-draws[count + 1]) < log_ratio
