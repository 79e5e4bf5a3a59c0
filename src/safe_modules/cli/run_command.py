"""`safe-modules run`."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
from pathlib import Path

import safe_modules
from safe_modules._runtime import job
from safe_modules.cli import UsageError, allowed, select
from safe_modules.cli.output import printable

BOOTSTRAP = Path(safe_modules.__file__).absolute().with_name("_bootstrap")


def main(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command or not command[0]:
        raise UsageError("give a command, as in: safe-modules run -- torchrun train.py")
    ours, on = _settings(arguments)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON_SAFE_MODULES_")}
    # DeepSpeed's launcher forwards PYTHON* to other nodes, but not our own variables.
    environment |= ours | {f"PYTHON_{name}": value for name, value in ours.items()}
    environment["PYTHON_SAFE_MODULES"] = "1"  # What `safe_modules_run.pth` looks for.
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(BOOTSTRAP), environment.get("PYTHONPATH")]))
    if (job.place().rank or 0) < job.FEW_RANKS:  # srun may start this once for each rank.
        with contextlib.suppress(OSError):  # Standard error may be closed, or on a full disk.
            os.write(2, os.fsencode(f"{_start_line(on, ours)}\n"))

    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)  # The command takes over this process, its signals and exit code.
    except OSError as error:
        print(f"safe-modules run: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def _settings(arguments: argparse.Namespace) -> tuple[dict[str, str], set[str]]:
    """Our variables, and the fixes that they leave on. The options can only narrow what the environment allows."""
    ours = {name: value.strip() for name, value in os.environ.items() if name.startswith("SAFE_MODULES_")}
    permitted, everything = allowed(), select("all", "")
    off = select(ours.get("SAFE_MODULES_DISABLE", ""), "SAFE_MODULES_DISABLE") | select(arguments.exclude, "--exclude")
    if arguments.only:
        if not (only := select(arguments.only, "--only")):
            raise UsageError("--only needs fix ids, libraries or a release; for no fix at all, use --exclude all")
        ours["SAFE_MODULES_ONLY"] = ",".join(arguments.only)
        off |= everything - permitted
        permitted &= only
    ours["SAFE_MODULES_DISABLE"] = ",".join(sorted(off))
    if "SAFE_MODULES_ONLY" in ours:  # A launcher may pass it through a shell, unquoted.
        ours["SAFE_MODULES_ONLY"] = ",".join(ours["SAFE_MODULES_ONLY"].replace(",", " ").split())
    try:
        ours["SAFE_MODULES_STRICT"] = "1" * (job.is_on("SAFE_MODULES_STRICT") or arguments.strict)
    except ValueError as error:
        raise UsageError(error) from None
    if arguments.report is not None and not arguments.report.strip():
        raise UsageError("--report needs a folder")
    if folder := arguments.report or ours.get("SAFE_MODULES_REPORT"):
        with contextlib.suppress(FileNotFoundError):  # The working directory is gone, so the ranks will warn.
            folder = os.path.abspath(os.path.expanduser(folder))
        ours["SAFE_MODULES_REPORT"] = folder
    return {name: value for name, value in ours.items() if value}, permitted - off


def _start_line(on: set[str], ours: dict[str, str]) -> str:
    parts = [f"safe-modules {safe_modules.__version__}: {len(on)} of {len(select('all', ''))} fixes on"]
    parts += ["strict"] * ("SAFE_MODULES_STRICT" in ours)
    parts += [f"report in {printable(ours[name])}" for name in ours.keys() & {"SAFE_MODULES_REPORT"}]
    return ", ".join(parts)
