"""The latents that belong to a mixture's components, and how they move when those are permuted."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ppl.numerics.backend import namespace
from ppl.structure.graphs.graph import Numbers
from ppl.tracing.survey import SiteInfo

Draws = Mapping[str, np.ndarray]  # by site, with the draws along a first axis


@dataclass(frozen=True)
class Components:
    """The sites and axes in which a model holds the `count` components of one mixture."""

    count: int
    axes: Mapping[str, tuple[int, ...]]  # the axes of each site that run over the components
    rows: tuple[tuple[str | None, ...], ...]  # a site for each component, as in ("low", "high")
    labels: Mapping[str, int]  # the finite sites that pick a component, with their lowest states
    shares: tuple[str, ...] = ()  # the sites that are the mixing weight of one of two components
    by_triangle: bool = False  # one triangle of each square site stands for a symmetric matrix

    @property
    def parameters(self) -> list[str]:
        """The sites that hold parameters of the components."""
        in_rows = [name for row in self.rows for name in row if name]
        return list(dict.fromkeys([*self.axes, *in_rows, *self.shares]))

    def allows(self, order: np.ndarray) -> bool:
        """Whether each component has the same kinds of sites as the one whose place it takes."""
        return all(
            bool(row[k]) == bool(row[old]) for row in self.rows for k, old in enumerate(order)
        )

    def permuted(self, draws: Draws, order: Numbers) -> dict[str, np.ndarray]:
        """The draws in which component k is what component `order[k]` was. Sites may be absent."""
        xp, result = namespace(order), dict(draws)
        for row in self.rows:
            if (first := next(filter(None, row))) in draws:
                stacked = xp.stack([draws[name or first] for name in row])[order]
                result |= {name: stacked[k] for k, name in enumerate(row) if name}
        for name in self.axes.keys() & result.keys():
            for axis in self.axes[name]:
                result[name] = result[name].take(order, axis + 1)
            if self.by_triangle and len(self.axes[name]) == 2:
                result[name] = _in_own_triangles(result[name], self.axes[name], order)
        for name in result.keys() & self.shares:
            result[name] = xp.where(order[0] > 0, 1 - result[name], result[name])
        for name in self.labels.keys() & result.keys():
            states = (xp.argsort(order) + self.labels[name]).astype(result[name].dtype)
            result[name] = states[result[name] - self.labels[name]]
        return result

    def coordinates(self, draws: Draws) -> dict[str, np.ndarray]:
        """Each site's, or row of sites', values by component, as (draw, component, element)."""
        found = {}
        for name in filter(draws.__contains__, self.axes):
            array, (first, *others) = draws[name], [axis + 1 for axis in self.axes[name]]
            for axis in reversed(others):  # a transition matrix is compared by its diagonal
                array = np.moveaxis(array.diagonal(0, first, axis), -1, first)
            found[name] = np.moveaxis(array, first, 1)
        for row in self.rows:
            if (first_site := next(filter(None, row))) in draws:
                absent = np.zeros_like(draws[first_site])
                found[first_site] = np.stack([draws[x] if x else absent for x in row], 1)
        for name in filter(draws.__contains__, self.shares):
            if name in found:
                del found[name]  # it is both moved and reflected, so the other sites decide
            else:
                found[name] = np.stack([draws[name], 1 - draws[name]], 1)
        return {k: x.reshape(len(x), self.count, -1).astype(float) for k, x in found.items()}


def _in_own_triangles(draws: Numbers, axes: tuple[int, ...], order: Numbers) -> Numbers:
    """Mirror back the entries of permuted matrices that have crossed the diagonal."""
    xp, places, square = namespace(order), np.arange(len(order)), [axis + 1 for axis in axes]
    crossed = (order[:, None] < order) != (places[:, None] < places)
    matrices = xp.moveaxis(draws, square, (-2, -1))
    return xp.moveaxis(xp.where(crossed, matrices.mT, matrices), (-2, -1), square)


def state_count(site: SiteInfo) -> int:
    """How many values a finite site can take."""
    return int(site.bounds[1] - site.bounds[0]) + 1


def swap(count: int, first: int, second: int) -> np.ndarray:
    """The order that exchanges two of `count` components."""
    order = np.arange(count)
    order[[first, second]] = second, first
    return order
