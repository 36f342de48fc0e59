"""Variational Bayesian EM (Beal & Ghahramani, 2003), with updates derived from the model."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ppl.inference.coordinate.engine import ascend
from ppl.inference.spreading import prepared
from ppl.results.fit import Fit

__all__ = ["fit"]


def fit(
    model: Callable[..., Any],
    data: Any = None,
    *,
    steps: int | None = None,
    restarts: int | None = None,
    init: Mapping[str, Any] | None = None,
    seed: int | None = None,
    progress: bool | None = None,
    dtype: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    devices: Sequence[Any] | None = None,
) -> Fit:
    """Fit a factorised posterior, updating the shared latents and the rows' latents in turn.

    With no `steps` it stops once the ELBO has settled. It keeps the best of `restarts` starts, by
    default up to 10. `init` may give a finite site states, or their probabilities. A site with no
    conjugate update gets a normal, and a plate with a `batch_size` makes the steps stochastic.
    If a check finds the marginals far from the posterior's, the fit warns and is not `converged`.

    >>> import ppl
    >>> from ppl import distributions as dist
    >>> from ppl.inference import vbem
    >>> def model(counts):
    ...     with ppl.plate("cluster", 2):
    ...         rate = ppl.sample("rate", dist.Gamma(1, 0.1))
    ...     with ppl.plate("row", len(counts)):
    ...         z = ppl.sample("z", dist.Categorical([0.5, 0.5]))
    ...         ppl.observe("counts", dist.Poisson(rate[z]), counts)
    >>> vbem.fit(model, [1, 0, 2, 30, 28, 34], seed=0).mean("rate").round(1).tolist()
    [1.3, 30.0]
    """
    with prepared(model, data, dtype, devices, in_windows=True) as problem:
        return ascend(
            problem,
            "vbem",
            steps=steps,
            restarts=restarts,
            init=init,
            seed=seed,
            progress=progress,
            checkpoint=checkpoint,
        )
