"""What can stop a save, and mocks of the mounts that it can be on."""

import errno
import os
import resource
import signal
import stat
import sys
import threading
import time

import torch.distributed as dist

from safe_modules.fixes.saves.repro import die

FILE_OPERATIONS = {"open", "os.chmod", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.utime"}


def refuse(code, call=None, when=lambda path: True):
    def refusing(path, *args, **kwargs):
        if when(path):
            raise OSError(code, os.strerror(code))
        return call(path, *args, **kwargs)

    return refusing


def _flat_bucket():
    """gcsfuse: no links or modes, and no rename of folders."""
    os.link = os.symlink = os.chmod = refuse(errno.EPERM)
    os.rename, os.replace = (refuse(errno.ENOTSUP, call, os.path.isdir) for call in (os.rename, os.replace))


def _no_rename():
    """Mountpoint for S3, which cannot set a file's time either."""
    os.link = os.symlink = os.chmod = os.utime = refuse(errno.EPERM)
    os.rename = os.replace = refuse(errno.ENOSYS)


def _cached_attributes():
    """NFS, with each rank a client: `stat()` of a file is not renewed until this rank opens or changes it."""
    fresh, cache = os.stat, {}

    def cached(path, **kwargs):
        if isinstance(path, int) or kwargs.get("dir_fd") is not None:
            return fresh(path, **kwargs)
        status = cache.get(os.fspath(path)) or fresh(path, **kwargs)
        if stat.S_ISREG(status.st_mode):
            cache[os.fspath(path)] = status
        return status

    def renew(event, args):
        for path in args[:2] if event in FILE_OPERATIONS else ():
            cache.pop(os.fspath(path) if isinstance(path, os.PathLike) else path, None)

    os.stat = cached
    sys.addaudithook(renew)


MOUNTS = {
    "local": lambda: None,
    "no rename": _no_rename,
    "flat bucket": _flat_bucket,
    "cached attributes": _cached_attributes,
}


class Accident:
    """Strikes one rank inside the `with` block. One that strikes nobody measures the block instead."""

    def __init__(self, kind=None, rank=None, when=None, mount="local"):
        self.kind, self.rank, self.when, self.mount = kind, rank, when, mount
        self.operations = self.seconds = 0

    def __repr__(self):
        return f"{self.kind} {self.when} on rank {self.rank}"

    def __enter__(self):
        dist.barrier()
        MOUNTS[self.mount]()
        self._is_armed, self._start = True, time.perf_counter()
        self._kind = self.kind if self.rank == dist.get_rank() else None
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        sys.addaudithook(self._audit)
        if self._kind == "moment":
            self._timer = threading.Timer(self.when, die)
            self._timer.start()

    def _audit(self, event, args):
        is_import = event == "open" and str(args[0]).endswith((".py", ".pyc"))
        if self._is_armed and event in FILE_OPERATIONS and not is_import:
            if self._kind == "operation" and self.operations == self.when:
                die()
            if self._kind == "full disk":  # Not earlier, since the ranks meet through a store in a file.
                resource.setrlimit(resource.RLIMIT_FSIZE, (self.when, resource.RLIM_INFINITY))
            self.operations += 1

    def __exit__(self, kind, *_):
        self._is_armed, self.seconds = False, time.perf_counter() - self._start
        if self._kind == "moment":
            self._timer.cancel()
        assert kind or not self._kind, "the save ended before the accident"
