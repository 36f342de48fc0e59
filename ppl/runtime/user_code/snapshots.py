"""Snapshots: deep copies of functions and all that they read, unaffected by later changes.

The copy follows the user's own code through globals, closures, defaults, classes and modules.
Libraries are assumed not to change, and are shared with the original. So are objects that cannot or
should not be copied: open files, random generators, and huge or memory-mapped arrays.
"""

import abc
import argparse
import collections
import contextlib
import copy
import functools
import math
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from ppl.runtime import internals
from ppl.runtime.user_code import introspection
from ppl.runtime.user_code.write_back import WriteBack

_MOST_ENTRIES = 2**24  # Larger arrays and data frames are shared, not copied.
_MOST_PARTS = 2000  # The elements of a longer list, dict or set are shared, not copied.
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, np.float64, np.int64})
_STREAMS = (Iterator, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_RECORDS = (types.SimpleNamespace, argparse.Namespace, collections.ChainMap, collections.UserDict)
_JITTED = type(jax.jit(abs))

Value = TypeVar("Value")


class Snapshot:
    """Makes deep copies of values, copying each object only once.

    The package that defines `own` is treated as the user's code, even if it is installed.
    """

    def __init__(self, own: object = None) -> None:
        self.writes = WriteBack()
        self._own_package = introspection.package_of(getattr(own, "__module__", None))
        self._copies: dict[int, tuple[object, Any]] = {}  # keeps originals, so ids stay unique
        self._modules: list[tuple[types.ModuleType, _Module]] = []
        self._names: set[str] = set()  # every name that the copied code mentions
        self._shared_classes: list[type] = []  # the user's own, which could not be copied

    def take(self, value: Value) -> Value:
        """The copy of a value."""
        copied = self._copy(value)
        while wanted := [
            (module, clone, name)
            for module, clone in self._modules
            for name in self._names & vars(module).keys() - vars(clone).keys()
        ]:
            for module, clone, name in wanted:
                vars(clone)[name] = self._copy(vars(module)[name])
        self.writes.start()
        return copied

    def shared_functions(self) -> list[Callable[..., object]]:
        """Return the user's functions that are reachable from classes that could not be copied.

        These functions still read the program's live variables.
        """
        search = Snapshot()
        search._own_package, search._shared_classes = self._own_package, [*self._shared_classes]
        for kind in search._shared_classes:  # which grows as more are found
            members = (x for base in search._own_bases(kind) for x in vars(base).values())
            search.take([x for x in members if hasattr(x, "__get__")])
        functions = (x for x, _ in search._copies.values() if isinstance(x, types.FunctionType))
        return [x for x in functions if self._is_own(x.__globals__.get("__name__"))]

    def _copy(self, value: Value) -> Value:
        if type(value) in _ATOMS:
            return value
        if id(value) not in self._copies:
            try:
                self._record(value, self._copy_by_kind(value))
            except Exception:  # any object may refuse to be copied, and is then shared
                self._record(value, value)
        return self._copies[id(value)][1]

    def _record(self, value: object, copied: Value) -> Value:
        """Record a copy. Do so before filling it, as its parts may refer back to it."""
        self._copies[id(value)] = value, copied
        return copied

    def _is_own(self, module_name: str | None) -> bool:
        package = introspection.package_of(module_name)
        is_models = package == self._own_package and not introspection.is_foundation(package)
        return is_models or not introspection.is_library(module_name)

    def _copy_by_kind(self, value: object) -> object:
        if isinstance(value, np.ndarray):
            return _array(value)
        if isinstance(value, (jax.Array, np.generic, np.dtype, *_STREAMS)):
            return value
        if isinstance(value, types.ModuleType):
            return self._module(value)
        if isinstance(value, type):
            return self._class(value)
        if introspection.is_exported(value) and not self._is_own(value.__module__):
            return value
        match value:
            case types.FunctionType():
                return self._function(value)
            case types.CellType():
                return self._cell(value)
            case types.MethodType():
                return self._method(value)
            case staticmethod() | classmethod():
                return type(value)(self._copy(value.__func__))
            case property():
                return property(
                    self._copy(value.fget), self._copy(value.fset), self._copy(value.fdel)
                )
            case functools.cached_property():
                return introspection.cached_property(self._copy(value.func), value.attrname)
            case functools.partial() if type(value) is functools.partial:
                function, given = self._copy(value.func), self._copy(value.args)
                partial = functools.partial(function, *given, **self._copy(value.keywords))
                vars(partial).update(self._copy(vars(value)))
                return partial
            case types.MappingProxyType():
                return types.MappingProxyType(self._copy(dict(value)))
            case _JITTED():
                return internals.jitted_like(value, self._copy(vars(value)["__wrapped__"]))
        return self._container(value) if _is_container(value) else self._object(value)

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        """Copy a function. The copy is a new object, so JAX has no cached trace of it."""
        outer, is_own = function.__globals__, self._is_own(function.__globals__.get("__name__"))
        if not (is_own or function.__closure__):
            return function
        scope = self._scope(outer) if is_own else outer
        closure = function.__closure__ or ()
        cells = tuple(map(self._cell_for, function.__code__.co_freevars, closure))
        clone = types.FunctionType(function.__code__, scope, function.__name__, None, cells)
        self._record(function, functools.update_wrapper(clone, function, updated=()))
        del vars(clone)["__wrapped__"]
        for cell, original in zip(cells, closure, strict=True):
            if cell is not original:
                with contextlib.suppress(ValueError):  # it has no value yet
                    cell.cell_contents = self._copy(original.cell_contents)
        clone.__defaults__ = self._copy(function.__defaults__)
        clone.__kwdefaults__ = self._copy(function.__kwdefaults__)
        vars(clone).update({name: self._copy(x) for name, x in vars(function).items()})
        if is_own:
            self.writes.of_attributes(function, clone)
            self._fill_scope(scope, outer, function.__code__)
        return clone

    def _cell_for(self, name: str, cell: types.CellType) -> types.CellType:
        return cell if name == "__class__" else self._copy(cell)  # `super()` needs the real class

    def _cell(self, cell: types.CellType) -> types.CellType:
        clone = types.CellType()
        self.writes.of_cell(cell, clone)
        return clone

    def _scope(self, outer: dict[str, object]) -> dict[str, object]:
        """The globals that the copies of one module's functions share."""
        if id(outer) not in self._copies:
            kept = ("__name__", "__package__", "__file__", "__builtins__", "__spec__", "__loader__")
            scope = self._record(outer, {name: outer[name] for name in kept if name in outer})
            self.writes.of_container(outer, scope)
        return self._copies[id(outer)][1]

    def _fill_scope(
        self, scope: dict[str, object], outer: dict[str, object], code: types.CodeType
    ) -> None:
        names = introspection.names_in(code)
        self._names |= names.mentioned
        for name in names.globals & outer.keys():
            scope[name] = self._copy(outer[name])
        # A formula or `eval` may look a variable up by a name that is only text.
        for name in outer.keys() & (outer if names.globals & {"globals", "eval"} else names.quoted):
            scope.setdefault(name, outer[name])

    def _method(self, method: types.MethodType) -> types.MethodType:
        return types.MethodType(self._copy(method.__func__), self._copy(method.__self__))

    def _module(self, module: types.ModuleType) -> object:
        if not self._is_own(module.__name__):
            return module
        clone = _Module(module)
        self._modules.append((module, clone))
        self.writes.of_attributes(module, clone)
        return clone

    def _class(self, kind: type) -> type:
        """Copy a plain class, as a subclass that holds copies of its attributes and methods.

        The copies of its bases come next in the method resolution order, so `super()` reaches them.
        """
        own = self._own_bases(kind)
        if kind not in own:
            return kind
        if not _is_plain_class(kind, own):
            self._shared_classes.append(kind)
            return kind
        bases = [self._copy(base) for base in kind.__bases__ if base in own]
        if id(kind) in self._copies:  # copying a base has copied this class too
            return self._copies[id(kind)][1]
        body = {"__slots__": (), "__module__": kind.__module__, "__qualname__": kind.__qualname__}
        clone: Any = self._record(kind, _Class(kind.__name__, (kind, *bases), body))
        for name, member in vars(kind).items():
            if isinstance(member, types.FunctionType) or not name.startswith(("__", "_abc_")):
                setattr(clone, name, self._copy(member))
        if "__eq__" in vars(clone):
            clone.__eq__ = _comparing_with_originals(clone.__eq__)
        self.writes.of_attributes(kind, clone)
        return clone

    def _own_bases(self, kind: type) -> list[type]:
        return [base for base in kind.__mro__ if self._is_own(base.__module__)]

    def _container(self, value: Any) -> object:
        if isinstance(value, tuple | frozenset):
            return type(value)(map(self._copy, value))
        clone = self._record(value, copy.copy(value))
        self._copy_entries(value, clone)
        return clone

    def _copy_entries(self, value: Any, clone: Any) -> None:
        """Copy a container's entries, unless they are so many that it costs more than a fit."""
        is_long = len(value) > _MOST_PARTS
        if isinstance(value, list) or not is_long:
            self.writes.of_container(value, clone)
        if is_long:
            return
        clone.clear()
        if isinstance(value, dict):
            for key, entry in value.items():
                clone[self._copy(key)] = self._copy(entry)
        else:
            (clone.update if isinstance(clone, set) else clone.extend)(map(self._copy, value))

    def _object(self, value: object) -> object:
        kind = type(value)
        is_foundation = introspection.is_foundation(introspection.package_of(kind.__module__))
        is_wrapper = callable(value) and hasattr(value, "__wrapped__")
        if not is_wrapper and jax.tree_util.is_tree_node(kind):
            self._copy(kind)  # to record its methods
            parts, structure = jax.tree.flatten(value, is_leaf=lambda part: part is not value)
            copies = [self._copy(part) for part in parts]
            is_same = is_foundation and all(a is b for a, b in zip(parts, copies, strict=True))
            return value if is_same else jax.tree.unflatten(structure, copies)
        if hasattr(kind, "__del__") or hasattr(kind, "__exit__"):  # it stands for a resource
            return value
        if is_wrapper or isinstance(value, _RECORDS) or self._is_own(kind.__module__):
            return self._by_attributes(value)
        if is_foundation or math.prod(getattr(value, "shape", ())) > _MOST_ENTRIES:
            return value
        return copy.deepcopy(value)

    def _by_attributes(self, value: object) -> object:
        clone = self._record(value, copy.copy(value))
        if clone is value:  # such as a member of an Enum
            return value
        for name, part in introspection.attributes(value).items():
            object.__setattr__(clone, name, self._copy(part))
        if isinstance(value, dict | list):
            self._copy_entries(value, clone)
        if (kind := self._copy(type(value))) is not type(value):
            object.__setattr__(clone, "__class__", kind)
        self.writes.of_attributes(value, clone)
        return clone


def _array(array: np.ndarray) -> np.ndarray:
    owner: np.ndarray = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    is_fixed = not array.flags.writeable and (type(array) is not np.ndarray or owner is array)
    if is_fixed or isinstance(owner, np.memmap) or array.size > _MOST_ENTRIES:
        return array
    return array.copy("K")


def _is_container(value: object) -> bool:
    standard = (collections.OrderedDict, collections.defaultdict, collections.Counter)
    return type(value) in (tuple, frozenset, list, set, dict, collections.deque, *standard)


def _is_plain_class(kind: type, own: list[type]) -> bool:
    """Whether a subclass can replace the class, because no library keeps a registry of it."""
    neutral = (*own, object, dict, list, abc.ABC, typing.Generic)
    others = [base for base in kind.__mro__ if base not in neutral]
    return (
        type(kind) in (type, abc.ABCMeta)
        and all(introspection.package_of(base.__module__) == "ppl" for base in others)
        and not any("__init_subclass__" in vars(base) for base in (*own, *others))
        and not jax.tree_util.is_tree_node(kind)
    )


def _comparing_with_originals(
    equals: Callable[[object, object], object],
) -> Callable[[object, object], object]:
    """Wrap `__eq__` so that instances of a copied class can equal those of the original.

    A dataclass equals only instances of exactly its class, and new data use the original class.
    """

    def compare(self: object, other: object) -> object:
        if type(other) is type(self).__bases__[0]:
            other = copy.copy(other)
            object.__setattr__(other, "__class__", type(self))
        return equals(self, other)

    return compare


class _Class(abc.ABCMeta):
    """The metaclass of a copied class. Instances of the original pass `isinstance` for the copy."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__bases__[0])


class _Module:
    """The copy of a module: it holds the attributes that the copied code mentions."""

    def __init__(self, module: types.ModuleType) -> None:
        self._ppl_module = module

    def __getattr__(self, name: str) -> object:
        if name == "_ppl_module" or name in ("__deepcopy__", "__setstate__"):
            raise AttributeError(name)
        return getattr(self._ppl_module, name)
