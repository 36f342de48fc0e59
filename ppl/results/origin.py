"""What a fit knows of the model and the data that it came from."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ppl.effects.site import Plate
from ppl.errors import ModelError
from ppl.tracing.data.labels import label_text
from ppl.tracing.frozen.watching import watch
from ppl.tracing.problem import Problem
from ppl.tracing.survey import SiteInfo


class Origin:
    """The sites and plates of a fit, and the way to its `Problem`, which is made when first needed.

    `prepare` is None for a fit that was loaded without its model. `stored` is what its file says
    of the model, and `model` is the one that it was loaded with, which may add interventions.
    """

    windows: Any = None  # the `Windows` that can read all the rows again, if they came in parts

    def __init__(
        self,
        sites: Mapping[str, SiteInfo],
        plates: Mapping[str, Plate] | None = None,
        prepare: Callable[[], Problem] | None = None,
        *,
        stored: Mapping[str, Any] | None = None,
        model: Callable[..., Any] | None = None,
    ) -> None:
        self.sites, self.plates, self._prepare = sites, plates or {}, prepare
        self.stored, self.model = stored, model

    @classmethod
    def of(cls, source: "Problem | Origin") -> "Origin":
        if isinstance(source, Origin):
            return source
        watch(source)
        return cls(source.sites, source.plates, lambda: source)

    @property
    def has_model(self) -> bool:
        return self._prepare is not None

    @functools.cached_property
    def problem(self) -> Problem:
        """The model with the fitted data. Ask for it in the precision of the fit."""
        if self._prepare is None:
            raise ModelError(
                "This fit was loaded without its model, which is needed here. "
                "Load it as ppl.load(path, model)."
            )
        return self._prepare()


def axis_labels(site: SiteInfo, plates: Mapping[str, Plate]) -> list[Sequence[Any]]:
    """For each axis of a site, the labels of its plate, or else the positions."""
    labels = [plates[axis].labels if axis and axis in plates else None for axis in site.axes]
    pairs = itertools.zip_longest(site.shape, labels)
    return [range(size) if given is None else given for size, given in pairs]


def element_name(site: SiteInfo, plates: Mapping[str, Plate], position: int) -> str:
    """Name the element at a position in the flattened site, as in "level[AITKIN]"."""
    index = map(int, np.unravel_index(position, site.shape))
    return _name(site, [axis[i] for axis, i in zip(axis_labels(site, plates), index, strict=True)])


def element_names(site: SiteInfo, plates: Mapping[str, Plate]) -> Iterator[str]:
    """The name of every element, in the order of the flattened site."""
    return (_name(site, labels) for labels in itertools.product(*axis_labels(site, plates)))


def _name(site: SiteInfo, labels: Sequence[Any]) -> str:
    return f"{site.name}[{', '.join(map(label_text, labels))}]" if labels else site.name
