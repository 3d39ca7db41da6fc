"""Imports run one way, in the order that the contributors' page gives."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("mlmshrink"):
            yield from (f"{node.module}.{alias.name}".split(".")[1] for alias in node.names)


def test_packages_import_only_from_earlier_ones():
    page = (ROOT / "docs" / "method.md").read_text(encoding="utf-8")
    order = re.findall(r"^\| `(\w+)/` \|", page, re.MULTILINE)
    source = ROOT / "mlmshrink"
    assert set(order) == {path.parent.name for path in source.glob("*/__init__.py")}
    for place, package in enumerate(order):
        for path in (source / package).rglob("*.py"):
            assert not set(imported(path)) & set(order[place + 1 :]), path
    for path in source.glob("[!_]*.py"):
        assert not set(imported(path)) & set(order), path
