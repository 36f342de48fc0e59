"""Choosing the sites that make up a model's latent Gaussian field."""

from collections.abc import Iterable, Iterator

from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.blocks import Block, Loop
from ppl.structure.fields.degrees import (
    LINEAR,
    PRODUCTS,
    QUADRATIC,
    SCALINGS,
    Degrees,
    find_degrees,
)
from ppl.structure.rewrites.traced import TracedModel

LARGE_SITE = 8  # A site with fewer entries joins a field only if it is added to it.
_MOST_SITES = 64  # Each site takes a pass over the program, so only the largest are tried.


def choose_sites(model: TracedModel) -> list[str]:
    """Return a set of sites that are jointly normal given all the others, in the model's order.

    Sites are added from the largest down. So where two of them multiply each other, the smaller
    becomes a hyperparameter.
    """
    sizes = {name: model.size(slot) for name, slot in model.free.items()}
    parameters = [slot for rows in model.rows.values() for slot in rows.parameters]
    other_terms = [slot for name, slot in model.totals.items() if name not in model.rows]
    # These must stay linear. Inside an observed site's density the field may do anything.
    protected = blocks.leading_to(model.block, parameters + other_terms).reads()
    chosen: list[str] = []
    degrees: Degrees = {}
    for name in sorted(sizes, key=lambda name: -sizes[name])[:_MOST_SITES]:
        if not sizes[name] or (sizes[name] < LARGE_SITE and not chosen):
            break
        trial = degrees_in(model, [*chosen, name])
        spoiled = {slot for slot, degree in degrees.items() if trial[slot] > degree}
        if sizes[name] >= LARGE_SITE:
            suits = spoiled.isdisjoint(protected)
        else:
            own = degrees_in(model, [name])
            suits = not spoiled and any(degrees.get(slot) == LINEAR for slot in own)
        is_normal = all(trial.get(model.totals[k], 0) <= QUADRATIC for k in [*chosen, name])
        if suits and is_normal and _carries_are_linear(model.block, trial):
            chosen, degrees = [*chosen, name], trial
    return [name for name in model.free if name in chosen]


def degrees_in(model: TracedModel, sites: Iterable[str]) -> Degrees:
    """The degree of each slot in the unconstrained values of some sites."""
    return find_degrees(model.block, model.types, [model.free[name] for name in sites])


def is_centred(model: TracedModel, sites: list[str]) -> bool:
    """Whether hyperparameters scale some large site of a field inside a prior or a factor."""
    observed = model.problem.of_kind("observe")
    priors = [slot for name, slot in model.totals.items() if name not in observed]
    return _is_scaled_before(model, sites, priors)


def is_noncentred(model: TracedModel, sites: list[str]) -> bool:
    """Whether hyperparameters scale some large site on its way into an observed site's parameters.

    So the noise of a regression does not count.
    """
    parameters = [slot for rows in model.rows.values() for slot in rows.parameters]
    return _is_scaled_before(model, sites, parameters)


def _is_scaled_before(model: TracedModel, sites: list[str], ends: list[int]) -> bool:
    large = [name for name in sites if model.size(model.free[name]) >= LARGE_SITE]
    degrees, in_field = degrees_in(model, large), degrees_in(model, sites)
    hyperparameters = [slot for name, slot in model.free.items() if name not in sites]
    varying = blocks.dependents(model.block, hyperparameters) - in_field.keys()
    return any(
        (operation.name in PRODUCTS or operation.name in SCALINGS)
        and degrees.get(operation.outputs[0]) in (LINEAR, QUADRATIC)
        and not varying.isdisjoint(operation.inputs)
        for operation in blocks.leading_to(model.block, ends).operations()
    )


def _loops(block: Block) -> Iterator[Loop]:
    for step in block.steps:
        if isinstance(step, Loop):
            yield step
            yield from _loops(step.body)


def _carries_are_linear(block: Block, degrees: Degrees) -> bool:
    carries = (slot for loop in _loops(block) for slot in loop.body.inputs[: loop.carried])
    return all(degrees.get(slot, 0) <= LINEAR for slot in carries)
