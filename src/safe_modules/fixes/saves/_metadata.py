"""Keeps what a write in place would leave as it was, and a rename would not. A mount may refuse any part of it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import stat
from collections.abc import Iterator

from safe_modules._runtime import signals
from safe_modules._runtime.events import no_way_back
from safe_modules.fixes.saves import _disk

_ACL = "system.posix_acl_access"
_MOST_NEIGHBOURS = 100
_attempt = functools.partial(signals.ignoring, OSError)


def pass_down(old: str, new: str) -> None:
    """All but the times."""
    before, written = _disk.status_of(old), _disk.status_of(new)
    if before is None or written is None:
        return
    if before.st_gid != written.st_gid:
        with _attempt():
            os.chown(new, -1, before.st_gid)
    mode = stat.S_IMODE(before.st_mode)
    if hasattr(os, "listxattr") and _ACL in _copy_attributes(old, new):
        mode &= ~stat.S_IRWXG  # These bits were the list's mask, and would now let the whole group in.
    with _attempt():
        os.chmod(new, mode)
    if before.st_uid != written.st_uid:
        with _attempt():
            os.chown(new, before.st_uid, -1)


def _copy_attributes(old: str, new: str) -> set[str]:
    """Returns the names that were refused. `shutil.copystat` would not say, and would also set the old times."""
    with _attempt():
        os.removexattr(new, _ACL)  # The folder's default, which may let in more people than the old file did.
    left: set[str] = set()
    with _attempt():
        left.update(os.listxattr(old))
    for name in sorted(left):
        with _attempt():
            os.setxattr(new, name, os.getxattr(old, name))
            left.remove(name)
    return left


@contextlib.contextmanager
def keeping_the_folders_time(file: str) -> Iterator[None]:
    """Scripts resume from the folder with the latest time, which a write over one of its files does not advance.

    Another rank or a signal handler may add a file at any moment, and then the new time is right.
    """
    folder = os.path.dirname(file) or os.curdir
    neighbours, before = _neighbours(file), _disk.status_of(folder)
    try:
        yield
    finally:
        with no_way_back(), signals.ignoring(OSError):
            if (
                before is not None
                and neighbours is not None
                and os.stat(folder).st_mtime_ns != before.st_mtime_ns  # Setting it would advance the `ctime`.
                and _neighbours(file) == neighbours
            ):
                os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
                if _neighbours(file) != neighbours:
                    os.utime(folder)


def _neighbours(file: str) -> dict[str, int] | None:
    """With their inodes, so that a rename over one shows. `None` if there are too many to list in each save."""
    folder, name = os.path.split(file)
    with signals.ignoring(OSError), os.scandir(folder or os.curdir) as entries:
        found = {entry.name: entry.inode() for entry in itertools.islice(entries, _MOST_NEIGHBOURS + 1)}
        if len(found) <= _MOST_NEIGHBOURS:
            return {each: inode for each, inode in found.items() if each != name and not _disk.is_ours(each)}
    return None
