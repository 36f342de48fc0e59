"""Choosing the sites to recentre, and giving each its approximate likelihood at any point."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from graphlib import TopologicalSorter
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ppl.distributions import MultivariateNormal, Normal
from ppl.errors import listed
from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.evaluation import SlotValues
from ppl.runtime.types import AnyArray
from ppl.structure.rewrites import widening
from ppl.structure.rewrites.effects import FEWEST_GROUPS
from ppl.structure.rewrites.labels import rows_read_one_group
from ppl.structure.rewrites.loadings import Loading, LoadingSearch, multipliers, pull_back
from ppl.structure.rewrites.recentring import LONGEST_VECTOR, Grouping, Likelihood, likelihood_name
from ppl.structure.rewrites.standard_forms import is_stretched
from ppl.structure.rewrites.traced import TracedModel
from ppl.tracing.problem import Values

# A model with fewer rows samples its non-centred sites in less time than recentring them takes.
_FEWEST_ROWS = 100
_MOST_FIXED = 16  # coordinates of the fixed effects with which a site's likelihood shifts
# A site is widened if it has this many scalar effects, and at most this many hyperparameters.
_FEWEST_WIDENED, _MOST_HYPERPARAMETERS = 100, 6

# Gives a recentred site's unconstrained value, from the likelihoods of those that it depends on.
ValueOf = Callable[[str, Values], AnyArray]


class Recentred(NamedTuple):
    """How one site is recentred."""

    grouping: Grouping
    loadings: tuple[Loading, ...] = ()


def centred_sites(model: TracedModel) -> dict[str, Recentred]:
    """The sites whose priors have a latent scale or shape."""
    return {
        name: Recentred(own_grouping(model, name))
        for name, slots in model.spreads.items()
        if not model.varying.isdisjoint(slots)
    }


def own_grouping(model: TracedModel, name: str) -> Grouping:
    """The grouping by the events of a site's prior."""
    shape = model.shape(model.free[name])
    return Grouping(shape, len(shape) - 1 if model.families[name] is MultivariateNormal else None)


def noncentred_sites(model: TracedModel, integrated: Collection[str]) -> dict[str, Recentred]:
    """The sites that have latent loadings, and whose groups are independent given the rest.

    No site's loadings depend on itself, even through another's. So the sites can be mapped one
    after another, and their Jacobian is triangular.
    """
    if sum(model.size(rows.value) for rows in model.rows.values()) < _FEWEST_ROWS:
        return {}
    found: dict[str, Recentred] = {}
    names = [k for k in model.spreads if model.problem.sites[k].is_real and k not in integrated]
    for name in sorted(names, key=lambda name: -model.size(model.free[name])):
        later = {name, *integrated}
        while readers := {k for k in found.keys() - later if later & _read_by(model, found[k])}:
            later |= readers
        barred = blocks.dependents(model.block, [model.free[site] for site in later])
        if site := _with_loadings(model, name, barred):
            found[name] = site
    return found


def _read_by(model: TracedModel, site: Recentred) -> set[str]:
    """The sites on which a site's loadings depend."""
    return set(_sites_behind(model, [loading.slot for loading in site.loadings]))


def _sites_behind(model: TracedModel, slots: Iterable[int]) -> list[str]:
    reads = blocks.leading_to(model.block, slots).reads()
    return [name for name, slot in model.free.items() if slot in reads]


def _with_loadings(model: TracedModel, name: str, barred: Collection[int]) -> Recentred | None:
    # In a series or a smooth, rows read many entries. Each entry then seems better determined than
    # it is, so centring it would bring the funnel back.
    is_normal = model.families[name] in (Normal, MultivariateNormal)
    for by_rows in _groupings(model, name):
        grouping = by_rows if is_normal else own_grouping(model, name)
        if loadings := LoadingSearch(model, grouping, barred).loadings(name):
            groups = np.tile(np.arange(by_rows.count), (by_rows.size, 1))
            if rows_read_one_group(model, name, by_rows.site(groups)):
                return Recentred(grouping, tuple(loadings))
    return None


def _groupings(model: TracedModel, name: str) -> list[Grouping]:
    """The groupings that a site could have, starting with the smallest groups."""
    own = own_grouping(model, name)
    axes = range(len(own.shape)) if own.axis is None else ()
    blocked = [Grouping(own.shape, axis) for axis in axes if 1 < own.shape[axis] <= LONGEST_VECTOR]
    return [grouping for grouping in (own, *blocked) if grouping.count >= FEWEST_GROUPS]


def shift_name(site: str) -> str:
    return f"the shift of {site}"


def widening_name(site: str) -> str:
    return f"the widening of {site}"


