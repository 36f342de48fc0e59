"""Deciding which missing observations become latents in a fit."""

from dataclasses import replace

import numpy as np

from ppl.distributions.arrays import last_axes
from ppl.errors import ModelError
from ppl.tracing.missing.gaps import Gap
from ppl.tracing.missing.reading import Reading
from ppl.tracing.observations import observations
from ppl.tracing.problem import Problem
from ppl.tracing.survey import Survey


def find_gaps(problem: Problem, found: Survey) -> dict[str, Gap]:
    """Return a `Gap` for each observed site whose missing entries the model uses."""
    observed = [name for name, site in problem.of_kind("observe").items() if site.has_data]
    observed = [name for name in observed if not found.facts[name]["is_filled"]]
    present = {name: _present(found, name) for name in observed}
    missing = {name: _missing(found, name, present[name]) for name in observed}
    missing = {name: flags for name, flags in missing.items() if flags.any()}
    if not missing:
        return {}
    try:
        reading = Reading(problem, missing)
    except ModelError as error:
        raise ModelError(
            f"Site {next(iter(missing))!r} has missing values, so what ppl.observe returns for it "
            f"is a latent. To test for gaps, use the model's own argument. {error}"
        ) from None
    others = problem.of_kind("sample", "observe", "factor", "deterministic").keys() - missing
    imputed = reading.ancestors({name: present[name] for name in missing}, others)
    values = {name: found.notes()[name]["value"] for name in missing if name in reading.used}
    gaps = {name: reading.gap(name, imputed[name], seen) for name, seen in values.items()}
    return {
        name: replace(gap, in_place=_is_summed_in_minibatches(problem, name, gap))
        for name, gap in gaps.items()
    }


def read_but_not_imputed(problem: Problem) -> list[str]:
    """List the sites whose missing values some term reads, in a problem that imputes nothing."""
    if problem.gaps or all(site.complete for site in problem.of_kind("observe").values()):
        return []
    missing = {name: np.isnan(x) for name, x in observations(problem).items()}
    missing = {name: x for name, x in missing.items() if not problem.sites[name].complete}
    others = problem.of_kind("sample", "observe", "factor").keys() - missing
    try:
        read = Reading(problem, missing).ancestors({k: ~x for k, x in missing.items()}, others)
    except ModelError:
        return []  # the model reads them in NumPy, where they cannot be traced
    return [name for name, flags in read.items() if flags.any()]


def _is_summed_in_minibatches(problem: Problem, name: str, gap: Gap) -> bool:
    """Whether the imputed values have finitely many states and are in a plate with minibatches."""
    support, plates = gap.prior.support, filter(None, problem.sites[name].axes)
    is_finite = support.is_discrete and all(isinstance(end, int) for end in support.bounds)
    is_batched = any(problem.plates[plate].batch_size for plate in plates)
    return is_finite and is_batched and bool(gap.imputed.any())


def _present(found: Survey, name: str) -> np.ndarray:
    """Return which entries count in the likelihood, or may count if the mask depends on latents."""
    notes = found.notes()[name]
    if notes["present"] is None or found.depends[name]["present"]:
        return ~np.isnan(notes["value"])
    return notes["present"]


def _missing(found: Survey, name: str, present: np.ndarray) -> np.ndarray:
    """Return which entries are missing.

    These are the NaN entries, and also the masked entries of a partly observed event if its
    distribution cannot marginalise them out.
    """
    facts, missing = found.facts[name], np.isnan(found.notes()[name]["value"])
    if facts["allows_partial"] and not facts["has_chain"]:
        return missing
    return missing | (~present & present.any(last_axes(facts["event_dim"]), keepdims=True))
