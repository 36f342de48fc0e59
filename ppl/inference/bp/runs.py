"""Runs of belief propagation on a model's graph, in the form that the driver advances."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ppl.inference.accuracy.report import Accuracy
from ppl.inference.bp import checking
from ppl.inference.bp.discrete import DiscreteBP
from ppl.inference.bp.gaussian import GaussianBP
from ppl.inference.bp.propagation import Options
from ppl.results.origin import Origin
from ppl.results.posteriors.marginals import FiniteMarginals, GaussianMarginals
from ppl.structure.graphs.graph import FactorGraph, SiteLayout
from ppl.structure.graphs.quadratic import QuadraticForm

Arrays = Mapping[str, np.ndarray]

MESSAGES_AT_ONCE = 20_000_000  # keeps Ctrl-C responsive before the driver knows the speed
MOST_EXPANSIONS = 4
FAR = 100.0  # Re-expand if the mean is this many conditional sds from the reference point.


class _Run:
    """What the two kinds of run share. `residuals` holds the largest change of each sweep."""

    solver: Any

    def __init__(self, origin: Origin, options: Options, init: Arrays) -> None:
        self.origin, self.options, self.init = origin, options, init
        self.state = self.solver.propagation.start
        self.residuals: list[float] = []

    @property
    def step(self) -> int:
        return len(self.residuals)

    @property
    def total(self) -> int:
        return self.solver.propagation.steps

    @property
    def converged(self) -> bool:
        return bool(float(self.state.residual) <= self.solver.propagation.tolerance)

    @property
    def finished(self) -> bool:
        return self.step >= self.total or self.solver.propagation.is_finished(self.state)

    @property
    def settings(self) -> dict[str, Any]:
        """The choices that decide the messages, with the defaults filled in."""
        options, propagation = self.options, self.solver.propagation
        chosen = {"schedule": propagation.schedule, "damping": float(propagation.damping)}
        return {"graph": options.graph, "update": options.update, **chosen}

    def advance(self, most: int) -> None:
        propagation = self.solver.propagation
        affordable = 1 + MESSAGES_AT_ONCE // max(propagation.messages_per_sweep, 1)
        count = min(most, affordable, self.total - self.step)
        self.state, residuals = propagation.advance(self.state, count)
        self.residuals += residuals

    def status(self) -> str:
        return f"largest change {float(self.state.residual):.1e}"

    def snapshot(self) -> dict[str, Any]:
        leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(self.state)]
        return {"leaves": leaves, "residuals": np.array(self.residuals)}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        leaves = [np.array(leaf) for leaf in snapshot["leaves"]]
        self.state = jax.tree.unflatten(jax.tree.structure(self.state), leaves)
        self.residuals = snapshot["residuals"].tolist()


class DiscreteRun(_Run):
    solver: DiscreteBP

    def __init__(
        self, origin: Origin, graph: FactorGraph, options: Options, init: Arrays, maximise: bool
    ) -> None:
        states = {
            name: value.astype(int) - graph.sites[name].lowest for name, value in init.items()
        }
        self.solver = DiscreteBP(graph, options, _by_variable(graph.sites, states), maximise)
        self.method = f"sum-product on a {options.graph} graph"
        super().__init__(origin, options, init)

    def posterior(self) -> FiniteMarginals:
        padded = self.solver.marginals(self.state)
        probs, lowest, states = {}, {}, {}
        for name, site in self.solver.graph.sites.items():
            info = self.origin.sites[name]
            count = int(info.bounds[1] - info.bounds[0]) + 1
            probs[name] = padded[site.ids, :count].astype(self.options.dtype)
            lowest[name], states[name] = site.lowest, info.states
        return FiniteMarginals(probs, lowest, states)

    def most_probable(self) -> dict[str, np.ndarray]:
        """Return the best state. With loops, use exact elimination if cheap, as BP may miss it."""
        graph = self.solver.graph
        if not self.solver.layout.is_tree and (plan := checking.cheap_plan(graph)):
            best, states = plan.maximise(graph.tables)
            checking.require_possible(graph, plan, best)
        else:
            states = self.solver.most_probable(self.state)
        return {
            x: np.array(site.take(states) + site.lowest, int) for x, site in graph.sites.items()
        }

    def check(self, rng: np.random.Generator) -> Accuracy:
        return checking.check_discrete(self.solver, self.state, rng)


class GaussianRun(_Run):
    """A run of Gaussian belief propagation.

    If the means converge far from the reference point, cancellation loses precision. The run then
    restarts with the graph expanded around those means.
    """

    solver: GaussianBP
    method = "Gaussian"

    def __init__(self, origin: Origin, form: QuadraticForm, options: Options, init: Arrays) -> None:
        self.form, self.references = form, list[Arrays]()
        self.solver = GaussianBP(form.graph({}), options, _by_variable(form.sites, init))
        super().__init__(origin, options, init)

    def advance(self, most: int) -> None:
        super().advance(most)
        if self.converged and self.step < self.total and len(self.references) < MOST_EXPANSIONS:
            means, _ = self.solver.moments(self.state)
            if (abs(means - self.solver.reference) > FAR * self.solver.units).any():
                self._expand_around(self._by_site(means))

    def snapshot(self) -> dict[str, Any]:
        return {**super().snapshot(), "references": self.references}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        for reference in snapshot["references"]:
            self._expand_around(reference)
        super().restore(snapshot)

    def posterior(self) -> GaussianMarginals:
        means, variances = self.solver.moments(self.state)
        return GaussianMarginals(self._by_site(means), self._by_site(np.sqrt(variances)))

    def most_probable(self) -> dict[str, np.ndarray]:
        if not self.solver.layout.is_tree:
            checking.exact_variances(self.solver)  # This raises if the density has no maximum.
        return self._by_site(self.solver.moments(self.state)[0])

    def check(self, rng: np.random.Generator) -> Accuracy:
        return checking.check_gaussian(self.solver, self.state, rng)

    def _expand_around(self, reference: Arrays) -> None:
        self.references.append(reference)
        self.solver = GaussianBP(self.form.graph({}, reference), self.options)
        self.state = self.solver.propagation.start

    def _by_site(self, values: np.ndarray) -> dict[str, np.ndarray]:
        values = values.astype(self.options.dtype)
        return {name: site.take(values) for name, site in self.form.sites.items()}


def _by_variable(sites: Mapping[str, SiteLayout], values: Arrays) -> dict[int, Any]:
    return {
        variable: element
        for name, value in values.items()
        for variable, element in enumerate(np.ravel(value).tolist(), sites[name].start)
    }
