"""The orders in which different programs list a table's entries in a UAI file of type BAYES.

In the standard, the last variable of a table's scope varies fastest. In pyAgrum 3 the child varies
fastest, and then the parents from first to last. In pgmpy 1 the first variable varies fastest.
"""

import re

import numpy as np

from ppl.errors import DataWarning
from ppl.formats.network import TOLERANCE
from ppl.formats.source import Source
from ppl.runtime.user_code.source import warn

DIALECTS = ("standard", "pyagrum", "pgmpy")

_NAMED_SCOPE = re.compile(r"^[ \t]*\d+(?:[ \t]+\d+)+([ \t]*)#[ \t]*(.*?)[ \t]*$", re.MULTILINE)
_INDENTED_ROW = re.compile(r"^  \S", re.MULTILINE)


def in_standard_order(table: np.ndarray, dialect: str) -> np.ndarray:
    """Rearrange a table that was read as if it followed the standard."""
    if dialect == "pgmpy":
        return table.reshape(table.shape[::-1]).T
    if dialect == "pyagrum" and table.ndim > 2:
        backwards = table.reshape(*table.shape[-2::-1], table.shape[-1])
        return np.moveaxis(backwards.T, 0, -1)
    return table


def dialect_of(source: Source, tables: list[np.ndarray]) -> str:
    """Recognise pgmpy's files by the sums of their rows, and pyAgrum's by their layout."""
    if not _are_conditionals(tables, "standard") and _are_conditionals(tables, "pgmpy"):
        return "pgmpy"
    if all(np.array_equal(x, in_standard_order(x, "pyagrum")) for x in tables):
        return "standard"
    # pyAgrum names the child three spaces after each scope, and indents each row by two.
    scopes = _NAMED_SCOPE.findall(source.text)
    is_spaced = [gap for gap, _ in scopes] == ["   "] * len(tables)
    rows = sum(table.size // table.shape[-1] for table in tables if table.ndim)
    if is_spaced and len(_INDENTED_ROW.findall(source.text)) == rows:
        return "pyagrum"
    if is_spaced or sum(len(name.split()) == 1 for _, name in scopes) == len(tables):
        warn(
            f"{source.path} names its tables as pyAgrum does, but is not laid out as pyAgrum's "
            "files are, so it is read in the standard's order. pyAgrum orders the parents the "
            "other way round. Say which it is: dialect='pyagrum' or dialect='standard'.",
            DataWarning,
        )
    return "standard"


def _are_conditionals(tables: list[np.ndarray], dialect: str) -> bool:
    """Whether every row sums to 1 when the tables are read in this dialect."""
    with np.errstate(over="ignore"):
        sums = (in_standard_order(table, dialect).sum(-1) for table in tables if table.ndim)
        return all((np.abs(x - 1) <= TOLERANCE).all() for x in sums)
