"""A traced function as one flat graph of arrays, with calls, branches and scans inlined."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ppl.runtime import internals
from ppl.runtime.internals import Aval, ClosedJaxpr, Equation, Params, aval_of
from ppl.runtime.types import AnyArray
from ppl.runtime.user_code import source
from ppl.structure.graphs.graph import Numbers
from ppl.structure.ir import inverses, primitives, scans
from ppl.structure.ir.recursion import Steps, each, recurse

Values = Mapping[str, Numbers]
LogTerms = Callable[[dict[str, Numbers]], Mapping[str, AnyArray]]
Member = TypeVar("Member")


@dataclass(frozen=True, eq=False)
class Call:
    """One operation on arrays. `callers` are the calls around it, outermost first."""

    equation: Equation
    operands: tuple["Array", ...]
    callers: tuple[Equation, ...]

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> Params:
        return self.equation.params

    @property
    def label(self) -> str:
        """The name of the function called, or else of the operation."""
        return self.params.get("name") or self.name

    @property
    def line(self) -> source.Line:
        """The user's source line, or None for an operation inside one of ppl's densities."""
        line = internals.equation_line(x.source_info for x in (*self.callers, self.equation))
        return None if line == internals.calling_line() else line


def blame(call: Call | None, line: source.Line = None) -> str:
    """Name an operation for a message, with its own source line or else `line`."""
    if call is None:
        return f"an unknown operation{source.at(line)}"
    return f"`{call.label}`{source.at(call.line or line)}"


@dataclass(eq=False, slots=True)
class Array:
    """A node of the graph: a site's value, a constant, or result number `output` of a call.

    `sites` names the sites that it depends on. `repeats` is set if it is a broadcast of a smaller
    array.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    sites: frozenset[str] = frozenset()
    site: str | None = None
    constant: AnyArray | None = None
    call: Call | None = None
    output: int = 0
    repeats: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Program:
    """The log density of each site, as a function of the `inputs`.

    Structure is analysed only in the `tracked` inputs. The others are treated as given numbers.
    """

    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array]
    tracked: frozenset[str]

    @property
    def given(self) -> list[str]:
        return [name for name in self.inputs if name not in self.tracked]


def trace_program(
    log_terms: LogTerms, values: Values, tracked: Collection[str], definite: Collection[str] = ()
) -> Program:
    """Trace `log_terms` at values shaped like `values`.

    A matrix that is made from the sites in `definite` and inverted must be positive definite.
    """
    names = list(values)
    order: list[str] = []

    def flat(*arguments: jax.Array) -> list[AnyArray]:
        terms = log_terms(dict(zip(names, arguments, strict=True)))
        order.extend(terms)
        return list(terms.values())

    jaxpr = jax.make_jaxpr(flat)(*values.values())
    inputs = {
        name: Array(aval.shape, aval.dtype, frozenset([name]), site=name)
        for name, aval in zip(names, jaxpr.in_avals, strict=True)
    }
    outputs = flatten(jaxpr, list(inputs.values()), frozenset(tracked), definite=definite)
    return Program(inputs, dict(zip(order, outputs, strict=True)), frozenset(tracked))


def flatten(
    closed: ClosedJaxpr,
    inputs: Sequence[Array],
    tracked: frozenset[str],
    callers: tuple[Equation, ...] = (),
    definite: Collection[str] = (),
) -> list[Array]:
    """Apply a jaxpr to `inputs`, and return the arrays that stand for its results."""

    def step(equation: Equation, operands: list[Array]) -> list[Array]:
        call = Call(equation, tuple(operands), callers)
        sites = join_sets([operand.sites for operand in operands])
        inner = _restated(call, tracked, definite) or _opened(call, sites, tracked)
        if inner is None:
            return _results(call, sites)
        is_rewritten = call.name in ("cond", "scan")  # the body's lines are more informative
        around = callers if is_rewritten else (*callers, equation)
        return flatten(inner, operands, tracked, around, definite)

    return internals.interpret(closed, inputs, step, _constant)


def _constant(value: ArrayLike, aval: Aval) -> Array:
    return Array(aval.shape, aval.dtype, constant=internals.on_host(value, aval))


def _results(call: Call, sites: frozenset[str]) -> list[Array]:
    return [
        Array(aval.shape, aval.dtype, sites, None, None, call, output, _repeats(call, aval))
        for output, aval in enumerate(map(aval_of, call.equation.outvars))
    ]


def _restated(call: Call, tracked: frozenset[str], definite: Collection[str]) -> ClosedJaxpr | None:
    """A jaxpr for the inverse or determinant of a tracked matrix, if `call` takes one."""
    sites = call.operands[0].sites if call.name in primitives.CALLS and call.operands else None
    if not sites or tracked.isdisjoint(sites):
        return None
    function = inverses.restatement(call.equation, is_definite=not sites.isdisjoint(definite))
    shapes = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in call.operands]
    return jax.make_jaxpr(function)(*shapes) if function else None


def _opened(call: Call, sites: frozenset[str], tracked: frozenset[str]) -> ClosedJaxpr | None:
    """Return an equivalent jaxpr in simpler operations, or None if `call` should stay whole."""
    if call.name in primitives.CALLS:
        return None if call.label == scans.LOOP else primitives.body(call.equation)
    if tracked.isdisjoint(sites):
        return None
    if call.name in primitives.CUSTOM_DERIVATIVES and sites <= tracked:
        return primitives.body(call.equation)  # nothing is differentiated through it
    shapes = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in call.operands]
    if call.name == "cond":
        return jax.make_jaxpr(lambda *operands: _all_branches(call, *operands))(*shapes)
    if call.name == "scan" and call.params["length"] > 0:
        with internals.traced_at(call.equation):
            return jax.make_jaxpr(lambda *given: scans.in_parallel(call.equation, given))(*shapes)
    return None


def _all_branches(call: Call, which: jax.Array, *operands: jax.Array) -> list[jax.Array]:
    branches = [primitives.retrace(branch, operands) for branch in call.params["branches"]]
    return [lax.select_n(which, *cases) for cases in zip(*branches, strict=True)]


def _repeats(call: Call, result: Aval) -> bool:
    name, operands = call.name, call.operands
    if name == "broadcast_in_dim" and math.prod(result.shape) > operands[0].size:
        return True
    return (
        name in primitives.KEEP_REPEATS
        and any(operand.repeats for operand in operands)
        and all(operand.repeats or operand.size == 1 for operand in operands)
    )


def join_sets(sets: Sequence[frozenset[Member]]) -> frozenset[Member]:
    """Return the union of `sets`, reusing one of them if possible, as most nodes share theirs."""
    union: frozenset[Member] = frozenset()
    for members in sets:
        if not members <= union:
            union = members if union <= members else union | members
    return union


class ArrayValues:
    """Computes arrays from the sites' values, using NumPy unless an operand is a JAX array."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._memo: dict[Array | Call, Numbers] = {}

    def __call__(self, array: Array) -> Numbers:
        return recurse(self._step, array, self._memo)

    def _step(self, node: Array | Call) -> Steps[Numbers]:
        if isinstance(node, Call):
            operands = yield from each(node.operands)
            return primitives.apply(node.equation, operands)
        if node.call is not None:
            return (yield node.call)[node.output]
        if node.site is None:
            return node.constant
        value = self._values[node.site]
        if isinstance(value, jax.Array):
            return value.astype(node.dtype)
        return np.asarray(value, node.dtype)
