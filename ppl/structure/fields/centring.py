"""Changing a field's variables from the innovations of a recurrence to its states.

In `h[t] = phi * h[t - 1] + sigma * z[t]`, each row of the data that reads h depends on all the
earlier z, so the posterior precision of z is dense. Solving each equation for its z[t] leaves h as
the variables, and their precision is a band. An equation with no innovation is solved for a state.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl.structure.fields.forms import ONE, Coefficients, Form, NoField, concatenate

_MOST_PASSES = 64  # about the longest lag that a state may carry


class Centring(NamedTuple):
    """A change of variables that satisfies some linear equations.

    Attributes:
        images: Each variable as a form in those that are kept.
        solved: The variables that are not kept.
        divisors: For each equation, the term of the variable for which it was solved, without that
            variable. The Jacobian of the change is the reciprocal of their product.
    """

    images: Form
    solved: np.ndarray
    divisors: Form


def centre(
    recurrences: Sequence[tuple[np.ndarray, Form]],
    sources: np.ndarray,
    is_innovation: np.ndarray,
    table: Coefficients,
) -> Centring:
    """Solve each equation for one variable.

    Args:
        recurrences: Pairs of some states, and the equations that define them.
        sources: For each variable, the number of the array that it belongs to.
        is_innovation: Which variables are entries of sites, and not states.
        table: The coefficients of the forms.
    """
    count = len(sources)
    images = Form.of(count, variables=np.arange(count))
    if not recurrences:
        return Centring(images, np.zeros(0, int), Form.of(0))
    own = np.concatenate([states for states, _ in recurrences])
    equations = concatenate([form for _, form in recurrences])
    passes = _choose_pivots(equations, own, sources, is_innovation)
    rows, numbers, coefficients, variables = equations.terms()
    # An equation mentions only variables that are kept, or solved for in a later pass.
    for pivots in reversed(passes):
        targets = variables[pivots]
        leading = Form.of(
            len(pivots),
            numbers=numbers[pivots],
            coefficients=coefficients[pivots],
            variables=targets,
        )
        rest = (equations.take(rows[pivots]) + leading.scaled(-1)).scaled(-1 / numbers[pivots])
        solution = rest.times(coefficients[pivots], table, -1).substituted(images, table)
        positions = np.arange(count)
        positions[targets] = count + np.arange(len(targets))
        images = concatenate([images, solution]).take(positions)
    pivots = np.concatenate(passes)
    divisors = Form.of(len(pivots), numbers=numbers[pivots], coefficients=coefficients[pivots])
    return Centring(images, variables[pivots], divisors)


def _choose_pivots(
    equations: Form, own: np.ndarray, sources: np.ndarray, is_innovation: np.ndarray
) -> list[np.ndarray]:
    """Return the terms to solve for, in passes.

    Each pass takes the equations that have a variable which no other remaining equation mentions.
    The equations are then triangular in the chosen variables.
    """
    rows, _, coefficients, variables = equations.terms()
    # A coefficient such as phi may be near zero. That of an innovation is a scale.
    is_safe = (variables != ONE) & (is_innovation[variables] | (coefficients == ONE))
    # Prefer a series of innovations to a single starting value, and anything to the state itself.
    preference = np.bincount(sources)[sources[variables]] * (1 + is_innovation[variables])
    preference[variables == own[rows]] = 0
    is_open = np.ones(len(equations), bool)
    passes: list[np.ndarray] = []
    while is_open.any():
        mentions = np.bincount(variables[is_open[rows]], minlength=len(sources))
        terms = np.flatnonzero(is_open[rows] & is_safe & (mentions[variables] == 1))
        if not len(terms) or len(passes) == _MOST_PASSES:
            raise NoField
        terms = terms[np.lexsort((-preference[terms], rows[terms]))]
        passes.append(terms[np.unique(rows[terms], return_index=True)[1]])
        is_open[rows[passes[-1]]] = False
    return passes


def renumbered(images: Form, kept: np.ndarray) -> Form:
    """Number the variables that are `kept` from 1, in order."""
    numbers = np.zeros(len(images), int)
    numbers[kept] = 1 + np.arange(len(kept))
    return Form(images.numbers, images.coefficients, numbers[images.variables])
