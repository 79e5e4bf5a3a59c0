"""The modules that DeepSpeed's fixes hook into."""

ENGINE = "deepspeed.runtime.engine"
STAGE_1_AND_2 = "deepspeed.runtime.zero.stage_1_and_2"
STAGE_3 = "deepspeed.runtime.zero.stage3"
