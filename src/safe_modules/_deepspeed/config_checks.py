"""What `check-config` checks beyond the keys."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safe_modules._deepspeed import nvme_buffers, schema

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_SECTOR, _SMALLEST_SWAPPED_BYTES = 512, 1 << 20


class Config:
    def __init__(self, content: Mapping[str, Any]) -> None:
        self.content = content

    def get(self, key: str, default: Any = None) -> Any:
        """The value under a dotted key, or `default` if it is absent or left to "auto"."""
        value: Any = self.content
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        return default if value is None or value == "auto" else value

    def number(self, key: str, default: int = 0) -> int:
        try:
            return int(float(self.get(key, default)))
        except (TypeError, ValueError, OverflowError):
            return default

    def is_on_nvme(self, section: str) -> bool:
        return self.get(f"{section}.device") == "nvme"


def wrong_values(config: Config) -> Iterator[str]:
    from pydantic import ValidationError

    for name, section in config.content.items():
        if (model := schema.model_at((name,))) is None or (name == "zero_optimization" and isinstance(section, bool)):
            continue
        if not isinstance(section, Mapping):
            yield f"{name} must be an object, not {section!r}."
            continue
        try:
            model(**section)
        except ValidationError as error:
            for detail in (detail for detail in error.errors() if detail["type"] != "extra_forbidden"):
                yield f"{'.'.join(map(str, (name, *detail['loc'])))}: {detail['msg']}."
        except (AssertionError, TypeError, ValueError) as error:
            yield f"{name}: {error}"


def batch_problems(config: Config, world_size: int | None) -> Iterator[str]:
    """DeepSpeed's own check needs the job's ranks. Without their number, this finds what is wrong for any."""
    if config.get("autotuning.enabled") or config.get("elasticity.enabled"):  # They choose the sizes.
        return
    if all(config.content.get(key) is None for key in BATCH_KEYS[:2]):
        yield f'DeepSpeed needs {BATCH_KEYS[0]} or {BATCH_KEYS[1]}. Under Trainer or accelerate it may be "auto".'
    given = {key: config.get(key) for key in BATCH_KEYS}
    if wrong := {key: size for key, size in given.items() if not (size is None or (type(size) is int and size > 0))}:
        yield from (f"{key} must be a whole number above 0, not {size!r}." for key, size in wrong.items())
        return
    total, micro, steps = given.values()
    sharing = config.number("tensor_parallel.autotp_size") > 1 or config.number("sequence_parallel_size") > 1
    ranks = None if sharing or "pipeline" in config.content else world_size
    made = (micro or 1) * (steps or 1) * (ranks or 1)
    if total and ranks and micro and steps and total != made:
        yield f"train_batch_size is {total}, but {ranks} ranks with {steps} micro-batches of {micro} make {made}."
    elif total and total % made:
        factors = {"ranks": ranks, BATCH_KEYS[1]: micro, BATCH_KEYS[2]: steps}
        product = " times ".join(f"{size} ({name})" for name, size in factors.items() if size)
        yield f"train_batch_size is {total}, which is no multiple of {product}."


def unknown_names(config: Config) -> Iterator[str]:
    """The parser takes any, and `initialize` then looks them up as this does."""
    import torch
    from deepspeed.runtime import lr_schedules
    from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS

    optimizers = [name for name, kind in vars(torch.optim).items() if isinstance(kind, type)]
    schedulers = [name for name, kind in vars(torch.optim.lr_scheduler).items() if hasattr(kind, "get_last_lr")]
    for key, exact, in_any_case in (
        ("optimizer.type", optimizers, DEEPSPEED_OPTIMIZERS),
        ("scheduler.type", [*schedulers, *lr_schedules.VALID_LR_SCHEDULES], []),
    ):
        if (name := config.get(key)) is not None and name not in exact and str(name).lower() not in in_any_case:
            spellings = {known.lower(): known for known in (*in_any_case, *exact)}
            # "Adam" picks among DeepSpeed's own classes by itself.
            meant = re.sub(r"^(deepspeed|fused|cpu)+", "", str(name).lower()[:200])
            nearest = difflib.get_close_matches(meant, spellings, 1, 0.8)
            hint = f" Did you mean {spellings[nearest[0]]}?" if nearest else ""
            yield f"{key} is {name!r}, which DeepSpeed does not know.{hint}"


def nvme_problems(config: Config) -> Iterator[str]:
    sections = [section for section in (nvme_buffers.PARAMETERS, nvme_buffers.OPTIMIZER) if config.is_on_nvme(section)]
    for section in sections:
        if config.number("zero_optimization.stage", 3) != 3 or "stage" not in config.get("zero_optimization"):
            yield f"{section}.device is nvme, which needs zero_optimization.stage 3."
        is_filled_in = config.get(section).get("nvme_path") == "auto"
        if not is_filled_in and (problem := _path_problem(config.get(f"{section}.nvme_path"))):
            yield f"{section}.nvme_path {problem}."
    block = config.number("aio.block_size", _SMALLEST_SWAPPED_BYTES)
    if sections and (block <= 0 or block % _SECTOR):
        aligned = max(-(-block // _SECTOR), 1) * _SECTOR
        yield f"aio.block_size is {block}, but direct I/O needs it aligned to {_SECTOR} bytes. Set it to {aligned}."
    if nvme_buffers.OPTIMIZER in sections:
        settings = config.get("optimizer.params")
        name = str(config.get("optimizer.type", "Adam"))  # A script that brings its own most likely brings that.
        states = nvme_buffers.states_per_parameter(name, settings if isinstance(settings, Mapping) else {})
        yield from nvme_buffers.optimizer_count_problem(
            config.number(f"{nvme_buffers.OPTIMIZER}.buffer_count", 4), states, 1
        )


def _path_problem(value: Any) -> str | None:
    if not isinstance(value, str) or not value or "\0" in value:
        return "must name a folder"
    path = Path(value).absolute()
    existing = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
    if not existing.is_dir():
        return f"is {value}, but {existing} is not a folder"
    # DeepSpeed would create it all, and with no disk mounted there, fill the system's.
    if existing != path and (existing != path.parent or existing == existing.parent):
        return f"is {value}, which does not exist on this machine"
    return None if os.access(existing, os.W_OK | os.X_OK) else f"is {value}, but {existing} is not writable"


def buffer_problems(config: Config, model: Any, world_size: int) -> Iterator[str]:
    section = nvme_buffers.PARAMETERS
    if not config.is_on_nvme(section):
        return
    is_half = any(config.get(f"{name}.enabled", name in config.content) for name in ("fp16", "bf16", "bfloat16"))
    smallest = max(_SMALLEST_SWAPPED_BYTES, config.number("aio.block_size")) // (2 if is_half else 4)
    sizes = {name: -(-parameter.numel() // world_size) for name, parameter in model.named_parameters()}
    swapped = {name: size for name, size in sizes.items() if size >= smallest}
    yield from nvme_buffers.size_problem(config.number(f"{section}.buffer_size", 10**8), swapped)
    on_disk, total = set(), 0
    for name, parameter in model.named_parameters():
        total += sizes[name]
        if name in swapped and total > config.number(f"{section}.max_in_cpu", 10**9):
            on_disk.add(parameter)
    distance = config.number("zero_optimization.stage3_max_reuse_distance", 10**9)
    yield from nvme_buffers.count_problem(
        config.number(f"{section}.buffer_count", 5), model, on_disk.__contains__, distance
    )


def head_problems(config: Config, model_config: Any, world_size: int | None) -> Iterator[str]:
    key = "tensor_parallel.autotp_size"
    if (size := config.number(key)) < 2:
        return
    if world_size and world_size % size:
        yield f"{key} is {size}, which does not divide the world size {world_size}."
    heads = getattr(model_config, "num_attention_heads", None)
    groups = getattr(model_config, "num_key_value_heads", None) or heads
    if isinstance(heads, int) and isinstance(groups, int) and groups % size:
        idle = (
            f", so {size - groups} of the ranks get none of their own"
            if groups < size
            else ", so the ranks get unequal shares"
        )
        even = ", ".join(str(n) for n in range(1, groups + 1) if groups % n == 0)
        yield (
            f"{key} is {size}, and the model has {heads} attention heads with {groups} key/value heads{idle}. "
            f"These sizes split evenly: {even}."
        )
