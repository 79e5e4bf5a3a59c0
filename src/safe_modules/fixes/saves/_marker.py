"""The file that says that a save into its folder has begun. docs/checkpoints.md describes the format."""

from __future__ import annotations

import fnmatch
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safe_modules._runtime import signals
from safe_modules.fixes.saves import _disk, _formats, _manifest, _names

NAME = f"{_disk.OUR_PREFIX}saving.json"
_FORMAT = 2
_SIZE_LIMIT = 1 << 22


def write(folder: Path, save_id: str, ends_with: Mapping[str, int], old: _manifest.Manifest | None) -> int:
    """Returns the time by the disk's clock. `ends_with` counts, by pattern, the files that the library writes last."""
    path = folder / NAME
    if _disk.exists(path) and not os.access(path, os.W_OK):  # Another user's save has left it.
        (own := Path(_disk.scratch_name(folder))).touch()
        own.replace(path)
    with path.open("w") as file:  # In place, since a torn folder must not be without one for a moment.
        began = os.fstat(file.fileno()).st_mtime_ns
        content = {"format": _FORMAT, "id": save_id, "began": began, "ends_with": ends_with}
        json.dump({**content, "over": old and [old.id, old.began]}, file)
    with signals.ignoring(OSError):  # A marker that still has this time has not been copied.
        os.utime(path, ns=(began, began))
    _disk.sync([path, folder])
    return began


def read(folder: Path) -> dict[str, Any] | None:
    """`None` if there is none. One that cannot be read is empty, and marks the folder all the same."""
    try:
        content = _manifest.read_json(folder / NAME, _SIZE_LIMIT)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        signals.pass_on(error)
        return {}
    return content if isinstance(content, dict) else {}


def is_committed(marker: dict[str, Any], manifest: _manifest.Manifest | None) -> bool:
    """Whether the manifest is another than the one that the save found: its own, or that of a restored backup.

    The marker stays if the kill came just after the commit, or the disk lets nothing be deleted.
    """
    return manifest is not None and "over" in marker and marker["over"] != [manifest.id, manifest.began]


def has_its_time(folder: Path) -> bool:
    """If not, the folder is a copy, and its files' times say nothing of when they were saved."""
    marker = read(folder)
    return marker is not None and (folder / NAME).stat().st_mtime_ns == marker.get("began")


def was_finished(folder: Path, marker: dict[str, Any], previous: Path) -> bool:
    """A marker outlives its save if the kill came after the last file, or an unpatched job has since saved here."""
    try:
        if "format" not in marker:
            return _was_finished_in_format_1(folder, marker["last"], previous)
        began, listing = marker["began"], os.listdir(folder)
        if marker["format"] != _FORMAT or not has_its_time(folder) or not marker["ends_with"]:
            return False
        for pattern, count in marker["ends_with"].items():
            new = [name for name in fnmatch.filter(listing, pattern) if (folder / name).stat().st_mtime_ns > began]
            if len(new) < count or not all(_formats.is_well_formed(folder / name, quickly=True) for name in new):
                return False
        return True
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        signals.pass_on(error)
        return False


def wrote_nothing(folder: Path, marker: dict[str, Any]) -> bool:
    """Whether the save was stopped before it had touched the checkpoint that it found, as during a long gather."""
    with signals.ignoring(OSError, KeyError, TypeError):
        records = _manifest.all_in(folder)
        if not records or not marker["id"]:  # With no id, it marks a deletion.
            return False
        listed = {name: entry for record in reversed(records) for name, entry in record.files.items()}
        ended = max(record.last_modified() for record in records)
        files = filter(
            _names.is_state, _disk.walk(folder, enter=lambda name: _names.kind_of(f"{name}/file") is not None)
        )
        found = {name: _disk.fresh_stat(folder / name) for name in {*files, *listed}}
        return (
            ended < marker["began"]
            and all(status.st_mtime_ns <= ended for status in found.values())
            and all(found[name].st_mtime_ns == entry["modified"] for name, entry in listed.items())
            and all(found[name].st_size == entry["size"] for name, entry in listed.items())
            and all((folder / name / ".metadata").is_file() for name in _names.sharded_folders(folder))
        )
    return False


def _was_finished_in_format_1(folder: Path, last: list[str], previous: Path) -> bool:
    """Such a save emptied the old files first."""
    if not last or not all(_formats.is_well_formed(folder / name) for name in last):
        return False
    if all(
        (previous / n).exists() and (previous / n).stat().st_mtime_ns == (folder / n).stat().st_mtime_ns for n in last
    ):
        return False  # The kill came before the save touched anything.
    files = _disk.walk(folder, enter=lambda name: _names.kind_of(f"{name}/file") is not None)
    state = (name for name in files if _names.is_state(name) and _names.kind_of(name) != "data order")
    return all(_formats.is_well_formed(folder / name) is not False for name in state)
