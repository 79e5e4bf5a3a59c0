"""Which of the runtime fixes' tests `pytest --diffs` runs, and in which of them a diff differs on purpose."""

from fnmatch import fnmatch
from typing import NamedTuple

import pytest

# Patterns for `Class.test[settings]`, or for `test[settings]` outside a class. `?` stands for a bracket or a space.
SCENARIOS = {
    "accelerate.dataset-epoch": "*.test_a_dataset_is_told* *.test_a_script_that_tells* *.test_and_gets_no_further*",
    "accelerate.deepspeed-clip": "TestZeroSettings.test_a_clip*",
    "accelerate.fsdp-clip-subset": """
        *.test_accelerate_clips_a_subset* *.test_accelerate_clips_all* *one_rank_read_a_norm*inf?
        *lie_on_one_rank*outside*
    """,
    "accelerate.fsdp-optimizer-resume": """
        *.test_state_and_losses*fsdp1* *.test_trainer?1? *.test_drop_in_rollback*fsdp1* *.test_full_state_dict_is_left*
    """,
    "accelerate.fsdp-rank-files": "*.test_full_state_dict?*fsdp1?",
    "accelerate.fsdp2-checkpoint-rng": "TestCheckpointedDropout.*",
    "accelerate.fsdp2-early-state": "*.test_state_from_before_prepare* *.test_adagrad_resumes* *steps_local_shards*",
    "accelerate.gather-dict": "*.test_gathering_dicts*",
    "accelerate.pickled-autocast": "TestAutocast.test_a_pickled* *.test_other_copies_are_as_before*",
    "accelerate.plateau-steps": "*.test_a_plateau_schedule* *.test_other_schedules_step*",
    "accelerate.sampler-sharded-twice": "*.test_no_warning_for_full_windows*",
    "accelerate.save-numbering": "*.test_a_full_disk*numbered* test_load_state_passes_over*",
    "accelerate.short-accumulation": "*.test_no_warning_for_full_windows*",
    "accelerate.stream-padding": "*.test_a_streams_padding* *.test_several_workers_padding* *several_rows_for_each*",
    "accelerate.stream-split-twice": "*.test_a_stream_that_is_divided*",
    "deepspeed.nvme-buffers": "TestZeroNvme.*buffers*",
    "deepspeed.nvme-optimizer-resume": "TestZeroNvme.test_resume* *.test_a_missing_swap_file*",
    "deepspeed.nvme-parameter-resume": "TestZeroNvme.test_resume_from*",
    "deepspeed.nvme-save-twice": "*.test_the_founding_config*",
    "deepspeed.nvme-skipped-layer": "*.test_the_founding_config*",
    "deepspeed.nvme-stand-in": "*.test_frozen_weights_reach* *.test_stand_ins* *.test_setting_and_freezing*",
    "deepspeed.unfrozen-parameter": "*.test_an_unfrozen_parameter* *.test_other_thawing*",
    "deepspeed.zero-linear-replacement": """
        TestZeroLinear.test_every_mix*patched? TestZeroLinear.test_healthy* *.test_views_of_zero_parameters*
    """,
    "deepspeed.zero-world-size": "*.test_another_world_size* *.test_the_same_world_size*",
    "peft.fsdp-adapter-load": "*.test_lora_with_dropout_under_fsdp1",
    "torch.autocast-stale-weights": "TestAutocast.test_a_region* *.test_nor_is_a_step_on_an_input*",
    "torch.clip-mixed-gradients": "*.test_parallelize_module* *.test_with_fsdp2* *.test_experts_are_clipped*",
    "torch.ddp-static-graph-no-sync": "*.test_a_static_graph*",
    "torch.fsdp2-mixed-dtypes": "*.test_a_layer_that_only_the_last* *.test_fsdp2_runs_that_were_right*",
    "torch.optimizer-dummy-step": "TestResumeOptimizer.*first?step* *.test_a_healthy_resume_is_unchanged",
    "torch.rowwise-uneven-width": "*.test_parallelize_module* TestTensorParallelModels.test_healthy_run*",
    "transformers.changed-global-batch": "*.test_another_global_batch*patched? *.test_the_same_global_batch*",
    "transformers.ddp-reentrant": "*.test_lora_under_reentrant* *search*stays_on*",
    "transformers.early-stopping": "TestSchedules.test_early_stopping*",
    "transformers.iterable-position": "*.test_trainer_on_a_dataset_with_no_length*",
    "transformers.length-grouped-epochs": "*.test_length_grouping* *.test_ranks_that_agree_keep_their_order*",
    "transformers.predict-order": "*.test_a_grouped_evaluation* *.test_predictions_keep*",
    "transformers.sigterm-save": "test_a_signal_to_one_rank*",
    "transformers.tp-block-scales": "*.test_exactly_the_fp8_layouts* *.test_the_refusal_of_fp8*",
    "transformers.tp-norm-gradients": "*.test_gradient_checkpointing* *watches_a_norm* *sums_norm_gradients*",
    "transformers.tp-unit-heads": "*.test_unit_styles*",
    "transformers.zero-empty-save": "TestZeroSaves.*model? *.test_a_rank_whose_save_function*",
}


