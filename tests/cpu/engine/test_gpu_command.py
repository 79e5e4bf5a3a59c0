"""`make test-gpu`, rehearsed on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
pytestmark = pytest.mark.slow

# Finding or importing one of these then fails, as if it were not installed.
TORCH_ALONE = """
import sys
sys.modules.update(dict.fromkeys('''
    accelerate bitsandbytes datasets deepspeed hypothesis lightning peft safetensors tokenizers torchao torchdata
    transformers trl
'''.split()))
"""


@pytest.fixture
def sit(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(TORCH_ALONE)
    path = os.pathsep.join(map(str, (tmp_path, ROOT / "tests", os.environ.get("PYTHONPATH", ""))))
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}

    def run(*arguments):
        command = [sys.executable, "-m", "gpu.sitting", f"--results={tmp_path}/results.json", "--workers=1", *arguments]
        more = {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(command, env=variables | more, capture_output=True, text=True)
        return done, json.loads(file.read_text()) if (file := tmp_path / "results.json").exists() else None

    return run


def test_it_fails_without_a_gpu(sit):
    done, record = sit()
    assert done.returncode == 1 and "finds no GPU" in done.stderr and record is None


def test_with_torch_alone_it_names_what_it_skips_and_goes_on_where_it_stopped(sit):
    chosen = "--rehearse", "-k", "patched and (zero-linear-dim or ddp-unused-parameters or torch.sampler-epoch)"
    done, first = sit(*chosen[:2], "patched and ddp-unused-parameters")
    assert done.returncode == 0, done.stdout
    assert first["releases"]["torch"] and "rehearsal" in first["sittings"][0]["collectives"]

    done, second = sit(*chosen)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout
    results = {name.rpartition("::")[2]: each for name, each in second["tests"].items()}
    assert second["summary"]["passed"] == 2 and first["tests"].items() <= second["tests"].items()
    assert "needs deepspeed" in results["test_repro_passes_patched[deepspeed.zero-linear-dim]"]["detail"]
    assert "needs bitsandbytes" in results["resume/bitsandbytes_optimizers"]["detail"]


def test_when_the_time_is_up_the_rest_is_listed_in_order_as_not_run(sit):
    done, record = sit("--rehearse", "--minutes=0.5", "-k", "patched and (ddp-unused-parameters or torch.dcp-torn)")
    left = [name for name, each in record["tests"].items() if each["outcome"] == "not run"]
    assert done.returncode == 1 and "passed" not in record["summary"]
    assert ["ddp-unused" in name for name in left] == [True, False]
