"""The params of a model and its guide, as unconstrained numbers to learn."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions.bijectors import biject_to
from ppl.distributions.constraints import Constraint, elementwise, real
from ppl.effects import Site
from ppl.effects.layers import weight_flags
from ppl.errors import ModelError
from ppl.runtime.internals import is_traced
from ppl.runtime.precision import float_type
from ppl.runtime.program import stage
from ppl.runtime.types import AnyArray, PyTree, Shape
from ppl.runtime.user_code.source import Line, at
from ppl.tracing.checks.sites import describe_entry
from ppl.tracing.problem import Problem, Values
from ppl.tracing.survey import is_trainable

# This many params are cheap to fit with second-order methods, whatever they represent.
_FEW_PARAMS = 500


class Layout:
    """Converts between a pytree of arrays and one flat vector."""

    def __init__(self, example: PyTree) -> None:
        leaves, self.structure = jax.tree.flatten(example)
        self.shapes = [np.shape(leaf) for leaf in leaves]
        self._edges = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in self.shapes)])
        self.size = int(self._edges[-1])

    def flatten(self, tree: PyTree) -> np.ndarray:
        return np.concatenate([np.zeros(0), *map(np.ravel, jax.tree.leaves(tree))])

    def unflatten(self, vector: AnyArray) -> PyTree:
        xp: ModuleType = np if isinstance(vector, np.ndarray) else jnp
        parts = xp.split(vector, self._edges[1:-1])
        return jax.tree.unflatten(
            self.structure,
            [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=False)],
        )


@dataclass(frozen=True)
class _Param:
    value: PyTree
    constraint: Constraint
    line: Line

    @property
    def is_unconstrained(self) -> bool:
        return elementwise(self.constraint) == real


class Parameters:
    """The params of one or more problems. Params with the same name are shared.

    Their "free" form is a dict of pytrees of unconstrained arrays, with None for the leaves that
    are not learnt.
    """

    def __init__(self, *problems: Problem, init: Values | None = None) -> None:
        self._params: dict[str, _Param] = {}
        for problem in problems:
            for name, param in _declared(problem).items():
                _require_agreement(name, self._params.setdefault(name, param), param)
        for name in self._params.keys() & (init or {}).keys():
            self._params[name] = _started_at(name, self._params[name], (init or {})[name])
        self.names = tuple(self._params)
        self.start = {name: _free_form(name, param) for name, param in self._params.items()}
        self.layout = Layout(self.start)

    def constrain(self, free: Values) -> dict[str, PyTree]:
        """The values of the params. It can be traced."""
        return {name: _constrained(param, free[name]) for name, param in self._params.items()}

    def values(self, free: Values) -> dict[str, PyTree]:
        """The values of the params, in NumPy."""
        free = jax.tree.map(lambda leaf: np.array(leaf, float_type()), dict(free))
        bounded = {
            name: free[name] for name, param in self._params.items() if not param.is_unconstrained
        }

        def constrain(free: Values) -> dict[str, PyTree]:
            constraints = {name: self._params[name].constraint for name in free}
            return {name: jax.tree.map(biject_to(constraints[name]), free[name]) for name in free}

        learnt = free | (stage(constrain, bounded).on_host(bounded) if bounded else {})
        return {name: _merged(param, learnt[name]) for name, param in self._params.items()}

    def bounds(self, name: str) -> tuple[float, float]:
        """The lowest and highest that any entry of a param can be."""
        low, high = self._params[name].constraint.bounds
        return float(np.min(low)), float(np.max(high))

    def is_network(self, shapes: Collection[Shape]) -> bool:
        """Whether some params look like a network's weights. `shapes` are those of the latents."""
        for tree in self.start.values():
            for leaf in jax.tree.leaves(tree):
                in_module = leaf is not tree and leaf.ndim > 1
                is_large = self.layout.size > _FEW_PARAMS and leaf.size > _FEW_PARAMS / 5
                if leaf.shape not in shapes and (in_module or is_large):
                    return True
        return False

    @property
    def is_deep(self) -> bool:
        """Whether the params are a deep network: many weights, in several layers."""
        modules = [tree for tree in self.start.values() if not isinstance(tree, np.ndarray)]
        return (
            self.layout.size > _FEW_PARAMS and sum(x.ndim > 1 for x in jax.tree.leaves(modules)) > 1
        )

    def owner(self, position: int) -> str:
        """The name of the param that holds this entry of the flat vector."""
        positions = self.layout.unflatten(np.arange(self.layout.size))
        leaves = {name: jax.tree.leaves(tree) for name, tree in positions.items()}
        return next(name for name in leaves if any(position in leaf for leaf in leaves[name]))


