"""`mcmc.External`: a kernel from a library that has BlackJAX's interface."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.errors import ModelError
from ppl.inference.core.sharding import require_one_process
from ppl.inference.core.target import Target
from ppl.inference.mcmc.adaptation.base import Adaptation, NoAdaptation
from ppl.inference.mcmc.base import Options, Plan
from ppl.inference.mcmc.kernels.base import Kernel
from ppl.inference.mcmc.kernels.checked import CheckedKernel, explained
from ppl.inference.mcmc.kernels.staged import StagedKernel
from ppl.inference.mcmc.kernels.transition import Density, Info, Noise, Point, State, Tuning
from ppl.inference.mcmc.run import plan_chains
from ppl.runtime.jaxpr.blocks import trace_block
from ppl.runtime.jaxpr.digests import traced_digests
from ppl.runtime.program import Program
from ppl.tracing.problem import Problem

LogDensity = Callable[[Array], Array]
_EXAMPLE = "mcmc.External(lambda log_density: blackjax.mala(log_density, 0.03))"


class Algorithm(Protocol):
    """BlackJAX's `SamplingAlgorithm`. Its state has a field `position`."""

    def init(self, position: Array) -> State: ...

    def step(self, key: Array, state: State) -> tuple[State, object]: ...


@dataclass(frozen=True)
class External(Kernel):
    """A kernel from another library, such as BlackJAX.

    Its position is the flat vector of `ppl.unconstrained`, with the finite latents summed out. That
    vector is neither whitened nor rewritten, and nothing is tuned, so your step size means what it
    says. The kernel gets ppl's starts, checkpoints, diagnostics and `Fit`. By default the first
    1,000 transitions are discarded as warm-up.

    Args:
        build: Takes the log density, and returns an object with `init(position) -> state` and
            `step(key, state) -> (state, info)`. The state must have a field `position`. The fields
            `acceptance_rate`, `is_divergent`, `num_integration_steps` and `energy` of the info are
            recorded if it has them.
        uses_gradients: Whether the search for starting points may differentiate the model.

    Raises:
        ModelError: If `build` is not a function, or in `mcmc.fit` if its result is not as above.

    >>> import blackjax
    >>> import ppl
    >>> from ppl import distributions as dist
    >>> from ppl.inference import mcmc
    >>> kernel = mcmc.External(lambda log_density: blackjax.mala(log_density, 0.05))
    >>> fit = mcmc.fit(lambda: ppl.sample("p", dist.Beta(70, 30)), kernel=kernel, seed=0)
    >>> print(fit.mean("p").round(2))
    0.7
    """

    build: Callable[[LogDensity], Algorithm]
    _: KW_ONLY
    uses_gradients: bool = True

    _suits_blocks = False

    def __post_init__(self) -> None:
        if not callable(self.build):
            raise ModelError(
                "mcmc.External takes a function from the log density to a sampler, as in "
                f"{_EXAMPLE}, but is given {self.build!r:.80}."
            )

    def adaptation(self, dimension: int) -> Adaptation:
        return NoAdaptation()

    def _plan(self, problem: Problem, options: Options) -> AbstractContextManager[Plan]:
        require_one_process("An external kernel", "Use NUTS, or subclass mcmc.Kernel.")
        target, name = Target(problem), type(self).__name__
        return plan_chains(target, lambda _: self._stage(target), options, method=name)

    def _stage(self, target: Target) -> StagedKernel:
        # The library gets the model's own density, which it can differentiate to any order.
        def log_density(position: Array) -> Array:
            return target.log_density(jnp.asarray(position, float))

        with explained("The function given to mcmc.External, called with just the log density,"):
            algorithm = self.build(log_density)
        if not all(callable(getattr(algorithm, name, None)) for name in ("init", "step")):
            raise ModelError(
                "The function given to mcmc.External must return an object with init(position) and "
                f"step(key, state), as in {_EXAMPLE}, but it returns {algorithm!r:.80}."
            )
        dimension = target.dimension
        name = f"mcmc.External (on a vector of length {dimension})"
        with explained(f"The init of the kernel {name}"):
            adapter = _Adapter(algorithm, log_density, dimension)
        checked = CheckedKernel(adapter, name, dimension, log_density)
        return _StagedExternal(checked.program, self.uses_gradients, checked.auxiliary_size)


