"""Gives this process a view of the file system in which every write lands in a folder of ours.

Each mount gets an overlay, in a mount namespace of the process's own. Python's audit hooks would miss what torch and
safetensors write from native code, and Landlock would refuse the writes, so that no checkpoint could be resumed from.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path

from safe_modules._check import foreign_files

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 1 << 5, 1 << 12, 1 << 14, 1 << 18
_LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC  # `mount` gives these the same values as `statvfs`.
_KERNELS = (Path("/proc"), Path("/sys"), Path("/dev"))
_SHARED_MEMORY = Path("/dev/shm")

libc = ctypes.CDLL(None, use_errno=True)


def enter(
    layers: Path,
    scratch: Path,
    caches: dict[Path, Path],
    real: Path,
    favoured: Sequence[Path],
    replaced: dict[Path, Path] | None = None,
    shares_memory: bool = False,
) -> None:
    """Raises `OSError` if this machine does not allow it.

    Args:
        layers: Holds what has been written. A copy of it is a snapshot that another process can start from.
        scratch: An empty folder for mount points and the overlays' own use.
        caches: Folders whose writes go to other layers, which several runs can share.
        real: The one folder that stays as it is.
        favoured: Folders that the job is likely to write in.
        replaced: Files, each with the one that is seen in its place.
        shares_memory: Leaves /dev/shm as it is, through which the ranks of other commands on this node talk to ours.
    """
    favoured = [here := Path.cwd(), *favoured]
    # Most of a home folder is the user's own, and may be large.
    searched = (each for each in favoured if each == here or each != Path(os.path.expanduser("~")))
    foreign = [] if os.geteuid() == 0 else foreign_files.find(searched, scratch)
    view = _View(scratch, _unshare(), favoured, foreign)
    view.cover(Path("/"), layers)
    if not any(map(here.is_relative_to, view.overlaid)) or any(map(here.is_relative_to, view.read_only)):
        raise view.refusal or OSError(f"{here} cannot be overlaid")
    for folder, shared in caches.items():
        with contextlib.suppress(OSError):  # Each run then fills a cache of its own.
            view.inside(folder).mkdir(parents=True, exist_ok=True)
            view.overlay(folder, shared)
    if _SHARED_MEMORY.is_dir() and not shares_memory:  # What is mapped from there must stay in memory.
        (memory := scratch / "memory").mkdir()
        _mount("tmpfs", memory, "tmpfs")
        view.overlay(_SHARED_MEMORY.resolve(), memory, work=memory)
    _mount(real, view.inside(real), flags=_BIND)
    for socket in _sockets():  # An overlay shows another file in its place, at which nothing listens.
        with contextlib.suppress(OSError):
            if not view.inside(socket).exists():
                view.inside(socket).touch()
            _mount(socket, view.inside(socket), flags=_BIND)
    for file, replacement in (replaced or {}).items():
        if view.inside(file).exists():
            _mount(replacement, view.inside(file), flags=_BIND)
    os.chroot(view.root)
    os.chdir(here)


class _View:
    def __init__(self, scratch: Path, is_privileged: bool, favoured: Sequence[Path], foreign: list[Path]) -> None:
        self.root, self._scratch, self._favoured, self._foreign = scratch / "root", scratch, favoured, foreign
        self.root.mkdir()
        self._is_privileged, self._mounts = is_privileged, _mount_points()
        self.overlaid: list[Path] = []
        self.read_only: list[Path] = []
        self.refusal: OSError | None = None

    def inside(self, path: Path) -> Path:
        return self.root / path.relative_to("/")

    def cover(self, path: Path, layers: Path) -> None:
        if path in _KERNELS:
            return _mount(path, self.inside(path), flags=_BIND | _RECURSIVE)
        below = [each for each in self._mounts if each != path and each.is_relative_to(path)]
        try:
            self.overlay(path, layers)
        except OSError as error:
            self.refusal = error
            # Without privileges, the kernel overlays no folder that has a mount beneath it.
            return self._rebuild(path, layers) if below else self._freeze(path)
        for each in below:
            if not any(parent in below for parent in each.parents) and os.path.exists(each):
                self.cover(each, layers)

    def overlay(self, path: Path, layers: Path, work: Path | None = None) -> None:
        lower = path
        if not path.exists():
            (lower := self._scratch / "empty").mkdir(exist_ok=True)
        elif not path.is_dir():
            raise NotADirectoryError(path)
        upper = self._layer(path, lower, layers)
        (work := (work or self._scratch) / f"work-{len(self.overlaid)}-{upper.name}").mkdir()
        with contextlib.ExitStack() as stack:
            # By descriptor, since a comma or a colon in a name would be read as part of the options.
            descriptors = [os.open(each, os.O_PATH) for each in (lower, upper, work)]
            for descriptor in descriptors:
                stack.callback(os.close, descriptor)
            options = "lowerdir={},upperdir={},workdir={},".format(*(f"/proc/self/fd/{each}" for each in descriptors))
            options += "redirect_dir=on" if self._is_privileged else "userxattr"
            _mount("overlay", self.inside(path), "overlay", options=options)
        self.overlaid.append(path)

    def _layer(self, path: Path, lower: Path, layers: Path) -> Path:
        upper = layers / hashlib.sha256(bytes(path)).hexdigest()[:16]
        if not upper.exists():
            upper.mkdir(parents=True)
            upper.chmod(stat.S_IMODE(lower.stat().st_mode) | stat.S_IRWXU)
            # Without privileges, nothing can be written below a folder of another user's, until that is in the layer.
            for folder in () if self._is_privileged else self._favoured:
                if folder.is_relative_to(path):
                    (upper / folder.relative_to(path)).mkdir(parents=True, exist_ok=True)
            if not any(each != path and each.is_relative_to(path) for each in self._mounts):
                foreign_files.copy(self._foreign, path, upper)
        return upper

    def _rebuild(self, path: Path, layers: Path) -> None:
        """A folder of ours stands in for it, with each of its entries covered in turn."""
        _mount(self._layer(path, path, layers), self.inside(path), flags=_BIND)
        self.overlaid.append(path)
        with contextlib.suppress(PermissionError):
            for entry in path.iterdir():
                # An entry may vanish meanwhile, and a snapshot has the links already.
                with contextlib.suppress(FileNotFoundError, FileExistsError, PermissionError):
                    self._stand_in(entry, layers)

    def _stand_in(self, entry: Path, layers: Path) -> None:
        if entry.is_symlink():
            self.inside(entry).symlink_to(entry.readlink())
        elif entry.is_dir():
            self.inside(entry).mkdir(exist_ok=True)
            self.cover(entry, layers)
        elif entry.is_file():
            self.inside(entry).touch()
            self._freeze(entry)

    def _freeze(self, path: Path) -> None:
        locked = os.statvfs(path).f_flag & _LOCKED_FLAGS
        _mount(path, self.inside(path), flags=_BIND)
        try:
            _mount(path, self.inside(path), flags=_BIND | _REMOUNT | _READ_ONLY | locked)
        except OSError as error:  # No caller may pass over this, as it does over an entry that it cannot read.
            raise OSError(f"cannot make {path} read-only: {error}") from None
        self.read_only.append(path)


def _unshare() -> bool:
    """Returns whether that worked without a user namespace."""
    user, group = os.geteuid(), os.getegid()
    if not (is_privileged := libc.unshare(_CLONE_NEWNS) == 0):
        _succeed(libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS), "making a namespace")
        for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
    _mount("none", Path("/"), flags=_RECURSIVE | _PRIVATE)  # Or the rest of the machine would see our mounts.
    return is_privileged and Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]


def _sockets() -> set[Path]:
    """Those at which a local service listens, except a container engine, which would write to the real files."""
    names = re.findall(rb"(?m)^(?:\S+ +){7}(/.*)$", Path("/proc/net/unix").read_bytes())
    paths = (os.fsdecode(each) for each in names if not re.search(rb"docker|podman|containerd|crio", each))
    return {Path(each).resolve() for each in paths if os.access(each, os.W_OK) and Path(each).is_socket()}


def _mount_points() -> set[Path]:
    spelled = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return {Path(os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), each))) for each in spelled}


def _mount(source: str | Path, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    done = libc.mount(os.fsencode(source), bytes(target), kind.encode(), ctypes.c_ulong(flags), options.encode())
    _succeed(done, f"mounting {source}")


def _succeed(result: int, doing: str) -> None:
    if result:
        raise OSError(number := ctypes.get_errno(), f"{doing}: {os.strerror(number)}")
