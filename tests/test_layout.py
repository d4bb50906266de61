"""Imports point down the layers, and form no circle."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "rlhf_reinforce"
# From the bottom up. Parts on one line do not import each other.
LAYERS = [
    {"errors", "rollouts", "boundary", "user_files"},
    {"config", "sharing"},
    {"recipe", "estimators", "data", "engine"},
    {"rewards", "runs"},
    {"training"},
    {"trainer"},
    {"cli", "__init__"},
    {"__main__"},
]


def imports():
    """By module, the package's modules that it imports anywhere, even inside a function."""
    files = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    found = {module: set() for module in files}
    for module, path in files.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                for name in (alias.name for alias in node.names):
                    candidates = (f"{source}.{name}", f"{source}.{name}.__init__", source, f"{source}.__init__")
                    found[module].add(next(each for each in candidates if each in files))
    return found


def test_no_module_imports_itself_through_others():
    graph = imports()
    assert sum(map(len, graph.values())) > len(graph)
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)


def test_imports_point_down():
    height = {part: number for number, parts in enumerate(LAYERS) for part in parts}
    pairs = {(module.split(".")[1], other.split(".")[1]) for module, others in imports().items() for other in others}
    assert {(upper, lower) for upper, lower in pairs if upper != lower and height[upper] <= height[lower]} == set()
