"""A small FSDP job under accelerate, which saves at `STOP` or resumes from there."""

from typing import NamedTuple

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import extract_model_from_parallel
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.utils._pytree import tree_map

from safe_modules.fixes._repro.ranks import random_tensor
from safe_modules.testing import enable_cpu_fsdp

extract_model_from_parallel(nn.Identity())  # Its first call imports DeepSpeed, which each rank would repeat.

STOP, END = 3, 6
WRAPPINGS = ["fsdp1", "fsdp1-flat", "fsdp2"]


class Job(NamedTuple):
    wrapping: str
    optimizer: str = "adamw"
    model: str = "plain"
    state_dict_type: str = "SHARDED_STATE_DICT"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv1d(7, 7, 3, padding=1)
        self.linear = nn.Linear(7, 7)

    def forward(self, x):
        return x + self.linear(self.mix(x.unsqueeze(-1).expand(-1, -1, 3)).mean(-1)).tanh()


class Net(nn.Module):
    """Odd sizes, so that shards are padded, end inside a row, and are empty for the head's bias."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.first, self.second = Block(), Block()
        self.left, self.right, self.head = nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 1)
        if kind == "tied":
            self.right.weight = self.left.weight
        if kind == "frozen":
            self.first.requires_grad_(False)

    def forward(self, x, step):
        x = self.first(x)
        if self.kind != "idle" or step > STOP:
            x = self.second(x)
        return self.head(self.right(self.left(x)))


class Unusual(torch.optim.Optimizer):
    """Keeps plain Python values, a wider dtype than its parameters, and an entry that appears late."""

    def __init__(self, parameters, defaults=None):
        super().__init__(parameters, defaults or {"lr": 0.05, "steps": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state["count"], state["mode"] = state.get("count", 0) + 1, "plain"
                state.setdefault("sum", torch.zeros_like(p, dtype=torch.float64)).add_(p.grad)
                if state["count"] > 1:
                    state.setdefault("late", torch.zeros_like(p, dtype=torch.float64)).add_(p.grad, alpha=0.1)
                p.sub_((state["sum"] + state.get("late", 0)).to(p.dtype), alpha=group["lr"] / group["steps"])


class Factored(torch.optim.Optimizer):
    """Keeps nested state that is not shaped like its parameter, one part sharded and one replicated."""

    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            squares = p.grad.square() if p.dim() > 1 else p.grad.square().unsqueeze(1)
            new = [squares.sum(-1, keepdim=True), squares.redistribute(placements=[Replicate()]).sum(0, keepdim=True)]
            old = self.state[p].get("factors", [0, 0])
            rows, columns = self.state[p]["factors"] = [a + b for a, b in zip(new, old, strict=True)]
            update = p.grad / (1 + rows + columns).reshape(p.shape)
            p.sub_(update.redistribute(placements=p.placements), alpha=self.param_groups[0]["lr"])


def _groups(model):
    named = list(model.named_parameters())
    return [
        {"params": [p for name, p in named if "first" in name], "lr": 0.03, "betas": (0.8, 0.9)},
        {"params": [p for name, p in named if "first" not in name], "weight_decay": 0.2},
    ]


OPTIMIZERS = {
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), lr=0.02),
    "groups": lambda model: torch.optim.AdamW(_groups(model), lr=0.02, amsgrad=True),
    "sgd": lambda model: torch.optim.SGD(model.parameters(), lr=0.02),
    "momentum": lambda model: torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9),
    "nadam": lambda model: torch.optim.NAdam(model.parameters(), lr=0.02),
    "adamax": lambda model: torch.optim.Adamax(model.parameters(), lr=0.02),
    "adagrad": lambda model: torch.optim.Adagrad(model.parameters(), lr=0.02),
    "factored": lambda model: Factored(model.parameters(), {"lr": 0.01}),
    "unusual": lambda model: Unusual(model.parameters()),
    "fewer settings": lambda model: Unusual(model.parameters(), defaults={"lr": 0.05}),
    "first only": lambda model: torch.optim.AdamW(_groups(model)[:1]),
}


def build(device, job):
    if device == "cpu":
        enable_cpu_fsdp()
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2 if job.wrapping == "fsdp2" else 1,
        state_dict_type=job.state_dict_type,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["Block"],
        use_orig_params={"fsdp1": True, "fsdp1-flat": False}.get(job.wrapping),
        activation_checkpointing=job.model == "checkpointed",
    )
    accelerator = Accelerator(fsdp_plugin=plugin)
    torch.manual_seed(0)
    model = Net(job.model)
    if job.wrapping == "fsdp2":
        return accelerator, *accelerator.prepare(model, OPTIMIZERS[job.optimizer](model))
    model = accelerator.prepare(model)
    return accelerator, model, accelerator.prepare(OPTIMIZERS[job.optimizer](model))


def train(device, model, optimizer, steps):
    """The mean loss of each step, on a joint batch that does not depend on the world size."""
    losses = []
    for step in steps:
        x = random_tensor(12, 7, seed=step, device=device).chunk(dist.get_world_size())[dist.get_rank()]
        loss = (model(x, step) - x[:, :1]).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach().clone())
        losses.append(total.item() / dist.get_world_size())
    return losses


def local_state(optimizer):
    """This rank's state and settings as plain data, so that `==` compares bits, dtypes and layouts."""

    def describe(value):
        if not isinstance(value, torch.Tensor):
            return value
        local = value.to_local() if isinstance(value, DTensor) else value
        return str((local.tolist(), local.dtype, local.device.type, getattr(value, "placements", None)))

    state_dict = optimizer.state_dict()
    return tree_map(describe, ({n: s for n, s in state_dict["state"].items() if s}, state_dict["param_groups"]))


def unbroken(device, job, folder):
    accelerator, model, optimizer = build(device, job)
    train(device, model, optimizer, range(STOP))
    accelerator.save_state(folder)
    return local_state(optimizer), train(device, model, optimizer, range(STOP, END))


def resumed(device, job, folder, steps_before_loading=0):
    accelerator, model, optimizer = build(device, job)
    train(device, model, optimizer, range(END, END + steps_before_loading))
    accelerator.load_state(folder)
    return local_state(optimizer), train(device, model, optimizer, range(STOP, END))
