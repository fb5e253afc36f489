"""Imports run one way. Stubs, Cython's cimports, and imports under `TYPE_CHECKING` or in functions count."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# Each may import itself and what stands before it. docs/architecture.md draws the same order.
CORE = "api files models native host text media sources structured quant runtime cache store"
CORE += " scheduling speculation tasks engine __init__"
SERVER = "version settings log errors threads changes runner models requests measure http routes console app"
SERVER += " __init__ commands cli __main__"
LAYERS = [f"cism_core.{name}" for name in CORE.split()] + [f"cism_server.{name}" for name in SERVER.split()]

_CYTHON_IMPORT = re.compile(r"^\s*(?:from (\S+) c?import \(?\s*(\w+)|c?import (\S+))", re.MULTILINE)


def imported_names(path):
    """Dotted names, each of a module or of something in one."""
    if path.suffix in (".pyx", ".pxd"):
        for module, name, plain in _CYTHON_IMPORT.findall(path.read_text()):
            yield plain or f"{module}.{name}"
        return
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    """For each module, the names that it imports. A module's source, header and stub count as one."""
    found = {}
    for path in ROOT.glob("cism_*/**/*"):
        if path.suffix in (".py", ".pyi", ".pyx", ".pxd"):
            module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            found.setdefault(module, set()).update(imported_names(path))
    return found


@pytest.fixture(scope="module")
def graph(imports):
    """For each module, the others of ours that it imports."""

    def home(name):
        while not {name, f"{name}.__init__"} & imports.keys():
            assert "." in name, "an import names a module that does not exist"
            name = name.rpartition(".")[0]
        return name if name in imports else f"{name}.__init__"

    return {
        module: {home(name) for name in names if name.startswith("cism_")} - {module}
        for module, names in imports.items()
    }


def rank(module):
    return LAYERS.index(".".join(module.split(".")[:2]))


def test_no_layer_imports_one_above_it(graph):
    assert {rank(module) for module in graph} == set(range(len(LAYERS)))
    assert [
        (module, other) for module in graph for other in graph[module] if rank(other) > rank(module)
    ] == []


def test_there_is_no_cycle_among_modules(graph):
    assert set(TopologicalSorter(graph).static_order()) == graph.keys()


@pytest.mark.parametrize(
    ("layer", "libraries"),
    [
        ("cism_core", {"aiohttp", "asyncio"}),
        ("cism_core.scheduling", {"numpy"}),
        ("cism_server.models", {"aiohttp"}),
        ("cism_server.requests", {"aiohttp"}),
        ("cism_server.measure", {"aiohttp"}),
    ],
)
def test_a_layer_keeps_clear_of_libraries_that_are_not_its_business(imports, layer, libraries):
    used = {
        name.partition(".")[0] for module in imports if module.startswith(layer) for name in imports[module]
    }
    assert used
    assert not used & libraries
