from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import Slot, shadowed
from safe_modules.engine.fix import Fix, Names
from safe_modules.engine.registry import Registry
from safe_modules.fixes._shared import active_fixes
from safe_modules.fixes.saves._writers import can_checksum, leave_to_stock, warner

MODULE = "torch.distributed.checkpoint.filesystem"
ASYNC_PROCESS = "torch.distributed.checkpoint._async_process_executor"

FIX = Fix(
    id="torch.dcp-torn-overwrite",
    kinds=("repairs", "refuses", "warns"),
    added_in="0.1.0",
    symptom=(
        "A dcp.save over an existing checkpoint that is killed or fills the disk leaves a mixture of two steps, or "
        "nothing. A damaged shard loads with no error."
    ),
    cause="Shards are rewritten under the names that the old .metadata lists, and it is deleted before its successor.",
    remedy="Give new shards other names, replace .metadata in one step, then remove the old ones. Check on load.",
    shared_lines=("No such file or directory: '.../.metadata'",),
    relies_on=(
        Names(MODULE, "_FileSystemWriter", "fs path save_id"),
        Names(MODULE, "FileSystemReader", "fs path storage_data"),
        Names(MODULE, "FileSystem", "rm_file rename"),
        Names(MODULE, "_StoragePrefix", "prefix"),
        Names(MODULE, "_StorageInfo", "relative_path offset length"),
    ),
    acts_together=True,
)

_CHECKSUMS = "safe_modules_checksums"  # On a write's result, with which it travels to the coordinator.
_COMMITS = "safe_modules_commits"  # On a plan's prefix, which a planner's cache keeps. The coordinator has this fix.
_manifests: Slot[Any] = Slot("manifest")
_is_overwrite: Slot[bool] = Slot("is_overwrite")


def _is_local(storage: Any) -> bool:
    """A subclass of the file system may keep its files anywhere."""
    return type(storage.fs) is sys.modules[MODULE].FileSystem and isinstance(storage.path, os.PathLike)


def _can_commit(writer: Any) -> bool:
    return _is_local(writer) and getattr(writer, "use_collectives", True)


