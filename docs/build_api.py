"""Writes docs/api.md from the docstrings: python -m docs.build_api"""

import importlib
import inspect
import re
from pathlib import Path

import ppl.inference

PATH = Path(__file__).with_name("api.md")
MODULES = [
    "ppl",
    "ppl.effects",
    *(f"ppl.inference.{name}" for name in ppl.inference.__all__),
    "ppl.distributions",
    "ppl.distributions.bijectors",
    "ppl.distributions.kernels",
]
WITH_MEMBERS = {
    "Bijector",
    "Distribution",
    "Fit",
    "Functions",
    "Groups",
    "Guide",
    "Handler",
    "Kernel",
    "Trace",
}
MADE_BY_PPL = {"Fit", "Functions", "Site", "Trace"}  # so their constructors are not shown
INTRODUCTION = """\
Built from the docstrings by `python -m docs.build_api`. In Python, `help(ppl.fit)` shows the same
text with an example. The manual has more on the options that engines share:
[`data` and `dtype`](models.md), [`checkpoint`](storage.md) and [`devices`](devices.md)."""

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


def entry(name, thing):
    is_error = inspect.isclass(thing) and issubclass(thing, Exception)
    yield f"### `{name}{'' if is_error or name in MADE_BY_PPL else arguments(thing)}`"
    yield prose(thing)
    if name in WITH_MEMBERS:
        yield from members(thing)


def members(cls):
    """Members with a short description make a list, and the others get headings of their own."""
    listed, headed = [], []
    with_inherited = {name: x for base in cls.__mro__[::-1] for name, x in vars(base).items()}
    for name, member in with_inherited.items():
        if name.startswith("_") or not hasattr(member, "__get__"):
            continue
        is_method = inspect.isfunction(member) or isinstance(member, classmethod)
        member = getattr(cls, name) if is_method else member
        title, text = name + (arguments(member) if is_method else ""), prose(member)
        if SECTION.search(inspect.getdoc(member) or ""):
            headed += [f"#### `{cls.__name__}.{title}`", text]
        elif text:
            listed.append(f"- `{title}`: {' '.join(text.split())}")
    return ["\n".join(["**Members:**", "", *listed]) if listed else "", *headed]


def contents():
    return "\n".join(f"- [`{name}`](#{name.replace('.', '')})" for name in MODULES)


def reference():
    parts, seen = ["# API reference", INTRODUCTION, contents()], []
    for module in map(importlib.import_module, MODULES):
        parts += [f"## `{module.__name__}`", prose(module)]
        for name in module.__all__:
            thing = getattr(module, name)
            if callable(thing) and thing not in seen:
                seen.append(thing)
                parts += entry(name, thing)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PATH.write_text(reference(), encoding="utf-8")
