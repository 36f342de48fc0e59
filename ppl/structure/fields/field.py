"""A latent Gaussian field, and its normal approximation given the hyperparameters.

The approximation multiplies the exact quadratic terms by a fixed quadratic in each predictor. Its
mean m and the Cholesky factor L of its precision give the coordinates u of y = m + L⁻ᵀ u. In them
the field is nearly standard normal, and nearly independent of the hyperparameters (Knorr-Held &
Rue, 2002; Osmundsen, Kleppe & Liesenfeld, 2021). With no predictors the approximation is exact.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from ppl.numerics.backend import add_at, namespace
from ppl.numerics.sparse import Cholesky, factorize
from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.arrays import TracedArrays
from ppl.runtime.jaxpr.evaluation import run_in_jax
from ppl.runtime.types import AnyArray, Shape
from ppl.structure.fields.forms import Coefficients, Form
from ppl.structure.fields.precision import Precision

Key = TypeVar("Key")
Sites = Mapping[str, AnyArray]  # unconstrained values, by name


@dataclass(frozen=True, eq=False)
class Field:
    """Some sites that are normal given the others, written in variables with a sparse precision.

    Attributes:
        program: The model's traced terms, with no loop that depends on the field.
        hyperparameters: The slot of each other latent.
        shapes: The unconstrained shape of each of the field's sites.
        coefficients: The functions of the hyperparameters that the forms use.
        precision: The quadratic in the variables.
        entries: The sites' entries, end to end, in terms of the variables.
        divisors: The reciprocal of their product is the Jacobian of `entries`.
        constraints: Arrays that must be zero. Each entry takes one variable's freedom.
        design: The predictors, end to end, in terms of the variables.
        predictors: The slots of the predictors.
        other_terms: The slots of the terms that read the field through the predictors.
    """

    program: TracedArrays
    hyperparameters: Mapping[str, int]
    shapes: Mapping[str, Shape]
    coefficients: Coefficients
    precision: Precision
    entries: Form
    divisors: Form
    constraints: Form
    design: Form
    predictors: tuple[int, ...]
    other_terms: tuple[int, ...]

    @property
    def size(self) -> int:
        """The number of variables."""
        return self.precision.plan.size

    @property
    def is_exact(self) -> bool:
        """Whether the field's conditional posterior is normal."""
        return not self.predictors

    def factors(self, hyperparameters: Sites) -> AnyArray:
        """The values of which the coefficients are products. It must be traced or staged."""
        slots = tuple(self.coefficients.offsets)
        values = self._evaluate(slots, hyperparameters, {})
        return self.coefficients.factors_from(dict(zip(slots, values, strict=True)))

    def other_log_density(self, hyperparameters: Sites, predictors: jax.Array) -> jax.Array:
        """The sum of the terms that are not quadratic. It must be traced or staged."""
        shapes = {slot: self.program.shape(slot) for slot in self.predictors}
        terms = self._evaluate(self.other_terms, hyperparameters, _split(predictors, shapes))
        return jnp.sum(jnp.array(terms))

    def _evaluate(
        self, slots: tuple[int, ...], hyperparameters: Sites, known: Mapping[int, AnyArray]
    ) -> list[AnyArray]:
        given = {slot: hyperparameters[name] for name, slot in self.hyperparameters.items()}
        block = blocks.prune(replace(self.program.block, inputs=(), outputs=slots), known)
        return run_in_jax(block, {**self.program.constants, **given, **known}, ())

    def given(self, factors: AnyArray, weights: AnyArray) -> "Conditional":
        """The normal approximation, given `factors(...)` and `precision.weights(...)`."""
        return Conditional(self, factors, weights)


