"""Chooses what a load reads, and checks it. What a rank sends and opens does not grow with the number of ranks."""

from __future__ import annotations

import contextlib
import functools
import os
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from safe_modules._runtime import signals
from safe_modules._runtime.events import listing
from safe_modules._runtime.ranks import Ranks
from safe_modules.fixes.saves import _dcp, _disk, _integrity, _manifest, _names, _previous
from safe_modules.fixes.saves._folder import Version, has_begun, is_uncommitted, numbered, versions
from safe_modules.fixes.saves._integrity import Finding, Warn
from safe_modules.fixes.saves._manifest import Manifest

# Ranks that load without meeting stop alike only for what each of them checks. Of one another's small files, that is
# those of the first ranks.
_RANKS_THAT_ALL_CHECK = 8
_WORTH_A_THREAD = 1 << 24  # Bytes.


class _Choice(NamedTuple):
    version: Version
    is_one_disk: bool


class Load(NamedTuple):
    """Without peers in `ranks`, nothing here communicates."""

    ranks: Ranks
    warn: Warn

    reads: Callable[[str], bool]
    """Whether the library reads this file, on some rank."""

    has_own_loader: bool = False
    """A hook or a subclass may take the weights from another file."""

    def named(self, folder: Path) -> Path:
        """The path to load for one that the user named: itself, or what an unfinished save set aside in it."""
        choice, problem = self._choose(folder)
        if choice is None:
            self._settle(folder, [Finding("its files", problem)])
            return folder
        return self._accept(folder, choice, self._findings(choice.version.path(folder), choice.is_one_disk))

    @contextlib.contextmanager
    def named_while_reading(self, folder: Path) -> Iterator[Path]:
        """As `named`, but a large optimizer state, most of a checkpoint, is checked while the block loads it.

        Not for ranks that load together: damage could crash one of them inside the library's collectives.
        """

        @functools.cache
        def is_late(name: str) -> bool:
            is_optimizers = _names.kind_of(name) == "optimizer" and (folder / name).is_file()
            return is_optimizers and (folder / name).stat().st_size >= _WORTH_A_THREAD

        if self.ranks.has_peers or not is_late("optimizer.bin"):
            yield self.named(folder)
            return
        path = self._replace(reads=lambda name: self.reads(name) and not is_late(name)).named(folder)
        rest = self._replace(reads=lambda name: self.reads(name) and is_late(name))
        with ThreadPoolExecutor(1) as pool:
            findings = pool.submit(rest._search, path, is_one_disk=False, with_shards=False)
            try:
                yield path
            finally:
                _integrity.settle(path, (each for each in findings.result() if is_late(each.file)), self.warn)

    def newest(
        self, parent: Path, pattern: str, suits: Callable[[Path], bool] = has_begun, *, may_pass_damage: bool = True
    ) -> Path | None:
        """The path to load from a series. Raises for damage only if no checkpoint is free of it."""
        remaining = _newest_first(parent, pattern, suits, self.warn)
        newest_damaged = None
        while name := self.ranks.told_by_first(lambda: next(remaining, None)):
            choice, problem = self._choose(folder := parent / name, suits)
            if choice is None:
                self.warn(f"passed over {folder}, whose files {problem}. safe-modules verify shows the details.")
                continue
            path = choice.version.path(folder)
            findings = self._findings(path, choice.is_one_disk, with_shards=True)
            damage = [finding for finding in findings if finding.is_damage]
            if not damage or not may_pass_damage or not self.ranks.meet(lambda: [not _integrity.is_overridden()], 1)[0]:
                return self._accept(folder, choice, findings)
            advice = f"To load it as it is, restart with {_integrity.OVERRIDE_VARIABLE}=1 before a save replaces it."
            self.warn(f"passed over {path}, which is damaged: {listing(map(str, damage), 10)}. {advice}")
            newest_damaged = newest_damaged or (path, damage)
        if newest_damaged:
            self._settle(*newest_damaged)
        return None

    def _choose(self, folder: Path, suits: Callable[[Path], bool] | None = None) -> tuple[_Choice | None, str]:
        """The newest of rank 0's versions that every rank's disk has."""
        offered = self.ranks.told_by_first(lambda: versions(folder))
        matches: list[Version | None] = []

        def compare() -> list[int]:
            held = offered if self.ranks.is_first else versions(folder, is_finished=Version("") in offered)
            if suits and not (folder.is_dir() and suits(folder)):
                held = []
            # A node to which the files were copied without our records cannot say which save they are from.
            is_unrecorded = held == [Version("")]
            for wanted in offered:
                matches.append(next((v for v in held if v.id == wanted.id or is_unrecorded), None))
            place = _place(folder)
            return [place, -place, not held, *(match is None for match in matches)]

        highest, negated_lowest, some_have_none, *lacked = self.ranks.meet(compare, 3 + len(offered))
        version = next((match for match, is_lacked in zip(matches, lacked, strict=True) if not is_lacked), None)
        if version is not None:
            return _Choice(version, highest == -negated_lowest), ""
        return (
            None,
            f"are from {'a save that did not finish' if some_have_none else 'different saves on different ranks'}",
        )

    def _accept(self, folder: Path, choice: _Choice, findings: list[Finding]) -> Path:
        path = choice.version.path(folder)
        if choice.version.is_previous:
            self.warn(
                f"the last save into {folder} did not finish; loading the one before it, from {path}. "
                "The steps since then are repeated."
            )
            with signals.ignoring(OSError):
                if self.ranks.rank == 0 and (changed := _previous.changed_since(folder)):
                    self.warn(
                        f"{listing(changed)} in {path} changed meanwhile, and may be from the unfinished save. "
                        "Check them before you rely on them."
                    )
        self._settle(path, findings)
        if not self.ranks.has_peers:
            _integrity.settle(path, self._own_findings(path), self.warn)
        return path

    def _settle(self, folder: Path, findings: list[Finding]) -> None:
        """Damage is known to all ranks by now, but the override may be set on only some."""
        if any(finding.is_damage for finding in findings):
            self.ranks.meet(lambda: _integrity.settle(folder, findings, self.warn))
        else:
            _integrity.settle(folder, findings, self.warn)

    def _findings(self, folder: Path, is_one_disk: bool, with_shards: bool = False) -> list[Finding]:
        """This rank's, and those of the first rank that found the worst."""
        found: list[Finding] = []

        def search() -> list[int]:
            found.extend(self._search(folder, is_one_disk, with_shards))
            precedence = self.ranks.size - self.ranks.rank
            return [precedence * any(finding.is_damage for finding in found), precedence * bool(found)]

        damage, anything = self.ranks.meet(search, 2)
        theirs = self.ranks.from_rank(self.ranks.size - (damage or anything), found) if anything else []
        return list(dict.fromkeys(theirs + found))

    def _search(self, folder: Path, is_one_disk: bool, with_shards: bool) -> list[Finding]:
        ranks = self.ranks
        main, findings = _integrity.main_manifest(folder)
        if main is not None:
            share = (ranks.rank, ranks.size) if ranks.has_peers and is_one_disk else (0, 1)
            findings += _integrity.compare(folder, main, _share(main, self._is_for_all, *share))
            findings += _integrity.stale_weights(folder, main, self.reads) if share[0] == 0 else []
            if ranks.has_peers:
                others, wanted = range(ranks.rank, main.world_size, ranks.size), self.reads
            else:
                others, wanted = range(min(main.world_size, _RANKS_THAT_ALL_CHECK)), self._is_small_and_for_all
            for rank in others:
                findings += _integrity.compare_rank(folder, main, rank, wanted)
            if findings and _integrity.was_overwritten(folder, main):
                return [_integrity.STALE]
        if with_shards:
            findings += self._check_shards(folder)
        if self.has_own_loader:
            findings = [f._replace(is_damage=False) if _misses_weights(f) else f for f in findings]
        return list(filter(self._is_worth_telling, findings))

    def _is_for_all(self, name: str) -> bool:
        # DCP's reader checks the parts of its shards that each rank reads.
        if not self.reads(name) or _disk.OUR_PREFIX in name or name.endswith((".distcp", _dcp.METADATA)):
            return False
        return self.ranks.has_peers or _names.owner_of(name) is None or self._is_small_and_for_all(name)

    def _is_small_and_for_all(self, name: str) -> bool:
        is_small = _names.kind_of(name) in ("random", "data order")
        return is_small and (_names.owner_of(name) or 0) < _RANKS_THAT_ALL_CHECK and self.reads(name)

    def _own_findings(self, folder: Path) -> list[Finding]:
        """What a rank that loads alone must check beyond what all ranks do."""
        if self.ranks.size == 1 or (main := _integrity.main_manifest(folder)[0]) is None:
            return []
        rank = self.ranks.rank
        own = (n for n in main.files if _names.owner_of(n) == rank and self.reads(n) and not self._is_for_all(n))
        findings = _integrity.compare(folder, main, dict.fromkeys(own))
        rest = _integrity.compare_rank(
            folder, main, rank, lambda n: self.reads(n) and not self._is_small_and_for_all(n)
        )
        findings += [finding for finding in rest if rank >= _RANKS_THAT_ALL_CHECK or not _disk.is_ours(finding.file)]
        findings = list(filter(self._is_worth_telling, findings))
        return [] if findings and _integrity.was_overwritten(folder, main) else findings

    def _is_worth_telling(self, finding: Finding) -> bool:
        kind = _names.kind_of(finding.file)
        if finding.problem == _integrity.MISSING and kind == "random":
            return False  # Its rank reports that one.
        # A hook on a rank that is behind may rewrite its file after the main rank has committed.
        is_expected = self.ranks.size > 1 and not self.ranks.has_peers and kind in (None, "scaler", "data order")
        return not (is_expected and finding.problem == _integrity.EDITED)

    def _check_shards(self, folder: Path) -> list[Finding]:
        """DCP's reader would find damage only once it is too late to choose another checkpoint."""
        findings = []
        for name in _names.sharded_folders(folder):
            manifest, own = _dcp.current_manifest(folder / name) if self.reads(f"{name}/file") else (None, [])
            if manifest is not None:
                is_mine = lambda shard: (_names.owner_of(shard) or 0) % self.ranks.size == self.ranks.rank  # noqa: E731
                shards = filter(is_mine, manifest.files) if self.ranks.has_peers else manifest.files
                own += _integrity.compare(folder / name, manifest, dict.fromkeys(shards))
            findings += [finding._replace(file=f"{name}/{finding.file}") for finding in own if finding.is_damage]
        return findings


