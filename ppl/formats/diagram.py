"""Plate diagrams and factor graphs of a model, in Graphviz's DOT language."""

import html
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp

from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.errors import DataWarning, Error, ModelError
from ppl.results.reports.extras import require
from ppl.results.reports.table import printable
from ppl.runtime.precision import precision
from ppl.structure.dependence.dependencies import parents
from ppl.tracing.preparation import prepare
from ppl.tracing.problem import Problem
from ppl.tracing.survey import SiteInfo

_LOOKS = {
    "sample": "shape=ellipse",
    "observe": "shape=ellipse, style=filled, fillcolor=gray85",
    "deterministic": "shape=box, style=rounded",
    "factor": "shape=box, style=filled, fillcolor=gray25, fontcolor=white",
}
_SET_BY_DO = "shape=box, peripheries=2"
_TERM = 'shape=square, style=filled, fillcolor=black, width=0.15, label=""'
_NO_GRAPHVIZ = "To see this as a picture, install Graphviz, whose `dot` program lays it out."

Node = tuple[tuple[str, ...], str]  # the captions of the boxes around it, and its statement


@dataclass(frozen=True, repr=False)
class Diagram:
    """A picture of a model. A notebook shows it, `dot` is its source, and it prints as text."""

    dot: str
    _text: str

    def svg(self) -> str:
        """The picture as SVG. This needs the Graphviz program."""
        graphviz = require("graphviz", "Drawing a diagram")
        try:
            return graphviz.pipe_string("dot", "svg", self.dot, encoding="utf-8")
        except graphviz.ExecutableNotFound:
            raise Error(_NO_GRAPHVIZ) from None

    def __repr__(self) -> str:
        return self._text

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        if shutil.which("dot"):
            return {"image/svg+xml": self.svg()}
        return {"text/html": f"<pre>{html.escape(self._text)}</pre><p>{_NO_GRAPHVIZ}</p>"}


def draw(model: Callable[..., Any], data: Any = None, *, kind: str = "plate") -> Diagram:
    """Draw a model as a graph, in which the observed sites are shaded.

    Args:
        model: The model function.
        data: The model's arguments, as for `ppl.fit`. The observed values may be left out.
        kind: "plate" for a plate diagram, or "factor" for a factor graph.

    Returns:
        A diagram, which prints as text. Its `dot` is the Graphviz source. If Graphviz is installed,
        a notebook shows the picture and `svg()` returns it.

    Raises:
        ModelError: If the model or an option holds a mistake.
        DataError: If the data do not suit the model.

    >>> import ppl
    >>> from ppl import distributions as dist
    >>> def coin(flips=None):
    ...     bias = ppl.sample("bias", dist.Beta(1, 1))
    ...     with ppl.plate("flip", 10):
    ...         ppl.observe("flips", dist.Bernoulli(bias), flips)
    >>> ppl.draw(coin)
    bias ~ Beta
    flips ~ Bernoulli(bias), observed, in flip (10)
    """
    if kind not in ("plate", "factor"):
        raise ModelError(f"kind must be 'plate' or 'factor', but is {kind!r:.60}.")
    with precision(None), warnings.catch_warnings(action="ignore", category=DataWarning):
        problem = prepare(model, data, fitting=False)
        causes = _causes(problem)
    # Nodes are numbered, so that a site's name appears only inside a quoted label.
    ids = {name: f"site{number}" for number, name in enumerate(causes)}
    nodes, edges = (_plate_diagram if kind == "plate" else _factor_graph)(problem, causes, ids)
    lines = ['node [fontname="Helvetica"]', 'fontname="Helvetica"', *_boxed(nodes), *edges]
    dot = "\n".join(["digraph {", *(f"  {line}" for line in lines), "}\n"])
    return Diagram(dot, "\n".join(_in_words(problem, name, causes[name]) for name in causes))


def _causes(problem: Problem) -> Mapping[str, tuple[str, ...]]:
    try:
        return parents(replace(problem, model=_Interventions(problem.model)))
    except ModelError:  # the model needs a value that `do` has set to stay a plain number
        return parents(problem)


class _Interventions(Handler):
    """Makes the values set by `do` traced, so that they keep the arrows out of them."""

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind == "deterministic" and request.fixed:
            request = request.replace(value=jnp.where(True, request.value, request.value))
        return forward(request)


def _plate_diagram(
    problem: Problem, causes: Mapping[str, tuple[str, ...]], ids: Mapping[str, str]
) -> tuple[list[Node], list[str]]:
    nodes = []
    for name in causes:
        site = problem.sites[name]
        nodes.append((_boxes(site), _node(ids[name], site, site.family)))
    return nodes, [f"{ids[cause]} -> {ids[name]}" for name in causes for cause in causes[name]]


def _factor_graph(
    problem: Problem, causes: Mapping[str, tuple[str, ...]], ids: Mapping[str, str]
) -> tuple[list[Node], list[str]]:
    """A square for each term of the log joint, joined to the sites that it reads."""
    nodes, edges = [], ["edge [dir=none]", "nodesep=0.7"]
    for name in causes:
        site, term = problem.sites[name], ids[name]
        boxes = _boxes(site)
        if site.kind != "factor":
            nodes.append((boxes, _node(ids[name], site)))
        if site.kind != "deterministic":
            term = f"{ids[name]}_term"
            nodes.append((boxes, f"{term} [{_TERM}, xlabel={_quoted(site.family or name)}]"))
        if site.kind in ("sample", "observe"):
            edges.append(f"{term} -> {ids[name]}")
        edges += [f"{ids[cause]} -> {term}" for cause in causes[name]]
    return nodes, edges


def _node(identifier: str, site: SiteInfo, caption: str = "") -> str:
    looks = _SET_BY_DO if site.fixed and site.kind == "deterministic" else _LOOKS[site.kind]
    return f"{identifier} [label={_quoted(site.name, caption)}, {looks}]"


def _boxes(site: SiteInfo) -> tuple[str, ...]:
    pairs = zip(site.axes, site.shape, strict=False)
    return tuple(f"{'loop' if axis is None else axis} ({size})" for axis, size in pairs)


def _boxed(nodes: list[Node], path: str = "cluster") -> Iterator[str]:
    """Nest the nodes in their boxes. Boxes cannot cross, so a crossed plate is drawn twice."""
    inside: dict[str, list[Node]] = {}
    for boxes, statement in nodes:
        if boxes:
            inside.setdefault(boxes[0], []).append((boxes[1:], statement))
        else:
            yield statement
    for number, (caption, members) in enumerate(inside.items()):
        yield f"subgraph {path}_{number} {{"
        yield f"  label={_quoted(caption)}; labelloc=b; labeljust=r; style=rounded"
        yield from (f"  {line}" for line in _boxed(members, f"{path}_{number}"))
        yield "}"


def _quoted(*lines: str) -> str:
    """A DOT string that shows these lines as they are. DOT reads entities and backslashes."""
    escaped = (html.escape(printable(line), quote=False) for line in lines if line)
    return '"' + r"\n".join(x.replace("\\", r"\\").replace('"', r"\"") for x in escaped) + '"'


def _in_words(problem: Problem, name: str, causes: tuple[str, ...]) -> str:
    site, given = problem.sites[name], f"({', '.join(causes)})" if causes else ""
    if site.family:
        text = f"{name} ~ {site.family}{given}" + ", observed" * (site.kind == "observe")
    else:
        text = f"{name} = {'do' if site.fixed else site.kind}{given}"
    return printable(text + "".join(f", in {box}" for box in _boxes(site)))
