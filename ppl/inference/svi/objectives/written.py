"""The ELBO of a written guide, estimated from one draw."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from ppl import distributions as dist
from ppl.distributions.kl import has_closed_form
from ppl.effects import Handler, Site, Trace
from ppl.effects.recording import total
from ppl.effects.stack import Forward
from ppl.errors import ModelError
from ppl.inference.core.density import checked_init
from ppl.inference.core.parameters import Parameters
from ppl.inference.core.pareto_k import ParetoDiagnostics, pareto_diagnostics
from ppl.inference.guides.base import Params
from ppl.inference.svi.noise import Minibatches, Noise, NoiseShape, Rows
from ppl.inference.svi.objectives.base import Result, detached, gradient_not_finite
from ppl.inference.svi.objectives.rows import Terms, pareto_k_by_row
from ppl.inference.svi.open_data import eliminated
from ppl.inference.svi.written.accuracy import prepare_check
from ppl.inference.svi.written.checks import (
    check_gradient_flows,
    check_sites,
    support_is_proven,
    unwrapped,
)
from ppl.inference.svi.written.sampling import GuidePosterior, Sampler, depends_on_noise
from ppl.results.prediction.matching import row_plates
from ppl.results.scoring.ratios import LogRatios
from ppl.runtime.program import stage
from ppl.runtime.types import AnyArray, Model
from ppl.runtime.user_code.source import at
from ppl.structure.graphs.models import placeholders
from ppl.tracing.problem import Problem, Values
from ppl.tracing.unconstrained import Space


class WrittenBound:
    """The ELBO of a guide that the user wrote as a function."""

    particles = 1
    _uses_analytic_kl = True  # whether to use closed-form KL divergences where they are better

    def __init__(
        self, problem: Problem, guide: Problem, minibatches: Minibatches, init: Values | None
    ) -> None:
        check_sites(problem, guide)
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
        self._summed_out = eliminated(problem, lacking) if lacking else None
        self._placeholders = lambda rows: placeholders(problem, lacking, rows)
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
        self._checked_supports: set[str] = (
            set()
        )  # the sites whose draws may leave the model's support

        def distributions(noise: Noise) -> dict[str, tuple[dist.Distribution, dist.Distribution]]:
            guided = self.samplers[False].run(params, noise, None)
            for name in latents:
                check_gradient_flows(guided[name])
            run = self._run_model(params, {name: guided[name].value for name in latents}, {})
            for name in latents:
                q, p = guided[name].distribution, run[name].distribution
                if not support_is_proven(name, run, guided) or latents[name].support_varies:
                    self._checked_supports.add(name)
                if isinstance(unwrapped(q), dist.Delta):
                    points.add(name)
                elif has_closed_form(q, p) and _same_terms(guided[name], run[name]):
                    closed.add(name)
            return {name: (guided[name].distribution, run[name].distribution) for name in closed}

        is_random = depends_on_noise(distributions, self.noise_shape({}).zeros())
        # A prior that depends on other latents may be correlated with the site under the guide.
        valid = {name for name, (_, p) in is_random.items() if not any(jax.tree.leaves(p))}
        # Dropping the score term of log q ("sticking the landing") biases the gradient if the
        # parameters move the support.
        needs_score = points | {name for name, site in latents.items() if site.support_varies}
        # Dropping it removes all noise only if the guide can match the posterior exactly. A network
        # hardly can, so there closed-form KL divergences are preferred.
        is_better = self.is_network and self._uses_analytic_kl
        self.analytic = (valid if is_better else set()) - needs_score - self._checked_supports
        # the sites whose score term is dropped
        self.sticky = set(latents) - needs_score - self.analytic - set(self.discrete)
        self.bounds_evidence = not points

    def noise_shape(self, rows: Rows) -> NoiseShape:
        return self.samplers[bool(rows)].noise_shape

    def elbo(
        self, free: Params, noise: Noise, rows: Rows, score_weight: jax.Array | None = None
    ) -> jax.Array:
        """The estimate. `score_weight` is the share of the score term kept; see `detached`."""
        params = self.parameters.constrain(free)
        guided = self.samplers[bool(rows)].run(params, noise, rows)
        return total(self.terms(params, guided, rows, self.detached_params(free, score_weight)))

    def detached_params(self, free: Params, score_weight: jax.Array | None = None) -> Values:
        """The constrained params with their gradient stopped, for evaluating log q."""
        return self.parameters.constrain(detached(free, score_weight))

    def terms(self, params: Values, guided: Trace, rows: Rows, frozen: Values | None) -> Terms:
        """The ELBO's terms for one run of the guide.

        `frozen` comes from `detached_params`. If it is None, the terms are plain log p and -log q.
        """
        latents = {name: guided[name].value for name in self.guide.latents}
        log_q = {name: guided[name].log_prob for name in latents}
        analytic = set() if frozen is None else self.analytic
        if frozen is not None and self.sticky:
            again = self.samplers[bool(rows)].run(frozen, None, rows, latents)
            log_q |= {name: again[name].log_prob for name in latents if name in self.sticky}
        terms: Terms = {}
        if analytic or self._checked_supports:
            run = self._run_model(params, latents, rows)
            for name in filter(analytic.__contains__, latents):
                divergence = dist.kl_divergence(guided[name].distribution, run[name].distribution)
                scale = 1 if run[name].scale is None else run[name].scale
                log_q[name] = run[name].log_prob + scale * divergence
            for name in filter(self._checked_supports.__contains__, latents):
                is_inside = run[name].distribution.support.check(run[name].value)
                terms["support", name] = jnp.where(is_inside, 0.0, -jnp.inf)
        model = self._model_terms(params, latents, rows)
        terms |= {("model", name): x for name, x in model.items()}
        return terms | {("guide", name): -x for name, x in log_q.items()}

    def _model_params(self, params: Values) -> Values:
        return {name: params[name] for name in self.problem.param_names}

    def _run_model(self, params: Values, latents: Values, rows: Rows) -> Trace:
        values = {**self._model_params(params), **self._placeholders(rows), **latents}
        return self.problem.trace(values, batches=rows)

    def _model_terms(self, params: Values, latents: Values, rows: Rows) -> Mapping[str, AnyArray]:
        """The model's log terms by site, or one unnamed term if some latents are summed out."""
        values = {**self._model_params(params), **latents}
        if self._summed_out is not None:
            return {"": self._summed_out.log_joint(values, batches=rows)}
        return self.problem.log_terms(values, batches=rows)

    def _log_joint(self, params: Values, latents: Values, rows: Rows) -> jax.Array:
        return total(self._model_terms(params, latents, rows))

    def diagnose(
        self, free: Params, noise: Noise, rows: Rows, kept: Values | None = None
    ) -> str | None:
        params = self.parameters.values(free)

        def inspect(noise: Noise, rows: Rows) -> tuple[Values, Values, jax.Array, Values]:
            guided = self.samplers[bool(rows)].run(params, noise, rows, kept)
            latents = {name: guided[name].value for name in self.guide.latents}
            continuous = {name: x for name, x in latents.items() if name not in self.discrete}
            gradients = jax.grad(lambda x: self._log_joint(params, latents | x, rows))(continuous)
            own = {name: guided[name].log_prob for name in latents}
            return latents, own, self._log_joint(params, latents, rows), gradients

        latents, own, log_joint, gradients = stage(inspect, noise, rows).on_host(noise, rows)
        note = " (Rows are counted within the minibatch.)" if rows else ""
        if not all(np.isfinite(terms).all() for terms in own.values()):
            given = {**{name: params[name] for name in self.guide.param_names}, **latents}
            return f"In the guide:{note} " + _explain_density(self.guide, given, rows)
        given = {**self._model_params(params), **self._placeholders(rows), **latents}
        cause = _explain_density(self.problem, given, rows)
        if not np.isfinite(log_joint) or cause.startswith("Site"):
            return f"In the model:{note} {cause}"
        for name, gradient in gradients.items():
            if not np.isfinite(gradient).all():
                return gradient_not_finite(f"site {name!r}") + at(self.problem.sites[name].line)
        return None

    def explain_gradient(self, position: int) -> str:
        return gradient_not_finite(f"the param {self.parameters.owner(position)!r}")

    def result(self, free: Params, seed: int) -> Result:
        params = self.parameters.values(free)
        posterior = GuidePosterior(self.problem, self.samplers[False], params, seed)
        if self.bounds_evidence:
            posterior.verdict = self._pareto_k(params, seed, posterior.amortised)
        sampler = self.samplers[False]

        def log_weight(noise: Noise) -> jax.Array:
            return total(self.terms(params, sampler.run(params, noise, {}), {}, None))

        def reference_noise() -> Noise:
            return sampler.independent_noise(next(iter(posterior.chains.values())).shape[1], seed)

        if self.bounds_evidence and self.guide.latents:
            posterior.log_ratios = LogRatios.if_local(log_weight, reference_noise)
        return Result(
            posterior, params, lambda: prepare_check(posterior, sampler, log_weight, seed)
        )

    def _pareto_k(self, params: Values, seed: int, amortised: bool) -> ParetoDiagnostics:
        def terms(rows: Rows) -> Callable[[Noise], Terms]:
            sampler = self.samplers[bool(rows)]
            return lambda noise: self.terms(params, sampler.run(params, noise, rows), rows, None)

        latents = self.problem.latents.values()
        for plate in sorted(row_plates(self.problem)) if amortised and not self._summed_out else ():
            if latents and all(plate in site.axes for site in latents):
                rows = self.first_rows if list(self.first_rows) == [plate] else {}
                sampler = self.samplers[bool(rows)]
                return pareto_k_by_row(
                    self.problem, plate, sampler, params, rows, terms(rows), seed
                )
        noise = self.samplers[False].independent_noise
        return pareto_diagnostics(
            self.problem, lambda x: total(terms({})(x)), lambda r, n: noise(n, r), seed
        )


def _same_terms(guided: Site, site: Site) -> bool:
    """Whether the site has the same plates in guide and model, with no mask or scale of its own."""
    plates = [[plate.name for plate in each.plates] for each in (guided, site)]
    plain = all(each.mask is None and not each.has_own_scale for each in (guided, site))
    return plain and plates[0] == plates[1]


class _OnRows(Handler):
    """Gives each plate the rows of a minibatch."""

    def __init__(self, function: Model, rows: Rows) -> None:
        super().__init__(function)
        self.rows = rows

    def handle(self, request: Site, forward: Forward) -> Site:
        site = forward(request)
        return site.replace(value=self.rows.get(site.name)) if site.kind == "plate" else site


def _explain_density(problem: Problem, values: Values, rows: Rows) -> str:
    on_rows = replace(problem, model=_OnRows(problem.model, rows))
    return Space(on_rows, ()).explain_non_finite(np.zeros(0), values)
