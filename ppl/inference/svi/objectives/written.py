"""Single-draw estimates of the ELBO, as traceable functions of the unconstrained parameters."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ppl import distributions as dist
from ppl.distributions.kl import has_closed_form
from ppl.effects import Handler, Site, Trace
from ppl.effects.recording import total
from ppl.effects.stack import Forward
from ppl.errors import ModelError
from ppl.inference.accuracy.candidates import Candidate
from ppl.inference.accuracy.report import Accuracy
from ppl.inference.core.density import Density, checked_init
from ppl.inference.core.gaussians import normal_posterior
from ppl.inference.core.parameters import Layout, Parameters
from ppl.inference.core.pareto_k import Verdict, judge
from ppl.inference.guides.covariances import Covariance
from ppl.inference.svi import checks
from ppl.inference.svi.noise import Minibatches, Noise, NoiseShape, Rows
from ppl.inference.svi.objectives.rows import Terms, judge_rows
from ppl.inference.svi.open_data import eliminated
from ppl.inference.svi.written.accuracy import prepare_check
from ppl.inference.svi.written.sampling import Guided, Sampler
from ppl.results.posteriors.kinds import Posterior
from ppl.results.prediction.matching import row_plates
from ppl.results.scoring.ratios import LogRatios
from ppl.runtime.jaxpr import blocks
from ppl.runtime.program import stage
from ppl.runtime.user_code.source import at
from ppl.structure.graphs.models import placeholders
from ppl.tracing.problem import Problem, Values
from ppl.tracing.survey import SiteInfo
from ppl.tracing.unconstrained import Space


class Result(NamedTuple):
    """The posterior and the params that a fitted guide represents.

    `candidate()` prepares the guide for the accuracy check. It may instead return a finished
    `Accuracy`, or None for a point estimate.
    """

    posterior: Posterior
    params: dict[str, Any]
    candidate: Callable[[], Candidate | Accuracy | None] = lambda: None


def normal_result(
    density: Density,
    point: np.ndarray,
    covariance: Covariance,
    seed: int,
    has_one_mode: bool = False,
) -> Result:
    """A normal guide. `point` holds its mean, and then the model's free params."""
    params, loc = density.params_at(point), point[: density.latent_size]
    posterior = normal_posterior(density.target, loc, covariance, params, seed)

    def candidate() -> Candidate:
        normal = Candidate.of_normal(density, point, covariance, posterior)
        return replace(normal, has_one_mode=has_one_mode)

    return Result(posterior, params, candidate)


class Bound(Protocol):
    """A variational objective.

    `free` holds the unconstrained parameters, as a pytree like `start`. `rows` is a minibatch, or
    is empty for all the data.
    """

    start: Any
    layout: Layout
    parameters: Parameters
    is_network: bool
    bounds_evidence: bool  # false if the guide has a point mass

    def noise_shape(self, rows: Rows) -> NoiseShape: ...

    def elbo(self, free: Any, noise: Noise, rows: Rows) -> Any:
        """An estimate that is unbiased, as is its gradient."""

    def fault(self, free: Any, noise: Noise, rows: Rows) -> str | None:
        """Say which site keeps this estimate or its gradient from being finite, if one does."""

    def result(self, free: Any, seed: int) -> Result: ...


class CurvedBound(Bound, Protocol):
    """A bound whose curvature can be measured on fixed draws, for Newton steps."""

    @property
    def latents(self) -> Mapping[str, SiteInfo]:
        """The model's sites that the guide draws."""

    @property
    def keyed(self) -> Collection[str]:
        """Those of them that are drawn from a random key, and not from normal noise."""

    def elbo(self, free: Any, noise: Noise, rows: Rows, looseness: Any = None) -> Any:
        """The estimate. `looseness` is the share of the score term kept; see `held_still`."""

    def blame_param(self, position: int) -> str:
        """A message that names the parameter whose gradient is not finite at this position."""


