"""What every kernel takes and gives. Kernels work on bare arrays, in whitened coordinates."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ppl.runtime.internals import is_traced
from ppl.runtime.types import AnyArray, PyTree

DIVERGENCE = 1000.0  # an energy error beyond this is a divergence, as in Stan
SEED_COLUMNS = 2
# What is recorded of a transition: the log density, the next log step size, and its `Info`.
STATS = ("lp", "log_step", "acceptance_rate", "n_steps", "diverging", "energy", "max_energy_error")
_Tree = TypeVar("_Tree")


class Point(NamedTuple):
    """A position, with the log density and its gradient there. `density(position)` returns one.

    Attributes:
        position: A flat vector.
        log_density: The log posterior density, up to a constant. It is -inf where the position is
            impossible.
        gradient: The gradient of `log_density`. It is zero if the kernel does not use gradients.

    >>> def standard_normal(x):
    ...     return Point(x, -x @ x / 2, -x)
    >>> print(standard_normal(np.ones(2)).log_density)
    -1.0
    """

    position: Array
    log_density: Array
    gradient: Array


Density = Callable[[Array], Point]
# A `Point`, or a pytree of the kernel's own that has one in a field `point`.
State: TypeAlias = PyTree


class Info(NamedTuple):
    """How one transition went.

    Attributes:
        acceptance: The probability with which the proposal was accepted. Warm-up tunes by it.
        evaluations: How often the density was evaluated.
        diverged: Whether the integrator diverged. A fit with any divergence is not converged.
        energy: The Hamiltonian. By default it is minus the log density.
        max_energy_error: The largest rise of the Hamiltonian along the trajectory.

    >>> Info(acceptance=0.8, evaluations=5).diverged
    False
    """

    acceptance: ArrayLike
    evaluations: ArrayLike = 1
    diverged: ArrayLike = False
    energy: ArrayLike | None = None
    max_energy_error: ArrayLike = 0.0


class Transitions(NamedTuple):
    """A table with a row for each transition: its position, its whitened gradient, and `STATS`."""

    table: AnyArray

    @property
    def positions(self) -> AnyArray:
        return self.table[..., : (self.table.shape[-1] - len(STATS)) // 2]

    @property
    def whitened_gradients(self) -> AnyArray:
        return self.table[..., (self.table.shape[-1] - len(STATS)) // 2 : -len(STATS)]

    @property
    def stats(self) -> AnyArray:
        return self.table[..., -len(STATS) :]

    def stat(self, name: str) -> AnyArray:
        return self.table[..., STATS.index(name) - len(STATS)]


class Tuning(NamedTuple):
    """What warm-up has chosen for a transition. Most kernels read only `step_size`.

    Attributes:
        step_size: A positive number, tuned so that the mean acceptance is the kernel's
            `target_accept`. A longer step must lower the acceptance.
        max_depth: A trajectory should take fewer than 2 ** max_depth steps. It is low early in
            warm-up, where long trajectories are wasted.
        trajectory_steps: With `ChEESAdaptation`, the number of steps in the longest trajectory.
        iteration: The number of the transition, modulo 2 ** 20. All chains share it.

    >>> Tuning(step_size=0.1).step_size
    0.1
    """

    step_size: Array
    max_depth: Array = np.int32(30)  # type: ignore[assignment]
    trajectory_steps: Array = np.float32(1)  # type: ignore[assignment]
    iteration: Array = np.int32(0)  # type: ignore[assignment]


class Noise(NamedTuple):
    """The random numbers of one transition. Its three sources are independent.

    Attributes:
        normal: One standard normal draw for each coordinate.
        uniform(number): A uniform draw on [0, 1). Each integer `number` gives another draw.
        key: A key for `jax.random`, for anything else. The other two compile faster.
        seed: Two random 32-bit words, from which `uniform` and `key` are made.

    >>> noise = Noise(np.zeros(3, np.float32), np.array([1, 2], np.uint32))
    >>> print(0 <= noise.uniform(0) < 1)
    True
    """

    normal: Array
    seed: Array

    @property
    def key(self) -> Array:
        """A standard key, as some of JAX's samplers accept no other kind."""
        return jax.random.wrap_key_data(self.seed, impl="threefry2x32")

    @classmethod
    def from_normals(cls, row: Array) -> "Noise":
        """Split a row of standard normals. The bits of the last `SEED_COLUMNS` are the seed."""
        bits = jax.lax.bitcast_convert_type(row[-SEED_COLUMNS:], np.uint32)
        return cls(row[:-SEED_COLUMNS], _scramble(bits if bits.ndim == 1 else bits[:, 0]))

    def uniform(self, number: ArrayLike) -> Array:
        """The numbered uniform draw. A hash runs and compiles far faster than `jax.random`."""
        counter = jax.lax.convert_element_type(number, np.uint32) * np.uint32(0x9E3779B9)
        bits = _scramble(_scramble(counter + self.seed[0]) ^ self.seed[1])
        spare = 8 if self.normal.dtype == np.float32 else 0  # so that rounding cannot give 1
        return (bits >> spare).astype(self.normal.dtype) * 2.0 ** (spare - 32)


