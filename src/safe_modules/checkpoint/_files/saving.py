"""The commit protocol that accelerate's and Trainer's saves share."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from safe_modules.checkpoint._files import dcp, disk, names
from safe_modules.checkpoint._files import manifest as manifests
from safe_modules.checkpoint._files.folder import MARKER, common_version, versions
from safe_modules.checkpoint._files.ranks import Ranks
from safe_modules.checkpoint._files.transaction import Transaction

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
    result = ranks.run_library(save_id, write, books.undo if is_keeper else lambda: None)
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


def save_alone(save: Save, point: str, write: Callable[[], Result]) -> Result:
    """Commit the shared files without waiting. `point` names the moment in training, alike on every rank."""
    ranks = Ranks(together=False)
    books = Transaction(save.folder, is_foreign=lambda name: names.owner_of(name) not in (None, ranks.rank))
    save.folder.mkdir(parents=True, exist_ok=True)
    books.begin(next(iter(versions(save.folder)), None), save.last)
    result = ranks.run_library(point, write, books.undo)
    books.commit(_manifest(save, point, ranks, books.written(), {}))
    books.end()
    return result


def save_rank_files(save: Save, point: str, write: Callable[[Path], object]) -> None:
    """Commit the files of a rank that the main rank does not wait for. `write` is given a private folder."""
    ranks = Ranks(together=False)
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
        manifests.write(manifests.new(point, save.saver, ranks.rank, ranks.world_size, save.fixes, entries), path)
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
    return manifests.new(save_id, save.saver, 0 if ranks.together else ranks.rank, ranks.world_size, save.fixes, files)
