from __future__ import annotations

import glob
import os
import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names, arguments_of
from safe_modules.fixes._shared import RANKS
from safe_modules.fixes.deepspeed import ENGINE, STAGE_3

FIX = Fix(
    id="deepspeed.zero-module-only",
    kinds=("repairs", "warns"),
    added_in="0.2.0",
    changes_results=True,
    symptom="Under ZeRO-3, load_checkpoint(load_module_only=True) silently loads no trainable weight.",
    cause="The weights are in the optimizer's shards, which that option skips.",
    remedy="Read each rank's weights from its shard. If the checkpoint is laid out otherwise, put them together first.",
    affected="deepspeed 0.17.2; not 0.20.3",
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
    no_diff_because="DeepSpeed has repaired it.",
)


@FIX.wraps(ENGINE, "DeepSpeedEngine._load_checkpoint", "self", "load_dir", "tag")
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
    if optimizer.swap_optimizer or engine.load_universal_checkpoint() or not ranks.all_have(FIX.id):
        return path, saved
    if ranks.largest([not glob.glob("*optim_states.pt", root_dir=os.path.dirname(path))])[0]:
        FIX.warn(f"no trainable weight was loaded from {call['load_dir']}: they are in the optimizer's missing shards.")
        return path, saved
    if saved["dp_world_size"] == engine.seq_dp_world_size and _is_laid_out_alike(engine, saved):
        scaling = {name: getattr(optimizer, name) for name in ("loss_scaler", "dynamic_loss_scale", "overflow")}
        engine._load_zero_checkpoint(call["load_dir"], call["tag"], load_optimizer_states=False)
        vars(optimizer).update(scaling)
    else:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        weights = get_fp32_state_dict_from_zero_checkpoint(call["load_dir"], str(call["tag"]))
        engine.load_module_state_dict({"module": weights}, call.get("load_module_strict", True), fetch_z3_params=True)
    FIX.repaired(f"read the weights from the ZeRO-3 shards in {call['load_dir']}, which load_module_only skips")
    return path, saved


def _is_laid_out_alike(engine: Any, saved: dict[str, Any]) -> bool:
    ours, theirs = (
        [list(group.items()) for group in each] for each in (engine._get_zero_param_shapes(), saved["param_shapes"])
    )
    return ours == theirs


@FIX.probe
def _skips_the_shards() -> bool:
    """The release that reads them for this option no longer puts the weights together for any other."""
    import inspect

    load = inspect.unwrap(sys.modules[ENGINE].DeepSpeedEngine._load_checkpoint)
    return "get_fp32_state_dict_from_zero_checkpoint" in load.__code__.co_names
