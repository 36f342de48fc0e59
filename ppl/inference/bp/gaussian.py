"""Gaussian belief propagation, with its moments and evidence."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from ppl.errors import InferenceError
from ppl.inference.bp.layout import Group, Layout
from ppl.inference.bp.messages import Gaussian
from ppl.inference.bp.propagation import Options, Propagation
from ppl.inference.bp.sweeps import State
from ppl.structure.graphs.graph import GaussianGraph

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class GaussianBP:
    """Gaussian BP on `graph`. `initial` maps variables to the means to start from.

    It works in units that give the precision matrix a unit diagonal, so that one tolerance suits
    variables of any scale. All its factors are pairs, so the cluster graph is the factor graph.
    """

    def __init__(
        self, graph: GaussianGraph, options: Options, initial: Mapping[int, float] | None = None
    ) -> None:
        from scipy import sparse

        self.graph = graph
        self.reference = np.broadcast_to(np.asarray(graph.reference, float), graph.size)
        entries = np.asarray(graph.precision, float), (graph.rows, graph.columns)
        precision = sparse.coo_array(entries, shape=(graph.size, graph.size)).tocsr()
        precision.eliminate_zeros()
        diagonal = precision.diagonal()
        if not (diagonal > 0).all():
            raise InferenceError(self.improper(int((diagonal > 0).argmin())))
        self.units = diagonal**-0.5
        upper = sparse.triu(precision, k=1, format="coo")
        self.pairs = np.stack([upper.row, upper.col], axis=1).astype(int)
        self.couplings = upper.data * self.units[self.pairs].prod(axis=1)
        self.linear = np.asarray(graph.linear, float) * self.units

        groups = (Group.of_factors(self.pairs, self.couplings),) if len(self.pairs) else ()
        prior = np.stack([np.ones(graph.size), self.linear], axis=1)
        self.layout = Layout(groups, np.full(graph.size, 2), prior.ravel())
        bias = np.zeros_like(prior)
        for variable, mean in (initial or {}).items():
            target = (mean - self.reference[variable]) / self.units[variable]
            bias[variable, 1] = target - self.linear[variable]
        self.propagation = Propagation(self.layout, Gaussian(), options, bias.ravel())

    def moments(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        """Each variable's mean and variance."""
        means, precisions = self._beliefs(state)
        return self.reference + self.units * means, self.units**2 / precisions

    def unit_precision(self) -> "csr_array":
        """The sparse precision matrix, in the units that give it a unit diagonal."""
        from scipy import sparse

        upper = sparse.coo_array((self.couplings, self.pairs.T), shape=(self.graph.size,) * 2)
        return (upper + upper.T + sparse.identity(self.graph.size)).tocsr()

    def log_evidence(self, state: State) -> float:
        """The Bethe approximation, which is exact on a tree."""
        means, precisions = self._beliefs(state)
        # At a fixed point a pair's correlation r has r² / (1 - r²)² equal to this, and the pair
        # adds -log(1 - r²) to the log determinant.
        strengths = self.couplings**2 / precisions[self.pairs].prod(axis=1)
        log_det = np.log(precisions).sum() + np.log(0.5 + np.sqrt(0.25 + strengths)).sum()
        # The log density at the mean, in a form that errors in the means affect only to second
        # order.
        at_mean = means @ (self.linear - means / 2) - self.couplings @ means[self.pairs].prod(
            axis=1
        )
        log_volume = np.log(np.sqrt(2 * np.pi) * self.units).sum() - log_det / 2
        return float(self.graph.log_constant) + float(at_mean + log_volume)

    def _beliefs(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        precisions, shifts = np.asarray(state.beliefs, float)[:-1].reshape(-1, 2).T
        is_valid = (precisions > 8 * np.finfo(state.beliefs.dtype).eps) & (abs(shifts) < 1e100)
        if self.layout.is_tree and len(self.pairs):
            # Check the cavity precisions too, because an indefinite matrix can have an inverse
            # whose diagonal is positive.
            is_valid[self.pairs[self._cavities(state, precisions) <= 0]] = False
        if is_valid.all():
            return shifts / precisions, precisions
        variable = int(is_valid.argmin())
        if self.layout.is_tree:
            raise InferenceError(self.improper(variable))
        raise InferenceError(
            f"Gaussian belief propagation diverged at {self.graph.describe(variable)}: the "
            "variables are coupled too strongly around the graph's loops. Use exact.fit."
        )

    def _cavities(self, state: State, precisions: np.ndarray) -> np.ndarray:
        """The precision that each end of each pair has without the pair's own message."""
        edges, held = self.propagation.cluster_state(state, 0)
        cavities = precisions[self.pairs] - np.stack([edge[0] for edge in edges], axis=1)
        return cavities if held is None else cavities + held[:, 0].T

    def improper(self, variable: int) -> str:
        return (
            f"The posterior is improper: nothing pins down {self.graph.describe(variable)}. "
            "Give it a proper prior."
        )
