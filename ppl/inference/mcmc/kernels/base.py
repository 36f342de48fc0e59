"""`Kernel`, the base class of every MCMC kernel, whether it is ours or a user's."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TypeVar

from jax import Array

from ppl.errors import ModelError
from ppl.inference.core.target import Target
from ppl.inference.mcmc.adaptation.base import Adaptation, WindowAdaptation
from ppl.inference.mcmc.base import Options, Plan
from ppl.inference.mcmc.kernels.checked import CheckedKernel
from ppl.inference.mcmc.kernels.staged import BuiltInKernel, StagedKernel
from ppl.inference.mcmc.kernels.transition import Density, Info, Noise, Point, State, Tuning
from ppl.inference.mcmc.run import plan_chains
from ppl.tracing.problem import Problem, Values

Proposal = Callable[[Values], Mapping[str, object]]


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

        Raises:
            ModelError: If the subclass does not define this method.
        """
        raise ModelError(
            f"The kernel {type(self).__name__} does not define step(self, noise, state, density, "
            "tuning), which must return the next state and an mcmc.Info. See help(mcmc.Kernel)."
        )

    def adaptation(self, dimension: int) -> Adaptation:
        """Say what warm-up adapts. By default it is `WindowAdaptation(self.target_accept)`.

        Args:
            dimension: The length of the position.

        Returns:
            A `WindowAdaptation`, a `ChEESAdaptation` or a `NoAdaptation`.
        """
        return WindowAdaptation(self.target_accept)

    # Four private hooks remain, for kernels that are more than a step on the usual flat vector.

    _suits_blocks = True  # Whether `Gibbs` can use the kernel for some latents given the others.

    @property
    def _proposal(self) -> Proposal | None:
        """A proposal for the latents' own values, which `Gibbs` then uses in place of `step`."""
        return None

    def _refined(self) -> "Kernel | None":
        """A built-in kernel's variant that adapts its steps within a trajectory, if it has one."""
        return None

    def _plan(self, problem: Problem, options: Options) -> AbstractContextManager[Plan]:
        """Plan the kernel's run. The driver runs it within the block, which sets its devices."""
        stage, name = functools.partial(stage_kernel, self), type(self).__name__
        may_rewrite = bool(self.uses_gradients)
        return plan_chains(Target(problem), stage, options, method=name, may_rewrite=may_rewrite)


def stage_kernel(kernel: Kernel, dimension: int) -> StagedKernel:
    """Prepare a kernel to be compiled. Unless it is `built_in`, what it returns is checked."""
    name = type(kernel).__name__
    if type(kernel) in _BUILT_IN:
        return BuiltInKernel(kernel, name, kernel.uses_gradients, kernel.adaptation(dimension))
    return CheckedKernel(kernel, name, dimension)


_BUILT_IN: set[type[Kernel]] = set()
_KernelType = TypeVar("_KernelType", bound=type[Kernel])


def built_in(cls: _KernelType) -> _KernelType:
    """Vouch for a kernel, though not its subclasses, to allow shortcuts that save compilation.

    A step of size zero from a log density of -inf must return the density at the same position.
    The kernel must not depend on where the origin lies, and its state must be just its point. And
    XLA must be able to fuse its loop into one native function.
    """
    _BUILT_IN.add(cls)
    return cls