def _scramble(bits: Array) -> Array:
    """The finaliser of MurmurHash3 (Appleby, 2011): each input bit flips half the output."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def choose(condition: Array, if_true: _Tree, if_false: _Tree) -> _Tree:
    return jax.tree.map(lambda a, b: jax.lax.select(condition, a, b), if_true, if_false)


def leapfrog(density: Density, point: Point, momentum: Array, step: Array) -> tuple[Point, Array]:
    momentum = momentum + 0.5 * step * point.gradient
    point = density(point.position + step * momentum)
    return point, momentum + 0.5 * step * point.gradient


def energy(point: Point, momentum: Array) -> Array:
    return 0.5 * jnp.sum(momentum * momentum) - point.log_density


def relative_weight(start_energy: Array, end_energy: Array) -> tuple[Array, Array]:
    """A point's probability relative to the start's, and whether reaching it was a divergence."""
    log_ratio = start_energy - end_energy
    is_valid = (log_ratio > -DIVERGENCE) & (end_energy > -np.inf)
    # The cap prevents overflow. A chain that has reached its posterior never meets it.
    return jnp.where(is_valid, jnp.exp(jnp.minimum(log_ratio, 60.0)), 0.0), ~is_valid


def accept_or_reject(
    uniform: Array, current: Point, proposal: Point, log_correction: Array | float = 0.0
) -> tuple[Point, Info]:
    """Make the Metropolis-Hastings decision (Metropolis et al., 1953; Hastings, 1970).

    Args:
        uniform: A uniform draw that is used for nothing else, such as `noise.uniform(0)`.
        current: The chain's point.
        proposal: The point that is proposed. It is rejected if its log density is not finite.
        log_correction: log q(current | proposal) - log q(proposal | current), where q is the
            density of the proposal. It is 0 for a symmetric proposal.

    Returns:
        The next point and its `Info`, as `Kernel.step` must return them.

    Raises:
        ValueError: If a point is not a `Point`, if `uniform` or `log_correction` is not one number,
            or if `uniform` is a constant in traced code. `mcmc.fit` reports it as a `ModelError`.

    >>> def density(x):
    ...     return Point(x, -jnp.sum(x**2), -2 * x)
    >>> here, there = density(jnp.zeros(1)), density(jnp.ones(1))
    >>> point, info = accept_or_reject(0.2, here, there)
    >>> print(point.position, f"{info.acceptance:.3f}")
    [1.] 0.368
    """
    _check_decision(uniform, current, proposal, log_correction)
    weight, _ = relative_weight(-current.log_density, -proposal.log_density - log_correction)
    point = choose(uniform < weight, proposal, current)
    return point, Info(jnp.minimum(weight, 1.0), np.int32(1), np.False_, -current.log_density)


def _check_decision(
    uniform: Array, current: object, proposal: object, correction: ArrayLike
) -> None:
    for name, point, fix in (
        ("current", current, "Pass the state, or its field point."),
        ("proposal", proposal, "Pass density(position)."),
    ):
        if not hasattr(point, "log_density"):
            found = "an array" if hasattr(point, "shape") else f"a {type(point).__name__}"
            raise ValueError(
                f"accept_or_reject takes a Point as {name}, but is given {found}. {fix}"
            )
    for name, number, fix in (
        ("uniform", uniform, "Pass noise.uniform(0)."),
        ("log_correction", correction, "Add up the coordinates' terms with jnp.sum."),
    ):
        if shape := np.shape(number):
            raise ValueError(
                f"accept_or_reject takes one number as {name}, but is given shape {shape}. {fix}"
            )
    # A constant of 0 is allowed, as a way to accept every possible proposal.
    if (
        any(map(is_traced, jax.tree.leaves(proposal)))
        and not is_traced(uniform)
        and np.any(np.asarray(uniform))
    ):
        raise ValueError(
            f"accept_or_reject is given the constant {float(uniform):.3g} as uniform. JAX traces a "
            "step once, so a number from np.random or random would be the same at every "
            "transition, and the draws would be wrong. Pass noise.uniform(0)."
        )


def finite_or_impossible(point: Point) -> Point:
    """The point, but with a log density of -inf and no gradient if either is not finite."""
    is_finite = jnp.isfinite(point.log_density) & jnp.isfinite(point.gradient).all()
    log_density = jnp.where(is_finite, point.log_density, -np.inf)
    return Point(point.position, log_density, jnp.where(is_finite, point.gradient, 0))
