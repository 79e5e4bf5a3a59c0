"""Restores the part of a ZeRO-3 checkpoint that stock passes over when the optimizer is on NVMe."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def swap_files(engine: Any, folder: str, tag: Any) -> Path:
    """Where a checkpoint holds this rank's swap files."""
    from deepspeed.runtime import engine as engines

    shared = Path(folder, str(tag), "offloaded_tensors")
    if not hasattr(engines, "dp_index_to_str"):  # Before 0.18, all ranks used one folder.
        return shared
    return (
        shared
        / f"rank{engines.dp_index_to_str(engine.local_rank if engine.use_node_local_storage() else engine.global_rank)}"
    )


def restore(engine: Any, folder: str, tag: Any, with_state: bool) -> None:
    """Call it once stock has copied the swap files back, and before it reads them."""
    optimizer = engine.optimizer
    if engine.seq_dp_world_size != engine.loaded_checkpoint_dp_world_size:
        raise ValueError(
            f"{folder} was saved by {engine.loaded_checkpoint_dp_world_size} ranks, and an optimizer on NVMe cannot "
            f"be resumed by {engine.seq_dp_world_size}"
        )
    shards = engine._get_all_zero_checkpoints(folder, tag)
    if shards is None:
        raise FileNotFoundError(f"{Path(folder, str(tag))} lacks its *_optim_states.pt files")
    shard = shards[dist.get_rank(optimizer.dp_process_group)]
    masters, saved_masters = optimizer.fp32_partitioned_groups_flat, shard["fp32_flat_groups"]
    if len(masters) != len(saved_masters):
        raise ValueError(
            f"{folder} has {len(saved_masters)} sub-groups, not {len(masters)}: keep sub_group_size as it was"
        )
    on_disk = _restore_state(optimizer, shard) if with_state else {}
    for number, (master, saved) in enumerate(zip(masters, saved_masters, strict=True)):
        if optimizer._swappable_optimizer_subgroup(number):
            prefixes = ["", *(f"{name}-" for name in on_disk.get(number, ()))]
            names = {f"{prefix}{saved.ds_id}": f"{prefix}{master.ds_id}" for prefix in prefixes}
            _check_and_rename(optimizer, number, swap_files(engine, folder, tag), names)
        elif master.shape == saved.shape:
            master.data.copy_(saved.data)
        else:
            raise ValueError(f"sub-group {number} has {master.numel()} elements, and {saved.numel()} in {folder}")


def _restore_state(optimizer: Any, shard: dict[str, Any]) -> dict[int, list[str]]:
    """Returns, by sub-group, the names of the entries whose values are in swap files."""
    for name in ("loss_scaler", "dynamic_loss_scale", "overflow"):
        setattr(optimizer, name, shard[name])
    saved = shard["optimizer_state_dict"]
    on_disk = {}
    for number, state in saved["state"].items():
        # The swapper marks the tensors that it owns. What they held in memory at the save means nothing.
        on_disk[number] = [
            name for name, value in state.items() if isinstance(value, Tensor) and hasattr(value, "ds_id")
        ]
        state.update({name: torch.empty(0) for name in on_disk[number]})
    optimizer._set_fp32_optimizer_param_groups()
    try:
        optimizer.optimizer.load_state_dict(saved)
    finally:
        optimizer._clear_fp32_optimizer_param_groups()
    if hasattr(optimizer, "_move_state_to_backup_optimizer"):
        optimizer._move_state_to_backup_optimizer()
    swapper = optimizer.optimizer_swapper
    swapper.purge_state()
    for number, master in enumerate(optimizer.fp32_partitioned_groups_flat):
        if optimizer._swappable_optimizer_subgroup(number) and on_disk.get(number):
            state = optimizer.optimizer.state[master]
            for name in on_disk[number]:
                state[name].ds_id = f"{name}-{master.ds_id}"
            swapper.swap_params_info[master.ds_id].add_state_tensors([state[name] for name in on_disk[number]])
    return on_disk


def _check_and_rename(optimizer: Any, number: int, source: Path, names: dict[str, str]) -> None:
    """Files are named after parameter ids, which depend on what else the process has built."""
    swapper = optimizer.optimizer_swapper
    size = swapper._io_aligned_numel(optimizer.fp16_partitioned_groups_flat_numel[number]) * swapper.swap_element_size
    for saved_name, name in names.items():
        path = source / f"{saved_name}.tensor.swp"
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing")
        if path.stat().st_size != size:
            raise ValueError(
                f"{path} has {path.stat().st_size} bytes, not {size}. It is damaged, or the model, sub_group_size or "
                "aio.intra_op_parallelism has changed."
            )
        if name != saved_name:
            shutil.copyfile(path, Path(swapper.swap_folder, f"{name}.tensor.swp"))
