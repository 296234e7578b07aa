"""The package keeps the shape that docs/architecture.md describes."""

import ast
import graphlib
import re

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "jaxsplines"
OPTIONAL = {"matplotlib", "narwhals", "pandas", "polars", "pyarrow", "sklearn", "tqdm"}
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text(encoding="utf-8")
    )
    for path in sorted(PACKAGE.rglob("*.py"))
}


def documented_depths():
    """Each folder's row in the table of layers, counted from the top."""
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    table = page.split("## Layers")[1].split("\n## ")[0]
    rows = re.findall(r"(?m)^\| (`.*?) \|", table)
    return {name: depth for depth, row in enumerate(rows) for name in re.findall(r"`(\w+)`", row)}


def imports(module):
    """`(module, name)` for every import, also inside functions and under TYPE_CHECKING."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield (whole, "") if whole in TREES else (node.module, alias.name)


def folder(module):
    """None for the public modules at the top, which may import anything."""
    name = [*module.split("."), ""][1]
    return name if name and (PACKAGE / name).is_dir() else None


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_the_table_lists_every_folder():
    assert set(documented_depths()) == {folder(module) for module in TREES} - {None}


def test_imports_point_down_the_table():
    depths = documented_depths() | {None: -1}
    upwards = [
        f"{module} imports {other}"
        for module in TREES
        for other, _ in imports(module)
        if other in TREES
        and folder(other) != folder(module)
        and depths[folder(other)] <= depths[folder(module)]
    ]
    assert not upwards


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: {other for other, _ in imports(module) if other in TREES} for module in TREES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_only_the_top_layer_imports_optional_packages():
    users = {
        folder(module)
        for module in TREES
        for other, _ in imports(module)
        if other.split(".")[0] in OPTIONAL
    }
    assert users <= {"_io", None}


@pytest.mark.parametrize("module", TREES)
def test_a_module_keeps_to_its_own_private_names(module):
    nodes = list(ast.walk(TREES[module]))
    own = {"_replace", "_asdict", "_fields"}  # The public methods of a named tuple.
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name)}
    reached = [name for other, name in imports(module) if other in TREES and is_private(name)]
    reached += [
        ast.unparse(node)
        for node in nodes
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in own
        if ast.unparse(node.value) not in ("self", "super()")
    ]
    assert not reached
    assert ast.get_docstring(TREES[module])
