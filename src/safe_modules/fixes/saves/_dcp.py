"""The commit of a distributed checkpoint: new shards get new names, and `.metadata` is replaced in one step.

Nothing here communicates. The checksums travel with the write results that DCP gathers anyway.
"""

from __future__ import annotations

import contextlib
import copy
import io
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safe_modules._runtime import signals
from safe_modules._runtime.events import Reporter
from safe_modules._runtime.state import shadowed
from safe_modules.fixes.saves import _access, _checksums, _disk, _formats, _integrity, _manifest
from safe_modules.fixes.saves._integrity import Finding
from safe_modules.fixes.saves._manifest import Manifest

METADATA = ".metadata"
MANIFEST = f"{_disk.OUR_PREFIX}dcp_manifest.json"
_NEXT_MANIFEST = f"{_disk.OUR_PREFIX}dcp_manifest.next.json"
_SHARD = re.compile(r"__(\d+)_([0-9a-f]{8}_)?\d+\.distcp")
_TAGS = ("", "00000001_")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def begin(folder: Path, reporter: Reporter) -> None:
    """On the coordinator, before any rank writes."""
    if not (folder / METADATA).exists():
        return
    try:
        manifest, findings = current_manifest(folder)
    except PermissionError:  # Another user's `.metadata` may be replaced, even where it may not be read.
        manifest, findings = None, []
    if manifest is not None and not findings:
        remove_shards(folder, keep=manifest.files)  # Those of saves that were killed.
        if _manifest.read_if_sound(folder / _NEXT_MANIFEST) == manifest:
            (folder / _NEXT_MANIFEST).replace(folder / MANIFEST)
    if _must_make_way(folder):
        _disk.tell_of_no_room(reporter, folder)
        for name in (METADATA, MANIFEST):
            (folder / name).unlink(missing_ok=True)
        remove_shards(folder, keep=())


def make_room_on_own_disk(folder: Path, prefix: str, reporter: Reporter) -> None:
    """For a rank whose disk the coordinator does not see."""
    if not (folder / METADATA).exists() and has_shards(folder, prefix) and _must_make_way(folder):
        _disk.tell_of_no_room(reporter, folder)
        remove_shards(folder, keep=(), rank=int(prefix.strip("_")))


def _must_make_way(folder: Path) -> bool:
    """Removing a shard that has another link would free nothing."""
    size = 0
    for name in filter(_SHARD.fullmatch, os.listdir(folder)):
        with contextlib.suppress(FileNotFoundError):
            status = (folder / name).stat()
            size += status.st_size * (status.st_nlink == 1)
    return _disk.lacks_room(folder, size)


def has_shards(folder: Path, prefix: str) -> bool:
    """Whether an earlier save has left this rank's here, under one of the two usual names."""
    return bool(_SHARD.fullmatch(f"{prefix}0.distcp")) and any(_is_taken(folder, prefix + tag) for tag in _TAGS)


def access_of_shards(folder: Path, prefix: str) -> _access.Access | None:
    """Unpatched, this rank's shards would be written in place, and keep it."""
    return next(filter(None, (_access.of(folder / f"{prefix}{tag}0.distcp") for tag in _TAGS)), None)


def unused_prefix(folder: Path, prefix: str) -> str:
    """For this rank's shards. Two names take turns, so that a mirror from which nothing is deleted does not grow.

    Both are taken only where a killed save's shards could not be told from the checkpoint's.
    """
    if not _SHARD.fullmatch(f"{prefix}0.distcp"):
        return prefix
    free = (prefix + tag for tag in _TAGS if not _is_taken(folder, prefix + tag))
    return next(free, f"{prefix}{uuid.uuid4().hex[:8]}_")


def _is_taken(folder: Path, prefix: str) -> bool:
    try:
        _disk.fresh_stat(folder / f"{prefix}0.distcp")
    except OSError as error:
        signals.pass_on(error)
        return not isinstance(error, FileNotFoundError)
    return True


def is_renamed(shard: str) -> bool:
    return bool((match := _SHARD.fullmatch(shard)) and match[2])


