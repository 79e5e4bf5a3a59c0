"""The manifest: what a save wrote. docs/checkpoints.md describes the format."""

from __future__ import annotations

import json
import os
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from safe_modules._saves import checksums, disk

FORMAT = 1
NAME = f"{disk.OUR_PREFIX}manifest.json"
_LIBRARIES = ("safe_modules", "torch", "accelerate", "transformers", "deepspeed", "peft")
_SIZE_LIMIT = 1 << 30

Entries = dict[str, dict[str, Any]]
"""By relative name: `size`, `modified`, `algorithm` and `blocks`."""


class Unreadable(Exception):
    """The manifest itself is damaged."""


class TooNew(Exception):
    """A later release wrote the manifest, in a format that this one does not know."""


class Manifest(NamedTuple):
    id: str
    saver: str
    rank: int
    world_size: int
    libraries: dict[str, str]
    fixes: list[str]
    block_size: int
    files: Entries

    def last_modified(self) -> int:
        return max((entry["modified"] for entry in self.files.values()), default=0)


def rank_name(rank: int) -> str:
    """The manifest of a rank that commits its own files."""
    return f"{disk.OUR_PREFIX}manifest.rank{rank}.json"


def describe(folder: Path, names: Iterable[str], *, is_alone: bool = False) -> Entries:
    algorithm = checksums.algorithms()[0]
    paths = {name: folder / name for name in names}
    stats = {name: path.stat() for name, path in paths.items()}
    blocks = [(name, number) for name, stat in stats.items() for number in range(checksums.block_count(stat.st_size))]
    entries: Entries = {
        name: {"size": stat.st_size, "modified": stat.st_mtime_ns, "algorithm": algorithm, "blocks": []}
        for name, stat in stats.items()
    }
    digests = checksums.digests([(paths[name], number) for name, number in blocks], algorithm, is_alone=is_alone)
    for (name, _), digest in zip(blocks, digests, strict=True):
        entries[name]["blocks"].append(digest)
    disk.sync(folder / name for name in stats)
    return entries


def new(save_id: str, saver: str, rank: int, world_size: int, fixes: list[str], files: Entries) -> Manifest:
    libraries = {
        name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if sys.modules.get(name)
    }
    return Manifest(save_id, saver, rank, world_size, libraries, fixes, checksums.BLOCK_SIZE, files)


def write(manifest: Manifest, path: Path) -> None:
    content = {"format": FORMAT, **manifest._asdict()}
    disk.write_at_once(path, json.dumps({**content, "crc32": _own_checksum(content)}).encode())
    try:  # A manifest that still has this time has not been copied.
        os.utime(path, ns=(manifest.last_modified(),) * 2)
    except OSError:
        return


def read(path: Path) -> Manifest | None:
    try:
        if path.stat().st_size > _SIZE_LIMIT:
            raise ValueError(f"it is over {_SIZE_LIMIT >> 20} MiB")
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or content.pop("crc32", None) != _own_checksum(content):
            raise ValueError("its own checksum differs")
        if content.pop("format") > FORMAT:
            raise TooNew(f"{path} is from a later safe_modules")
        manifest = Manifest(**content)
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in manifest.files):
            raise ValueError("it lists a file outside its folder")
        return manifest
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise Unreadable(f"is not a valid manifest: {error}") from None


def read_if_sound(path: Path) -> Manifest | None:
    try:
        return read(path)
    except (Unreadable, TooNew):
        return None


def _own_checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
