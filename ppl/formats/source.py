"""The text of a model file, the limits on its size, and errors that point into it."""

import gzip
import math
import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

from ppl.errors import DataError
from ppl.runtime.types import FilePath

MAX_BYTES = 100_000_000  # after decompression
MAX_ENTRIES = 50_000_000  # in all tables together: 400 MB
MAX_SCOPE = 32  # variables in one table


class Source:
    """A model file that is being read.

    It keeps count of the table entries that the file declares.
    """

    def __init__(self, path: FilePath) -> None:
        if not isinstance(path, str | os.PathLike):
            raise DataError(f"Expected the path of a file, not a {type(path).__name__}.")
        self.path = Path(path)
        self.text = re.sub(r"\r\n?", "\n", self._read())
        self._entries = 0

    def _read(self) -> str:
        try:
            with (gzip.open if self.path.suffix.lower() == ".gz" else open)(
                self.path, "rb"
            ) as file:
                raw = file.read(MAX_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"Cannot read {self.path}: {error}.") from error
        if len(raw) > MAX_BYTES:
            raise DataError(f"{self.path} holds more text than the limit of {MAX_BYTES:,} bytes.")
        try:
            return raw.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise self.error(
                error.object.count(b"\n", 0, error.start) + 1,
                f"byte {error.object[error.start]:#04x} is not UTF-8. Save the file as UTF-8 "
                "text, or give it the suffix .gz if it is compressed with gzip.",
            ) from None

    def error(self, line: int, problem: str) -> DataError:
        return DataError(f"{self.path}, line {line}: {problem}")

    def reserve_table(self, shape: Sequence[int]) -> str | None:
        """Count a table that is about to be allocated. If it exceeds a limit, return the reason."""
        if len(shape) > MAX_SCOPE:
            return f"a table over {len(shape):,} variables is past the limit of {MAX_SCOPE}."
        self._entries += math.prod(shape)
        if self._entries > MAX_ENTRIES:
            return (
                f"a table of shape {tuple(shape)} takes the file past the limit of "
                f"{MAX_ENTRIES:,} entries in all."
            )
        return None


def quoted(text: str) -> str:
    """Show a piece of the file in a message, shortened if it is long."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def parse_entry(word: str) -> float:
    """Return the value of a table entry, or NaN unless it is a finite number of at least 0."""
    try:
        value = float(word)
    except ValueError:
        return math.nan
    return value if 0 <= value < math.inf else math.nan
