"""Weights that were saved under FSDP, and that fail to load back."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import shadowed
from safe_modules.engine.fix import Fix, Names, arguments_of
from safe_modules.engine.upstream import release_numbers

_MODULE = "accelerate.utils.fsdp_utils"

FULL_LOAD = Fix(
    id="accelerate.fsdp2-full-load",
    kinds=("repairs", "refuses"),
    added_in="0.1.0",
    symptom="Resuming FSDP2 from FULL_STATE_DICT hangs or crashes in a collective.",
    cause="load_fsdp_model returns early on every rank but the first, which broadcasts the weights to nobody.",
    remedy="Let the ranks that returned early receive the broadcast.",
    relies_on=(Names(_MODULE, "", "_set_model_state_dict _prepare_sd_options is_peft_model"),),
    acts_together=True,
)


@FULL_LOAD.wraps(_MODULE, "load_fsdp_model", "fsdp_plugin", "accelerator", "model")
def _load_fsdp_model(
    original: Callable[..., Any], /, fsdp_plugin: Any, accelerator: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:

    result = original(fsdp_plugin, accelerator, model, *args, **kwargs)
    is_full_fsdp2 = fsdp_plugin.fsdp_version == 2 and fsdp_plugin.state_dict_type.name == "FULL_STATE_DICT"
    if result is not None or not is_full_fsdp2 or accelerator.process_index == 0:
        return result
    utils = sys.modules[_MODULE]
    call = arguments_of(original, fsdp_plugin, accelerator, model, *args, **kwargs)
    if call.get("adapter_only") and utils.is_peft_model(model):
        raise FULL_LOAD.refusal(
            "this accelerate restores an adapter under FSDP2 from FULL_STATE_DICT on rank 0 "
            "only. Use SHARDED_STATE_DICT or a newer accelerate."
        )
    FULL_LOAD.repaired("loaded the weights that rank 0 sends in an FSDP2 resume, which accelerate skips on other ranks")
    return utils._set_model_state_dict(model, {}, sd_options=utils._prepare_sd_options(fsdp_plugin))


@FULL_LOAD.probe
def _treats_fsdp2_like_fsdp1() -> bool:
    """The release that stopped returning early is the first whose function asks for `is_fsdp2`."""
    import inspect

    return "is_fsdp2" not in inspect.unwrap(sys.modules[_MODULE].load_fsdp_model).__code__.co_names


RANK_FILES = Fix(
    id="accelerate.fsdp-rank-files",
    kinds=("repairs",),
    added_in="0.1.0",
    symptom='An FSDP1 checkpoint saved with use_dcp=False cannot be read back: "Weights only load failed".',
    cause="The per-rank files hold ShardedTensors, which torch.load(weights_only=True) refuses.",
    remedy="Allow their classes during the load, and a stand-in for getattr that yields only their one nested class.",
    links=("https://github.com/huggingface/accelerate/pull/4105",),
    log_lines=("Unsupported global: GLOBAL ...ShardedTensor",),
    relies_on=(
        Names(_MODULE, "load_fsdp_model", "use_dcp", new_in="1.15"),
        Names("torch.distributed._shard.api", "", "_CURRENT_PROCESS_GROUP load_with_process_group"),
        Names("torch.distributed._shard.sharded_tensor.api", "ShardedTensor", "ProcessGroupState"),
        Names("torch.distributed.remote_device", "", "_remote_device"),
    ),
)


@RANK_FILES.wraps(_MODULE, "load_fsdp_optimizer", "fsdp_plugin", "accelerator", "optimizer", "model", "input_dir")
@RANK_FILES.wraps(_MODULE, "load_fsdp_model", "fsdp_plugin", "accelerator", "model", "input_dir")
def _load(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = arguments_of(original, *args, **kwargs)
    if call.get("use_dcp", True) or call["fsdp_plugin"].state_dict_type.name == "FULL_STATE_DICT":
        return original(*args, **kwargs)
    from safe_modules.fixes.resume._rank_files import sharded_tensors_allowed

    uses: list[None] = []
    with sharded_tensors_allowed(call["model"], lambda: uses.append(None)):
        result = original(*args, **kwargs)
    if uses:
        RANK_FILES.repaired(f"read the sharded tensors in {call['input_dir']}, with weights_only left on")
    return result


@RANK_FILES.probe
def _has_the_option_unrepaired() -> bool:
    """`_load_rank_file` is the function that our diff adds."""
    import inspect

    module = sys.modules[_MODULE]
    return "use_dcp" in inspect.signature(module.load_fsdp_model).parameters and "_load_rank_file" not in vars(module)


ADAPTER = Fix(
    id="peft.fsdp-adapter-load",
    kinds=("repairs", "refuses"),
    added_in="0.1.0",
    changes_results=True,
    symptom="Resuming LoRA under FSDP1 silently starts from an untrained adapter.",
    cause=(
        "set_peft_model_state_dict takes FSDP's wrapper for a missing prefix, and looks the adapter's keys up in a "
        "state dict that is empty off rank 0. peft 0.21 also saves no weight of a layer inside a wrapper."
    ),
    remedy="Match the keys against the names of the wrapped model's parameters, and raise if none fits.",
    relies_on=(
        Names("torch.distributed.fsdp._flat_param", "FlatParameter", "_fqns? _shared_param_infos?"),
        Names("torch.distributed.fsdp._flat_param", "FlatParamHandle", "flat_param"),
        Names("torch.distributed.fsdp._common_utils", "_FSDPState", "_handle"),
        Names("torch.nn.modules.module", "Module", "_parameters"),
    ),
)


@ADAPTER.wraps(
    "peft.utils.save_and_load", "set_peft_model_state_dict", "model", "peft_model_state_dict", "adapter_name"
)
def _set_peft_model_state_dict(
    original: Callable[..., Any],
    /,
    model: Any,
    peft_model_state_dict: Any,
    adapter_name: str = "default",
    *args: Any,
    **kwargs: Any,
) -> Any:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    is_wrapped = fsdp and any(isinstance(module, fsdp.FullyShardedDataParallel) for module in model.modules())
    if not is_wrapped or model.peft_config[adapter_name].is_prompt_learning:
        return original(model, peft_model_state_dict, adapter_name, *args, **kwargs)
    from safe_modules.fixes.resume._adapter_names import with_model_names

    load = model.load_state_dict

    def load_state_dict(state_dict: Any, *load_args: Any, **load_kwargs: Any) -> Any:
        renamed = with_model_names(model, state_dict, adapter_name)
        if count := len(renamed.keys() - state_dict.keys()):
            ADAPTER.repaired(f"loaded {count} weights of the adapter {adapter_name!r} that peft had named wrongly")
        return load(renamed, *load_args, **load_kwargs)

    with shadowed(model, "load_state_dict", load_state_dict):
        return original(model, peft_model_state_dict, adapter_name, *args, **kwargs)


@ADAPTER.wraps(
    "peft.tuners.tuners_utils", "_get_tuner_state_dict_key_prefixes", new_in="0.21", gone_in="0.22", only_in_range=True
)
def _key_prefixes(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """They come from the modules' names, which have the wrappers in them. A state dict's keys do not."""
    prefixes = original(*args, **kwargs)
    plain = {re.sub(r"_(fsdp|checkpoint)_wrapped_module\.", "", each) for each in prefixes}
    if plain - prefixes:
        ADAPTER.repaired("found the adapter's weights inside wrapped layers, which peft would have left out of a save")
    return prefixes | plain


@ADAPTER.probe
def _is_newer_than_the_last_sound_release() -> bool:
    """The fault came with a change of naming that cannot be tried without FSDP, and old releases do not change."""
    return release_numbers(sys.modules["peft"].__version__)[:2] > (0, 19)
