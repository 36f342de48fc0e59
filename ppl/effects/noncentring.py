"""The non-centred form of a site (Papaspiliopoulos, Roberts & Sköld, 2007)."""

from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ppl import distributions as dist
from ppl.distributions.subclasses import family_of
from ppl.effects.handlers import ByName
from ppl.effects.site import Site
from ppl.effects.stack import Forward
from ppl.errors import ModelError
from ppl.runtime.jaxpr.blocks import dependents, trace_block
from ppl.runtime.types import Model, PyTree

# A distribution with no location or scale, and the map from its draws to the original's.
_Standardised = tuple[dist.Distribution, Callable[[Array], Array]]


class Noncentre(ByName):
    kinds = ("sample",)

    def act(self, request: Site, forward: Forward) -> Site:
        if request.value is not None:
            return forward(request)
        standard, restore = _standardise(request, request.distribution)
        raw = forward(request.replace(name=f"{request.name}_raw", distribution=standard))
        value = restore(raw.value)
        return forward(request.replace(kind="deterministic", value=value, distribution=None))


def _standardise(request: Site, given: Any) -> _Standardised:
    """Split a distribution into a standard one and the map that restores its location and scale."""
    family = family_of(given)
    if family is dist.Independent:
        standard, restore = _standardise(request, given.base)
        return standard.independent(given.reinterpreted_batch_ndims), restore
    if family is dist.MarkovChain:
        return _standardise_chain(request, given)
    if family is dist.MultivariateNormal:
        standard = dist.Normal(0, 1).expand(given.shape()).independent(1)
        return standard, lambda z: given.loc + jnp.einsum("...ij,...j->...i", given.scale_tril, z)
    if family is dist.LogNormal:
        standard = dist.Normal(0, 1).expand(given.batch_shape)
        return standard, lambda z: jnp.exp(given.loc + given.scale * z)
    if family is dist.StudentT:
        standard = dist.StudentT(given.df, 0, 1)
    elif family in (dist.Normal, dist.Cauchy, dist.Laplace, dist.Logistic, dist.Gumbel):
        standard = family(0, 1)
    else:
        raise request.error(
            f"noncentre needs a location and a scale, which {family.__name__} does not have. "
            "It takes Normal, StudentT, Cauchy, Laplace, Logistic, Gumbel, LogNormal, "
            "MultivariateNormal, and a MarkovChain of these."
        )
    return standard.expand(given.batch_shape), lambda z: given.loc + given.scale * z


def _standardise_chain(request: Site, chain: dist.MarkovChain) -> _Standardised:
    """Split a Markov chain into standardised innovations and the recursion for its states."""
    batch = chain._state_batch_shape
    first, restore_first = _standardise(request, chain.initial.expand(batch))

    def step(state: Array, entry: PyTree = None) -> _Standardised:
        return _standardise(request, chain._transition(state, entry).expand(batch))

    block = trace_block(lambda *given: step(*given)[0], *chain._abstract_arguments())[0].block
    if not dependents(block, block.inputs[:1]).isdisjoint(block.outputs):
        raise request.error("noncentre needs steps whose degrees of freedom ignore the state.")

    def restore_one(innovations: Array) -> Array:
        def advance(state: Array, inputs_of_step: tuple[Array, PyTree]) -> tuple[Array, Array]:
            return (step(state, inputs_of_step[1])[1](inputs_of_step[0]).astype(state.dtype),) * 2

        innovations = jnp.moveaxis(innovations, len(batch), 0)
        start = restore_first(innovations[0])
        later = lax.scan(advance, start, (innovations[1:], chain.inputs))[1]
        return jnp.moveaxis(jnp.concatenate([start[None], later]), 0, len(batch))

    standard = dist.MarkovChain(first, lambda *given: step(*given)[0], chain.length, chain.inputs)
    return standard.expand(chain.batch_shape), lambda z: chain._for_each_copy(restore_one, z)


def can_noncentre(request: Site) -> bool:
    """Whether `noncentre` supports this site's distribution."""
    try:
        _standardise(request, request.distribution)
    except ModelError:
        return False
    return True


def noncentre(function: Model, names: Collection[str]) -> Callable[..., Any]:
    """Give the named latents the non-centred parameterisation, which removes a hierarchy's funnel.

    Each is computed as loc + scale · `name_raw`, where `name_raw` is a new, standardised latent.
    The site itself becomes a deterministic one, so results keep its name.

    Args:
        function: The model, or any function that holds sites.
        names: The latents to reparameterise. Each must be a `Normal`, `StudentT`, `Cauchy`,
            `Laplace`, `Logistic`, `Gumbel`, `LogNormal` or `MultivariateNormal`, or a `MarkovChain`
            of these.

    Returns:
        A model with the same arguments.

    Raises:
        ModelError: When the model runs, if it has no such latent, or one is of another family.

    >>> import ppl
    >>> from ppl import distributions as dist, effects
    >>> model = effects.noncentre(lambda: ppl.sample("effect", dist.Normal(10, 2)), ["effect"])
    >>> float(effects.substitute(model, {"effect_raw": 1.5})())
    13.0
    """
    return Noncentre(function, names)
