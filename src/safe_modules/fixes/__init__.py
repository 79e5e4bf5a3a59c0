"""Internal. The catalogue: one file per fault, with its record and its wrappers.

`patch_all()` imports every one of them, so they import torch and our own logic only inside their wrappers.
"""

import importlib

from safe_modules.engine.fix import Fix
from safe_modules.fixes._loss_history import LOSS_HISTORY
from safe_modules.fixes._same_fixes import SAME_FIXES

# The releases in `constraints/`. Any other is labelled "untested", and patched all the same.
TESTED_RELEASES = {
    "accelerate": ("1.7.0", "1.16.0"),
    "datasets": ("4.0.0", "5.2.0"),
    "deepspeed": ("0.17.2", "0.20.3"),
    "peft": ("0.16.0", "0.22.0"),
    "torch": ("2.13.0",),
    "transformers": ("4.55.2", "5.27.1"),
}

# Where two fixes wrap one target, the later one is outermost. The files are named rather than listed from the disk,
# since the package may be in a zip, or frozen into a program.
_FAULTS = {
    "accelerate": """
        data_order deepspeed_clip fsdp2_early_state fsdp2_full_load fsdp_clip_subset fsdp_optimizer_resume
        fsdp_rank_files gather_dict output_cast pickled_autocast sampler_sharded_twice save_numbering
        seedable_rank_seeds short_accumulation torn_save_state dataset_epoch plateau_steps stream_padding
        stream_split_twice
    """,
    "datasets": "shuffle_buffer",
    "deepspeed": """
        config_keys empty_group_schedule nvme_buffers nvme_optimizer_resume nvme_parameter_resume nvme_save_twice
        nvme_skipped_layer nvme_stand_in unfrozen_parameter zero_bucket_swap zero_branches zero_discarded_batch
        zero_frozen_recompute zero_gather_handles zero_linear_dim zero_linear_replacement zero_loaded_weights
        zero_module_only zero_offload_accumulation zero_stale_gradient zero_reused_block zero_world_size torn_tag
    """,
    "peft": """
        checkpointed_switch disable_adapter fsdp_adapter_load tp_lora zero_empty_adapter
    """,
    "torch": """
        autocast_stale_weights clip_mixed_gradients dcp_fresh_optimizer dcp_torn_overwrite ddp_inner_forward
        ddp_static_graph_no_sync ddp_unfrozen_parameter ddp_unused_parameters foreach_mixed_parameters fsdp2_branches
        fsdp2_mixed_dtypes fsdp_clip_shards fsdp_scaler gloo_strided optimizer_before_sharding optimizer_dummy_step
        parallelize_fused_layer parallelize_heads parallelize_norm_gradients parallelize_position_bias
        rowwise_uneven_width sampler_epoch set_optimizer_state torn_file
    """,
    "transformers": """
        ddp_reentrant iterable_position length_grouped_epochs loss_scale predict_order renamed_weights sigterm_save
        torn_checkpoint tp_block_scales tp_gather_gradients tp_head_split tp_lost_bias tp_norm_gradients
        tp_tied_embeddings tp_torchao tp_trained_buffers tp_uneven_width tp_unit_heads uneven_eval_loss zero_empty_save
        changed_global_batch early_stopping resumed_draws
    """,
}

CATALOGUE: tuple[Fix, ...] = tuple(
    importlib.import_module(f"{__name__}.{library}.{fault}").FIX
    for library, faults in _FAULTS.items()
    for fault in faults.split()
)
COMPANIONS = (LOSS_HISTORY, SAME_FIXES)
