"""Finding a regression's coefficients, and the matrix through which they reach its predictor."""

from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.blocks import Operation
from ppl.runtime.jaxpr.moves import MOVES
from ppl.runtime.program import stage
from ppl.structure.fields.degrees import LINEAR, PRODUCTS, find_degrees
from ppl.structure.shrinkage.terms import Response, Terms
from ppl.tracing.problem import Values

_MOST_SITES = 32  # Each site takes a pass over the program, so only the largest are tried.
_DEEPEST = 200  # the most operations between a site and the predictor
# These keep the entries in their order, if they keep their number.
_ENTRYWISE = frozenset(["mul", "div", "neg", "reshape", "squeeze", "broadcast_in_dim", "copy"])


class NoShrinkage(Exception):
    """The model is not a regression with a global-local prior."""


class Multiplier(NamedTuple):
    """A function of the other latents that multiplies or divides a site of coefficients."""

    slot: int
    shape: tuple[int, ...]  # to which it is broadcast: that of the site's entries there, or ()
    divides: bool


Multipliers = dict[str, tuple[Multiplier, ...]]  # for each site that the predictor is linear in


def choose_coefficients(terms: Terms, name: str) -> list[str]:
    """The normal or flat sites that reach only the predictor of the site `name`, and linearly.

    Sites are added from the largest down, so of two that multiply each other the larger is chosen.
    """
    response: Response = terms.responses[name]
    fixed = {response.value, response.weight, response.scale}
    fixed.update(slot for prior in terms.priors.values() for slot in prior)
    chosen: list[str] = []
    for site in sorted(terms.priors, key=lambda k: -terms.size(terms.free[k]))[:_MOST_SITES]:
        trial = [*chosen, site]
        degrees = find_degrees(terms.block, terms.types, [terms.free[k] for k in trial])
        others = {slot for k, slot in terms.totals.items() if k not in (name, *trial)}
        is_linear = degrees.get(response.predictor) == LINEAR
        is_used = response.predictor in blocks.dependents(terms.block, [terms.free[site]])
        if is_linear and is_used and degrees.keys().isdisjoint(fixed | others):
            chosen = trial
    return [site for site in terms.free if site in chosen]


def find_multipliers(terms: Terms, predictor: int, coefficients: Collection[str]) -> Multipliers:
    """Prove that the predictor is data, plus data times each of some sites with its multipliers.

    Those sites are the coefficients, and any other latents that are added as they are.

    Raises:
        NoShrinkage: If the predictor has no such form.
    """
    linear = blocks.dependents(terms.block, [terms.free[name] for name in coefficients])
    names = {slot: name for name, slot in terms.free.items()}
    found: dict[int, tuple[Multiplier, ...]] = {}

    def visit(slot: int, multipliers: tuple[Multiplier, ...], depth: int) -> None:
        if slot not in terms.varying:
            if multipliers and terms.data(slot).any():
                raise NoShrinkage
        elif slot in found:
            if found[slot] != multipliers:
                raise NoShrinkage
        else:
            found[slot] = multipliers
            if slot not in names:
                is_rounded = terms.types[slot].dtype != np.float64
                if slot not in terms.producers or is_rounded or depth > _DEEPEST:
                    raise NoShrinkage
                for source, inner in _operands(terms, terms.producers[slot], linear, multipliers):
                    visit(source, inner, depth + 1)

    visit(predictor, (), 0)
    sites = {name: found[slot] for slot, name in names.items() if slot in found}
    slots = {x.slot for multipliers in sites.values() for x in multipliers}
    if not slots.isdisjoint(found) or any(sites[k] for k in sites if k not in coefficients):
        raise NoShrinkage
    return sites


def _operands(
    terms: Terms, operation: Operation, linear: Collection[int], outer: tuple[Multiplier, ...]
) -> list[tuple[int, tuple[Multiplier, ...]]]:
    """The operands that an operation is linear in, each with all that multiplies it later."""
    name, inputs, result = operation.name, operation.inputs, operation.outputs[0]
    varying = [slot for slot in inputs if slot in terms.varying]
    if name in ("mul", "div") and len(varying) == 2:
        own, other = inputs if inputs[0] in linear or name == "div" else inputs[::-1]
        if own not in linear:
            raise NoShrinkage
        shape = () if terms.size(terms.origin(other)) == 1 else terms.shape(result)
        operands, outer = [own], (*outer, Multiplier(other, shape, name == "div"))
    elif len(varying) == 1 and (name in PRODUCTS or (name == "div" and inputs[0] in varying)):
        operands = varying
    elif name in ("add", "sub", "neg", "reduce_sum", "cumsum"):
        operands = list(inputs)
    elif name in MOVES and set(varying) <= set(inputs[MOVES[name]]):
        operands = list(inputs[MOVES[name]])
    else:
        raise NoShrinkage
    # A multiplier with several entries must line up with those of a site.
    keeps_entries = name in _ENTRYWISE and terms.size(operands[0]) == terms.size(result)
    keeps_entries &= operation.params.get("dimensions") is None or name != "reshape"
    if any(x.shape for x in outer) and not keeps_entries:
        raise NoShrinkage
    return [(slot, outer) for slot in operands]


def linear_form(
    terms: Terms, predictor: int, multipliers: Multipliers
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The predictor's offset, and each site's matrix, with a column for each of its entries."""
    slots = [x.slot for own in multipliers.values() for x in own]
    ones = {slot: np.ones(terms.shape(slot)) for slot in slots}
    zeros = {name: np.zeros(terms.shape(terms.free[name])) for name in multipliers}
    rows = terms.size(predictor)
    jacobian = jax.jacrev if rows < sum(x.size for x in zeros.values()) else jax.jacfwd

    def flat(free: Values) -> tuple[jax.Array, jax.Array]:
        values = jnp.ravel(terms.evaluate([predictor], free, ones)[predictor])
        return values, values

    matrices, offset = stage(jacobian(flat, has_aux=True), zeros).on_host(zeros)
    return offset, {name: matrix.reshape(rows, -1) for name, matrix in matrices.items()}
