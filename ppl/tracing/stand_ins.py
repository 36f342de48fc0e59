"""Substitute densities for simulators, for traces that only analyse a model's structure.

A simulator has no density. These handlers replace it by a normal distribution whose mean depends on
the same things as the simulator does. The resulting numbers mean nothing.
"""

import jax.numpy as jnp
import numpy as np

from ppl.distributions import Normal, Simulator
from ppl.distributions.arrays import as_float
from ppl.distributions.nesting import parts_of
from ppl.distributions.simulator import inputs_of, is_simulated
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward


class InputStandIn(Handler):
    """Makes a simulator's term depend on the simulator's inputs, without running it."""

    def centre(self, request: Site) -> jnp.ndarray:
        inputs = [x for part in parts_of(request.distribution, Simulator) for x in inputs_of(part)]
        flat = jnp.concatenate([jnp.zeros(1), *(jnp.ravel(as_float(x)) for x in inputs)])
        return jnp.nansum(flat * (2 + np.cos(np.arange(len(flat)))))

    def handle(self, request: Site, forward: Forward) -> Site:
        if is_simulated(simulated := request.distribution):
            normal = Normal(self.centre(request), 1).expand(simulated.shape())
            request = request.replace(distribution=normal.independent(simulated.event_dim))
        return forward(request)


class DrawStandIn(InputStandIn):
    """Makes a simulator's term depend on one of its draws.

    This runs the simulator, and so also captures any latents that its function closes over.
    """

    def centre(self, request: Site) -> jnp.ndarray:
        return request.distribution.sample(np.zeros(2, np.uint32))
