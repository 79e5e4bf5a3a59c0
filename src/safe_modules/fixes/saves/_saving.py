"""The commit protocol that accelerate's, Trainer's and DeepSpeed's saves share.

Mark the folder, let the library write where it always does, and commit a manifest of what its writers were seen to
write. Nothing that was in the folder is emptied, moved or deleted. On each disk one rank, its committer, does the
marking and the commit. Rank 0 commits last, so what is whole on its disk is whole on all.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from safe_modules._runtime import signals
from safe_modules._runtime.events import Reporter
from safe_modules._runtime.ranks import Ranks
from safe_modules.fixes.saves import _disk, _formats, _manifest, _marker, _names, _previous, _replacing
from safe_modules.fixes.saves._folder import PREVIOUS, Version, is_uncommitted, versions

Result = TypeVar("Result")

_CLAIM = f".{_disk.OUR_PREFIX}claim."
_WRITTEN_IN_A_TICK, _WRITTEN_IN_A_SECOND = 1 << 20, 1 << 27  # Bytes.
_DCP_FIX = "torch.dcp-torn-overwrite"


class Save(NamedTuple):
    folder: Path
    saver: str
    fix: str
    fixes: list[str]

    signs: Sequence[str]
    """If one of these files exists, the folder holds a checkpoint of the library's."""

    ends_with: Mapping[str, int]
    """How many files of each pattern the library has written once it has finished."""

    is_sharded: bool = False
    """The library's save then has collectives of its own."""


class Writes:
    """What this rank writes into a save's folder. The wrappers of `torch.save` and safetensors tell it."""

    def __init__(self, save: Save, rank: int, left_to_main_rank: Callable[[str], bool] = lambda name: False) -> None:
        self._fix, self._rank, self._left_to_main_rank = save.fix, rank, left_to_main_rank
        self._folder = Path(os.path.abspath(save.folder))
        self._roots = {os.path.join(resolve(save.folder), "") for resolve in (os.path.abspath, os.path.realpath)}
        self.names: dict[str, None] = {}

    def name_of(self, path: str | os.PathLike[str]) -> str | None:
        """`None` for a path outside the folder."""
        path = os.path.abspath(path)
        return next((path.removeprefix(root) for root in self._roots if path.startswith(root)), None)

    def note(self, path: str | os.PathLike[str]) -> None:
        if name := self.name_of(path):
            self.names[name] = None

    def write(self, path: str, write: Callable[[str], Result]) -> Result:
        """A file that exists may have a link in the previous checkpoint, so it must not be written in place."""
        if self._left_to_main_rank(name := self.name_of(path) or ""):
            return write(os.devnull)
        self.note(path)
        if not _disk.exists(path):
            return write(path)

        def write_to(chosen: str) -> Result:
            if chosen == path:  # As for a teammate's file, which a new one could not stand in for.
                _previous.detach(self._folder, name)
            return write(chosen)

        return _replacing.write_at_once(path, write_to, Reporter(self._fix), self._fix, despite_links=True)

    def record_if_rewritten(self, path: str | os.PathLike[str]) -> None:
        """Once the save is over."""
        if (name := self.name_of(path)) in self.names:
            for manifest in (_manifest.NAME, _manifest.rank_name(self._rank)):
                record_edits(self._folder / manifest, only=name)


def save_together(
    save: Save, write: Callable[[Writes], Result], ranks: Ranks, after_commit: Callable[[], object] = lambda: None
) -> Result:
    """Commit once every rank has written, in three rounds where the ranks share a disk.

    `after_commit` runs on rank 0, before any rank returns.
    """
    book, writes = _Book(save, ranks), Writes(save, ranks.rank)
    place = zlib.crc32(os.fsencode(os.path.abspath(save.folder)))
    shared_parents = ranks.once("shared folders", set[str]) if ranks.has_peers else set()
    parent = os.path.abspath(save.folder.parent)

    def begin() -> list[int]:
        if not ranks.is_first:
            return [0, 0, 0, place, -place]
        token, keep = int.from_bytes(os.urandom(7), "big"), next(iter(versions(save.folder)), None)
        book.begin(f"{token:x}", keep)
        return [token, keep.number if keep else 0, parent in shared_parents, place, -place]

    token, kept, is_shared, highest, negated_lowest = ranks.meet(begin, 5)
    book.id, has_other_disks = f"{token:x}", False
    if ranks.has_peers and not (is_shared and highest == -negated_lowest):
        has_other_disks = _begin_on_other_disks(book, kept, ranks)
        if not has_other_disks:
            shared_parents.add(parent)

    def write_and_describe() -> Result:
        result = write(writes)
        book.describe(writes)
        return result

    def commit() -> None:
        book.commit()
        book.end()
        after_commit()

    result = ranks.run_library(f"save/{book.id}", write_and_describe, communicates=save.is_sharded)
    if has_other_disks:
        ranks.meet(lambda: None if ranks.is_first else book.commit())
    ranks.meet(lambda: commit() if ranks.is_first else None)
    if has_other_disks:
        ranks.meet(book.end)
    return result