class WrittenBound:
    """The ELBO of a guide that the user wrote as a function."""

    particles = 1  # the draws of the guide that one estimate takes
    _takes_divergences = True  # whether to use closed-form KL divergences where they are better

    def __init__(
        self, problem: Problem, guide: Problem, minibatches: Minibatches, init: Values | None
    ) -> None:
        checks.check_sites(problem, guide)
        self.problem, self.guide = problem, guide
        names = [*guide.param_names, *problem.param_names]
        self.init = checked_init(init, names, "param (a guide of your own starts at its params)")
        self.parameters = Parameters(guide, problem, init=self.init)
        self.start, self.layout = self.parameters.start, self.parameters.layout
        if not self.layout.size:
            raise ModelError(
                "There is nothing to learn: neither the guide nor the model has a ppl.param that "
                "holds floating numbers. Build the guide's distributions from ppl.param values."
            )
        shapes = [
            s for site in guide.latents.values() for s in (site.shape, site.unconstrained_shape)
        ]
        finite = [site for site in guide.latents.values() if site.finite]
        shapes += [(*s.shape, int(s.bounds[1] - s.bounds[0]) + 1) for s in finite]
        self.is_network = self.parameters.is_network([s for s in shapes if s is not None])
        self.discrete = [name for name, site in guide.latents.items() if site.discrete]
        lacking = [name for name in problem.latents if name not in guide.latents]
        self._hidden = eliminated(problem, lacking) if lacking else None
        self._stand_ins = lambda rows: placeholders(problem, lacking, rows)
        params = self.parameters.values(self.start)
        self.samplers = {False: Sampler(guide, params)}
        self.latents = {name: problem.sites[name] for name in guide.latents}
        self.keyed = self.samplers[False].keyed
        self.first_rows = minibatches.rows(0)
        if minibatches:
            self.samplers[True] = Sampler(guide, params, self.first_rows)
        self._plan(params)

    def _plan(self, params: Values) -> None:
        """Check the guide's distributions, and choose how each site's log q is treated."""
        latents, closed, points = self.guide.latents, set(), set()
        self._watched: set[str] = set()  # the sites whose draws may leave the model's support

        def distributions(noise: Noise) -> dict[str, Any]:
            guided = self.samplers[False].run(params, noise, None)
            for name in latents:
                checks.check_gradient_flows(guided[name])
            run = self._run_model(params, {name: guided[name].value for name in latents}, {})
            for name in latents:
                q, p = guided[name].distribution, run[name].distribution
                if not checks.support_is_proven(name, run, guided) or latents[name].support_moves:
                    self._watched.add(name)
                if isinstance(checks.core(q), dist.Delta):
                    points.add(name)
                elif has_closed_form(q, p) and _same_terms(guided[name], run[name]):
                    closed.add(name)
            return {name: (guided[name].distribution, run[name].distribution) for name in closed}

        traced, structure = blocks.trace_block(distributions, self.noise_shape({}).zeros())
        random = blocks.dependents(traced.block, traced.block.inputs)
        moves = structure.unflatten([slot in random for slot in traced.block.outputs])
        # A prior that depends on other latents may be correlated with the site under the guide.
        valid = {name for name, (_, p) in moves.items() if not any(jax.tree.leaves(p))}
        # Dropping the score term of log q ("sticking the landing") biases the gradient if the
        # parameters move the support.
        unsticky = points | {name for name, site in latents.items() if site.support_moves}
        # Dropping it removes all noise only if the guide can match the posterior exactly. A network
        # hardly can, so there closed-form KL divergences are preferred.
        is_better = self.is_network and self._takes_divergences
        self.analytic = (valid if is_better else set()) - unsticky - self._watched
        self.sticky = set(latents) - unsticky - self.analytic - set(self.discrete)
        self.bounds_evidence = not points

    def noise_shape(self, rows: Rows) -> NoiseShape:
        return self.samplers[bool(rows)].noise_shape

    def elbo(self, free: Any, noise: Noise, rows: Rows, looseness: Any = None) -> Any:
        """The estimate. `looseness` is the share of the score term kept; see `held_still`."""
        params = self.parameters.constrain(free)
        guided = self.samplers[bool(rows)].run(params, noise, rows)
        return total(self.terms(params, guided, rows, self.held(free, looseness)))

    def held(self, free: Any, looseness: Any = None) -> Values:
        """The constrained params with their gradient stopped, for evaluating log q."""
        return self.parameters.constrain(held_still(free, looseness))

    def terms(self, params: Values, guided: Trace, rows: Rows, held: Values | None) -> Terms:
        """The ELBO's terms for one run of the guide; if `held` is None, plain log p and -log q."""
        latents = {name: guided[name].value for name in self.guide.latents}
        log_q = {name: guided[name].log_prob for name in latents}
        analytic = set() if held is None else self.analytic
        if held is not None and self.sticky:
            again = self.samplers[bool(rows)].run(held, None, rows, latents)
            log_q |= {name: again[name].log_prob for name in latents if name in self.sticky}
        terms: Terms = {}
        if analytic or self._watched:
            run = self._run_model(params, latents, rows)
            for name in filter(analytic.__contains__, latents):
                divergence = dist.kl_divergence(guided[name].distribution, run[name].distribution)
                scale = 1 if run[name].scale is None else run[name].scale
                log_q[name] = run[name].log_prob + scale * divergence
            for name in filter(self._watched.__contains__, latents):
                terms["support", name] = jnp.where(_inside(run[name]), 0.0, -jnp.inf)
        model = self._model_terms(params, latents, rows)
        terms |= {("model", name): x for name, x in model.items()}
        return terms | {("guide", name): -x for name, x in log_q.items()}

    def _own(self, params: Values) -> dict[str, Any]:
        return {name: params[name] for name in self.problem.param_names}

    def _run_model(self, params: Values, latents: Values, rows: Rows) -> Any:
        values = {**self._own(params), **self._stand_ins(rows), **latents}
        return self.problem.trace(values, batches=rows)

    def _model_terms(self, params: Values, latents: Values, rows: Rows) -> dict[str, Any]:
        """The model's log terms by site, or one unnamed term if some latents are summed out."""
        values = {**self._own(params), **latents}
        if self._hidden is not None:
            return {"": self._hidden.log_joint(values, batches=rows)}
        return self.problem.log_terms(values, batches=rows)

    def _log_joint(self, params: Values, latents: Values, rows: Rows) -> Any:
        return total(self._model_terms(params, latents, rows))

    def fault(self, free: Any, noise: Noise, rows: Rows, kept: Values | None = None) -> str | None:
        params = self.parameters.values(free)

        def inspect(noise: Noise, rows: Rows) -> Any:
            guided = self.samplers[bool(rows)].run(params, noise, rows, kept)
            latents = {name: guided[name].value for name in self.guide.latents}
            smooth = {name: x for name, x in latents.items() if name not in self.discrete}
            slopes = jax.grad(lambda x: self._log_joint(params, latents | x, rows))(smooth)
            own = {name: guided[name].log_prob for name in latents}
            return latents, own, self._log_joint(params, latents, rows), slopes

        latents, own, log_joint, slopes = stage(inspect, noise, rows).on_host(noise, rows)
        note = " (Rows are counted within the minibatch.)" if rows else ""
        if not all(np.isfinite(terms).all() for terms in own.values()):
            given = {**{name: params[name] for name in self.guide.param_names}, **latents}
            return f"In the guide:{note} " + _fault(self.guide, given, rows)
        given = {**self._own(params), **self._stand_ins(rows), **latents}
        cause = _fault(self.problem, given, rows)
        if not np.isfinite(log_joint) or cause.startswith("Site"):
            return f"In the model:{note} {cause}"
        for name, slope in slopes.items():
            if not np.isfinite(slope).all():
                return (
                    f"The gradient for site {name!r} is not finite. Look for a sqrt, log or "
                    "division at 0, also on the unused branch of a jnp.where."
                    + at(self.problem.sites[name].line)
                )
        return None

    def blame_param(self, position: int) -> str:
        return (
            f"The gradient for the param {self.parameters.owner(position)!r} is not finite. Look "
            "for a sqrt, log or division at 0, also on the unused branch of a jnp.where."
        )

    def result(self, free: Any, seed: int) -> Result:
        params = self.parameters.values(free)
        posterior = Guided(self.problem, self.samplers[False], params, seed)
        if self.bounds_evidence:
            posterior.verdict = self._verdict(params, seed, posterior.amortised)
        sampler = self.samplers[False]

        def log_weight(noise: Noise) -> Any:
            return total(self.terms(params, sampler.run(params, noise, {}), {}, None))

        def reference_noise() -> Noise:
            return sampler.independent_noise(next(iter(posterior.chains.values())).shape[1], seed)

        if self.bounds_evidence and self.guide.latents:
            posterior.log_ratios = LogRatios.if_local(log_weight, reference_noise)
        return Result(
            posterior, params, lambda: prepare_check(posterior, sampler, log_weight, seed)
        )

    def _verdict(self, params: Values, seed: int, amortised: bool) -> Verdict:
        def terms(rows: Rows) -> Callable[[Noise], Terms]:
            sampler = self.samplers[bool(rows)]
            return lambda noise: self.terms(params, sampler.run(params, noise, rows), rows, None)

        latents = self.problem.latents.values()
        for plate in sorted(row_plates(self.problem)) if amortised and not self._hidden else ():
            if latents and all(plate in site.axes for site in latents):
                rows = self.first_rows if list(self.first_rows) == [plate] else {}
                sampler = self.samplers[bool(rows)]
                return judge_rows(self.problem, plate, sampler, params, rows, terms(rows), seed)
        noise = self.samplers[False].independent_noise
        return judge(self.problem, lambda x: total(terms({})(x)), lambda r, n: noise(n, r), seed)


