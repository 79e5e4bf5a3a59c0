"""Lets an ordinary user's job change the files of a team's group, or of a colleague, inside the overlay.

A user namespace maps only the user and the primary group, and an overlay refuses to change whatever has another owner
or group. So such folders are made in the top layer beforehand, and such files are copied there.
"""

from __future__ import annotations

import collections
import contextlib
import os
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path

MOST_ENTRIES, MOST_BYTES = 100_000, 4 * 10**9


def find(folders: Iterable[Path], scratch: Path) -> list[Path]:
    """Call it outside the namespace, in which all other ids look alike. Only what the user may write counts."""
    pending, seen = collections.deque(dict.fromkeys(folders)), set[Path]()
    found: list[tuple[Path, os.stat_result]] = []
    while pending and len(seen) < MOST_ENTRIES:
        with contextlib.suppress(OSError):  # It may not be read, or has gone.
            for path in pending.popleft().iterdir():
                if len(seen) < MOST_ENTRIES and path not in seen and path != scratch.parent:
                    seen.add(path)
                    if not path.is_symlink() and os.access(path, os.W_OK):
                        status = path.stat()
                        found += [(path, status)] * _is_foreign(status)
                        pending += [path] * stat.S_ISDIR(status.st_mode)
    chosen, room = [], min(MOST_BYTES, shutil.disk_usage(scratch).free // 8)
    # Checkpoints and logs are newer than the data.
    for path, status in sorted(found, key=lambda each: -each[1].st_mtime):
        size = status.st_size if stat.S_ISREG(status.st_mode) else 0 if stat.S_ISDIR(status.st_mode) else room + 1
        if size <= room:
            chosen.append(path)
            room -= size
    return chosen


def _is_foreign(status: os.stat_result) -> bool:
    return (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())


def copy(paths: Iterable[Path], lower: Path, upper: Path) -> None:
    for path in (each for each in paths if each.is_relative_to(lower)):
        own = upper / path.relative_to(lower)
        try:
            (own if path.is_dir() else own.parent).mkdir(parents=True, exist_ok=True)
            if not path.is_dir():
                shutil.copy2(path, own)
                own.chmod(own.stat().st_mode | stat.S_IRUSR | stat.S_IWUSR)
        except OSError:  # It then stays as it is, and cannot be changed.
            if own.is_file():
                own.unlink()
