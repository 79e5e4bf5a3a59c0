"""Judges checkpoints offline, as a restart would."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from safe_modules._saves import dcp, disk, formats, integrity, names
from safe_modules._saves import manifest as manifests
from safe_modules._saves.folder import (
    ACCELERATE_SERIES,
    MARKER,
    PREVIOUS,
    TRAINER_SERIES,
    has_begun,
    numbered,
    resumable,
    versions,
)
from safe_modules._saves.integrity import Finding

_DEEPEST = 3
_OPTIMIZER_KEY = re.compile(r"(^|\.)(param_groups|exp_avg|momentum_buffer)(\.|$)")


class Verdict(NamedTuple):
    path: Path
    state: Literal["whole", "torn", "damaged"]
    has_checksums: bool = False
    has_optimizer: bool = False
    findings: tuple[Finding, ...] = ()


def find_checkpoints(path: Path, depth: int = 0) -> Iterator[Path]:
    """`path` if it is a checkpoint, and those below it. Trainer's output folder may hold a model as well."""
    children = sorted((child for child in path.iterdir() if child.is_dir()), key=_in_numerical_order)
    if _is_checkpoint(path):
        yield path
        if (path / PREVIOUS).is_dir() and all(version.is_previous for version in versions(path)):
            yield path / PREVIOUS
    for child in children if depth < _DEEPEST else ():
        if not child.name.startswith(".") and not names.kind_of(f"{child.name}/file"):
            yield from find_checkpoints(child, depth + 1)


def _in_numerical_order(path: Path) -> list[tuple[int, str]]:
    return [(int(digits or 0), text) for digits, text in re.findall(r"(\d{0,30})(\D*)", path.name)]


def _is_checkpoint(folder: Path) -> bool:
    listing = [path.name for path in folder.iterdir()]
    if re.fullmatch(r"checkpoint[-_]\d+", folder.name) or {MARKER, manifests.NAME, dcp.METADATA} & set(listing):
        return True
    return any(name.endswith(".distcp") or names.kind_of(name) in ("random", "optimizer") for name in listing)


def restart_choice(parent: Path) -> Path | None:
    """What `resume_from_checkpoint=True` or `load_state()` would load from a series in `parent`."""
    series = numbered(parent, ACCELERATE_SERIES if parent.name == "checkpoints" else TRAINER_SERIES)
    return next((held[0].path(path) for _, path in reversed(series) if (held := resumable(path))), None)


def judge(folder: Path) -> Verdict:
    files = [name for name, _ in disk.walk(folder, enter=lambda name: not _is_another_checkpoint(folder / name))]
    shard_folders = {(folder / name).parent for name in files if name.endswith((".distcp", dcp.METADATA))}
    is_torn = not has_begun(folder) or all(version.is_previous for version in versions(folder))
    if is_torn or any(not _has_metadata(path) for path in shard_folders):
        return Verdict(folder, "torn", findings=(Finding("its save", "did not finish"),))
    findings, checked = _check_manifests(folder)
    for path in sorted(shard_folders):
        manifest, own = dcp.current_manifest(path)
        prefix = "" if path == folder else f"{path.relative_to(folder).as_posix()}/"
        unchecked = [name for name in manifest.files if prefix + name not in checked] if manifest else []
        own += integrity.compare(path, manifest, dict.fromkeys(unchecked)) if manifest else []
        findings += [finding._replace(file=prefix + finding.file) for finding in own]
        checked |= {prefix + name for name in unchecked}
        left_over = {prefix + name for name in _unlisted_shards(path)}
        files = [name for name in files if name not in left_over]
    for name in files:
        if name not in checked and names.is_state(name) and formats.is_well_formed(folder / name) is False:
            findings.append(Finding(name, "is cut short or corrupt"))
    state: Literal["whole", "damaged"] = "damaged" if any(finding.is_damage for finding in findings) else "whole"
    return Verdict(folder, state, bool(checked), _has_optimizer(folder, files), tuple(dict.fromkeys(findings)))


def _unlisted_shards(folder: Path) -> set[str]:
    """What an overwrite that was stopped has left. No load reads it."""
    if not formats.is_well_formed(folder / dcp.METADATA):
        return set()
    return {path.name for path in folder.glob("*.distcp")} - set(formats.strings_in_pickle(folder / dcp.METADATA))


def _is_another_checkpoint(path: Path) -> bool:
    return not names.kind_of(f"{path.name}/file") and _is_checkpoint(path)


def _has_metadata(folder: Path) -> bool:
    return any(folder.glob(f"*{dcp.METADATA}")) or (folder / dcp.MANIFEST).exists()


def _check_manifests(folder: Path) -> tuple[list[Finding], set[str]]:
    """The findings, and the names of the files that have checksums."""
    findings: list[Finding] = []
    checked: set[str] = set()
    main = None
    paths = [folder / manifests.NAME, *sorted(folder.glob(manifests.rank_name(0).replace("0", "*")))]
    for path in [] if (folder / MARKER).exists() else paths:
        try:
            manifest = manifests.read(path)
        except (manifests.Unreadable, manifests.TooNew) as error:
            is_damage = isinstance(error, manifests.Unreadable)
            findings.append(Finding(path.name, str(error) if is_damage else "is from a later safe_modules", is_damage))
            continue
        main = manifest if path.name == manifests.NAME else main
        if manifest is None or main is None or manifest.id != main.id:
            continue
        own = integrity.compare(folder, manifest, dict.fromkeys(manifest.files))
        if own and integrity.was_overwritten(folder, main):
            return [Finding("its manifest", "is stale, as an unpatched job has saved here since", False)], set()
        findings += own
        checked |= manifest.files.keys()
    for rank in range(main.world_size) if main is not None and main.saver == "accelerate" else ():
        if (name := f"random_states_{rank}.pkl") not in checked:
            findings.append(Finding(name, "is stale" if (folder / name).exists() else "is missing", is_damage=False))
    return findings, checked


def _has_optimizer(folder: Path, files: list[str]) -> bool:
    if any(names.kind_of(name) == "optimizer" for name in files):
        return True
    metadata = (folder / name for name in files if name.endswith(dcp.METADATA))
    keys = (key for path in metadata if formats.is_well_formed(path) for key in formats.strings_in_pickle(path))
    return any(map(_OPTIMIZER_KEY.search, keys))
