"""Collects the scenarios, and gives every test the marker of its subject, so that `-m ddp` runs one subject."""

import importlib
from pathlib import Path

import pytest

from safe_modules.fixes import SUBJECT_OF

TESTS = Path(__file__).parent
SUBJECTS = sorted({folder.name for part in ("cpu", "scenarios") for folder in (TESTS / part).glob("[a-z]*/")})

# These use torch and none of the other libraries, so their result is the same on all stacks that share a torch.
TORCH_ONLY = """
    check/command check/isolation check/tensors cli/explain cli/report cli/terminal ddp/circumstances
    ddp/compiled_collectives ddp/no_harm ddp/patterns ddp/recovery ddp/unaveraged docs/packaging engine/design
    engine/ranks engine/run_ranks engine/runtime fsdp/fsdp2 resume/shard_boxes saves/torch_save tp/plan_heads
"""


class Scenarios(pytest.Module):
    """A `test_scenarios.py`. Its folder's conftest gives the scenarios their device."""

    def collect(self):
        for path in sorted(TESTS.glob("scenarios/*/[a-z]*.py")):
            name = f"{path.parent.name}/{path.stem}"
            yield _Scenario.from_parent(self, path=self.path, name=name, nodeid=f"{self.nodeid}::{name}")


class _Scenario(pytest.Module):
    def _getobj(self):
        return importlib.import_module(f"scenarios.{self.name.replace('/', '.')}")


def pytest_pycollect_makemodule(module_path, parent):
    return Scenarios.from_parent(parent, path=module_path) if module_path.name == "test_scenarios.py" else None


def pytest_configure(config):
    for name in SUBJECTS:
        config.addinivalue_line("markers", f"{name}: a subject")
    config.addinivalue_line("markers", "scenario: a test from tests/scenarios")
    config.addinivalue_line("markers", "torch_only: uses no library other than torch")


def pytest_itemcollected(item):
    """The folder is the subject. A test that runs for each fix, such as a repro, also has that fix's."""
    file = Path(item.module.__file__)
    fix_id = _fix_id(item)
    for subject in {file.parent.name, SUBJECT_OF.get(fix_id)}.intersection(SUBJECTS):
        item.add_marker(subject)
    if item.getparent(Scenarios):
        item.add_marker("scenario")
    is_torchs_repro = file.name == "test_repros.py" and fix_id.startswith("torch.")
    if is_torchs_repro or f"{file.parent.name}/{file.stem.removeprefix('test_')}" in TORCH_ONLY.split():
        item.add_marker("torch_only")


def _fix_id(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    fix = parameters.get("fix", parameters.get("fix_id"))
    return fix if isinstance(fix, str) else getattr(fix, "id", "")
