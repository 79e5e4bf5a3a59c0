from __future__ import annotations

import functools
import inspect
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch._dynamo  # Each rank would import these two anew.
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict
from accelerate import Accelerator, FullyShardedDataParallelPlugin, utils
from accelerate.utils import load_fsdp_model, save_fsdp_model
from torch import nn

from safe_modules.fixes._repro import Outcome, fault_if_raises, stands_on
from safe_modules.fixes._repro.ranks import on_ranks, random_tensor, whole
from safe_modules.fixes.fsdp.repro.torch import FSDP2
from safe_modules.testing import enable_cpu_fsdp

utils.extract_model_from_parallel(nn.Identity())  # Its first call imports DeepSpeed, which each rank would repeat.

STOP, END = 10, 14


class Job(NamedTuple):
    version: int
    state_dict_type: str = "SHARDED_STATE_DICT"
    use_dcp: bool = True
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW


def _train(device: str, job: Job, folder: str, resume: bool) -> list[float]:
    if device == "cpu":
        enable_cpu_fsdp()
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=job.version,
        state_dict_type=job.state_dict_type,
        auto_wrap_policy="size_based_wrap",
        min_num_params=100,
        use_orig_params=True if job.version == 1 else None,
    )
    accelerator = Accelerator(fsdp_plugin=plugin)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 15), nn.Tanh(), nn.Linear(15, 3))
    model, optimizer = accelerator.prepare(model, job.optimizer(model.parameters(), lr=0.02))
    if resume and job.use_dcp:
        accelerator.load_state(folder)
    elif resume:
        utils.load_fsdp_model(plugin, accelerator, model, folder, use_dcp=False)
        utils.load_fsdp_optimizer(plugin, accelerator, optimizer, model, folder, use_dcp=False)
    losses = []
    for step in range(STOP if resume else 0, END):
        if step == STOP and not resume and job.use_dcp:
            accelerator.save_state(folder)
        elif step == STOP and not resume:
            utils.save_fsdp_model(plugin, accelerator, model, folder, use_dcp=False)
            utils.save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder, use_dcp=False)
        x = random_tensor(32, 12, seed=2 * step + dist.get_rank(), device=device)
        loss = (model(x) - x[:, :3]).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses[STOP - END :]


def loss_gap(job: Job, device: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        unbroken = on_ranks(_train, 2, device, job, folder, False)[0]
        resumed = on_ranks(_train, 2, device, job, folder, True)[0]
    return max(abs(a - b) for a, b in zip(unbroken, resumed, strict=True))


def fsdp_optimizer_resume(device: str) -> Outcome:
    """Fresh processes that load a sharded checkpoint repeat the losses of a run that never stopped."""
    first, second = (loss_gap(Job(version), device) for version in (1, 2))
    figure = f"loss after resuming is off by {first:.2g} with FSDP1, {second:.2g} with FSDP2"
    return Outcome(first == second == 0, figure)


ADAGRAD = functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.1)


def _sums(device: str) -> torch.Tensor:
    torch.manual_seed(0)
    model = torch.nn.Linear(5, 7).to(device)
    optimizer = ADAGRAD(model.parameters())
    if dist.get_world_size() > 1:
        if device == "cpu":
            enable_cpu_fsdp()
        accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
        model, optimizer = accelerator.prepare(model, optimizer)
    for step in range(2):
        model(random_tensor(3, 5, seed=step, device=device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([whole(state["sum"]).flatten() for state in optimizer.state_dict()["state"].values()])


@stands_on(FSDP2)
@fault_if_raises("KeyError")
def fsdp2_early_state(device: str) -> Outcome:
    """After two steps under FSDP2, Adagrad's state dict has the sums of one process."""
    expected, got = (on_ranks(_sums, ranks, device)[0] for ranks in (1, 2))
    gap = float((got - expected).abs().max())
    return Outcome(gap < 1e-6, f"the sums differ from one process's by {gap:.1e}")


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
def fsdp2_full_load(device: str) -> Outcome:
    """Every rank of FSDP2 gets its weights from a `FULL_STATE_DICT` checkpoint."""
    weight = random_tensor(4, 4, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        torch.save({"weight": weight}, f"{folder}/pytorch_model_fsdp.bin")
        right = sum(loaded == weight.tolist() for loaded in on_ranks(_load, 2, device, folder))
    return Outcome(right == 2, f"{right} of 2 ranks hold the saved weights")


@fault_if_raises("Weights only load failed")
def fsdp_rank_files(device: str) -> Outcome:
    """FSDP1 resumes exactly from the per-rank files that `use_dcp=False` writes."""
    if "use_dcp" not in inspect.signature(save_fsdp_model).parameters:
        return Outcome(True, "this accelerate has no use_dcp")
    gap = loss_gap(Job(1, use_dcp=False), device)
    return Outcome(gap == 0, f"loss after resuming is off by {gap:.2g}")
