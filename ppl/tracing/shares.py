"""Preparing a model whose rows are divided among several processes."""

import json
from dataclasses import replace

import jax

from ppl.errors import DataError
from ppl.runtime import hosts
from ppl.runtime.types import Model
from ppl.tracing.checks import rows
from ppl.tracing.data.binding import Data, bind
from ppl.tracing.data.groups import Groups
from ppl.tracing.preparation import prepare_part
from ppl.tracing.problem import Problem
from ppl.tracing.supports.limits import tightest, with_limits


def prepare_share(model: Model, data: object) -> Problem:
    """Like `prepare`, for the rows that this process holds. Every process must call it."""
    with hosts.failing_together():
        bound = bind(model, data)
    bound = _with_common_levels(bound)
    with hosts.failing_together():
        problem = prepare_part(model, bound)
        own, _ = rows.sites_of_rows(problem, rows.row_count(problem))
        facts = rows.common_facts(problem, own)
    first, *others = map(json.loads, hosts.gathered_text(json.dumps(facts)))
    for number, other in enumerate(others, 1):
        rows.require_same_facts(first, other, f"Processes 0 and {number}")
    return replace(_with_common_limits(problem, own), own_rows=own)


def _with_common_limits(problem: Problem, own: frozenset[str]) -> Problem:
    """Combine the limits that each process's rows put on the shared latents."""
    shared = {k: [x.tolist() for x in xs] for k, xs in problem.limits.items() if k not in own}
    each = map(json.loads, hosts.gathered_text(json.dumps(shared)))
    return with_limits(problem, tightest(each, but=own))


def _with_common_levels(data: Data) -> Data:
    """Recode the columns of labels so that a code means the same group in every process.

    This is needed because a process may not have a row of every group.
    """
    leaves, structure = jax.tree.flatten(dict(data.arguments))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Groups)]
    text = json.dumps([leaves[i].levels for i in places], default=str)
    own, everyone = json.loads(text), list(map(json.loads, hosts.gathered_text(text)))
    if len(set(map(len, everyone))) > 1:
        raise DataError("A column holds labels on some processes, and numbers on others.")
    for i, levels, *each in zip(places, own, *everyone, strict=True):
        leaves[i] = rows.recoded(leaves[i], levels, rows.merged_levels(each))
    return replace(data, arguments={**data.arguments, **jax.tree.unflatten(structure, leaves)})
