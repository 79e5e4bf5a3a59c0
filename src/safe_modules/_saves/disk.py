"""The few file operations that saves are built from. They work on a mounted bucket too, as far as it lets them."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import os
import shutil
import socket
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from safe_modules._runtime import job
from safe_modules._runtime.events import Reporter, no_way_back

OUR_PREFIX = "safe_modules_"
SYNC_VARIABLE = "SAFE_MODULES_FSYNC"

_SCRATCH = f".{OUR_PREFIX}new-"
_SECONDS_UNTIL_ABANDONED = 3600
_ENTRIES_SWEPT = 10_000
_limited_devices: set[int] = set()


def is_on(variable: str) -> bool:
    with no_way_back():  # A value that means neither is the user's to correct.
        return job.is_on(variable)


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def sync(paths: Iterable[str | Path]) -> None:
    """Only on request, as it makes a save as slow as the disk. A killed process loses nothing without it."""
    for path in paths if is_on(SYNC_VARIABLE) else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def fresh_stat(path: Path) -> os.stat_result:
    """NFS answers `stat()` from a cache, but asks the server when a file is opened."""
    with open(path, "rb", buffering=0) as file:
        return os.fstat(file.fileno())


def write_anew(path: Path, content: bytes) -> None:
    """Needs no rename, and leaves alone a link to the old file. A kill can leave it missing or empty."""
    with contextlib.suppress(OSError):
        path.unlink()
    try:
        path.write_bytes(content)
    except OSError:
        with contextlib.suppress(OSError):
            path.unlink()
        raise
    sync([path, path.parent])


def scratch_suffix() -> str:
    """Makes a name that nobody else uses. It has one dot, and tells `sweep` which process made it."""
    return f"{_SCRATCH}{_machine(os.getpid())}-{os.getpid()}-{os.urandom(4).hex()}"


def scratch_name(parent: str | Path) -> str:
    return os.path.join(parent, scratch_suffix())


@functools.cache
def _machine(process: int) -> str:
    """The same for processes that can see each other's ids. Containers may share a host name and nothing else."""
    namespace = f"/proc/{process}/ns/pid"
    identity = socket.gethostname(), os.path.exists(namespace) and os.stat(namespace).st_ino
    return f"{zlib.crc32(repr(identity).encode()):08x}"


def sweep(parent: str | Path) -> None:
    """Remove the scratch files and folders that killed processes have left."""
    with contextlib.suppress(OSError), os.scandir(parent) as entries:
        for entry in itertools.islice(entries, _ENTRIES_SWEPT):
            if _SCRATCH in entry.name and _is_abandoned(entry):
                shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else Path(entry).unlink(missing_ok=True)


def _is_abandoned(scratch: os.DirEntry[str]) -> bool:
    try:
        machine, process, _ = scratch.name.rpartition(_SCRATCH)[2].split("-")
        if machine == _machine(os.getpid()) and os.name == "posix":
            os.kill(int(process), 0)
        return time.time() - scratch.stat().st_mtime > _SECONDS_UNTIL_ABANDONED
    except ProcessLookupError:
        return True
    except (OSError, ValueError, OverflowError):
        return False


def discard(folder: Path) -> None:
    """Moves it first, so that nobody finds it half deleted: two levels down, where Trainer looks for no adapters."""
    if folder.is_dir():
        os.mkdir(trash := scratch_name(folder.parent))
        with contextlib.suppress(FileNotFoundError):
            folder.rename(f"{trash}/old")
        shutil.rmtree(trash, ignore_errors=True)


def tell_limit(reporter: Reporter, folder: str | Path, lacking: str) -> None:
    """One line for each disk, whichever fix meets it first."""
    if (device := os.stat(folder).st_dev) not in _limited_devices:
        _limited_devices.add(device)
        reporter.tell(
            f"the disk that holds {folder} cannot {lacking}, so saves write in place, as they do unpatched. A kill "
            "during a save over an earlier one can lose both: give each save a new name."
        )


def is_ours(name: str) -> bool:
    return name.startswith((OUR_PREFIX, f".{OUR_PREFIX}")) or _SCRATCH in name


def walk(folder: Path, enter: Callable[[str], bool] = lambda name: True) -> Iterator[str]:
    """The relative names of the files, through links, without our own. `enter` chooses among the top subfolders."""
    pending, seen = [""], {os.path.realpath(folder)}
    while pending:
        prefix = pending.pop()
        with os.scandir(folder / prefix) as entries:
            for entry in (entry for entry in entries if not is_ours(entry.name)):
                if not os.path.isdir(entry):
                    yield prefix + entry.name
                elif (prefix or enter(entry.name)) and (real := os.path.realpath(entry)) not in seen:
                    seen.add(real)
                    pending.append(f"{prefix}{entry.name}/")
