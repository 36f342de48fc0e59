"""`svi.fit`: choosing a stepper, running it, and reporting the result."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax.typing import DTypeLike

from ppl.inference import optimize
from ppl.inference.core.density import checked_init
from ppl.inference.core.driver import RunOptions
from ppl.inference.core.engine import Engine, check_gradients
from ppl.inference.core.sharding import prepared, require_one_process
from ppl.inference.guides.base import Guide, is_automatic
from ppl.inference.guides.checks import identity_of
from ppl.inference.svi import checks
from ppl.inference.svi.conclusion import REPLACED, Conclusion, total_size
from ppl.inference.svi.objectives.dropout import check_dropout
from ppl.inference.svi.objectives.options import ELBO, IWAE
from ppl.inference.svi.run import Run
from ppl.inference.svi.steppers.optimizers import check_optimizer, update_rule
from ppl.inference.svi.steppers.selection import (
    Options,
    choose_stepper,
    density_for,
    stepper_for_windows,
)
from ppl.results.checkpoint import Checkpoint
from ppl.results.fit import Fit
from ppl.runtime.limits import require_count
from ppl.tracing.checks.dropout import has_dropout
from ppl.tracing.checks.rows import check_minibatches
from ppl.tracing.problem import Problem
from ppl.tracing.supports.limits import for_point_estimates

if TYPE_CHECKING:
    import optax


def fit(
    model: Callable[..., Any],
    guide: Callable[..., Any] | Guide,
    data: Any = None,
    *,
    steps: int | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    objective: ELBO | IWAE | None = None,
    init: Mapping[str, Any] | None = None,
    seed: int | None = None,
    progress: bool | None = None,
    dtype: DTypeLike | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> Fit:
    """Fit a guide to the posterior, and learn the params of both guide and model.

    Args:
        model: The model function.
        guide: A `guides.Guide`, such as `guides.FullRank()`, or a function that takes the model's
            arguments and samples its latents.
        data: The model's arguments, as a mapping, a data frame or a tuple.
        steps: The number of steps. By default the run stops once the guide has converged.
        optimizer: Any optax optimiser. The default steps need no learning rate.
        objective: `svi.ELBO(particles)`, which is the default, or `svi.IWAE(particles)`.
        init: Starting values of latents or params, by name.
        seed: The seed of the run. By default a fresh one is drawn.
        progress: Whether to show progress.
        dtype: "float64", which is the default, or "float32".
        checkpoint: A file in which the run keeps its work, and from which it resumes.
        devices: The devices across which the rows are sharded.

    Returns:
        A `Fit`, whose `log_evidence` is the final value of the objective.

    Raises:
        ModelError: If the guide is incomplete, or does not match the model.
        InferenceError: If the objective or its gradient stops being finite.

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
    checks.check_objective(objective, guide)
    particles = objective and objective.particles
    with prepared(model, data, dtype, devices, in_windows=True, with_dropout=True) as problem:
        check_minibatches(problem)
        if not is_automatic(guide):
            require_one_process("A guide of your own", "Use one of `guides`, or one process.")
        bound = checks.bound_guide(guide, problem)
        check_dropout(problem, bound if isinstance(bound, Problem) else None)
        settings: dict[str, Any] = {"steps": steps, "particles": particles, "init": _plain(init)}
        if isinstance(objective, IWAE):
            settings["objective"] = "IWAE"
        if checkpoint is not None:
            identity = bound if isinstance(bound, Problem) else identity_of(bound)
            settings |= {"guide": identity, "optimizer": update_rule(optimizer)}
        if (
            isinstance(bound, Guide)
            and bound.is_point_mass
            and optimizer is None
            and not problem.windows
        ):
            density, _ = density_for(for_point_estimates(problem), bound, init)
            if not density.parameters.is_network(()) and not has_dropout(problem):
                return optimize.fit_point(
                    density,
                    RunOptions(seed, progress, checkpoint),
                    method="svi",
                    settings=settings,
                    dtype=dtype,
                    most_steps=steps,
                )
        store = Checkpoint(checkpoint, problem, method="svi", settings=settings, seed=seed)

        def conclusion(optimizer: Any, state: Any, **marks: bool) -> Conclusion:
            choices = Options(optimizer, objective, init, store.seed)
            if problem.windows:
                stepper = stepper_for_windows(problem.windows, guide, choices)
            else:
                stepper = choose_stepper(problem, bound, choices)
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


def _plain(init: Any) -> dict[str, Any]:
    init = checked_init(init, init if isinstance(init, Mapping) else ())
    return {
        name: [x for x in jax.tree.leaves(tree) if not callable(x)] for name, tree in init.items()
    }


ENGINE = Engine(fit, lambda analysis: check_gradients(analysis, "Variational inference"))
