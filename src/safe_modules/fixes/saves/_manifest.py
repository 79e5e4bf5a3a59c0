"""The manifest: what one rank wrote in one save. docs/checkpoints.md describes the format."""

from __future__ import annotations

import json
import os
import stat
import sys
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safe_modules._runtime import signals
from safe_modules.fixes.saves import _access, _checksums, _disk

FORMAT = 2
NAME = f"{_disk.OUR_PREFIX}manifest.json"
_LIBRARIES = ("safe_modules", "torch", "accelerate", "transformers", "deepspeed", "peft")
_SIZE_LIMIT = 1 << 30

Entries = dict[str, dict[str, Any]]
"""By relative name: `size`, `modified`, `algorithm` and `blocks`."""


class Unreadable(Exception):
    """The manifest itself is damaged."""


class Unusable(Exception):
    """The manifest may be sound, but is in a later release's format or is private to another user."""


class Manifest(NamedTuple):
    id: str
    saver: str
    rank: int
    world_size: int
    libraries: dict[str, str]
    fixes: list[str]
    block_size: int
    files: Entries

    began: int | None = None
    """When the save began, by the disk's clock. Only a folder's main manifest has it, from format 2 on."""

    def last_modified(self) -> int:
        return max((entry["modified"] for entry in self.files.values()), default=0)

    def is_from_the_save_of(self, main: Manifest) -> bool:
        """Ranks that save without meeting name the save in two ways, split by a slash. One match is enough."""
        return any(mine == theirs for mine, theirs in zip(self.id.split("/"), main.id.split("/"), strict=False))


def rank_name(rank: int | str) -> str:
    """The manifest of a rank that does not keep its folder's main one."""
    return f"{_disk.OUR_PREFIX}manifest.rank{rank}.json"


def describe(
    folder: Path,
    names: Iterable[str],
    *,
    is_alone: bool = False,
    seen: Mapping[Path, _checksums.InPassing] | None = None,
) -> Entries:
    """Without the files that have gone, since a hook may move what it wrote."""
    entries = {}
    for name in names:
        path = folder / name
        if not path.is_file():
            continue
        try:
            status = _disk.fresh_stat(path)
            if seen and path in seen and seen[path].size == status.st_size:  # Otherwise its writer has used `seek`.
                digests = seen[path].digests()
            else:
                blocks = [(path, number) for number in range(_checksums.block_count(status.st_size))]
                digests = _checksums.digests(blocks, _checksums.ALGORITHM, is_alone=is_alone)
        except OSError as error:
            signals.pass_on(error)
            # Another rank has just replaced it, or the mount cannot read what is still being uploaded.
            continue
        _disk.sync([path])
        entries[name] = {
            "size": status.st_size,
            "modified": status.st_mtime_ns,
            "algorithm": _checksums.ALGORITHM,
            "blocks": digests,
        }
    return entries


def new(save_id: str, saver: str, rank: int, world_size: int, fixes: list[str], files: Entries) -> Manifest:
    libraries = {
        name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if sys.modules.get(name)
    }
    return Manifest(save_id, saver, rank, world_size, libraries, fixes, _checksums.BLOCK_SIZE, files)


def write(manifest: Manifest, path: Path) -> None:
    content, access = {"format": FORMAT, **manifest._asdict()}, _access.of(path)
    _disk.write_anew(path, json.dumps({**content, "crc32": _own_checksum(content)}).encode())
    with signals.ignoring(OSError):  # A manifest that still has this time has not been copied.
        os.utime(path, ns=(manifest.last_modified(),) * 2)
    _access.give(access, path)


def replace(manifest: Manifest, path: Path) -> None:
    """In one step, for a folder that no marker guards."""
    scratch = Path(_disk.scratch_name(path.parent))
    try:
        write(manifest, scratch)
        _access.give(_access.of(path), scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def read_json(path: Path, size_limit: int) -> Any:
    """Raises `ValueError` for anything but a JSON file within the limit."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is no regular file")
    if status.st_size > size_limit:
        raise ValueError(f"it is over {size_limit >> 20} MiB")
    try:
        return json.loads(path.read_bytes())
    except RecursionError:
        raise ValueError("it is nested deeper than 4 levels") from None


def read(path: Path) -> Manifest | None:
    try:
        content = read_json(path, _SIZE_LIMIT)
        if not isinstance(content, dict) or content.pop("crc32", None) != _own_checksum(content):
            raise ValueError("its own checksum differs")
        if content.pop("format") > FORMAT:
            raise Unusable("is from a later safe_modules")
        manifest = Manifest(**content)
        _check_shape(manifest)
        return manifest
    except (FileNotFoundError, NotADirectoryError):
        return None
    except PermissionError:
        if not _disk.exists(path) and not _disk.is_ours(path.parent.name):  # The checkpoint itself is closed to us.
            raise
        raise Unusable("may not be read by this user") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Unreadable(f"is not a valid manifest: {error}") from None


def _check_shape(manifest: Manifest) -> None:
    numbers = [manifest.rank, manifest.world_size, manifest.block_size, manifest.began or 0]
    texts = [manifest.id, manifest.saver, *manifest.fixes, *manifest.libraries.values()]
    for name, entry in manifest.files.items():
        if name.startswith("/") or ".." in name.split("/") or "\0" in name:
            raise ValueError("it lists a file outside its folder")
        numbers += entry["size"], entry["modified"]
        texts += entry["algorithm"], *entry["blocks"]
    if set(map(type, numbers)) != {int} or set(map(type, texts)) != {str} or manifest.block_size < 1:
        raise ValueError("a value has the wrong type, or it is nested deeper than 4 levels")
    if any(len(e["blocks"]) != _checksums.block_count(e["size"], manifest.block_size) for e in manifest.files.values()):
        raise ValueError("a file's checksums do not cover it")


def read_if_sound(path: Path) -> Manifest | None:
    try:
        return read(path)
    except (Unreadable, Unusable):
        return None


def all_in(folder: Path) -> list[Manifest]:
    """The main one, and then those of the same save's other ranks."""
    if (main := read_if_sound(folder / NAME)) is None:
        return []
    others = map(read_if_sound, folder.glob(rank_name("*")))
    return [main, *(each for each in others if each is not None and each.is_from_the_save_of(main))]


def _own_checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
