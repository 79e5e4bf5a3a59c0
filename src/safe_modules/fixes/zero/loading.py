"""Loads under ZeRO that silently have no effect, or that fail without naming the cause."""

from __future__ import annotations

import glob
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime import signals
from safe_modules._runtime.events import is_being_traced, no_way_back
from safe_modules._runtime.state import Attachment, Slot
from safe_modules.engine.fix import Fix, Names, arguments_of
from safe_modules.fixes._shared import RANKS
from safe_modules.fixes.zero import BF16, ENGINE, STAGE_1_AND_2, STAGE_3

LOADED = Fix(
    id="deepspeed.zero-loaded-weights",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom="Under ZeRO-1 or ZeRO-2, weights that are loaded after initialize last for one forward, with no error.",
    cause="The optimizer made its master copy at initialize, and each step writes that over the model.",
    remedy="Note what load_state_dict writes, and put it in the master copy at the next step, and in checkpoints.",
    links=(
        "https://github.com/deepspeedai/DeepSpeed/issues/6411",
        "https://github.com/deepspeedai/DeepSpeed/issues/762",
    ),
    relies_on=(
        Names(STAGE_1_AND_2, "DeepSpeedZeroOptimizer", "bit16_groups _hp_mapping?"),
        Names(BF16, "BF16_Optimizer", "bf16_groups"),
        Names(
            "deepspeed.utils.tensor_fragment", "tensor_fragment", "hp_fragment hp_fragment_address lp_fragment_address"
        ),
        Names("torch", "Tensor", "_version"),
    ),
)

_members: Slot[set[int]] = Slot("members")
"""For each optimizer with a master copy: its parameters' ids."""
_loaded: Attachment[dict[int, Any]] = Attachment("loaded")
"""The loads into this rank's part of that copy since the last step, by parameter id."""


@LOADED.wraps(ENGINE, "DeepSpeedEngine.__init__")
def _init(original: Callable[..., None], engine: Any, /, *args: Any, **kwargs: Any) -> None:
    from safe_modules.fixes.zero._master_weights import groups_of

    original(engine, *args, **kwargs)
    if groups := groups_of(engine.optimizer):
        _members.set(engine.optimizer, {id(each) for group in groups for each in group})


