"""Runs a fault's repro. `python -m safe_modules.repro ID [--patched]` runs one in this process, with its tracebacks."""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple

import safe_modules
from safe_modules.fixes import SUBJECT_OF
from safe_modules.fixes._repro import Check, Ground
from safe_modules.testing import RankFailure, run_ranks

TIMEOUT_SECONDS = 1200  # The first NVMe repro compiles an op, and a build that is killed leaves its lock behind.

_JOB_SETTINGS = (
    *("ACCELERATE_", "FSDP_", "TORCHELASTIC_", "SAFE_MODULES_REPORT", "PYTHON_SAFE_MODULES_REPORT"),
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
)
# By the module whose presence shows that the ranks will need them. Releases differ in which exist.
_LATE_IMPORTS = {
    "torch._dynamo": """
        torch._dynamo.repro.after_dynamo torch._inductor.compiler_bisector torch._subclasses.schema_check_mode
        torch.export._trace torch.profiler._cupti_monitor
    """,
    "torch.distributed.checkpoint": "torch.distributed.checkpoint._fsspec_filesystem",
    "accelerate": "torch.distributed.algorithms.ddp_comm_hooks",
    "deepspeed": """
        deepspeed.module_inject.auto_ep_config deepspeed.module_inject.auto_ep_layer
        deepspeed.runtime.quantization.config deepspeed.runtime.superoffload.superoffload_stage3
        deepspeed.runtime.zero.muon.muon_optimizer
    """,
}


class Report(NamedTuple):
    verdict: Literal["right", "fault", "error", "unsound"]
    """The last says that the unpatched library fails the healthy job on which the repro stands."""

    figure: str


def load_repro(fix_id: str) -> Check:
    library, _, fault = fix_id.partition(".")
    module = importlib.import_module(f"safe_modules.fixes.{SUBJECT_OF[fix_id]}.repro.{library}")
    return getattr(module, fault.replace("-", "_"))


def warm_up() -> None:
    """Do the work that the libraries put off until first use, and that every forked rank would therefore repeat."""
    for trigger, names in _LATE_IMPORTS.items():
        for name in names.split() if trigger in sys.modules else ():
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
    if deepspeed := sys.modules.get("deepspeed"):
        getattr(deepspeed.ops, "__compatible_ops__", None)  # Reading it runs the compiler, for seconds.
    if mappings := sys.modules.get("transformers.conversion_mapping"):
        mappings.get_checkpoint_conversion_mapping("llama")  # Compiles a thousand patterns, for all models at once.


def run_here(fix_id: str, patched: bool, device: str = "cpu") -> Report:
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):  # It starts ranks, and is none itself.
        os.environ.pop(name, None)
    try:
        safe_modules.patch_all(only=fix_id if patched else ())
        repro = load_repro(fix_id)
    except Exception as error:
        return _report_of(error)
    if (ground := ground_of(repro)) is None:
        return _run(repro, device)
    safe_modules.patch_all(only=(*ground.mended_by, *[fix_id] * patched))
    if not patched and (healthy := _run(ground.check, device)).verdict != "right":
        where = "CPU ranks" if device == "cpu" else device
        return Report("unsound", f"unpatched {ground.strategy} cannot train a healthy job on {where}: {healthy.figure}")
    verdict, figure = _run(repro, device)
    for each in (
        entry.id for entry in safe_modules.status() if entry.id in ground.mended_by and entry.state == "active"
    ):
        figure += f" (with {each}, without which {ground.strategy} is wrong on CPU ranks even in a healthy job)"
    return Report(verdict, figure)


def ground_of(repro: Check) -> Ground | None:
    return vars(repro).get("ground")


def _run(check: Check, device: str) -> Report:
    try:
        right, figure = check(device)
    except Exception as error:
        return _report_of(error)
    return Report("right" if right else "fault", figure)


def _report_of(error: Exception) -> Report:
    traceback.print_exception(error)
    return Report("error", f"{type(error).__name__}: {error}".splitlines()[0])


def run_forked(fix_id: str, patched: bool, device: str = "cpu") -> Report:
    try:
        return run_ranks(run_here, 1, fix_id, patched, device, backend=None, timeout=TIMEOUT_SECONDS)[0]
    except RankFailure as failure:
        return Report("error", failure.errors[0])


def run_apart(jobs: Sequence[tuple[str, bool]], device: str = "cpu") -> Iterator[Report]:
    """Run each `(fix_id, patched)` in a fork of one new process, which makes the imports once for all."""
    # A job's own launch settings would configure accelerate behind the repro's back.
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_JOB_SETTINGS)}
    variables |= {"DS_ACCELERATOR": device, "OMP_NUM_THREADS": "1"}
    if variables.get("PYTHONPATH"):
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, variables["PYTHONPATH"].split(os.pathsep)))
    if device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    with (
        tempfile.TemporaryDirectory(prefix="safe-modules-repro-") as folder,
        Path(folder, "log").open("wb") as log,
        subprocess.Popen(
            [sys.executable, "-c", f"import {__name__}; {__name__}._serve()", json.dumps([jobs, device])],
            env=variables,
            cwd=folder,  # A script named accelerate.py in the user's folder would be imported in its place.
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
        ) as server,
    ):
        for _ in jobs:
            if line := server.stdout.readline():  # type: ignore[union-attr]
                yield Report(*json.loads(line))
            else:
                server.wait()
                last_line = Path(log.name).read_text(errors="replace").strip().rpartition("\n")[2]
                yield Report("error", f"exit code {server.returncode}: {last_line}")


def _serve() -> None:
    jobs, device = json.loads(sys.argv[1])
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The libraries print too.
    if device != "cpu":  # An import may start CUDA, which does not survive a fork.
        for fix_id, patched in jobs:
            print(json.dumps(run_here(fix_id, patched, device)), file=results, flush=True)
        return
    for fix_id, _ in jobs:
        with contextlib.suppress(Exception):  # A repro that cannot be imported says so when it runs.
            load_repro(fix_id)
    with contextlib.suppress(Exception):  # It only saves time, and knows only the releases that we have tried.
        warm_up()
    gc.freeze()  # A collection in a fork writes to every object that it inherited, and so copies the heap.
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork"), _end_with_the_server) as pool:
        for report in pool.map(run_forked, *zip(*jobs, strict=True)):
            print(json.dumps(report), file=results, flush=True)


def _end_with_the_server() -> None:
    """A worker that outlived it would hold the results' pipe open, and the caller would wait for good."""

    def watch(server: Any) -> None:
        server.join()
        os._exit(1)

    threading.Thread(target=watch, args=(multiprocessing.parent_process(),), daemon=True).start()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m safe_modules.repro")
    parser.add_argument("id", choices=[entry.id for entry in safe_modules.status()])
    parser.add_argument("--patched", action="store_true", help="turn this fix on first")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    verdict, figure = run_here(arguments.id, arguments.patched, arguments.device)
    print(f"{verdict}: {figure}")
    return int(verdict != "right")


if __name__ == "__main__":
    raise SystemExit(main())
