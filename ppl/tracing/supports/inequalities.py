"""Solving inequalities in a traced program, to find the bounds that they put on its inputs.

An inequality on an array is one inequality per entry, here called a row. The solver undoes one
operation at a time. It succeeds when each row depends on a single entry of a single input, through
sums, products with data, and monotone functions.
"""

import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ppl.runtime import internals
from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.blocks import Operation, Traced
from ppl.runtime.jaxpr.digests import digest
from ppl.runtime.jaxpr.evaluation import run_on_host
from ppl.runtime.jaxpr.moves import MOVES, find_move

_MAX_EXPANSIONS = 300  # operations per inequality; far more than any real bound needs
# The inverse of each increasing function, extended to arguments outside that function's range.
_INVERSES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "exp": lambda y: np.log(np.maximum(y, 0)),
    "exp2": lambda y: np.log2(np.maximum(y, 0)),
    "expm1": lambda y: np.log1p(np.maximum(y, -1)),
    "log": np.exp,
    "log1p": np.expm1,
    "sqrt": lambda y: np.maximum(y, 0) ** 2,
    "cbrt": lambda y: y**3,
    "logistic": lambda y: np.log(np.maximum(y, 0)) - np.log1p(-np.minimum(y, 1)),
    "tanh": lambda y: np.arctanh(np.clip(y, -1, 1)),
    "sinh": np.arcsinh,
    "asinh": np.sinh,
}
_KEEP_POSITIVE = {"add", "mul", "div", "sqrt", "rsqrt", "square", "integer_pow", "max", "min"}


class Term(NamedTuple):
    """One term of a linear form: in each row, a coefficient times one entry of a slot.

    `positions` gives that entry's index in the flattened slot.
    """

    slot: int
    positions: np.ndarray
    coefficients: np.ndarray


class Linear(NamedTuple):
    """A linear form: in each row, an offset plus a sum of terms."""

    offset: np.ndarray
    terms: tuple[Term, ...] = ()

    def times(self, factor: np.ndarray | float) -> "Linear":
        """Multiply by a factor for each row.

        A factor of 0 gives 0, even where the form is infinite.
        """

        def product(x: np.ndarray) -> np.ndarray:
            return np.where(factor == 0, 0.0, x * factor)

        terms = (term._replace(coefficients=product(term.coefficients)) for term in self.terms)
        return Linear(product(self.offset), tuple(terms))

    def plus(self, other: "Linear") -> "Linear":
        """Add two forms, and merge the terms that refer to the same entry."""
        terms = list(self.terms)
        for new in other.terms:
            for i, old in enumerate(terms):
                if old.slot == new.slot:
                    shared = np.where(old.positions == new.positions, new.coefficients, 0.0)
                    terms[i] = old._replace(coefficients=old.coefficients + shared)
                    new = new._replace(coefficients=new.coefficients - shared)
            terms.append(new)
        return Linear(self.offset + other.offset, tuple(x for x in terms if x.coefficients.any()))

    def counts(self) -> np.ndarray:
        """Return the number of non-zero terms in each row."""
        return sum((x.coefficients != 0 for x in self.terms), np.zeros(len(self.offset), int))


class Bounds(NamedTuple):
    """Bounds on entries of a slot. A threshold is a lower bound if its sign is 1, else an upper."""

    slot: int
    positions: np.ndarray
    thresholds: np.ndarray
    signs: np.ndarray


