"""Puts an adapter's weights under the names that a model wrapped by FSDP1 loads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from safe_modules._runtime.events import listing
from safe_modules.checkpoint._shards import plain_name

_PEFT_PREFIX = "base_model.model."


def _names(model: nn.Module) -> set[str]:
    """The keys of the model's state dict, which would take a collective to make and is empty off rank 0."""
    names = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    for prefix, module in model.named_modules(remove_duplicate=False):
        names.update(f"{prefix}.{name}" for name in module._parameters)
        if (handle := vars(module).get("_handle")) is not None and hasattr(handle, "flat_param"):
            flat = handle.flat_param
            names.update(f"{prefix}.{name}" for name in flat._fqns)
            names.update(f"{prefix}.{shared.module_name}.{shared.param_name}" for shared in flat._shared_param_infos)
    return {plain_name(name).strip(".") for name in names}


def with_model_names(model: nn.Module, state_dict: Mapping[str, Any], adapter: str) -> dict[str, Any]:
    """Rename the entries that peft left without their prefix or their adapter's name. The others stay."""
    names = _names(model)
    by_saved_name = {}
    for name in names:
        for infix in (f".modules_to_save.{adapter}.", f".{adapter}."):
            head, found, tail = f"{name}.".rpartition(infix)
            if found:
                by_saved_name[f"{head}.{tail}".rstrip(".")] = name
                break

    def rename(key: str) -> str:
        spellings = (key, _PEFT_PREFIX + key)
        exact = (spelling for spelling in spellings if spelling in names)
        return next(exact, None) or next(filter(None, map(by_saved_name.get, spellings)), key)

    renamed = {rename(key): value for key, value in state_dict.items()}
    if renamed and not renamed.keys() & names:
        raise ValueError(f"none of the weights of the adapter {adapter!r} fit the model: {listing(renamed, 5)}")
    return renamed
