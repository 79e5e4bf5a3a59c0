"""Chooses what a load reads, and checks it first."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from pathlib import Path

from safe_modules._runtime.ranks import Ranks
from safe_modules._saves import disk, integrity, names
from safe_modules._saves import manifest as manifests
from safe_modules._saves.folder import MARKER, common_version, numbered, resumable, versions
from safe_modules._saves.integrity import Finding, Warn


def newest_whole(parent: Path, pattern: str, ranks: Ranks, warn: Warn) -> Path | None:
    """The last folder of a series that is whole on every rank's disk."""
    everyones = ranks.gather(lambda: [path.name for _, path in numbered(parent, pattern)])
    for name in reversed(everyones[0]):
        folder = parent / name
        offers = ranks.gather(lambda folder=folder: resumable(folder) if folder.is_dir() else [])  # type: ignore[misc]
        if common_version(offers[0], offers) is not None:
            return folder
        warn(f"passed over {folder}, whose save did not finish")
    return None


def whole_version(folder: Path, ranks: Ranks, warn: Warn) -> Path:
    """`folder`, or the checkpoint that an unfinished save set aside in it."""
    offers = ranks.gather(lambda: versions(folder))
    version = common_version(ranks.mine(offers), offers)
    if version is None:
        problem = (
            "are from different saves on different ranks" if all(offers) else "are from a save that did not finish"
        )
        integrity.settle(folder, [Finding("its files", problem)], warn)
        return folder
    if version.is_previous:
        warn(f"the last save into {folder} did not finish; loading the one before it, from {version.path(folder)}")
    return version.path(folder)


def check(folder: Path, reads: Callable[[str], bool], ranks: Ranks, warn: Warn) -> None:
    """Raise on every rank if a file that some rank `reads` is damaged.

    Ranks that load together share the work. Alone, each does all of it, so that they still stop alike.
    """
    path = folder / manifests.NAME
    disks = ranks.gather(lambda: (manifest := manifests.read_if_sound(path)) and _listing_id(manifest))
    neighbours = [rank for rank, listing in enumerate(disks) if listing == ranks.mine(disks)]
    share = slice(neighbours.index(ranks.rank) if ranks.has_peers else 0, None, len(neighbours))
    findings = [f for theirs in ranks.gather(lambda: _findings(folder, reads, share)) for f in theirs]
    if findings:  # The same on every rank, but the override may be set on only some.
        ranks.gather(lambda: integrity.settle(folder, dict.fromkeys(findings), warn))


def _listing_id(manifest: manifests.Manifest) -> int:
    """The same for ranks that share a disk, and only for those: it covers the files' times."""
    return zlib.crc32(repr(manifest.files).encode())


def _findings(folder: Path, reads: Callable[[str], bool], share: slice) -> list[Finding]:
    if (folder / MARKER).exists():
        return [Finding("its last save", "left no checksums", is_damage=False)]
    try:
        manifest = manifests.read(folder / manifests.NAME)
    except manifests.Unreadable as error:
        return [Finding(manifests.NAME, str(error))]
    except manifests.TooNew:
        return [Finding(manifests.NAME, "is from a later safe_modules, so nothing is checked", is_damage=False)]
    if manifest is None:
        return []
    files = [name for name in manifest.files if reads(name) and disk.OUR_PREFIX not in name]
    wanted: dict[str, list[int]] = {name: [] for name in files[share]}
    # DCP's reader checks the parts of its shards that each rank reads.
    hashed = (name for name in files if not name.endswith((".distcp", ".metadata")))
    blocks = [(name, number) for name in hashed for number in range(len(manifest.files[name]["blocks"]))]
    size = -(-len(blocks) // share.step)  # One run for each rank, so that each reads in order.
    for name, number in blocks[share.start * size : (share.start + 1) * size]:
        wanted.setdefault(name, []).append(number)
    findings = integrity.compare(folder, manifest, wanted)
    if findings and integrity.was_overwritten(folder, manifest):
        return [Finding("its manifest", "is stale, as an unpatched job has saved here since", is_damage=False)]
    return [f for f in findings if f.is_damage or names.kind_of(f.file) != "random"]  # Its rank reports that one.


def check_random_state(folder: Path, name: str, warn: Warn) -> None:
    if folder.is_dir() and not (folder / name).is_file():
        warn(f"{folder} has no {name}, so this rank's random numbers will differ from an unbroken run's")


def check_rank_files(folder: Path, ranks: Ranks, warn: Warn) -> None:
    """Check the files that ranks committed on their own, and say if this rank's random state will be wrong."""
    random_state = f"random_states_{ranks.rank}.pkl"
    check_random_state(folder, random_state, warn)
    if (folder / MARKER).exists() and (folder / manifests.rank_name(ranks.rank)).exists():
        warn(f"{folder / random_state} may be stale; if it is, this rank's random numbers will differ")
    main = None if (folder / MARKER).exists() else manifests.read_if_sound(folder / manifests.NAME)
    if main is None or all(f"random_states_{rank}.pkl" in main.files for rank in range(ranks.size)):
        return
    findings, is_current = [], random_state in main.files
    for rank in range(ranks.size):
        try:
            own = manifests.read(folder / manifests.rank_name(rank))
        except manifests.Unreadable as error:
            findings.append(Finding(manifests.rank_name(rank), str(error)))
            continue
        except manifests.TooNew:
            continue
        if own is not None and own.id == main.id:
            findings += integrity.compare(folder, own, dict.fromkeys(own.files))
            is_current |= rank == ranks.rank
    if (findings or not is_current) and integrity.was_overwritten(folder, main):
        return
    integrity.settle(folder, (finding for finding in findings if finding.is_damage), warn)
    if not is_current and (folder / random_state).is_file():
        warn(f"{folder / random_state} is stale: it is from another save, so this rank's random numbers will differ")
