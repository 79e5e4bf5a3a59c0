"""Tensors that some releases of transformers load wrongly under a tensor-parallel plan."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.tp._sharding import HOOKED, Sharded, transformers_shards

TIED = Fix(
    id="transformers.tp-tied-embeddings",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom=(
        "A model with tied embeddings and tp_plan=\"auto\" raises 'got mixed torch.Tensor and DTensor', or gives each "
        "logit once for every rank."
    ),
    cause="The output layer gets the hooks of a sharded layer, and then the embeddings' unsharded weight.",
    remedy="Leave a tied output layer unsharded.",
    log_lines=("mm.default... got mixed torch.Tensor and DTensor && lm_head( && tp_plan",),
    shared_lines=("mm.default... got mixed torch.Tensor and DTensor", "loss_utils.py\nExpected input batch_size"),
    relies_on=(Names("transformers.modeling_utils", "PreTrainedModel", "_tp_plan"),),
    only_where_targets_exist=True,
)


@TIED.on(transformers_shards(until="4.56").or_(transformers_shards("5.14", until="5.15")))
def _keep_tied_head_whole(sharded: Sharded) -> None:
    head = sharded.model.get_output_embeddings()
    if head not in sharded.styles:
        return
    embeddings = sharded.model.get_input_embeddings()
    # transformers 5 ties them only once they are loaded.
    is_tied = head.weight is embeddings.weight or getattr(sharded.model.config, "tie_word_embeddings", False)
    if is_tied and embeddings not in sharded.styles:
        # The model was built a moment ago, so the style's hooks are the only ones.
        head._forward_pre_hooks.clear()
        head._forward_hooks.clear()
        del head._hf_tp_plan
        for name in (name for name, module in sharded.model.named_modules() if module is head):
            sharded.model._tp_plan.pop(name, None)  # Or a save would gather it.
        TIED.repaired("kept the output layer whole on every rank, as are the embeddings that it is tied to")


BUFFERS = Fix(
    id="transformers.tp-trained-buffers",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom='With tp_plan="auto", the optimizer changes constants of the model, such as the decay rates of minimax.',
    cause="The loader makes a trainable parameter of every tensor in the checkpoint, buffers included.",
    remedy="Drop their gradients. They stay parameters, so that saved optimizers still fit.",
    relies_on=(Names("torch.nn.modules.module", "Module", "_buffers"),),
    only_where_targets_exist=True,
)


@BUFFERS.wraps(
    HOOKED,
    "shard_and_distribute_module",
    "model",
    "param",
    "empty_param",
    "parameter_name",
    gone_in="5",
    only_in_range=True,  # transformers 5 keeps the function, and no longer loads with it.
)
def _load_tensor(
    original: Callable[..., Any],
    /,
    model: Any,
    param: Any,
    empty_param: Any,
    parameter_name: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    owner, _, name = parameter_name.rpartition(".")
    was_buffer = name in model.get_submodule(owner)._buffers
    loaded = original(model, param, empty_param, parameter_name, *args, **kwargs)
    if was_buffer and loaded.requires_grad:
        loaded.register_post_accumulate_grad_hook(_drop_gradient)
    return loaded


def _drop_gradient(parameter: Any) -> None:
    parameter.grad = None
    BUFFERS.repaired("kept the optimizer from changing buffers that the loader had made into parameters")
