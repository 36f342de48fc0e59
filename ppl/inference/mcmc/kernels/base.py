"""`Kernel`, the base class of every MCMC kernel, whether it is ours or a user's."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypedDict, TypeVar

import jax
from jax import Array

from ppl.errors import ModelError
from ppl.inference.core.target import Target
from ppl.inference.mcmc.kernels.transition import Density, Info, Noise, Point, State, Tuning
from ppl.inference.mcmc.values import ValueTarget
from ppl.results.fit import Fit
from ppl.tracing.problem import Problem, Values

Proposal = Callable[[Values], Mapping[str, object]]


class Sizes(TypedDict):
    """The arguments of `mcmc.fit` that set the length of a run."""

    draws: int
    warmup: int | None
    chains: int
    thin: int


class Options(NamedTuple):
    """The arguments of `mcmc.fit`, apart from the model, the data and the kernel."""

    sizes: Sizes
    rewrite: bool
    seed: int | None
    progress: bool | None
    init: Values | None
    checkpoint: str | os.PathLike[str] | None
    devices: "Sequence[jax.Device] | None"


class Kernel:
    """A Markov transition that leaves the posterior invariant. Subclass it and define `step`.

    A kernel sees one flat vector of unconstrained numbers, with the finite latents summed out.
    Warm-up whitens that vector, so the posterior has roughly unit covariance, though its mean need
    not be zero. `mcmc.fit` supplies the starts, the adaptation, the checkpoints and the
    diagnostics. The methods are traced by JAX, so they must be pure functions on arrays.

    Attributes:
        uses_gradients: Whether `step` reads `Point.gradient`. True by default.
        target_accept: The mean of `Info.acceptance` for which warm-up tunes `Tuning.step_size`.
            By default it is None, and the step size is not tuned.

    >>> import ppl
    >>> from ppl import distributions as dist
    >>> from ppl.inference import mcmc
    >>> class Walk(mcmc.Kernel):
    ...     uses_gradients, target_accept = False, 0.4
    ...     def step(self, noise, state, density, tuning):
    ...         proposal = density(state.position + tuning.step_size * noise.normal)
    ...         return mcmc.accept_or_reject(noise.uniform(0), state, proposal)
    >>> fit = mcmc.fit(lambda: ppl.sample("p", dist.Beta(70, 30)), kernel=Walk(), seed=0)
    >>> print(fit.mean("p").round(2))
    0.7
    """

    uses_gradients: bool = True
    target_accept: float | None = None

    def init(self, key: Array, point: Point, density: Density) -> State:
        """Return the state of a chain that starts at `point`.

        It is called again whenever ppl moves the chain or changes its coordinates, so draw any
        auxiliary variable, such as a momentum, from its stationary distribution.

        Args:
            key: A key for `jax.random`.
            point: The position, with its log density and gradient.
            density: Evaluates any other position.

        Returns:
            `point` itself, or a named tuple of arrays that holds it in a field `point`.
        """
        return point

    def step(
        self, noise: Noise, state: State, density: Density, tuning: Tuning
    ) -> tuple[State, Info]:
        """Make one transition.

        Args:
            noise: The random numbers of this transition.
            state: What `init` or the last `step` returned. By default it is a `Point`.
            density: Maps a position to its `Point`.
            tuning: The step size that warm-up has chosen.

        Returns:
            The next state, and how the transition went.
        """
        raise ModelError(
            f"The kernel {self._name} does not define step(self, noise, state, density, tuning), "
            "which must return the next state and an mcmc.Info. See help(mcmc.Kernel)."
        )

    def acceptance_goal(self, dimension: int) -> float | None:
        """Return `target_accept`. Override it if the best acceptance depends on the dimension."""
        return self.target_accept

    # The rest are hooks through which the engine learns what is special about a kernel of ours.

    _is_whitened = True  # If not, the kernel sees the target's own coordinates, and is not tuned.
    _starts_at_modes = True  # Whether a chain that has a warm-up may begin at the mode it reached.
    _suits_blocks = True  # Whether Gibbs can use the kernel for some latents given the others.
    _first_trajectory_length = 0.0  # If positive, warm-up learns `Tuning.trajectory_steps`.
    _memory_size = 0  # How many numbers a chain carries beside its point.

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def _is_built_in(self) -> bool:
        """Whether `built_in` vouches for this very class. Its subclasses do not inherit that."""
        return type(self) in _BUILT_IN

    @property
    def _allows_rewrites(self) -> bool:
        return self.uses_gradients

    @property
    def _proposal(self) -> Proposal | None:
        """The user's proposal for the latents' own values, if the kernel has one."""
        return None

    def _own_engine(self) -> Callable[[Problem, Options], Fit] | None:
        """The function that makes the whole fit, for a kernel that does not move a flat vector."""
        return None

    def _target(self, problem: Problem) -> Target | ValueTarget:
        """The density that the chains sample, before any rewrites."""
        return Target(problem)

    def _staged(self, target: Target | ValueTarget) -> "Kernel | None":
        """The kernel as a pytree that can be compiled, or None if it must be checked first."""
        return self if self._is_built_in else None

    def _settings(self) -> Mapping[str, object]:
        """What tells a staged kernel from another in a checkpoint."""
        return vars(self)

    def _advance(
        self, noise: Noise, point: Point, memory: Array, density: Density, tuning: Tuning
    ) -> tuple[Point, Array, Info]:
        """`step`, with the rest of the state packed into `memory`, which is zero at a start."""
        point, info = self.step(noise, point, density, tuning)
        return point, memory, info


_BUILT_IN: set[type[Kernel]] = set()
_KernelType = TypeVar("_KernelType", bound=type[Kernel])


def built_in(cls: _KernelType) -> _KernelType:
    """Vouch for a kernel, so that the engine takes three shortcuts that save compilation.

    A step of size zero from a log density of -inf must return the density at the same position.
    The kernel must not depend on where the origin lies. And its operations must all be such that
    XLA can fuse its loop into one native function.
    """
    _BUILT_IN.add(cls)
    return cls
