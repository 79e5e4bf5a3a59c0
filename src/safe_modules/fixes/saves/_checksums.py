"""Checksums of files, block by block, so that threads can share a file and a load can check only what it reads."""

from __future__ import annotations

import itertools
import os
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from safe_modules._runtime import signals

ALGORITHM = "xxh3-64"

# DCP scatters scalars that every rank reads among a rank's shards, and each costs its reader a whole block.
BLOCK_SIZE = 1 << 20
_BLOCKS_PER_TASK = 32
_MOST_THREADS = 8
_READ_SIZE = 1 << 18  # Stays in the processor's cache between the read and the hash.


def block_count(size: int, block_size: int = BLOCK_SIZE) -> int:
    return -(-size // block_size)


def digests(
    blocks: Sequence[tuple[Path, int]], algorithm: str, block_size: int = BLOCK_SIZE, *, is_alone: bool = False
) -> list[str]:
    """The checksum of each (file, block number). Unless `is_alone`, the node's other ranks need their cores too."""
    ranks_here = "" if is_alone else os.environ.get("LOCAL_WORLD_SIZE", "")
    cores = (os.cpu_count() or 1) // (max(int(ranks_here), 1) if ranks_here.isdecimal() else 1)
    tasks = [blocks[start : start + _BLOCKS_PER_TASK] for start in range(0, len(blocks), _BLOCKS_PER_TASK)]
    if min(len(tasks), cores) > 1:
        # A save from `atexit` can start no thread.
        with signals.ignoring(RuntimeError), ThreadPoolExecutor(min(cores, _MOST_THREADS)) as pool:
            parts = pool.map(lambda task: list(_digests(task, algorithm, block_size)), tasks)
            return [digest for part in parts for digest in part]
    return list(_digests(blocks, algorithm, block_size))


def _digests(blocks: Sequence[tuple[Path, int]], algorithm: str, block_size: int) -> Iterator[str]:
    buffer = memoryview(bytearray(_READ_SIZE))
    for path, run in itertools.groupby(blocks, key=lambda block: block[0]):
        with path.open("rb", buffering=0) as file:
            for _, number in run:
                hasher, left = HASHERS[algorithm](), block_size
                file.seek(number * block_size)
                while left and (count := file.readinto(buffer[:left])):
                    hasher.update(buffer[:count])
                    left -= count
                yield hasher.hexdigest()


class InPassing:
    """The checksums of a file's blocks, from the bytes that are written to it, so that it need not be read back."""

    def __init__(self) -> None:
        self.size, self._hasher = 0, HASHERS[ALGORITHM]()
        self._whole_blocks: list[str] = []

    def add(self, data: Any) -> None:
        rest = memoryview(data).cast("B")
        while part := rest[: BLOCK_SIZE - self.size % BLOCK_SIZE]:
            self._hasher.update(part)
            rest, self.size = rest[len(part) :], self.size + len(part)
            if self.size % BLOCK_SIZE == 0:
                self._whole_blocks.append(self._hasher.hexdigest())
                self._hasher.reset()

    def digests(self) -> list[str]:
        return self._whole_blocks + [self._hasher.hexdigest()] * (self.size % BLOCK_SIZE > 0)


class _Crc32:
    _value = 0

    def update(self, data: memoryview) -> None:
        self._value = zlib.crc32(data, self._value)

    def hexdigest(self) -> str:
        return f"{self._value:08x}"


def _xxh3() -> Any:
    import xxhash  # Not at the top: other fixes read manifests too, and must work in an install that lacks it.

    return xxhash.xxh3_64()


HASHERS: dict[str, Any] = {ALGORITHM: _xxh3, "crc32": _Crc32}
"""Stored manifests may name either."""
