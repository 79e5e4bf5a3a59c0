"""The import directions of docs/architecture.md."""

import ast
import sys
from pathlib import Path

import pytest

import safe_modules

SOURCE = Path(safe_modules.__file__).parent
LOGIC = {"nn", "ddp", "checkpoint", "_data", "_deepspeed", "_gloo", "_loss", "_peft", "_resume", "_saves"}
MAY_IMPORT = {
    "engine": set(),
    **{package: {"_lazy"} for package in (*sorted(LOGIC - {"_gloo"}), "testing")},
    "_data": {"_saves"},
    "_peft": {"checkpoint"},
    "_resume": {"checkpoint"},
    "fixes": {"engine", *LOGIC},
    "repro": {"testing", *LOGIC},
    "cli": {"engine", "fixes", "repro", *LOGIC},
}


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def trees(package):
    return {path: ast.parse(path.read_text()) for path in (SOURCE / package).rglob("*.py")}


def test_every_package_has_a_rule():
    assert {path.parent.name for path in SOURCE.glob("*/__init__.py")} == set(MAY_IMPORT)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    for path, tree in trees(package).items():
        ours = {name.split(".")[1] for name in imported(ast.walk(tree)) if name.startswith("safe_modules.")}
        assert ours <= {package, *MAY_IMPORT[package]}, path


@pytest.mark.parametrize("package", ["engine", "fixes"])
def test_patch_all_imports_only_the_standard_library(package):
    for path, tree in trees(package).items():
        for name in imported(ast.walk(tree) if package == "engine" else tree.body):
            is_ours = name.startswith(("safe_modules.engine", "safe_modules.fixes")) or name == "safe_modules"
            assert is_ours or name.partition(".")[0] in sys.stdlib_module_names, (path, name)
