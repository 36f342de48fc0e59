"""Keeping the flat positions of a run, and converting them to draws of the model's sites."""

from collections.abc import Iterator, Mapping

import numpy as np

from ppl.inference.core.target import Target
from ppl.inference.mcmc.kernels.transition import STATS
from ppl.inference.mcmc.rewritten import RewrittenTarget
from ppl.inference.mcmc.values import ValueTarget
from ppl.runtime.limits import require_memory
from ppl.runtime.precision import float_type
from ppl.structure.recovery import average_probs
from ppl.tracing.problem import Problem

AnyTarget = Target | RewrittenTarget | ValueTarget
Arrays = dict[str, np.ndarray]

# The allocator gives memory back to the system only in pieces of over 32 MB.
_BLOCK_ENTRIES = 2**22 + 2**19
_PART_ENTRIES = 2**21  # converted at a time, which takes several temporary copies


class FlatDraws:
    """Positions with their sampler statistics, in blocks that can be freed one by one."""

    def __init__(self, chains: int, draws: int, dimension: int) -> None:
        self.chains, self.draws = chains, draws
        self.block_size = max(1, _BLOCK_ENTRIES // (chains * dimension))
        self.blocks: list[np.ndarray] = []  # each of shape (chain, draw, position and statistics)

    def add(self, kept: int, rows: np.ndarray) -> None:
        """Append some rows for each chain, after the `kept` that it has."""
        while rows.shape[1]:
            offset = kept % self.block_size
            if offset == 0:
                length = min(self.block_size, self.draws - kept)
                self.blocks.append(np.zeros((self.chains, length, rows.shape[2]), rows.dtype))
            count = min(rows.shape[1], self.block_size - offset)
            self.blocks[-1][:, offset : offset + count] = rows[:, :count]
            kept, rows = kept + count, rows[:, count:]

    def positions(self) -> list[np.ndarray]:
        """The positions in each block."""
        return [block[..., : -len(STATS)] for block in self.blocks]

    def convert(
        self, target: AnyTarget, kept: int, seed: int, release: bool
    ) -> tuple[Arrays, Arrays]:
        """Return the first `kept` draws of each site, and of each statistic.

        With `release`, each block is dropped once it is converted.
        """
        sites = target.problem.of_kind("sample", "deterministic")
        values: Arrays = {}
        table, filled = np.empty((self.chains, kept, len(STATS))), 0
        for part in self._parts(kept, sum(site.size for site in sites.values()), release):
            span = slice(filled, filled + part.shape[1])
            points = part[..., : -len(STATS)].reshape(-1, target.dimension)
            for name, rows in target.draws(points, None, (seed + filled) % 2**63).items():
                if name not in values:
                    values[name] = np.empty((self.chains, kept, *rows.shape[1:]), rows.dtype)
                values[name][:, span] = rows.reshape(*part.shape[:2], *rows.shape[1:])
            table[:, span], filled = part[..., -len(STATS) :], span.stop
        for name, site in sites.items():
            values.setdefault(name, np.empty((self.chains, 0, *site.shape)))
        stats = dict(zip(STATS, np.moveaxis(table, -1, 0), strict=True))
        stats |= {"n_steps": stats["n_steps"].astype(int), "diverging": stats["diverging"] > 0}
        return values, stats

    def _parts(self, remaining: int, width: int, release: bool) -> Iterator[np.ndarray]:
        """Yield a few draws at a time. `width` is the size of a draw after conversion."""
        length = max(1, _PART_ENTRIES // (self.chains * width))
        blocks = self.blocks if release else list(self.blocks)
        while blocks:
            block = blocks.pop(0)[:, :remaining]
            remaining -= block.shape[1]
            yield from np.split(block, range(length, block.shape[1], length), axis=1)


def require_room_for_draws(problem: Problem, count: int) -> None:
    """Refuse a run whose `count` draws would not fit in memory."""
    sites = problem.of_kind("sample", "deterministic").values()
    largest = max(sites, key=lambda site: site.size)
    require_memory(
        float_type().itemsize * count * (len(STATS) + sum(site.size for site in sites)),
        f"The largest site is {largest.name!r}, of shape {largest.shape}. Keep fewer draws (with "
        "thin= to run as long), record fewer deterministic sites, or use svi.fit.",
    )


def exact_probs(target: AnyTarget, values: Mapping[str, np.ndarray]) -> Arrays | None:
    """The probabilities of the sites that were summed out, given chains of the others."""
    target = target.plain if isinstance(target, RewrittenTarget) else target
    if not isinstance(target, Target) or target.hidden is None:
        return None
    kept = {name: values[name] for name in target.space.shapes}
    flat = {name: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for name, x in kept.items()}
    return average_probs(target.hidden, None, values=flat)
