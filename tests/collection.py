"""Collects the scenarios, and gives every test the marker of its subject, so that `-m ddp` runs one subject."""

import importlib
import importlib.util
import re
from pathlib import Path

import pytest

from safe_modules.fixes import SUBJECT_OF

TESTS = Path(__file__).parent
SUBJECTS = sorted({folder.name for part in ("cpu", "scenarios") for folder in (TESTS / part).glob("[a-z]*/")})


class Scenarios(pytest.Module):
    """A `test_scenarios.py`. Its folder's conftest gives the scenarios their device."""

    def collect(self):
        for path in sorted(TESTS.glob("scenarios/*/[a-z]*.py")):
            name = f"{path.parent.name}/{path.stem}"
            yield _Scenario.from_parent(self, path=self.path, name=name, nodeid=f"{self.nodeid}::{name}")


class _Scenario(pytest.Module):
    def _getobj(self):
        try:
            return importlib.import_module(f"scenarios.{self.name.replace('/', '.')}")
        except ModuleNotFoundError as error:
            if self.path.parent.name != "gpu" or not (library := missing_library(f"ModuleNotFoundError: {error}")):
                raise
            pytest.skip(f"{self.name} needs {library}, which is not installed", allow_module_level=True)


def missing_library(error):
    """The library whose absence this error's text tells of. Our own modules and torch are never optional."""
    found = re.search(r"(?:No module named|ModuleNotFoundError: import of) \W*(\w+)", error)
    is_optional = found and found[1] not in ("torch", "safe_modules", "scenarios", "check", "gpu")
    return found[1] if is_optional and importlib.util.find_spec(found[1]) is None else None


def pytest_pycollect_makemodule(module_path, parent):
    return Scenarios.from_parent(parent, path=module_path) if module_path.name == "test_scenarios.py" else None


def pytest_configure(config):
    for name in SUBJECTS:
        config.addinivalue_line("markers", f"{name}: a subject")
    config.addinivalue_line("markers", "scenario: a test from tests/scenarios")


def pytest_itemcollected(item):
    """The folder is the subject. A test that runs for each fix, such as a repro, also has that fix's."""
    file = Path(item.module.__file__)
    fix_id = _fix_id(item)
    for subject in {file.parent.name, SUBJECT_OF.get(fix_id)}.intersection(SUBJECTS):
        item.add_marker(subject)
    if item.getparent(Scenarios):
        item.add_marker("scenario")


def _fix_id(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    fix = parameters.get("fix", parameters.get("fix_id"))
    return fix if isinstance(fix, str) else getattr(fix, "id", "")
