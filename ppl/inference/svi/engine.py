"""`svi.fit`: choosing a stepper, running it, and reporting the result."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ppl.errors import ModelError, StructureError
from ppl.inference import covariances, guides, optimize
from ppl.inference.density import Density, checked_init
from ppl.inference.spreading import prepared, require_one_process
from ppl.inference.svi import checks
from ppl.inference.svi.bounds import WrittenBound
from ppl.inference.svi.conclusion import REPLACED, Conclusion, total_size
from ppl.inference.svi.descent import Descent, NormalDescent, point_descent
from ppl.inference.svi.discrete import DiscreteBound
from ppl.inference.svi.dropout import check_dropout
from ppl.inference.svi.natural import NormalStepper
from ppl.inference.svi.newton import FIXED_DRAWS, PARTICLES, WrittenStepper
from ppl.inference.svi.noise import Minibatches
from ppl.inference.svi.objectives import ELBO, IWAE
from ppl.inference.svi.optimizers import check_optimizer, update_rule
from ppl.inference.svi.run import Run, Stepper
from ppl.inference.svi.streamed import Streamed
from ppl.inference.svi.weighted import WeightedBound
from ppl.inference.target import Target
from ppl.results.checkpoint import Checkpoint
from ppl.results.fit import Fit
from ppl.runtime.limits import require_count
from ppl.tracing.dropout import has_dropout
from ppl.tracing.limits import for_point_estimates
from ppl.tracing.problem import Problem
from ppl.tracing.rows import check_minibatches
from ppl.tracing.windows import Windows

_MOST_FULL_RANK = 2000
_MOST_PARTICLES = 256  # by default


def fit(
    model: Callable[..., Any],
    guide: Callable[..., Any] | guides.Guide,
    data: Any = None,
    *,
    steps: int | None = None,
    optimizer: Any = None,
    objective: ELBO | IWAE | None = None,
    init: Mapping[str, Any] | None = None,
    seed: int | None = None,
    progress: bool | None = None,
    dtype: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    devices: Sequence[Any] | None = None,
) -> Fit:
    """Fit a guide to the posterior, and learn the params of both guide and model.

    `guide` is one of `guides`, or a function that takes the model's arguments and samples its
    latents. With no `steps` the run stops once the guide has settled. `optimizer` is any of
    optax's; the default needs no learning rate. `log_evidence` is the objective's final value.

    >>> import ppl
    >>> from ppl import distributions as dist
    >>> from ppl.inference import guides, svi
    >>> def model(y):
    ...     ppl.observe("y", dist.Normal(ppl.sample("mean", dist.Normal(0, 1)), 1), y)
    >>> fit = svi.fit(model, guides.FullRank(), {"y": [1.0, 2.0, 3.0]}, seed=0)
    >>> fit.mean("mean").round(2).item(), fit.sd("mean").round(2).item()
    (1.5, 0.5)
    """
    checks.check_roles(model, guide)
    steps = None if steps is None else require_count("steps", steps)
    if optimizer is not None:
        check_optimizer(optimizer)
    if objective is not None and not isinstance(objective, ELBO | IWAE):
        raise ModelError(
            f"objective must be svi.ELBO(particles) or svi.IWAE(particles), not {objective!r:.60}."
        )
    is_point = guides.is_automatic(guide) and isinstance(guide, guides.Point)
    if isinstance(objective, IWAE) and is_point:
        raise ModelError("svi.IWAE weighs a guide's draws, but guides.Point() has only one.")
    particles = objective and objective.particles
    with prepared(model, data, dtype, devices, in_windows=True, with_dropout=True) as problem:
        check_minibatches(problem)
        if not guides.is_automatic(guide):
            require_one_process("A guide of your own", "Use one of `guides`, or one process.")
        written = _written(guide, problem)
        check_dropout(problem, written)
        settings: dict[str, Any] = {"steps": steps, "particles": particles, "init": _plain(init)}
        if isinstance(objective, IWAE):
            settings["objective"] = "IWAE"
        if checkpoint is not None:
            settings |= {"guide": written or repr(guide), "optimizer": update_rule(optimizer)}
        store = Checkpoint(checkpoint, problem, method="svi", settings=settings, seed=seed)
        if is_point and optimizer is None and not problem.windows:
            density = Density(Target(for_point_estimates(problem)), init, jacobian=False)
            if not density.parameters.is_network(()) and not has_dropout(problem):
                options = {"progress": progress, "dtype": dtype, "most_steps": steps}
                return optimize.fit_point(density, store, method="svi", **options)

        def conclusion(optimizer: Any, state: Any, **marks: bool) -> Conclusion:
            choices = optimizer, objective, init, store.seed
            if problem.windows:
                stepper = _for_windows(problem.windows, guide, *choices)
            else:
                stepper = _stepper(problem, written or guide, *choices)
            run = Run(stepper, steps, store.seed, state, max(total_size(problem, "observe"), 1))
            return Conclusion(problem, run, store, marks)

        state = dict(store.state or {})
        if not state.pop(REPLACED, False):
            first = conclusion(optimizer, state)
            is_replaceable = optimizer is not None and steps is None
            if first.optimize(progress) or not is_replaceable or first.run.stepper.has_network:
                return first.fit()
            state = {}
        # The call asks for the optimum, and the optimiser has stopped short of it.
        second = conclusion(None, state, **{REPLACED: True})
        second.optimize(progress)
        return second.fit()


def _written(guide: Any, problem: Problem, windows: Windows | None = None) -> Problem | None:
    """A guide of the user's own, bound to the problem's data."""
    if guides.is_automatic(guide):
        return None
    if windows := windows or problem.windows:
        guide = windows.resized(guide, problem.plates[windows.plate].size)
    return checks.prepare_guide(guide, problem)


def _stepper(
    problem: Problem, guide: Any, optimizer: Any, objective: Any, init: Any, seed: int
) -> Stepper:
    if isinstance(guide, Problem):
        return _for_written(problem, guide, optimizer, objective, init, seed)
    if isinstance(guide, guides.Point):
        density = Density(Target(problem), init, jacobian=False)
        return point_descent(density, optimizer, Minibatches(seed, problem), seed)
    return _for_normal(problem, guide, optimizer, objective, init, seed)


def _for_windows(
    windows: Windows, guide: Any, optimizer: Any, objective: Any, init: Any, seed: int
) -> Stepper:
    if isinstance(objective, IWAE) and not windows.first.plates[windows.plate].batch_size:
        raise StructureError(
            f"On data read in parts, svi.IWAE needs a batch_size on the plate {windows.plate!r}."
        )

    def make(window: Problem, weigh: Callable[[Problem], Problem]) -> Stepper:
        own = weigh(written) if (written := _written(guide, window, windows)) else guide
        return _stepper(weigh(window), own, optimizer, objective, init, seed)

    return Streamed(windows, make)


def _for_written(
    problem: Problem, guide: Problem, optimizer: Any, objective: Any, init: Any, seed: int
) -> Stepper:
    minibatches, particles = Minibatches(seed, problem, guide), objective and objective.particles
    bound: WrittenBound
    if isinstance(objective, IWAE):
        bound = WeightedBound(problem, guide, minibatches, init, particles)
        return Descent(bound, optimizer, minibatches, 1, seed)
    if any(site.discrete for site in guide.latents.values()):
        bound = DiscreteBound(problem, guide, minibatches, init, particles)
        if bound.scored:  # the bound takes all particles at once, as they are each other's baseline
            return Descent(bound, optimizer, minibatches, 1, seed)
    else:
        bound = WrittenBound(problem, guide, minibatches, init)
    if optimizer is None and not bound.is_network and not minibatches.have_dropout:
        return WrittenStepper(bound, minibatches, particles or PARTICLES, seed)
    return Descent(bound, optimizer, minibatches, particles or 1, seed)


def _for_normal(
    problem: Problem, guide: Any, optimizer: Any, objective: Any, init: Any, seed: int
) -> Stepper:
    target, default, particles = Target(problem), PARTICLES, objective and objective.particles
    if not target.dimension and not problem.param_names:
        raise ModelError(
            "There is nothing for svi.fit to learn: no continuous latent and no param. For a "
            "model whose latents are all discrete, use exact.fit."
        )
    matching: Any = covariances.Diagonal.matching
    if isinstance(guide, guides.LowRank) and target.dimension:
        matching = functools.partial(covariances.LowRank.matching, rank=guide.rank)
    elif isinstance(guide, guides.FullRank) and target.dimension:
        if target.dimension > _MOST_FULL_RANK:
            raise StructureError(
                f"guides.FullRank() takes up to {_MOST_FULL_RANK:,} coordinates, but the model has "
                f"{target.dimension:,}. Use guides.LowRank(rank) or guides.MeanField()."
            )
        matching = covariances.Dense.matching
        default = int(np.clip(2 * (target.dimension // 4), PARTICLES, _MOST_PARTICLES))
    density = Density(target, init, capacity=FIXED_DRAWS + 1)
    minibatches = Minibatches(seed, problem)
    if isinstance(guide, guides.Flow) and target.dimension:
        from ppl.inference.svi.flow import flow_descent  # FlowJAX is slow to import

        return flow_descent(density, minibatches, optimizer, objective, seed)
    if isinstance(objective, IWAE):
        starter = NormalStepper(density, matching, minibatches, default, seed)
        return NormalDescent(starter, optimizer, 1, weighted=particles)
    stepper = NormalStepper(density, matching, minibatches, particles or default, seed)
    if optimizer is None and not (density.parameters.is_network(()) or minibatches.have_dropout):
        return stepper
    return NormalDescent(stepper, optimizer, particles or 1)


def _plain(init: Any) -> dict[str, Any]:
    init = checked_init(init, init if isinstance(init, Mapping) else ())
    return {
        name: [x for x in jax.tree.leaves(tree) if not callable(x)] for name, tree in init.items()
    }
