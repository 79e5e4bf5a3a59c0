from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import TRAINER

FIX = Fix(
    id="transformers.ddp-reentrant",
    kinds=("repairs",),
    added_in="0.2.0",
    symptom='Trainer with LoRA and reentrant checkpointing raises "Expected to mark a variable ready only once".',
    cause=(
        "Trainer turns find_unused_parameters on for any model that is not a PreTrainedModel. DDP's search cannot see "
        "into a reentrant checkpoint, so it takes the parameters there for unused, and then their gradients arrive."
    ),
    remedy="Leave the search off where a trainable layer is checkpointed in that way, unless the script asked for it.",
    links=(
        "https://github.com/huggingface/peft/issues/301",
        "https://github.com/huggingface/peft/issues/313",
        "https://github.com/huggingface/transformers/issues/23728",
        "https://github.com/huggingface/accelerate/issues/3536",
    ),
    log_lines=("ready only once && transformers/trainer.py && checkpoint.py", "marked as ready twice && lora_"),
    shared_lines=("Expected to mark a variable ready only once", "has been marked as ready twice"),
    relies_on=(
        Names("transformers.modeling_utils", "PreTrainedModel", "_gradient_checkpointing_func?"),
        Names("accelerate.accelerator", "Accelerator", "ddp_handler"),
    ),
)


@FIX.wraps(TRAINER, "Trainer._wrap_model", "self", "model")
def _wrap_model(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Checkpointing has been turned on by now, and accelerate builds the DDP next."""
    model = original(trainer, *args, **kwargs)
    options = trainer.accelerator.ddp_handler
    is_trainers_choice = trainer.args.ddp_find_unused_parameters is None and options and options.find_unused_parameters
    if is_trainers_choice and not options.static_graph and _uses_ddp(trainer) and _hides_parameters(model):
        options.find_unused_parameters = False
        FIX.repaired("left DDP's find_unused_parameters off, since it cannot work with reentrant checkpointing")
    return model


def _uses_ddp(trainer: Any) -> bool:
    return trainer.accelerator.distributed_type.name.startswith("MULTI_")


def _hides_parameters(model: Any) -> bool:
    """Whether a trainable parameter lies in a reentrant checkpoint."""
    checkpointed = {module for module in model.modules() if _is_reentrant(module)}
    # A model carries the same marks as its layers, though its embeddings are outside their checkpoints.
    layers = (module for module in checkpointed if len(checkpointed.intersection(module.modules())) == 1)
    return any(parameter.requires_grad for layer in layers for parameter in layer.parameters())


def _is_reentrant(module: Any) -> bool:
    function = vars(module).get("_gradient_checkpointing_func")
    if not (vars(module).get("gradient_checkpointing") and isinstance(function, functools.partial)):
        return False
    return function.keywords.get("use_reentrant") is not False  # torch's default is the reentrant kind.