def _begin_on_other_disks(book: _Book, kept: int, ranks: Ranks) -> bool:
    """Whether any rank cannot see rank 0's marker. Among those that see each other's claims, the lowest commits."""
    folder, claims = book.save.folder, f"{_CLAIM}{book.id}."
    own_claim = folder / f"{claims}{ranks.rank}"

    def is_elsewhere() -> bool:
        return not ranks.is_first and (_marker.read(folder) or {}).get("id") != book.id

    def claim() -> None:
        with book.carrying_on():
            if is_elsewhere():
                folder.mkdir(parents=True, exist_ok=True)
                own_claim.write_bytes(b"")

    def begin() -> None:
        # The claim has refreshed what NFS knows of the folder, so the marker may be there after all.
        if own_claim.exists() and is_elsewhere():
            rivals = (int(name.removeprefix(claims)) for name in os.listdir(folder) if name.startswith(claims))
            if min(rivals, default=ranks.rank) == ranks.rank:
                held = versions(folder)
                book.begin(book.id, next((v for v in held if v.number == kept), held[0] if held else None))

    if not ranks.meet(lambda: [is_elsewhere()], 1)[0]:
        return False
    try:
        ranks.meet(claim)
        ranks.meet(begin)
    finally:
        with signals.ignoring(OSError):
            own_claim.unlink()
    return True


def save_alone(
    save: Save,
    save_id: str,
    write: Callable[[Writes], Result],
    ranks: Ranks,
    *,
    is_committer: bool,
    has_other_committers: bool,
) -> Result:
    """Commit this rank's files without waiting for the others, which may not be saving at all."""
    book = _Book(save, ranks)
    if is_committer:
        book.begin(save_id, next(iter(versions(save.folder)), None))
    else:
        book.id = save_id
        with signals.ignoring(OSError):  # Files with no manifest count as stale, and with the wrong one as edited.
            (save.folder / _manifest.rank_name(ranks.rank)).unlink()

    def is_left_to_main_rank(name: str) -> bool:
        """Every rank writes these to one path. A rank that is ahead would do so before the old ones are set aside."""
        is_common = name == "scaler.pt" or name.startswith("dl_state_dict")
        return is_common and not is_committer and (save.folder / "random_states_0.pkl").exists()

    with book.unmarking_if_untouched():
        result = write(writes := Writes(save, ranks.rank, is_left_to_main_rank))
    book.describe(writes, may_share_the_folder=has_other_committers)
    book.commit()
    book.end()
    return result


