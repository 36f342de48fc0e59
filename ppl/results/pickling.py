"""Sending a fit to another process, with its model."""

import pickle
from typing import Any

from ppl.results.fit import Fit


def reduced(fit: Fit) -> tuple[Any, ...]:
    """What `pickle` rebuilds a fit from."""
    raise pickle.PicklingError("A fit cannot be pickled. Use fit.save and ppl.load.")
