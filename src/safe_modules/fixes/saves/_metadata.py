"""Keeps what a write in place would leave as it was, and a rename would not. A mount may refuse any part of it."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Iterator

from safe_modules._runtime import signals
from safe_modules.fixes.saves import _disk

_ACL = "system.posix_acl_access"


def pass_down(old: str, new: str) -> None:
    """All but the times."""
    before, written = _disk.status_of(old), _disk.status_of(new)
    if before is None or written is None:
        return
    attempt = functools.partial(signals.ignoring, OSError)
    if before.st_gid != written.st_gid:
        with attempt():
            os.chown(new, -1, before.st_gid)
    if hasattr(os, "removexattr"):
        with attempt():
            os.removexattr(new, _ACL)  # The folder's default, which may let in more people than the old file did.
    try:
        shutil.copystat(old, new)
    except OSError as error:  # It sets the times, the attributes and the mode, and stops at the first refusal.
        signals.pass_on(error)
        with attempt():
            shutil.copymode(old, new)
    with attempt():
        os.utime(new, ns=(written.st_atime_ns, written.st_mtime_ns))
    if before.st_uid != written.st_uid:
        with attempt():
            os.chown(new, before.st_uid, -1)


class FolderTime:
    """Scripts resume from the folder with the latest time, which writing over one of its files does not advance."""

    def __init__(self, folder: str) -> None:
        self._folder, self._before = folder, _disk.status_of(folder)

    @contextlib.contextmanager
    def left_to_others(self) -> Iterator[None]:
        """We change no name in the folder meanwhile, so a new time is someone else's, and stands."""
        began = self._now()
        try:
            yield
        finally:
            if self._now() != began:
                self._before = None

    def put_back(self) -> None:
        if self._before is not None and self._now() != self._before.st_mtime_ns:
            with signals.ignoring(OSError):
                os.utime(self._folder, ns=(self._before.st_atime_ns, self._before.st_mtime_ns))

    def _now(self) -> int | None:
        return status.st_mtime_ns if (status := _disk.status_of(self._folder)) is not None else None
