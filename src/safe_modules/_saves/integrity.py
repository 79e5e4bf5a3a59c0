"""Compares files with their manifest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from safe_modules._saves import checksums, disk, formats, names
from safe_modules._saves import manifest as manifests
from safe_modules._saves.manifest import Manifest

OVERRIDE_VARIABLE = "SAFE_MODULES_LOAD_DAMAGED"

Warn = Callable[[str], object]


class DamagedCheckpoint(RuntimeError):
    pass


class Finding(NamedTuple):
    file: str
    problem: str
    is_damage: bool = True

    def __str__(self) -> str:
        return f"{self.file} {self.problem}"


def compare(folder: Path, manifest: Manifest, wanted: Mapping[str, Iterable[int] | None]) -> list[Finding]:
    """`wanted` maps names to the numbers of the blocks to check, or to `None` for all."""
    findings = []
    blocks: dict[str, list[tuple[str, int]]] = {}
    paths = {name: folder / name for name in wanted}
    for name, numbers in wanted.items():
        entry, path = manifest.files[name], paths[name]
        if not path.is_file():
            is_needed = names.kind_of(name) not in (*names.OPTIONAL, None) or manifest.saver == "dcp"
            findings.append(Finding(name, "is missing", is_needed))
        elif (size := path.stat().st_size) != entry["size"]:
            # Damage leaves no file of another size that still parses; `save_pretrained` or an editor does.
            if manifest.saver != "dcp" and formats.is_well_formed(path):
                findings.append(Finding(name, "was replaced after the save", is_damage=False))
            else:
                findings.append(Finding(name, f"has {size} bytes, not {entry['size']}"))
        elif entry["algorithm"] not in checksums.algorithms():
            findings.append(Finding(name, f"cannot be checked without {entry['algorithm']}", is_damage=False))
        else:
            chosen = range(len(entry["blocks"])) if numbers is None else numbers
            blocks.setdefault(entry["algorithm"], []).extend((name, number) for number in chosen)
    for algorithm, listed in blocks.items():
        digests = checksums.digests([(paths[name], number) for name, number in listed], algorithm, manifest.block_size)
        differing = (
            name for (name, n), got in zip(listed, digests, strict=True) if got != manifest.files[name]["blocks"][n]
        )
        findings += [Finding(name, "differs from its checksum") for name in dict.fromkeys(differing)]
    return findings


def was_overwritten(folder: Path, manifest: Manifest) -> bool:
    """Whether an unpatched job has saved here since, which rewrites every file and leaves each well formed."""
    # Other ranks' random states may be older, as the main rank can save alone.
    own = (n for n in manifest.files if names.kind_of(n) not in (None, "data order") and disk.OUR_PREFIX not in n)
    shared = (n for n in own if names.kind_of(n) != "random" or names.owner_of(n) in (None, manifest.rank))
    times = {name: (folder / name).stat().st_mtime_ns for name in shared if (folder / name).is_file()}
    if any(time <= manifest.files[name]["modified"] for name, time in times.items()):
        return False
    differing = [finding.file for finding in compare(folder, manifest, dict.fromkeys(times))]
    if not differing or any(formats.is_well_formed(folder / name) is False for name in differing):
        return False
    if len(differing) > 1 and not all(name.endswith(".safetensors") for name in differing):
        return True
    # With a stateless optimizer only the weights differ. A copy also has new times, but so has its manifest.
    is_copy = (folder / manifests.NAME).stat().st_mtime_ns > manifest.last_modified()
    return not is_copy and max(times[name] for name in differing) < max(times.values())


def settle(folder: Path, findings: Iterable[Finding], warn: Warn) -> None:
    """Raise for damage, unless the user has overridden that, and warn of the rest."""
    findings = list(findings)
    damage = [finding for finding in findings if finding.is_damage]
    if damage and not disk.is_on(OVERRIDE_VARIABLE):
        raise DamagedCheckpoint(
            f"the checkpoint in {folder} is damaged: {'; '.join(map(str, damage[:10]))}. "
            f"Load another, or set {OVERRIDE_VARIABLE}=1 to load this one as it is."
        )
    if findings:
        warn(f"loading {folder}, although {'; '.join(map(str, findings[:10]))}")
