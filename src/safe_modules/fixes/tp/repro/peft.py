import tempfile
from typing import Any

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, parallel
from transformers import AutoModelForCausalLM

from safe_modules.fixes._repro import Outcome
from safe_modules.fixes.tp.repro.torch import compare
from safe_modules.fixes.tp.repro.transformers import accumulated_gradients, by_its_own_plan, save_tiny_model

_ERRORS = "must match the size of tensor|is invalid for input of size"


def _with_lora(model: Any) -> Any:
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False))


def lora_gradients(model: Any, device: str) -> dict[str, Tensor]:
    """From one process's initial weights, which a rank that holds a chunk of an adapter does not draw by itself."""
    twin = _with_lora(AutoModelForCausalLM.from_config(model.config))
    model = _with_lora(model)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            own = parameter.to_local() if isinstance(parameter, DTensor) else parameter
            source = twin.get_parameter(name)
            for dim in (dim for dim in range(2) if own.shape[dim] != source.shape[dim]):
                source = source.chunk(dist.get_world_size(), dim)[dist.get_rank()]
            own.detach().copy_(source.detach())
    return accumulated_gradients(model, device)


def _train(device: str, sharded: bool, folder: str, library: str) -> dict[str, Tensor]:
    if sharded and library == "transformers":
        return lora_gradients(AutoModelForCausalLM.from_pretrained(folder, **by_its_own_plan(2)), device)
    model = AutoModelForCausalLM.from_pretrained(folder).to(device)
    if sharded:
        plan = {"gate_proj": parallel.ColwiseParallel(), "up_proj": parallel.ColwiseParallel()}
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        parallel.parallelize_module(model.model.layers[0].mlp, mesh, plan | {"down_proj": parallel.RowwiseParallel()})
    return lora_gradients(model, device)


def tp_lora(device: str) -> Outcome:
    """LoRA's gradients on an even split equal those of one process, whether transformers or torch shards the model."""
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder, "qwen2")  # Its queries, keys and values have biases.
        for library in ("transformers", "torch"):
            right, figure = compare(_train, device, _ERRORS, folder, library)
            if not right:
                return Outcome(False, f"{figure}, when {library} shards the model")
    return Outcome(True, figure)
