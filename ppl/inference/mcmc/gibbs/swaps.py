"""A Metropolis move between the labellings of a mixture whose priors tell its components apart.

Each labelling is then a mode with a mass of its own, and no other update passes between them.
"""

import jax
import jax.numpy as jnp
from jax import Array

from ppl.effects.recording import total
from ppl.inference.mcmc.gibbs.updates import Joint
from ppl.inference.mixtures.components import Components
from ppl.inference.mixtures.relabelling import permuted
from ppl.tracing.problem import Values


def swap_labels(
    joint: Joint, components: Components, key: Array, values: Values
) -> tuple[Values, Array]:
    """Propose another labelling. Returns it, and whether it is accepted."""
    count = components.count
    draws = jax.random.uniform(key, (count + 2,))
    shuffled = jnp.argsort(draws[:count])
    # A swap of two suits components that are unlike, and a shuffle those that are nearly alike.
    pair = jnp.arange(count).at[shuffled[:2]].set(shuffled[1::-1])
    moved = permuted(components, values, jnp.where(draws[count] < 0.5, pair, shuffled))
    before, after = joint.checked_terms(values), joint.checked_terms(moved)
    gain = total({name: after[name] - before[name] for name in before})
    return moved, jnp.log1p(-draws[count + 1]) < gain
