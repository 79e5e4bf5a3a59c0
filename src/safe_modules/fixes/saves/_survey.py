"""Judges checkpoints offline, as a restart would."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from safe_modules._runtime import signals
from safe_modules.fixes.saves import _dcp, _disk, _formats, _integrity, _manifest, _marker, _names
from safe_modules.fixes.saves._folder import (
    ACCELERATE_SERIES,
    PREVIOUS,
    TRAINER_SERIES,
    has_begun,
    numbered,
    previous_in,
    suits_trainer,
    versions,
)
from safe_modules.fixes.saves._integrity import Finding

_DEEPEST = 3
_OPTIMIZER_KEY = re.compile(r"(^|\.)(param_groups|exp_avg|momentum_buffer)(\.|$)")
_MODEL_JSON = re.compile(r"((adapter|generation|tokenizer)_)?config\.json|tokenizer\.json|.*\.index\.json")
_NUMBERED = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.bin|\.safetensors)")
_FROM_MACOS = re.compile(r"(^|/)(\._|__MACOSX(/|$))")


class Verdict(NamedTuple):
    path: Path
    state: Literal["whole", "torn", "damaged"]
    has_checksums: bool = False
    has_optimizer: bool = False
    findings: tuple[Finding, ...] = ()


def find_checkpoints(path: Path, depth: int = 0) -> Iterator[Path]:
    """`path` if it is a checkpoint, and those below it. Trainer's output folder may hold a model as well."""
    children = sorted(filter(os.path.isdir, path.iterdir()), key=_in_numerical_order)
    # Files of tensors under any name count only in the folder that the user asked about, and with nothing below it.
    if is_one := _is_checkpoint(path) or (not depth and not children and any(map(_names.is_state, os.listdir(path)))):
        yield path
        if (path / PREVIOUS).is_dir() and all(version.is_previous for version in versions(path)):
            yield previous_in(path)
    for child in children if depth < _DEEPEST else ():
        is_hidden = child.name.startswith(".") or _FROM_MACOS.search(child.name)
        if not is_hidden and not _leads_back(child) and not (is_one and _is_a_part(child)):
            yield from find_checkpoints(child, depth + 1)


def _leads_back(folder: Path) -> bool:
    return folder.is_symlink() and folder.parent.resolve().is_relative_to(folder.resolve())


def _in_numerical_order(path: Path) -> list[tuple[int, str]]:
    return [(int(digits or 0), text) for digits, text in re.findall(r"(\d{0,30})(\D*)", path.name)]


def _is_checkpoint(folder: Path) -> bool:
    listing = {name for name in os.listdir(folder) if not _FROM_MACOS.search(name)}
    if re.fullmatch(r"checkpoint[-_]\d+", folder.name) or {_marker.NAME, _manifest.NAME, _dcp.METADATA} & listing:
        return True
    kinds = ("random", "optimizer", "weights")
    return any(name.endswith((".distcp", ".safetensors")) or _names.kind_of(name) in kinds for name in listing)


def _is_a_part(subfolder: Path) -> bool:
    """Of the checkpoint that holds it, rather than another checkpoint."""
    if any((subfolder / name).exists() for name in (_manifest.NAME, _marker.NAME)):
        return False
    if re.fullmatch(r"checkpoint[-_]\d+", subfolder.name):
        return False
    if _names.kind_of(f"{subfolder.name}/file") or not os.access(subfolder, os.R_OK):
        return True
    has_state = any(_names.kind_of(name) in ("random", "optimizer") for name in os.listdir(subfolder))
    is_listed = any((subfolder.parent / name).exists() for name in (_manifest.NAME, "trainer_state.json"))
    return not _is_checkpoint(subfolder) or (is_listed and not has_state)


def restart_choice(parent: Path, verdicts: Mapping[Path, Verdict]) -> Path | None:
    """What `resume_from_checkpoint=True`, `load_state()` or DeepSpeed would load from the checkpoints in `parent`."""
    is_accelerates = parent.name == "checkpoints"
    series = numbered(parent, ACCELERATE_SERIES if is_accelerates else TRAINER_SERIES)
    folders = [parent / name for _, name in reversed(series) if is_accelerates or suits_trainer(parent / name)]
    if not series and _formats.is_well_formed(parent / "latest"):
        folders = [parent / (parent / "latest").read_text().strip()]
    paths = (path for folder in folders for path in (folder, previous_in(folder)) if path in verdicts)
    return next((path for path in paths if verdicts[path].state == "whole"), None)


