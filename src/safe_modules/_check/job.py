"""Starts the user's command, as often as the check needs, and owns every file and process that comes of it."""

from __future__ import annotations

import contextlib
import getpass
import itertools
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from safe_modules._check import launchers, reaper
from safe_modules._check.records import FOLDER_VARIABLE

PACKAGE = Path(__file__).absolute().parent.parent

TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
    "CLEARML_OFFLINE_MODE": "1",
    "NEPTUNE_MODE": "debug",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


class CannotCheck(Exception):
    """Its message is for the user."""


class CannotIsolate(CannotCheck):
    pass


class Job:
    def __init__(self, *, is_in_place: bool, recording: Path | None = None) -> None:
        """With a folder for a `recording`, the command is one node's or one task's part of the job."""
        self.is_in_place, self.recording = is_in_place, recording
        self._numbers = itertools.count(1)

    def __enter__(self) -> Job:
        # An overlay cannot keep its writes on another overlay, which is what a container's /tmp is.
        for parent in (None, "/dev/shm"):
            with contextlib.ExitStack() as stack:
                try:
                    made = stack.enter_context(tempfile.TemporaryDirectory(prefix="safe-modules-check-", dir=parent))
                except OSError as error:
                    refusal = f"making a temporary folder: {error.strerror}"
                    continue
                self.folder = Path(made).resolve()
                if not (refusal := "" if self.is_in_place else self._why_not_isolated()):
                    self._cleanup = stack.pop_all()
                    return self
        raise CannotIsolate(
            f"cannot keep the command's writes away from your files, since this machine or container allows no mount "
            f"({refusal}). Docker's defaults forbid it even to root, unless it is given --cap-add SYS_ADMIN"
        )

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def new_folder(self, kind: str) -> Path:
        (folder := self.folder / f"{kind}-{next(self._numbers)}").mkdir()
        return folder

    def discard(self, folder: Path) -> None:
        """Early, to spare the disk. What a user cannot delete without a `chmod` goes at the end."""
        shutil.rmtree(folder, ignore_errors=True)

    def environment(self, run_folder: Path, *, is_patched: bool) -> dict[str, str]:
        """`_bootstrap/sitecustomize.py` does the rest, in each Python process."""
        ours = {
            FOLDER_VARIABLE: str(run_folder),
            "PYTHON_SAFE_MODULES": "1" if is_patched else os.environ.get("PYTHON_SAFE_MODULES", "observe"),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(PACKAGE / "_bootstrap"), os.environ.get("PYTHONPATH")])),
            "PATH": os.pathsep.join([str(launchers.stand_ins_in(run_folder)), *os.get_exec_path()]),
            "PYTHONUNBUFFERED": "1",  # A killed rank would lose the end of its output.
            "TORCH_FR_BUFFER_SIZE": "256",
            "TORCH_NCCL_TRACE_BUFFER_SIZE": "256",  # Its name in torch 2.7.
            "SAFE_MODULES_REPORT": "",
            "MLFLOW_TRACKING_URI": f"sqlite:///{run_folder}/mlflow.db",  # Its own client has no switch.
        }
        if self.is_in_place:  # A killed launcher leaves its temporary files.
            (self.folder / "tmp").mkdir(exist_ok=True)
            ours |= {"TMPDIR": str(self.folder / "tmp"), "PYTHONDONTWRITEBYTECODE": "1"}
        return os.environ | TRACKERS_OFF | ours

    @contextlib.contextmanager
    def start(
        self, command: Sequence[str], environment: dict[str, str], run_folder: Path, layers: Path
    ) -> Iterator[subprocess.Popen[bytes]]:
        """The command writes into `layers`, and its output goes to `log` in the run's folder."""
        stand_ins = launchers.write_stand_ins(run_folder)
        launch = reaper.Launch(list(command), environment, self._isolation(run_folder, layers, command, stand_ins))
        process = self._start_reaper(launch, run_folder)
        try:
            yield process
        finally:
            process.communicate()  # It closes the reaper's standard input, and waits.

    def _start_reaper(self, launch: reaper.Launch, run_folder: Path) -> subprocess.Popen[bytes]:
        (order := self.folder / "launch").write_bytes(pickle.dumps(launch))
        with (run_folder / "log").open("ab") as log:
            return subprocess.Popen(
                [*python_calling(sys.executable, "reaper"), order],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the supervisor alone.
            )

    def _isolation(
        self, run_folder: Path, layers: Path, command: Sequence[str], stand_ins: dict[Path, Path]
    ) -> dict[str, Any] | None:
        if self.is_in_place:
            return None
        named = (Path(word.rpartition("=")[2]) for word in (*command, os.path.expanduser("~")))
        favoured = [next(filter(os.path.isdir, (path, *path.parents))).resolve() for path in named]
        return {
            "layers": layers,
            "scratch": self.new_folder("mounts"),
            "caches": dict.fromkeys(_caches(), self.folder / "caches"),
            "real": self.recording if self.recording and run_folder.parent == self.recording else run_folder,
            "favoured": favoured,
            "replaced": stand_ins | launchers.mark_the_outside(run_folder),
            "shares_memory": self.recording is not None,
        }

    def _why_not_isolated(self) -> str:
        with self.start([], {}, folder := self.new_folder("run"), self.new_folder("layers")) as process:
            return (folder / "log").read_text(errors="replace").strip() or "no reason given" if process.wait() else ""


def python_calling(python: str, module: str) -> list[str]:
    """A command that calls `main` of one of our modules. Neither the working folder nor `run` gets in its way."""
    program = (
        "import importlib, sys; sys.path.insert(0, sys.argv.pop(1)); import safe_modules; "  # This copy, and no other.
        "sys.path.append(sys.path.pop(0)); importlib.import_module(sys.argv.pop(1)).main()"
    )
    return [python, "-I", "-B", "-c", program, str(PACKAGE.parent), f"safe_modules._check.{module}"]


def _caches() -> list[Path]:
    """What one run has downloaded or compiled, the next need not."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    hub = Path(os.environ.get("HF_HOME") or home / "huggingface")
    defaults = {
        "HF_HUB_CACHE": hub / "hub",
        "HF_DATASETS_CACHE": hub / "datasets",
        "TORCH_EXTENSIONS_DIR": home / "torch_extensions",
    }
    with contextlib.suppress(KeyError, OSError):  # The user has no name.
        defaults["TORCHINDUCTOR_CACHE_DIR"] = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
    return [Path(os.environ.get(variable) or default).resolve() for variable, default in defaults.items()]
