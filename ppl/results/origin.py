"""The model and the data that a fit came from, and the names of its sites' elements."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ppl.effects.site import Plate
from ppl.errors import ModelError
from ppl.runtime.types import Model, PyTree
from ppl.tracing.chunks import DataChunks
from ppl.tracing.data.labels import label_text
from ppl.tracing.frozen.watching import watch
from ppl.tracing.observations import observations
from ppl.tracing.problem import Problem
from ppl.tracing.survey import SiteInfo


class Origin:
    """The sites and plates of a fit, and its `Problem`, which is built when it is first needed.

    Args:
        sites: A description of each site, by name.
        plates: The plates, by name.
        prepare: A function that builds the problem. It is None for a fit that was loaded without
            its model.
        stored: For such a fit, the section of its file that describes the model and the data.
        model: For a fit that was loaded with a model, that model, including any `ppl.do` around it.

    Attributes:
        chunks: If the data were read in chunks, the object that can read them all again.
    """

    chunks: DataChunks | None = None

    def __init__(
        self,
        sites: Mapping[str, SiteInfo],
        plates: Mapping[str, Plate] | None = None,
        prepare: Callable[[], Problem] | None = None,
        *,
        stored: Mapping[str, PyTree] | None = None,
        model: Model | None = None,
    ) -> None:
        self.sites, self.plates, self._prepare = sites, plates or {}, prepare
        self.stored, self.model = stored, model

    @classmethod
    def of(cls, source: "Problem | Origin") -> "Origin":
        """Return the origin of a fit to this problem, and start watching its model for changes."""
        if isinstance(source, Origin):
            return source
        watch(source)
        return cls(source.sites, source.plates, lambda: source)

    @property
    def has_model(self) -> bool:
        return self._prepare is not None

    @functools.cached_property
    def problem(self) -> Problem:
        """The model bound to the fitted data. Use it in the precision of the fit."""
        if self._prepare is None:
            raise ModelError(
                "This fit was loaded without its model, which is needed here. "
                "Load it as ppl.load(path, model)."
            )
        return self._prepare()

    @functools.cached_property
    def observations(self) -> Mapping[str, np.ndarray]:
        """The fitted value of each observed site, with NaN where it is missing or masked.

        Finding them traces the model, so they are kept. Use this in the precision of the fit.
        """
        return observations(self.problem) if self.stored is None else self.stored["observed"]

    def __getstate__(self) -> dict[str, object]:
        """Leave the observations out of a pickle, which holds the data that they come from."""
        return {name: value for name, value in vars(self).items() if name != "observations"}


def axis_labels(site: SiteInfo, plates: Mapping[str, Plate]) -> list[Sequence[object]]:
    """Return the labels along each axis of a site: those of its plate, or else 0, 1, 2, ..."""
    labels = [plates[axis].labels if axis and axis in plates else None for axis in site.axes]
    pairs = itertools.zip_longest(site.shape, labels)
    return [range(size) if given is None else given for size, given in pairs]


def element_name(site: SiteInfo, plates: Mapping[str, Plate], position: int) -> str:
    """Name the element at a position in the flattened site, as in "level[AITKIN]"."""
    index = map(int, np.unravel_index(position, site.shape))
    return _name(site, [axis[i] for axis, i in zip(axis_labels(site, plates), index, strict=True)])


def element_names(site: SiteInfo, plates: Mapping[str, Plate]) -> Iterator[str]:
    """Yield the name of every element, in the order of the flattened site."""
    return (_name(site, labels) for labels in itertools.product(*axis_labels(site, plates)))


def _name(site: SiteInfo, labels: Sequence[object]) -> str:
    return f"{site.name}[{', '.join(map(label_text, labels))}]" if labels else site.name
