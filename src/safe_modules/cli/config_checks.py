"""What `check-config` checks beyond the keys: the values, and what DeepSpeed and Trainer make of the file."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from safe_modules.fixes.nvme import buffers
from safe_modules.fixes.zero import _config_schema
from safe_modules.fixes.zero._config_schema import COMMENT_MARKS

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
        if (model := _config_schema.model_at((name,))) is None or (
            name == "zero_optimization" and isinstance(section, bool)
        ):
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


def batch_notes(config: Config) -> Iterator[str]:
    is_chosen = config.get("autotuning.enabled") or config.get("elasticity.enabled")
    if not is_chosen and all(config.content.get(key) is None for key in BATCH_KEYS[:2]):
        yield (
            f"DeepSpeed needs {BATCH_KEYS[0]} or {BATCH_KEYS[1]}, unless Lightning or your script adds it. Under "
            'Trainer or accelerate it may be "auto".'
        )


def batch_problems(config: Config, world_size: int | None) -> Iterator[str]:
    """DeepSpeed's own check needs the job's ranks. Without their number, this finds what is wrong for any."""
    if config.get("autotuning.enabled") or config.get("elasticity.enabled"):  # They choose the sizes.
        return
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
    sections = [section for section in (buffers.PARAMETERS, buffers.OPTIMIZER) if config.is_on_nvme(section)]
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
    if buffers.OPTIMIZER in sections:
        settings = config.get("optimizer.params")
        name = str(config.get("optimizer.type", "Adam"))  # A script that brings its own most likely brings that.
        states = buffers.states_per_parameter(name, settings if isinstance(settings, Mapping) else {})
        yield from buffers.optimizer_count_problem(config.number(f"{buffers.OPTIMIZER}.buffer_count", 4), states, 1)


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
    section = buffers.PARAMETERS
    if not config.is_on_nvme(section):
        return
    is_half = any(config.get(f"{name}.enabled", name in config.content) for name in ("fp16", "bf16", "bfloat16"))
    smallest = max(_SMALLEST_SWAPPED_BYTES, config.number("aio.block_size")) // (2 if is_half else 4)
    sizes = {name: -(-parameter.numel() // world_size) for name, parameter in model.named_parameters()}
    swapped = {name: size for name, size in sizes.items() if size >= smallest}
    yield from buffers.size_problem(config.number(f"{section}.buffer_size", 10**8), swapped)
    on_disk, total = set(), 0
    for name, parameter in model.named_parameters():
        total += sizes[name]
        if name in swapped and total > config.number(f"{section}.max_in_cpu", 10**9):
            on_disk.add(parameter)
    distance = config.number("zero_optimization.stage3_max_reuse_distance", 10**9)
    yield from buffers.count_problem(config.number(f"{section}.buffer_count", 5), model, on_disk.__contains__, distance)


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


# Elsewhere, "auto" is a value of DeepSpeed's own.
_FILLED_IN = ("amp", "bf16", "bfloat16", "fp16", "optimizer", "scheduler", "zero_optimization")
_FILLED_AT_THE_TOP = (*BATCH_KEYS, "gradient_clipping", "steps_per_print")
_STAGE, _BF16 = ("zero_optimization", "stage"), ("bf16", "enabled")
_MEANT_AS_OFF = re.compile(r"(false|None|null)\b[ ,]*(#.*|//.*)?", re.IGNORECASE)
_MEANT_AS_NUMBER = re.compile(r"[-+]?\.?\d[\d._]*([eE][-+]?\d+)?[ ,]*(#.*|//.*)?")
_DEEPEST = 8


def _values(
    section: Mapping[str, Any], path: _config_schema.KeyPath = ()
) -> Iterator[tuple[_config_schema.KeyPath, Any]]:
    for key, value in section.items():
        if key.startswith(COMMENT_MARKS):
            continue
        if isinstance(value, Mapping) and len(path) < _DEEPEST:
            yield from _values(value, (*path, key))
        else:
            yield (*path, key), value


def _left_to_trainer(config: Mapping[str, Any]) -> list[_config_schema.KeyPath]:
    return [path for path, value in _values(config) if value == "auto" and (len(path) == 1 or path[0] in _FILLED_IN)]


def file_problems(content: bytes, config: Mapping[str, Any]) -> Iterator[str]:
    try:
        json.loads(content.decode("utf-8"))
    except UnicodeDecodeError as error:
        yield f"Neither DeepSpeed nor accelerate can read the file: {error}. Save it as UTF-8."
    except (ValueError, RecursionError) as error:
        if _left_to_trainer(config):
            yield (
                f'The file has "auto", so it is for Trainer or accelerate, and they read only strict JSON: {error}. '
                "Remove any comments, trailing commas and byte order mark, and quote every name."
            )


def misread_values(config: Mapping[str, Any]) -> Iterator[str]:
    """Hjson takes any bare word for text. A section with a pydantic model converts or refuses it; the others do not."""
    for path, value in _values(config):
        if (
            not isinstance(value, str)
            or _config_schema.model_at(path[:-1])
            or path[0] in (*BATCH_KEYS, "amp", "autotuning")
        ):
            continue
        takes_numbers = len(path) == 1 or path[:-1] in (("optimizer", "params"), ("scheduler", "params"))
        if value != "none" and _MEANT_AS_OFF.fullmatch(value):
            yield f"{'.'.join(path)} is the text {value!r}, which counts as true. Write false or null, with no quotes."
        elif takes_numbers and value != "auto" == value.lower():
            yield f"{'.'.join(path)} is {value!r}, but only 'auto' in small letters is filled in."
        elif takes_numbers and _MEANT_AS_NUMBER.fullmatch(value):
            yield f"{'.'.join(path)} is the text {value!r}, not a number. Write it as JSON does, with no quotes."


def parser_problems(config: Mapping[str, Any], reported: Collection[_config_schema.KeyPath]) -> Iterator[str]:
    """What DeepSpeed's parser refuses, besides `reported` and the batch sizes, for which it needs the job's ranks."""
    to_fill = [path for path in _left_to_trainer(config) if len(path) > 1 or path[0] in _FILLED_AT_THE_TOP]
    is_elastic = Config(config).get("elasticity.enabled")  # Then the parser chooses the batch sizes, and takes none.
    batch = {} if is_elastic else {"train_batch_size": 1}
    changes: dict[_config_schema.KeyPath, Any] = dict.fromkeys(
        [*reported, *to_fill, *((key,) for key in BATCH_KEYS if batch)]
    )
    changes |= {path: False for path in to_fill if path[-1] == "enabled"}
    # It is enough that some choice of Trainer's is accepted.
    choices = [{_STAGE: stage, _BF16: bf16} for stage in (2, 3) for bf16 in (False, True)]
    filled = [_changed(config, changes | {p: v for p, v in each.items() if p in to_fill}) for each in choices]
    if all(reasons := [_refusal(each | batch) for each in filled]):
        # Its errors often name no key, so look for one that fails alone.
        culprits = (f" over {key}" for key, value in filled[0].items() if batch and _refusal({key: value} | batch))
        yield f"DeepSpeed refuses it{next(culprits, '')}: {reasons[0]}"


def _refusal(config: dict[str, Any]) -> str | None:
    from deepspeed.runtime.config import DeepSpeedConfig

    try:
        DeepSpeedConfig(config)
    except Exception as error:  # It raises whatever a wrong value happens to cause.
        if (kind := type(error).__name__) != "ElasticityIncompatibleWorldSize":  # There is one process here.
            return " ".join(f"{kind}: {error}".split())
    return None


def _changed(
    section: Mapping[str, Any], changes: Mapping[_config_schema.KeyPath, Any], path: _config_schema.KeyPath = ()
) -> dict[str, Any]:
    """A copy, without the keys that are changed to `None`."""
    copy = {}
    for key, value in section.items():
        if (*path, key) not in changes:
            is_section = isinstance(value, Mapping) and len(path) < _DEEPEST
            copy[key] = _changed(value, changes, (*path, key)) if is_section else value
        elif changes[(*path, key)] is not None:
            copy[key] = changes[(*path, key)]
    return copy
