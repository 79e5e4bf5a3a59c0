"""Every rank of FSDP2 gets its weights from a `FULL_STATE_DICT` checkpoint."""

import tempfile

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import load_fsdp_model
from torch import nn

from safe_modules.repro import Outcome, fault_if_raises
from safe_modules.repro._ranks import on_ranks, random_tensor
from safe_modules.testing import enable_cpu_fsdp


def _load(device: str, folder: str) -> list[float]:
    if device == "cpu":
        enable_cpu_fsdp()
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="FULL_STATE_DICT")
    accelerator = Accelerator(fsdp_plugin=plugin)
    model = nn.Linear(4, 4, bias=False)
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    if load_fsdp_model(plugin, accelerator, model, folder) is None:
        raise RuntimeError("returned without loading")  # Its peer is waiting in a broadcast.
    return model.weight.full_tensor().tolist()


@fault_if_raises("returned without loading")
def check(device: str) -> Outcome:
    weight = random_tensor(4, 4, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        torch.save({"weight": weight}, f"{folder}/pytorch_model_fsdp.bin")
        right = sum(loaded == weight.tolist() for loaded in on_ranks(_load, 2, device, folder))
    return Outcome(right == 2, f"{right} of 2 ranks hold the saved weights")
