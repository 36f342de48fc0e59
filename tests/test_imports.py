"""No modules of the package import each other in a circle."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parent.parent
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "ppl").rglob("*.py")
}


def imported_by(path):
    """The modules that a file names in an import, inside functions and for types too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def test_there_is_no_circle():
    graph = {name: MODULES.keys() & set(imported_by(path)) for name, path in MODULES.items()}
    assert graph["ppl.results.fit"]
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def dotted_names(source):
    """Everything that a module imports or reaches by attributes, by its full name."""
    tree, aliases = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                aliases[alias.asname or alias.name] = prefix + alias.name
                yield prefix + alias.name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield f"{aliases.get(node.value.id, node.value.id)}.{node.attr}"


def uses_jax_internals(source):
    private = ("jax.core.", "jax.extend.", "jax.interpreters.", "jax._src.", "jaxlib.")
    return any(f"{name}.".startswith(private) for name in dotted_names(source))


def test_only_one_package_uses_the_internals_of_jax():
    for source in ["from jax import core", "import jax._src.lax", "import jax as j; j.core.Tracer"]:
        assert uses_jax_internals(source)
    users = {name for name, path in MODULES.items() if uses_jax_internals(path.read_text("utf-8"))}
    assert {name.rpartition(".")[0] for name in users} == {"ppl.runtime.internals"}, users
