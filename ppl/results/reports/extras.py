"""The libraries of the `plot` extra, which are imported when first needed."""

import importlib
import warnings
from typing import Any

from ppl.errors import Error


def require(module: str, purpose: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # ArviZ's news
            return importlib.import_module(module)
    except ImportError as error:
        raise Error(
            f"{purpose} needs {module.partition('.')[0]}, which cannot be imported ({error}). "
            "Install it, or install ppl-jax with its `plot` extra."
        ) from None
