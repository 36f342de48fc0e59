"""Elementwise functions with custom derivative rules, such as `softplus` and `logaddexp`.

Inlining such a call would discard its rule, and give wrong gradients at the edges of its range. So
the call stays a single node, which holds scalar formulas for its value and its differential.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ppl.errors import StructureError
from ppl.numerics.backend import namespace
from ppl.runtime.internals import ClosedJaxpr
from ppl.runtime.types import AnyArray
from ppl.structure.ir import expressions as ex
from ppl.structure.ir import primitives
from ppl.structure.ir.evaluation import Evaluator, Labelled, joint_indices
from ppl.structure.ir.expressions import Expression, Position
from ppl.structure.ir.program import Array, Call, blame, flatten

Lower = Callable[[Array, Position, frozenset[str]], Expression]


class CustomFunction:
    """A `custom_jvp` call, as a function of one element of each operand that it reads."""

    def __init__(self, array: Array, call: Call, lower: Lower) -> None:
        self._array, self._call, self._lower = array, call, lower
        self._position = ex.new_indices(array.shape)
        self._operands = [_stand_in(x, str(i)) for i, x in enumerate(call.operands)]
        self._tangents = {
            x.site: _stand_in(x, f"change of {x.site}")
            for x in self._operands
            if jnp.issubdtype(x.dtype, jnp.floating)
        }
        self._value = self._formula(primitives.body(call.equation), self._operands)
        self._parameters: list[ex.Variable] = ex.in_order(self._value.variables)

    @classmethod
    def if_pointwise(cls, array: Array, call: Call, lower: Lower) -> "CustomFunction | None":
        """Return the call as a function of single elements, or None if it mixes elements."""
        function = cls(array, call, lower)
        parameters, plain = function._parameters, {*function._position, ex.literal(0)}
        is_pointwise = (
            len({parameter.site for parameter in parameters}) == len(parameters)
            and all(plain.issuperset(parameter.arguments) for parameter in parameters)
            and _reads_only(function._value, parameters)
        )
        return function if is_pointwise else None

    def reads(self, position: Position) -> Iterator[tuple[Array, Position]]:
        """The elements of the operands from which the result at `position` is computed."""
        at = dict(zip(self._position, position, strict=True)) | {ex.literal(0): ex.literal(0)}
        for parameter in self._parameters:
            yield (
                self._call.operands[int(parameter.site)],
                tuple(at[i] for i in parameter.arguments),
            )

    def __call__(self, arguments: Sequence[Labelled]) -> Labelled:
        indices = joint_indices(arguments)

        def evaluate(
            formula: Expression, *given: tuple[Expression, AnyArray, Labelled]
        ) -> AnyArray:
            known = {read: Labelled(values, like.indices) for read, values, like in given}
            return Evaluator({}, known)(formula).expanded(indices)

        def value(*arrays: AnyArray) -> AnyArray:
            return evaluate(self._value, *zip(self._parameters, arrays, arguments, strict=True))

        def rule(
            arrays: Sequence[AnyArray], tangents: Sequence[AnyArray]
        ) -> tuple[jax.Array, jax.Array]:
            formula, reads = self._differential
            given = zip(
                self._parameters + reads, [*arrays, *tangents], [*arguments] * 2, strict=True
            )
            return with_rule(*arrays), jnp.asarray(evaluate(formula, *given))

        arrays = [argument.values for argument in arguments]
        if namespace(*arrays) is np:
            return Labelled(value(*arrays), indices)
        with_rule: jax.custom_jvp[jax.Array] = jax.custom_jvp(
            lambda *arrays: jnp.asarray(value(*arrays))
        )
        with_rule.defjvp(rule)
        return Labelled(with_rule(*arrays), indices)

    @functools.cached_property
    def _differential(self) -> tuple[Expression, list[ex.Variable]]:
        """The differential's formula and inputs, built lazily as a rule may call its function."""
        jaxpr = primitives.tangent_jaxpr(self._call.equation)
        formula = self._formula(jaxpr, [*self._operands, *self._tangents.values()])
        tangents = [
            ex.node(
                ex.Variable,
                self._tangents.get(p.site) or _stand_in(p.detail, "unused"),
                p.arguments,
                p.dtype,
            )
            for p in self._parameters
        ]
        if not _reads_only(formula, self._parameters + tangents):
            raise StructureError(
                "The derivative rule of a function that reads a summed-out site mixes elements "
                f"that the function itself keeps apart: {blame(self._call)}"
            )
        return formula, tangents

    def _formula(self, jaxpr: ClosedJaxpr, inputs: list[Array]) -> Expression:
        tracked = frozenset(str(array.site) for array in inputs)
        result = flatten(jaxpr, inputs, tracked)[self._array.output]
        return self._lower(result, self._position, tracked)


def _stand_in(array: Array, name: str) -> Array:
    # The extra site "" is never tracked, so inner calls are not inlined and keep their own rules.
    return Array(array.shape, array.dtype, frozenset([name, ""]), name)


def _reads_only(formula: Expression, parameters: Sequence[ex.Variable]) -> bool:
    """Whether a formula depends on its indices only through the reads in `parameters`."""
    scalars = {
        parameter: ex.node(ex.Read, Array((), parameter.dtype), (), parameter.dtype)
        for parameter in parameters
    }
    rest = ex.substitute(formula, scalars)
    return not rest.free and not rest.variables
