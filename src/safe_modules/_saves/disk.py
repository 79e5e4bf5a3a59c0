"""The few file operations that saves are built from. They work on a mounted bucket too, as far as it lets them."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import shutil
import socket
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from safe_modules._runtime.events import Reporter, deliberate

OUR_PREFIX = "safe_modules_"
SYNC_VARIABLE = "SAFE_MODULES_FSYNC"

_SCRATCH = f".{OUR_PREFIX}new."
_SECONDS_UNTIL_ABANDONED = 3600
_ENTRIES_SWEPT = 10_000
_limited_devices: set[int] = set()


def is_on(variable: str) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise deliberate(ValueError(f"{variable} must be 1 or 0, not {os.environ[variable]!r}"))
    return value in ("1", "true", "yes", "on")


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


def scratch_name(parent: str | Path) -> str:
    """For a hidden folder that nobody else uses. It tells `sweep` which process made it."""
    return os.path.join(parent, f"{_SCRATCH}{_machine()}.{os.getpid()}.{os.urandom(4).hex()}")


def _machine() -> str:
    """The same for processes that can see each other's ids. Containers may share a host name and nothing else."""
    namespace = "/proc/self/ns/pid"
    identity = socket.gethostname(), os.path.exists(namespace) and os.stat(namespace).st_ino
    return f"{zlib.crc32(repr(identity).encode()):08x}"


def sweep(parent: str | Path, *, nobody_writes: bool = False) -> None:
    """Remove the scratch folders that killed processes have left."""
    with contextlib.suppress(OSError), os.scandir(parent) as entries:
        for entry in itertools.islice(entries, _ENTRIES_SWEPT):
            if entry.name.startswith(_SCRATCH) and (nobody_writes or _is_abandoned(entry)):
                shutil.rmtree(entry.path, ignore_errors=True)


def _is_abandoned(scratch: os.DirEntry[str]) -> bool:
    machine, _, rest = scratch.name.removeprefix(_SCRATCH).partition(".")
    try:
        if machine == _machine() and os.name == "posix":
            os.kill(int(rest.partition(".")[0]), 0)
        last_change = max(path.lstat().st_mtime for path in (Path(scratch), *Path(scratch).iterdir()))
    except ProcessLookupError:
        return True
    except (OSError, ValueError):
        return False
    return time.time() - last_change > _SECONDS_UNTIL_ABANDONED


def discard(folder: Path) -> None:
    """Renames it first, so that nobody finds it half deleted."""
    with contextlib.suppress(FileNotFoundError):
        if folder.is_dir():
            shutil.rmtree(folder.rename(scratch_name(folder.parent)), ignore_errors=True)


def tell_limit(reporter: Reporter, folder: str | Path, lacking: str) -> None:
    """One line for each disk, whichever fix meets it first."""
    if (device := os.stat(folder).st_dev) not in _limited_devices:
        _limited_devices.add(device)
        reporter.tell(
            f"the disk that holds {folder} cannot {lacking}, so saves write in place, as they do unpatched. A kill "
            "during a save over an earlier one can lose both: give each save a new name."
        )


def is_ours(name: str) -> bool:
    return name.startswith((OUR_PREFIX, f".{OUR_PREFIX}"))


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
