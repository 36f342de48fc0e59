"""The interface of a Gibbs update, and the view of the model that updates use."""

import abc
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ppl.effects.recording import total
from ppl.inference.mcmc.adaptation.schedule import NO_LIMIT
from ppl.inference.mixtures import Relabeller
from ppl.runtime.types import AnyArray
from ppl.structure.ir.program import Program, trace_program
from ppl.tracing.problem import Problem, Values

# A finite stand-in for a log density of -inf, so that a chain can move out of an impossible state.
IMPOSSIBLE = -1e30


# What an update carries from sweep to sweep beside the latents, such as a step size.
Tunings = Mapping[str, AnyArray]
# Maps a key and the latents to new latents. It is a pytree, so its arrays stay arguments.
FirstPass = Callable[[Array, Values], Values]


class Controls(NamedTuple):
    """The scalar settings of one sweep. Within the sweep they are traced."""

    moves_discrete: AnyArray | bool = True
    moves_continuous: AnyArray | bool = True
    # Whether to draw finite sites uniformly from their possible states, to initialise them.
    is_uniform: AnyArray | bool = False
    is_recorded: AnyArray | bool = True
    learning_rate: AnyArray | float = 0.0  # of step-size adaptation
    depth_limit: AnyArray | int = NO_LIMIT

    def as_rows(self) -> np.ndarray:
        """A row for each sweep, where some settings are vectors with an entry for each."""
        return np.column_stack(np.broadcast_arrays(*self))


class Move(NamedTuple):
    """The result of an update."""

    values: Values
    tuning: Tunings = {}
    log_density: Array | None = None  # of the model after the move, where that comes cheaply
    evaluations: ArrayLike = 0  # of a gradient
    diverged: ArrayLike = False
    adaptation_sample: Array | None = None  # Warm-up estimates a metric from these.
    is_valid: Array | bool = True  # The values lie in their supports.


class Update(abc.ABC):
    """A transition of the latents `names` that leaves the posterior invariant."""

    names: tuple[str, ...]
    method: str  # a description for the user
    reason: str = ""  # why the update is not an exact draw
    is_custom: bool = False  # the user wrote it
    is_exact_block: bool = False  # its finite sites are drawn jointly from their conditional
    sums_out_finite: bool = False  # its finite sites are summed out of the reported log density
    collapsed: Sequence[str] = ()  # the latents that it integrates out

    def first_tuning(self) -> Tunings:
        """Its tuning before any warm-up."""
        return {}

    def start(self, values: Values, rng: np.random.Generator, is_uniform: bool) -> Values:
        """First values of its discrete latents, if `move` does not draw them."""
        return {}

    def first_pass(self, values: Values) -> FirstPass | None:
        """What it does before the other updates. Only a collapsed sweep does anything."""
        return None

    def fault(self, values: Values) -> str:
        """Why it failed, if it can tell from the values that it left."""
        return ""

    @abc.abstractmethod
    def move(self, key: Array, values: Values, tuning: Tunings, controls: Controls) -> Move:
        """Update the latents once. It is traced."""


class Joint:
    """A model's log joint, with a valid value of each latent at which to check derivations."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.example = problem.probe_values()
        self.relabeller = Relabeller(problem)
        # A latent whose support depends on others restricts their values in turn.
        self.in_support = not any(site.support_varies for site in problem.latents.values())

    def log_terms(self, values: Values) -> dict[str, Array]:
        """Each site's log terms. Values are assumed to lie in their supports if those are fixed."""
        return self.problem.log_terms(values, in_support=self.in_support)

    def checked_terms(self, values: Values) -> dict[str, Array]:
        """Each site's log terms, with a check that the values lie in their supports."""
        return self.problem.log_terms(values, in_support=False)

    @functools.cached_property
    def program(self) -> Program:
        return trace_program(self.log_terms, self.example, self.example)

    def readers(self, names: Collection[str]) -> list[str]:
        """The sites whose terms depend on any of these latents, and the latents themselves."""
        outputs = self.program.outputs.items()
        return [site for site, x in outputs if site in names or not x.sites.isdisjoint(names)]

    def neighbours(self, names: Collection[str]) -> set[str]:
        """The other latents on which the conditional of these depends."""
        read = (self.program.outputs[site].sites for site in self.readers(names))
        return set().union(*read).difference(names)

    def log_conditional(self, names: Collection[str], terms: Values) -> Array:
        """The sum of those `terms` that depend on some latents."""
        return total({site: terms[site] for site in self.readers(names)})


def floored(log_density: Array) -> Array:
    """Replace -inf and NaN by `IMPOSSIBLE`, so that states with fewer impossible terms win."""
    return jnp.where(log_density > IMPOSSIBLE, log_density, IMPOSSIBLE)


def draw_states(key: Array, logits: Array) -> Array:
    """Draw along the first axis, with one uniform number for each draw."""
    weights = jnp.exp(logits - logits.max(0))
    cumulative = jnp.cumsum(weights, 0)
    uniform = jax.random.uniform(key, logits.shape[1:], logits.dtype)
    return (cumulative < (1 - uniform) * cumulative[-1]).sum(0, dtype=np.int32)
