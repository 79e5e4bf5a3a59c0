"""`safe-modules check` on SmolLM2-135M and two ranks, beside the same six steps without it."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _check_job import NAME
from _table import report
from transformers import AutoModelForCausalLM

from safe_modules.testing._ranks import _free_port

STEPS, RUNS = 6, 4
"""A check starts the job as it is and patched, and restarts each."""


def job(layers, steps):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = Path(__file__).with_name("_check_job.py").absolute()
    return [sys.executable, *torchrun, f"--master-port={_free_port()}", str(script), str(layers), str(steps)]


def trace_bytes(folder):
    """All that the check keeps but the job's own files."""
    total = 0
    for path in Path(folder).glob("*/run-*/**/*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def measure(command):
    """Seconds, the largest trace, and the output."""
    with tempfile.TemporaryDirectory() as here, tempfile.TemporaryDirectory() as temporary:
        environment = os.environ | {"TMPDIR": temporary, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        start, peak = time.perf_counter(), 0
        process = subprocess.Popen(
            command, cwd=here, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        while process.poll() is None:
            with contextlib.suppress(FileNotFoundError):
                peak = max(peak, trace_bytes(temporary))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
        assert process.returncode == 0, command
        return time.perf_counter() - start, peak, process.stdout.read()


def cost(layers):
    weights = 4 * AutoModelForCausalLM.from_pretrained(NAME, num_hidden_layers=layers).num_parameters()
    start_up, whole = measure(job(layers, 0))[0], measure(job(layers, STEPS))[0]
    command = [sys.executable, "-m", "safe_modules", "check", "--json", f"--steps={STEPS}", "--", *job(layers, STEPS)]
    seconds, trace, output = measure(command)
    assert {row[side] for row in json.loads(output)["checks"] for side in ("verdict", "patched")} == {"verified"}, (
        output
    )
    return weights, whole - start_up, seconds - RUNS * start_up, trace, seconds


if __name__ == "__main__":
    (small, _, small_seconds, small_trace, _), (weights, steps, seconds, trace, total) = cost(10), cost(30)
    report(
        "SmolLM2-135M: a check without its start-ups, over the same steps",
        f"{seconds / steps:.1f} ({total:.0f} s in all)",
        5,
    )
    report("Its trace, over the weights", f"{trace / weights:.2f}", 3)
    growth = f"{seconds / small_seconds:.2f}, {trace / small_trace:.2f}"
    report("Time and trace with 30 layers, over those with 10", growth, f"the weights' {weights / small:.2f}")
