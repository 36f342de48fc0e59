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
    "Fit",
    "Groups",
    "Handler",
    "Distribution",
    "Bijector",
    "Guide",
    "Kernel",
    "Functions",
}


def prose(thing):
    """A docstring without its examples."""
    return (inspect.getdoc(thing) or "").partition(">>>")[0].strip()


def arguments(function):
    signature = inspect.signature(function, follow_wrapped=not inspect.isclass(function))
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return re.sub(r"<[^<>]*>", "...", str(inspect.Signature(parameters)))


def entry(name, thing):
    is_error = inspect.isclass(thing) and issubclass(thing, Exception)
    yield f"### `{name}{'' if is_error or name == 'Fit' else arguments(thing)}`"
    yield prose(thing)
    if name in WITH_MEMBERS:
        yield "\n".join(members(thing))


def members(cls):
    for name, member in vars(cls).items():
        is_method = inspect.isfunction(member)
        if not name.startswith("_") and (is_method or hasattr(member, "__get__")) and prose(member):
            summary = " ".join(prose(member).split())
            yield f"- `{name}{arguments(member) if is_method else ''}`: {summary}"


def reference():
    parts, seen = (
        ["# API reference", "Built from the docstrings by `python -m docs.build_api`."],
        [],
    )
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
