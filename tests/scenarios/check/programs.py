"""`safe-modules check` on programs that are right, and on programs with a planted fault."""

import importlib
import inspect
import shutil
from pathlib import Path

import pytest
import torch

from check.forked import check

PROGRAMS = Path(__file__).parents[2] / "check" / "programs"


def programs():
    for file in ("loops", "sharded", "resumes", "frameworks"):
        for name, program in inspect.getmembers(importlib.import_module(f"check.programs.{file}"), inspect.isfunction):
            if hasattr(program, "expected"):
                yield pytest.param(file, name, program.expected, id=f"{file}-{name}")


def assert_finds_what_is_expected(file, name, expected, device, folder):
    script = shutil.copy(PROGRAMS / f"{file}.py", folder)
    report = check(script, name, device, **expected.options)
    assert not report.error, report.output

    for check_name, finding in report.as_it_is.items():
        verdict, _, words = expected.verdicts.get(check_name, "").partition(": ")
        allowed = verdict.split(" or ") if verdict else ("verified", "not checked")
        assert finding.verdict in allowed and words in finding.detail, (check_name, finding)
        assert bool(finding.cause) == (finding.verdict in ("wrong", "note"))
    assert report.patching.changes_run is (expected.cured_by is not None), report.patching
    if expected.cured_by is not None:
        assert set(expected.cured_by.split()) <= set(report.patching.fired)
        assert all(finding.verdict != "wrong" for finding in report.patched.values()), report.patched
    if not expected.options.get("is_in_place"):
        assert [path.name for path in folder.iterdir()] == [f"{file}.py"]


class TestCheck:
    @pytest.mark.parametrize(("file", "name", "expected"), [each for each in programs() if each.values[2].on_devices])
    def test_it_finds_what_is_there_and_nothing_else(self, file, name, expected, device, tmp_path):
        if torch.cuda.is_initialized():
            pytest.skip("its ranks are forks of this process, in which an import such as torchao's has started CUDA")
        assert_finds_what_is_expected(file, name, expected, device, tmp_path)
