from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._tensor_parallel import TRANSFORMERS_4

FIX = Fix(
    id="transformers.tp-trained-buffers",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom='With tp_plan="auto", the optimizer changes constants of the model, such as the decay rates of minimax.',
    cause="The loader makes a trainable parameter of every tensor in the checkpoint, buffers included.",
    remedy="Drop their gradients. They stay parameters, so that saved optimizers still fit.",
    affected="transformers 4.55.2, at least; not 5.27.1",
    relies_on=(Names("torch.nn.modules.module", "Module", "_buffers"),),
    only_where_targets_exist=True,
    no_diff_because="transformers 5 has replaced this code.",
)


@FIX.wraps(
    TRANSFORMERS_4, "shard_and_distribute_module", "model", "param", "empty_param", "parameter_name", gone_in="5"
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
    FIX.repaired("kept the optimizer from changing buffers that the loader had made into parameters")


@FIX.probe
def _is_transformers_4s_loader() -> bool:
    """transformers 5 keeps the function's name, and no longer loads with it."""
    return "distribute_model" in vars(sys.modules[TRANSFORMERS_4])
