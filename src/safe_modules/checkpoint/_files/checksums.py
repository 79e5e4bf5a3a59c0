"""Checksums of files, block by block, so that threads can share a file and a load can check only what it reads."""

from __future__ import annotations

import importlib.util
import os
import threading
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

BLOCK_SIZE = 16 << 20
_READ_SIZE = 1 << 20  # Stays in the processor's cache between the read and the hash.
_MOST_THREADS = 8


def algorithms() -> tuple[str, ...]:
    """Fastest first. An install without its dependencies must still be able to save."""
    return ("xxh3-64", "crc32") if importlib.util.find_spec("xxhash") else ("crc32",)


def block_count(size: int, block_size: int = BLOCK_SIZE) -> int:
    return -(-size // block_size)


def digests(
    blocks: Sequence[tuple[Path, int]], algorithm: str, block_size: int = BLOCK_SIZE, *, is_alone: bool = False
) -> list[str]:
    """The checksum of each (file, block number). Unless `is_alone`, the node's other ranks need their cores too."""
    local = threading.local()

    def digest(block: tuple[Path, int]) -> str:
        if not hasattr(local, "buffer"):
            local.buffer = memoryview(bytearray(_READ_SIZE))
        hasher, buffer, left = _hasher(algorithm), local.buffer, block_size
        with block[0].open("rb", buffering=0) as file:
            file.seek(block[1] * block_size)
            while left and (count := file.readinto(buffer[:left])):
                hasher.update(buffer[:count])
                left -= count
        return hasher.hexdigest()

    ranks_here = "" if is_alone else os.environ.get("LOCAL_WORLD_SIZE", "")
    cores = (os.cpu_count() or 1) // (max(int(ranks_here), 1) if ranks_here.isdecimal() else 1)
    if min(len(blocks), cores) < 2:
        return list(map(digest, blocks))
    try:
        with ThreadPoolExecutor(min(cores, _MOST_THREADS)) as pool:
            return list(pool.map(digest, blocks))
    except RuntimeError:  # A save from `atexit` can start no thread.
        return list(map(digest, blocks))


class _Crc32:
    _value = 0

    def update(self, data: memoryview) -> None:
        self._value = zlib.crc32(data, self._value)

    def hexdigest(self) -> str:
        return f"{self._value:08x}"


def _hasher(algorithm: str) -> Any:
    return _Crc32() if algorithm == "crc32" else importlib.import_module("xxhash").xxh3_64()
