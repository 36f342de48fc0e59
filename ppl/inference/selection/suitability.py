"""Which engine suits a model best, and which to try after it."""

from collections.abc import Iterator

from ppl.errors import listed
from ppl.inference import guides, mcmc
from ppl.inference.coordinate.applicability import is_closed_form
from ppl.inference.core.analysis import ModelAnalysis
from ppl.inference.mcmc.gibbs.api import conjugate_sites
from ppl.inference.selection.choices import EXACT_FINITE, EXACT_GAUSSIAN, Choice
from ppl.inference.selection.engines import engine

_LARGE = 10**6  # numbers in one pass over the model, past which a sampler takes minutes
# A small model gets several sweeps per draw, since they cost less than compiling them.
_SWEEPS_PER_DRAW = 5
_MOST_FULL_RANK = 200  # the most coordinates for which a full-rank guide is quick
_MOST_DENSE = 2000  # the most coordinates for which a full covariance is affordable at all


def choices(analysis: ModelAnalysis) -> Iterator[Choice]:
    """Yield the engines to try in turn, each more exact than the last.

    That is exact inference where it is affordable, and else samplers. At large sizes,
    approximations come before the samplers. Each choice is worked out only when it is asked for.
    """
    problem = analysis.problem
    if analysis.nothing_to_fit:
        return
    if problem.simulators:
        if _applies("sbi", analysis):
            yield Choice("sbi", f"{problem.simulators[0]!r} can only be simulated")
    elif problem.chunks:
        yield from _approximations(analysis, "the data are read in parts", is_last_resort=True)
    elif problem.param_names:
        yield from _for_params(analysis)
    elif _may_be_exact(analysis) and _applies("exact", analysis):
        yield EXACT_FINITE if analysis.has_discrete else EXACT_GAUSSIAN
    else:
        if reason := _why_large(analysis):
            yield from _approximations(analysis, reason, is_last_resort=False)
        yield from _samplers(analysis)


def _applies(name: str, analysis: ModelAnalysis) -> bool:
    return engine(name).verdict(analysis).applies


def _may_be_exact(analysis: ModelAnalysis) -> bool:
    """A necessary condition for exact inference that needs no trace of the model."""
    sites = analysis.problem.latents.values()
    return all(site.finite for site in sites) or all(site.is_real for site in sites)


def _why_large(analysis: ModelAnalysis) -> str:
    """Why the model is too large to sample first, or "" if it is not."""
    for name, plate in analysis.problem.plates.items():
        if plate.batch_size:
            return f"plate {name!r} asks for minibatches"
    return f"each pass reads {analysis.size:,} numbers" if analysis.size > _LARGE else ""


def _for_params(analysis: ModelAnalysis) -> Iterator[Choice]:
    reason = f"{analysis.problem.param_names[0]!r} is a param to learn"
    if estimate := _point_estimate(analysis, reason):
        yield estimate
    else:
        yield from _approximations(analysis, reason, is_last_resort=True)


def _point_estimate(analysis: ModelAnalysis, reason: str) -> Choice | None:
    """Optimisation of the params alone, if all the latents can be removed exactly."""
    if any(plate.batch_size for plate in analysis.problem.plates.values()):
        return None
    if not analysis.continuous and not analysis.discrete.obstacle:
        summed = ", and the latents can be summed out" * analysis.has_discrete
        return Choice("optimize", reason + summed)
    if _may_be_exact(analysis) and not analysis.has_discrete:
        found, not_gaussian = analysis.gaussian
        if not (not_gaussian or found.obstacle):
            reason += ", and the latents can be integrated out"
            return Choice("optimize", reason, {"estimate": []})
    return None


def _approximations(
    analysis: ModelAnalysis, reason: str, *, is_last_resort: bool
) -> Iterator[Choice]:
    """The approximate engines to try. `is_last_resort` means that no sampler applies."""
    if not (analysis.continuous or analysis.problem.param_names):
        if _applies("bp", analysis):
            yield Choice("bp", f"{reason}, and elimination costs too much")
        return
    is_conjugate = bool(analysis.problem.latents) and is_closed_form(analysis)
    if is_conjugate:
        yield Choice("vbem", f"{reason}, and every update has a closed form")
    if _applies("svi", analysis):
        yield from _normals(analysis, reason, is_last_resort)
    elif is_last_resort and not is_conjugate and _applies("vbem", analysis):
        yield Choice("vbem", reason)


def _normals(analysis: ModelAnalysis, reason: str, is_last_resort: bool) -> Iterator[Choice]:
    """Normal approximations. Mean field understates sds, so it is offered only if need be."""
    sites = [analysis.problem.sites[name] for name in analysis.continuous]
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


def _samplers(analysis: ModelAnalysis) -> Iterator[Choice]:
    first = _first_sampler(analysis)
    if first is None:
        return
    yield first
    if first.engine == "gibbs" and analysis.continuous and _applies("mcmc", analysis):
        yield _nuts("it moves correlated latents together")
    if analysis.continuous and _applies("smc", analysis):
        yield Choice("smc", "it weighs separate modes", is_for_modes=True)


def _first_sampler(analysis: ModelAnalysis) -> Choice | None:
    if _why_large(analysis) and not analysis.has_discrete:
        # With many rows the latents are so correlated that one-at-a-time updates hardly move.
        return _nuts("all the latents are continuous")
    if not _applies("gibbs", analysis):
        return _nuts("the model has no Gibbs updates") if _applies("mcmc", analysis) else None
    conjugate = conjugate_sites(analysis)
    others = [name for name in analysis.continuous if name not in conjugate]
    if analysis.continuous and not others:
        return _gibbs(analysis, "every continuous latent has a conjugate conditional")
    finite = listed(analysis.discrete.names)
    if analysis.discrete.obstacle or not others:
        return _gibbs(analysis, f"{finite} cannot be summed out")
    summed = f", and {finite} can be summed out" * analysis.has_discrete
    return _nuts(f"{others[0]!r} has no conjugate conditional{summed}")


def _nuts(reason: str) -> Choice:
    return Choice("mcmc", reason)


def _gibbs(analysis: ModelAnalysis, reason: str) -> Choice:
    thin = {"thin": _SWEEPS_PER_DRAW} if analysis.is_small else {}
    return Choice("gibbs", reason, {"kernel": mcmc.Gibbs(), **thin})
