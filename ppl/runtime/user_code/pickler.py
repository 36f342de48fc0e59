"""Pickling functions by value with cloudpickle, along with objects that they often refer to."""

import contextlib
import functools
import importlib
import pickle
import pkgutil
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from ppl.runtime.internals import Primitive, is_traced
from ppl.runtime.user_code import introspection

_CACHED = type(functools.cache(abs))
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__")
_WHOLE_CLASSES: weakref.WeakSet[type] = weakref.WeakSet()  # sent or received already


class Pickler(cloudpickle.Pickler):
    """Extends cloudpickle to read-only arrays, caches, locks, primitives and traced values."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and not value.flags.writeable:
            return _read_only, (np.array(value), type(value))
        if isinstance(value, _CACHED) and not introspection.is_exported(value):
            return functools.cache, (value.__wrapped__,)
        if isinstance(value, functools.cached_property):
            return introspection.cached_property, (value.func, value.attrname)
        if type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        if isinstance(value, Primitive):
            return pkgutil.resolve_name, (_import_path(value),)
        if is_traced(value):  # a model may have logged it, and it is meaningless outside its trace
            return type(None), ()
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, types.FunctionType):
            return _reduced_closure(value) if _is_of_library(value) else reduced
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) == 6:
            _WHOLE_CLASSES.add(value)
            return *reduced[:5], functools.partial(_fill_class, reduced[5])
        return reduced


def _read_only(array: np.ndarray, kind: type[np.ndarray]) -> np.ndarray:
    array = array.view(np.ndarray if kind is np.memmap else kind)
    array.flags.writeable = False
    return array


@functools.cache
def _import_path(primitive: Primitive) -> str:
    """Return a primitive's import path. JAX identifies it by identity, so a copy would not run."""
    for module in sorted(sys.modules, key=lambda name: not name.startswith("jax")):
        for name, member in list(getattr(sys.modules[module], "__dict__", {}).items()):
            if member is primitive:
                return f"{module}:{name}"
    raise pickle.PicklingError(f"the primitive {primitive}, which no module holds")


def _fill_class(fill: Callable[[type, object], object], kind: type, state: object) -> None:
    """Set the attributes of an unpickled class, unless this process already has the class.

    cloudpickle would overwrite its methods, which would disconnect them from the program's globals.
    """
    module = sys.modules.get(kind.__module__)
    if kind not in _WHOLE_CLASSES and getattr(module, kind.__name__, None) is not kind:
        _WHOLE_CLASSES.add(kind)
        fill(kind, state)


def _is_of_library(function: types.FunctionType) -> bool:
    module = sys.modules.get(name := function.__globals__.get("__name__", ""))
    return bool(module) and vars(module) is function.__globals__ and introspection.is_library(name)


def _reduced_closure(function: types.FunctionType) -> tuple[object, ...]:
    """Pickle a library's inner function without its globals, which the other process can import."""
    contents = {}
    for position, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it has no value yet
            contents[position] = cell.cell_contents
    attributes = {name: getattr(function, name) for name in _ATTRIBUTES} | vars(function)
    arguments = function.__code__, function.__globals__["__name__"]
    return _empty_closure, arguments, (contents, attributes), None, None, _fill_closure


def _empty_closure(code: types.CodeType, module: str) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def _fill_closure(
    function: types.FunctionType, state: tuple[dict[int, object], dict[str, object]]
) -> None:
    contents, attributes = state
    cells = function.__closure__ or ()
    for position, value in contents.items():
        cells[position].cell_contents = value
    for name, value in attributes.items():
        setattr(function, name, value)
