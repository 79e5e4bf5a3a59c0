from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

from safe_modules._runtime import signals
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.deepspeed import ENGINE

FIX = Fix(
    id="deepspeed.zero-world-size",
    kinds=("refuses",),
    added_in="0.2.0",
    symptom="A ZeRO-3 checkpoint that is loaded at another world size dies on a bare size mismatch, or an assertion.",
    cause="Frozen parameters' shards are copied before the world size is checked, and a new rank finds no file.",
    remedy="When such a load fails, name both world sizes and the way to convert the checkpoint.",
    affected="deepspeed 0.17.2 to 0.20.3, at least",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/2898",),
    log_lines=("in load_module_state_dict\nThe size of tensor a",),
    relies_on=(Names(ENGINE, "DeepSpeedEngine", "_get_ckpt_name checkpoint_engine seq_dp_world_size"),),
)


@FIX.wraps(ENGINE, "DeepSpeedEngine._load_zero_checkpoint", "self", "load_dir", "tag")
@FIX.wraps(ENGINE, "DeepSpeedEngine._load_checkpoint", "self", "load_dir", "tag")
def _load(original: Callable[..., Any], engine: Any, /, load_dir: Any, tag: Any, *args: Any, **kwargs: Any) -> Any:
    """Only after a failure, since some releases can load the weights alone at any size."""
    from deepspeed.runtime.zero.utils import ZeRORuntimeException

    try:
        return original(engine, load_dir, tag, *args, **kwargs)
    except (RuntimeError, AssertionError, ZeRORuntimeException) as error:
        saved = _saved_world_size(engine, load_dir, tag)
        if saved in (None, engine.seq_dp_world_size):
            raise
        raise FIX.refusal(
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
