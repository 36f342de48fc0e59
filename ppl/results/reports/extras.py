"""Importing the optional libraries of the `plot` extra when they are first needed."""

import importlib
import warnings
from types import ModuleType

from ppl.errors import Error


def require(module: str, purpose: str) -> ModuleType:
    """Import a module, or raise an error that says that `purpose` needs it."""
    try:
        # ArviZ announces its next major version with a FutureWarning on import.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return importlib.import_module(module)
    except ImportError as error:
        raise Error(
            f"{purpose} needs {module.partition('.')[0]}, which cannot be imported ({error}). "
            "Install it, or install ppl-jax with its `plot` extra."
        ) from None
