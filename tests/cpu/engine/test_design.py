"""The layout and the import directions of docs/architecture.md."""

import ast
import graphlib
import re
import sys
from pathlib import Path

import pytest

import safe_modules
from safe_modules._check.upstream_names import RELIES_ON
from safe_modules.fixes import CATALOGUE, COMPANIONS, SUBJECT_OF

SOURCE = Path(safe_modules.__file__).parent
TREES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix("__init__").strip("."): ast.parse(text)
    for path in SOURCE.rglob("*.py")
    if (text := path.read_text())
}
"""By the module's name within the package."""

# A part may import only those before it.
ORDER = [
    *("_lazy", "_moved", "_runtime", "engine", "_probes", "testing", "checkpoint", "ddp", "nn", "fixes", ""),
    *("patch_all", "_bootstrap", "repro", "_check", "cli", "__main__"),
]


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def ours(nodes):
    """The modules of the package that these import."""
    for name in (f"{name}." for name in imported(nodes) if name.partition(".")[0] == "safe_modules"):
        yield max((module for module in TREES if name.startswith(f"safe_modules.{module}.")), key=len, default="")


IMPORTS = {module: set(ours(ast.walk(tree))) - {module} for module, tree in TREES.items()}
PATCHING = [
    module
    for module in TREES
    if module.partition(".")[0] in ("_runtime", "engine", "_probes", "checkpoint", "ddp", "nn", "fixes")
    and "repro" not in module
]


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count, and so do those for annotations."""
    assert any(IMPORTS.values())
    graphlib.TopologicalSorter(IMPORTS).prepare()


def test_the_parts_import_one_way():
    for module, others in IMPORTS.items():
        place = ORDER.index("repro" if "repro" in module else module.partition(".")[0])
        assert all(ORDER.index(other.partition(".")[0]) <= place for other in others), module
        assert "repro" in module or place > ORDER.index("repro") or not any("repro" in other for other in others)


def test_the_subjects_import_one_way():
    def subject(module):
        return module.split(".")[1] if module.startswith("fixes.") and "repro" not in module else None

    subjects = {subject(module): set() for module in IMPORTS}
    for module, others in IMPORTS.items():
        subjects[subject(module)] |= set(map(subject, others)) - {subject(module), None}
    del subjects[None]
    graphlib.TopologicalSorter(subjects).prepare()


def test_patch_all_imports_only_the_standard_library(python):
    program = "import sys; old = set(sys.modules); import safe_modules.patch_all; print(*set(sys.modules) - old)"
    modules = python(program).stdout.split()
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names == {"safe_modules"}
    assert not [name for name in modules if "repro" in name or "._check" in name]


def test_the_catalogue_has_every_record():
    calls = [node for tree in TREES.values() for node in tree.body if isinstance(node, ast.Assign)]
    ids = [match[1] for node in calls if (match := re.match(r"Fix\(id='(.*?)'", ast.unparse(node.value)))]
    assert sorted(ids) == sorted(fix.id for fix in (*CATALOGUE, *COMPANIONS))


@pytest.mark.parametrize("fix", CATALOGUE, ids=lambda fix: fix.id)
def test_a_fix_has_a_whole_record_and_a_repro_in_its_subject(fix):
    assert all((fix.kinds, fix.symptom, fix.cause, fix.remedy))
    assert re.fullmatch(r"\d+\.\d+\.\d+", fix.added_in)
    repros = TREES[f"fixes.{SUBJECT_OF[fix.id]}.repro.{fix.library}"].body
    (repro,) = (node for node in repros if getattr(node, "name", "") == fix.fault.replace("-", "_"))
    assert ast.get_docstring(repro), "it says what is expected"


def test_logging_the_store_closures_and_state_on_objects_have_one_home():
    marks = r"getLogger|_get_default_store|\._get_process_group_store|_safe_modules_|all_gather_object|__closure__"
    found = {module for module in PATCHING if re.search(marks, ast.unparse(TREES[module]))}
    # What outlasts a copy of the package, the layer's own exchange, and the collective that stock makes.
    others = {"engine.registry", "nn._tp.by_hand", "fixes.data.gathering"}
    assert {module for module in found if not module.startswith("_runtime")} == others


def test_every_private_upstream_name_is_declared():
    records = (*CATALOGUE, *COMPANIONS)
    declared = {name for fix in records for hook in fix.hooks for name in hook.target.split(".")}
    for wanted in (*RELIES_ON, *(wanted for fix in records for wanted in fix.relies_on)):
        declared.update(re.split(r"[ .|?]", f"{wanted.module} {wanted.owner} {wanted.names}"))
    modules = [module for module in TREES if module in PATCHING or module.startswith("_check")]
    nodes = [node for module in modules if not module.startswith("engine") for node in ast.walk(TREES[module])]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours = {node.attr for node in attributes if ast.unparse(node.value) == "self" and isinstance(node.ctx, ast.Store)}
    ours |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {"_replace", "_asdict", "_fields", "_counts", "_FIRST_CHECKED", "_THEN_EVERY", "_safe_modules_deliberate"}
    used = {node.attr for node in attributes}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if ast.unparse(call.func) in ("getattr", "hasattr", "shadowed") and isinstance(call.args[1], ast.Constant):
            used.add(call.args[1].value)
    # A mark of our own for dynamo, two names whose absence has a default, and some of the standard library's.
    harmless = {"_dynamo_marked_constant", "_timeout", "_FSDP_WRAPPED_QUANT_STATE_KEY", "_Unpickler", "_getframe"}
    harmless |= {"_current_frames", "_forward_cls"}  # The last is a key of a class that torch makes.
    harmless |= {"_models", "_attn_implementation"}  # Only drop-ins read these, and they have no record.
    harmless |= {"_dump_fr_trace", "_dump_nccl_trace"}  # A build may lack either, and the stack then stands in.
    harmless |= {"_is_current_rpc_agent_set"}  # A build may have no RPC.
    undeclared = {name for name in used if re.match(r"_[^_]", name)} - declared - ours - harmless
    assert not sorted(undeclared)
