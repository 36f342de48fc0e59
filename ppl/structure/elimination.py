"""Sums finite latents, or integrates linear-Gaussian ones, out of a model's log joint."""

import itertools
import math
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from ppl.errors import StructureError
from ppl.runtime.internals import is_traced
from ppl.runtime.program import stage
from ppl.runtime.types import AnyArray, PyTree
from ppl.runtime.user_code.source import at
from ppl.structure.graphs import models
from ppl.structure.graphs.graph import FactorGraph, GaussianGraph, Numbers
from ppl.structure.graphs.quadratic import QuadraticForm
from ppl.structure.graphs.tables import Factorisation
from ppl.structure.solve import DiscretePlan, plan_discrete, plan_gaussian
from ppl.tracing.problem import Problem, Values
from ppl.tracing.survey import is_trainable
from ppl.tracing.unconstrained import Space


class Moments(NamedTuple):
    """A site's conditional posterior moments. A finite site also has `probs`, states last."""

    mean: Numbers
    variance: Numbers
    probs: Numbers | None = None


@dataclass(frozen=True)
class Given:
    """The values that the eliminated sites are conditioned on, and which terms to include.

    `values`, `unconstrained` and `batches` are as in `Problem.trace`. `jacobian` adds the log
    Jacobians of the `unconstrained` sites, and `without` names sites whose terms are left out.
    """

    values: Values
    unconstrained: Values
    batches: Values
    jacobian: bool = False
    without: tuple[str, ...] = ()

    def flatten(self) -> tuple[dict[str, AnyArray], Hashable]:
        """Return the arrays under names that no site can have, and a cache key for the rest."""
        leaves, structure = jax.tree.flatten(self._trees())
        arrays = {f"\0{i}": leaf for i, leaf in enumerate(leaves) if _is_array(leaf)}
        types = tuple((np.shape(x), jnp.result_type(x)) if _is_array(x) else x for x in leaves)
        return arrays, (structure, types, self.jacobian, self.without)

    def with_arrays(self, arrays: Values) -> "Given":
        """Return a copy with other arrays, which are named as `flatten` names them."""
        numbers = itertools.count()
        trees = jax.tree.map(lambda leaf: arrays.get(f"\0{next(numbers)}", leaf), self._trees())
        return replace(self, values=trees[0], unconstrained=trees[1], batches=trees[2])

    def _trees(self) -> tuple[Values, Values, Values]:
        return dict(self.values), dict(self.unconstrained), dict(self.batches)


class Conditions(TypedDict, total=False):
    """The fields of `Given` other than `values`, as keyword arguments."""

    unconstrained: Values | None
    batches: Values | None
    jacobian: bool
    without: tuple[str, ...]


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.number | float)


