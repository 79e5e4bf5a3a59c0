"""The layout and the import directions of docs/architecture.md."""

import ast
import re
import sys
from pathlib import Path

import pytest

import safe_modules
from safe_modules.fixes import CATALOGUE, COMPANIONS

SOURCE = Path(safe_modules.__file__).parent
DROP_INS = {"nn", "ddp", "checkpoint"}
LOGIC = DROP_INS | {"_data", "_deepspeed", "_fsdp", "_gloo", "_loss", "_peft", "_resume", "_saves"}
# Besides `_runtime`, which all may import.
MAY_IMPORT = {
    **{part: set() for part in (*sorted(LOGIC), "_runtime", "_lazy", "engine", "testing")},
    **{part: {"_lazy"} for part in (*sorted(DROP_INS), "_moved")},
    "_data": {"_saves"},
    "_loss": {"_saves"},
    "_peft": {"checkpoint"},
    "_resume": {"checkpoint"},
    "fixes": {"engine", *LOGIC},
    "repro": {"testing", *LOGIC},
    "_check": {"engine", "_loss"},
    "cli": {"_check", "engine", "fixes", "repro", *LOGIC},
}
# What `patch_all()` imports.
EARLY_RUNTIME = ("_runtime/events", "_runtime/job", "_runtime/report", "_runtime/signals", "_runtime/state")
EARLY = tuple(f"safe_modules.{part.replace('/', '.')}" for part in ("engine", "fixes", *EARLY_RUNTIME))


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def trees(*parts):
    paths = (path for part in parts for path in [*(SOURCE / part).rglob("*.py"), *SOURCE.glob(f"{part}.py")])
    return {path: ast.parse(path.read_text()) for path in paths}


def file_of(fix, folder):
    return SOURCE / folder / fix.library / f"{fix.fault.replace('-', '_')}.py"


def test_every_part_has_a_rule():
    parts = {path.parent.name for path in SOURCE.glob("*/__init__.py")} | {p.stem for p in SOURCE.glob("_[a-z]*.py")}
    assert parts == set(MAY_IMPORT)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_run_one_way(part):
    for path, tree in trees(part).items():
        ours = {name.split(".")[1] for name in imported(ast.walk(tree)) if name.startswith("safe_modules.")}
        assert ours <= {part, "_runtime", *MAY_IMPORT[part]}, path


@pytest.mark.parametrize("part", ["engine", "fixes", *EARLY_RUNTIME])
def test_patch_all_imports_only_the_standard_library(part):
    for path, tree in trees(part).items():
        for name in imported(tree.body if part in ("fixes", "_runtime/job") else ast.walk(tree)):
            assert name.startswith(EARLY) or name.partition(".")[0] in sys.stdlib_module_names, (path, name)


@pytest.mark.parametrize("folder", ["fixes", "repro"])
def test_there_is_one_file_for_each_fix(folder):
    assert set(SOURCE.glob(f"{folder}/*/[a-z]*.py")) == {file_of(fix, folder) for fix in CATALOGUE}


@pytest.mark.parametrize("fix", CATALOGUE, ids=lambda fix: fix.id)
def test_a_fix_opens_with_its_record(fix):
    body = ast.parse(file_of(fix, "fixes").read_text()).body
    first = next(node for node in body if any(isinstance(each, ast.Call) for each in ast.walk(node)))
    assert ast.unparse(first).startswith(f"FIX = Fix(id={fix.id!r}")
    assert all((fix.kinds, fix.symptom, fix.cause, fix.remedy, fix.affected))
    assert re.fullmatch(r"\d+\.\d+\.\d+", fix.added_in)


def test_logging_the_store_and_state_on_objects_have_one_home():
    marks = re.compile(r"getLogger|_get_default_store|\._get_process_group_store|_safe_modules_|all_gather_object")
    found = {path.name for path in trees("engine", "fixes", *LOGIC) if marks.search(path.read_text())}
    assert found == {"by_hand.py", "gather_dict.py"}  # The layer's own exchange, and the collective that stock makes.


def test_every_private_upstream_name_is_declared():
    records = (*CATALOGUE, *COMPANIONS)
    declared = {name for fix in records for hook in fix.hooks for name in hook.target.split(".")}
    for wanted in (wanted for fix in records for wanted in fix.relies_on):
        declared.update(re.split(r"[ .|]", f"{wanted.module} {wanted.owner} {wanted.names}"))
    nodes = [node for tree in trees("fixes", "_runtime", *LOGIC).values() for node in ast.walk(tree)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours = {node.attr for node in attributes if ast.unparse(node.value) == "self" and isinstance(node.ctx, ast.Store)}
    ours |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {"_replace", "_asdict", "_FIRST_CHECKED", "_THEN_EVERY", "_safe_modules_deliberate"}
    used = {node.attr for node in attributes}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if ast.unparse(call.func) in ("getattr", "hasattr", "shadowed") and isinstance(call.args[1], ast.Constant):
            used.add(call.args[1].value)
    # A mark of our own for dynamo, two names whose absence has a default, and two of the standard library's.
    harmless = {"_dynamo_marked_constant", "_timeout", "_FSDP_WRAPPED_QUANT_STATE_KEY", "_Unpickler", "_getframe"}
    harmless |= {"_models", "_attn_implementation"}  # Only drop-ins read these, and they have no record.
    undeclared = {name for name in used if re.match(r"_[^_]", name)} - declared - ours - harmless
    assert not undeclared
