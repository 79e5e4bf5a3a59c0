"""Compares files with their manifest, and tells an edit from damage."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safe_modules.fixes.saves import _checksums, _disk, _formats, _manifest, _names
from safe_modules.fixes.saves._folder import PREVIOUS, is_uncommitted
from safe_modules.fixes.saves._manifest import Manifest

OVERRIDE_VARIABLE = "SAFE_MODULES_LOAD_DAMAGED"
MISSING, EDITED = "is missing", "was edited after the save"
_BLOCKS_SAMPLED = 16

Warn = Callable[[str], object]


class DamagedCheckpoint(RuntimeError):
    pass


class Finding(NamedTuple):
    file: str
    problem: str
    is_damage: bool = True

    def __str__(self) -> str:
        return f"{self.file} {self.problem}"


STALE = Finding("its manifest", "is stale, as an unpatched job has saved here since", is_damage=False)


def read_manifest(path: Path) -> tuple[Manifest | None, list[Finding]]:
    try:
        return _manifest.read(path), []
    except _manifest.Unreadable as error:
        return None, [Finding(path.name, str(error))]
    except _manifest.Unusable as error:
        return None, [Finding(path.name, f"{error}, so nothing is checked", is_damage=False)]


def main_manifest(folder: Path) -> tuple[Manifest | None, list[Finding]]:
    if is_uncommitted(folder):
        return None, [Finding("its last save", "left no checksums", is_damage=False)]
    return read_manifest(folder / _manifest.NAME)


def rank_manifest(folder: Path, main: Manifest, rank: int | str) -> tuple[Manifest | None, list[Finding]]:
    """Without the files that the main one lists: the rank that keeps it has seen them last."""
    path = folder / _manifest.rank_name(rank)
    own, findings = read_manifest(path)
    if findings and not path.stat().st_size:  # A rank that the save did not wait for was killed as it wrote this.
        return None, []
    if own is None or not own.is_from_the_save_of(main):
        return None, findings
    return own._replace(files={name: entry for name, entry in own.files.items() if name not in main.files}), []


def compare_rank(folder: Path, main: Manifest, rank: int, is_wanted: Callable[[str], bool]) -> list[Finding]:
    own, findings = rank_manifest(folder, main, rank)
    return findings if own is None else compare(folder, own, dict.fromkeys(filter(is_wanted, own.files)))


def compare(folder: Path, manifest: Manifest, wanted: Mapping[str, Iterable[int] | None]) -> list[Finding]:
    """`wanted` maps names to the numbers of the blocks to check, or to `None` for all."""
    findings = []
    blocks: dict[str, list[tuple[str, int]]] = {}
    paths = {name: folder / name for name in wanted}
    for name, numbers in wanted.items():
        entry, path = manifest.files[name], paths[name]
        if entry.get("is_outdated"):
            continue
        if not path.is_file():
            findings.append(_missing(folder, manifest, name))
        elif (size := path.stat().st_size) != entry["size"]:
            findings.append(_changed(folder, manifest, name, f"has {size} bytes, not {entry['size']}"))
        elif entry["algorithm"] not in _checksums.HASHERS:
            findings.append(Finding(name, f"cannot be checked without {entry['algorithm']}", is_damage=False))
        else:
            chosen = range(len(entry["blocks"])) if numbers is None else numbers
            blocks.setdefault(entry["algorithm"], []).extend((name, number) for number in chosen)
    for algorithm, listed in blocks.items():
        digests = _checksums.digests([(paths[name], number) for name, number in listed], algorithm, manifest.block_size)
        differing = (
            name for (name, n), got in zip(listed, digests, strict=True) if got != manifest.files[name]["blocks"][n]
        )
        findings += [_changed(folder, manifest, name, "differs from its checksum") for name in dict.fromkeys(differing)]
    return findings


def _missing(folder: Path, manifest: Manifest, name: str) -> Finding:
    kind = _names.kind_of(name)
    if kind == "weights" and not _names.is_engine_file(name) and (path := folder / name).parent.is_dir():
        others = (other for other in path.parent.iterdir() if _names.is_other_form(other.name, path.name))
        for other in (other for other in others if str(other.relative_to(folder)) not in manifest.files):
            if _formats.is_well_formed(other, quickly=True) and other.stat().st_mtime_ns >= (manifest.began or 0):
                return Finding(name, f"was converted to {other.name} after the save", is_damage=False)
    is_needed = manifest.saver == "accelerate" and kind in ("optimizer", "scheduler")  # Trainer resumes without them.
    return Finding(name, MISSING, is_needed or kind not in (*_names.OPTIONAL, None) or manifest.saver == "dcp")


def _changed(folder: Path, manifest: Manifest, name: str, problem: str) -> Finding:
    """Decay leaves a file's time as it was, an edit changes that file's alone, and a copy changes them all."""
    path, entry = folder / name, manifest.files[name]
    status, is_well_formed = path.stat(), _formats.is_well_formed(path)
    # Nobody edits what was set aside. It can only have been edited before that, or be written through a link.
    is_foreign = folder.name == PREVIOUS and not entry["modified"] < status.st_mtime_ns <= folder.stat().st_mtime_ns
    if _formats.is_lfs_pointer(path):
        return Finding(name, "is a Git LFS pointer, not the file")
    if name.endswith(".distcp") or is_foreign or is_well_formed is False:
        is_edit = False
    elif status.st_size != entry["size"]:  # Damage leaves no file of another size that still parses.
        is_edit = is_well_formed or not _names.is_state(name)
    elif status.st_mtime_ns == entry["modified"]:
        # Where times are in whole seconds, an edit may keep it too. An archive's own checksums then tell.
        is_edit = entry["modified"] % 10**9 == 0 and _formats.checks_itself(path) and not _names.is_text(name)
    else:
        is_edit = _formats.checks_itself(path) or not _names.is_state(name) or _has_its_times(folder, manifest)
        is_edit = is_edit or _differs_throughout(path, manifest, entry)
    return Finding(name, EDITED, is_damage=False) if is_edit else Finding(name, problem)


def _differs_throughout(path: Path, manifest: Manifest, entry: Mapping[str, Any]) -> bool:
    """As averaged or merged weights do. Damage is in a few places, or is the zeros of a copy that did not finish."""
    count = len(entry["blocks"])
    sample = range(0, count, count // _BLOCKS_SAMPLED + 1)
    digests = _checksums.digests([(path, number) for number in sample], entry["algorithm"], manifest.block_size)
    differing = [n for n, digest in zip(sample, digests, strict=True) if digest != entry["blocks"][n]]
    with path.open("rb") as file:
        for number in differing:
            file.seek(number * manifest.block_size)
            if not file.read(manifest.block_size).strip(b"\0"):
                return False
    return len(differing) > max(len(sample) / 2, 2)


def _has_its_times(folder: Path, manifest: Manifest) -> bool:
    paths = {folder / name: entry["modified"] for name, entry in manifest.files.items()}
    paths[folder / _manifest.NAME] = manifest.last_modified()
    return any(path.is_file() and path.stat().st_mtime_ns == modified for path, modified in paths.items())


def stale_weights(folder: Path, manifest: Manifest, reads: Callable[[str], bool]) -> list[Finding]:
    """The libraries prefer safetensors, even one from before a save in the other format.

    It is certainly the wrong one only if an earlier save was seen to write it.
    """
    findings = []
    for name in (name for name in manifest.files if name.endswith(".bin") and reads(name)):
        rival = folder / name.replace("pytorch_", "").replace(".bin", ".safetensors")
        entry = manifest.files.get(rival.name, {})
        if (entry and not entry.get("is_outdated")) or not (_names.hides(rival.name, [name]) and rival.is_file()):
            continue
        if entry or rival.stat().st_mtime_ns < (manifest.began or 0):
            problem = f"is from before this save, and is loaded in place of {name} unless you move it away"
            findings.append(Finding(rival.name, problem, bool(entry)))
    return findings


def was_overwritten(folder: Path, manifest: Manifest) -> bool:
    """Whether an unpatched job has saved here since, which rewrites every file and leaves each well formed."""
    # Other ranks' random states may be older, as the main rank can save alone.
    own = (n for n in manifest.files if _names.kind_of(n) not in (None, "data order") and _disk.OUR_PREFIX not in n)
    shared = (n for n in own if _names.kind_of(n) != "random" or _names.owner_of(n) in (None, manifest.rank))
    times = {name: (folder / name).stat().st_mtime_ns for name in shared if (folder / name).is_file()}
    if any(time <= manifest.files[name]["modified"] for name, time in times.items()):
        return False
    differing = [finding.file for finding in compare(folder, manifest, dict.fromkeys(times))]
    if not differing or any(_formats.is_well_formed(folder / name) is False for name in differing):
        return False
    if len(differing) > 1 and not all(name.endswith(".safetensors") for name in differing):
        return True
    # With a stateless optimizer only the weights differ. A copy also has new times, but so has its manifest.
    is_copy = (folder / _manifest.NAME).stat().st_mtime_ns > manifest.last_modified()
    return not is_copy and max(times[name] for name in differing) < max(times.values())


def is_overridden() -> bool:
    return _disk.is_on(OVERRIDE_VARIABLE)


def settle(folder: Path, findings: Iterable[Finding], warn: Warn) -> None:
    """Raise for damage, unless the user has overridden that, and warn of the rest."""
    findings = list(findings)
    damage = [finding for finding in findings if finding.is_damage]
    if damage and not is_overridden():
        raise DamagedCheckpoint(
            f"the checkpoint in {folder} is damaged: {'; '.join(map(str, damage[:10]))}. "
            f"Load another, or set {OVERRIDE_VARIABLE}=1 to load this one as it is."
        )
    if findings:
        warn(f"loading {folder}, although {'; '.join(map(str, findings[:10]))}")
