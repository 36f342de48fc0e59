"""`StagedKernel`, the form in which the compiled sampler runs any kernel of a flat vector."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import jax
from jax import Array

from ppl.inference.mcmc.adaptation.base import Adaptation
from ppl.inference.mcmc.kernels.transition import Density, Info, Noise, Point, State, Tuning


class KernelMethods(Protocol):
    """The part of `mcmc.Kernel` that a staged kernel calls."""

    @property
    def uses_gradients(self) -> bool: ...

    def init(self, key: Array, point: Point, density: Density) -> State: ...

    def step(
        self, noise: Noise, state: State, density: Density, tuning: Tuning
    ) -> tuple[State, Info]: ...

    def adaptation(self, dimension: int) -> Adaptation: ...

    def _refined(self) -> "KernelMethods | None": ...


class StagedKernel(abc.ABC):
    """A kernel for a known dimension. It is a pytree, and equal ones share a compilation.

    Attributes:
        name: What messages call it.
        uses_gradients: Whether the density must give gradients.
        adaptation: How warm-up adapts it.
        auxiliary_size: How many numbers a chain carries beside its point.
        is_built_in: Whether it meets the conditions of `built_in`, which allow shortcuts.
        fix_for_stale_state: The advice if its state holds the log density of another position.
    """

    name: str
    uses_gradients: bool
    adaptation: Adaptation
    auxiliary_size: int = 0
    is_built_in: bool = False
    fix_for_stale_state = (
        "Return the whole Point that density(position) gives, and do not change one of its fields "
        "alone, as state._replace(position=...) does."
    )

    @property
    def returns_gradients(self) -> bool:
        """Whether the point that it returns should hold the gradient at its position."""
        return self.uses_gradients

    @abc.abstractmethod
    def advance(
        self, noise: Noise, point: Point, auxiliary: Array, density: Density, tuning: Tuning
    ) -> tuple[Point, Array, Info]:
        """Make one transition. `auxiliary` is the rest of the state, and is zero at a start."""

    def refined(self) -> "StagedKernel | None":
        """Its variant that adapts the steps within a trajectory, if it has one."""
        return None

    def settings(self) -> Mapping[str, object]:
        """What tells it from another kernel in a checkpoint."""
        return vars(self)


@jax.tree_util.register_static
@dataclass(frozen=True)
class BuiltInKernel(StagedKernel):
    """One of ppl's kernels, which needs no checks and has no state beside its point."""

    kernel: KernelMethods
    name: str
    uses_gradients: bool
    adaptation: Adaptation

    is_built_in = True

    def advance(
        self, noise: Noise, point: Point, auxiliary: Array, density: Density, tuning: Tuning
    ) -> tuple[Point, Array, Info]:
        point, info = self.kernel.step(noise, point, density, tuning)
        return point, auxiliary, info

    def refined(self) -> StagedKernel | None:
        variant = self.kernel._refined()
        return None if variant is None else replace(self, kernel=variant)

    def settings(self) -> Mapping[str, object]:
        return vars(self.kernel)
