import gzip
import io
import json
import lzma
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import safe_modules
from safe_modules import cli
from safe_modules.cli import log_search
from safe_modules.fixes import CATALOGUE, REPAIRED

NVME = "RuntimeError: start (0) + length (33554432) exceeds dimension size (1)."
DIM = "deepspeed.zero-linear-dim"


PUBLIC_ERRORS = json.loads((Path(__file__).parents[2] / "fixtures/public_errors.json").read_text(encoding="utf-8"))
"""Retyped in short from public reports, and model-labelled from excerpts of their threads."""


def found(content, kind="symptoms"):
    findings = log_search.search(io.BytesIO(content), (*CATALOGUE, *REPAIRED))
    return [(fix.id, line) for fix, line, _ in getattr(findings, kind)]


@pytest.mark.parametrize("report", PUBLIC_ERRORS, ids=lambda report: report["source"].partition(".com/")[2])
def test_a_public_error_gets_its_fix_and_no_other(report):
    """Where the same lines come from other causes too, the fix is among the candidates."""
    log = "\n".join(report["log"]).encode()
    named, candidates = ([fix_id for fix_id, _ in found(log, kind)] for kind in ("symptoms", "candidates"))
    if report.get("only_a_candidate"):
        assert not named and report["fix"] in candidates
    else:
        assert named == [report["fix"]] * bool(report["fix"])


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(", ["each rank's line", "patch_all()"]),
        ("Invalidate trace cache @ step 1\nWatchdog caught collective operation timeout", ["module that each side"]),
        ("Exception: Current loss scale already at minimum - cannot decrease scale anymore", ["use bf16"]),
        (
            "shape '[4, 178, -1, 128]' is invalid for input of size 45568",
            ["Candidate torch.", "Candidate transformers."],
        ),
    ],
    ids=range(4),
)
def test_an_error_of_several_causes_is_said_to_be_one(tmp_path, capsys, log, words):
    (tmp_path / "log").write_text(log)
    assert cli.main(["explain", str(tmp_path / "log")]) == 0
    printed = capsys.readouterr().out
    assert all(each in printed for each in ["does not show which", *words])


def test_shapes_that_rule_a_fault_out_leave_no_candidate():
    (log,) = (each["log"] for each in PUBLIC_ERRORS if each["source"].endswith("trl/issues/4314"))
    assert found("\n".join(log).encode(), "candidates") == []


@pytest.mark.parametrize(
    "content",
    [
        b"UnboundLocalError: local variable 'dim' referenced before assignment",
        b"[rank3]: UnboundLocalError: cannot access local variable 'dim' where it is not associated with a value\r\n",
        b" 10%|\xe2\x96\x88 | 1/10\r\xff\xfe\x80cannot access \x1b[1;31mlocal\x1b[0m variable 'dim'\n",
        b"[rank0]: cannot access lo[rank1]: cal variable 'dim'",
        b"[rank0]: cannot access lo[rank1]:   File \"train.py\", line 3\ncal variable 'dim'",
        *("é cannot access local variable 'dim'".encode(name) for name in ("utf-16", "utf-16-be", "utf-8-sig")),
    ],
)
def test_logs_as_launchers_write_them(content):
    assert found(content) == [(DIM, 1)]


