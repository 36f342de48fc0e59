"""Which engines can fit a model, and which of them suits it best.

Each property is computed on first use, since most need a trace of the model. Use them in the
precision of the run.
"""

from collections.abc import Iterator
from functools import cached_property

import jax
import numpy as np

from ppl.errors import StructureError
from ppl.inference import guides
from ppl.inference.choices import EXACT_FINITE, EXACT_GAUSSIAN, Choice, Verdict
from ppl.inference.coordinate import applicability
from ppl.inference.mcmc.gibbs.conjugate import ConjugateDraw
from ppl.inference.mcmc.gibbs.kernel import Gibbs
from ppl.inference.mcmc.gibbs.planning import plan_sweep
from ppl.inference.mcmc.gibbs.updates import Update, listed
from ppl.inference.mcmc.kernels import NUTS
from ppl.inference.mcmc.rewritten import find_rewrites
from ppl.inference.mixtures.components import state_count
from ppl.inference.target import Target
from ppl.structure.findings import Finding, find_discrete, find_gaussian
from ppl.tracing.problem import Problem

_WITHOUT_PARAMS = ("exact", "bp", "mcmc", "gibbs", "smc")
ENGINES = (*_WITHOUT_PARAMS, "vbem", "vmp", "em", "svi", "laplace", "optimize", "sbi")

_LARGE = 10**6  # numbers in one pass over the model, past which a sampler takes minutes
# A small model gets several sweeps per draw, since they cost less than compiling them.
_SMALL, _SWEEPS_PER_DRAW = 20_000, 5
_MOST_FULL_RANK = 200  # the most coordinates for which a full-rank guide is quick
_MOST_DENSE = 2000  # the most coordinates for which a full covariance is affordable at all


