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
