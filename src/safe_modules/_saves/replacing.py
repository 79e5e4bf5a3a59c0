"""Has a writer replace its file in one step, wherever that gives what writing in place would."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import stat
from collections.abc import Callable
from typing import TypeVar

from safe_modules._runtime.events import Reporter, no_way_back
from safe_modules._saves import disk

Result = TypeVar("Result")

# torch's writer is in C++, and reports a write that failed in these words.
_FAILED_WRITE = re.compile(r"unexpected pos|file write failed|iostream error|No space left|File too large|quota")
_can_rename: dict[int, bool] = {}  # By device.


def write_at_once(
    path: str, write: Callable[[str], Result], reporter: Reporter, switch: str, *, despite_links: bool = False
) -> Result:
    """Call `write` once: with a path of ours that then takes the place of `path`, or else with `path` itself.

    `switch` is the fix to turn off where the disk has no room for two versions.
    """
    target = os.path.realpath(path) if os.path.islink(path) else path
    # torch names the archive after the file's stem, and scripts that list the folder parse the stem too. The suffix
    # goes, since they glob for it.
    name = os.path.basename(path)
    stem = name.rpartition(".")[0] if "." in name else name
    temporary = os.path.join(os.path.dirname(target), stem + disk.scratch_suffix())
    has_old_file = os.path.isfile(target)
    try:
        is_replaced = _is_alike(path, temporary) and _prepare(target, temporary, reporter, despite_links)
    except OSError as error:
        if disk.is_full(error) and has_old_file:
            with no_way_back():
                raise _with_advice(error, path, switch) from None
        is_replaced = False  # The library will name the trouble, if it has any.
    if not is_replaced:
        return write(path)
    with no_way_back():
        try:
            result = write(temporary)
            is_moved = _rename(temporary, target)
        except BaseException as error:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            is_full = disk.is_full(error) or (isinstance(error, RuntimeError) and _FAILED_WRITE.search(str(error)))
            if has_old_file and is_full:
                _with_advice(error, path, switch)
            raise
        if not is_moved:  # Such as for a single file that is mounted into a container.
            disk.tell_limit(reporter, os.path.dirname(target) or os.curdir, f"replace {name}")
            shutil.copyfile(temporary, target)
            os.unlink(temporary)
    return result


def _is_alike(path: str, temporary: str) -> bool:
    """Whether torch gives both the same bytes and the same errors. It opens paths that are not ASCII in another way."""
    name = os.path.basename(path)
    is_plain = name.rfind(".") != 0 and name not in ("", os.pardir) and "\\" not in name and "\0" not in path
    is_a_descriptor = path.startswith(("/dev/fd/", "/dev/std", "/proc/"))
    fits = len(os.fsencode(os.path.basename(temporary))) <= 255
    return os.name == "posix" and is_plain and fits and not is_a_descriptor and path.isascii() == temporary.isascii()


def _prepare(target: str, temporary: str, reporter: Reporter, despite_links: bool) -> bool:
    """`False` if the file has to be written in place."""
    parent = os.path.dirname(target) or os.curdir
    try:
        old = os.lstat(target)
    except FileNotFoundError:
        old = None
    if old is not None and not (stat.S_ISREG(old.st_mode) and os.access(target, os.W_OK)):
        return False
    # An empty file is a place that someone has reserved, as `mkstemp` does, and may be holding open.
    if old is not None and not despite_links and (old.st_nlink > 1 or not old.st_size or _is_open_here(old)):
        return False
    if not os.access(parent, os.W_OK):
        return False
    if (device := os.stat(parent).st_dev) not in _can_rename:
        _can_rename[device] = _try_a_rename(parent)
    if not _can_rename[device]:
        disk.tell_limit(reporter, parent, "rename files")
        return False
    if not despite_links:
        _sweep_once(os.path.abspath(parent))
    if old is None:
        return True
    os.close(os.open(temporary, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))  # The old file may be private.
    new = os.stat(temporary)
    if despite_links or (old.st_uid, old.st_gid) == (new.st_uid, new.st_gid):
        return True
    os.unlink(temporary)
    return False


@functools.lru_cache(maxsize=1024)
def _sweep_once(folder: str) -> None:
    disk.sweep(folder)


def _is_open_here(file: os.stat_result) -> bool:
    """Whoever holds the file open would go on reading the old one."""
    for descriptor in os.listdir("/dev/fd"):
        try:
            status = os.fstat(int(descriptor))
        except OSError:
            continue
        if status.st_ino == file.st_ino and status.st_dev == file.st_dev:
            return True
    return False


def _try_a_rename(parent: str) -> bool:
    first, second = disk.scratch_name(parent), disk.scratch_name(parent)
    open(first, "wb").close()
    try:
        os.replace(first, second)
    except OSError:
        second = first
    with contextlib.suppress(OSError):
        os.unlink(second)
    return second != first


def _rename(temporary: str, target: str) -> bool:
    with contextlib.suppress(OSError):  # There may be no old file, and a bucket has no modes.
        written = os.stat(temporary)
        shutil.copystat(target, temporary)
        os.utime(temporary, ns=(written.st_atime_ns, written.st_mtime_ns))
    disk.sync([temporary])
    try:
        os.replace(temporary, target)
    except OSError as error:
        if disk.is_full(error) or isinstance(error, FileNotFoundError):
            raise
        return False
    disk.sync([os.path.dirname(target) or os.curdir])
    return True


def _with_advice(error: BaseException, path: str, switch: str) -> BaseException:
    advice = (
        f". safe_modules: the disk seems to be full. The old {path} is intact. A save needs room for it and for the "
        f"new one: free some, or set SAFE_MODULES_DISABLE={switch} to write over the old file"
    )
    if isinstance(error, OSError) and error.strerror:
        error.strerror += advice
    else:
        error.args = (f"{error}{advice}",)
    return error
