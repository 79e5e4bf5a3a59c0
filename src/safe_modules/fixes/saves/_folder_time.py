"""Keeps a folder's modification time, which a rename advances and a write in place does not."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator

from safe_modules._runtime import signals
from safe_modules._runtime.events import no_way_back
from safe_modules.fixes.saves import _disk

_MOST_NEIGHBOURS = 100


@contextlib.contextmanager
def kept(file: str) -> Iterator[None]:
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