class Elimination:
    """A model with the latents `names` summed or integrated out exactly.

    They must be all finite, or all linear-Gaussian given the rest. The methods take values of the
    other latents and of params, and the options of `Given`. They can be traced and differentiated.

    >>> import ppl
    >>> from ppl import distributions as dist
    >>> from ppl.tracing.preparation import prepare
    >>> def model():
    ...     heads = ppl.sample("heads", dist.Bernoulli(ppl.sample("p", dist.Uniform(0, 1))))
    ...     ppl.observe("report", dist.Bernoulli(0.5 + heads / 2), 1)
    >>> elimination = Elimination(prepare(model, None), ["heads"])
    >>> np.exp(elimination.log_joint({"p": 0.5})).round(3).item()
    0.75
    """

    def __init__(self, problem: Problem, names: Collection[str]) -> None:
        self.problem = problem
        self.names = tuple(name for name in problem.latents if name in names)
        discrete = [name for name in self.names if problem.sites[name].discrete]
        self.is_finite = bool(discrete)
        self._states = models.finite_states(problem, discrete)
        continuous = [name for name in self.names if name not in discrete]
        models.require_real(problem, continuous)
        if discrete and continuous:
            raise StructureError(
                f"The finite site {discrete[0]!r} and the continuous site {continuous[0]!r} cannot "
                f"both be eliminated exactly. Estimate {continuous[0]!r} too, or use mcmc.fit."
                + at(problem.sites[continuous[0]].line)
            )
        self._forms: dict[Hashable, Factorisation | QuadraticForm] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_forms": {}}  # JAX traces cannot be pickled.

    def log_joint(self, values: Values, **options: Unpack[Conditions]) -> Numbers:
        """The log joint of the other sites."""
        given = self._given(values, **options)
        if not self.is_finite:
            gaussian = self._gaussian_graph(given)
            solver = plan_gaussian(gaussian)
            return gaussian.log_constant + solver.log_partition(gaussian.precision, gaussian.linear)
        graph = self._factor_graph(given)
        # The minibatch weight must multiply each row's log marginal, not the terms that are summed
        # over inside it.
        weight = self._minibatch_weight(graph, given.batches)
        tables = graph.tables if weight == 1 else [table / weight for table in graph.tables]
        return graph.log_constant + weight * self.plan(graph).log_partition(tables)

    def draw(
        self, key: jax.Array, values: Values, **options: Unpack[Conditions]
    ) -> tuple[Values, AnyArray]:
        """Draw the eliminated sites jointly. Also return a number that is finite on success."""
        given = self._given(values, **options)
        if self.is_finite:
            graph = self._factor_graph(given)
            plan = self.plan(graph)
            states = plan.sample(key, graph.tables).astype(int)
            drawn = {name: site.take(states) + site.lowest for name, site in graph.sites.items()}
            return drawn, graph.log_constant + plan.log_partition(graph.tables)
        gaussian = self._gaussian_graph(given)
        point = gaussian.reference + plan_gaussian(gaussian).sample(
            key, gaussian.precision, gaussian.linear
        )
        return {name: site.take(point) for name, site in gaussian.sites.items()}, point.sum()

    def moments(self, values: Values, **options: Unpack[Conditions]) -> dict[str, Moments]:
        """The marginal posterior of each eliminated site."""
        given = self._given(values, **options)
        if not self.is_finite:
            gaussian = self._gaussian_graph(given)
            offset, variance = plan_gaussian(gaussian).moments(gaussian.precision, gaussian.linear)
            mean, sites = gaussian.reference + offset, gaussian.sites
            return {name: Moments(s.take(mean), s.take(variance)) for name, s in sites.items()}
        graph, moments = self._factor_graph(given), {}
        marginals = self.plan(graph).marginals(graph.tables)
        for name, site in graph.sites.items():
            states = np.array(self._states[name])
            probs = marginals[site.start : site.start + site.size, : len(states)]
            probs = probs.reshape(*site.shape, len(states))
            mean = (probs * states).sum(-1)
            moments[name] = Moments(mean, (probs * (states - mean[..., None]) ** 2).sum(-1), probs)
        return moments

    def fault(self, values: Values, unconstrained: Values | None = None, **options: Any) -> str:
        """Say why the log joint or its gradient is not finite at some concrete values."""
        given = self._given(values, unconstrained, **options)
        graph = self.form(given).graph(given.flatten()[0])
        if self.is_finite:
            # Find a state to report: one at which a term is NaN or +inf if there is any, and
            # otherwise one with the fewest terms of probability zero.
            scores = [
                np.select([np.isneginf(table), np.isfinite(table)], [-1.0, 0.0], 1e6)
                for table in map(np.asarray, graph.tables)
            ]
            point = self.plan(graph).most_probable(scores)
        else:
            point = np.zeros(graph.size)
            numbers = np.asarray(graph.precision), np.asarray(graph.linear)
            is_identified = plan_gaussian(graph).solve(*numbers).retained > 1e-12
            if all(np.isfinite(array).all() for array in numbers) and not is_identified.all():
                return (
                    f"Nothing pins down {graph.describe(int(is_identified.argmin()))}, so it "
                    "cannot be integrated out. Give it a proper prior."
                )
        state = {name: site.take(point) + site.lowest for name, site in graph.sites.items()}
        space = Space(self.problem, given.unconstrained)
        x = np.concatenate([np.zeros(0), *(np.ravel(given.unconstrained[k]) for k in space.shapes)])
        return space.explain_non_finite(x, {**given.values, **state})

    def form(self, given: Given, pointwise: Collection[str] = ()) -> Any:
        """Return the cached `Factorisation` or `QuadraticForm` of the log joint.

        Its `graph` method takes `given.flatten()[0]` as the values of the other sites.
        """
        key = given.flatten()[1], tuple(pointwise)
        if key not in self._forms:
            self._forms[key] = self._derive(given, pointwise)
        return self._forms[key]

    def plan(self, graph: FactorGraph) -> DiscretePlan:
        """Plan the sum over the finite sites, or raise `StructureError` if it is too large."""
        try:
            return plan_discrete(graph)
        except StructureError as error:
            size = str(error).partition(". ")[0]  # the rest is advice for exact.fit
            raise StructureError(
                f"The finite latents, {self.names[0]!r} first, are too closely linked to be summed "
                f"out. {size}. Give mcmc.MetropolisHastings a proposal, or fix the other latents "
                f"and use bp.fit.{at(self.problem.sites[self.names[0]].line)}"
            ) from None

    def _given(
        self,
        values: Values | None,
        unconstrained: Values | None = None,
        batches: Values | None = None,
        jacobian: bool = False,
        without: tuple[str, ...] = (),
    ) -> Given:
        others = {name: value for name, value in (values or {}).items() if name not in self.names}
        return Given(others, unconstrained or {}, batches or {}, jacobian, without)

    def _factor_graph(self, given: Given) -> FactorGraph:
        return self.form(given).graph(given.flatten()[0])

    def _gaussian_graph(self, given: Given) -> GaussianGraph:
        """Return the graph expanded around its mean, to avoid cancellation of large squares."""
        if given.batches or any(plate.weight != 1 for plate in self.problem.plates.values()):
            raise StructureError(
                f"Site {self.names[0]!r} cannot be integrated out of a minibatch. Remove "
                "batch_size."
            )
        form, arrays = self.form(given), given.flatten()[0]
        at_zero = form.graph({name: _without_gradient(array) for name, array in arrays.items()})
        mean = plan_gaussian(at_zero).moments(at_zero.precision, at_zero.linear)[0]
        return form.graph(arrays, {name: site.take(mean) for name, site in at_zero.sites.items()})

    def _derive(self, given: Given, pointwise: Collection[str]) -> Factorisation | QuadraticForm:
        problem = self.problem

        def log_terms(inputs: Values) -> dict[str, AnyArray]:
            current = given.with_arrays(inputs)
            values = {**current.values, **{name: inputs[name] for name in self.names}}
            run = models.run_on_all_states(
                problem, values, unconstrained=current.unconstrained, batches=current.batches
            )
            terms = {name: x for name, x in run.log_terms().items() if name not in given.without}
            for name in current.unconstrained if given.jacobian else ():
                if not problem.sites[name].is_real:
                    terms[f"the Jacobian of {name}"] = run[name].notes["log_jacobian"]
            return terms

        def shielded(inputs: Values) -> Mapping[str, AnyArray]:
            return problem.differentiable(log_terms, inputs)

        examples = self._example(given).flatten()[0]
        examples |= models.placeholders(problem, self.names, given.batches)
        lines = models.lines_of(problem)
        if self.is_finite:
            return Factorisation(shielded, examples, self._states, pointwise=pointwise, lines=lines)
        return QuadraticForm(shielded, examples, self.names, lines=lines)

    def _example(self, given: Given) -> Given:
        """Return valid concrete values shaped like `given`, for checking the derived structure."""
        rng = np.random.default_rng(0)
        values = dict(given.values)
        if any(map(is_traced, jax.tree.leaves(values))):
            probe = _valid_values(self.problem)
            values = {name: _like(value, probe.get(name)) for name, value in values.items()}
        return replace(
            given,
            values=values,
            unconstrained={k: rng.uniform(-1, 1, x.shape) for k, x in given.unconstrained.items()},
            batches={name: np.arange(len(rows)) for name, rows in given.batches.items()},
        )

    def _minibatch_weight(self, graph: FactorGraph, batches: Values) -> float:
        """The factor by which minibatches scale every term that reads an eliminated site."""
        sites, first = self.problem.sites, self.names[0]
        scales = {
            name: plate.scale(len(batches[name]) if name in batches else None)
            for name, plate in self.problem.plates.items()
            if name in batches or plate.weight != 1
        }
        plates = set(scales).intersection(sites[first].axes)
        for name in [*self.names, *(batch.site for batch in graph.batches if batch.site in sites)]:
            if differing := plates ^ set(scales).intersection(sites[name].axes):
                raise StructureError(
                    f"Only one of the sites {first!r} and {name!r} is in the plate "
                    f"{min(differing)!r}, so a minibatch of it would bias the sum over "
                    f"{first!r}. Remove its batch_size.{at(sites[name].line)}"
                )
        return math.prod(scales[name] for name in plates)


