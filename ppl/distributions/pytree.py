"""The base class that lets distributions, constraints and bijectors pass through JAX."""

import copy
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Self, TypeAlias

import jax
import numpy as np

from ppl.runtime.types import PyTree

_CHILDREN = "_child_names"
# The part of a flattened object that is not arrays: its children's names, and its other attributes.
Static: TypeAlias = tuple[tuple[str, ...], tuple[tuple[str, object], ...]]

if TYPE_CHECKING:
    from builtins import property as derived
else:

    class derived:
        """A property that an instance attribute of the same name overrides.

        It suits alternative parameters, such as `probs` and `logits`: the one that was given is
        stored, and the other is computed when it is read.
        """

        def __init__(self, compute: Callable[..., object]) -> None:
            self.compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, instance: object, owner: type | None = None) -> object:
            return self if instance is None else self.compute(instance)


class Pytree:
    """A class whose subclasses are all registered as JAX pytrees.

    Attributes that hold arrays are the children, which JAX traces. The others are static. An object
    is rebuilt without calling its constructor, because JAX sometimes supplies placeholders in place
    of arrays, and a constructor would reject those.
    """

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def _is_child(self, name: str, value: object) -> bool:
        """Return whether JAX should trace this attribute rather than treat it as static."""
        return _holds_arrays(value)

    def _flatten(self) -> tuple[list[PyTree], Static]:
        fields = dict(vars(self))
        # A rebuilt object remembers its children, because placeholders do not look like arrays.
        known = fields.pop(_CHILDREN, ())
        names = tuple(n for n in sorted(fields) if n in known or self._is_child(n, fields[n]))
        children = [fields.pop(name) for name in names]
        return children, (names, tuple(sorted(fields.items())))

    @classmethod
    def _unflatten(cls, static: Static, children: Iterable[PyTree]) -> Self:
        names, fields = static
        rebuilt = object.__new__(cls)
        vars(rebuilt).update(fields, **dict(zip(names, children, strict=True)))
        vars(rebuilt)[_CHILDREN] = names
        return rebuilt

    def _replace(self, **changes: object) -> Self:
        """Return a shallow copy with some attributes changed, without running the constructor."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed


def _holds_arrays(value: object) -> bool:
    if isinstance(value, Pytree):
        return True
    arrays = (jax.Array, np.ndarray, np.floating, float)
    return any(isinstance(leaf, arrays) for leaf in jax.tree.leaves(value))
