"""The one module of the package that uses Amaranth's private API."""

import ast
from pathlib import Path

from amaranth.hdl import Module, Signal

import systolica
from systolica.gen import amaranth_internals

ROOT = Path(systolica.__file__).parents[1]


def private_uses(file):
    """Imports of Amaranth's private names, and, beside Amaranth, other objects' private members."""
    nodes = list(ast.walk(ast.parse(file.read_bytes())))
    imported = []
    for node in nodes:
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imported += [f"{node.module}.{alias.name}" for alias in node.names]
    imported = [name for name in imported if name.startswith("amaranth")]
    uses = [name for name in imported if "._" in name]
    if imported:
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        # A member that the file itself sets on `self` or defines is its own.
        own = {node.attr for node in attributes if ast.unparse(node.value) == "self"}
        own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        names = {node.attr for node in attributes} - own
        uses += [name for name in names if name.startswith("_") and not name.endswith("__")]
    return uses


def test_private_uses_are_in_one_module():
    folders = "systolica", "hdl", "sim", "gen", "tb"
    files = {file.resolve() for folder in folders for file in (ROOT / folder).rglob("*.py")}
    found = {file: uses for file in files if (uses := private_uses(file))}
    allowed = found.pop(Path(amaranth_internals.__file__).resolve())
    assert {"amaranth.hdl._nir", "_MustUse__used"} <= set(allowed)
    assert found == {}


def test_an_expression_with_many_uses_is_in_the_netlist_once():
    m = Module()
    a, b = Signal(8), Signal(8)
    value = a
    for _ in range(6):
        value = value ^ value
    m.d.comb += b.eq(value)
    flow = amaranth_internals.Direction
    ports = {"a": (a, flow.Input), "b": (b, flow.Output)}
    cells = amaranth_internals.build_flat_netlist(m, "top", ports).cells
    assert sum(isinstance(cell, amaranth_internals.Operator) for cell in cells) == 6
