"""Internal. The catalogue of faults, in a folder for each subject. docs/architecture.md has the layout.

`patch_all()` imports every file that holds a record, so those import torch and the logic only inside their wrappers.
"""

import importlib

from safe_modules.engine.fix import Fix
from safe_modules.fixes._releases import AFFECTED
from safe_modules.fixes._releases import TESTED_RELEASES as TESTED_RELEASES
from safe_modules.fixes.same_fixes import SAME_FIXES
from safe_modules.fixes.training.loss_history import LOSS_HISTORY
from safe_modules.fixes.watch.following import FOLLOWING

# The files that hold records. They are named rather than listed from the disk, since the package may be in a zip, or
# frozen into a program.
_FILES = {
    "autocast": "prepared_models stale_weights",
    "ddp": "gloo reentrant_checkpointing static_graph unaveraged_gradients unused_parameters",
    "fsdp": """
        adafactor checkpoint_rng clipping flat_optimizer optimizer_before_sharding scaler skipped_layers stale_weights
    """,
    "tp": "fused_layer heads loading lora mixed_tensors partial_gradients position_bias quantized rowwise",
    "zero": """
        branches bucket_swap discarded_batch empty_saves frozen_parameters gathering ignored_settings linear loading
        matrix_optimizers reused_block skipped_layers universal
    """,
    "nvme": "buffers checkpoints partitions",
    "saves": "accelerate_state dcp_overwrite deepspeed_tag modules_to_save sigterm torch_save trainer_checkpoint",
    "resume": "dcp_fresh_optimizer fsdp_optimizer fsdp_weights optimizer_state renamed_weights",
    "data": """
        data_order epochs gathering lightning_epoch resumed_draws sharded_twice shared_shuffle shuffle_buffer
        trainer_position
    """,
    "training": "adapters eval_loss loss_history loss_scale pipeline_scale schedules short_accumulation",
    "watch": "following non_finite parted_replicas stalled_ranks unit_order",
}

# Where two fixes wrap one target, the later in the catalogue is outermost. It goes by id, except that each of these
# comes just after another.
_FOLLOWS = {
    "accelerate.dataset-epoch": "accelerate.seedable-rank-seeds",
    "accelerate.fsdp-rank-files": "accelerate.fsdp2-full-load",
    "deepspeed.torn-tag": "deepspeed.zero-world-size",
    "deepspeed.zero-branches": "deepspeed.zero-bucket-swap",
    "deepspeed.zero-reused-block": "deepspeed.zero-stale-gradient",
    "transformers.changed-global-batch": "transformers.length-grouped-epochs",
    "transformers.early-stopping": "transformers.length-grouped-epochs",
}

_records = {
    record: subject
    for subject, files in _FILES.items()
    for file in files.split()
    for record in vars(importlib.import_module(f"{__name__}.{subject}.{file}")).values()
    if isinstance(record, Fix)
}
COMPANIONS = (LOSS_HISTORY, SAME_FIXES, FOLLOWING)
CATALOGUE = tuple(sorted(_records.keys() - set(COMPANIONS), key=lambda fix: _FOLLOWS.get(fix.id, "") + fix.id))
SUBJECT_OF = {record.id: subject for record, subject in _records.items()}
for _record in CATALOGUE:
    _record.affected = AFFECTED.get(_record.id, "not run yet")

# Faults that we do not patch, because their releases are too old to run, but that `explain` should know.
REPAIRED = (
    Fix(
        id="deepspeed.nvme-partition-size",
        kinds=(),
        added_in="0.1.0",
        symptom='ZeRO-3 with parameters on NVMe dies with "start (0) + length (N) exceeds dimension size (1)".',
        cause="Gradient buffers were sized from the one-element stand-in of a partition on disk.",
        remedy="Upgrade: it is fixed in DeepSpeed 0.6.6. The releases before that do not import on torch 2.",
        affected="deepspeed 0.6.0 to 0.6.5, by upstream's reports; none was run",
        links=(
            "https://github.com/deepspeedai/DeepSpeed/issues/1858",
            "https://github.com/deepspeedai/DeepSpeed/issues/2002",
            "https://github.com/deepspeedai/DeepSpeed/pull/2011",
        ),
        log_lines=("start (...) + length (...) exceeds dimension size (1)",),
    ),
)
