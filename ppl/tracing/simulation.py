"""Drawing from the prior predictive distribution, by running a model forwards."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from ppl.distributions.base import Distribution, Wrapper
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.errors import DataError, ModelError, StructureError
from ppl.runtime.batching import map_rows
from ppl.runtime.limits import require_count, require_memory
from ppl.runtime.precision import precision
from ppl.runtime.program import stage
from ppl.runtime.randomness import key_words, resolve_seed
from ppl.runtime.types import AnyArray, Model
from ppl.runtime.user_code.source import at
from ppl.tracing.missing.censoring import Uncensored, outcome_limits
from ppl.tracing.preparation import prepare
from ppl.tracing.problem import Problem


class Unobserved(Handler):
    """Removes the observed values, so that those sites are drawn with the shapes that the data had.

    The values that `condition` fixed are kept.
    """

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind == "observe" and not request.fixed:
            request = request.replace(value=None, mask=None)
        return forward(request)


class _DrawMissingEvidence(Handler):
    """Draws the missing entries of a conditioned site, given its other entries."""

    def handle(self, request: Site, forward: Forward) -> Site:
        given = request.replace(mask=None)
        if request.kind == "observe" and given.present is not None:
            completed = Completed(request.distribution, given.filled_value(), given.present)
            request = request.replace(distribution=completed, value=None, mask=None)
        return forward(request)


class Completed(Wrapper):
    """A distribution whose draws equal `value` where it is `present`.

    The other entries are drawn from `base`, conditional on the present ones.
    """

    def __init__(self, base: Distribution, value: AnyArray, present: AnyArray) -> None:
        self.base, self.value, self.present = base, value, present
        super().__init__(base.batch_shape, base.event_shape)

    def draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self.base.complete(key, self.value, self.present)

    def log_density(self, value: AnyArray) -> jax.Array:
        return self.base.log_density(value)


class Validated(Handler):
    """Notes on each site whether its parameters are valid, which drawing from it does not check.

    It also fills `rules` with a description of each parameter's constraint, by site.
    """

    def __init__(self, model: Model, rules: dict[str, list[str]]) -> None:
        super().__init__(model)
        self.rules = rules

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.distribution is not None:
            parameters = list(request.distribution.parameters())
            self.rules[request.name] = [f"{name} must be {rule}" for name, _, rule in parameters]
            valid = [rule.check(value).all() for _, value, rule in parameters]
            request = request.replace(notes={**request.notes, "valid": valid})
        return forward(request)


def refuse_invalid_draws(
    problem: Problem, rules: dict[str, list[str]], valid: Mapping[str, Sequence[np.ndarray]]
) -> None:
    """Raise if a parameter was invalid in any draw. `valid` stacks the notes of `Validated`."""
    for name in filter(rules.__contains__, problem.sites):
        for rule, flags in zip(rules[name], valid[name], strict=True):
            failures = int((~flags.reshape(len(flags), -1).all(1)).sum())
            if failures:
                site = problem.sites[name]
                raise ModelError(
                    f"Site {name!r}: {site.family}'s {rule}, but is not in {failures} of "
                    f"{len(flags)} draws. Give the latents behind it a prior or a link that "
                    f"ensures this.{at(site.line)}"
                )


def simulate(
    model: Model,
    data: object = None,
    *,
    draws: int = 1000,
    seed: int | None = None,
    dtype: DTypeLike | None = None,
) -> dict[str, np.ndarray]:
    """Draw from the prior predictive distribution, by running the model forwards.

    Observed sites are drawn afresh, but sites fixed by `ppl.condition` or `ppl.do` stay fixed.

    Args:
        model: The model function.
        data: The model's arguments, as for `ppl.fit`. The observed values may be left out.
        draws: The number of independent runs.
        seed: An integer that makes the run repeatable. By default a fresh one is drawn.
        dtype: The precision, "float64" or "float32". The default is "float64", except on a TPU.

    Returns:
        A NumPy array of shape (draws, ...) for each latent, observed and deterministic site, by
        name.

    Raises:
        ModelError: If the model or an option holds a mistake, or a prior is improper.
        DataError: If the data do not suit the model.
        StructureError: If a `factor` depends on latents, since a forward run would ignore it.
        InferenceError: If the draws would not fit in memory.

    >>> import ppl
    >>> from ppl import distributions as dist
    >>> def coin(flips=None):
    ...     bias = ppl.sample("bias", dist.Beta(1, 1))
    ...     with ppl.plate("flip", 10):
    ...         ppl.observe("flips", dist.Bernoulli(bias), flips)
    >>> ppl.simulate(coin, draws=200, seed=0)["flips"].shape
    (200, 10)
    """
    draws, root = require_count("draws", draws), key_words(resolve_seed(seed))
    with precision(dtype):
        problem = _uncensored(prepare(Unobserved(model), data, fitting=False, imputes=False), model)
        _refuse_factors(problem)
        sites = problem.of_kind("sample", "observe", "deterministic")
        require_memory(
            8 * draws * sum(site.size for site in sites.values()), "Ask for fewer draws."
        )
        rules: dict[str, list[str]] = {}

        def draw(number: ArrayLike) -> tuple[dict[str, jax.Array], dict[str, list[jax.Array]]]:
            key = jax.random.fold_in(root, number)
            run = problem.trace(
                key=key, handler=lambda f: _DrawMissingEvidence(Validated(f, rules))
            )
            return {n: run[n].value for n in sites}, {n: run[n].notes["valid"] for n in rules}

        numbers = np.arange(draws, dtype=np.uint32)
        values, valid = map_rows(stage(draw, numbers[0]), numbers)
    refuse_invalid_draws(problem, rules, valid)
    return {name: values[name] for name in sites}


def _uncensored(problem: Problem, model: Model) -> Problem:
    """Remove any censoring limits that were computed from the observed values."""
    if any(site.is_censored for site in problem.sites.values()):
        with contextlib.suppress(DataError):  # the observed values may be only placeholders
            sides = outcome_limits(prepare(model, problem.data, fitting=False))
            return replace(problem, model=Uncensored(problem.model, sides))
    return problem


def _refuse_factors(problem: Problem) -> None:
    for name, site in problem.of_kind("factor").items():
        if name not in problem.data_only_sites:
            raise StructureError(
                f"The factor {name!r} depends on latents, so running the model forwards would "
                f"ignore it. Draw from this prior with mcmc.fit instead.{at(site.line)}"
            )
