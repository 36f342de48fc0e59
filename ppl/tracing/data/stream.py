"""Data that arrive in batches."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from ppl.errors import DataError
from ppl.runtime.limits import require_count
from ppl.tracing.data.frames import is_frame


@dataclass(frozen=True)
class Stream:
    """Data that are too large for memory, and are read in batches.

    Pass one as the `data` of `ppl.fit`, `svi.fit`, `vbem.fit` or `vmp.fit`.

    Args:
        batches: An iterable of batches, or a function that returns one. It is read several times.
            Each batch is data for the model in any of the usual forms, with the rows along the
            first axis of each array.
        size: The total number of rows in all the batches.

    Raises:
        DataError: If `batches` is a single batch, or is neither iterable nor callable.
        ModelError: If `size` is not a positive integer.

    >>> import numpy as np
    >>> import ppl
    >>> from ppl import distributions as dist
    >>> from ppl.inference import vbem
    >>> def model(y):
    ...     rate = ppl.sample("rate", dist.Gamma(1, 1))
    ...     with ppl.plate("row", len(y)):
    ...         ppl.observe("y", dist.Poisson(rate), y)
    >>> stream = ppl.Stream(lambda: ({"y": np.arange(5)} for _ in range(200)), size=1000)
    >>> vbem.fit(model, stream).mean("rate").round(2).item()
    2.0
    """

    batches: Iterable[object] | Callable[[], Iterable[object]]
    size: int

    def __post_init__(self) -> None:
        require_count("size", self.size)
        batches = self.batches
        is_one_batch = isinstance(batches, Mapping | str) or is_frame(batches)
        if is_one_batch or not (callable(batches) or isinstance(batches, Iterable)):
            raise DataError(
                "ppl.Stream takes an iterable of batches, or a function that returns one, but got "
                f"a {type(batches).__name__}."
            )
