"""The kernels that ppl provides, apart from Gibbs sampling."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from ppl.errors import ModelError
from ppl.inference.core.sharding import require_one_process
from ppl.inference.mcmc.adaptation.base import Adaptation, WindowAdaptation
from ppl.inference.mcmc.adaptation.chees import ChEESAdaptation
from ppl.inference.mcmc.base import Options, Plan
from ppl.inference.mcmc.kernels.base import Kernel, Proposal, built_in
from ppl.inference.mcmc.kernels.hmc import hmc_transition
from ppl.inference.mcmc.kernels.nuts import nuts_transition
from ppl.inference.mcmc.kernels.proposals import stage_proposal
from ppl.inference.mcmc.kernels.transition import (
    Density,
    Info,
    Noise,
    Point,
    Tuning,
    accept_or_reject,
)
from ppl.inference.mcmc.run import plan_chains
from ppl.inference.mcmc.values import ValueTarget
from ppl.runtime.limits import require_count
from ppl.tracing.problem import Problem

_DEEPEST = 20
_MOST_LEAPFROGS = 1024


def _require_probability(value: object) -> None:
    if not (isinstance(value, float) and 0 < value < 1):
        raise ModelError(f"target_accept must be between 0 and 1, but is {value!r}.")


@built_in
@dataclass(frozen=True, kw_only=True)
class NUTS(Kernel):
    """The No-U-Turn sampler, which is the default kernel.

    Args:
        target_accept: The mean acceptance probability for which warm-up tunes the step size.
            If it sees divergences, warm-up shortens the step further, or lets each trajectory halve
            its steps where they are too long.
        max_tree_depth: How often a trajectory may double in length, at most 20.

    Raises:
        ModelError: If an argument is out of range.

    >>> NUTS(target_accept=0.95)
    NUTS(target_accept=0.95, max_tree_depth=10)
    """

    target_accept: float = 0.8
    max_tree_depth: int = 10

    _refines = False

    def __post_init__(self) -> None:
        _require_probability(self.target_accept)
        if require_count("max_tree_depth", self.max_tree_depth) > _DEEPEST:
            raise ModelError(f"max_tree_depth is {self.max_tree_depth}, but at most {_DEEPEST}.")

    def step(
        self, noise: Noise, state: Point, density: Density, tuning: Tuning
    ) -> tuple[Point, Info]:
        step, deepest = tuning.step_size, self.max_tree_depth
        limit = jnp.minimum(tuning.max_depth, deepest)
        return nuts_transition(density, state, step, noise, limit, deepest, self._refines)

    def _refined(self) -> Kernel:
        return _RefinedNUTS(target_accept=self.target_accept, max_tree_depth=self.max_tree_depth)


@built_in
class _RefinedNUTS(NUTS):
    """NUTS that halves its steps where they are too long. Warm-up turns to it if need be."""

    _refines = True


@built_in
@dataclass(frozen=True, kw_only=True)
class HMC(Kernel):
    """Hamiltonian Monte Carlo.

    Args:
        num_steps: The number of leapfrog steps in a trajectory. By default a trajectory's length
            is random, up to half a period of the whitened posterior.
        target_accept: The mean acceptance probability for which warm-up tunes the step size.

    Raises:
        ModelError: If an argument is out of range.

    >>> HMC(num_steps=8)
    HMC(num_steps=8, target_accept=0.8)
    """

    num_steps: int | None = None
    target_accept: float = 0.8

    def __post_init__(self) -> None:
        _require_probability(self.target_accept)
        if self.num_steps is not None:
            require_count("num_steps", self.num_steps)

    def step(
        self, noise: Noise, state: Point, density: Density, tuning: Tuning
    ) -> tuple[Point, Info]:
        # Either way the length varies, because a fixed one can come back to where it began.
        step = tuning.step_size
        if self.num_steps is None:
            count = jnp.fmin(jnp.ceil(np.pi * noise.uniform(1) / step), _MOST_LEAPFROGS)
        else:
            count, step = jnp.asarray(self.num_steps), step * (0.7 + 0.6 * noise.uniform(1))
        count = jnp.clip(count.astype(np.int32), 1, (1 << tuning.max_depth) - 1)
        return hmc_transition(density, state, step, noise, count)


@built_in
@dataclass(frozen=True, kw_only=True)
class ChEES(Kernel):
    """HMC whose chains all take equally many steps, so that none waits for another on a GPU.

    Warm-up learns the length of the trajectories across the chains. Give it many: `chains=256`.

    Args:
        target_accept: The mean acceptance probability for which warm-up tunes the step size.

    Raises:
        ModelError: If `target_accept` is not between 0 and 1.

    >>> ChEES()
    ChEES(target_accept=0.75)
    """

    target_accept: float = 0.75

    _suits_blocks = False

    def __post_init__(self) -> None:
        _require_probability(self.target_accept)

    def step(
        self, noise: Noise, state: Point, density: Density, tuning: Tuning
    ) -> tuple[Point, Info]:
        # Multiples of the golden ratio spread the number of steps evenly over its range.
        number, longest = tuning.iteration.astype(np.uint32), tuning.trajectory_steps
        share = (number * np.uint32(0x9E3779B9)).astype(longest.dtype) * 2.0**-32
        count = jnp.ceil(share * longest)
        count = jnp.clip(count, 1, jnp.minimum((1 << tuning.max_depth) - 1, _MOST_LEAPFROGS))
        # With one or two steps, only their size can keep a trajectory from closing on itself.
        step = tuning.step_size * (0.8 + 0.4 * noise.uniform(1))
        return hmc_transition(density, state, step, noise, count.astype(np.int32))

    def adaptation(self, dimension: int) -> Adaptation:
        return ChEESAdaptation(self.target_accept)


@built_in
@dataclass(frozen=True)
class MetropolisHastings(Kernel):
    """Metropolis-Hastings. By default it is a random walk that learns the posterior's covariance.

    Args:
        proposal: Takes the latents' current values, and returns `{name: distribution}` for each of
            them. It may be asymmetric, and may propose discrete values.

    Raises:
        ModelError: If `proposal` is not a function.

    >>> from ppl import distributions as dist
    >>> kernel = MetropolisHastings(lambda values: {"x": dist.Normal(values["x"], 0.5)})
    """

    proposal: Proposal | None = None

    uses_gradients = False

    def __post_init__(self) -> None:
        if self.proposal is not None and not callable(self.proposal):
            raise ModelError(
                "proposal must be a function from the current values to {name: distribution}, "
                f"but is {self.proposal!r:.80}."
            )

    def step(
        self, noise: Noise, state: Point, density: Density, tuning: Tuning
    ) -> tuple[Point, Info]:
        """The random walk. A user's proposal is staged as a kernel of its own."""
        proposal = density(state.position + tuning.step_size * noise.normal)
        return accept_or_reject(noise.uniform(0), state, proposal)

    def adaptation(self, dimension: int) -> Adaptation:
        return WindowAdaptation(0.234 + 0.2 / dimension)  # Gelman, Roberts & Gilks (1996)

    @property
    def _proposal(self) -> Proposal | None:
        return self.proposal

    def _plan(self, problem: Problem, options: Options) -> AbstractContextManager[Plan]:
        if (proposal := self.proposal) is None:
            return super()._plan(problem, options)
        require_one_process("A proposal of your own", "Use the default one, or NUTS.")
        target, name = ValueTarget(problem), type(self).__name__
        return plan_chains(target, lambda _: stage_proposal(target, proposal), options, method=name)
