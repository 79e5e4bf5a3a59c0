"""Keeps the whole of a checkpoint in a hidden subfolder while a save overwrites it. The originals stay as they are.

A hard link costs nothing, and keeps the old bytes if the file is then replaced. A file that is written in place needs
a copy. Names and times only choose between the two, so a wrong guess harms none of the user's files.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from safe_modules._saves import disk, marker, names
from safe_modules._saves import manifest as manifests
from safe_modules._saves.folder import PREVIOUS, is_uncommitted, previous_in

# Of the files that no save is known to have written, the newest small ones are copied, in case a hook rewrites them.
_NEWEST_COPIED, _SMALL = 100, 1 << 20
_MOST_FILES_OF_AN_UNKNOWN_FOLDER = 1000


def what_the_disk_lacks(folder: Path) -> str | None:
    """Folders come first: a bucket that cannot rename them may not let us delete a trial file either."""
    scratch, lacking = Path(disk.scratch_name(folder)), "rename folders"
    scratch.mkdir()
    try:
        scratch, lacking = scratch.rename(disk.scratch_name(folder)), "make hard links"
        (scratch / "a").touch()
        os.link(scratch / "a", scratch / "b")
    except OSError as error:
        if disk.is_full(error):
            raise
        return lacking
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return None


def set_aside(folder: Path, *, shards_are_replaced: bool) -> None:
    """Only once the subfolder is complete does it get its name."""
    records = [] if is_uncommitted(folder) else manifests.all_in(folder)
    is_deeper = any((folder / f"adapter_model.{suffix}").exists() for suffix in ("safetensors", "bin"))
    scratch = disk.scratch_name(folder)
    os.makedirs(building := f"{scratch}/{PREVIOUS}")
    try:
        for name, how in _plan(folder, records, shards_are_replaced):
            if "/" in name:
                os.makedirs(f"{building}/{os.path.dirname(name)}", exist_ok=True)
            _keep(f"{folder}/{name}", f"{building}/{name}", "../" * (name.count("/") + 1 + is_deeper) + name, how)
        disk.sync([building])
        disk.discard(folder / PREVIOUS)
        os.rename(scratch if is_deeper else building, folder / PREVIOUS)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _plan(folder: Path, records: list[manifests.Manifest], shards_are_replaced: bool) -> Iterator[tuple[str, str]]:
    """Each name, and whether to "link" it, "copy" it or "point" at it."""
    listed = {name for record in records for name in record.files}
    known_folders = {name.partition("/")[0] for name in listed}
    began = records[0].began if records else None
    ended = max((record.last_modified() for record in records), default=0)
    unknown: list[tuple[int, str]] = []
    for name, entry in _entries(folder, known_folders):
        last_part = entry.name
        if disk.is_ours(last_part):
            is_outdated = last_part.startswith(manifests.NAME.removesuffix("json")) and not records
            if last_part.endswith(".json") and last_part != marker.NAME and not is_outdated:
                yield name, "copy"  # Whoever restores a backup over the folder would write through a link.
        elif not entry.is_file():
            yield name, "point"
        elif last_part.endswith(".distcp"):
            yield name, "link" if shards_are_replaced else "copy"
        elif name in listed or (began is None and names.kind_of(name)):
            # Format 1 also lists what hooks wrote by other means than the writers that we watch.
            is_replaced = not names.is_text(name) and (began is not None or names.kind_of(name))
            yield name, "link" if is_replaced else "copy"
        else:
            with contextlib.suppress(FileNotFoundError):
                status = entry.stat()
                if began is not None and began <= status.st_mtime_ns <= ended:
                    yield name, "copy"
                elif status.st_size <= _SMALL:
                    unknown.append((-status.st_mtime_ns, name))
                else:
                    yield name, "link"
    yield from ((name, "copy" if n < _NEWEST_COPIED else "link") for n, (_, name) in enumerate(sorted(unknown)))


def _entries(folder: Path, known_folders: set[str]) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """A subfolder that is another checkpoint, or is large and no part of this one, is not entered."""
    for entry in list(os.scandir(folder)):
        if disk.is_ours(entry.name) or not os.path.isdir(entry):
            yield entry.name, entry
        elif entry.name in known_folders or names.kind_of(f"{entry.name}/file"):
            yield from _below(entry, entry.name)
        elif entry.is_symlink() or os.path.exists(f"{entry.path}/{manifests.NAME}"):
            yield entry.name, entry
        else:
            below = []
            with contextlib.suppress(PermissionError):
                below = list(itertools.islice(_below(entry, entry.name), _MOST_FILES_OF_AN_UNKNOWN_FOLDER + 1))
            yield from below if 0 < len(below) <= _MOST_FILES_OF_AN_UNKNOWN_FOLDER else [(entry.name, entry)]


def _below(folder: os.DirEntry[str], prefix: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False) and not disk.is_ours(entry.name):
                yield from _below(entry, f"{prefix}/{entry.name}")
            else:
                yield f"{prefix}/{entry.name}", entry


def _keep(source: str, target: str, way_back: str, how: str) -> None:
    """Another user's file may refuse a link, or a read. It is then copied if it holds state, and else pointed at."""
    if how == "link" and _works(os.link, os.path.realpath(source) if os.path.islink(source) else source, target):
        return
    if (how == "copy" or (how == "link" and names.is_state(os.path.basename(source)))) and _works(
        _copy, source, target
    ):
        return
    _works(os.symlink, way_back, target)


def _copy(source: str, target: str) -> None:
    disk.sync([shutil.copy2(source, target)])


def _works(operation: Callable[[str, str], object], source: str, target: str) -> bool:
    try:
        operation(source, target)
    except OSError as error:
        if disk.is_full(error):
            raise
        return isinstance(error, FileNotFoundError)  # Another rank is replacing its own.
    return True


def changed_since(folder: Path) -> list[str]:
    """The linked files that something wrote in place after all."""
    if not marker.has_its_time(folder):
        return []
    previous = previous_in(folder)
    then = previous.stat().st_mtime_ns
    files = disk.walk(previous, enter=lambda name: not (previous / name).is_symlink())
    return [
        name for name in files if not (previous / name).is_symlink() and (previous / name).stat().st_mtime_ns > then
    ]