@contextlib.contextmanager
def watching_writes(writer: Any, access: _access.Access | None) -> Iterator[dict[Path, _checksums.InPassing]]:
    """Gives the checksums of the files that the writer streams inside the block. Each gets `access` as it is opened."""
    seen: dict[Path, _checksums.InPassing] = {}
    if not type(writer).__module__.startswith("torch."):  # A subclass may rewrite its files once they are closed.
        yield seen
        return
    stock_files = writer.fs

    @contextlib.contextmanager
    def create_stream(path: str | os.PathLike[str], mode: str) -> Iterator[Any]:
        with stock_files.create_stream(path, mode) as stream:
            _access.give(access, Path(path))
            if type(stream) is not io.BufferedWriter:  # Another kind may change the bytes on their way to the disk.
                yield stream
                return
            checksums = seen[Path(path)] = _checksums.InPassing()
            stock_write = stream.write

            def write(data: Any) -> int:
                count = stock_write(data)
                if count:
                    checksums.add(data)
                return count

            with shadowed(stream, "write", write):
                yield stream

    with shadowed(writer, "fs", copy.copy(stock_files)):
        writer.fs.create_stream = create_stream
        yield seen


def commit(new_metadata: Path, manifest: Manifest) -> None:
    """For a moment there are two manifests, and a load takes the one that matches `.metadata`."""
    folder = new_metadata.parent
    for entry in _manifest.describe(folder, [new_metadata.name]).values():
        manifest.files[METADATA] = entry
    _manifest.write(manifest, folder / _NEXT_MANIFEST)
    new_metadata.replace(folder / METADATA)
    (folder / _NEXT_MANIFEST).replace(folder / MANIFEST)
    _disk.sync([folder])


def withdraw(folder: Path) -> None:
    """After a save with no collectives, which leaves an earlier `.metadata` alone. A load would prefer that one."""
    if _disk.exists(folder / MANIFEST):
        for name in (METADATA, MANIFEST):
            (folder / name).unlink(missing_ok=True)


def remove_shards(folder: Path, keep: Iterable[str], rank: int | None = None) -> None:
    kept = set(keep)
    for name in os.listdir(folder):
        match = _SHARD.fullmatch(name)
        if match and name not in kept and rank in (None, int(match[1])):
            with signals.ignoring(OSError):  # The save has succeeded all the same.
                (folder / name).unlink()


def current_manifest(folder: Path) -> tuple[Manifest | None, list[Finding]]:
    """The manifest of the `.metadata` in `folder`, if it has one, and what is wrong with either."""
    upcoming = _manifest.read_if_sound(folder / _NEXT_MANIFEST)
    if (
        upcoming is not None
        and METADATA in upcoming.files
        and not _integrity.compare(folder, upcoming, {METADATA: None})
    ):
        return upcoming, []
    manifest, findings = _integrity.read_manifest(folder / MANIFEST)
    if manifest is None or METADATA not in manifest.files:
        return None, findings
    findings = _integrity.compare(folder, manifest, {METADATA: None})
    if findings and _is_another_saves(folder / METADATA, manifest.id):
        return None, [_integrity.STALE]
    return manifest, findings


def _is_another_saves(metadata: Path, save_id: str) -> bool:
    """Each save puts a random id in its metadata. Damage changes few of its characters, and another save most."""
    if not _formats.is_well_formed(metadata):
        return False
    ids = [text for text in _formats.strings_in_pickle(metadata) if _UUID.fullmatch(text)]
    return bool(ids) and all(sum(a != b for a, b in zip(found, save_id, strict=False)) > 8 for found in ids)


def check_ranges(folder: Path, manifest: Manifest, ranges: Mapping[str, list[tuple[int, int]]]) -> list[Finding]:
    """Check the blocks that cover each file's (offset, length) pairs."""
    size = manifest.block_size
    wanted = {
        name: sorted({n for offset, length in spans for n in range(offset // size, -(-(offset + length) // size))})
        for name, spans in ranges.items()
        if name in manifest.files
    }
    return _integrity.compare(folder, manifest, wanted)
