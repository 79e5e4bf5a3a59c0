"""Which of the runtime fixes' tests `pytest --diffs` runs, and in which of them a diff differs on purpose."""

from fnmatch import fnmatch
from typing import NamedTuple

import pytest

# Patterns for `Class.test[settings]`, or for `test[settings]` outside a class. `?` stands for a bracket or a space.
SCENARIOS = {
    "accelerate.deepspeed-clip": "TestZeroSettings.test_a_clip*",
    "accelerate.fsdp-optimizer-resume": """
        *.test_state_and_losses*fsdp1* *.test_trainer?1? *.test_drop_in_rollback*fsdp1* *.test_full_state_dict_is_left*
    """,
    "accelerate.fsdp2-checkpoint-rng": "TestCheckpointedDropout.*",
    "accelerate.fsdp2-early-state": "*.test_state_from_before_prepare* *.test_adagrad_resumes* *steps_local_shards*",
    "accelerate.gather-dict": "*.test_gathering_dicts* *.test_dicts_whose_keys_differ*",
    "accelerate.pickled-autocast": "TestAutocast.test_a_pickled* *.test_other_copies_are_as_before*",
    "accelerate.plateau-steps": "*.test_a_plateau_schedule* *a_patience_that_allows* *other_schedules_step*",
    "accelerate.sampler-sharded-twice": "*.test_no_warning_for_full_windows*",
    "accelerate.save-numbering": "*.test_a_full_disk*numbered* test_load_state_passes_over*",
    "accelerate.stream-padding": "*.test_a_streams_padding* *.test_several_workers_padding* *several_rows_for_each*",
    "accelerate.stream-split-twice": "*.test_a_stream_that_is_divided*",
    "deepspeed.nvme-buffers": "TestZeroNvme.*buffers*",
    "deepspeed.nvme-optimizer-resume": "TestZeroNvme.test_resume* *.test_a_missing_swap_file*",
    "deepspeed.nvme-parameter-resume": "TestZeroNvme.test_resume_from*",
    "deepspeed.nvme-save-twice": "*.test_the_founding_config*",
    "deepspeed.nvme-skipped-layer": "*.test_the_founding_config*",
    "deepspeed.nvme-stand-in": "*.test_frozen_weights_reach* *.test_stand_ins* *.test_setting_and_freezing*",
    "deepspeed.unfrozen-parameter": "*.test_an_unfrozen_parameter* *.test_other_thawing*",
    "deepspeed.zero-world-size": "*.test_another_world_size* *.test_the_same_world_size*",
    "peft.fsdp-adapter-load": "*.test_lora_with_dropout_under_fsdp1",
    "torch.clip-mixed-gradients": "*.test_parallelize_module* *.test_with_fsdp2* *.test_experts_are_clipped*",
    "torch.ddp-static-graph-no-sync": "*.test_a_static_graph*",
    "torch.rowwise-uneven-width": "*.test_parallelize_module* TestTensorParallelModels.test_healthy_run*",
    "transformers.changed-global-batch": "*.test_another_global_batch*patched? *.test_the_same_global_batch*",
    "transformers.ddp-reentrant": "*.test_lora_under_reentrant* *search*stays_on*",
    "transformers.iterable-position": "*.test_trainer_on_a_dataset_with_no_length*",
    "transformers.predict-order": "*.test_a_grouped_evaluation* *.test_predictions_keep*",
    "transformers.tp-block-scales": "*.test_exactly_the_fp8_layouts* *.test_the_refusal_of_fp8*",
    "transformers.tp-norm-gradients": "*.test_gradient_checkpointing* *watches_a_norm* *sums_norm_gradients*",
    "transformers.tp-unit-heads": "*.test_unit_styles*",
}


class Difference(NamedTuple):
    fix_id: str
    tests: str
    words: str
    """With which the diff's message says so."""


DIFFERENCES = [
    Difference("accelerate.fsdp-optimizer-resume", "*.test_state_and_losses*fsdp1*unusual*", "casts it"),
    Difference("accelerate.fsdp-optimizer-resume", "*.test_state_and_losses*fsdp1-adagrad*", "for empty shards"),
    Difference(
        "accelerate.stream-padding",
        "*.test_a_streams_padding*3-1-* *.test_several_workers_padding*5-1*",
        "leaves loaders with workers alone",
    ),
    Difference("deepspeed.nvme-buffers", "*.test_small_buffers* *.test_too_few_buffers*", "does not look ahead"),
    Difference("deepspeed.nvme-optimizer-resume", "*.test_a_missing_swap_file*", "only on the rank that lacks it"),
    Difference("deepspeed.unfrozen-parameter", "*.test_other_thawing*owned*", "given to the engine's and to another"),
    Difference("transformers.changed-global-batch", "*.test_another_global_batch*", "does not work out the settings"),
    Difference("transformers.tp-block-scales", "*.test_the_refusal_of_fp8*", "does not list the rank counts"),
    Difference("transformers.tp-unit-heads", "*.test_unit_styles*-kv]", "the key and value projections alone"),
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
