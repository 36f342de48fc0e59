"""Lists what the docstrings of public names lack: python -m docs.check_docstrings"""

import ast
import inspect
import re
import textwrap

from docs import build_api


def section(doc, *headings):
    """The text under any of these headings, or an empty string."""
    return "".join(body for heading, body in build_api.SECTION.findall(doc) if heading in headings)


def undocumented_arguments(thing, doc):
    """A class may describe its arguments as attributes, and `Args` may list several on a line."""
    items = re.findall(r"^ {4}([\w*, ]+):", section(doc, "Args", "Attributes"), re.M)
    documented = set(re.findall(r"\w+", " ".join(items)))
    signature = inspect.signature(thing, follow_wrapped=not inspect.isclass(thing))
    return [name for name in signature.parameters if name not in documented | {"self"}]


def raises_directly(function):
    """Whether the function's own body raises an error, other than to say that it is abstract."""
    function = inspect.unwrap(function)
    if not build_api.is_method(function) or function.__code__.co_filename.startswith("<"):
        return False
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    raised = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Raise))
    return any("NotImplementedError" not in statement for statement in raised)


def gaps_of_call(thing):
    """Yield what is missing from the description of a call to a function or a class."""
    doc = inspect.getdoc(thing) or ""
    missing = undocumented_arguments(thing, doc)
    if missing:
        yield f"Args ({', '.join(missing)})"
    if not inspect.isclass(thing) and not section(doc, "Returns", "Yields"):
        returns_value = inspect.signature(thing).return_annotation not in (None, "None")
        # A function with no arguments can describe its result in its one sentence.
        if returns_value and (missing or section(doc, "Args")):
            yield "Returns"
    body = thing.__init__ if inspect.isclass(thing) else thing
    if raises_directly(body) and not section(doc, "Raises"):
        yield "Raises"


def gaps():
    """Return the parts that each public name's docstring lacks, for the names that lack any."""
    found = {}
    for module, things in build_api.public_names():
        for name, thing in things.items():
            title = f"{build_api.MODULES[module.__name__]}.{name}"
            if build_api.has_public_constructor(name, thing):
                has_example = ">>>" in (thing.__doc__ or "")
                found[title] = [*gaps_of_call(thing), *([] if has_example else ["an example"])]
            for key, member in build_api.public_members(name, thing):
                # The reference leaves out members with no docstring.
                if build_api.is_method(member) and inspect.getdoc(member):
                    found[f"{title}.{key}"] = list(gaps_of_call(member))
    return {title: parts for title, parts in found.items() if parts}


if __name__ == "__main__":
    for title, parts in gaps().items():
        print(f"{title} lacks {', '.join(parts)}")
