from __future__ import annotations

from functools import partial

import torch
import torch._dynamo  # Each rank would import it anew.
import torch.distributed as dist
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from safe_modules.fixes._repro import Outcome
from safe_modules.fixes._repro.ranks import on_ranks


def _collectives_in_the_save(device: str) -> tuple[int, bool]:
    """All ranks make the call here, so that one that Trainer makes on rank 0 alone shows itself without a hang."""
    torch.manual_seed(0)
    layers = nn.ModuleDict({"body": nn.Linear(4, 4), "head": nn.Linear(4, 2)}).to(device)
    weight = layers.get_parameter("head.weight").detach().clone()
    model = get_peft_model(layers, LoraConfig(target_modules=["body"], modules_to_save=["head"]))
    wrap = partial(FullyShardedDataParallel, device_id=weight.device, use_orig_params=True)
    copies = model.get_submodule("base_model.model.head.modules_to_save")
    copies.default = wrap(copies.get_submodule("default"))
    state = wrap(model).state_dict()
    count = dist.group.WORLD._get_sequence_number_for_group  # type: ignore[union-attr]
    before, saved = count(), get_peft_model_state_dict(model, state)
    return count() - before, saved["base_model.model.head.weight"].equal(weight)


def fsdp_modules_to_save(device: str) -> Outcome:
    """Given the whole state, `get_peft_model_state_dict` returns the head's weights and makes no collective."""
    collectives, is_whole = on_ranks(_collectives_in_the_save, 2, device)[0]
    return Outcome(is_whole and not collectives, f"it makes {collectives} collectives; the head is whole: {is_whole}")
