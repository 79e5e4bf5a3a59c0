"""The few file operations that saves are built from. They work on a mounted bucket too, as far as it lets them."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import math
import os
import re
import shutil
import socket
import stat
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from safe_modules._runtime import job, signals
from safe_modules._runtime.events import Reporter, no_way_back

OUR_PREFIX = "safe_modules_"
SYNC_VARIABLE = "SAFE_MODULES_FSYNC"

_SCRATCH = f".{OUR_PREFIX}new-"
_SECONDS_UNTIL_ABANDONED = 3600
_ENTRIES_SWEPT = 10_000
_GROWTH, _SPARE_BYTES = 1.02, 1 << 16
# torch's writer is in C++ and safetensors' in Rust. They report a write that failed in these words.
_FAILED_WRITE = re.compile(r"unexpected pos|file write failed|iostream error|No space left|File too large|quota")
_limited_devices: set[int] = set()


def is_on(variable: str) -> bool:
    with no_way_back():  # A value that means neither is the user's to correct.
        return job.is_on(variable)


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def may_be_full(error: BaseException) -> bool:
    """For an error of a library's writer."""
    return is_full(error) or (not isinstance(error, OSError) and _FAILED_WRITE.search(str(error)) is not None)


def sync(paths: Iterable[str | Path]) -> None:
    """Only on request, as it makes a save as slow as the disk. A killed process loses nothing without it."""
    for path in paths if is_on(SYNC_VARIABLE) else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def status_of(path: str | os.PathLike[str], *, of_a_link: bool = False) -> os.stat_result | None:
    """The tests in `os.path` would take a signal handler's error for a missing file."""
    try:
        return os.lstat(path) if of_a_link else os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        signals.pass_on(error)
        return None


def exists(path: str | os.PathLike[str]) -> bool:
    return status_of(path) is not None


def is_folder(path: str | os.PathLike[str]) -> bool:
    return (status := status_of(path)) is not None and stat.S_ISDIR(status.st_mode)


def is_link(path: str | os.PathLike[str]) -> bool:
    return (status := status_of(path, of_a_link=True)) is not None and stat.S_ISLNK(status.st_mode)


def size_of(path: str | os.PathLike[str]) -> int:
    """0 for anything but a file."""
    return status.st_size if (status := status_of(path)) is not None and stat.S_ISREG(status.st_mode) else 0


def remove_tree(folder: str | os.PathLike[str]) -> None:
    """As far as the disk lets us."""
    try:
        os.rmdir(folder)  # After most writes it is empty.
    except OSError as error:
        signals.pass_on(error)
        shutil.rmtree(folder, onerror=lambda function, path, raised: signals.pass_on(raised[1]))


def free_space(folder: str | Path) -> float:
    """In bytes. It is infinite on a disk that does not say, and a quota may not show."""
    with signals.ignoring(OSError):
        usage = shutil.disk_usage(folder)
        return usage.free if usage.total else math.inf
    return math.inf


def lacks_room(folder: str | Path, size: int) -> bool:
    """For another checkpoint of about this size."""
    return size > 0 and free_space(folder) < size * _GROWTH + _SPARE_BYTES


def tell_of_no_room(reporter: Reporter, folder: str | Path) -> None:
    reporter.warn(
        f"the disk that holds {folder} has no room for a second version, so the old one makes way first, as it does "
        "unpatched. A kill during such a save loses both. Free some space to prevent that.",
        topic="no room",
    )


def with_advice(error: BaseException, old: str | Path, switch: str) -> BaseException:
    """For a disk whose free space did not show that it would fill. `switch` is the fix that has kept `old`."""
    advice = (
        f". safe_modules: the disk or its quota seems to be full. The old {old} is intact. A save needs room for it "
        f"and for the new one: free some, or set SAFE_MODULES_DISABLE={switch} to write over the old one"
    )
    if "safe_modules: the disk" in str(error):
        return error
    if isinstance(error, OSError) and error.strerror:
        error.strerror += advice
    else:
        error.args = (f"{error}{advice}",)
    return error


def fresh_stat(path: Path) -> os.stat_result:
    """NFS answers `stat()` from a cache, but asks the server when a file is opened."""
    with open(path, "rb", buffering=0) as file:
        return os.fstat(file.fileno())


def write_anew(path: Path, content: bytes) -> None:
    """Needs no rename, and leaves alone a link to the old file. A kill can leave it missing or empty."""
    with signals.ignoring(OSError):
        path.unlink()
    try:
        path.write_bytes(content)
    except OSError:
        with signals.ignoring(OSError):
            path.unlink()
        raise
    sync([path, path.parent])


def scratch_name(parent: str | Path) -> str:
    """A hidden name that nobody else uses. It tells `sweep` which process made it."""
    return os.path.join(parent, f"{_SCRATCH}{_machine(os.getpid())}-{os.getpid()}-{os.urandom(4).hex()}")


def make_scratch_folder(path: str) -> None:
    """Nobody else needs it, but if root is killed in a user's folder, that user has to be able to delete it."""
    os.mkdir(path)
    if os.name == "posix" and os.geteuid() == 0:
        with signals.ignoring(OSError):
            if owner := os.stat(os.path.dirname(path) or os.curdir).st_uid:
                os.chown(path, owner, -1)
                if not os.access(path, os.W_OK | os.X_OK):  # A container may have taken that right from root.
                    os.chown(path, 0, -1)


@functools.cache
def _machine(process: int) -> str:
    """The same for processes that can see each other's ids. Containers may share a host name and nothing else."""
    namespace = f"/proc/{process}/ns/pid"
    identity = socket.gethostname(), exists(namespace) and os.stat(namespace).st_ino
    return f"{zlib.crc32(repr(identity).encode()):08x}"


def sweep(parent: str | Path) -> None:
    """Remove the scratch files and folders that killed processes have left."""
    with signals.ignoring(OSError), os.scandir(parent) as entries:
        for entry in itertools.islice(entries, _ENTRIES_SWEPT):
            if _SCRATCH in entry.name and _is_abandoned(entry):
                remove_tree(entry) if entry.is_dir() else Path(entry).unlink(missing_ok=True)


def _is_abandoned(scratch: os.DirEntry[str]) -> bool:
    try:
        machine, process, _ = scratch.name.rpartition(_SCRATCH)[2].split("-")
        if machine == _machine(os.getpid()) and os.name == "posix":
            os.kill(int(process), 0)
        parts = [Path(scratch), *(Path(scratch).iterdir() if scratch.is_dir() else ())]
        return time.time() - max(part.lstat().st_mtime for part in parts) > _SECONDS_UNTIL_ABANDONED
    except ProcessLookupError:
        return True
    except (OSError, ValueError, OverflowError) as error:
        signals.pass_on(error)
        return False


def discard(folder: Path) -> None:
    """Moves it first, so that nobody finds it half deleted: two levels down, where Trainer looks for no adapters."""
    if folder.is_dir():
        make_scratch_folder(trash := scratch_name(folder.parent))
        with contextlib.suppress(FileNotFoundError):
            folder.rename(f"{trash}/old")
        remove_tree(trash)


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
                if not is_folder(entry):
                    yield prefix + entry.name
                elif (prefix or enter(entry.name)) and (real := os.path.realpath(entry)) not in seen:
                    seen.add(real)
                    pending.append(f"{prefix}{entry.name}/")
