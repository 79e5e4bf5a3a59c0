import io
import json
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
from safe_modules.fixes import CATALOGUE
from safe_modules.fixes.repaired import REPAIRED

NVME = "RuntimeError: start (0) + length (33554432) exceeds dimension size (1)."
DIM = "deepspeed.zero-linear-dim"


def found(content):
    return [(fix.id, line) for fix, line, _ in log_search.search(io.BytesIO(content), (*CATALOGUE, *REPAIRED))]


@pytest.mark.parametrize(
    "content",
    [
        b"UnboundLocalError: local variable 'dim' referenced before assignment",
        b"[rank3]: UnboundLocalError: cannot access local variable 'dim' where it is not associated with a value\r\n",
        b" 10%|\xe2\x96\x88 | 1/10\r\xff\xfe\x80cannot access \x1b[1;31mlocal\x1b[0m variable 'dim'",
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
    ],
)
def test_symptoms_that_no_repro_prints(line, fix_id):
    ((found_id, _),) = found(line.encode())
    assert found_id.endswith(fix_id)


@given(st.integers(0, 200))
def test_a_symptom_across_two_reads_is_found_once_on_its_line(shift):
    lines = log_search._CHUNK - shift
    assert found(b"\n" * lines + f"{NVME}\n".encode() * 2) == [("deepspeed.nvme-partition-size", lines + 1)]


def test_near_misses_and_our_own_lines_are_no_findings():
    ours = "safe_modules: [torch.ddp-unused-parameters] instead of Expected to have finished reduction"
    assert found(f"{NVME.replace('(1)', '(16)')}\nlocal variable 'dims' referenced\n{ours}".encode()) == []


def test_memory_does_not_grow_with_a_log_of_one_line():
    class Endless:
        left = 24

        def read(self, size):
            self.left -= 1
            return b"x" * size * (self.left > 0)

    tracemalloc.start()
    assert not list(log_search.search(Endless(), CATALOGUE))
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
