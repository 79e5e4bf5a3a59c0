"""A mounted folder whose reads and writes share a limited speed. It needs libfuse, and the right to mount."""

import contextlib
import multiprocessing
import os
import tempfile
import time

import mfusepy

BYTES_PER_SECOND = 200e6


class Limited(mfusepy.Operations):
    """Serves the working directory."""

    use_ns = True

    def __init__(self, keeps_a_cache):
        self._keeps_a_cache = keeps_a_cache

    def init_with_config(self, connection, config):
        if self._keeps_a_cache:  # Written pages then stay too, and `close` waits for them, as on NFS.
            connection.enable_capability(mfusepy.FuseCapability.WRITEBACK_CACHE)

    def _take_the_time_of(self, size, start):
        time.sleep(max(start + size / BYTES_PER_SECOND - time.perf_counter(), 0))

    def read(self, path, size, offset, descriptor):
        start, data = time.perf_counter(), os.pread(descriptor, size, offset)
        self._take_the_time_of(len(data), start)
        return data

    def write(self, path, data, offset, descriptor):
        start, size = time.perf_counter(), os.pwrite(descriptor, data, offset)
        self._take_the_time_of(size, start)
        return size

    def getattr(self, path, descriptor=None):
        status = os.lstat(f".{path}")
        plain = {f"st_{name}": getattr(status, f"st_{name}") for name in ("mode", "nlink", "size", "uid", "gid")}
        return plain | {f"st_{name}time": getattr(status, f"st_{name}time_ns") for name in "amc"}

    def readdir(self, path, descriptor):
        return [".", "..", *os.listdir(f".{path}")]

    def open(self, path, flags):
        return os.open(f".{path}", os.O_RDWR | flags & os.O_TRUNC)

    def create(self, path, mode, flags=None):
        return os.open(f".{path}", os.O_RDWR | os.O_CREAT, mode)

    def release(self, path, descriptor):
        os.close(descriptor)

    def truncate(self, path, length, descriptor=None):
        os.truncate(f".{path}", length)

    def chmod(self, path, mode):
        os.chmod(f".{path}", mode)

    def utimens(self, path, times=None):
        os.utime(f".{path}", ns=times or (time.time_ns(),) * 2)

    def mkdir(self, path, mode):
        os.mkdir(f".{path}", mode)

    def rmdir(self, path):
        os.rmdir(f".{path}")

    def unlink(self, path):
        os.unlink(f".{path}")

    def rename(self, old, new):
        os.rename(f".{old}", f".{new}")

    def link(self, new, old):
        os.link(f".{old}", f".{new}")


def _serve(files, folder, keeps_a_cache):
    os.chdir(files)
    with contextlib.suppress(RuntimeError):  # That is how it reports SIGTERM. libfuse prints any other cause.
        mfusepy.FUSE(Limited(keeps_a_cache), folder, foreground=True, nothreads=True, kernel_cache=keeps_a_cache)


@contextlib.contextmanager
def slow_disk(keeps_a_cache):
    """One that keeps no cache forgets a file's pages whenever the file is opened, as many mounts of buckets do."""
    with tempfile.TemporaryDirectory() as files, tempfile.TemporaryDirectory() as folder:
        server = multiprocessing.Process(target=_serve, args=(files, folder, keeps_a_cache))
        server.start()
        try:
            while not os.path.ismount(folder):
                if not server.is_alive():
                    raise OSError(f"could not mount {folder}")
                time.sleep(0.05)
            yield folder
        finally:
            server.terminate()  # libfuse then unmounts.
            server.join()