class Suitability:
    """The facts about one model and its data that decide which engines apply."""

    def __init__(self, problem: Problem) -> None:
        self.problem, latents = problem, problem.latents
        self.continuous = [name for name, site in latents.items() if not site.discrete]
        self.has_discrete = len(self.continuous) < len(latents)

    @cached_property
    def nothing_to_fit(self) -> str:
        for name, site in self.problem.of_kind("observe").items():
            if not site.has_data:
                return f"Site {name!r} has no data. Pass them, or use ppl.simulate."
        has_unknowns = self.problem.latents or self.problem.param_names
        return "" if has_unknowns else "There is no latent or param."

    @cached_property
    def discrete(self) -> Finding:
        return find_discrete(self.problem)

    @cached_property
    def gaussian(self) -> tuple[Finding, str]:
        return find_gaussian(self.problem)

    @property
    def gaussian_part(self) -> Finding:
        """The linear-Gaussian latents, for a report.

        With discrete latents, finding them takes a matrix for each row, so large models are
        skipped.
        """
        return Finding(()) if self.has_discrete and self.size > _SMALL else self.gaussian[0]

    @cached_property
    def gibbs_updates(self) -> list[Update]:
        return plan_sweep(self.problem, Gibbs())[1]

    @cached_property
    def size(self) -> int:
        """About how many numbers one pass over the data and the latents' states reads."""
        sites = self.problem.sites.values()
        arguments = jax.tree.leaves(dict(self.problem.data.arguments))
        given = sum(x.size for x in arguments if isinstance(x, np.ndarray | jax.Array))
        observed = sum(site.size for site in sites if site.kind == "observe")
        latents = self.problem.latents.values()
        states = (
            site.size * (min(state_count(site), 256) if site.finite else 1) for site in latents
        )
        return max(given, observed) + sum(states)

    def verdict(self, engine: str) -> Verdict:
        if self.nothing_to_fit:
            return Verdict(False, self.nothing_to_fit)
        if engine == "sbi":
            return self._simulation()
        if self.problem.simulators:
            return Verdict(False, f"Site {self.problem.simulators[0]!r} has no density.")
        if self.problem.param_names and engine in _WITHOUT_PARAMS:
            return Verdict(
                False, f"It learns no params, and {self.problem.param_names[0]!r} is one."
            )
        if engine in ("exact", "bp"):
            return self._message_passing(engine)
        if engine == "gibbs":
            return self._gibbs()
        if engine in ("vbem", "vmp", "em"):
            return self._em if engine == "em" else self._mean_field
        return self._gradient_engine(engine)

    def updates(self, engine: str) -> tuple[str, ...]:
        """A line for each update of "gibbs" or "vbem", with the reason for any that is inexact."""
        if engine == "vbem":
            return applicability.describe_updates(self.problem)
        return tuple(
            f"{listed(x.names)}: {x.method}" + (f". {x.reason}" if x.reason else "")
            for x in self.gibbs_updates
        )

    def rewrites(self) -> tuple[str, ...]:
        """A line for each way in which NUTS changes the density that it samples."""
        form = find_rewrites(Target(self.problem)) if self.verdict("mcmc").applies else None
        return tuple(form.descriptions()) if form else ()

    def _message_passing(self, engine: str) -> Verdict:
        if self.has_discrete and self.continuous:
            discrete = next(name for name in self.problem.latents if name not in self.continuous)
            reason = f"Site {self.continuous[0]!r} is continuous, and {discrete!r} is discrete."
            return Verdict(False, reason)
        found, not_gaussian = (self.discrete, "") if self.has_discrete else self.gaussian
        if not_gaussian or not found.layout:
            return Verdict(False, not_gaussian or found.obstacle)
        if engine == "bp":
            return Verdict(True, "Belief propagation: exact on a tree, approximate around loops.")
        method = "Variable elimination" if self.has_discrete else "Gaussian message passing"
        return Verdict(not found.obstacle, found.obstacle or f"{method}, with the evidence.")

    def _simulation(self) -> Verdict:
        if not self.problem.simulators:
            return Verdict(False, "Only a model with a dist.Simulator needs it.")
        from ppl.inference.sbi.engine import obstacle  # it imports the flows

        reason = obstacle(self.problem)
        return Verdict(not reason, reason or 'Neural posterior estimation, or method="abc".')

    def _gibbs(self) -> Verdict:
        try:
            inexact = [name for x in self.gibbs_updates if x.reason for name in x.names]
        except StructureError as error:
            return Verdict(False, str(error))
        return Verdict(True, f"Exact draws{f', but for {listed(inexact)}' if inexact else ''}.")

    @cached_property
    def _mean_field(self) -> Verdict:
        obstacle = applicability.vbem_obstacle(self.problem)
        return Verdict(not obstacle, obstacle or "A factorised posterior, by derived updates.")

    @cached_property
    def _em(self) -> Verdict:
        obstacle = applicability.em_obstacle(self.problem)
        estimated = [*applicability.usual_estimates(self.problem), *self.problem.param_names]
        return Verdict(not obstacle, obstacle or f"A point estimate of {listed(estimated)}.")

    def _gradient_engine(self, engine: str) -> Verdict:
        if self.discrete.obstacle:
            return Verdict(False, "It needs the discrete latents summed out: see above.")
        if not self.continuous and (engine == "laplace" or not self.problem.param_names):
            return Verdict(False, "There is no continuous latent.")
        flat = [name for name, site in self.problem.latents.items() if site.is_improper]
        if engine == "smc" and flat:
            return Verdict(False, f"It starts from the prior, and {flat[0]!r} is Flat.")
        if engine == "optimize" and not self.has_discrete:
            found = self.gaussian[0]
            if found.names and not found.obstacle:
                reason = f"With estimate=, it can integrate out {listed(found.names)}."
                return Verdict(True, f"A point estimate. {reason}")
        method = {
            "mcmc": "NUTS",
            "smc": "Tempered particles, with the evidence",
            "svi": "Variational inference",
            "laplace": "A Gaussian at the mode",
            "optimize": "A point estimate",
        }[engine]
        summed = f", with {listed(self.discrete.names)} summed out" if self.has_discrete else ""
        return Verdict(True, f"{method}{summed}.")

    def choose(self) -> Choice | None:
        """The engine to try first."""
        return next(self.choices(), None)

    def choices(self) -> Iterator[Choice]:
        """The engines to try in turn, each more exact than the last.

        That is exact inference where it is affordable, and else samplers. At large sizes,
        approximations come before the samplers.
        """
        if self.nothing_to_fit:
            return
        if self.problem.simulators:
            if self.verdict("sbi").applies:
                yield Choice("sbi", f"{self.problem.simulators[0]!r} can only be simulated")
        elif self.problem.windows:
            yield from self._approximations("the data are read in parts", is_last_resort=True)
        elif self.problem.param_names:
            yield from self._for_params()
        elif self._may_be_exact and self.verdict("exact").applies:
            yield EXACT_FINITE if self.has_discrete else EXACT_GAUSSIAN
        else:
            if self._largeness:
                yield from self._approximations(self._largeness, is_last_resort=False)
            yield from self._samplers()

    @property
    def _may_be_exact(self) -> bool:
        """A necessary condition for exact inference that needs no trace of the model."""
        sites = self.problem.latents.values()
        return all(site.finite for site in sites) or all(site.is_real for site in sites)

    @property
    def _largeness(self) -> str:
        for name, plate in self.problem.plates.items():
            if plate.batch_size:
                return f"plate {name!r} asks for minibatches"
        return f"each pass reads {self.size:,} numbers" if self.size > _LARGE else ""

    def _for_params(self) -> Iterator[Choice]:
        reason = f"{self.problem.param_names[0]!r} is a param to learn"
        if estimate := self._point_estimate(reason):
            yield estimate
        else:
            yield from self._approximations(reason, is_last_resort=True)

    def _point_estimate(self, reason: str) -> Choice | None:
        if any(plate.batch_size for plate in self.problem.plates.values()):
            return None
        if not self.continuous and not self.discrete.obstacle:
            summed = ", and the latents can be summed out" * self.has_discrete
            return Choice("optimize", reason + summed)
        if self._may_be_exact and not self.has_discrete:
            found, not_gaussian = self.gaussian
            if not (not_gaussian or found.obstacle):
                reason += ", and the latents can be integrated out"
                return Choice("optimize", reason, {"estimate": []})
        return None

    def _approximations(self, reason: str, *, is_last_resort: bool) -> Iterator[Choice]:
        """The approximate engines to try. `is_last_resort` means that no sampler applies."""
        if not (self.continuous or self.problem.param_names):
            if self.verdict("bp").applies:
                yield Choice("bp", f"{reason}, and elimination costs too much")
            return
        is_closed_form = bool(self.problem.latents) and applicability.is_closed_form(self.problem)
        if is_closed_form:
            yield Choice("vbem", f"{reason}, and every update has a closed form")
        if self.verdict("svi").applies:
            yield from self._normals(reason, is_last_resort)
        elif is_last_resort and not is_closed_form and self._mean_field.applies:
            yield Choice("vbem", reason)

    def _normals(self, reason: str, is_last_resort: bool) -> Iterator[Choice]:
        """Normal approximations. Mean field understates sds, so it is offered only if need be."""
        sites = [self.problem.sites[name] for name in self.continuous]
        dimension = sum(site.size for site in sites)
        if dimension <= _MOST_FULL_RANK:
            yield Choice("svi", reason, {"guide": guides.FullRank()})
            if is_last_resort and dimension:
                yield Choice("svi", "a flow can follow skew and curves", {"guide": guides.Flow()})
        elif is_last_resort or any(site.is_weight for site in sites):
            yield Choice("svi", reason, {"guide": guides.MeanField()})
            if dimension <= _MOST_DENSE:
                yield Choice("svi", "it keeps the correlations", {"guide": guides.FullRank()})
        elif dimension <= _MOST_DENSE:
            yield Choice("laplace", reason)

    def _samplers(self) -> Iterator[Choice]:
        first = self._sampler()
        if first is None:
            return
        yield first
        if first.engine == "gibbs" and self.continuous and self.verdict("mcmc").applies:
            yield Choice("mcmc", "it moves correlated latents together", {"kernel": NUTS()})
        if self.continuous and self.verdict("smc").applies:
            yield Choice("smc", "it weighs separate modes", is_for_modes=True)

    def _sampler(self) -> Choice | None:
        thin = {"thin": _SWEEPS_PER_DRAW} if self.size <= _SMALL else {}
        options = {"kernel": Gibbs(), **thin}
        if self._largeness and not self.has_discrete:
            # With many rows the latents are so correlated that one-at-a-time updates hardly move.
            return Choice("mcmc", "all the latents are continuous", {"kernel": NUTS()})
        if not self.verdict("gibbs").applies:
            nuts = Choice("mcmc", "the model has no Gibbs updates", {"kernel": NUTS()})
            return nuts if self.verdict("mcmc").applies else None
        derived = {k for x in self.gibbs_updates if isinstance(x, ConjugateDraw) for k in x.names}
        others = [name for name in self.continuous if name not in derived]
        if self.continuous and not others:
            return Choice("gibbs", "every continuous latent has a conjugate conditional", options)
        if self.discrete.obstacle or not others:
            return Choice("gibbs", f"{listed(self.discrete.names)} cannot be summed out", options)
        reason = f"{others[0]!r} has no conjugate conditional"
        reason += f", and {listed(self.discrete.names)} can be summed out" * self.has_discrete
        return Choice("mcmc", reason, {"kernel": NUTS()})
