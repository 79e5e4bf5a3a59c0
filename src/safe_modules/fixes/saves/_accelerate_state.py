"""What the protocol needs to know of an `Accelerator`'s saved state."""

from __future__ import annotations

import collections
import os
import re
import zlib
from pathlib import Path
from typing import Any

import torch

from safe_modules._runtime.events import Reporter
from safe_modules._runtime.state import Slot
from safe_modules.fixes.saves import _disk, _names, _saving
from safe_modules.fixes.saves._folder import ACCELERATE_SERIES, is_resumable, is_torn, numbered

_PARAMETERS_SAMPLED = 256
_saves_by_folder: Slot[collections.Counter[str]] = Slot("saves_by_folder")
_numbers: Slot[int] = Slot("number")
"""An accelerator's `save_iteration`, as its last save left it."""


def series_folder(accelerator: Any) -> Path:
    return Path(accelerator.project_dir, "checkpoints")


def is_sharded(accelerator: Any) -> bool:
    return accelerator.distributed_type.name in ("FSDP", "DEEPSPEED", "MEGATRON_LM")


def writes_shared_files(accelerator: Any) -> bool:
    on_each_node = accelerator.project_configuration.save_on_each_node
    return accelerator.is_local_main_process if on_each_node else accelerator.is_main_process


def last_files(accelerator: Any, together: bool) -> dict[str, int]:
    own = f"random_states_{accelerator.process_index}.pkl"
    last = {"random_states_*.pkl": accelerator.num_processes} if together else {own: 1}
    customs = len(accelerator._custom_objects)
    return last | ({f"custom_checkpoint_{customs - 1}.pkl": 1} if customs else {})


def point_in_training(accelerator: Any, folder: Path) -> str:
    """Tells, with no communication, which ranks' saves go together: those that agree in either half of it.

    Replicas have the same weights, unless they drift on purpose, as in local SGD. They have the same counts, unless
    the main rank has made some saves alone.
    """
    saves = _saves_by_folder.ensure(accelerator, collections.Counter)
    saves[os.path.abspath(folder)] += 1
    states = (next(iter(optimizer.state.values()), None) for optimizer in accelerator._optimizers)
    counts = (
        saves[os.path.abspath(folder)],
        [float(state["step"]) for state in states if isinstance(state, dict) and _is_a_number(state.get("step"))],
        [getattr(getattr(each, "scheduler", each), "last_epoch", None) for each in accelerator._schedulers],
    )
    halves = _sample_of_weights(accelerator), counts
    return "/".join(f"{zlib.crc32(repr((accelerator.step, half)).encode()):08x}" for half in halves)


def _is_a_number(value: object) -> bool:
    return isinstance(value, int | float) or (type(value) is torch.Tensor and value.numel() == 1)


def _sample_of_weights(accelerator: Any) -> list[Any]:
    plain = [
        p for m in accelerator._models for p in m.parameters() if p.requires_grad and type(p) is torch.nn.Parameter
    ]
    sampled = (p.detach() for p in plain[:: len(plain) // _PARAMETERS_SAMPLED + 1] if not p.is_meta and not p.is_sparse)
    return [p[(0,) * (p.dim() - 1)].flatten()[:16].tolist() for p in sampled if p.numel()]


def is_read(accelerator: Any, name: str) -> bool:
    """Whether `load_state` reads this file on some rank."""
    kind = _names.kind_of(name)
    if kind is None:
        return bool(accelerator._load_model_state_pre_hook) and _names.is_state(name) and not name.endswith(".distcp")
    if kind == "random":
        return (_names.owner_of(name) or 0) < accelerator.num_processes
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


def was_pruned(accelerator: Any, folder: Any, name: str) -> bool:
    """accelerate names such a file itself, on every rank, once it has loaded the weights. Scripts catch that error."""
    is_optional = not is_sharded(accelerator) and _names.kind_of(name) in ("optimizer", "scheduler")
    return is_optional and not _disk.exists(Path(folder, name).expanduser())


def note_number(accelerator: Any) -> None:
    _numbers.set(accelerator, accelerator.save_iteration)


def upcoming_number(accelerator: Any) -> int:
    """Rotation goes by number, so a new checkpoint must not count as the oldest. One that the script sets stands."""
    number, limit = accelerator.save_iteration, accelerator.project_configuration.total_limit
    if limit is None or limit == 1 or number != (_numbers.get(accelerator) or 0):
        return number
    return max(number, next_number(series_folder(accelerator)))


def is_spared(folder: Path, limit: int | None) -> bool:
    """By accelerate's rotation before a save."""
    series = [name for _, name in numbered(folder.parent, ACCELERATE_SERIES)]
    return limit is None or folder.name not in series[: max(len(series) + 1 - limit, 0)]


def next_number(parent: Path) -> int:
    """One past the newest whole checkpoint."""
    series = numbered(parent, ACCELERATE_SERIES) if parent.is_dir() else []
    own = ((number, name) for number, name in reversed(series) if name == f"checkpoint_{number}")
    return next((number + 1 for number, name in own if is_resumable(parent / name)), 0)


def make_room(parent: Path, limit: int, upcoming: Path, reporter: Reporter) -> None:
    """Rotate before the save, as accelerate does, but spare the only checkpoint unless the disk has no room for two."""
    if limit > 1 and parent.is_dir():
        rotate(parent, limit, upcoming)
    elif number := next_number(parent):
        whole = parent / f"checkpoint_{number - 1}"
        if whole.is_dir() and _disk.lacks_room(parent, sum(_disk.size_of(whole / name) for name in _disk.walk(whole))):
            _disk.tell_of_no_room(reporter, parent)
            rotate(parent, limit, upcoming)


def rotate(parent: Path, limit: int, newest: Path) -> None:
    """Keep `limit` whole checkpoints, `newest` among them. Torn ones go first."""
    others = [f"{parent}/{name}" for _, name in numbered(parent, ACCELERATE_SERIES) if name != newest.name]
    if len(others) >= limit:
        others = sorted((path for path in others if not os.path.islink(path)), key=lambda path: not is_torn(path))
        for path in others[: max(len(others) + 1 - limit, 0)]:
            _saving.delete(Path(path))