class Solver:
    """Solves inequalities in a traced program, given the inputs that are known to be `positive`."""

    def __init__(self, traced: Traced, positive: Collection[int]) -> None:
        self._traced, self._positive_inputs = traced, positive
        steps = [step for step in traced.block.steps if isinstance(step, Operation)]
        self._producers = {slot: step for step in steps for slot in step.outputs}
        self._dependent = blocks.dependents(traced.block, traced.block.inputs)
        self._budget = 0
        self._found: list[Bounds] = []
        self._unsolved: set[int] = set()
        self._positive: set[int] = set(positive)
        for step in steps:
            self._positive.update(step.outputs if self._gives_positive(step) else ())

    def known(self, slot: int) -> np.ndarray | None:
        """Return the value of a slot, or None if it depends on the inputs."""
        traced, producer = self._traced, self._producers.get(slot)
        if slot in traced.constants:
            return traced.constants[slot]
        if slot not in self._dependent:
            work = blocks.prune(replace(traced.block, inputs=(), outputs=(slot,)))
            return run_on_host(work, traced.types, traced.constants, ())[0]
        if producer and producer.name == "gt" and producer.inputs[0] in self._positive:
            limit = self.known(producer.inputs[1])  # for example, a bijector tests its scale's sign
            if limit is not None and (limit <= 0).all():
                return np.ones(traced.types[slot].shape, bool)
        return None

    def _gives_positive(self, operation: Operation) -> bool:
        def is_positive(slot: int) -> bool | np.bool_:
            value = self._traced.constants.get(slot)
            return slot in self._positive or (isinstance(value, np.ndarray) and np.all(value > 0))

        name, inputs = operation.name, operation.inputs
        if name in MOVES and self._traced.types[operation.outputs[0]].dtype.kind == "f":
            return all(map(is_positive, inputs[MOVES[name]]))
        return name in ("exp", "logistic") or (
            name in _KEEP_POSITIVE and all(map(is_positive, inputs))
        )

    def solve(self, slot: int, least: np.ndarray) -> tuple[list[Bounds], set[int]]:
        """Solve `slot` ≥ `least` for the inputs. Entries where `least` is -inf are unconstrained.

        Returns:
            The bounds found on the inputs, and the slots at which some rows could not be solved
                further.
        """
        self._budget, self._found, self._unsolved = _MAX_EXPANSIONS, [], set()
        positions = np.flatnonzero(least > -np.inf)
        with np.errstate(all="ignore"):
            self._require(self._linear(slot, positions), np.ravel(least)[positions], 1.0)
        return self._found, self._unsolved

    def _require(self, form: Linear, thresholds: np.ndarray, signs: np.ndarray | float) -> None:
        """Solve signs × (form - thresholds) ≥ 0, in the rows that have a single term."""
        form = form.plus(Linear(-thresholds)).times(signs)
        counts = np.where(form.offset < np.inf, form.counts(), 0)
        for slot, positions, coefficients in form.terms:
            if ((counts > 1) & (coefficients != 0)).any():
                self._unsolved.add(slot)
            if (alone := (counts == 1) & (coefficients != 0)).any():
                limits = -form.offset[alone] / coefficients[alone]
                self._invert(Bounds(slot, positions[alone], limits, np.sign(coefficients[alone])))

    def _invert(self, bounds: Bounds) -> None:
        """Turn bounds on an operation's result into inequalities on its operands."""
        slot, positions, limits, signs = bounds
        if slot in self._traced.block.inputs:
            self._found.append(bounds)
            return
        operation = self._producers.get(slot)
        if operation is None or self._budget <= 0 or not self._is_invertible(operation):
            self._unsolved.add(slot)
            return
        name, forms = operation.name, self._operands(operation, positions)
        if name in _INVERSES:
            self._require(forms[0], _INVERSES[name](limits), signs)
        elif name == "div":
            self._require(forms[0].plus(forms[1].times(-limits)), np.zeros_like(limits), signs)
        elif name in ("max", "min"):
            self._invert_extreme(bounds, forms, signs == (-1 if name == "max" else 1))
        elif name == "custom_jvp_call":  # logaddexp, of which softplus is a case
            variable, fixed = forms if forms[0].terms else forms[::-1]
            rest = np.log1p(-np.exp(np.minimum(fixed.offset - limits, 0)))
            self._require(variable, limits + rest, signs)
        elif name == "pow" and not forms[0].terms:
            log_base = np.log(forms[0].offset)
            self._require(forms[1].times(log_base), _INVERSES["exp"](limits), signs)
        else:
            power = {"square": 2, "rsqrt": -0.5}.get(name, operation.params.get("y"))
            power = forms[1].offset if power is None else power
            is_odd = name == "integer_pow" and power > 0 and power % 2
            root = np.abs(limits if is_odd else np.maximum(limits, 0)) ** (1 / power)
            self._require(
                forms[0], np.copysign(root, limits) if is_odd else root, signs * np.sign(power)
            )

    def _is_invertible(self, operation: Operation) -> bool:
        name, inputs = operation.name, operation.inputs
        has_data = not self._dependent.issuperset(inputs)
        match name:
            case "div":
                return inputs[1] in self._positive
            case "square" | "rsqrt" | "integer_pow":
                power = operation.params.get("y", 2)
                return inputs[0] in self._positive or (power > 0 and power % 2 == 1)
            case "pow":
                return inputs[0] not in self._dependent or (
                    has_data and inputs[0] in self._positive
                )
            case "custom_jvp_call":
                return has_data and self._is_logaddexp(operation)
        return name in _INVERSES or name in ("max", "min")

    def _is_logaddexp(self, operation: Operation) -> bool:
        examples = [self._traced.types[slot] for slot in operation.inputs]
        if len(examples) != 2 or len({x.shape for x in examples} - {()}) > 1:
            return False
        steps = blocks.trace_block(jnp.logaddexp, *examples, differentiable=True)[0].block.steps
        return digest(internals.called_jaxpr(steps[-1])) == digest(
            internals.called_jaxpr(operation)
        )

    def _invert_extreme(self, bounds: Bounds, forms: list[Linear], binds_both: np.ndarray) -> None:
        """Invert `max` or `min`.

        A maximum is below a limit if both operands are: these are the rows in `binds_both`. It is
        above a limit if either operand is, which bounds one operand only if the other is a constant
        that falls short.
        """
        _, _, limits, signs = bounds
        fixed = [form.counts() == 0 for form in forms]
        holds = [x & (signs * (f.offset - limits) >= 0) for x, f in zip(fixed, forms, strict=True)]
        if (~binds_both & ~fixed[0] & ~fixed[1]).any():
            self._unsolved.add(bounds.slot)
        for own, other in ((0, 1), (1, 0)):
            is_bound = binds_both | (fixed[other] & ~holds[other])
            self._require(forms[own], limits, signs * is_bound)

    def _operands(self, operation: Operation, positions: np.ndarray) -> list[Linear]:
        """Return the linear forms of an elementwise operation's operands, at positions of its
        result.
        """
        shape = self._traced.types[operation.outputs[0]].shape

        def broadcast_positions(slot: int) -> np.ndarray:
            own = np.arange(self._traced.size(slot)).reshape(self._traced.types[slot].shape)
            return np.broadcast_to(own, shape).ravel()[positions]

        return [self._linear(slot, broadcast_positions(slot)) for slot in operation.inputs]

    def _linear(self, slot: int, positions: np.ndarray) -> Linear:
        """Express some entries of a slot as a linear form, by expanding every linear operation."""
        if (value := self.known(slot)) is not None:
            return Linear(np.ravel(value)[positions].astype(float))
        self._budget -= 1
        operation = self._producers.get(slot) if self._budget > 0 else None
        expanded = operation and self._expand(operation, slot, positions)
        ones = np.ones(len(positions))
        return expanded or Linear(0 * ones, (Term(slot, positions, ones),))

    def _expand(self, operation: Operation, slot: int, positions: np.ndarray) -> Linear | None:
        """Write one operation's result as a linear form, or return None if it is not linear."""
        name, types = operation.name, self._traced.types
        is_float = types[slot].dtype.kind == "f"
        if name in ("add", "add_any", "sub", "neg", "mul") or (name == "div" and is_float):
            return _combined(name, *self._operands(operation, positions))
        if name == "convert_element_type":
            is_exact = is_float or types[operation.inputs[0]].dtype.kind == types[slot].dtype.kind
            return self._linear(operation.inputs[0], positions) if is_exact else None
        if (move := find_move(operation, slot, types, self.known)) is None:
            return None
        sources, parts = move.positions.ravel()[positions], [Linear(np.zeros(len(positions)))]
        for operand in move.operands:
            is_here = (sources >= 0) & (sources < self._traced.size(operand))
            if is_here.any():
                parts.append(self._linear(operand, sources * is_here).times(is_here))
            sources = sources - self._traced.size(operand)
        return functools.reduce(Linear.plus, parts)


def _combined(name: str, first: Linear, second: Linear | None = None) -> Linear | None:
    """Apply an arithmetic operation to linear forms, or return None if the result is not linear."""
    if second is None:
        return first.times(-1)
    if name not in ("mul", "div"):
        return first.plus(second.times(-1 if name == "sub" else 1))
    if not second.terms:
        return first.times(second.offset if name == "mul" else 1 / second.offset)
    return second.times(first.offset) if name == "mul" and not first.terms else None