@pytest.mark.parametrize(
    ("line", "fix_id"),
    [
        ("There were missing keys in the checkpoint model loaded: ['a.weight', 'b.weight'].", "renamed-weights"),
        ("AssertionError: More elements 524709888 than buffer size 100,000,000", "nvme-buffers"),
        ("Missing key in checkpoint state_dict: optimizer.state.head.weight.step.", "dcp-fresh-optimizer"),
        ("ValueError: Checkpoint directory c/checkpoint_0 (0) already exists. Please manually override", "numbering"),
        ("has parameters that were not used in producing the loss returned by training_step", "ddp-unused-parameters"),
        ("Parameter at index 3 with name a.weight has been marked as ready twice.", "ddp-reentrant"),
        ("There seems to be not a single sample in your epoch_iterator, stopping training", "iterable-position"),
        ("AssertionError:  Number of elements do not match: 512 != 512", "nvme-stand-in"),
        ("SafetensorError: Error while deserializing header: MetadataIncompleteBuffer", "torn-save-state"),
        ("Error while deserializing header: incomplete metadata, file not fully covered", "torn-save-state"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'run/step-5/.metadata'", "dcp-torn-overwrite"),
    ],
)
def test_symptoms_that_no_repro_prints(line, fix_id):
    ((found_id, _),) = found(line.encode()) or found(line.encode(), "candidates")
    assert found_id.endswith(fix_id)


@given(st.integers(0, 200))
def test_a_symptom_across_two_reads_is_found_once_on_its_line(shift):
    lines = log_search._CHUNK - shift
    assert found(b"\n" * lines + f"{NVME}\n".encode() * 2) == [("deepspeed.nvme-partition-size", lines + 1)]


def test_near_misses_and_our_own_lines_are_no_findings():
    ours = "safe_modules: [torch.ddp-unused-parameters] instead of Expected to have finished reduction"
    assert found(f"{NVME.replace('(1)', '(16)')}\nlocal variable 'dims' referenced\n{ours}".encode()) == []


def test_an_error_with_many_causes_needs_its_traceback():
    error = b"RuntimeError: The size of tensor a (2) must match the size of tensor b (4) at non-singleton dimension 2"
    assert found(error) == found(error, "candidates") == []
    traceback = b"    result = result + lora_B(lora_A(dropout(x))) * scaling\n" + error
    assert found(traceback) == [] and found(traceback, "candidates") == [("peft.tp-lora", 2)]
    assert found(b"loaded with tp_plan='auto'\n" + b"\n" * log_search._CHUNK + traceback)[0][0] == "peft.tp-lora"


def test_our_own_lines_as_launchers_prefix_them():
    log = (
        b"safe_modules: [torch.torn-file] is a name of the user's\n"
        b"[rank2]: safe_modules: [transformers.loss-scale] rank 2, train.py:7: divided\n"
        b"WARNING:safe_modules:safe_modules: [transformers.loss-scale] rank 5: divided\n"
        b"safe_modules: rank 1: from a drop-in\nsafe_modules: [1, 2] is a list of the user's\n"
    )
    ours = log_search.search(io.BytesIO(log), CATALOGUE).ours
    assert {fix_id: (each.line, each.text, each.ranks) for fix_id, each in ours.items()} == {
        "transformers.loss-scale": (2, "rank 2, train.py:7: divided", {2, 5}),
        None: (4, "rank 1: from a drop-in", {1}),
    }


@pytest.mark.parametrize(
    ("pack", "code"),
    [
        (gzip.compress, 1),
        (lambda log: gzip.compress(log[:20]) + gzip.compress(log[20:]), 1),
        (lambda log: gzip.compress(log)[:-8], 1),
        (lambda log: gzip.compress(log) + b"slurmstepd: cancelled\n", 1),
        (lambda log: gzip.compress(log)[:10] + b"\xff" * 20, 2),
        (lzma.compress, 2),
    ],
    ids=["gzip", "appended to", "unfinished", "plain end", "damaged", "xz"],
)
def test_compressed_logs(tmp_path, pack, code):
    (tmp_path / "JOB.LOG.GZ").write_bytes(pack(f"step 1\n{NVME}\n".encode()))
    assert cli.main(["explain", str(tmp_path / "JOB.LOG.GZ")]) == code


def test_memory_does_not_grow_with_a_log_of_one_line():
    class Endless:
        left = 24

        def read(self, size):
            self.left -= 1
            return b"x" * size * (self.left > 0)

    tracemalloc.start()
    assert not log_search.search(Endless(), CATALOGUE).symptoms
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * log_search._CHUNK


@pytest.mark.parametrize(("log", "code", "words"), [(NVME, 1, "fixed in DeepSpeed 0.6.6"), ("fine", 0, "No known")])
def test_standard_input_with_no_package_installed(log, code, words):
    source = str(Path(safe_modules.__file__).parents[1])
    command = [sys.executable, "-S", "-m", "safe_modules", "explain"]
    done = subprocess.run(command, input=log, env={"PYTHONPATH": source}, capture_output=True, text=True)
    assert (done.returncode, words in done.stdout) == (code, True), done.stderr


def test_an_id_and_a_misspelled_one(capsys):
    assert cli.main(["explain", DIM.upper(), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["cause"] == next(fix.cause for fix in CATALOGUE if fix.id == DIM)
    assert cli.main(["explain", DIM[:-1]]) == 2
    assert f"Did you mean the fix {DIM}?" in capsys.readouterr().err
