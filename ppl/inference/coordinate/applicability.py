"""Whether `vbem` and `em` can fit a model, and how. Call these in the precision of the run."""

from collections.abc import Collection

from ppl.errors import ModelError, StructureError
from ppl.inference.coordinate.derived import Derived, row_latents
from ppl.tracing.problem import Problem


def usual_estimates(problem: Problem) -> list[str]:
    """Return the latents that `em.fit` estimates by default."""
    rows = row_latents(problem)
    return [
        name for name, site in problem.latents.items() if not site.discrete and name not in rows
    ]


def require_estimates(problem: Problem, estimated: Collection[str]) -> None:
    if not estimated and not problem.param_names:
        raise ModelError(
            "There is nothing for em.fit to estimate: no param, and no continuous latent outside "
            "the rows of the data. Name some with estimate=, or use exact.fit or vbem.fit."
        )


def vbem_obstacle(problem: Problem) -> str | None:
    """Return why `vbem.fit` and `vmp.fit` reject a model, or None if they accept it."""
    try:
        Derived(problem)
    except (ModelError, StructureError) as error:
        return str(error)
    return None


def em_obstacle(problem: Problem) -> str | None:
    """Return why `em.fit` rejects a model, or None if it accepts it."""
    try:
        require_estimates(problem, usual_estimates(problem))
        Derived(problem, usual_estimates(problem))
    except (ModelError, StructureError) as error:
        return str(error)
    return None


def describe_updates(problem: Problem) -> tuple[str, ...]:
    """A line for each update of `vbem.fit`. It raises the error that `vbem_obstacle` reports."""
    return Derived(problem).describe()


def is_closed_form(problem: Problem) -> bool:
    """Whether `vbem.fit` takes a model, and all its latents have closed-form updates."""
    try:
        return all(unit.is_point for unit in Derived(problem).smooth)
    except (ModelError, StructureError):
        return False