@FIX.wraps(MODULE, "_FileSystemWriter.prepare_global_plan", "self", "plans")
def _prepare_global_plan(original: Callable[..., Any], writer: Any, /, plans: Any, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.saves import _dcp

    plans = original(writer, plans, *args, **kwargs)
    if not _can_commit(writer):
        leave_to_stock(FIX, "a distributed checkpoint through fsspec or with use_collectives=False")
        return plans
    _dcp.begin(writer.path, FIX)
    for plan in plans:
        if type(plan.storage_data) is sys.modules[MODULE]._StoragePrefix:
            setattr(plan.storage_data, _COMMITS, True)
    return plans


@FIX.wraps(MODULE, "_FileSystemWriter.write_data", "self", "plan", "planner")
def _write_data(
    original: Callable[..., Any], writer: Any, /, plan: Any, planner: Any, *args: Any, **kwargs: Any
) -> Any:
    """The names are chosen here, since a cached plan has those of the save that made it."""
    import dataclasses

    from safe_modules.fixes.saves import _dcp, _manifest

    if not (_can_commit(writer) and getattr(plan.storage_data, _COMMITS, False)):
        return original(writer, plan, planner, *args, **kwargs)
    access = _dcp.access_of_shards(writer.path, plan.storage_data.prefix)
    _dcp.make_room_on_own_disk(writer.path, plan.storage_data.prefix, FIX)
    _is_overwrite.set(writer, _dcp.has_shards(writer.path, plan.storage_data.prefix))
    prefix = dataclasses.replace(plan.storage_data, prefix=_dcp.unused_prefix(writer.path, plan.storage_data.prefix))
    with _dcp.watching_writes(writer, access) as seen:
        future = original(writer, dataclasses.replace(plan, storage_data=prefix), planner, *args, **kwargs)
        results = future.wait()
    if len(results) < len(plan.items):  # Stock loses the error of a writer thread, and commits what is left.
        raise OSError(f"only {len(results)} of {len(plan.items)} items were written to {writer.path}")
    if results:
        files = _manifest.describe(writer.path, {result.storage_data.relative_path for result in results}, seen=seen)
        setattr(results[0].storage_data, _CHECKSUMS, files)
    return future


@FIX.wraps(MODULE, "_FileSystemWriter.finish", "self", "metadata", "results")
def _finish(
    original: Callable[..., None], writer: Any, /, metadata: Any, results: Any, *args: Any, **kwargs: Any
) -> None:
    import copy

    from safe_modules.fixes.saves import _dcp, _manifest

    places = [result.storage_data for ranks_results in results for result in ranks_results]
    files = {name: entry for place in places for name, entry in vars(place).pop(_CHECKSUMS, {}).items()}
    if not _can_commit(writer):
        original(writer, metadata, results, *args, **kwargs)
        return _dcp.withdraw(writer.path) if _is_local(writer) else None
    listing = _manifest.new(writer.save_id, "dcp", 0, len(results), active_fixes(), files)
    had_metadata = (writer.path / _dcp.METADATA).exists()
    with shadowed(writer, "fs", copy.copy(writer.fs)):
        writer.fs.rm_file = lambda path: None  # Stock deletes the old metadata before it renames the new.
        writer.fs.rename = lambda new, path: _dcp.commit(new, listing)
        original(writer, metadata, results, *args, **kwargs)
    shards = {place.relative_path for place in places}
    if had_metadata or any(map(_dcp.is_renamed, shards)):
        _dcp.remove_shards(writer.path, keep=shards)


@FIX.wraps("torch.distributed.checkpoint.state_dict_saver", "_save_state_dict", "state_dict", "storage_writer")
def _save(original: Callable[..., Any], /, state_dict: Any, storage_writer: Any, *args: Any, **kwargs: Any) -> Any:
    """The coordinator has removed the old shards on its own disk. On any other, each rank removes its own."""
    from safe_modules.fixes.saves import _dcp

    metadata = original(state_dict, storage_writer, *args, **kwargs)
    rank = getattr(storage_writer, "rank", None)
    is_overwrite = _is_overwrite.pop(storage_writer)
    if rank and is_overwrite and metadata.storage_data and not (storage_writer.path / _dcp.METADATA).exists():
        kept = (getattr(place, "relative_path", "") for place in metadata.storage_data.values())
        _dcp.remove_shards(storage_writer.path, kept, rank)
    return metadata


@FIX.wraps(ASYNC_PROCESS, "_AsyncCheckpointProcess.__init__", "self", "pg_init_info")
def _start_process(
    original: Callable[..., None], process: Any, /, pg_init_info: Any, *args: Any, **kwargs: Any
) -> None:
    """`async_save` can write from a spawned process, which is unpatched unless the script patches as it is imported."""
    pg_init_info.safe_modules_fix = _TurnsOnWhenUnpickled()
    original(process, pg_init_info, *args, **kwargs)


class _TurnsOnWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return _turn_on, ()


def _turn_on() -> None:
    Registry.main.patch([FIX.id, *(entry.id for entry in Registry.main.status() if entry.state != "disabled")])


@FIX.wraps(MODULE, "FileSystemReader.read_metadata")
def _read_metadata(original: Callable[..., Any], reader: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.saves import _dcp, _integrity

    _manifests.pop(reader)
    if _is_local(reader) and kwargs.get("rank") is None:
        manifest, findings = _dcp.current_manifest(reader.path)
        _manifests.set(reader, manifest)
        _integrity.settle(reader.path, findings, warner(FIX))
    return original(reader, *args, **kwargs)


@FIX.wraps(MODULE, "FileSystemReader.read_data", "self", "plan", "planner")
def _read_data(original: Callable[..., Any], reader: Any, /, plan: Any, planner: Any, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.saves import _dcp, _integrity

    if (manifest := _manifests.get(reader)) is not None:
        ranges: dict[str, list[tuple[int, int]]] = {}
        for place in (reader.storage_data[item.storage_index] for item in plan.items):
            ranges.setdefault(place.relative_path, []).append((place.offset, place.length))
        _integrity.settle(reader.path, _dcp.check_ranges(reader.path, manifest, ranges), warner(FIX))
    return original(reader, plan, planner, *args, **kwargs)


FIX.probe(can_checksum)
