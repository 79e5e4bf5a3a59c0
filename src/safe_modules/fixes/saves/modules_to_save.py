"""Saving an adapter that has `modules_to_save`, under FSDP1."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import shadowed
from safe_modules.engine.fix import Fix, Names, arguments_of
from safe_modules.fixes.fsdp import FSDP1

_OTHER, _FSDP1_NAMES = "peft.utils.other", "torch.distributed.fsdp._common_utils"

FIX = Fix(
    id="peft.fsdp-modules-to-save",
    kinds=("repairs", "refuses"),
    added_in="0.3.0",
    symptom="Under FSDP1, the save of an adapter with modules_to_save, such as a classifier's head, hangs or aborts.",
    cause="The saving rank is given the whole state, but asks that module for its own, and so gathers it alone.",
    remedy="Take the module's keys from the state that was given.",
    relies_on=(
        Names(_OTHER, "ModulesToSaveWrapper", "adapter_state_dict modules_to_save?"),
        Names(_FSDP1_NAMES, "", "_get_param_to_fqns clean_tensor_name"),
        Names("torch.nn.modules.module", "Module", "_buffers? _non_persistent_buffers_set?"),
    ),
)


@FIX.wraps("peft.utils.save_and_load", "get_peft_model_state_dict", "model", "state_dict")
def _get_state(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """With no state given, peft gathers the whole model's, so all ranks are in this call."""
    call = arguments_of(original, *args, **kwargs)
    with contextlib.ExitStack() as stack:
        for module in filter(_is_a_sharded_copy, call["model"].modules()) if call.get("state_dict") is not None else ():
            from_given = functools.partial(_from_given, module, module.adapter_state_dict, not call["state_dict"])
            stack.enter_context(shadowed(module, "adapter_state_dict", from_given))
        return original(*args, **kwargs)


def _is_a_sharded_copy(module: Any) -> bool:
    unit = getattr(sys.modules.get(FSDP1), "FullyShardedDataParallel", ())
    is_a_copy = isinstance(module, sys.modules[_OTHER].ModulesToSaveWrapper)
    return is_a_copy and any(isinstance(each, unit) for each in module.modules_to_save.modules())


def _from_given(
    wrapper: Any,
    stock: Callable[..., Any],
    is_empty: bool,
    adapter_name: str,
    state_dict: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    if is_empty:  # With `rank0_only`, the other ranks may make this call too. They must not gather without rank 0.
        return {}
    prefix = f"modules_to_save.{adapter_name}."
    own = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
    if not own or args or kwargs:
        return stock(adapter_name, state_dict, *args, **kwargs)
    module = wrapper.modules_to_save[adapter_name]
    if missing := [name for name in _parameter_names(module) if name not in own]:
        raise FIX.refusal(f"the state that was given lacks {prefix}{missing[0]}, which the adapter needs.", KeyError)
    FIX.repaired("took a saved module's weights from the given state, where peft would gather them on this rank")
    return _saved_buffers(module) | own


def _parameter_names(module: Any) -> list[str]:
    """As in a state dict, also for those that a flat parameter stands for."""
    return [name for names in sys.modules[_FSDP1_NAMES]._get_param_to_fqns(module).values() for name in names]


def _saved_buffers(module: Any) -> dict[str, Any]:
    """FSDP does not shard them, so a script may leave them out of the state that it gathers."""
    return {
        sys.modules[_FSDP1_NAMES].clean_tensor_name(f"{path}.{name}".lstrip(".")): buffer
        for path, layer in module.named_modules(remove_duplicate=False)
        for name, buffer in layer._buffers.items()
        if buffer is not None and name not in layer._non_persistent_buffers_set
    }
