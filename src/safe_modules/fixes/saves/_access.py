"""Who may use a file. A write in place leaves that as it was, so a file that takes another's place must be given it."""

from __future__ import annotations

import functools
import os
import stat
import struct
from pathlib import Path
from typing import NamedTuple

from safe_modules._runtime import signals
from safe_modules.fixes.saves import _disk

_ACL = "system.posix_acl_access"
# Linux's encoding of such a list.
_HEADER, _ENTRY, _NO_ID = struct.pack("<I", 2), struct.Struct("<HHI"), 0xFFFFFFFF
_OWNER, _NAMED_USER, _GROUP, _MASK, _OTHERS = 1, 2, 4, 16, 32
_attempt = functools.partial(signals.ignoring, OSError)  # A mount may refuse any of these operations.


class Access(NamedTuple):
    owner: int
    group: int
    acl: bytes
    mode: int


def of(path: str | Path) -> Access | None:
    if (status := _disk.status_of(path)) is None:
        return None
    mode = stat.S_IMODE(status.st_mode) if stat.S_ISDIR(status.st_mode) else status.st_mode & 0o777
    return Access(status.st_uid, status.st_gid, _acl_of(path), mode)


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
        with _attempt():  # The group's bits now stand for other people, who get no more than everyone had.
            os.chmod(path, wanted.mode & (~stat.S_IRWXG | (wanted.mode & stat.S_IRWXO) << 3))
    may_shut_out_owner = given.owner != wanted.owner and (wanted.acl or not wanted.mode & stat.S_IROTH)
    if may_shut_out_owner and given.acl == wanted.acl and hasattr(os, "setxattr"):
        with _attempt():
            os.setxattr(path, _ACL, _list_naming(wanted.owner, of(path) or given))
    return given._replace(mode=wanted.mode) == wanted


def _list_naming(former_owner: int, access: Access) -> bytes:
    """The file's list, or what its mode says, with an entry by which that user keeps the owner's rights."""
    owner, group, others = (access.mode >> shift & 7 for shift in (6, 3, 0))
    from_mode = {_OWNER: owner, _GROUP: group, _MASK: owner | group, _OTHERS: others}
    rights = {(tag, _NO_ID): bits for tag, bits in from_mode.items()}
    rights |= {(tag, user): bits for tag, bits, user in _ENTRY.iter_unpack(access.acl[len(_HEADER) :])}
    rights[_NAMED_USER, former_owner] = owner
    return _HEADER + b"".join(_ENTRY.pack(tag, bits, user) for (tag, user), bits in sorted(rights.items()))


def create(path: str, wanted: Access | None) -> bool:
    """Make an empty file, and `give` it this access."""
    os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, wanted.mode if wanted else 0o600))
    return give(wanted, path)


def make_folder(path: str, like: str | Path) -> None:
    """Whoever may read or empty `like` may do so here, should a kill leave this folder behind."""
    os.mkdir(path)
    if wanted := of(like):
        give(wanted._replace(mode=wanted.mode | stat.S_IRWXU), path)


def pass_down(old: str, new: str) -> None:
    """With the other extended attributes. `shutil.copystat` would also set the old times, and stop at a refusal."""
    give(of(old), new)
    with _attempt():
        for name in os.listxattr(old) if hasattr(os, "listxattr") else ():
            if name != _ACL:
                with _attempt():
                    os.setxattr(new, name, os.getxattr(old, name))
