"""The modules that DeepSpeed's fixes hook into, and the names that their shared logic relies on."""

from safe_modules.engine.fix import Names

ENGINE = "deepspeed.runtime.engine"
STAGE_1_AND_2 = "deepspeed.runtime.zero.stage_1_and_2"
STAGE_3 = "deepspeed.runtime.zero.stage3"
BF16 = "deepspeed.runtime.bf16_optimizer"
PARAMETERS = "deepspeed.runtime.zero.partition_parameters"
SWAPPER = "deepspeed.runtime.swap_tensor.partitioned_param_swapper"

PARTITIONS = (
    Names(PARAMETERS, "Init", "ds_id ds_tensor ds_numel nvme_swapper final_location status"),
    Names(
        SWAPPER,
        "AsyncPartitionedParameterSwapper",
        "swap_in synchronize_reads swap_out_and_release remove_partition_and_release_buffers",
    ),
)
