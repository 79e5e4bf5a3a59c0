"""`safe-modules run`."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from pathlib import Path

from safe_modules.cli import UsageError, select

BOOTSTRAP = Path(__file__).absolute().with_name("bootstrap")


def main(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command or not command[0]:
        raise UsageError("give a command, as in: safe-modules run -- torchrun train.py")
    environment = dict(os.environ)
    disabled = select(environment.get("SAFE_MODULES_DISABLE", ""), "SAFE_MODULES_DISABLE")
    # DeepSpeed's launcher forwards PYTHON* to other nodes, but not our own variables.
    environment = {name: value for name, value in environment.items() if not name.startswith("PYTHON_SAFE_MODULES_")}
    ours = {name: value.strip() for name, value in environment.items() if name.startswith("SAFE_MODULES_")}
    ours["SAFE_MODULES_DISABLE"] = ",".join(sorted(disabled))
    environment.update({f"PYTHON_{name}": value for name, value in ours.items() if value})
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(BOOTSTRAP), environment.get("PYTHONPATH")]))

    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)  # The command takes over this process, its signals and exit code.
    except OSError as error:
        print(f"safe-modules run: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
