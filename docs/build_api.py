"""Writes docs/api.md from the docstrings: python -m docs.build_api"""

import collections
import importlib
import inspect
import re
from pathlib import Path

import ppl.inference

PATH = Path(__file__).with_name("api.md")
# Each public module, with the name under which the manual imports it.
MODULES = {
    "ppl": "ppl",
    "ppl.effects": "effects",
    **{f"ppl.inference.{name}": name for name in ppl.inference.__all__},
    "ppl.distributions": "dist",
    "ppl.distributions.constraints": "constraints",
    "ppl.distributions.bijectors": "bijectors",
    "ppl.distributions.kernels": "kernels",
}
# The classes whose public members are all shown.
WITH_MEMBERS = {
    "Bijector",
    "Constraint",
    "Distribution",
    "Fit",
    "Functions",
    "Groups",
    "Guide",
    "Handler",
    "Kernel",
    "Trace",
}
# For other classes, the members that are public beyond those of the base class.
SELECTED_MEMBERS = {"GaussianProcess": ("conditional", "covariance_matrix")}
MADE_BY_PPL = {"Fit", "Functions", "Site", "Trace"}  # so their constructors are not shown
INTRODUCTION = """\
Built from the docstrings by `python -m docs.build_api`. In Python, `help(ppl.fit)` shows the same
text with an example. The manual has more on the options that engines share:
[`data` and `dtype`](models.md), [`checkpoint`](storage.md) and [`devices`](devices.md).

The names assume these imports, and likewise for the other engines:

    import ppl
    from ppl import distributions as dist, effects
    from ppl.distributions import bijectors, constraints, kernels
    from ppl.inference import guides, mcmc, svi"""

# A section is a heading such as "Args:" and the indented lines under it.
SECTION = re.compile(r"^(Args|Attributes|Methods|Returns|Yields|Raises):\n((?: {4}.*\n?)+)", re.M)


def section_in_markdown(match):
    """A result becomes a paragraph, and any other section a list with a line for each item."""
    heading, body = match.groups()
    if heading in ("Returns", "Yields"):
        return f"**{heading}:** {' '.join(body.split())}\n"
    lines = [f"**{'Arguments' if heading == 'Args' else heading}:**", ""]
    for item in re.split(r"\n(?= {4}\S)", body):
        name, _, meaning = " ".join(item.split()).partition(": ")
        lines.append(f"- `{name}`: {meaning}")
    return "\n".join(lines) + "\n"


def prose(thing):
    """A docstring as Markdown, without its examples."""
    text = (inspect.getdoc(thing) or "").partition(">>>")[0]
    return SECTION.sub(section_in_markdown, text).strip()


class Elided:
    """Stands for a default that has no short literal. The docstring says what it is."""

    def __repr__(self):
        return "..."


def arguments(function):
    signature = inspect.signature(function, follow_wrapped=not inspect.isclass(function))
    parameters = [
        parameter.replace(annotation=parameter.empty, default=shown_default(parameter))
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def shown_default(parameter):
    default = parameter.default
    is_literal = type(default) in (type(None), bool, int, float, str, tuple)
    return default if is_literal or default is parameter.empty else Elided()


def has_public_constructor(name, thing):
    is_error = inspect.isclass(thing) and issubclass(thing, Exception)
    return not is_error and name not in MADE_BY_PPL


def public_names():
    """Yield each module with its public functions and classes, by name.

    An object that several modules export is listed only under the first of them.
    """
    seen = []
    for module in map(importlib.import_module, MODULES):
        exported = {name: getattr(module, name) for name in module.__all__}
        # Constants, such as `constraints.real`, are described in their module's docstring.
        own = {
            name: thing
            for name, thing in exported.items()
            if callable(thing) and hasattr(thing, "__name__") and thing not in seen
        }
        seen += own.values()
        yield module, own


def public_members(name, cls):
    """Yield the name of each method or property that the reference shows, with the object."""
    if not inspect.isclass(cls):
        return
    own = [base for base in cls.__mro__[::-1] if base.__module__.startswith("ppl.")]
    with_inherited = {key: x for base in own for key, x in vars(base).items()}
    shown = with_inherited if name in WITH_MEMBERS else SELECTED_MEMBERS.get(name, ())
    for key in shown:
        member = with_inherited[key]
        if not key.startswith("_") and hasattr(member, "__get__"):
            yield key, getattr(cls, key) if isinstance(member, classmethod) else member


def is_method(member):
    return inspect.isfunction(member) or inspect.ismethod(member)


def entry(prefix, name, thing):
    yield f"### `{prefix}.{name}`"
    if has_public_constructor(name, thing):
        yield f"`{name}{arguments(thing)}`"
    yield prose(thing)
    yield from members(name, thing)


def members(class_name, cls):
    """Members with a short description make a list, and the others get headings of their own."""
    listed, headed = [], []
    for name, member in public_members(class_name, cls):
        title, text = name + (arguments(member) if is_method(member) else ""), prose(member)
        if SECTION.search(inspect.getdoc(member) or ""):
            headed += [f"#### `{class_name}.{title}`", text]
        elif text:
            listed.append(f"- `{title}`: {' '.join(text.split())}")
    return ["\n".join(["**Members:**", "", *listed]) if listed else "", *headed]


def contents():
    """A table with a link to each module and to each of its names."""
    uses = collections.Counter()

    def link(text, heading):
        # GitHub numbers the headings that differ only in case, as `ppl.Fit` and `ppl.fit` do.
        anchor = heading.lower().replace(".", "")
        suffix = f"-{uses[anchor]}" if uses[anchor] else ""
        uses[anchor] += 1
        return f"[`{text}`](#{anchor}{suffix})"

    rows = ["| Module | Names |", "|---|---|"]
    for module, things in public_names():
        prefix = MODULES[module.__name__]
        section = link(prefix, module.__name__)
        rows.append(f"| {section} | {', '.join(link(x, f'{prefix}.{x}') for x in things)} |")
    return "\n".join(rows)


def reference():
    parts = ["# API reference", INTRODUCTION, contents()]
    for module, things in public_names():
        parts += [f"## `{module.__name__}`", prose(module)]
        for name, thing in things.items():
            parts += entry(MODULES[module.__name__], name, thing)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PATH.write_text(reference(), encoding="utf-8")
