"""One rank's bookkeeping around a save into a folder.

The library writes where it always does, so hooks and subclasses see the real path. What it may overwrite is first
linked into a subfolder, which loads use for as long as the marker is there.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from safe_modules.checkpoint._files import disk, names
from safe_modules.checkpoint._files import manifest as manifests
from safe_modules.checkpoint._files.folder import MARKER, PREVIOUS, Version
from safe_modules.checkpoint._files.manifest import Manifest


class Transaction:
    def __init__(self, folder: Path, is_foreign: Callable[[str], bool] = lambda name: False) -> None:
        """`is_foreign` tells the files that other ranks commit on their own."""
        self._folder, self._previous = folder, folder / PREVIOUS
        self._is_foreign = is_foreign
        self._old_entries: manifests.Entries = {}
        self._users_folders: set[str] = set()
        self._before: dict[str, tuple[int, ...]] = {}

    def begin(self, keep: Version | None, last: Sequence[str]) -> None:
        """`keep` is the checkpoint that must survive. `last` names the files that the library writes last."""
        source = self._folder if keep is None else keep.path(self._folder)
        old = manifests.read_if_sound(source / manifests.NAME)
        self._old_entries = old.files if old else {}
        own_folders = {name.partition("/")[0] for name in self._old_entries}
        self._users_folders = {
            path.name
            for path in self._folder.iterdir()
            if path.is_dir() and path.name not in own_folders and not names.kind_of(f"{path.name}/file")
        }
        members = [name for name in self._snapshot() if name in self._old_entries or names.kind_of(name)]
        if keep is not None and not keep.is_previous:
            self._set_aside(members)
        disk.write_at_once(self._folder / MARKER, json.dumps({"last": list(last)}).encode())
        for name in sorted(members, key=lambda name: name not in last):
            if names.is_state(name) and not self._is_foreign(name):
                self._clear(name)
        self._before = self._snapshot()

    def _snapshot(self) -> dict[str, tuple[int, ...]]:
        files = disk.walk(self._folder, enter=lambda name: name not in self._users_folders)
        return {name: (stat.st_size, stat.st_mtime_ns, stat.st_ino) for name, stat in files}

    def _set_aside(self, members: list[str]) -> None:
        disk.discard(self._previous)
        if all(map(self._is_foreign, members)):
            return
        building = disk.temporary_name(self._previous)
        shutil.rmtree(building, ignore_errors=True)
        has_manifests = not (self._folder / MARKER).exists()
        for name in members + [
            path.name for path in self._folder.glob(f"{disk.OUR_PREFIX}*manifest*") if has_manifests
        ]:
            (building / name).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # Another rank is replacing its own.
                # Any other file stays in place, where a hook may append to it.
                (disk.link if names.is_state(name) else shutil.copy2)(self._folder / name, building / name)
        building.rename(self._previous)

    def _clear(self, name: str) -> None:
        """An empty file holds the place, so that a script which looks for it does not decide to start afresh."""
        if "/" in name:
            (self._folder / name).unlink(missing_ok=True)
        else:
            disk.write_at_once(self._folder / name, b"")

    def written(self) -> list[str]:
        changed = (name for name, stat in self._snapshot().items() if self._before.get(name) != stat)
        # A file that was there and is no part of a checkpoint is the user's, such as a log that has grown.
        ours = (n for n in changed if names.is_state(n) or n in self._old_entries or n not in self._before)
        return sorted(name for name in ours if not self._is_foreign(name) and not name.endswith(".log"))

    def commit(self, manifest: Manifest) -> None:
        self._put_back_the_rest(manifest)
        manifests.write(manifest, self._folder / manifests.NAME)
        (self._folder / MARKER).unlink(missing_ok=True)
        disk.sync([self._folder, self._folder.parent])

    def _put_back_the_rest(self, manifest: Manifest) -> None:
        """What this save did not write stays, as on stock, unless it is the last save's and a load would mix it in."""
        after = self._snapshot()
        kept = dict(disk.walk(self._previous)) if self._previous.is_dir() else {}
        rewritten_folders = {name.partition("/")[0] for name in manifest.files if names.kind_of(name)}
        for name in (kept.keys() | after.keys()) - manifest.files.keys():
            is_vacant = after[name][0] == 0 if name in after else "/" in name
            if not is_vacant or not names.is_state(name) or self._is_foreign(name):
                continue
            is_last_saves = name in kept and kept[name].st_mtime_ns == self._old_entries.get(name, {}).get("modified")
            is_outdated = names.kind_of(name) and (is_last_saves or name.partition("/")[0] in rewritten_folders)
            if name in kept and not is_outdated:
                disk.link(self._previous / name, self._folder / name)
            elif names.kind_of(name):
                (self._folder / name).unlink(missing_ok=True)

    def end(self) -> None:
        """Once every disk has committed."""
        disk.discard(self._previous)

    def undo(self) -> None:
        """Frees the space of a save that failed. If this fails too, the marker stays and loads are still right."""
        with contextlib.suppress(OSError):
            last = json.loads((self._folder / MARKER).read_bytes())["last"]
            for name in sorted(self.written(), key=lambda name: name not in last):
                if names.is_state(name):
                    (self._folder / name).unlink()
            if self._previous.is_dir():
                (self._folder / manifests.NAME).unlink(missing_ok=True)
                kept = [name for name, _ in disk.walk(self._previous) if not self._is_foreign(name)]
                kept += [name for name in os.listdir(self._previous) if name.endswith("manifest.json")]
                for name in sorted(kept, key=lambda name: name in last):
                    disk.link(self._previous / name, self._folder / name)
                (self._folder / MARKER).unlink()
                self.end()


def delete(folder: Path) -> None:
    """Delete a checkpoint so that no moment of it passes for a whole one."""
    with contextlib.suppress(OSError):  # On a full disk it must still go.
        disk.write_at_once(folder / MARKER, b'{"last": []}')
    for path in sorted(folder.iterdir(), key=lambda path: path.name == MARKER):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    folder.rmdir()