class _Book:
    """One rank's record of one save. Only a rank that has called `begin` is a committer."""

    id = ""
    _began: int | None = None
    _old: _manifest.Manifest | None = None
    _was_whole = False

    def __init__(self, save: Save, ranks: Ranks) -> None:
        self.save, self._ranks = save, ranks
        self._entries: _manifest.Entries = {}

    @contextlib.contextmanager
    def carrying_on(self) -> Iterator[None]:
        """What the disk refuses us must not stop a save that it would allow the library, unless it is room."""
        try:
            yield
        except OSError as error:
            if _disk.is_full(error) or signals.is_a_handlers(error):
                raise
            if self.save.folder.is_dir():  # Otherwise the library has moved it, or will name the trouble itself.
                Reporter(self.save.fix).tell(
                    f"a save in {self.save.folder.parent} is not crash-safe, as the disk refused our record of it "
                    f"({error.strerror}). The library's own files are written as usual. "
                    "Check the disk's space and permissions."
                )

    def begin(self, save_id: str, keep: Version | None) -> None:
        """`keep` is the checkpoint that must survive."""
        self.id, folder = save_id, self.save.folder
        with self.carrying_on():
            folder.mkdir(parents=True, exist_ok=True)
            holds_one = any((folder / name).exists() for name in (_manifest.NAME, *self.save.signs))
            if holds_one or keep is None or keep.is_previous:
                _disk.sweep(folder)
            must_keep = holds_one and keep is not None and not keep.is_previous
            if lacking := _previous.what_the_disk_lacks(folder):
                _disk.tell_limit(Reporter(self.save.fix), folder, lacking)
            elif must_keep and not _previous.set_aside(folder, shards_are_replaced=_DCP_FIX in self.save.fixes):
                _disk.tell_of_no_room(Reporter(self.save.fix), folder)
        with self.carrying_on():
            self._old = _manifest.read_if_sound(manifest := folder / _manifest.NAME)
            if self._old is None and _disk.exists(manifest) and not os.access(manifest, os.R_OK):
                with signals.ignoring(OSError):  # The marker cannot name it, so its owner would take it for our commit.
                    manifest.unlink()
            self._was_whole = keep is not None and not keep.is_previous and bool(keep.id)
            self._began = _marker.write(folder, save_id, self.save.ends_with, self._old)

    @contextlib.contextmanager
    def unmarking_if_untouched(self) -> Iterator[None]:
        """Where nothing could be set aside, a save that fails before it writes must not lock out the old one."""
        try:
            yield
        except Exception:
            folder = self.save.folder
            with signals.ignoring(OSError):
                if self._was_whole and not (folder / PREVIOUS).exists():
                    listed = (item for record in _manifest.all_in(folder) for item in record.files.items())
                    if all(_is_unchanged(folder / name, entry) for name, entry in listed):
                        (folder / _marker.NAME).unlink()
            raise

    def describe(self, writes: Writes, *, may_share_the_folder: bool = False) -> None:
        """Of two committers in one folder the last writes the main manifest, so each needs one of its own too."""
        is_committer = self._began is not None
        has_the_cores = is_committer and not any("rank" in name for name in writes.names)
        self._entries = _manifest.describe(self.save.folder, writes.names, is_alone=has_the_cores)
        if self._entries and (may_share_the_folder or not is_committer):
            with self.carrying_on():
                _manifest.write(self._manifest(), self.save.folder / _manifest.rank_name(self._ranks.rank))

    def commit(self) -> None:
        if self._began is None:
            return
        folder = self.save.folder
        rewritten = [name for name, entry in self._entries.items() if _may_have_changed(folder / name, entry)]
        self._entries = {name: entry for name, entry in self._entries.items() if name not in rewritten}
        self._entries |= _manifest.describe(folder, rewritten, is_alone=True)
        for name, entry in self._old.files.items() if self._old else ():
            if name not in self._entries and _names.hides(name, self._entries) and _is_unchanged(folder / name, entry):
                self._entries[name] = {**entry, "is_outdated": True}
        with self.carrying_on():
            _manifest.write(self._manifest()._replace(began=self._began), folder / _manifest.NAME)
        with signals.ignoring(OSError):  # The manifest was the commit.
            (folder / _marker.NAME).unlink()
            _disk.sync([folder, folder.parent])

    def end(self) -> None:
        """Once every disk has committed."""
        with signals.ignoring(OSError):
            if self._began is not None:
                _disk.discard(self.save.folder / PREVIOUS)

    def _manifest(self) -> _manifest.Manifest:
        save, ranks = self.save, self._ranks
        return _manifest.new(self.id, save.saver, ranks.rank, ranks.size, save.fixes, self._entries)


def _is_unchanged(path: Path, entry: Mapping[str, object]) -> bool:
    """Other ranks may have written the same path."""
    try:
        status = _disk.fresh_stat(path)
    except OSError as error:
        signals.pass_on(error)
        return False
    return (status.st_size, status.st_mtime_ns) == (entry["size"], entry["modified"])


def _may_have_changed(path: Path, entry: Mapping[str, Any]) -> bool:
    """A second write within one tick of the disk's clock leaves the time as it was. Lustre's tick is a second."""
    is_quick = entry["size"] <= (_WRITTEN_IN_A_SECOND if entry["modified"] % 10**9 == 0 else _WRITTEN_IN_A_TICK)
    return is_quick or not _is_unchanged(path, entry)


def record_edits(path: Path, only: str | None = None) -> None:
    """Bring this manifest up to date with the job's own edits, which in a copy of the folder would look like damage."""
    folder = path.parent
    with signals.ignoring(OSError):
        if (manifest := _manifest.read_if_sound(path)) is None or is_uncommitted(folder):
            return
        listed = {name: entry for name, entry in manifest.files.items() if not entry.get("is_outdated")}
        changed = [n for n in listed if n == only or (only is None and _may_have_changed(folder / n, listed[n]))]
        whole = [name for name in changed if _formats.is_well_formed(folder / name, quickly=True) is not False]
        files = manifest.files | _manifest.describe(folder, whole, is_alone=True)
        if files != manifest.files:
            _manifest.replace(manifest._replace(files=files), path)


def delete(folder: Path) -> None:
    """Delete a checkpoint so that no moment of it passes for a whole one."""
    with signals.ignoring(OSError):  # On a full disk it must still go.
        _marker.write(folder, "", {}, _manifest.read_if_sound(folder / _manifest.NAME))
    for path in sorted(folder.iterdir(), key=lambda path: path.name == _marker.NAME):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    folder.rmdir()