def held_still(free: Any, looseness: Any = None) -> Any:
    """The parameters for log q, through which only the share `looseness` of the gradient flows.

    That part of the gradient, the score term, has mean zero, so leaving it out removes noise
    (Roeder, Wu and Duvenaud, 2017). None or 0 leaves it out, and 1 gives the full gradient.
    """

    def held(x: jax.Array) -> jax.Array:
        still = jax.lax.stop_gradient(x)
        return still if looseness is None else still + looseness * (x - still)

    return jax.tree.map(held, free)


def _inside(site: Site) -> Any:
    return site.distribution.support.check(site.value)


def _same_terms(guided: Site, site: Site) -> bool:
    """Whether the site has the same plates in guide and model, with no mask or scale of its own."""
    plates = [[plate.name for plate in each.plates] for each in (guided, site)]
    plain = all(each.mask is None and not each.has_own_scale for each in (guided, site))
    return plain and plates[0] == plates[1]


class _OnRows(Handler):
    def __init__(self, function: Callable[..., Any], rows: Rows) -> None:
        super().__init__(function)
        self.rows = rows

    def handle(self, request: Site, forward: Forward) -> Site:
        site = forward(request)
        return site.replace(value=self.rows.get(site.name)) if site.kind == "plate" else site


def _fault(problem: Problem, values: Values, rows: Rows) -> str:
    on_rows = replace(problem, model=_OnRows(problem.model, rows))
    return Space(on_rows, ()).fault_at(np.zeros(0), values)
