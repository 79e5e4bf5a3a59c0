"""Which whole checkpoints a folder holds. Only reads, so it is safe beside a save and on a read-only disk."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from safe_modules._saves import disk, formats, names
from safe_modules._saves import manifest as manifests

MARKER = f"{disk.OUR_PREFIX}saving.json"
PREVIOUS = f".{disk.OUR_PREFIX}previous"
_TRAINERS_MARKER = "checkpoint-is-incomplete.txt"

TRAINER_SERIES = r"checkpoint-(\d+)"
ACCELERATE_SERIES = r"\D*(\d+).*"  # accelerate counts any name with a digit.


class Version(NamedTuple):
    id: str
    """The save that wrote it. Empty if it has no manifest."""

    is_previous: bool = False
    """It is what an overwriting save set aside."""

    def path(self, folder: Path) -> Path:
        return folder / PREVIOUS if self.is_previous else folder


def versions(folder: Path) -> list[Version]:
    """Newest first. There are two only if a save was stopped just after its commit."""
    found = [] if is_torn(folder) else [Version("" if (folder / MARKER).exists() else _id(folder))]
    return found + ([Version(_id(folder / PREVIOUS), is_previous=True)] if (folder / PREVIOUS).is_dir() else [])


def common_version(mine: Sequence[Version], everyones: Sequence[Sequence[Version]]) -> Version | None:
    """Node-local disks commit one by one, so a restart takes the newest save that all of them have."""
    shared = (version.id for version in everyones[0] if all(version.id in dict(theirs) for theirs in everyones))
    chosen = next(shared, None)
    return next((version for version in mine if version.id == chosen), None)


def _id(folder: Path) -> str:
    manifest = manifests.read_if_sound(folder / manifests.NAME)
    return manifest.id if manifest else ""


def is_torn(folder: Path) -> bool:
    return (folder / _TRAINERS_MARKER).exists() or ((folder / MARKER).exists() and not _was_finished(folder))


def _was_finished(folder: Path) -> bool:
    """A marker outlives its save if the kill came after the last file, or an unpatched job has since saved here."""
    try:
        last = json.loads((folder / MARKER).read_bytes())["last"]
        if not last or not all(formats.is_well_formed(folder / name) for name in last):
            return False
        if all(_is_set_aside(folder, name) for name in last):  # The kill came before the save touched anything.
            return False
        files = disk.walk(folder, enter=lambda name: names.kind_of(f"{name}/file") is not None)
        state = (name for name, _ in files if names.is_state(name) and names.kind_of(name) != "data order")
        return all(formats.is_well_formed(folder / name) is not False for name in state)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _is_set_aside(folder: Path, name: str) -> bool:
    kept = folder / PREVIOUS / name
    return kept.exists() and kept.stat().st_mtime_ns == (folder / name).stat().st_mtime_ns


def has_begun(folder: Path) -> bool:
    """False for a folder that was made for a save, and got no further."""
    if (folder / manifests.NAME).exists() or (folder / PREVIOUS).is_dir():
        return True
    if re.fullmatch(TRAINER_SERIES, folder.name):
        return (folder / "trainer_state.json").exists()
    return any(disk.OUR_PREFIX not in name and names.kind_of(name) != "random" for name in os.listdir(folder))


def resumable(folder: Path) -> list[Version]:
    return versions(folder) if has_begun(folder) else []


def numbered(parent: Path, pattern: str) -> list[tuple[int, Path]]:
    """The folders of a series, oldest first."""
    matches = ((re.fullmatch(pattern, path.name), path) for path in parent.iterdir() if path.is_dir())
    return sorted((int(match[1]), path) for match, path in matches if match)
