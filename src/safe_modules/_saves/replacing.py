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
    parent = os.path.dirname(target) or os.curdir
    scratch = disk.scratch_name(parent)
    # torch names the archive after the file's stem. The suffix goes, since scripts glob for it.
    name = os.path.basename(path)
    temporary = os.path.join(scratch, f"{name.rpartition('.')[0] if '.' in name else name}.~")
    has_old_file = os.path.isfile(target)
    try:
        if not _is_alike(path, temporary) or not _prepare(target, scratch, reporter, despite_links):
            return write(path)
        with no_way_back():
            try:
                result = write(temporary)
            except (OSError, RuntimeError) as error:
                if has_old_file and (disk.is_full(error) or _FAILED_WRITE.search(str(error))):
                    _add_advice(error, path, switch)
                raise
            _move(temporary, target, reporter)
        return result
    except _NoRoom as full:
        with no_way_back():
            if has_old_file:
                raise _add_advice(full.error, path, switch) from None
            return write(path)
    finally:
        try:
            os.rmdir(scratch)
        except OSError:
            shutil.rmtree(scratch, ignore_errors=True)


class _NoRoom(Exception):
    def __init__(self, error: OSError) -> None:
        self.error = error


def _is_alike(path: str, temporary: str) -> bool:
    """Whether torch gives both the same bytes and the same errors. It opens paths that are not ASCII in another way."""
    name = os.path.basename(path)
    is_plain = name.rfind(".") != 0 and name not in ("", os.pardir) and "\\" not in name and "\0" not in path
    is_a_descriptor = path.startswith(("/dev/fd/", "/dev/std", "/proc/"))
    fits = len(os.fsencode(os.path.basename(temporary))) <= 255
    return os.name == "posix" and is_plain and fits and not is_a_descriptor and path.isascii() == temporary.isascii()


def _prepare(target: str, scratch: str, reporter: Reporter, despite_links: bool) -> bool:
    """Make the scratch folder. `False` if the file has to be written in place."""
    parent = os.path.dirname(scratch)
    try:
        try:
            old = os.lstat(target)
        except FileNotFoundError:
            old = None
        if old is not None and not (stat.S_ISREG(old.st_mode) and os.access(target, os.W_OK)):
            return False
        # An empty file is a place that someone has reserved, as `mkstemp` does, and may be holding open.
        if old is not None and not despite_links and (old.st_nlink > 1 or not old.st_size or _is_open_here(old)):
            return False
        os.mkdir(scratch, 0o700)
        new = os.stat(scratch)
        if new.st_dev not in _can_rename:
            _can_rename[new.st_dev] = _try_a_rename(scratch)
        if not _can_rename[new.st_dev]:
            disk.tell_limit(reporter, parent, "rename files")
            return False
    except OSError as error:
        if disk.is_full(error):
            raise _NoRoom(error) from None
        return False  # The library will name the trouble, if it has any.
    if despite_links:
        return True
    _sweep_once(os.path.abspath(parent))
    return old is None or (old.st_uid, old.st_gid) == (new.st_uid, new.st_gid)


@functools.lru_cache(maxsize=1024)
def _sweep_once(folder: str) -> None:
    disk.sweep(folder)


def _is_open_here(file: os.stat_result) -> bool:
    """Whoever holds the file open would go on reading the old one."""
    for descriptor in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(int(descriptor)), file):
                return True
    return False


def _try_a_rename(scratch: str) -> bool:
    first, second = os.path.join(scratch, "a"), os.path.join(scratch, "b")
    open(first, "wb").close()
    try:
        os.replace(first, second)
    except OSError:
        return False
    return True


def _move(temporary: str, target: str, reporter: Reporter) -> None:
    with contextlib.suppress(OSError):  # There may be no old file, and a bucket has no modes.
        written = os.stat(temporary)
        shutil.copystat(target, temporary)
        os.utime(temporary, ns=(written.st_atime_ns, written.st_mtime_ns))
    disk.sync([temporary])
    try:
        os.replace(temporary, target)
    except OSError as error:  # Such as for a single file that is mounted into a container.
        if disk.is_full(error):
            raise
        disk.tell_limit(reporter, os.path.dirname(target) or os.curdir, f"replace {os.path.basename(target)}")
        shutil.copyfile(temporary, target)
    disk.sync([os.path.dirname(target) or os.curdir])


def _add_advice(error: Exception, path: str, switch: str) -> Exception:
    advice = (
        f". safe_modules: the disk seems to be full. The old {path} is intact. A save needs room for it and for the "
        f"new one: free some, or set SAFE_MODULES_DISABLE={switch} to write over the old file"
    )
    if isinstance(error, OSError) and error.strerror:
        error.strerror += advice
    else:
        error.args = (f"{error}{advice}",)
    return error