def _constrained(param: _Param, free: PyTree) -> PyTree:
    return _merged(
        param, free if param.is_unconstrained else jax.tree.map(biject_to(param.constraint), free)
    )


def _merged(param: _Param, learnt: PyTree) -> PyTree:
    """The param with these arrays in place of its learnt leaves."""
    arrays = iter(jax.tree.leaves(learnt))
    return jax.tree.map(
        lambda x, is_weight: next(arrays) if is_weight else x,
        param.value,
        weight_flags(param.value),
    )


def _free_form(name: str, param: _Param) -> PyTree:
    learnt = jax.tree.map(
        lambda x, is_weight: np.asarray(x, float) if is_weight else None,
        param.value,
        weight_flags(param.value),
    )
    free = learnt
    if not param.is_unconstrained:
        inverse = biject_to(param.constraint).inverse
        free = stage(lambda tree: jax.tree.map(inverse, tree), learnt).on_host(learnt)
    for value, unconstrained in zip(*map(jax.tree.leaves, (learnt, free)), strict=True):
        wrong = ~np.asarray(param.constraint.check(value))
        if wrong.any() or not np.isfinite(unconstrained).all():
            shown = describe_entry(value, wrong) if wrong.any() else f"{value!s:.80}"
            raise ModelError(
                f"Param {name!r} starts at {shown}, but must be {param.constraint}, and not on "
                f"the boundary.{at(param.line)}"
            )
    return free


def _started_at(name: str, param: _Param, given: object) -> _Param:
    def shaped(old: np.ndarray, new: object) -> np.ndarray:
        return np.broadcast_to(np.asarray(new, float), old.shape) if is_trainable(old) else old

    try:
        return replace(param, value=jax.tree.map(shaped, param.value, given))
    except (TypeError, ValueError):
        raise ModelError(
            f"init gives the param {name!r} {given!r:.60}, but needs numbers of the shape "
            f"{jax.tree.map(np.shape, param.value)!s:.120}."
        ) from None


def _require_agreement(name: str, first: _Param, second: _Param) -> None:
    shapes = [[np.shape(leaf) for leaf in jax.tree.leaves(p.value)] for p in (first, second)]
    if shapes[0] != shapes[1] or first.constraint != second.constraint:
        raise ModelError(
            f"The model and the guide share the param {name!r}, but give it different shapes or "
            f"constraints. Make them agree, or rename one.{at(first.line)}{at(second.line)}"
        )


def _declared(problem: Problem) -> dict[str, _Param]:
    """Each param as the function declares it, in concrete arrays."""
    if not problem.param_names:
        return {}
    params, computed = _read(problem, problem.probe_values())
    for name in computed:  # a bound made with jax.numpy may depend on a latent or another param
        shifted = {
            other: jax.tree.map(lambda x: x * 1.01 + 0.01 if is_trainable(x) else x, param.value)
            for other, param in params.items()
        }
        elsewhere, _ = _read(problem, problem.probe_values(-1.0), shifted)
        if elsewhere[name].constraint != params[name].constraint:
            raise ModelError(
                f"The constraint of the param {name!r} depends on a latent or another param. Learn "
                f"a free or positive offset, and add the bound to it.{at(params[name].line)}"
            )
    return params


def _read(
    problem: Problem, latents: Values, params: Values | None = None
) -> tuple[dict[str, _Param], list[str]]:
    """Run the function on the host. Also list the params whose constraints it computes."""
    sites: dict[str, Site] = {}

    def traced_leaves(latents: Values) -> list[jax.Array]:
        run = problem.trace({**latents, **(params or {})})
        sites.update({name: run[name] for name in problem.param_names})
        parts = [(site.value, site.constraint) for site in sites.values()]
        return list(filter(is_traced, jax.tree.leaves(parts)))

    computed = iter(stage(traced_leaves, latents).on_host(latents))
    found = {}
    for name, site in sites.items():
        value, constraint = jax.tree.map(
            lambda leaf: next(computed) if is_traced(leaf) else leaf, (site.value, site.constraint)
        )
        found[name] = _Param(value, constraint, site.line)
    with_computed_constraint = [
        n for n, site in sites.items() if any(map(is_traced, jax.tree.leaves(site.constraint)))
    ]
    return found, with_computed_constraint