def _misses_weights(finding: Finding) -> bool:
    return finding.problem == _integrity.MISSING and _names.kind_of(finding.file) == "weights"


def _newest_first(parent: Path, pattern: str, suits: Callable[[Path], bool], warn: Warn) -> Iterator[str]:
    for _, name in reversed(numbered(parent, pattern)):
        if suits(parent / name):
            yield name
        else:
            warn(f"passed over {parent / name}, whose files are from a save that did not finish")


def _place(folder: Path) -> int:
    """The same for ranks that read one folder, and not for copies of it."""
    try:
        status = os.stat(folder / _manifest.NAME)
    except OSError as error:
        signals.pass_on(error)
        return 0
    return zlib.crc32(repr((status.st_ino, status.st_ctime_ns)).encode())


def _share(manifest: Manifest, is_wanted: Callable[[str], bool], part: int, parts: int) -> dict[str, range]:
    """One run of the files' blocks for each rank, so that each reads in order."""
    counts = {name: max(len(entry["blocks"]), 1) for name, entry in manifest.files.items() if is_wanted(name)}
    length = -(-sum(counts.values()) // parts)
    wanted, start = {}, part * length
    for name, count in counts.items():
        if start < count and start + length > 0:
            wanted[name] = range(max(start, 0), min(start + length, len(manifest.files[name]["blocks"])))
        start -= count
    return wanted


def check_random_state(folder: Path, name: str, warn: Warn) -> None:
    if folder.is_dir() and not (folder / name).is_file():
        warn(f"{folder} has no {name}, so this rank's random numbers will differ from an unbroken run's")


def check_age_of_random_state(folder: Path, rank: int, warn: Warn) -> None:
    """Where ranks save without meeting, this rank's files may be from another save than the main rank's."""
    name, own_path = f"random_states_{rank}.pkl", folder / _manifest.rank_name(rank)
    if not (folder / name).is_file():
        return
    if is_uncommitted(folder):
        if own_path.exists():
            warn(f"{folder / name} may be stale; if it is, this rank's random numbers will differ")
        return
    main = _manifest.read_if_sound(folder / _manifest.NAME)
    if main is None or name in main.files:
        return
    own = _manifest.read_if_sound(own_path)
    if (own is None or not own.is_from_the_save_of(main)) and not _integrity.was_overwritten(folder, main):
        warn(
            f"{folder / name} is stale: it is from another save, so this rank's random numbers will differ. So may be "
            "any file that a hook wrote on this rank."
        )
