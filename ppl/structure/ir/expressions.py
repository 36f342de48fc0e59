"""Index expressions: one element of an array, as a scalar formula in its indices.

The likelihood of a mixture reads `normal(y[n], mu[z[n]])`. Expressions are immutable and shared:
building the same formula twice gives the same object, so they are compared by identity.
"""

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from ppl.structure.ir import primitives
from ppl.structure.ir.primitives import Operation
from ppl.structure.ir.program import Array, Call, join_sets
from ppl.structure.ir.recursion import Steps, each, recurse

INDEX = np.dtype(np.int32)

_shared: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()


class Outcomes(NamedTuple):
    """The value of an expression at each state of the only finite variable that it depends on."""

    variable: "Expression"
    values: np.ndarray


class Expression:
    """A node of a scalar formula.

    Attributes:
        detail: What the node holds besides its `arguments`. Each subclass says what this is.
        free: The indices that the formula depends on and does not sum over.
        sites: The names of the sites that it depends on.
        variables: Its reads of the tracked sites, which are those whose structure is analysed.
    """

    __slots__ = (
        "__weakref__", "arguments", "detail", "dtype", "free", "origin", "outcomes", "sites",
        "variables",
    )  # fmt: skip

    def __init__(self, detail: Any, arguments: tuple["Expression", ...], dtype: np.dtype) -> None:
        self.detail, self.arguments, self.dtype = detail, arguments, dtype
        self.free: frozenset[Index] = join_sets([a.free for a in arguments])
        self.sites: frozenset[str] = join_sets([a.sites for a in arguments])
        self.variables: frozenset[Variable] = join_sets([a.variables for a in arguments])
        self.outcomes: Outcomes | None = None
        self.origin: Call | None = None  # the call that first made it, for messages

    @property
    def is_static(self) -> bool:
        """Whether the value depends only on the data, and on no site."""
        return not self.sites


Position = tuple[Expression, ...]  # the indices of one element of an array


class Index(Expression):
    """An index that runs over `range(size)`. Every instance is a distinct index."""

    __slots__ = ("number", "size")

    def __init__(self, size: int) -> None:
        super().__init__(None, (), INDEX)
        self.size, self.number = size, next(_serial_numbers)
        self.free = frozenset([self])


class Literal(Expression):
    """A number, held in `detail`."""

    __slots__ = ()


class Read(Expression):
    """The element at `arguments` of the array `detail`, which depends on no tracked site."""

    __slots__ = ()

    def __init__(self, detail: Array, arguments: tuple[Expression, ...], dtype: np.dtype) -> None:
        super().__init__(detail, arguments, dtype)
        self.sites = join_sets([self.sites, detail.sites])


class Variable(Read):
    """An element of a tracked site. Its indices depend on the data alone."""

    __slots__ = ("number",)

    def __init__(self, detail: Array, arguments: tuple[Expression, ...], dtype: np.dtype) -> None:
        super().__init__(detail, arguments, dtype)
        self.variables = self.variables | {self}
        self.number = next(_serial_numbers)

    @property
    def site(self) -> str:
        return self.detail.site


class Pointwise(Expression):
    """The `Operation` in `detail`, applied to `arguments`."""

    __slots__ = ()


class Custom(Expression):
    """A pointwise function with a derivative rule of its own, which `detail` evaluates."""

    __slots__ = ()


class Sum(Expression):
    """The sum of its one argument over the index `detail`."""

    __slots__ = ()

    def __init__(self, detail: Index, arguments: tuple[Expression, ...], dtype: np.dtype) -> None:
        super().__init__(detail, arguments, dtype)
        self.free = self.free - {detail}


class CoreCall(NamedTuple):
    """A call that needs whole vectors or matrices, and so cannot be written element by element.

    `axes[i]` holds the indices along the axes of operand i. With `is_batched`, the operation
    accepts any leading batch axes, and `axes` lists only the axes that it acts on.
    """

    call: Call
    output: int
    axes: tuple[tuple[Index, ...], ...]
    is_batched: bool


class Core(Expression):
    """An element of the result of the `CoreCall` in `detail`, such as a Cholesky factor.

    An operation that has no rule of its own is a core call on all the axes of its operands.
    """

    __slots__ = ()

    def __init__(
        self, detail: CoreCall, arguments: tuple[Expression, ...], dtype: np.dtype
    ) -> None:
        super().__init__(detail, arguments, dtype)
        self.free = self.free.difference(*detail.axes)

    @property
    def operands(self) -> tuple[Expression, ...]:
        return self.arguments[: len(self.detail.axes)]

    @property
    def position(self) -> tuple[Expression, ...]:
        return self.arguments[len(self.detail.axes) :]


Node = TypeVar("Node", bound=Expression)


def node(
    kind: type[Node], detail: Hashable, arguments: Iterable[Expression], dtype: np.dtype
) -> Node:
    """Return the unique node with these parts, creating it if it does not exist yet."""
    key = (kind, detail, tuple(arguments))
    found = _shared.get(key)
    if found is None:
        found = _shared[key] = kind(detail, key[2], dtype)
    return found


def literal(value: ArrayLike, dtype: DTypeLike = INDEX) -> Expression:
    """Return the unique node for a number."""
    number = np.asarray(value, dtype)
    key = (number.dtype, number.tobytes())  # by its bits, since NaN equals nothing
    found = _shared.get(key)
    if found is None:
        found = _shared[key] = Literal(number, (), number.dtype)
    return found


def is_literal(expression: Expression, value: float) -> bool:
    return isinstance(expression, Literal) and bool(expression.detail == value)


