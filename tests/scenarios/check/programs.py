"""`safe-modules check` on programs that are right, and on programs with a planted fault."""

import importlib
import inspect
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from check.forked import check
from safe_modules.engine.upstream import release_numbers
from safe_modules.fixes.ddp.gloo import SCATTER_OP
from scenarios import require_hybrid_fsdp2

PROGRAMS = Path(__file__).parents[2] / "check" / "programs"
RECORDS_GLOO = hasattr(torch._C._distributed_c10d, "_dump_fr_trace")
NEEDS = {
    "cuda": lambda device: device == "cuda",
    "muon": lambda device: release_numbers(version("deepspeed")) >= (0, 20),
    "interleaved schedules": lambda device: release_numbers(version("torch")) >= (2, 8),  # They hung over gloo.
    "universal groups": lambda device: (0, 20) <= release_numbers(version("deepspeed")) < (0, 20, 4),
}


def programs():
    for file in ("loops", "sharded", "resumes", "frameworks", "learning", "updates"):
        for name, program in inspect.getmembers(importlib.import_module(f"check.programs.{file}"), inspect.isfunction):
            if hasattr(program, "expected"):
                yield pytest.param(file, name, program.expected, id=f"{file}-{name}")


def assert_finds_what_is_expected(file, name, expected, device, folder):
    has_a_recorder = RECORDS_GLOO if device == "cpu" else device == "cuda"
    if expected.verdicts.get("hang", "").startswith("wrong") and not has_a_recorder:
        pytest.skip("this torch has no Flight Recorder for this back end")
    if name == "replicas_of_fsdp2_have_seeds_of_their_own":
        require_hybrid_fsdp2(device)
    if name == "scripted" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    if expected.needs and not NEEDS[expected.needs](device):
        pytest.skip(f"it needs {expected.needs}, which this stack or device does not have")
    script = shutil.copy(PROGRAMS / f"{file}.py", folder)
    report = check(script, name, device, **expected.options)
    assert not report.error, report.output

    for check_name, finding in report.as_it_is.items():
        verdict, _, words = expected.verdicts.get(check_name, "").partition(": ")
        allowed = verdict.split(" or ") if verdict else ("verified", "not checked")
        assert finding.verdict in allowed and words in finding.detail, (check_name, finding)
        assert bool(finding.cause) == (finding.verdict in ("wrong", "note"))
    assert any(expected.cause in finding.cause for finding in report.as_it_is.values()), report.as_it_is
    meets_gloos_sum = SCATTER_OP.id in report.patching.fired  # Any FSDP2 does, on torch 2.7 and 2.8.
    assert report.patching.changes_run is (expected.cured_by is not None or meets_gloos_sum), report.patching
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
