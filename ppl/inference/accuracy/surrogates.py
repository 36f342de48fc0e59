"""Cheap surrogates for a density whose every gradient would take a pass over very many rows.

A reweighted subsample of the rows gives a density of the right shape but with the wrong centre. One
exact pass measures the difference near the approximation, as a control variate (Bardenet, Doucet
and Holmes, 2017).
"""

from dataclasses import replace

import numpy as np

from ppl.inference.accuracy.candidates import Candidate, Gradients, conditioned
from ppl.inference.accuracy.report import Accuracy
from ppl.inference.core.target import Target
from ppl.numerics.evaluation import values_and_gradients
from ppl.tracing.chunks import DataChunks
from ppl.tracing.problem import Problem

_MOST_FOR_CURVATURE = 64  # coordinates; each adds a point to the exact pass
_DRAWS = 64  # draws that give the approximation's centre and scale


def with_surrogate(candidate: Candidate, cheap: Gradients, exact: Gradients) -> Candidate:
    """The candidate under a `cheap` density, corrected to match the `exact` one at its centre.

    The gradient is matched, and in few dimensions the curvature too.
    """
    draws = candidate.draw(np.random.default_rng(0), _DRAWS)
    centre, scale, dimension = draws.mean(axis=0), draws.std(axis=0), draws.shape[1]
    has_curvature = dimension <= _MOST_FOR_CURVATURE and bool(np.all(scale > 0))
    points = np.vstack([centre, centre + np.diag(scale)]) if has_curvature else centre[None]
    errors = exact.evaluate(points)[1] - cheap.evaluate(points)[1].astype(float)
    hessian = (errors[1:] - errors[0]) / scale[:, None] if has_curvature else None

    def evaluate(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        offsets = points - centre
        hvp = 0 * offsets if hessian is None else offsets @ (hessian + hessian.T) / 2
        values, gradients = cheap.evaluate(points)
        values = values + np.sum((errors[0] + hvp / 2) * offsets, axis=1)
        return values_and_gradients(np.column_stack([values, gradients + (errors[0] + hvp)]))

    # The correction is valid only near the centre, so it cannot be used to weigh other modes.
    return replace(candidate, gradients=Gradients(evaluate, cheap.work), seeks_modes=False)


def for_chunks(candidate: Candidate, chunks: DataChunks) -> Candidate | Accuracy:
    """Prepare a candidate built on the first chunk of the data for a check against all chunks.

    If rows have continuous latents of their own, a check is possible only if no latent is shared.
    """
    sites = [candidate.target.problem.sites[name] for name in candidate.target.space.shapes]
    is_local = [chunks.plate in site.axes for site in sites]
    if any(is_local):
        reason = "The data are read in parts, and rows have both shared and own latents."
        return candidate if all(is_local) else Accuracy.unconfirmed(chunks.first, reason)

    def gradients_on(chunk: Problem) -> Gradients:
        fixed = conditioned(chunk, candidate.points)
        return Gradients.compiled(Target(chunks.weighted(fixed)), candidate.params)

    def on_all_rows(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        totals = np.zeros((len(points), 1 + points.shape[1]))
        for number, chunk in enumerate(chunks):
            results = np.column_stack(gradients_on(chunk).evaluate(points))
            totals += chunks.share(number) * results.astype(float)
        return values_and_gradients(totals)

    first = gradients_on(chunks.first)
    return with_surrogate(candidate, first, Gradients(on_all_rows, first.work * chunks.count))
