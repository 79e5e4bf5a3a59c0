from __future__ import annotations

from collections.abc import Callable
from types import GeneratorType
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire

ID = "torch.clip-mixed-gradients"


def _clip_grad_norm(original: Callable[..., Any], /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    if isinstance(parameters, torch.Tensor):
        return original(parameters, *args, **kwargs)
    listed = list(parameters)
    if any(hasattr(parameter, "device_mesh") for parameter in listed):
        from safe_modules.nn._tp.clipping import clip_groups, groups_that_stock_cannot_mix

        if groups := groups_that_stock_cannot_mix(listed):
            fire(ID, "clipped gradients that are on several meshes, or on none, by their joint norm")
            return clip_groups(groups, *args, **kwargs)
    exhausted = not listed and isinstance(parameters, GeneratorType)  # torch warns of these.
    return original(parameters if exhausted else listed, *args, **kwargs)


FIX = Fix(
    id=ID,
    symptom="clip_grad_norm_ on a tensor-parallel model raises 'got mixed torch.Tensor and DTensor'.",
    cause="It puts all gradients through one operator, which takes no plain tensors beside DTensors, nor two meshes.",
    remedy="Take each mesh's norm apart, combine them, and scale every gradient by the result.",
    affected="torch 2.7.1 to 2.16.0, at least",
    links=("https://github.com/pytorch/pytorch/issues/180346", "https://github.com/pytorch/pytorch/issues/121020"),
    log_lines=("_norm... got mixed torch.Tensor and DTensor", "aten.stack... got mixed torch.Tensor and DTensor"),
    hooks=(
        Hook(
            "torch.nn.utils.clip_grad",
            "clip_grad_norm_",
            _clip_grad_norm,
            parameters=("parameters", "max_norm", "norm_type", "error_if_nonfinite", "foreach"),
        ),
    ),
)