class Conditional:
    """A field's normal approximation at one value of the hyperparameters, in NumPy or in JAX.

    Arrays of variables and of coordinates have a row for each variable and a column for each draw.
    Constraints are met by projecting the coordinates (Rue & Held, 2005, section 2.3.3). The parts
    that are projected away have no effect on the field, and are given standard normal densities.
    """

    def __init__(self, field: Field, factors: AnyArray, weights: AnyArray) -> None:
        self._field, self._factors, xp = field, factors, namespace(factors, weights)
        entries, shift = field.precision.assemble(factors, weights)
        self._root: Cholesky = factorize(field.precision.plan, entries)
        constraints = self._as_dense(field.constraints)
        solved = self._root.solve_lower(xp.concatenate([shift[:, None], constraints[1:]], axis=1))
        self._whitened_mean = solved[:, :1]
        self._normals: list[tuple[AnyArray, AnyArray]] = []  # orthonormal, each with its offset
        self._log_lengths = 0.0
        for normal, offset in zip(solved.T[1:], constraints[0], strict=True):
            for earlier, its_offset in self._normals:
                overlap = earlier @ normal
                normal, offset = normal - overlap * earlier, offset - overlap * its_offset
            length = xp.sqrt(normal @ normal)
            self._normals.append((normal / length, offset / length))
            self._log_lengths += xp.log(length)

    def log_jacobian(self) -> AnyArray:
        """The log Jacobian of the map from the coordinates to the sites, up to a constant."""
        distinct, counts = np.unique(self._field.divisors.terms()[2], return_counts=True)
        xp, divisors = namespace(self._factors), self._coefficients(distinct)
        return -self._root.log_det() - self._log_lengths - xp.sum(counts * xp.log(abs(divisors)))

    def spare_log_density(self, coordinates: AnyArray) -> AnyArray | float:
        """The log density of the parts of the coordinates that the constraints remove."""
        return -sum((normal @ coordinates) ** 2 for normal, _ in self._normals) / 2

    def variables(self, coordinates: AnyArray) -> AnyArray:
        """The variables at some coordinates. Zeros give the mean, and standard normals a draw."""
        whitened = self._whitened_mean + coordinates
        for normal, offset in self._normals:
            whitened = whitened - normal[:, None] * (normal @ whitened + offset)
        return self._root.solve_upper(whitened)

    def sites(self, variables: AnyArray) -> dict[str, AnyArray]:
        """The unconstrained values of the sites, given one column of variables."""
        return _split(self._apply(self._field.entries, variables)[:, 0], self._field.shapes)

    def predictors(self, variables: AnyArray) -> np.ndarray:
        """The predictors, given some columns of variables."""
        matrix = self._as_sparse(self._field.design)
        return matrix @ np.vstack([np.ones_like(variables[:1]), variables])

    def coordinates(self, sites: Mapping[str, np.ndarray]) -> np.ndarray:
        """The column of coordinates that gives these values of the sites."""
        field = self._field
        system = sparse.vstack([self._as_sparse(x) for x in (field.entries, field.constraints)])
        values = [*(sites[name].ravel() for name in field.shapes), np.zeros(len(field.constraints))]
        system = sparse.csc_array(system)
        variables = spsolve(system[:, 1:], np.concatenate(values) - system[:, :1].toarray()[:, 0])
        coordinates = self._root.upper_times(variables[:, None]) - self._whitened_mean
        for normal, _ in self._normals:
            coordinates = coordinates - normal[:, None] * (normal @ coordinates)
        return np.asarray(coordinates)

    def _coefficients(self, numbers: np.ndarray) -> AnyArray:
        distinct, inverse = np.unique(numbers, return_inverse=True)
        return self._field.coefficients.evaluate(distinct, self._factors)[inverse]

    def _apply(self, form: Form, variables: AnyArray) -> AnyArray:
        rows, numbers, coefficients, columns = form.terms()
        xp = namespace(variables)
        if np.array_equal(columns, rows + 1) and (numbers == 1).all() and not coefficients.any():
            return variables[: len(form)]
        padded = xp.concatenate([xp.ones_like(variables[:1]), variables])
        terms = (numbers * self._coefficients(coefficients))[:, None] * padded[columns]
        return add_at(xp.zeros((len(form), variables.shape[1])), rows, terms)

    def _as_dense(self, form: Form) -> AnyArray:
        """A matrix with a column for each entry. Its first row holds the constant terms."""
        rows, numbers, coefficients, variables = form.terms()
        xp, shape = namespace(self._factors), (self._field.size + 1, len(form))
        if not len(form):
            return np.zeros(shape)
        terms = numbers * self._coefficients(coefficients)
        return add_at(xp.zeros(math.prod(shape)), variables * len(form) + rows, terms).reshape(
            shape
        )

    def _as_sparse(self, form: Form) -> sparse.csr_array:
        """A matrix with a row for each entry. Its first column holds the constant terms."""
        count, values = len(form.variables), self._coefficients(form.coefficients)
        shape = count, self._field.size + 1
        return form.numbers @ sparse.csr_array((values, (np.arange(count), form.variables)), shape)


def _split(flat: AnyArray, shapes: Mapping[Key, Shape]) -> dict[Key, AnyArray]:
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    return {
        key: flat[end - math.prod(shape) : end].reshape(shape)
        for (key, shape), end in zip(shapes.items(), ends, strict=True)
    }
