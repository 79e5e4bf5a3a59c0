"""Runs a repro: in this process, in a fork of it, or in a fresh one."""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import safe_modules
from safe_modules.testing import run_ranks

TIMEOUT_SECONDS = 1200  # The first NVMe repro compiles an op, and a build that is killed leaves its lock behind.


class Report(NamedTuple):
    verdict: Literal["right", "fault", "error"]
    figure: str


def load_repro(fix_id: str) -> Any:
    return importlib.import_module(f"safe_modules.repro.{fix_id.replace('-', '_')}")


def run_here(fix_id: str, patched: bool, device: str = "cpu") -> Report:
    try:
        safe_modules.patch_all(only=fix_id if patched else ())
        right, figure = load_repro(fix_id).check(device)
    except Exception as error:
        traceback.print_exc()
        return Report("error", f"{type(error).__name__}: {error}".splitlines()[0])
    return Report("right" if right else "fault", figure)


def run_forked(fix_id: str, patched: bool) -> Report:
    return run_ranks(run_here, 1, fix_id, patched, backend=None, timeout=TIMEOUT_SECONDS)[0]


def run_repro(fix_id: str, patched: bool, device: str = "cpu", environment: Mapping[str, str] | None = None) -> Report:
    variables = {**os.environ, "DS_ACCELERATOR": device, "OMP_NUM_THREADS": "1", **(environment or {})}
    # A job's own launch settings would configure accelerate behind the repro's back.
    job_settings: tuple[str, ...] = (
        "ACCELERATE_",
        "FSDP_",
        "TORCHELASTIC_",
        "RANK",
        "LOCAL_RANK",
        "WORLD_SIZE",
        "LOCAL_WORLD_SIZE",
    )
    job_settings += ("SAFE_MODULES_REPORT", "PYTHON_SAFE_MODULES_REPORT")
    variables = {name: value for name, value in variables.items() if not name.startswith(job_settings)}
    if variables.get("PYTHONPATH"):
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, variables["PYTHONPATH"].split(os.pathsep)))
    if device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory(prefix="safe-modules-repro-") as folder:
        report = Path(folder, "report.json")
        command = [sys.executable, "-m", "safe_modules.repro", fix_id, "--device", device, "--report", str(report)]
        try:
            done = subprocess.run(
                command + ["--patched"] * patched,
                env=variables,
                cwd=folder,  # A script named accelerate.py in the user's folder would be imported in its place.
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return Report("error", f"did not finish in {TIMEOUT_SECONDS} s")
        if report.exists():
            return Report(**json.loads(report.read_text()))
    last_line = done.stderr.strip().rpartition("\n")[2]
    return Report("error", f"exit code {done.returncode}: {last_line}")
