"""Guides that are built from the model, for `svi.fit`.

All but `Point` live on the unconstrained coordinates of all continuous latents (Kucukelbir et
al., 2017), so a positive latent gets a log-normal, and so on.

>>> from ppl.inference import guides
>>> guides.LowRank(5)
LowRank(rank=5)
"""

from dataclasses import dataclass

from ppl.runtime.limits import require_count

__all__ = ["Flow", "FullRank", "Guide", "LowRank", "MeanField", "Point"]


@dataclass(frozen=True)
class Guide:
    """The base of the automatic guides. A guide of your own is a function, not a subclass."""


@dataclass(frozen=True)
class MeanField(Guide):
    """Independent normals. It gets means right, but understates the sds of correlated latents."""


@dataclass(frozen=True)
class FullRank(Guide):
    """A normal with a full covariance, for up to 2,000 coordinates."""


@dataclass(frozen=True)
class LowRank(Guide):
    """A normal whose covariance is diagonal plus `rank` directions (Ong, Nott and Smith, 2018)."""

    rank: int

    def __post_init__(self) -> None:
        require_count("rank", self.rank)


@dataclass(frozen=True)
class Flow(Guide):
    """A normalising flow, for a posterior that is curved, skewed or heavy-tailed."""


@dataclass(frozen=True)
class Point(Guide):
    """All mass at one point: the posterior's mode in the model's own parameterisation."""


def is_automatic(guide: object) -> bool:
    """Whether ppl builds this guide from the model. One that can be called is the user's own."""
    return isinstance(guide, MeanField | FullRank | LowRank | Flow | Point) and not callable(guide)
