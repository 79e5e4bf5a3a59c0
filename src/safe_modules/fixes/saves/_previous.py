"""Keeps the whole of a checkpoint in a hidden subfolder while a save overwrites it. The originals stay as they are.

A hard link costs nothing, and keeps the old bytes if the file is then replaced. A file that is written in place needs
a copy. Names and times only choose between the two, so a wrong guess harms none of the user's files.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from safe_modules._runtime import signals
from safe_modules.fixes.saves import _access, _disk, _manifest, _marker, _names
from safe_modules.fixes.saves._folder import PREVIOUS, is_uncommitted, previous_in

# The folder may also hold a run's logs and samples. Of what no save is known to have written, only so much is kept.
_OTHER_ENTRIES, _OTHER_ENTRIES_OF_A_FOLDER, _OTHER_BYTES_COPIED = 200, 64, 32 << 20


def what_the_disk_lacks(folder: Path) -> str | None:
    """Folders come first: a bucket that cannot rename them may not let us delete a trial file either."""
    scratch, lacking = Path(_disk.scratch_name(folder)), "rename folders"
    _disk.make_scratch_folder(str(scratch))
    try:
        scratch, lacking = scratch.rename(_disk.scratch_name(folder)), "make hard links"
        (scratch / "a").write_bytes(b"")
        os.link(scratch / "a", scratch / "b")
    except OSError as error:
        if _disk.is_full(error) or signals.is_a_handlers(error):
            raise
        return lacking
    finally:
        _disk.remove_tree(scratch)
    return None


def set_aside(folder: Path, *, shards_are_replaced: bool) -> bool:
    """Only once the subfolder is complete does it get its name. `False` if the disk has no room for two versions."""
    plan = _Plan(folder, [] if is_uncommitted(folder) else _manifest.all_in(folder), shards_are_replaced)
    if _disk.lacks_room(folder, plan.size):
        _disk.discard(folder / PREVIOUS)
        return False
    is_deeper = any((folder / f"adapter_model.{suffix}").exists() for suffix in ("safetensors", "bin"))
    scratch = _disk.scratch_name(folder)
    _access.make_folder(scratch, like=folder)
    try:
        _access.make_folder(building := f"{scratch}/{PREVIOUS}", like=folder)
        for below in sorted({each for name in plan.ways if "/" in name for each in Path(name).parents[:-1]}):
            _access.make_folder(f"{building}/{below}", like=folder / below)
        for name, how in plan.ways.items():
            _keep(f"{folder}/{name}", f"{building}/{name}", "../" * (name.count("/") + 1 + is_deeper) + name, how)
        _disk.sync([building])
        _disk.discard(folder / PREVIOUS)
        os.rename(scratch if is_deeper else building, folder / PREVIOUS)
    finally:
        _disk.remove_tree(scratch)
    return True


class _Plan:
    """Creating one chooses what is kept of a folder, and how."""

    def __init__(self, folder: Path, records: list[_manifest.Manifest], shards_are_replaced: bool) -> None:
        self.ways: dict[str, str] = {}
        """By name, whether to "link" it, "copy" it or "point" at it."""
        self.size = 0
        """The room that the next version and our copies will take."""
        self._records, self._shards_are_replaced = records, shards_are_replaced
        self._began = records[0].began if records else None
        self._ended = max((record.last_modified() for record in records), default=0)
        self._entries_left, self._bytes_left = _OTHER_ENTRIES, _OTHER_BYTES_COPIED
        listed = {name: entry["size"] for record in records for name, entry in record.files.items()}
        for name, size in listed.items():
            self._add_saved(name, size)
        self._listed_folders = {name.partition("/")[0] for name in listed if "/" in name}
        with os.scandir(folder) as entries:
            others = [entry for entry in entries if entry.name not in listed and not self._add_if_a_part(entry)]
        # A hook's file has one name, while samples and logs come in numbered series.
        series = collections.Counter(map(_series_of, others))
        for entry in sorted(others, key=lambda entry: (series[_series_of(entry)], entry.name)):
            if self._entries_left > 0:
                self._add_other(entry)

    def _add_saved(self, name: str, size: int) -> None:
        # Format 1 also lists what hooks wrote by other means than the writers that we watch.
        is_replaced = not _names.is_text(name) and (self._began is not None or _names.kind_of(name))
        self.ways[name] = "link" if is_replaced else "copy"
        self.size += size

    def _add_if_a_part(self, entry: os.DirEntry[str]) -> bool:
        """Whether the entry is ours, or the library's by its name."""
        name = entry.name
        if _disk.is_ours(name):
            self._add_file(name, entry)
        elif _names.kind_of(name) and (self._began is None or _names.owner_of(name) is not None) and entry.is_file():
            self._add_saved(name, _disk.size_of(entry)) if self._began is None else self._add_file(name, entry)
        elif _names.kind_of(f"{name}/file") and _disk.is_folder(entry) and not self._is_another_checkpoint(entry):
            for inner, each in _below(entry, name):
                self._add_file(inner, each)
        else:
            return False
        return True

    def _is_another_checkpoint(self, entry: os.DirEntry[str]) -> bool:
        return entry.name not in self._listed_folders and _disk.exists(f"{entry.path}/{_manifest.NAME}")

    def _add_other(self, entry: os.DirEntry[str]) -> None:
        """A subfolder that is another checkpoint, or is large and no part of this one, gets a symbolic link."""
        is_part = entry.name in self._listed_folders
        found = [(entry.name, entry)]
        if _disk.is_folder(entry) and (is_part or not (entry.is_symlink() or self._is_another_checkpoint(entry))):
            # The shards of a distributed checkpoint are of use only together.
            limit = None if _disk.exists(f"{entry.path}/.metadata") else _OTHER_ENTRIES_OF_A_FOLDER + 1
            with contextlib.suppress(PermissionError):
                below = list(itertools.islice(_below(entry, entry.name), limit))
                self._entries_left -= len(below)
                found = below if is_part or 0 < len(below) != limit else found
        self._entries_left -= 1
        for name, each in found:
            self._add_file(name, each)

    def _add_file(self, name: str, entry: os.DirEntry[str]) -> None:
        if name in self.ways:
            return
        if _disk.is_ours(entry.name):
            is_outdated = entry.name.startswith(_manifest.NAME.removesuffix("json")) and not self._records
            if entry.name.endswith(".json") and entry.name != _marker.NAME and not is_outdated:
                self.ways[name] = "copy"  # Whoever restores a backup over the folder would write through a link.
        elif not entry.is_file():
            self.ways[name] = "point"
        elif entry.name.endswith(".distcp"):
            self.ways[name] = "link" if self._shards_are_replaced else "copy"
            self.size += _disk.size_of(entry)
        elif self._began is None and _names.kind_of(name):
            self._add_saved(name, _disk.size_of(entry))
        else:
            with contextlib.suppress(FileNotFoundError):
                self._add_unknown(name, entry.stat())

    def _add_unknown(self, name: str, status: os.stat_result) -> None:
        """A hook may write it in place, as is likely if it changed during the last save."""
        has_changed = self._began is not None and self._began <= status.st_mtime_ns <= self._ended
        is_copied = has_changed or status.st_size <= self._bytes_left
        self.ways[name] = "copy" if is_copied else "link"
        self.size += status.st_size * is_copied
        self._bytes_left -= status.st_size * (is_copied and not has_changed)


