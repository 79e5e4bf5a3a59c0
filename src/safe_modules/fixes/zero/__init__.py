"""DeepSpeed's ZeRO: each step applies the mean gradient of its own batches to the model's own weights.

Hazards: ZeRO moves gradients out of `.grad` into flat buffers, and sums those by position. It keeps a master copy of
the weights, which each step writes over the model. Under ZeRO-3 a parameter is an empty tensor until it is gathered.

Each file without an underscore stands alone; `frozen_parameters` and `loading` are the simplest. `branches`, with
`_gradient_order`, is the one that communicates in backward. The `_config_*` files also serve `check-config`. Offload to
disk is in `nvme/`, and crash-safe saves are in `saves/`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Hook, Moment, Names

ENGINE = "deepspeed.runtime.engine"
STAGE_1_AND_2 = "deepspeed.runtime.zero.stage_1_and_2"
STAGE_3 = "deepspeed.runtime.zero.stage3"
BF16 = "deepspeed.runtime.bf16_optimizer"
PARAMETERS = "deepspeed.runtime.zero.partition_parameters"
SWAPPER = "deepspeed.runtime.swap_tensor.partitioned_param_swapper"

PARTITIONS = (
    Names(PARAMETERS, "Init", "ds_id? ds_tensor? ds_numel? nvme_swapper? final_location? status?"),
    Names(
        SWAPPER,
        "AsyncPartitionedParameterSwapper",
        "swap_in synchronize_reads swap_out_and_release remove_partition_and_release_buffers",
    ),
)


def _gathers(listener: Callable[[bool], None], original: Any, block: Any, /, *args: Any, **kwargs: Any) -> Any:
    if block.enabled:
        listener(True)
    return original(block, *args, **kwargs)


def _partitions(listener: Callable[[bool], None], original: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    listener(False)
    return result


zero3_uses_weights = Moment(
    (
        Hook(PARAMETERS, "GatheredParameters.__enter__", _gathers),
        Hook(STAGE_3, "DeepSpeedZeroOptimizer_Stage3.__init__", _partitions),
        Hook(STAGE_3, "DeepSpeedZeroOptimizer_Stage3.step", _partitions),
    ),
    (Names(PARAMETERS, "GatheredParameters", "enabled"),),
)
"""`listener(is_a_gather)`. Otherwise ZeRO-3 has partitioned the weights, or stepped them."""