def judge(folder: Path) -> Verdict:
    walked = _disk.walk(folder, enter=lambda name: not name.startswith(".") and _is_to_be_judged(folder / name))
    files = [name for name in walked if not _FROM_MACOS.search(name)]
    shard_folders = {(folder / name).parent for name in files if name.endswith((".distcp", _dcp.METADATA))}
    is_torn = not has_begun(folder) or all(version.is_previous for version in versions(folder))
    if is_torn or _is_an_unfinished_trainers(folder, files) or not all(map(_has_metadata, shard_folders)):
        is_refused = _marker.read(folder) == {}
        problem = f"left a {_marker.NAME} that is empty, over 4 MiB or malformed" if is_refused else "did not finish"
        return Verdict(folder, "torn", findings=(Finding("its save", problem),))
    findings, checked = _check_manifests(folder)
    for path in sorted(shard_folders):
        prefix = "" if path == folder else f"{path.relative_to(folder).as_posix()}/"
        own, listed = _check_shards(path, {name.removeprefix(prefix) for name in checked if name.startswith(prefix)})
        findings += [finding._replace(file=prefix + finding.file) for finding in own]
        checked |= {prefix + name for name in listed}
    named = checked | {finding.file for finding in findings}
    findings += _check_formats(folder, [name for name in files if name not in named and not name.endswith(".distcp")])
    has_optimizer = _has_optimizer(folder, files)
    if not has_optimizer and _holds_a_model(files):  # Whatever only a resume needs may have been left out on purpose.
        findings = [f._replace(is_damage=False) if _only_a_resume_misses(f) else f for f in findings]
    missing = list(_missing_weights(folder, files))
    findings = [finding for finding in findings if finding.file not in {each.file for each in missing}] + missing
    if "trainer_state.json" in files and not findings and not any(_is_named_like_weights(name) for name in files):
        findings.append(Finding("its weights", "are missing"))
    state: Literal["whole", "damaged"] = "damaged" if any(finding.is_damage for finding in findings) else "whole"
    return Verdict(folder, state, bool(checked), has_optimizer, tuple(dict.fromkeys(findings)))


def _is_to_be_judged(subfolder: Path) -> bool:
    return os.access(subfolder, os.R_OK) and not _leads_back(subfolder) and _is_a_part(subfolder)


def _holds_a_model(files: list[str]) -> bool:
    return any(_names.kind_of(name) == "weights" and not _names.is_engine_file(name) for name in files)


def _only_a_resume_misses(finding: Finding) -> bool:
    is_the_models = _names.kind_of(finding.file) == "weights" and not _names.is_engine_file(finding.file)
    return finding.file == "latest" or (finding.problem == _integrity.MISSING and not is_the_models)


def _is_named_like_weights(name: str) -> bool:
    """A subclass may save them under a name of its own."""
    return _names.is_state(name) and _names.kind_of(name) in ("weights", None) and name != "training_args.bin"


def _is_an_unfinished_trainers(folder: Path, files: list[str]) -> bool:
    """Trainer writes its arguments early and its state last. A folder with no more than a model is judged as that."""
    if not re.fullmatch(TRAINER_SERIES, folder.name) or suits_trainer(folder):
        return False
    is_trainers = {"training_args.bin", "optimizer.pt"} <= set(files)
    return is_trainers or not any(map(_names.is_state, files))


def _has_metadata(folder: Path) -> bool:
    return (
        any(not _FROM_MACOS.search(path.name) for path in folder.glob(f"*{_dcp.METADATA}"))
        or (folder / _dcp.MANIFEST).exists()
    )


