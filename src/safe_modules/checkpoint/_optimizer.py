"""Restores an optimizer from a sharded FSDP checkpoint."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from safe_modules._runtime.events import listing
from safe_modules._runtime.ranks import Ranks
from safe_modules.checkpoint._bitsandbytes import LOST_UNDER_FSDP1, empty_state, is_bitsandbytes
from safe_modules.checkpoint._parameter_state import Misfit, ParameterState
from safe_modules.checkpoint._rehearsal import rehearse, without_accelerate
from safe_modules.checkpoint._saved_optimizer import SavedOptimizer, assign
from safe_modules.checkpoint._shards import Part, parts_by_parameter


@torch.no_grad()
def load_optimizer(
    model: nn.Module,
    optimizer: Optimizer,
    path: str | os.PathLike[str],
    *,
    index: int = 0,
    process_group: dist.ProcessGroup | None = None,
    key: str | Sequence[str | int] = "optimizer",
) -> None:
    """Restore an optimizer's state and settings from a sharded checkpoint, at any world size.

    Call it on every rank. Each reads only its own shard from the files; no state is gathered. Like
    `torch.distributed.checkpoint.load`, it unpickles the checkpoint, so load only what you trust.

    Args:
        model: The model as it trains: wrapped by FSDP1 or FSDP2, or not sharded at all.
        optimizer: Fresh or not, and prepared by accelerate or not.
        path: A folder written by `Accelerator.save_state` or Trainer with `SHARDED_STATE_DICT`, or any
            distributed checkpoint that holds `get_optimizer_state_dict(...)` under `key`.
        index: Which optimizer, if accelerate saved several.
        process_group: The ranks that make this call, by default all.
        key: Where it lies in the checkpoint: `"app.optim"` or `("app", "optim")` for `{"app": {"optim": ...}}`.

    Raises:
        ValueError: On every rank, naming the parameters, if the state does not fit the optimizer.
        FileNotFoundError: On every rank, if any of them cannot find the checkpoint.
    """
    ranks = Ranks.of(process_group)
    with ranks.failing_together():
        saved = SavedOptimizer(Path(path), index, key)
        parts = parts_by_parameter(model)
        inner = without_accelerate(optimizer)
        settings = saved.settings_for(inner, parts)
        if saved.is_nested_by_bitsandbytes and any(each[0].span is not None for each in parts.values()):
            raise ValueError(f"the optimizer state in {saved.reader.folder} cannot be restored: {LOST_UNDER_FSDP1}")
    with ranks.failing_together():
        pending = _request_state(saved, inner, parts, settings)
    with ranks.failing_together():
        state = _read_state(saved, parts, pending)
    with ranks.failing_together():
        _install(inner, state, settings, {p for p, each in pending.items() if each.knows_its_devices})


class _Misfits:
    """Collects every parameter's problem, so that one error names them all."""

    def __init__(self, saved: SavedOptimizer) -> None:
        self._saved = saved
        self._names_by_reason: dict[str, list[str]] = {}

    @contextlib.contextmanager
    def of(self, parts: list[Part]) -> Iterator[None]:
        try:
            yield
        except Misfit as reason:
            self._names_by_reason.setdefault(str(reason), []).extend(map(self._saved.name_of, parts))

    def raise_any(self) -> None:
        if self._names_by_reason:
            raise self._saved.misfit(f"{listing(names)}: {why}" for why, names in self._names_by_reason.items())


def _request_state(
    saved: SavedOptimizer, optimizer: Optimizer, parts: dict[Tensor, list[Part]], settings: list[dict[str, Any]]
) -> dict[Tensor, ParameterState]:
    pending, misfits = {}, _Misfits(saved)
    for group, group_settings in zip(optimizer.param_groups, settings, strict=True):
        for parameter in group["params"]:
            if not any(saved.name_of(part) in saved.keys_by_name for part in parts[parameter]):
                continue  # It had had no gradient when the checkpoint was saved, so it starts afresh here too.
            template = _template(saved, optimizer, group_settings, parameter, parts[parameter][0])
            if parameter.numel() == 0:
                continue  # FSDP1 gave all of it to other ranks.
            with misfits.of(parts[parameter]):
                pending[parameter] = ParameterState(saved, parameter, parts[parameter], template)
    misfits.raise_any()
    return pending


def _template(
    saved: SavedOptimizer, optimizer: Optimizer, settings: dict[str, Any], parameter: Tensor, part: Part
) -> dict[str, Any] | None:
    if is_bitsandbytes(optimizer) and part.span is None:
        keys = saved.keys_by_name[saved.name_of(part)]
        tensors = {str(location[0]): saved.reader.tensor_metadata(key) for location, key in keys.items()}
        if tensors.get("state1") is not None:  # Otherwise another optimizer saved it, which the rehearsal shows.
            return empty_state(parameter, {name: each for name, each in tensors.items() if each is not None})
    template = rehearse(optimizer, settings, parameter)
    # Loading into the state of an optimizer that has stepped avoids holding two.
    existing = optimizer.state.get(parameter)
    return existing if existing and (template is None or template.keys() == existing.keys()) else template


def _read_state(
    saved: SavedOptimizer, parts: dict[Tensor, list[Part]], pending: dict[Tensor, ParameterState]
) -> dict[Any, Any]:
    unowned = [(name, *entry) for name in saved.unowned_names() for entry in saved.keys_by_name[name].items()]
    for _, _, key in unowned:
        saved.reader.request(key)
    values = saved.reader.read()
    state: dict[Any, Any] = {}
    for name, location, key in unowned:
        state[name] = assign(state.get(name), location, values[key])
    misfits = _Misfits(saved)
    for parameter, parameter_state in pending.items():
        with misfits.of(parts[parameter]):
            state[parameter] = parameter_state.finish(values)
    misfits.raise_any()
    return state


def _install(optimizer: Optimizer, state: dict[Any, Any], settings: list[dict[str, Any]], placed: set[Tensor]) -> None:
    """`placed` are the parameters whose state is already on the devices where the optimizer itself would put it."""
    numbers = {p: n for n, p in enumerate(p for group in optimizer.param_groups for p in group["params"])}
    # Adagrad creates state when it is built, even for the empty shards that no checkpoint lists.
    state = {p: optimizer.state[p] for p in numbers if p.numel() == 0 and p in optimizer.state} | state
    groups = [
        {**group_settings, "params": [numbers[parameter] for parameter in group["params"]]}
        for group, group_settings in zip(optimizer.param_groups, settings, strict=True)
    ]
    optimizer.load_state_dict(
        {"state": {numbers.get(p, p): value for p, value in state.items()}, "param_groups": groups}
    )
    # `load_state_dict` casts to each parameter's dtype, which would round float32 moments of bfloat16 weights, and it
    # rebuilds a string as the text of a generator. Its choice of device stands, unless we know better.
    for parameter in numbers.keys() & state.keys():
        loaded = optimizer.state[parameter]
        for name in loaded.keys() & state[parameter].keys():
            read = state[parameter][name]
            loaded[name] = read if parameter in placed else _on_devices_of(loaded[name], read)


def _on_devices_of(loaded: Any, read: Any) -> Any:
    if isinstance(read, Tensor) and isinstance(loaded, Tensor):
        return read.to(loaded.device)
    if isinstance(read, dict) and isinstance(loaded, dict):
        return {key: _on_devices_of(loaded.get(key), value) for key, value in read.items()}
    if isinstance(read, list) and isinstance(loaded, list) and len(read) == len(loaded):
        return list(map(_on_devices_of, loaded, read))
    return read
