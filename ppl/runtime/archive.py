"""The file format of ppl: a NumPy npz archive with a JSON header, which uses no pickle.

A file stores a tree of arrays and plain values. Its member "header" holds UTF-8 JSON: `{"format":
"ppl", "version": 1, "content": ...}`. A value that JSON cannot represent is written as an object
with one key. For example, `{"array": "a0"}` refers to the archive member "a0".
"""

import contextlib
import datetime
import decimal
import json
import math
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias

import jax
import numpy as np

from ppl.errors import DataError, Error
from ppl.runtime.files import replacing
from ppl.runtime.types import FilePath, PyTree

Json: TypeAlias = "bool | int | float | str | list[Json] | dict[str, Json] | None"

VERSION = 1
_HEADER_BYTES = 2**28  # room for ten million labels
_CHECKSUM_BYTES, _CHUNK_BYTES = len("crc32 00000000"), 2**22

# Types that are stored as text, each with the function that parses it. `datetime` must come before
# `date`, because it is a subclass of `date`.
_WRITTEN_AS_TEXT: dict[str, tuple[type, Callable[[str], object]]] = {
    "float": (float, float),
    "datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
    "decimal": (decimal.Decimal, decimal.Decimal),
}


class Unstorable(Error):
    """A value cannot be represented in the file format."""


class WriteError(DataError):
    """The operating system could not write a file, for example because the disk is full."""


def as_path(path: object) -> Path:
    """Validate an argument that names a file."""
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"A file's path must be a string or a Path, but is {path!r:.80}.")
    return Path(path)


def encode(value: object, arrays: dict[str, np.ndarray]) -> Json:
    """The JSON form of a tree. Its arrays are added to `arrays`."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, np.ndarray | np.generic | jax.Array) and _is_plain(value.dtype):
        member = f"a{len(arrays)}"
        arrays[member] = np.asarray(value)
        return {"scalar" if isinstance(value, np.generic) else "array": member}
    if isinstance(value, Mapping):
        return {"dict": [[encode(key, arrays), encode(x, arrays)] for key, x in value.items()]}
    if type(value) is list or type(value) is tuple:
        parts = [encode(part, arrays) for part in value]
        return parts if isinstance(value, list) else {"tuple": parts}
    for tag, (kind, _) in _WRITTEN_AS_TEXT.items():
        if isinstance(value, kind):
            return {tag: str(value)}
    raise Unstorable(f"A {type(value).__name__} cannot be stored in a file.")


def _is_plain(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biufcmMSU"


def is_storable(value: object) -> bool:
    """Whether the file format can represent a value."""
    try:
        encode(value, {})
    except Unstorable:
        return False
    return True


def _decode(form: object, member: Callable[[str], np.ndarray]) -> PyTree:
    if isinstance(form, list):
        return [_decode(part, member) for part in form]
    if not isinstance(form, dict):
        return form
    ((tag, body),) = form.items()
    if tag in ("array", "scalar"):
        return member(body) if tag == "array" else member(body)[()]
    if tag in ("dict", "tuple"):
        return (dict if tag == "dict" else tuple)(_decode(body, member))
    return _WRITTEN_AS_TEXT[tag][1](body)


def write(path: FilePath, content: Mapping[str, object]) -> None:
    """Write `content` to `path` atomically, so that a crash leaves the old file or the new one."""
    arrays: dict[str, np.ndarray] = {}
    sections = {name: encode(section, arrays) for name, section in content.items()}
    header = json.dumps({"format": "ppl", "version": VERSION, "content": sections}).encode()
    if len(header) > _HEADER_BYTES:
        raise DataError(f"The names and labels take over {_HEADER_BYTES >> 20} MB, the limit.")
    members: dict[str, Any] = {"header": np.frombuffer(header, np.uint8), **arrays}
    try:
        with replacing(as_path(path).resolve()) as file:
            np.savez(file, **members)
            _append_checksum(file)
    except OSError as error:
        raise WriteError(f"Cannot write {os.fspath(path)!r}: {error.strerror or error}.") from None


def _append_checksum(file: IO[bytes]) -> None:
    """End the file with a zip comment that holds the checksum of every byte before it."""
    file.seek(-2, os.SEEK_END)  # where a zip file states the length of its comment
    file.write(_CHECKSUM_BYTES.to_bytes(2, "little"))
    file.write(_checksum(file, file.tell()))


def _verify_checksum(file: IO[bytes], size: int) -> None:
    """Raise `ValueError` if the checksum at the end of the file does not match its contents.

    A file with no zip comment, as NumPy writes it, is accepted. It is protected only by the
    checksums of its members.
    """
    file.seek(max(size - 22, 0))
    end = file.read()
    has_no_checksum = end.startswith(b"PK\x05\x06") and end.endswith(b"\0\0")
    if not has_no_checksum and _checksum(file, size - _CHECKSUM_BYTES) != end[-_CHECKSUM_BYTES:]:
        raise ValueError("it does not end with its checksum")


def _checksum(file: IO[bytes], size: int) -> bytes:
    file.seek(0)
    total = 0
    for start in range(0, size, _CHUNK_BYTES):
        total = zlib.crc32(file.read(min(_CHUNK_BYTES, size - start)), total)
    return f"crc32 {total:08x}".encode()


def read(path: FilePath, *sections: str) -> dict[str, PyTree]:
    """Return those of the named sections that the file has, without decoding the others."""
    path = as_path(path)
    with reading(path), open(path, "rb") as raw, zipfile.ZipFile(raw) as file:
        size = os.fstat(raw.fileno()).st_size
        _verify_checksum(raw, size)
        members = file.infolist()
        # Members are never compressed, so a file cannot ask for more memory than its own size.
        is_compressed = any(member.compress_type != zipfile.ZIP_STORED for member in members)
        if is_compressed or sum(member.file_size for member in members) > size:
            raise ValueError("it is compressed")
        if file.getinfo("header.npy").file_size > _HEADER_BYTES + 128:
            raise ValueError(f"its header is over the limit of {_HEADER_BYTES >> 20} MB")
        unread = {member.filename: member for member in members}

        def member(name: str) -> np.ndarray:
            return _read_array(file, unread.pop(f"{name}.npy"))

        header = json.loads(member("header").tobytes())
        if header["format"] != "ppl":
            raise ValueError("its header is of another format")
        if header["version"] > VERSION:
            raise DataError(
                f"{str(path)!r} is in format {header['version']}, but this release of ppl reads "
                f"formats up to {VERSION}. Upgrade ppl. The file is left as it is."
            )
        content = header["content"]
        return {name: _decode(content[name], member) for name in sections if name in content}


def _read_array(file: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with file.open(member) as stream:
        np.lib.format.read_magic(stream)
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        if math.prod(shape) * dtype.itemsize != member.file_size - stream.tell():
            raise ValueError("an array is not of its stated size")
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)


@contextlib.contextmanager
def reading(path: FilePath) -> Iterator[None]:
    """Convert errors raised while reading or parsing a file into a `DataError` that names it."""
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {os.fspath(path)!r}: {error.strerror or error}.") from None
    except (Error, MemoryError):
        raise
    except Exception as error:  # the readers of zip, NumPy and JSON raise errors of many kinds
        raise DataError(
            f"{os.fspath(path)!r} is not a file that ppl saved, or it is truncated or damaged "
            f"({error!s:.100}). It is left as it is."
        ) from None
