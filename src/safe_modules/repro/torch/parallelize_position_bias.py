"""T5, with its attention's projections sharded, has the logits and gradients of one process."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel
from transformers import T5Config, T5ForConditionalGeneration

from safe_modules.repro import Outcome
from safe_modules.repro._tp import TOKENS, compare, gradients


def run(
    device: str, sharded: bool, by_hand: Callable[[Any, Any], None] | None = None, heads: int = 4
) -> dict[str, Tensor]:
    """`by_hand(attention, mesh)` is what the script does to each attention after sharding it."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "d_model": 12, "d_kv": 6, "d_ff": 10, "num_layers": 2, "num_heads": heads}
    model = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0)).to(device).eval()
    if sharded:
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for attention in [module for module in model.modules() if hasattr(module, "compute_bias")]:
            plan = {"[qkv]": parallel.ColwiseParallel(), "o": parallel.RowwiseParallel()}
            parallel.parallelize_module(attention, mesh, plan)
            if by_hand is not None:
                by_hand(attention, mesh)
    for batch in TOKENS.to(device):
        (output := model(batch, labels=batch)).loss.backward()
    generated = model.generate(
        batch, max_new_tokens=3, min_new_tokens=3, output_logits=True, return_dict_in_generate=True
    )
    return {
        "logits": output.logits.detach().cpu(),
        "generation": torch.stack(generated.logits).cpu(),
        **gradients(model),
    }


def check(device: str) -> Outcome:
    # "The size of tensor a must match", or in transformers 4 "is invalid for input of size".
    return compare(run, device, " size")
