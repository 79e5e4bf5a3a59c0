"""`safe-modules check` on programs that are right, and on programs with a planted fault."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest

from check.forked import check

PROGRAMS = Path(__file__).parents[1] / "check" / "programs"


def programs():
    sys.path.insert(0, str(PROGRAMS))
    try:
        for file in ("loops", "sharded", "resumes", "frameworks"):
            marks = [] if file == "frameworks" else [pytest.mark.torch_only]
            for name, program in vars(importlib.import_module(f"check.programs.{file}")).items():
                if hasattr(type(program), "__code__") and hasattr(program, "expected"):
                    yield pytest.param(file, name, program.expected, id=f"{file}-{name}", marks=marks)
    finally:
        sys.path.remove(str(PROGRAMS))


@pytest.mark.parametrize(("file", "name", "expected"), list(programs()))
def test_a_check_finds_what_is_there_and_nothing_else(file, name, expected, tmp_path):
    script = shutil.copy(PROGRAMS / f"{file}.py", tmp_path)
    report = check(script, name, **expected.options)
    assert not report.error, report.output

    for check_name, finding in report.as_it_is.items():
        verdict, _, words = expected.verdicts.get(check_name, "").partition(": ")
        allowed = {"": ("verified", "not checked"), "any": (finding.verdict,)}.get(verdict, (verdict,))
        assert finding.verdict in allowed and words in finding.detail, (check_name, finding)
        assert bool(finding.cause) == (finding.verdict in ("wrong", "note"))
    assert report.patching.changes_run is bool(expected.cured_by), report.patching
    if expected.cured_by:
        assert expected.cured_by in report.patching.fired
        assert all(finding.verdict != "wrong" for finding in report.patched.values()), report.patched
    if not expected.options.get("is_in_place"):
        assert [path.name for path in tmp_path.iterdir()] == [f"{file}.py"]
