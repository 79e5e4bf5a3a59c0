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

from safe_modules._runtime import signals
from safe_modules._runtime.events import Reporter, no_way_back
from safe_modules.fixes.saves import _access, _disk, _folder_time

Result = TypeVar("Result")

# A script that writes under such a name renames the file itself, and knows what a kill may leave in its folder.
_SCRIPTS_OWN_SCRATCH = re.compile(r"(?i)(^|[._-])(tmp|temp|part|partial|incomplete|new|writing)(\d*$|[._-])|~$")
_can_rename: dict[int, bool] = {}  # By device.


def write_at_once(
    path: str,
    write: Callable[[str], Result],
    reporter: Reporter,
    switch: str,
    *,
    despite_links: bool = False,
    least_size: Callable[[], int] | None = None,
) -> Result:
    """Call `write` with a path of ours that then takes the place of `path`, or else with `path` itself.

    `switch` is the fix to turn off where a quota has no room for two versions. With `least_size`, which estimates the
    new file, a write that has filled the disk is made again in place, if it fits that way.
    """
    target = os.path.realpath(path) if _disk.is_link(path) else path
    # With `despite_links` the folder gets a manifest too.
    is_a_bare_overwrite = not despite_links and _disk.size_of(target)
    with _folder_time.kept(target) if is_a_bare_overwrite else contextlib.nullcontext():
        return _write(path, target, write, reporter, switch, despite_links, least_size)


def _write(
    path: str,
    target: str,
    write: Callable[[str], Result],
    reporter: Reporter,
    switch: str,
    despite_links: bool,
    least_size: Callable[[], int] | None,
) -> Result:
    parent, name = os.path.dirname(target) or os.curdir, os.path.basename(path)
    # In a hidden folder, since scripts glob for a name's start and suffix. torch names the archive after the stem.
    scratch = _disk.scratch_name(os.path.dirname(target))
    temporary = os.path.join(scratch, f"{name.rpartition('.')[0] if '.' in name else name}.unfinished")
    old_size = _disk.size_of(target)
    try:
        is_replaced = _is_alike(path, temporary) and _prepare(target, temporary, reporter, despite_links)
    except BaseException as error:
        _disk.remove_tree(scratch)
        if not isinstance(error, OSError) or signals.is_a_handlers(error):
            raise
        if _disk.is_full(error) and old_size:
            with no_way_back():
                raise _disk.with_advice(error, path, switch) from None
        is_replaced = False  # The library will name the trouble, if it has any.
    if not is_replaced:
        return write(path)
    with no_way_back():
        try:
            result = write(temporary)
            if not _rename(temporary, target):  # Such as for a single file that is mounted into a container.
                _disk.tell_limit(reporter, parent, f"replace {name}")
                shutil.copyfile(temporary, target)
            return result
        except Exception as error:
            if not (old_size and _disk.may_be_full(error)):
                raise
            if not (least_size and _fits_only_in_place(target, temporary, least_size)):
                _disk.with_advice(error, path, switch)
                raise
        finally:
            _disk.remove_tree(scratch)
    _disk.tell_of_no_room(reporter, parent)
    return write(path)


def _fits_only_in_place(target: str, temporary: str, least_size: Callable[[], int]) -> bool:
    """The file has grown, or other ranks have taken the room since we looked. A quota leaves the disk with room."""
    old, folder = os.stat(target), os.path.dirname(temporary)
    room = _disk.free_space(folder) + _disk.size_of(temporary) + old.st_size
    return old.st_nlink == 1 and _disk.lacks_room(folder, 1) and least_size() <= room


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
    if not os.access(parent, os.W_OK) or (old is None and _SCRIPTS_OWN_SCRATCH.search(os.path.basename(target))):
        return False
    if old is not None and old.st_nlink == 1 and _disk.lacks_room(parent, old.st_size):
        _disk.tell_of_no_room(reporter, parent)
        return False
    if (device := os.stat(parent).st_dev) not in _can_rename:
        _can_rename[device] = _try_a_rename(parent)
    if not _can_rename[device]:
        _disk.tell_limit(reporter, parent, "rename files")
        return False
    if not despite_links:
        _sweep_once(os.path.abspath(parent))
    _disk.make_scratch_folder(scratch := os.path.dirname(temporary))
    if old is None and os.access(scratch, os.W_OK | os.X_OK):
        return True
    if _access.create(temporary, _access.of(target)):
        return True
    _disk.remove_tree(scratch)
    return False


@functools.lru_cache(maxsize=1024)
def _sweep_once(folder: str) -> None:
    _disk.sweep(folder)


def _is_open_here(file: os.stat_result) -> bool:
    """Whoever holds the file open would go on reading the old one."""
    for descriptor in os.listdir("/dev/fd"):
        try:
            status = os.fstat(int(descriptor))
        except OSError as error:
            signals.pass_on(error)
            continue
        if status.st_ino == file.st_ino and status.st_dev == file.st_dev:
            return True
    return False


def _try_a_rename(parent: str) -> bool:
    first, second = _disk.scratch_name(parent), _disk.scratch_name(parent)
    open(first, "wb").close()
    try:
        os.replace(first, second)
    except OSError as error:
        signals.pass_on(error)
        second = first
    with signals.ignoring(OSError):
        os.unlink(second)
    return second != first


def _rename(temporary: str, target: str) -> bool:
    _access.pass_down(target, temporary)  # Again, as safetensors renames a file of its own over ours.
    _disk.sync([temporary])
    try:
        os.replace(temporary, target)
    except OSError as error:
        signals.pass_on(error)
        if _disk.is_full(error) or isinstance(error, FileNotFoundError):
            raise
        return False
    _disk.sync([os.path.dirname(target) or os.curdir])
    return True
