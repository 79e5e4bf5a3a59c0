"""An optimizer's state survives `get_optimizer_state_dict` and `set_optimizer_state_dict`, idle parameters and all."""

import torch
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from safe_modules.repro import Outcome, fault_if_raises
from safe_modules.repro._dcp import END, Job, build, take_step, train
from safe_modules.repro._ranks import on_ranks


def _train_with_two_optimizers(device: str, job: Job) -> Tensor:
    model, optimizer = build(device, job)
    for step in range(END):
        if step == job.stop:
            model[1].requires_grad_(job.second_layer != "frozen")
            state = get_optimizer_state_dict(model, optimizer)
            optimizer = job.optimizer(model.parameters())
            set_optimizer_state_dict(model, optimizer, state)
            model[1].requires_grad_()
        take_step(device, job, model, optimizer, step)
    return torch.cat([parameter.full_tensor().detach().flatten() for parameter in model.parameters()]).cpu()


def _gap(job: Job, device: str) -> float:
    unbroken, restored = (on_ranks(function, 2, device, job)[0] for function in (train, _train_with_two_optimizers))
    return float((restored - unbroken).abs().max())


@fault_if_raises("Missing optimizer state for parameter")
def check(device: str) -> Outcome:
    frozen, idle = (_gap(Job(second_layer=kind), device) for kind in ("frozen", "idle"))
    return Outcome(frozen == idle == 0, f"weights are off by {frozen:.2g} with a frozen layer, {idle:.2g} with an idle")
