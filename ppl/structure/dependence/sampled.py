"""Evaluating a subset of a traced function's results, at a cost independent of the data size."""

from collections.abc import Collection

import numpy as np

from ppl.structure.ir import expressions as ex
from ppl.structure.ir.evaluation import Evaluator
from ppl.structure.ir.lowering import Lowering, opened
from ppl.structure.ir.program import LogTerms, Values, trace_program

_GOLDEN = (5**0.5 - 1) / 2  # Its multiples modulo 1 spread evenly, and align with no axis.


class Sampled:
    """Computes chosen elements of results in NumPy, without building arrays such as `table[z]`.

    Each result yields a fixed subset of at most `most` elements, unless it is named in `whole`.
    """

    def __init__(
        self, function: LogTerms, example: Values, most: float, whole: Collection[str] = ()
    ) -> None:
        program = trace_program(function, example, example)
        # Track the discrete sites first. If a table were tracked together with z, it would be read
        # at every row that z could select.
        discrete = frozenset(k for k, x in program.inputs.items() if x.dtype.kind in "biu")
        lowering, self._elements = Lowering(discrete, {}), {}
        for name, array in program.outputs.items():
            position = indices = ex.new_indices(array.shape)
            if array.size > most and name not in whole:
                flat = (np.arange(int(most)) * _GOLDEN % 1 * array.size).astype(int)
                indices = ex.new_indices(flat.shape)
                rows = np.unravel_index(flat, array.shape)
                position = tuple(ex.lookup(row.astype(ex.INDEX), indices) for row in rows)
            if array.size:
                element = lowering.element(array, position)
                axes = [index for index in indices if isinstance(index, ex.Index)]
                self._elements[name] = axes, opened(element, program.tracked - discrete)

    def __call__(
        self, values: Values, names: Collection[str] | None = None
    ) -> dict[str, np.ndarray]:
        evaluate = Evaluator({name: np.asarray(x) for name, x in values.items()})
        chosen = {k: x for k, x in self._elements.items() if names is None or k in names}
        return {name: np.asarray(evaluate(x).expanded(axes)) for name, (axes, x) in chosen.items()}
