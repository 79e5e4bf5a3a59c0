"""The commit protocol that accelerate's and Trainer's saves share.

The library writes where it always does, so hooks and subclasses see the real path. What it may overwrite is first
linked into a subfolder, which loads use for as long as the marker is there.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from safe_modules._runtime.ranks import Ranks
from safe_modules._saves import dcp, disk, names
from safe_modules._saves import manifest as manifests
from safe_modules._saves.folder import MARKER, PREVIOUS, Version, common_version, versions
from safe_modules._saves.manifest import Manifest

Result = TypeVar("Result")

_CLAIM = f".{disk.OUR_PREFIX}claim."


class Save(NamedTuple):
    folder: Path
    saver: str
    fixes: list[str]

    last: Sequence[str] = ()
    """The files that the library writes last, one for each rank that is waited for."""


def save_together(save: Save, write: Callable[[], Result], ranks: Ranks) -> Result:
    """Commit once every rank has written. On each disk, the first rank to arrive keeps the books."""
    folder = save.folder
    offers = ranks.gather(lambda: (uuid.uuid4().hex, versions(folder)))
    save_id, held = offers[0][0], ranks.mine(offers)[1]
    keep = common_version(held, [theirs for _, theirs in offers]) or next(iter(held), None)
    claim, books = folder / f"{_CLAIM}{save_id}", Transaction(folder)

    def begin() -> bool:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            claim.touch(exist_ok=False)
        except FileExistsError:
            return False
        books.begin(keep, save.last)
        return True

    is_keeper = ranks.mine(ranks.gather(begin))
    for old_claim in folder.glob(f"{_CLAIM}*") if is_keeper else ():
        old_claim.unlink()
    result = ranks.run_library(f"save/{save_id}", write, books.undo if is_keeper else lambda: None)
    listings = ranks.gather(lambda: books.written() if is_keeper else [])
    written = ranks.mine(listings)

    def describe_my_share() -> manifests.Entries:
        mine = {name for listing in listings for name in listing if names.owner_of(name) == ranks.rank}
        return manifests.describe(folder, (n for n in mine if not n.endswith(".distcp") and (folder / n).is_file()))

    entries = {name: entry for share in ranks.gather(describe_my_share) for name, entry in share.items()}
    ranks.gather(lambda: books.commit(_manifest(save, save_id, ranks, written, entries)) if is_keeper else None)
    # So that no rank's next save or load meets it half gone.
    ranks.gather(lambda: books.end() if is_keeper else None)
    return result


def save_alone(save: Save, point: str, write: Callable[[], Result], ranks: Ranks) -> Result:
    """Commit the shared files without waiting. `point` names the moment in training, alike on every rank."""
    books = Transaction(save.folder, is_foreign=lambda name: names.owner_of(name) not in (None, ranks.rank))
    save.folder.mkdir(parents=True, exist_ok=True)
    books.begin(next(iter(versions(save.folder)), None), save.last)
    result = ranks.run_library(point, write, books.undo)
    books.commit(_manifest(save, point, ranks, books.written(), {}))
    books.end()
    return result


def save_rank_files(save: Save, point: str, ranks: Ranks, write: Callable[[Path], object]) -> None:
    """Commit the files of a rank that the main rank does not wait for. `write` is given a private folder."""
    private = save.folder / f".{disk.OUR_PREFIX}rank{ranks.rank}"
    shutil.rmtree(private, ignore_errors=True)
    private.mkdir(parents=True)
    try:
        write(private)
        own = [name for name in os.listdir(private) if names.owner_of(name) == ranks.rank]
        entries, path = manifests.describe(private, own), save.folder / manifests.rank_name(ranks.rank)
        path.unlink(missing_ok=True)  # Files with no manifest count as stale, and with the wrong one as damaged.
        # Every rank writes the scaler's state, but only a node without the main rank needs a second copy.
        has_main_rank = (save.folder / MARKER).exists() or (save.folder / "random_states_0.pkl").exists()
        for name in own if has_main_rank else os.listdir(private):
            (private / name).replace(save.folder / name)
        manifests.write(manifests.new(point, save.saver, ranks.rank, ranks.size, save.fixes, entries), path)
    finally:
        shutil.rmtree(private, ignore_errors=True)


def _manifest(
    save: Save, save_id: str, ranks: Ranks, written: list[str], known: manifests.Entries
) -> manifests.Manifest:
    known = dict(known)
    for name in written:
        if name.endswith(f"/{dcp.MANIFEST}") and (inner := manifests.read_if_sound(save.folder / name)):
            prefix = name.removesuffix(dcp.MANIFEST)  # Its ranks have hashed their shards already.
            known |= {prefix + shard: entry for shard, entry in inner.files.items()}
    known |= manifests.describe(save.folder, (name for name in written if name not in known), is_alone=True)
    files = {name: known[name] for name in written}
    return manifests.new(save_id, save.saver, 0 if ranks.has_peers else ranks.rank, ranks.size, save.fixes, files)


class Transaction:
    """One rank's bookkeeping around a save into a folder."""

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