class Hierarchy:
    """A model's recentred sites.

    Their tuning is the likelihood (I, h) of each site's effects, which are its values times its
    loadings. Where fixed effects compete with them to explain the same rows, h also changes in
    proportion to those (Tan, 2021).

    Attributes:
        hyperparameters: The other sites that the priors and the multipliers read.
        fixed: The sites of the fixed effects.
        shifted: The sites whose likelihood depends on them.
        stretched: The sites whose values are not linear in their coordinates.
        widened: The sites that get a `widening`, each with the sites of its hyperparameters.
    """

    def __init__(
        self, model: TracedModel, sites: Mapping[str, Recentred], integrated: Collection[str]
    ) -> None:
        self.sites, self._model = sites, model
        # The recentred sites that each site's loadings read. Those come before it.
        reads = {name: sorted(_read_by(model, site) & sites.keys()) for name, site in sites.items()}
        self._reads = {name: reads[name] for name in TopologicalSorter(reads).static_order()}
        above = {name: self._above(name, integrated) for name in sites}
        self.hyperparameters = {site for names in above.values() for site in names}
        self.fixed = self._fixed_effects(integrated) if sites else []
        # If crossed factors each made up for a change of the fixed effects, they would overshoot.
        is_one_factor = len({site.grouping.count for site in sites.values()}) == 1
        self.shifted = list(sites) if self.fixed and is_one_factor else []
        self.stretched = [name for name in sites if is_stretched(model.families[name])]
        self.widened = {
            name: above[name]
            for name, site in sites.items()
            if site.grouping.size == 1 and site.grouping.count >= _FEWEST_WIDENED
            if 0 < self._size(above[name]) <= _MOST_HYPERPARAMETERS
        }

    def _size(self, names: Collection[str]) -> int:
        return sum(self._model.size(self._model.free[name]) for name in names)

    def _above(self, name: str, integrated: Collection[str]) -> list[str]:
        """The sites that a site's prior and multipliers read, except those that are mapped too."""
        ends = [self._model.totals[name], *multipliers(self.sites[name].loadings)]
        return [k for k in _sites_behind(self._model, ends) if k not in (*self.sites, *integrated)]

    def _fixed_effects(self, integrated: Collection[str]) -> list[str]:
        """The smallest unbounded sites that reach the rows, and are no hyperparameters."""
        model, found = self._model, list[str]()
        rows = [slot for site in model.rows.values() for slot in site.parameters]
        others = {*self.sites, *self.hyperparameters, *integrated}
        for name in sorted(_sites_behind(model, rows), key=lambda name: self._size([name])):
            is_free = name not in others and np.isinf(model.problem.sites[name].bounds).all()
            if is_free and 0 < self._size([*found, name]) <= _MOST_FIXED:
                found.append(name)
        return found

    def descriptions(self) -> Iterator[str]:
        for name, site in self.sites.items():
            size = site.grouping.size
            blocks = f", in groups of {size}" if size > 1 else ""
            given = f", given {listed(self.fixed)}" if name in self.shifted else ""
            yield f"{name}: centred as far as its data allow{blocks}{given}"

    def untuned(self) -> dict[str, np.ndarray]:
        """The tuning that gives the non-centred form."""
        tuning = {name: site.grouping.flat_likelihood() for name, site in self.sites.items()}
        for name in self.shifted:
            tuning[shift_name(name)] = np.zeros((self._size(self.fixed), *tuning[name].shape[1:]))
        for name, above in self.widened.items():
            tuning[widening_name(name)] = widening.no_widening(self._size(above))
        return tuning

    def log_widenings(self, coordinates: Values, tuning: Values) -> dict[str, AnyArray]:
        """The log of the factor by which each widened site's coordinates are multiplied."""
        return {
            name: widening.log_widening(_joined(coordinates, above), tuning[widening_name(name)])
            for name, above in self.widened.items()
        }

    def likelihoods(
        self, free: Values, tuning: Values, value_of: ValueOf
    ) -> tuple[dict[str, Likelihood], SlotValues]:
        """Return the params from which `Recentre` reads likelihoods, and the loadings' values."""
        model, loading_values, mapped = self._model, SlotValues(), dict[str, AnyArray]()
        params = {likelihood_name(name): self._shifted(name, free, tuning) for name in self.sites}
        unread = {name: np.zeros(model.shape(slot)) for name, slot in model.free.items()}
        for name, reads in self._reads.items():
            if not (loadings := self.sites[name].loadings):
                continue
            mapped |= {other: value_of(other, params) for other in reads if other not in mapped}
            slots = [loading.slot for loading in loadings]
            loading_values |= model.evaluate(slots, {**unread, **free, **mapped}, {})
            key = likelihood_name(name)
            params[key] = pull_back(loadings, params[key], loading_values)
        return params, loading_values

    def _shifted(self, name: str, free: Values, tuning: Values) -> Likelihood:
        """The likelihood of a site's effects, given the fixed effects."""
        roots, linear = Likelihood.of(tuning[name], self.sites[name].grouping)
        if name in self.shifted:
            slopes = tuning[shift_name(name)].reshape(-1, linear.size)
            linear = linear + (_joined(free, self.fixed) @ slopes).reshape(linear.shape)
        return Likelihood(roots, linear)

    def unit_likelihoods(self, loading_values: SlotValues) -> dict[str, Likelihood]:
        """The likelihood of each site's values, if that of its effects were standard normal.

        For effects A x + c, its parts are A and -Aᵀc.
        """
        units = {}
        for name, (grouping, loadings) in self.sites.items():
            rows = np.eye(grouping.size + 1, grouping.size)[..., None].repeat(grouping.count, -1)
            units[name] = pull_back(loadings, Likelihood.of(rows, grouping), loading_values)
        return units


def _joined(free: Values, names: list[str]) -> AnyArray:
    return jnp.concatenate([jnp.ravel(free[name]) for name in names])