def lookup(table: np.ndarray, position: Sequence[Expression]) -> Expression:
    """An element of a constant table."""
    if table.size and (table == table.flat[0]).all():
        return literal(table.flat[0], table.dtype)
    if table.ndim == 1 and np.array_equal(table, np.arange(len(table))):
        return cast(position[0], table.dtype)
    return node(Read, Array(table.shape, table.dtype, constant=table), position, table.dtype)


def pointwise(operation: Operation, arguments: Sequence[Expression]) -> Expression:
    """Apply an operation, and simplify."""
    simpler = _simplified(operation, arguments)
    if simpler is not None:
        return simpler
    outcomes = None
    varying = [a for a in arguments if type(a) is not Literal]
    variables = {a.outcomes.variable for a in varying if a.outcomes}
    if len(variables) <= 1 and all(a.outcomes for a in varying):
        # Evaluating at every state often gives a constant, which removes support masks, bounds
        # checks and the wrapping of negative indices.
        values = operation([a.outcomes.values if a.outcomes else a.detail for a in arguments])
        if not variables or (values == values[0]).all():
            return literal(values.flat[0], operation.dtype)
        outcomes = Outcomes(variables.pop(), values)
    result = node(Pointwise, operation, arguments, operation.dtype)
    result.outcomes = outcomes
    return result


def _simplified(operation: Operation, arguments: Sequence[Expression]) -> Expression | None:
    name, first, last = operation.name, arguments[0], arguments[-1]
    if name == "select_n":
        if isinstance(first, Literal):
            return arguments[1 + min(max(int(first.detail), 0), len(arguments) - 2)]
        return last if all(case is last for case in arguments[1:]) else None
    if first.dtype != operation.dtype:
        return None
    if name in ("convert_element_type", "copy"):
        return first
    if name in ("and", "or") and operation.dtype == np.bool_:
        for known, other in ((first, last), (last, first)):
            if isinstance(known, Literal):
                return other if bool(known.detail) == (name == "and") else known
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(name)
    if neutral is not None and is_literal(last, neutral):
        return first
    if neutral is not None and name in ("add", "mul") and is_literal(first, neutral):
        return last
    return None


def apply(function: Callable[..., object], *arguments: Expression | int) -> Expression:
    """Apply a pointwise function of `jax.lax`. Python integers take the others' type."""
    dtype = next(argument.dtype for argument in arguments if isinstance(argument, Expression))
    operands = [a if isinstance(a, Expression) else literal(a, dtype) for a in arguments]
    return pointwise(primitives.operation_of(function, *[a.dtype for a in operands]), operands)


def cast(expression: Expression, dtype: DTypeLike) -> Expression:
    if expression.dtype == dtype:
        return expression
    return pointwise(primitives.cast_operation(expression.dtype, dtype), [expression])


def select(which: Expression, cases: Sequence[Expression]) -> Expression:
    """Select `cases[which]`, where false counts as 0 and true as 1."""
    return pointwise(primitives.select_operation(cases[0].dtype), [which, *cases])


def only_if(condition: Expression, expression: Expression) -> Expression:
    """`expression` where `condition` holds, and zero elsewhere."""
    return select(condition, [literal(0, expression.dtype), expression])


def sum_over(indices: Iterable[Expression], body: Expression) -> Expression:
    """Sum `body` over some results of `new_indices`."""
    for index in indices:
        if isinstance(index, Index) and not is_literal(body, 0):
            body = node(Sum, index, [body], body.dtype)
    return body


def running_sum(cumulative: Core, summand: Expression) -> Expression:
    """Sum `summand` over the entries that a cumulative operation has covered at its position."""
    ((index,),), (end,) = cumulative.detail.axes, cumulative.position
    is_covered = apply(lax.ge if cumulative.detail.call.params["reverse"] else lax.le, index, end)
    return sum_over([index], only_if(is_covered, summand))


def new_indices(shape: Iterable[int]) -> Position:
    """Return a new index for each axis of `shape`, or the literal 0 for an axis of size 1."""
    return tuple(literal(0) if size == 1 else Index(size) for size in shape)


def flat_position(position: Sequence[Expression], shape: Sequence[int]) -> Expression:
    """The offset of an element in C order."""
    offset = literal(0)
    for index, size in zip(position, shape, strict=True):
        offset = apply(lax.add, apply(lax.mul, offset, size), index)
    return offset


def substitute(expression: Expression, replacements: Mapping[Any, Expression]) -> Expression:
    """Replace some indices or variables."""
    replaced = frozenset(replacements)

    def step(old: Expression) -> Steps[Expression]:
        if old.free.isdisjoint(replaced) and old.variables.isdisjoint(replaced):
            return old
        return rebuild(old, (yield from each(old.arguments)))

    return recurse(step, expression, dict(replacements))


def rebuild(old: Expression, arguments: Sequence[Expression]) -> Expression:
    """The node `old` with other arguments."""
    if isinstance(old, Pointwise):
        new = pointwise(old.detail, arguments)
    else:
        new = node(type(old), old.detail, arguments, old.dtype)
    if isinstance(new, Variable) and isinstance(old, Variable) and old.outcomes:
        new.outcomes = Outcomes(new, old.outcomes.values)
    new.origin = new.origin or (old.origin if new.variables else None)
    return new


def walk(expression: Expression) -> Iterator[Expression]:
    """Yield each node that contains a variable once, after its arguments."""

    def step(current: Expression) -> Steps[None]:
        yield from each(argument for argument in current.arguments if argument.variables)

    visited: dict[Expression, None] = {}
    recurse(step, expression, visited)
    return iter(visited)


def in_order(members: Iterable[Any]) -> list[Any]:
    """Sort indices or variables by order of creation, so that plans are reproducible."""
    return sorted(members, key=lambda member: member.number)
