"""Monomials in the latents, and their arithmetic. A polynomial is a list of them."""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from ppl.runtime.precision import float_type
from ppl.structure.ir import expressions as ex
from ppl.structure.ir.expressions import Expression, Index, Position


class Atom(NamedTuple):
    """A function of one element of a site, or of one of its matrices.

    The kinds are "x", "complement" (1 - x), their logarithms "log x" and "log complement", and
    "offset" (a real site less its centre). A matrix also has its Cholesky factor "root", the
    inverse of that, "whiten", and the logarithm of its diagonal, "log root". With an `exponent` of
    -1, these are of the matrix's inverse.
    """

    site: str
    kind: str
    position: Position
    exponent: int = 1


class Guard(NamedTuple):
    """An indicator, which is 1 where `condition` has the value `case`, and 0 elsewhere."""

    condition: Expression
    case: int

    @property
    def holds(self) -> Expression:
        return ex.apply(lax.eq, ex.cast(self.condition, ex.INDEX), self.case)


class Monomial(NamedTuple):
    """A product that is summed over the indices `bound`.

    It multiplies `number`, the `factors`, the `guards` and the `atoms` raised to their powers. Only
    the atoms contain latents.
    """

    number: float = 1.0
    factors: tuple[Expression, ...] = ()
    atoms: tuple[tuple[Atom, float], ...] = ()
    guards: tuple[Guard, ...] = ()
    bound: tuple[Index, ...] = ()

    def coefficient(self) -> Expression:
        """The number times the factors, as one expression."""
        return product([real(self.number), *self.factors])

    def scaled(self, number: float) -> "Monomial":
        return self._replace(number=self.number * number)

    def renamed(self, indices: Mapping[Any, Expression]) -> "Monomial":
        def moved(atom: Atom) -> Atom:
            return atom._replace(position=tuple(ex.substitute(i, indices) for i in atom.position))

        return Monomial(
            self.number,
            tuple(ex.substitute(factor, indices) for factor in self.factors),
            _collected((moved(atom), power) for atom, power in self.atoms),
            tuple(Guard(ex.substitute(condition, indices), k) for condition, k in self.guards),
            tuple(indices.get(index, index) for index in self.bound),  # type: ignore[misc]
        )

    def masked_factors(self) -> list[Expression]:
        """Return the factors and guards. Excluded entries may be NaN, so they are zeroed."""
        factors = list(self.factors)
        for guard in self.guards:
            covered = [guard.condition.free <= factor.free for factor in factors]
            factors = [
                ex.only_if(guard.holds, factor) if is_covered else factor
                for factor, is_covered in zip(factors, covered, strict=True)
            ]
            if not any(covered):
                factors.append(ex.cast(guard.holds, float_type()))
        return factors


Polynomial = list[Monomial]


def real(number: float) -> Expression:
    return ex.literal(number, float_type())


def product(factors: Sequence[Expression]) -> Expression:
    ordered = sorted(factors, key=lambda factor: len(factor.free))
    return functools.reduce(functools.partial(ex.apply, lax.mul), ordered, real(1))


def constant(value: Expression) -> Polynomial:
    """The polynomial of an expression that holds no latent."""
    if isinstance(value, ex.Literal) and np.isfinite(value.detail):
        return [Monomial(float(value.detail))] if value.detail else []
    return [Monomial(factors=(ex.cast(value, float_type()),))]


def of_atom(site: str, kind: str, position: Position, exponent: int = 1) -> Monomial:
    return Monomial(atoms=((Atom(site, kind, position, exponent), 1),))


def add(monomials: Iterable[Monomial]) -> Polynomial:
    """Collect like monomials. This computes `y - centre` before squaring, to avoid cancellation."""
    groups: dict[Hashable, Polynomial] = {}
    for monomial in monomials:
        key = (frozenset(monomial.atoms), frozenset(monomial.guards), monomial.bound)
        groups.setdefault(key if monomial.atoms else None, []).append(monomial)
    return [total for group in groups.values() for total in _total(group)]


def _total(group: Polynomial) -> Polynomial:
    first = group[0]
    if all(monomial[1:] == first[1:] for monomial in group):
        number = sum(monomial.number for monomial in group)
        return [first._replace(number=number)] if number else []
    values = [monomial.coefficient() if first.atoms else _value(monomial) for monomial in group]
    total = functools.reduce(functools.partial(ex.apply, lax.add), values)
    return [first._replace(number=1.0, factors=(total,))] if first.atoms else constant(total)


def _value(monomial: Monomial) -> Expression:
    value = monomial.coefficient()
    for guard in monomial.guards:
        value = ex.only_if(guard.holds, value)
    return ex.sum_over(monomial.bound, value)


def multiply(left: Polynomial, right: Polynomial) -> Polynomial:
    if left is right:  # each cross term comes twice
        pairs = [(a.scaled(1 + (j > 0)), b) for i, a in enumerate(left) for j, b in _from(left, i)]
    else:
        pairs = [(a, b) for a in left for b in right]
    return [result for a, b in pairs for result in _times(a, b)]


def _from(monomials: Polynomial, start: int) -> Iterable[tuple[int, Monomial]]:
    return enumerate(monomials[start:])


def _times(a: Monomial, b: Monomial) -> Polynomial:
    if shared := set(a.bound) & set(b.bound):
        b = b.renamed({index: Index(index.size) for index in b.bound if index in shared})
    guards = tuple(dict.fromkeys(a.guards + b.guards))
    if len({guard.condition for guard in guards}) < len(guards):
        return []  # two different cases of one condition cannot both hold
    atoms = _collected(a.atoms + b.atoms)
    return [Monomial(a.number * b.number, a.factors + b.factors, atoms, guards, a.bound + b.bound)]


def _collected(atoms: Iterable[tuple[Atom, float]]) -> tuple[tuple[Atom, float], ...]:
    powers: dict[Atom, float] = {}
    for atom, power in atoms:
        powers[atom] = powers.get(atom, 0) + power
    return tuple((atom, round(power, 12)) for atom, power in powers.items() if abs(power) > 1e-12)