def _series_of(entry: os.DirEntry[str]) -> str:
    return re.sub(r"\d+", "", entry.name)


def _below(folder: os.DirEntry[str], prefix: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False) and not _disk.is_ours(entry.name):
                yield from _below(entry, f"{prefix}/{entry.name}")
            else:
                yield f"{prefix}/{entry.name}", entry


def _keep(source: str, target: str, way_back: str, how: str) -> None:
    """Another user's file may refuse a link, or a read. It is then copied if it holds state, and else pointed at."""
    if how == "link" and _works(os.link, os.path.realpath(source) if os.path.islink(source) else source, target):
        return
    if (how == "copy" or (how == "link" and _names.is_state(os.path.basename(source)))) and _works(
        _copy, source, target
    ):
        return
    _works(os.symlink, way_back, target)


def _copy(source: str, target: str) -> None:
    shutil.copyfile(source, target)
    with signals.ignoring(OSError):
        shutil.copystat(source, target)
    _access.give(_access.of(source), target)
    _disk.sync([target])


def _works(operation: Callable[[str, str], object], source: str, target: str) -> bool:
    try:
        operation(source, target)
    except OSError as error:
        if _disk.is_full(error) or signals.is_a_handlers(error):
            raise
        return isinstance(error, FileNotFoundError)  # Another rank is replacing its own.
    return True


def detach(folder: Path, name: str) -> None:
    """Turn a link into a copy, as the file is about to be written in place. If that is refused, a load will tell."""
    live, kept, scratch = folder / name, previous_in(folder) / name, _disk.scratch_name(folder)
    try:
        with signals.ignoring(OSError):
            if kept.samefile(live) and kept.resolve() != live.resolve():
                _copy(str(kept), scratch)
                if kept.samefile(live):  # Or else another rank was faster, and has begun to write what we copied.
                    os.replace(scratch, kept)
    finally:
        with signals.ignoring(OSError):
            os.unlink(scratch)


def changed_since(folder: Path) -> list[str]:
    """The linked files that something wrote in place after all."""
    if not _marker.has_its_time(folder):
        return []
    previous = previous_in(folder)
    then = min(path.stat().st_mtime_ns for path in (previous, folder / _marker.NAME))  # `detach` advances the first.
    files = _disk.walk(previous, enter=lambda name: not (previous / name).is_symlink())
    return [
        name for name in files if not (previous / name).is_symlink() and (previous / name).stat().st_mtime_ns > then
    ]
