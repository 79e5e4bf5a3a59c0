"""Which whole checkpoints a folder holds. Only reads, so it is safe beside a save and on a read-only disk."""

from __future__ import annotations

import os
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from safe_modules.fixes.saves import _disk, _manifest, _marker, _names

PREVIOUS = f".{_disk.OUR_PREFIX}previous"
TRAINERS_MARKER = "checkpoint-is-incomplete.txt"

TRAINER_SERIES = r"checkpoint-(\d+)"
ACCELERATE_SERIES = r"\D*(\d+).*"  # accelerate counts any name with a digit.


class Version(NamedTuple):
    id: str
    """The save that wrote it. Empty if it has no manifest."""

    is_previous: bool = False
    """It is what an overwriting save set aside."""

    def path(self, folder: Path) -> Path:
        return previous_in(folder) if self.is_previous else folder

    @property
    def number(self) -> int:
        """The id, as ranks can send it in a tensor. Never 0."""
        return zlib.crc32(ascii(self.id).encode()) + 1


def previous_in(folder: Path) -> Path:
    """One with an adapter is a level deeper, since Trainer would load such a subfolder as a further adapter."""
    deeper = folder / PREVIOUS / PREVIOUS
    return deeper if _disk.is_folder(deeper) else folder / PREVIOUS


def versions(folder: Path, *, is_finished: bool | None = None) -> list[Version]:
    """Newest first. There are two only if a save was stopped around its commit.

    `is_finished` is the verdict on a save that left no manifest, where another rank has spared this one the search.
    """
    found, mark, manifest = [], _marker.read(folder), _manifest.read_if_sound(folder / _manifest.NAME)
    if _disk.exists(folder / TRAINERS_MARKER) and (manifest is None or manifest.began is None):
        pass  # Trainer puts it around a save on a signal. Where ours are there, they are more exact.
    elif mark is None or _marker.is_committed(mark, manifest):
        found.append(Version(manifest.id if manifest else ""))
    elif _is_whole_though_marked(folder, mark) if is_finished is None else is_finished:
        found.append(Version(""))
    if _disk.is_folder(folder / PREVIOUS):
        manifest = _manifest.read_if_sound(previous_in(folder) / _manifest.NAME)
        found.append(Version(manifest.id if manifest else "", is_previous=True))
    return found


def _is_whole_though_marked(folder: Path, mark: dict[str, Any]) -> bool:
    if _marker.was_finished(folder, mark, folder / PREVIOUS):
        return True
    return not _disk.is_folder(folder / PREVIOUS) and _marker.wrote_nothing(folder, mark)


def is_uncommitted(folder: Path) -> bool:
    """Whether a save has begun here since the manifests were written."""
    mark = _marker.read(folder)
    return mark is not None and not _marker.is_committed(mark, _manifest.read_if_sound(folder / _manifest.NAME))


def is_torn(folder: str | Path) -> bool:
    """Whether it is marked, and holds nothing whole. For any other folder this is quick."""
    is_marked = _disk.exists(f"{folder}/{_marker.NAME}") or _disk.exists(f"{folder}/{TRAINERS_MARKER}")
    return is_marked and not versions(Path(folder))


def has_begun(folder: Path) -> bool:
    """False for a folder that was made for a save, and holds no more than what ranks write ahead of the main one."""
    if _disk.exists(folder / _manifest.NAME) or _disk.is_folder(folder / PREVIOUS):
        return True
    with os.scandir(folder) as entries:
        others = (entry.name for entry in entries if not _disk.is_ours(entry.name))
        return any(_names.kind_of(name) not in ("random", "data order", "scaler") for name in others)


def is_resumable(folder: Path) -> bool:
    return has_begun(folder) and not is_torn(folder)


def suits_trainer(folder: Path) -> bool:
    """False for one that an unpatched Trainer did not finish. With a manifest, a missing file is damage instead."""
    return any(_disk.exists(folder / name) for name in (_manifest.NAME, "trainer_state.json", PREVIOUS))


def _is_a_folder(entry: os.DirEntry[str]) -> bool:
    """With no call to the disk, except for a link, which may lead in a circle."""
    return _disk.is_folder(entry) if entry.is_symlink() else entry.is_dir()


def numbered(parent: Path, pattern: str) -> list[tuple[int, str]]:
    """The folders of a series, oldest first."""
    with os.scandir(parent) as entries:
        matches = [match for entry in entries if (match := re.fullmatch(pattern, entry.name)) and _is_a_folder(entry)]
    return sorted((int(match[1]), match[0]) for match in matches if not _disk.is_ours(match[0]))
