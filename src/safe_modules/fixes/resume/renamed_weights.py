from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from safe_modules._runtime.state import shadowed
from safe_modules.engine.fix import Fix, Names

FIX = Fix(
    id="transformers.renamed-weights",
    kinds=("repairs", "refuses"),
    added_in="0.1.0",
    changes_results=True,
    symptom=(
        'Trainer logs "There were missing keys in the checkpoint model loaded" and resumes, or loads its best model, '
        "without the experts of an MoE or most of a vision model."
    ),
    cause="It saves weights in the hub's layout, and reads them back with a non-strict load_state_dict.",
    remedy="Pass the weights through transformers' own conversion mapping, and raise if some still find no place.",
    links=(
        "https://github.com/huggingface/transformers/issues/48805",
        "https://github.com/huggingface/transformers/issues/43701",
    ),
    log_lines=("There were missing keys in the checkpoint model loaded: ['...', ' && There were unexpected keys",),
    shared_lines=(
        "There were missing keys in the checkpoint model loaded: ['...', ' && !missing keys...'lm_head.weight'].",
    ),
    relies_on=(
        Names("transformers.trainer", "Trainer", "_issue_warnings_after_load"),
        Names("torch.nn.modules.module", "", "_IncompatibleKeys"),
        Names("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
        Names(
            "transformers.modeling_utils",
            "PreTrainedModel",
            "_keys_to_ignore_on_save _keys_to_ignore_on_load_unexpected",
        ),
        Names(
            "transformers.modeling_utils",
            "PreTrainedModel",
            "_get_key_renaming_mapping _checkpoint_conversion_mapping",
            gone_in="5",
        ),
        Names(
            "transformers.core_model_loading",
            "",
            "WeightRenaming WeightConverter dot_natural_key rename_source_key",
            new_in="5",
        ),
        Names(
            "transformers.core_model_loading", "convert_and_load_state_dict_in_model", "_weight_conversions", new_in="5"
        ),
        Names("transformers.core_model_loading", "WeightConverter", "add_tensor convert rename_source_key", new_in="5"),
        Names("transformers.conversion_mapping", "", "get_model_conversion_mapping", new_in="5"),
    ),
)


@contextlib.contextmanager
def _translating(trainer: Any, model: Any, folder: str) -> Iterator[None]:
    # These three save and load in ways of their own, under the names that are in memory.
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or hasattr(model, "peft_config"):
        yield
        return
    from safe_modules.fixes.resume._hub_names import WeightLoader

    loader, issue_warnings = WeightLoader(model, folder), trainer._issue_warnings_after_load

    def warn_of_what_is_left(result: Any, *others: Any, **options: Any) -> None:
        issue_warnings(loader.result() if loader.translates else result, *others, **options)

    with (
        shadowed(model, "load_state_dict", loader.load_state_dict),
        shadowed(trainer, "_issue_warnings_after_load", warn_of_what_is_left),
    ):
        yield
    loader.check()
    if loader.translates:
        FIX.repaired(f"restored the weights that {folder} holds under other names than the model's")


@FIX.wraps("transformers.trainer", "Trainer._load_from_checkpoint", "self", "resume_from_checkpoint", "model")
def _load_from_checkpoint(
    original: Callable[..., Any],
    /,
    self: Any,
    resume_from_checkpoint: str,
    model: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    with _translating(self, self.model if model is None else model, resume_from_checkpoint):
        return original(self, resume_from_checkpoint, model, *args, **kwargs)


@FIX.wraps("transformers.trainer", "Trainer._load_best_model", "self")
def _load_best_model(original: Callable[..., Any], /, self: Any, *args: Any, **kwargs: Any) -> Any:
    with _translating(self, self.model, self.state.best_model_checkpoint):
        return original(self, *args, **kwargs)
