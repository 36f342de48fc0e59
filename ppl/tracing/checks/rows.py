"""Checks that a model's log density is a sum of one term per row.

Minibatches, chunks and the division of rows among processes all rely on that. Three checks look for
a row that affects another row's terms. Two of them run the model on each half of the rows, and
compare its terms and its data-only constants with those on all the rows. The third inspects the
traced operations, in `checks.ties`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions.bijectors import biject_to
from ppl.effects import Handler, Site
from ppl.effects.site import Label
from ppl.effects.stack import Forward
from ppl.errors import DataError, Error, StructureError
from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.evaluation import run_on_host
from ppl.runtime.precision import float_type
from ppl.runtime.program import stage
from ppl.runtime.types import Model, PyTree, Shape
from ppl.runtime.user_code.source import at
from ppl.tracing.checks.miscounts import check_minibatch_stays_inside
from ppl.tracing.checks.ties import tied_outputs
from ppl.tracing.data.binding import Data
from ppl.tracing.data.groups import Groups
from ppl.tracing.problem import Problem, Values
from ppl.tracing.survey import SiteInfo, is_trainable, site_infos, survey
from ppl.tracing.unknowns import UnknownParams, blank_latents, site_digests

# The operations are inspected on a number of rows that is a prime, and so large that the length of
# no other axis is likely to be a multiple of it.
_MIN_TRACED_ROWS, _MIN_BATCHED_ROWS = 1000, 50
# Takes, from an array for all the rows, the part that has a given shape and belongs to one half.
_Cut = Callable[[np.ndarray, Shape], np.ndarray]
Halves = Collection[tuple[Problem, _Cut]]

_INDEXING = ("gather", "scatter", "concatenate")


def row_count(problem: Problem) -> int:
    """Return the length of the largest observed site or factor, or 0 if there is none."""
    sites = problem.of_kind("observe", "factor").values()
    largest = max(sites, key=lambda site: site.size, default=None)
    return largest.shape[0] if largest and largest.shape else 0


def taken(data: Data, rows: int, index: np.ndarray | slice) -> Data:
    """Select the rows at `index` from every argument whose first axis has length `rows`."""

    def cut(value: PyTree) -> PyTree:
        if getattr(value, "shape", ())[:1] != (rows,):
            return value
        if isinstance(value, Groups):
            return Groups.from_codes(value._codes[index], value.levels, name=value.name)
        return value[index]

    return replace(data, arguments=jax.tree.map(cut, dict(data.arguments)))


def merged_levels(each: Collection[Collection[Label]]) -> list[Label]:
    """Combine the levels that a column of labels has in several parts of the data."""
    first, *others = map(list, each)
    if all(levels == first for levels in others):
        return first
    return sorted(set().union(*each), key=lambda level: (isinstance(level, str), level))


def recoded(groups: Groups, own: Collection[Label], levels: list[Label]) -> Groups:
    """Recode `groups` by `levels`.

    `own` lists its present levels, written as they are in `levels`.
    """
    if list(own) == levels:
        return groups
    numbers = {level: code for code, level in enumerate(levels)}
    codes = np.array([*map(numbers.get, own), -1])[np.asarray(groups._codes)]
    return Groups.from_codes(codes, levels, name=groups.name)


class _PerturbZeroParams(Handler):
    """Perturbs the entries of params that start at 0, which would hide whatever they multiply."""

    def handle(self, request: Site, forward: Forward) -> Site:
        site = forward(request)
        if site.kind != "param":
            return site
        bijector = biject_to(site.constraint)

        def moved(leaf: PyTree) -> jax.Array:
            free = bijector.inverse(leaf)
            small = np.random.default_rng(0).uniform(-0.3, 0.3, free.shape)
            return bijector(jnp.where(free == 0, small, free)).astype(leaf.dtype)

        value = jax.tree.map(lambda leaf: moved(leaf) if is_trainable(leaf) else leaf, site.value)
        return site.replace(value=value)


def _terms(problem: Problem, values: Values) -> dict[str, np.ndarray]:
    def terms(values: Values) -> Values:
        return problem.log_terms(values, handler=_PerturbZeroParams)

    return stage(terms, values).on_host(values)


def _earlier_rows(array: np.ndarray, like: tuple[int, ...]) -> np.ndarray:
    """Return the start of the array along every axis on which the shape `like` is shorter."""
    return array[tuple(map(slice, like))]


def _later_rows(array: np.ndarray, like: tuple[int, ...]) -> np.ndarray:
    """Return the end of the array along every axis on which the shape `like` is shorter."""
    starts = np.subtract(array.shape, like).tolist()
    return array[tuple(slice(start, None) for start in starts)]


def sites_of_rows(
    problem: Problem, rows: int, model_on: Callable[[int], Model] | None = None
) -> tuple[frozenset[str], Problem]:
    """Check that no row affects another's terms, and find the sites that have an entry per row.

    Args:
        problem: The model on all the rows that are at hand.
        rows: The number of those rows.
        model_on: Returns the model for a given number of rows, if the model depends on that.

    Returns:
        The names of those sites, and the problem on the later half of the rows.
    """
    if rows < 2:
        raise DataError(f"Each part of the data needs at least 2 rows, but one has {rows}.")

    def on(index: np.ndarray) -> Problem:
        model = model_on(len(index)) if model_on else problem.model
        return _on_other_rows(problem, model, taken(problem.data, rows, index))

    # Both halves are needed: a maximum, or a sum over the later rows, changes in only one.
    earlier, later = on(np.arange(rows - rows // 2)), on(np.arange(rows // 2, rows))
    halves = (later, _later_rows), (earlier, _earlier_rows)
    _compare_terms(problem, halves)
    _compare_constants(problem, halves)
    count = _distinct_size(problem, itertools.count(max(rows + 1, _MIN_TRACED_ROWS)))
    _check_operations(on(np.arange(count) % rows), count)
    changed = (k for k, site in later.sites.items() if site.shape != problem.sites[k].shape)
    return frozenset(changed), later


def check_minibatches(problem: Problem) -> None:
    """Refuse a model in which a row's terms depend on the other rows of its minibatch.

    Models with a neural network are exempt, because batch normalisation does that on purpose.
    """
    for name, plate in problem.plates.items():
        if plate.batch_size and not problem.chunks:  # chunks are checked as they are prepared
            check_minibatch_stays_inside(problem, name)
            _check_minibatches_of(problem, name)


def _check_minibatches_of(problem: Problem, plate: str) -> None:
    most = min(problem.plates[plate].size, _MIN_TRACED_ROWS)
    count = _distinct_size(problem, range(most, _MIN_BATCHED_ROWS, -1))
    if not count:
        return
    sites = [name for name, site in problem.sites.items() if plate in site.axes]
    params: list[PyTree] = []

    def terms(latents: Values, scalar: jax.Array, index: jax.Array) -> Values:
        handler = functools.partial(UnknownParams, scalar=scalar)
        run = problem.trace(latents, batches={plate: index}, handler=handler)
        params.extend(run[name].value for name in problem.param_names)
        return {name: x for name, x in run.log_terms().items() if name in sites}

    try:
        traced, names = blocks.trace_block(terms, blank_latents(problem), 0.0, np.arange(count))
    except (Error, TypeError, ValueError):
        return  # the model works only on minibatches of the size that it asked for
    is_network = any(not hasattr(param, "shape") for param in params)
    if not is_network and (name := _first_site_mixing_rows(traced, names, count)):
        raise StructureError(
            f"The log density of {name!r} may depend on the other rows of its minibatch, which "
            f"would bias the fit. Compute any statistic from the whole column and then take its "
            f"rows, or remove the batch_size of plate {plate!r}.{at(problem.sites[name].line)}"
        )


def _distinct_size(problem: Problem, numbers: Iterable[int]) -> int:
    """Return the first prime in `numbers` that divides no axis of a site or of the data, or 0."""
    shapes = [site.shape for site in problem.sites.values()]
    shapes += [array.shape for _, array in problem.data.arrays()]
    sizes = {size for shape in shapes for size in shape if size}
    primes = (n for n in numbers if all(n % k for k in range(2, math.isqrt(n) + 1)))
    return next((n for n in primes if all(size % n for size in sizes)), 0)


def _first_site_mixing_rows(traced: blocks.Traced, names: Any, rows: int) -> str | None:
    """Return the name of the first site in which one row may affect another, or None."""
    tied = tied_outputs(traced, rows)
    positions = names.unflatten(range(names.num_leaves))
    return next((name for name, position in positions.items() if position in tied), None)


def _on_other_rows(problem: Problem, model: Model, data: Data) -> Problem:
    """Survey the model on different rows, without repeating the checks of `prepare`."""
    try:
        found = survey(model, data)
    except (Error, TypeError, ValueError, IndexError) as error:
        raise StructureError(
            "The rows are held in parts, so the model must work on any number of them. Pass them "
            "along the first axis of each array, and size their plate by len(...). On other "
            f"rows: {error}"
        ) from None
    sites, plates = site_infos(found), found.plates
    return replace(problem, model=model, data=data, sites=sites, plates=plates, limits={})


def _check_operations(problem: Problem, rows: int) -> None:
    """Refuse a model whose traced program combines different rows.

    If the model allows it, the data columns are traced too, so that a statistic of a column appears
    among the operations.
    """
    leaves, structure = jax.tree.flatten(dict(problem.data.arguments))
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, np.ndarray)}
    columns = {i: x for i, x in arrays.items() if x.shape[:1] == (rows,) and x.dtype.kind in "biuf"}

    def terms(latents: Values, scalar: jax.Array, columns: Mapping[int, jax.Array]) -> Values:
        merged = [columns.get(i, x) for i, x in enumerate(leaves)]
        data = Data(jax.tree.unflatten(structure, merged))
        on_data = replace(problem, data=data)
        return on_data.trace(latents, handler=lambda f: UnknownParams(f, scalar)).log_terms()

    try:
        traced, names = blocks.trace_block(terms, blank_latents(problem), 0.0, columns)
    # The model needs concrete columns, as NumPy does. Any other error is raised again below.
    except Exception:
        traced, names = blocks.trace_block(terms, blank_latents(problem), 0.0, {})
    if name := _first_site_mixing_rows(traced, names, rows):
        raise _dependent_rows_error(problem.sites[name])


def _compare_constants(problem: Problem, halves: Halves) -> None:
    """Refuse a model in which a value computed from the data alone depends on the other rows.

    This catches a statistic that is computed in NumPy, and so is absent from the traced program.
    """
    whole = _constants(problem)
    for half, cut in halves:
        for name, constants in _constants(half).items():
            for constant in constants:
                if not any(_is_part(constant, x, cut) for x in whole.get(name, ())):
                    raise _dependent_rows_error(half.sites[name])


def _is_part(part: np.ndarray, whole: np.ndarray, cut: _Cut) -> bool:
    """Whether `part` equals the corresponding part of `whole`, up to rounding."""
    if part.ndim != whole.ndim or np.greater(part.shape, whole.shape).any():
        return False
    # A matrix product may round a row differently when it has other neighbours.
    scale = np.abs(part[np.isfinite(part)]).max(initial=0) if part.dtype.kind == "f" else 0
    rounding = 100 * np.finfo(float_type()).eps * scale
    return np.allclose(cut(whole, part.shape), part, 0, rounding, equal_nan=True)


def _constants(problem: Problem) -> dict[str, list[np.ndarray]]:
    """List, for each site, the arrays that its terms use and that no latent affects."""

    def inputs(latents: Values, scalar: jax.Array) -> Values:
        run = problem.trace(latents, handler=lambda model: UnknownParams(model, scalar))
        sites = (run[name] for name in problem.of_kind("sample", "observe", "factor"))
        return {x.name: jax.tree.leaves([x.distribution, x.value, x.mask, x.scale]) for x in sites}

    traced, layout = blocks.trace_block(inputs, blank_latents(problem), 0.0)
    dependent = blocks.dependents(traced.block, traced.block.inputs)
    found = {}
    for name, outputs in layout.unflatten(traced.block.outputs).items():
        block = blocks.prune(replace(traced.block, inputs=(), outputs=tuple(outputs)))
        readers = [op for op in block.operations() if not dependent.isdisjoint(op.outputs)]
        numbers = {x for op in readers if not op.name.startswith(_INDEXING) for x in op.inputs}
        numbers.update(outputs)
        # A loop counts as one step, so it is the constants that enter it that are compared.
        loops = [step for step in block.steps if isinstance(step, blocks.Loop)]
        numbers.update(slot for loop in loops for slot in (*loop.inputs, *loop.body.reads()))
        outside = {*traced.constants, *(slot for step in block.steps for slot in step.outputs)}
        slots = tuple(numbers.union(*(op.inputs for op in readers)) & outside - dependent)
        work = blocks.leading_to(block, slots)
        values = run_on_host(work, traced.types, traced.constants, ())
        numbers -= {slot for loop in loops for slot in loop.inputs}
        found[name] = [
            value
            for slot, value in zip(slots, values, strict=True)
            if isinstance(value, np.ndarray) and (slot in numbers or not _is_row_index(value))
        ]
    return found


def _is_row_index(array: np.ndarray) -> bool:
    """Whether an array counts 0, 1, 2... along an axis.

    Such an index differs between the halves for a harmless reason. `tied_outputs` checks its use.
    """
    axes = (np.moveaxis(array, axis, -1) for axis in range(array.ndim))
    return array.dtype.kind == "i" and any((x == np.arange(x.shape[-1])).all() for x in axes)


def _compare_terms(problem: Problem, halves: Halves) -> None:
    """Refuse a model whose terms, at one value of the latents, change when rows are left out.

    Agreement at one point proves nothing. But this sees into code that the other checks cannot,
    such as the transition of a Markov chain.
    """
    values, tolerance = problem.probe_values(), np.finfo(float_type()).eps ** 0.5
    whole = _terms(problem, values)
    for half, cut in halves:
        part = _terms(half, {name: cut(x, half.sites[name].shape) for name, x in values.items()})
        for name, terms in part.items():
            kept = cut(whole[name], terms.shape)
            if not np.allclose(kept, terms, tolerance, tolerance, equal_nan=True):
                raise _dependent_rows_error(half.sites[name])


def _dependent_rows_error(site: SiteInfo) -> StructureError:
    return StructureError(
        f"The log density of {site.name!r} changes when other rows are left out, but the rows are "
        "held in parts. Compute any mean, count or other statistic of all the rows beforehand. "
        "Rows that depend on each other, as in a time series, must all be in one process's memory."
        + at(site.line)
    )


def common_facts(problem: Problem, of_rows: frozenset[str]) -> dict[str, str]:
    """Describe the plates and sites in the ways that must be the same for every part of the rows.

    The sites in `of_rows` have an entry per row, so their shapes and constants may differ.
    """
    common = problem.of_kind("sample", "observe", "factor").keys() - of_rows
    digests = site_digests(replace(problem, limits={}), common)
    facts = {f"the plate {k!r}": str(plate.batch_size) for k, plate in problem.plates.items()}
    for name, site in problem.sites.items():
        fact = f"{site.kind} {site.family}"
        if name not in of_rows:
            labels = [problem.plates[axis].labels for axis in site.axes if axis]
            fact += f" {site.shape} {labels}, code {digests.get(name)}"
        facts[f"the site {name!r}"] = fact
    return facts


def require_same_facts(first: Mapping[str, str], other: Mapping[str, str], whose: str) -> None:
    """Raise if two results of `common_facts` differ. `whose` names the two parts in the message."""
    for what in {**first, **other}:
        if first.get(what) != other.get(what):
            raise DataError(
                f"{whose} disagree on {what}: {first.get(what)!s:.100} against "
                f"{other.get(what)!s:.100}. Only the rows may differ. Pass any number of groups as "
                "data, or pass the groups as ppl.Groups, whose levels are merged."
            )
