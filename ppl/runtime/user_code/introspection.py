"""Introspection of Python functions, objects and modules."""

import dis
import functools
import os
import re
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import NamedTuple

_FOUNDATIONS = frozenset({"ppl", "jax", "jaxlib", "numpy"})


class Names(NamedTuple):
    """The names in a function's code, and in that of the functions inside it."""

    globals: frozenset[str]
    mentioned: frozenset[str]  # the globals, attribute names and quoted words together
    quoted: frozenset[str]  # the words in its strings


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from instructions(constant)


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> Names:
    steps = list(instructions(code))
    texts = [x.argval for x in steps if x.opname == "LOAD_CONST" and isinstance(x.argval, str)]
    quoted = frozenset(re.findall(r"\w+", " ".join(texts)))
    named = [step for step in steps if step.opcode in dis.hasname]
    outer = frozenset(x.argval for x in named if x.opname.endswith(("_GLOBAL", "_NAME", "GLOBALS")))
    return Names(outer, quoted.union(step.argval for step in named), quoted)


def attributes(value: object) -> dict[str, object]:
    """An object's own attributes, in its dict or in slots."""
    if isinstance(value, type | types.FunctionType):
        return dict(vars(value))
    state = object.__getstate__(value) or {}
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state)  # type: ignore[call-overload]


def package_of(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def is_foundation(package: str) -> bool:
    """Whether a package is ppl, JAX, NumPy or one of Python's own."""
    return package in _FOUNDATIONS or (package in sys.stdlib_module_names and is_library(package))


def is_library(module_name: str | None) -> bool:
    """Whether a module is installed, and so is not part of the user's program."""
    package = package_of(module_name)
    if package in _FOUNDATIONS or package == "__main__":
        return package != "__main__"
    module = sys.modules.get(module_name or "") or sys.modules.get(package)
    members = vars(module) if module else {}
    path = members.get("__file__") or next(iter(members.get("__path__", ())), None)
    if path is None:
        return package in sys.stdlib_module_names
    return path.startswith(_library_folders()) or f"{os.sep}site-packages{os.sep}" in path


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), os.path.dirname(os.__file__), *site.getsitepackages()]
    return tuple(folder + os.sep for folder in folders if folder != sys.prefix)


def is_exported(value: object) -> bool:
    """Whether a callable is the object that its module defines under the callable's name."""
    module = sys.modules.get(getattr(value, "__module__", None) or "") if callable(value) else None
    return module is not None and vars(module).get(getattr(value, "__name__", "")) is value


def cached_property(
    function: Callable[..., object], name: str | None
) -> functools.cached_property[object]:
    """Make a `cached_property` with its name set, so that it can be added to an existing class."""
    cached = functools.cached_property(function)
    cached.attrname = name
    return cached
