"""Finding out whether the networks of a model use dropout."""

import jax
import numpy as np

from ppl.effects import layers
from ppl.errors import ModelError, StructureError
from ppl.runtime import internals
from ppl.runtime.jaxpr import blocks
from ppl.tracing.problem import Problem, Values
from ppl.tracing.unknowns import blank_latents

DROPOUT_OFF = (
    "Turn it off: by net.eval() in Flax NNX, deterministic=True in Linen, or "
    "eqx.nn.inference_mode(net) in Equinox"
)


def has_dropout(problem: Problem) -> bool:
    """Whether the model's log density depends on the random key of a training step.

    It raises if a dropout layer has a key of its own, and so would never change its mask.
    """
    has_weights = problem.param_names or any(x.is_weight for x in problem.latents.values())
    if not (has_weights and layers.may_have_layers()):
        return False
    fresh, fixed = _count_random_draws(problem, is_training=True)
    if fixed and fixed > _count_random_draws(problem, is_training=False)[1]:
        raise ModelError(
            "A dropout layer is called with rngs of its own, so it would keep one mask for the "
            "whole fit. Give them to its constructor instead, as in nnx.Dropout(0.1, rngs=rngs), "
            "and pass none when you call it."
        )
    return fresh > 0


def refuse_dropout(problem: Problem) -> None:
    if has_dropout(problem):
        raise StructureError(
            "A network has dropout, which makes the density random, and only svi.fit can train "
            f"that. {DROPOUT_OFF}. Or use svi.fit, with guides.Point() for a point estimate."
        )


def _count_random_draws(problem: Problem, is_training: bool) -> tuple[int, int]:
    """Count the random draws in the log density that use the step's key, and those that do not."""

    def terms(key: jax.Array, latents: Values) -> Values:
        with layers.training(key if is_training else None):
            return problem.trace(latents).log_terms()

    traced, _ = blocks.trace_block(terms, np.zeros(2, np.uint32), blank_latents(problem))
    block = blocks.prune(traced.block)
    keyed = blocks.dependents(block, block.inputs[:1])
    are_fresh = [
        not keyed.isdisjoint(operation.inputs)
        for operation in block.operations()
        if "random_bits" in (operation.name, *internals.inner_primitives(operation.params))
    ]
    return are_fresh.count(True), are_fresh.count(False)