def _check_manifests(folder: Path) -> tuple[list[Finding], set[str]]:
    """The findings, and the names of the files that have checksums."""
    main, findings = _integrity.main_manifest(folder)
    if main is None:
        return findings, set()
    findings += _integrity.compare(folder, main, dict.fromkeys(main.files))
    findings += _integrity.stale_weights(folder, main, lambda name: True)
    checked, ranks = set(main.files), []
    for path in sorted(folder.glob(_manifest.rank_name("*"))):
        ranks.append(rank := path.name.split(".")[1].removeprefix("rank"))
        own, problems = _integrity.rank_manifest(folder, main, rank)
        findings += problems if own is None else _integrity.compare(folder, own, dict.fromkeys(own.files))
        checked |= own.files.keys() if own else set()
    if findings and _integrity.was_overwritten(folder, main):
        return [_integrity.STALE], set()
    for rank_number in range(min(main.world_size, 1 << 17)) if main.saver == "accelerate" else ():
        if (name := f"random_states_{rank_number}.pkl") not in checked:
            findings.append(
                Finding(name, "is stale" if (folder / name).exists() else _integrity.MISSING, is_damage=False)
            )
    return findings, checked


def _check_shards(folder: Path, checked: set[str]) -> tuple[list[Finding], set[str]]:
    """Shards that the metadata does not name are left from an overwrite that was stopped. No load reads them."""
    manifest, findings = _dcp.current_manifest(folder)
    if manifest is not None:
        unchecked = dict.fromkeys(name for name in manifest.files if name not in checked)
        return findings + _integrity.compare(folder, manifest, unchecked), set(manifest.files)
    try:
        lengths = _formats.shard_lengths(folder / _dcp.METADATA) if (folder / _dcp.METADATA).is_file() else {}
        for name, length in lengths.items():
            if not (folder / name).is_file():
                findings.append(Finding(name, _integrity.MISSING))
            elif (size := (folder / name).stat().st_size) < length:
                findings.append(Finding(name, f"has {size} bytes, not {length}"))
    except Exception as error:  # Another writer's metadata has another shape. If it is damaged, its format shows that.
        signals.pass_on(error)
    return findings, set()


def _check_formats(folder: Path, files: list[str]) -> Iterator[Finding]:
    for name in files:
        path, is_needed = folder / name, _names.is_state(name) or _MODEL_JSON.fullmatch(name)
        if is_needed and not path.exists():
            yield Finding(name, "is a link to nothing")
        elif _formats.is_lfs_pointer(path):
            yield Finding(name, "is a Git LFS pointer, not the file", is_damage=bool(is_needed) or "/" not in name)
        elif is_needed and _formats.is_well_formed(path) is False:
            yield Finding(name, "is cut short or corrupt")


def _missing_weights(folder: Path, files: list[str]) -> Iterator[Finding]:
    """A model in several files must have those that its index names, or with no index those that their names count."""
    indexes = [name for name in files if name.endswith(".index.json") and _formats.is_well_formed(folder / name)]
    wanted = set()
    for name in indexes:
        index = json.loads((folder / name).read_bytes())
        shards = index.get("weight_map") if isinstance(index, dict) else None
        if isinstance(shards, dict) and not _has_a_single_file(name, files):
            wanted |= {os.path.join(os.path.dirname(name), str(shard)) for shard in shards.values()}
    matches = [match for name in files if (match := _NUMBERED.fullmatch(name))] if not indexes else []
    first = 0 if any(int(match[2]) == 0 for match in matches) else 1
    for stem, total, suffix in {match.group(1, 3, 4) for match in matches if not _has_a_single_file(match[0], files)}:
        wanted |= {f"{stem}-{number:05}-of-{total}{suffix}" for number in range(first, int(total) + first)}
    yield from (Finding(name, _integrity.MISSING) for name in sorted(wanted - set(files))[:100])


def _has_a_single_file(name: str, files: list[str]) -> bool:
    """Whether the model that this file is a part of is there in one piece too, which the libraries prefer."""
    singles = (file for file in files if file.endswith(("model.safetensors", "model.bin")))
    return any(_names.is_other_form(single, name) for single in singles)


def _has_optimizer(folder: Path, files: list[str]) -> bool:
    if any(_names.kind_of(name) == "optimizer" for name in files):
        return True
    metadata = (folder / name for name in files if os.path.basename(name) == _dcp.METADATA)
    keys = (key for path in metadata if _formats.is_well_formed(path) for key in _formats.strings_in_pickle(path))
    return any(map(_OPTIMIZER_KEY.search, keys))