@LOADED.wraps("torch.nn.modules.module", "Module.load_state_dict")
def _load_state_dict(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_being_traced() or not (optimizers := _members.items()):
        return original(module, *args, **kwargs)
    from safe_modules.fixes.zero._master_weights import Load

    before = [(p, p._version, each) for p in module.parameters() for each, members in optimizers if id(p) in members]
    try:
        return original(module, *args, **kwargs)
    finally:  # A strict load raises only when it has written what fits.
        for parameter, version, optimizer in before:
            if parameter._version != version and parameter._hp_mapping is not None:
                _loaded.ensure(optimizer, dict)[id(parameter)] = Load.of(parameter)


@LOADED.wraps(ENGINE, "DeepSpeedEngine.load_module_state_dict")
def _load_from_checkpoint(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A checkpoint has master weights of its own."""
    result = original(engine, *args, **kwargs)
    if loaded := _loaded.get(engine.optimizer):
        loaded.clear()
    return result


@LOADED.wraps(ENGINE, "DeepSpeedEngine._take_model_step")
def _take_model_step(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    if loaded := _loaded.get(engine.optimizer):
        from safe_modules.fixes.zero._master_weights import adopt

        with no_way_back():
            if adopt(list(loaded.values())):
                LOADED.repaired("copied the weights that were loaded after initialize to ZeRO's master copy")
        loaded.clear()
    return original(engine, *args, **kwargs)


@LOADED.wraps(BF16, "BF16_Optimizer.state_dict")
@LOADED.wraps(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.state_dict")
def _state_dict(original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    state = original(optimizer, *args, **kwargs)
    if loaded := _loaded.get(optimizer):
        from safe_modules.fixes.zero._master_weights import merged

        state["single_partition_of_fp32_groups"] = merged(optimizer, loaded, state["single_partition_of_fp32_groups"])
    return state


MODULE_ONLY = Fix(
    id="deepspeed.zero-module-only",
    kinds=("repairs", "warns"),
    added_in="0.2.0",
    changes_results=True,
    symptom="Under ZeRO-3, load_checkpoint(load_module_only=True) silently loads no trainable weight.",
    cause="The weights are in the optimizer's shards, which that option skips.",
    remedy="Read each rank's weights from its shard. If the checkpoint is laid out otherwise, put them together first.",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/4944",),
    relies_on=(
        *RANKS,
        Names(ENGINE, "DeepSpeedEngine", "_load_zero_checkpoint _get_zero_param_shapes seq_dp_world_size"),
        Names(
            STAGE_3,
            "DeepSpeedZeroOptimizer_Stage3",
            "swap_optimizer dp_process_group loss_scaler dynamic_loss_scale overflow",
        ),
    ),
    acts_together=True,
)


@MODULE_ONLY.wraps(ENGINE, "DeepSpeedEngine._load_checkpoint", "self", "load_dir", "tag")
def _load_checkpoint(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

    from safe_modules._runtime.ranks import Ranks

    path, saved = original(engine, *args, **kwargs)
    call, optimizer = arguments_of(original, engine, *args, **kwargs), engine.optimizer
    # Without the optimizer's states, stock puts the weights together itself.
    is_skipped = (
        call.get("load_module_only") and call.get("load_optimizer_states", True) and not call.get("custom_load_fn")
    )
    if not (is_skipped and path and isinstance(optimizer, DeepSpeedZeroOptimizer_Stage3)):
        return path, saved
    ranks = Ranks.of(optimizer.dp_process_group)
    if optimizer.swap_optimizer or engine.load_universal_checkpoint() or not ranks.all_have(MODULE_ONLY.id):
        return path, saved
    if ranks.largest([not glob.glob("*optim_states.pt", root_dir=os.path.dirname(path))])[0]:
        MODULE_ONLY.warn(
            f"no trainable weight was loaded from {call['load_dir']}: they are in the optimizer's missing shards."
        )
        return path, saved
    if saved["dp_world_size"] == engine.seq_dp_world_size and _is_laid_out_alike(engine, saved):
        scaling = {name: getattr(optimizer, name) for name in ("loss_scaler", "dynamic_loss_scale", "overflow")}
        engine._load_zero_checkpoint(call["load_dir"], call["tag"], load_optimizer_states=False)
        vars(optimizer).update(scaling)
    else:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        weights = get_fp32_state_dict_from_zero_checkpoint(call["load_dir"], str(call["tag"]))
        engine.load_module_state_dict({"module": weights}, call.get("load_module_strict", True), fetch_z3_params=True)
    MODULE_ONLY.repaired(f"read the weights from the ZeRO-3 shards in {call['load_dir']}, which load_module_only skips")
    return path, saved


def _is_laid_out_alike(engine: Any, saved: dict[str, Any]) -> bool:
    ours, theirs = (
        [list(group.items()) for group in each] for each in (engine._get_zero_param_shapes(), saved["param_shapes"])
    )
    return ours == theirs


@MODULE_ONLY.probe
def _skips_the_shards() -> bool:
    """The release that reads them for this option no longer puts the weights together for any other."""
    import inspect

    load = inspect.unwrap(sys.modules[ENGINE].DeepSpeedEngine._load_checkpoint)
    return "get_fp32_state_dict_from_zero_checkpoint" in load.__code__.co_names


WORLD_SIZE = Fix(
    id="deepspeed.zero-world-size",
    kinds=("refuses",),
    added_in="0.2.0",
    symptom="A ZeRO-3 checkpoint that is loaded at another world size dies on a bare size mismatch, or an assertion.",
    cause="Frozen parameters' shards are copied before the world size is checked, and a new rank finds no file.",
    remedy="When such a load fails, name both world sizes and the way to convert the checkpoint.",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/2898",),
    log_lines=(
        "in load_module_state_dict\nThe size of tensor a",
        "The checkpoint being loaded used a DP world size of",
    ),
    relies_on=(Names(ENGINE, "DeepSpeedEngine", "_get_ckpt_name checkpoint_engine seq_dp_world_size"),),
)


@WORLD_SIZE.wraps(ENGINE, "DeepSpeedEngine._load_zero_checkpoint", "self", "load_dir", "tag")
@WORLD_SIZE.wraps(ENGINE, "DeepSpeedEngine._load_checkpoint", "self", "load_dir", "tag")
def _load(original: Callable[..., Any], engine: Any, /, load_dir: Any, tag: Any, *args: Any, **kwargs: Any) -> Any:
    """Only after a failure, since some releases can load the weights alone at any size."""
    from deepspeed.runtime.zero.utils import ZeRORuntimeException

    try:
        return original(engine, load_dir, tag, *args, **kwargs)
    except (RuntimeError, AssertionError, ZeRORuntimeException) as error:
        saved = _saved_world_size(engine, load_dir, tag)
        if saved in (None, engine.seq_dp_world_size):
            raise
        raise WORLD_SIZE.refusal(
            f"this ZeRO-3 checkpoint was saved at world size {saved}, and cannot be loaded at "
            f"{engine.seq_dp_world_size}. Resume at {saved}, or convert {os.path.join(load_dir, str(tag))} with "
            '`python -m deepspeed.checkpoint.ds_to_universal`, and set "checkpoint": {"load_universal": true}. For the '
            "weights alone, use the zero_to_fp32.py that lies beside it.",
            next(kind for kind in (RuntimeError, AssertionError, ZeRORuntimeException) if isinstance(error, kind)),
        ) from error


def _saved_world_size(engine: Any, folder: Any, tag: Any) -> int | None:
    if engine.zero_optimization_stage() != 3 or engine.load_universal_checkpoint():
        return None
    with signals.ignoring(Exception):  # The load's own error says more than a second one would.
        own = engine._get_ckpt_name(folder, tag)
        first = os.path.join(os.path.dirname(own), re.sub(r"pp_rank_\d+", "pp_rank_0", os.path.basename(own)))
        return engine.checkpoint_engine.load(own if os.path.exists(own) else first, map_location="cpu")["dp_world_size"]
    return None
