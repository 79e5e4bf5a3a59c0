"""Who may use a file. A write in place leaves that as it was, so a file that takes another's place must be given it."""

from __future__ import annotations

import functools
import os
import stat
from pathlib import Path
from typing import NamedTuple

from safe_modules._runtime import signals
from safe_modules.fixes.saves import _disk

_ACL = "system.posix_acl_access"
_attempt = functools.partial(signals.ignoring, OSError)  # A mount may refuse any of these operations.


class Access(NamedTuple):
    owner: int
    group: int
    acl: bytes
    mode: int


def of(path: str | Path) -> Access | None:
    if (status := _disk.status_of(path)) is None:
        return None
    return Access(status.st_uid, status.st_gid, _acl_of(path), status.st_mode & 0o777)


def _acl_of(path: str | Path) -> bytes:
    with _attempt():
        return os.getxattr(path, _ACL) if hasattr(os, "getxattr") else b""
    return b""


def give(wanted: Access | None, path: str | Path) -> bool:
    """As far as we may. Returns whether the file now has that owner, group and access list."""
    if wanted is None or (found := of(path)) is None or found == wanted:
        return True
    if found.group != wanted.group:
        with _attempt():
            os.chown(path, -1, wanted.group)
    with _attempt():
        os.chmod(path, wanted.mode)
    # With the mode, the folder's default list is often right already. A rootless container could not set it again.
    if _acl_of(path) != wanted.acl:
        with _attempt():
            os.setxattr(path, _ACL, wanted.acl) if wanted.acl else os.removexattr(path, _ACL)
    if found.owner != wanted.owner:
        with _attempt():
            os.chown(path, wanted.owner, -1)
    given = of(path) or wanted
    if given.acl != wanted.acl or (given.group != wanted.group and not wanted.acl):
        with _attempt():
            os.chmod(path, wanted.mode & ~stat.S_IRWXG)  # These bits would let in other people than they did.
    return given._replace(mode=wanted.mode) == wanted


def create(path: str, wanted: Access | None) -> bool:
    """Make an empty file, and `give` it this access."""
    os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, wanted.mode if wanted else 0o600))
    return give(wanted, path)


def can_be_given(folder: Path, wanted: Access | None) -> bool:
    """To a new file in this folder. Only a trial tells, as mounts and containers map ids in their own ways."""
    trial = _disk.scratch_name(folder)
    try:
        return create(trial, wanted)
    finally:
        with _attempt():
            os.unlink(trial)


def pass_down(old: str, new: str) -> None:
    """With the other extended attributes. `shutil.copystat` would also set the old times, and stop at a refusal."""
    give(of(old), new)
    with _attempt():
        for name in os.listxattr(old) if hasattr(os, "listxattr") else ():
            if name != _ACL:
                with _attempt():
                    os.setxattr(new, name, os.getxattr(old, name))