class Difference(NamedTuple):
    fix_id: str
    tests: str
    words: str
    """With which the diff's message says so."""


DIFFERENCES = [
    Difference("accelerate.dataset-epoch", "*script_that_tells_it* *gets_no_further_calls*", "the script tells itself"),
    # These two hang until the time limit, so `SCENARIOS` leaves them out.
    Difference("accelerate.fsdp-clip-subset", "*read_a_norm*1000000000* *lie_on_one_rank*only?if*", "does not guess"),
    Difference("accelerate.fsdp-optimizer-resume", "*.test_state_and_losses*fsdp1*unusual*", "casts it"),
    Difference("accelerate.fsdp-optimizer-resume", "*.test_state_and_losses*fsdp1-adagrad*", "for empty shards"),
    Difference(
        "accelerate.stream-padding",
        "*.test_a_streams_padding*3-1-* *.test_several_workers_padding*5-1*",
        "leaves loaders with workers alone",
    ),
    Difference("accelerate.stream-padding", "*.test_several_rows_for_each_example*", "several rows for each sample"),
    Difference("deepspeed.nvme-buffers", "*.test_small_buffers* *.test_too_few_buffers*", "does not look ahead"),
    Difference("deepspeed.nvme-optimizer-resume", "*.test_a_missing_swap_file*", "only on the rank that lacks it"),
    Difference("deepspeed.unfrozen-parameter", "*.test_other_thawing*owned*", "that another optimizer trains"),
    Difference("deepspeed.zero-linear-replacement", "TestZeroLinear.test_healthy*", "a layer that casts its weight"),
    Difference("torch.autocast-stale-weights", "*.test_nor_is_a_step_on_an_input*", "a step on an input alone"),
    Difference("transformers.changed-global-batch", "*.test_another_global_batch*", "does not work out the settings"),
    Difference(
        "transformers.length-grouped-epochs",
        "*.test_ranks_that_agree_keep_their_order* *.test_length_grouping_reads_no_shuffle*",
        "it gives another order",
    ),
    Difference("transformers.tp-block-scales", "*.test_the_refusal_of_fp8*", "does not list the rank counts"),
    Difference("transformers.tp-unit-heads", "*.test_unit_styles*-kv]", "the key and value projections alone"),
    Difference("transformers.zero-empty-save", "*.test_a_script_with_copies*model?", "means to replace the empty file"),
]


def fits(item, patterns):
    name = f"{item.cls.__name__}.{item.name}" if item.cls else item.name
    return any(fnmatch(name, pattern) for pattern in patterns.split())


def choose(items, everything):
    """`everything` adds the scenarios of all other fixes, which the diffs must not disturb either."""
    own = " ".join(SCENARIOS.values())
    for item in items:
        for difference in (each for each in DIFFERENCES if fits(item, each.tests)):
            item.add_marker(pytest.mark.xfail(strict=True, reason=f"{difference.fix_id}: {difference.words}"))
        is_scenario = item.function.__module__.startswith("scenarios.") and can_use_a_launcher(item)
        if fits(item, own) or item.get_closest_marker("on_diffs") or (everything and is_scenario):
            yield item


def can_use_a_launcher(item):
    """Not a test that changes this process or listens to it, since the launcher was started before."""
    return not {"monkeypatch", "capfd", "capfdbinary"} & set(item.fixturenames)
