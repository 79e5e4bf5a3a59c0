"""What the protocol needs to know of an `Accelerator`'s saved state."""

from __future__ import annotations

import re
import zlib
from pathlib import Path
from typing import Any

import torch

from safe_modules._saves import names, saving
from safe_modules._saves.folder import ACCELERATE_SERIES, numbered, resumable

_PARAMETERS_SAMPLED = 256


def series_folder(accelerator: Any) -> Path:
    return Path(accelerator.project_dir, "checkpoints")


def is_sharded(accelerator: Any) -> bool:
    return accelerator.distributed_type.name in ("FSDP", "DEEPSPEED", "MEGATRON_LM")


def writes_shared_files(accelerator: Any) -> bool:
    on_each_node = accelerator.project_configuration.save_on_each_node
    return accelerator.is_local_main_process if on_each_node else accelerator.is_main_process


def last_files(accelerator: Any, together: bool) -> list[str]:
    ranks = range(accelerator.num_processes) if together else [accelerator.process_index]
    customs = [f"custom_checkpoint_{index}.pkl" for index in range(len(accelerator._custom_objects))]
    return [f"random_states_{rank}.pkl" for rank in ranks] + customs[-1:]


def point_in_training(accelerator: Any) -> str:
    """Replicas have the same weights, so a sample of them tells, with no communication, which saves go together."""
    plain = [
        p for m in accelerator._models for p in m.parameters() if p.requires_grad and type(p) is torch.nn.Parameter
    ]
    sampled = (p.detach() for p in plain[:: len(plain) // _PARAMETERS_SAMPLED + 1] if not p.is_meta and not p.is_sparse)
    values = [
        parameter[(0,) * (parameter.dim() - 1)].flatten()[:16].tolist() for parameter in sampled if parameter.numel()
    ]
    return f"{zlib.crc32(repr((accelerator.step, values)).encode()):08x}"


def is_read(accelerator: Any, name: str) -> bool:
    """Whether `load_state` reads this file on some rank."""
    kind = names.kind_of(name)
    if kind is None:
        return bool(accelerator._load_model_state_pre_hook) and names.is_state(name) and not name.endswith(".distcp")
    if kind == "random":
        return (names.owner_of(name) or 0) < accelerator.num_processes
    objects = {
        "weights": accelerator._models,
        "optimizer": accelerator._optimizers,
        "scheduler": accelerator._schedulers,
        "scaler": [accelerator.scaler] if accelerator.scaler else [],
        "data order": accelerator._dataloaders,
        "custom": accelerator._custom_objects,
    }.get(kind, [])
    index = re.match(r"(?!data_order)[a-z_]+?_(\d+)(?=[._/])", name)
    return int(index[1] if index else 0) < len(objects)


def next_number(parent: Path) -> int:
    """One past the newest whole checkpoint."""
    series = numbered(parent, ACCELERATE_SERIES) if parent.is_dir() else []
    return next((number + 1 for number, path in reversed(series) if resumable(path)), 0)


def rotate(parent: Path, limit: int, newest: Path) -> None:
    """Keep `limit` whole checkpoints, `newest` among them. Torn ones go first."""
    others = [path for _, path in numbered(parent, ACCELERATE_SERIES) if path != newest and not path.is_symlink()]
    others.sort(key=lambda path: bool(resumable(path)))
    for path in others[: max(len(others) + 1 - limit, 0)]:
        saving.delete(path)
