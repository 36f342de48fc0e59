"""Splitting a log importance weight into one for each row, if the rows are independent."""

import functools
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
import numpy as np

from ppl.effects.recording import total
from ppl.errors import StructureError
from ppl.inference.core.pareto_k import ParetoDiagnostics, log_weight_sampler
from ppl.inference.svi.noise import Noise, Rows
from ppl.inference.svi.open_data import reads_for_any_data
from ppl.inference.svi.written.sampling import Sampler
from ppl.results import pareto
from ppl.results.deferred import Deferred
from ppl.runtime.precision import float_type, precision
from ppl.runtime.types import AnyArray
from ppl.runtime.user_code.source import at
from ppl.structure.graphs.models import placeholders
from ppl.tracing.problem import Problem, Values

# The arrays that add up to log p - log q, keyed by ("model", "guide" or "support", site name).
Terms = dict[tuple[str, str], AnyArray]

_MOST_ROWS = 200
_FEWEST_DRAWS, _MOST_DRAWS, _WORK = 100, 1000, 2**27  # `_WORK` counts terms over all the draws


class RowTerms:
    """Splits terms by the rows of a plate. Raises if a term reads another row's latents.

    `sampler` runs the guide, if there is one, on minibatches shaped like `rows`.
    """

    def __init__(
        self, problem: Problem, plate: str, sampler: Sampler | None, params: Values, rows: Rows
    ) -> None:
        self.plate, sites = plate, problem.sites
        self.axes = {name: s.axes.index(plate) for name, s in sites.items() if plate in s.axes}
        self.local = [name for name in problem.latents if name in self.axes]
        guided = () if sampler is None else sampler.guide.latents

        def terms(local: Values, given: tuple[Values, Values, Rows]) -> Terms:
            (params, shared, rows), found = given, {}
            if sampler is not None:
                run = sampler.run(params, None, rows, {**shared, **local})
                found = {("guide", n): run[n].distribution.log_prob(run[n].value) for n in guided}
            run = problem.trace({**params, **shared, **local}, batches=rows, in_support=False)
            return found | {("model", name): x for name, x in run.log_terms().items()}

        shared = _typed_placeholders(problem, problem.latents, rows)
        local = {name: shared.pop(name) for name in self.local}
        reads = reads_for_any_data(terms, local, (dict(params), shared, rows))
        for term, names in reads.sites.items():
            site = sites[term[1]]
            for name in names:
                is_single = local[name].shape[self.axes[name]] == 1 and site.name in self.axes
                pair = self.axes[name], self.axes.get(site.name)
                if not is_single and pair not in reads.pairs(term, name):
                    raise StructureError(
                        f"In the {term[0]}, site {site.name!r} may read {name!r} beyond its own "
                        f"row of the plate {plate!r}, so the rows have no importance weights of "
                        f"their own.{at(site.line)}"
                    )

    def split(self, terms: Terms) -> tuple[jax.Array, jax.Array]:
        """The sum of each row's terms, and that of all the other terms."""
        each, rest = jnp.zeros(()), jnp.zeros(())
        for (_, name), term in terms.items():
            if self.axes.get(name, jnp.ndim(term)) < jnp.ndim(term):
                each += jnp.einsum(term, list(range(term.ndim)), [self.axes[name]])
            else:
                rest += jnp.sum(term)
        return each, rest


def pareto_k_by_row(
    problem: Problem,
    plate: str,
    sampler: Sampler,
    params: Values,
    rows: Rows,
    terms: Callable[[Noise], Terms],
    seed: int,
) -> ParetoDiagnostics:
    """Summarise the rows' own Pareto k-hats. Over all rows at once, small errors add up."""
    dtype, size = float_type(), problem.plates[plate].size
    share = len(rows[plate]) / size if rows else 1
    work = share * sum(site.size for site in problem.sites.values())

    @functools.cache
    def estimates() -> np.ndarray:
        with precision(dtype), np.errstate(all="ignore"):
            try:
                split = RowTerms(problem, plate, sampler, params, rows).split
            except StructureError:  # then all rows count as one

                def split(terms: Terms) -> tuple[jax.Array, jax.Array]:
                    return total(terms)[None], jnp.zeros(())

            def log_weights_by_row(noise: Noise) -> jax.Array:
                return share * split(terms(noise))[0][:: -int(-share * size // _MOST_ROWS)]

            draw = log_weight_sampler(
                log_weights_by_row, lambda rng, n: sampler.independent_noise(n, rng), seed
            )
            log_weights = draw(int(np.clip(_WORK // work, _FEWEST_DRAWS, _MOST_DRAWS)))
            return np.array([pareto.pareto_k(row) for row in log_weights.T])

    return {
        "pareto_k": Deferred(lambda: float(np.median(estimates()))),
        "unreliable_rows": Deferred(lambda: float(np.mean(estimates() > pareto.UNRELIABLE))),
    }


def _typed_placeholders(
    problem: Problem, names: Collection[str], rows: Rows
) -> dict[str, AnyArray]:
    values = placeholders(problem, names, rows)
    return {n: x.astype(int if problem.sites[n].discrete else float) for n, x in values.items()}