class _AdapterState(NamedTuple):
    point: Point
    external: State


class _Adapter(Kernel):
    """Gives an `Algorithm` the interface of a `Kernel`."""

    def __init__(self, algorithm: Algorithm, log_density: LogDensity, dimension: int) -> None:
        self.algorithm, self.log_density, self.dimension = algorithm, log_density, dimension
        self._trusts_state = self._stores_log_density()

    def init(self, key: Array, point: Point, density: Density) -> _AdapterState:
        external = self._first_state(key, point.position)
        self._position(external, "init")
        return _AdapterState(point, external)

    def _first_state(self, key: Array, position: Array) -> State:
        # Samplers with a persistent momentum, such as BlackJAX's ghmc, need a key to draw it.
        takes_key = "rng_key" in inspect.signature(self.algorithm.init).parameters
        return self.algorithm.init(position, **({"rng_key": key} if takes_key else {}))

    def _stores_log_density(self) -> bool:
        """Whether the state's field `logdensity` is computed just as the model's log density is.

        In BlackJAX's elliptical slice sampler, for one, it is only the log likelihood.
        """

        def candidates(noise: Noise) -> list[Array]:
            x = noise.normal
            state = self._first_state(noise.key, x)
            values = [_field(state, "logdensity", np.nan), self.log_density(x)]
            if _field(state, "logdensity_grad", None) is not None:
                values.append(jax.value_and_grad(self.log_density)(x)[0])
            return values

        example = Noise(np.zeros(self.dimension), np.zeros(2, np.uint32))  # type: ignore[arg-type]
        stored, *own = traced_digests(trace_block(candidates, example)[0], python_calls=False)
        return stored in own

    def step(
        self, noise: Noise, state: _AdapterState, density: Density, tuning: Tuning
    ) -> tuple[_AdapterState, Info]:
        result = self.algorithm.step(noise.key, state.external)
        if not isinstance(result, tuple | list) or len(result) != 2 or hasattr(result, "position"):
            raise ModelError(
                "The step of an external kernel must return a pair (state, info), but it returns "
                f"a {type(result).__name__}."
            )
        external, info = result
        position = self._position(external, "step")
        value = _field(external, "logdensity", None) if self._trusts_state else None
        value = self.log_density(position) if value is None else value
        has_moved = (position != state.point.position).any()
        return _AdapterState(Point(position, value, state.point.gradient), external), Info(
            acceptance=_field(info, "acceptance_rate", has_moved),
            evaluations=_field(info, "num_integration_steps", 1),
            diverged=_field(info, "is_divergent", False),
            energy=_field(info, "energy", None),
        )

    def _position(self, state: State, method: str) -> Array:
        position = state if isinstance(state, Array) else _field(state, "position", None)
        if np.shape(position) != (self.dimension,):
            found = "has none" if position is None else f"has one of shape {np.shape(position)}"
            raise ModelError(
                f"The {method} of an external kernel must give a state with a field position of "
                f"shape ({self.dimension},), but its {type(state).__name__} {found}."
            )
        return position


def _field(record: object, name: str, default: object) -> Array:
    """Read a field of a named tuple, a dataclass or a dictionary."""
    found = record.get(name) if isinstance(record, Mapping) else getattr(record, name, None)
    return default if found is None else found  # type: ignore[return-value]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _StagedExternal(StagedKernel):
    """The traced transition. It holds the model, so the data are arguments of the executable."""

    program: Program
    uses_gradients: bool = field(metadata={"static": True})
    auxiliary_size: int = field(metadata={"static": True})

    name, adaptation = "mcmc.External", NoAdaptation()
    fix_for_stale_state = "Its step must update the field logdensity whenever it changes position."

    @property
    def returns_gradients(self) -> bool:
        return False

    def settings(self) -> Mapping[str, object]:
        return {"its step on this model and these data": self.program}

    def advance(
        self, noise: Noise, point: Point, auxiliary: Array, density: Density, tuning: Tuning
    ) -> tuple[Point, Array, Info]:
        return self.program(noise, point, auxiliary, tuning)
