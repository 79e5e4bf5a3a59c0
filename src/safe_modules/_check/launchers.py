"""Keeps the command from starting processes elsewhere, where they would be neither observed nor kept from real files.

A launch script or a hostfile can name a launcher at any depth. So each one that is installed gets a stand-in, which
notes that it was called, and fails. One that we do not know may still hand our environment to a Python process outside
the overlay, which then exits as it starts.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from safe_modules._check.records import OUTSIDE, REFUSED

_SHELLS = "ssh rsh pdsh clush pssh parallel-ssh"
_SCHEDULERS = "srun sbatch salloc qsub qrsh pbsdsh bsub blaunch jsrun lrun aprun flux condor_submit"
_DAEMONS = "docker podman nerdctl kubectl systemd-run"
_REMOTE_PROGRAMS = f"{_SHELLS} {_SCHEDULERS} {_DAEMONS}".split()
_USUAL_FOLDERS = ("/usr/local/bin", "/usr/bin", "/bin")
_MANY_MACHINES = re.compile(r"--(nnodes|num[-_]nodes|num[-_]machines)[= ](?!1(:1)?( |$))\d\S*")
RECORD = "Run it with --record FOLDER on every node or task, and then use --judge FOLDER"


def why_out_of_reach(command: Sequence[str], is_a_part: bool) -> str:
    """What shows in the command itself."""
    if (program := os.path.basename(command[0])) in _REMOTE_PROGRAMS:
        return (
            f"{program} starts the job out of reach. Put the check inside it: {program} ... safe-modules check -- ..., "
            "and with several nodes or tasks add --record FOLDER"
        )
    launchers_options = re.split(r"\.py(?: |$)", " ".join(command))[0]  # Later ones are the script's.
    if not is_a_part and (found := _MANY_MACHINES.search(launchers_options)):
        return f"a whole check is for one machine, and the command has {found[0]}. {RECORD}"
    return ""


def stand_ins_in(run_folder: Path) -> Path:
    """The folder that comes first in the command's `PATH`."""
    return run_folder / "launchers"


def write_stand_ins(run_folder: Path) -> dict[Path, Path]:
    """Returns each real launcher's stand-in. One that is not installed gets none, since a script may ask for it."""
    stand_ins_in(run_folder).mkdir(exist_ok=True)
    found = {}
    for name in _REMOTE_PROGRAMS:
        for real in filter(os.path.isfile, (Path(folder, name) for folder in (*os.get_exec_path(), *_USUAL_FOLDERS))):
            stand_in = stand_ins_in(run_folder) / name
            stand_in.write_text(
                f"#!/bin/sh\necho {name} >> {shlex.quote(str(run_folder / REFUSED))}\n"
                f"echo 'safe-modules check: {name} is not run, as it could reach your real files' >&2\nexit 1\n"
            )
            stand_in.chmod(0o755)
            if real.resolve().name in _REMOTE_PROGRAMS:  # A link may lead to a program of many uses, such as busybox.
                found[real.resolve()] = stand_in
    return found


def mark_the_outside(run_folder: Path) -> dict[Path, Path]:
    """Returns a file that is not empty, and the empty one that is to take its place inside the overlay."""
    (run_folder / OUTSIDE).write_text("outside")
    (empty := run_folder / "inside").touch()
    return {run_folder / OUTSIDE: empty}


def what_was_refused(run_folder: Path) -> str:
    names = (run_folder / REFUSED).read_text().split() if (run_folder / REFUSED).exists() else []
    return ", ".join(dict.fromkeys(names))


def why_refused(names: str) -> str:
    return (
        f"was kept from running {names} out of reach, where your files are not protected. Check the command that one "
        "machine runs, with no hostfile"
    )