def _without_gradient(array: AnyArray) -> AnyArray:
    return jax.lax.stop_gradient(array) if is_traced(array) else array


def _valid_values(problem: Problem) -> dict[str, list[np.ndarray]]:
    """The arrays of a valid value of each latent and param."""
    values = problem.probe_values()

    def params(values: Values) -> dict[str, list[AnyArray]]:
        run = problem.trace(values)
        leaves = {name: jax.tree.leaves(run[name].value) for name in problem.param_names}
        return {name: [x for x in arrays if is_trainable(x)] for name, arrays in leaves.items()}

    initial = stage(params, values).on_host(values) if problem.param_names else {}
    return {name: [value] for name, value in values.items()} | initial


def _like(value: PyTree, examples: list[np.ndarray] | None) -> PyTree:
    """Replace the traced arrays of `value` with `examples`, cut down to a minibatch's size."""
    supply = iter(examples or ())

    def concrete(leaf: PyTree) -> PyTree:
        if not is_traced(leaf):
            return leaf
        example = next(supply, np.ones(leaf.shape))
        fits = example.ndim == leaf.ndim and all(np.greater_equal(example.shape, leaf.shape))
        example = example[tuple(map(slice, leaf.shape))] if fits else np.ones(leaf.shape)
        return np.asarray(example, leaf.dtype)

    return jax.tree.map(concrete, value)
