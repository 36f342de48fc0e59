"""A model's density on one flat vector of unconstrained numbers."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions.bijectors import biject_to
from ppl.effects import Handler, Site, Trace
from ppl.effects.recording import total
from ppl.effects.stack import Forward
from ppl.errors import ModelError, StructureError
from ppl.runtime.program import stage
from ppl.runtime.user_code.source import at
from ppl.tracing.checks.sites import offender, unknown_name
from ppl.tracing.problem import Problem, Values
from ppl.tracing.survey import SiteInfo, parameter_notes


class Space:
    """The unconstrained coordinates of some continuous latents, by default all of them.

    Wherever a method takes `given`, it holds the values of the other latents and of params.
    """

    def __init__(self, problem: Problem, names: Collection[str] | None = None) -> None:
        self.problem = problem
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.slices: dict[str, slice] = {}
        self.dimension = 0
        for name, site in problem.latents.items():
            if names is not None and name not in names:
                continue
            if site.unconstrained_shape is None:
                raise StructureError(
                    f"Site {name!r} is discrete ({site.family}), so it has no unconstrained form. "
                    "Sum it out, as dist.Mixture does, or fix it with ppl.condition."
                    + at(site.line)
                )
            size = int(np.prod(site.unconstrained_shape))
            self.shapes[name] = site.unconstrained_shape
            self.slices[name] = slice(self.dimension, self.dimension + size)
            self.dimension += size

    def split(self, x: Any) -> dict[str, Any]:
        """Each site's coordinates, in their own shape."""
        if np.shape(x) != (self.dimension,):
            raise ModelError(f"Expected a vector of shape ({self.dimension},), not {np.shape(x)}.")
        ends = [part.stop for part in self.slices.values()][:-1]
        parts = (np if isinstance(x, np.ndarray) else jnp).split(x, ends)
        pairs = zip(self.shapes.items(), parts, strict=False)
        return {name: part.reshape(shape) for (name, shape), part in pairs}

    def trace(self, x: Any, given: Values | None = None, **options: Any) -> Trace:
        """Run the model at `x`. Takes the options of `Problem.trace`."""
        return self.problem.trace(given, unconstrained=self.split(x), **options)

    def log_jacobian(self, run: Trace) -> Any:
        latents = self.problem.latents
        curved = [name for name in self.shapes if not latents[name].is_real]
        return total({name: run[name].notes["log_jacobian"] for name in curved})

    def log_density(
        self, x: Any, given: Values | None = None, *, jacobian: bool = True, **options: Any
    ) -> jax.Array:
        """The log joint at `x`, by default with the Jacobians that make it a density in `x`."""

        def density(inputs: tuple[Any, Values | None]) -> jax.Array:
            run = self.trace(*inputs, **options)
            return run.log_joint() + self.log_jacobian(run) if jacobian else run.log_joint()

        return self.problem.differentiable(density, (x, given))

    def constrain(self, x: Any, given: Values | None = None) -> dict[str, Any]:
        """The values at `x` of the latents and of the deterministic sites."""
        run = self.trace(x, given)
        return {name: run[name].value for name in self.problem.of_kind("sample", "deterministic")}

    def inverted(self, x: Any, values: Values, given: Values | None = None) -> dict[str, Any]:
        """The coordinates of some sites' values, with the other sites at `x`."""
        run = self.trace(x, {**(given or {}), **values}, handler=lambda f: _Invert(f, values))
        return {name: run[name].notes["unconstrained"] for name in values}

    def with_values(self, x: np.ndarray, init: Values, given: Values | None = None) -> np.ndarray:
        """A copy of `x` in which the sites named in `init` have those values."""
        values = checked_init({name: self.problem.sites[name] for name in self.shapes}, init)

        def invert(x: Any) -> dict[str, Any]:
            return self.inverted(x, values, given)

        x = x.copy()
        for name, free in (stage(invert, x).on_host(x) if values else {}).items():
            if not np.isfinite(free).all():
                raise ModelError(
                    f"init gives {name!r} the value {values[name]!s:.80}, but it must be "
                    f"{self.problem.sites[name].support}, and not on the boundary."
                )
            x[self.slices[name]] = free.ravel()
        return x

    def fault_at(self, x: np.ndarray, given: Values | None = None) -> str:
        """Say which site makes the log density or its gradient at `x` other than finite."""
        rules: dict[str, Any] = {}

        def inspect(x: Any) -> dict[str, Any]:
            run = self.trace(x, given, in_support=False, handler=lambda f: _Inspect(f, rules))
            return {name: (terms, run[name].notes) for name, terms in run.log_terms().items()}

        found = stage(inspect, x).on_host(x)
        for name, site in self.problem.of_kind("sample", "observe", "factor").items():
            terms, notes = found[name]
            if not np.isfinite(terms).all():
                cause = _invalid_parameter(rules.get(name, ()), notes)
                entry = offender(terms, ~np.isfinite(terms))
                return f"Site {name!r} has the log density {entry}{cause}.{at(site.line)}"
        gradient = stage(jax.grad(lambda x: self.log_density(x, given)), x).on_host(x)
        for name, part in self.split(gradient).items():
            if not np.isfinite(part).all():
                return (
                    f"The gradient for site {name!r} is {offender(part, ~np.isfinite(part))}. Look "
                    "for a sqrt, log or division at 0, also on the unused branch of a jnp.where."
                    + at(self.problem.sites[name].line)
                )
        return "The terms overflow when they are added up."


def checked_init(sites: Mapping[str, SiteInfo], init: Any) -> dict[str, np.ndarray]:
    """The starting values of an `init` option, each in the shape of its site."""
    if init is not None and not isinstance(init, Mapping):
        raise ModelError(f"init takes a mapping from site names to values, not {init!r:.60}.")
    values = {}
    for name, value in (init or {}).items():
        if name not in sites:
            raise unknown_name(name, "init", sites, "latent that takes a start")
        try:
            array = np.broadcast_to(np.asarray(value, float), sites[name].shape)
        except (TypeError, ValueError):
            raise ModelError(
                f"init gives {name!r} {value!r:.60}, "
                f"but needs numbers of shape {sites[name].shape}."
            ) from None
        is_whole = sites[name].discrete and (array % 1 == 0).all()
        values[name] = array.astype(int) if is_whole else array
    return values


def _invalid_parameter(rules: Any, notes: Mapping[str, Any]) -> str:
    for number, (name, rule) in enumerate(rules):
        if not notes["valid"][number].all():
            entry = offender(notes["parameters"][number], ~notes["valid"][number])
            return f", because its {name} is {entry}, but must be {rule}"
    return ", so its value is impossible there"


class _Inspect(Handler):
    def __init__(self, model: Callable[..., Any], rules: dict[str, Any]) -> None:
        super().__init__(model)
        self.rules = rules

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.distribution is not None:
            self.rules[request.name], notes = parameter_notes(request.distribution)
            request = request.replace(notes=notes)
        return forward(request)


class _Invert(Handler):
    def __init__(self, model: Callable[..., Any], values: Values) -> None:
        super().__init__(model)
        self.values = values

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind == "sample" and request.name in self.values:
            support, value = (
                request.distribution.support,
                request.part_of(self.values[request.name]),
            )
            free = biject_to(support).inverse(value)
            free = jnp.where(jnp.all(support.check(value)), free, jnp.nan)
            request = request.replace(notes={"unconstrained": free})
        return forward(request)
