from __future__ import annotations

import copy
import datetime
import math
import time

import torch
import torch._dynamo  # Each rank would import it anew.
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from safe_modules.fixes._repro import Outcome, Warnings
from safe_modules.fixes._repro.ranks import on_ranks, random_tensor


def _heard(warnings: Warnings) -> str:
    """A warning may come a few seconds late, and on any one rank."""
    group = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=20))
    deadline, is_over = time.monotonic() + 8, torch.zeros(1)
    while not is_over:
        time.sleep(0.1)
        is_over += bool(warnings.text) or time.monotonic() > deadline
        dist.all_reduce(is_over, group=group)
    return warnings.text


def _wait_in_a_ring(device: str) -> tuple[str, str]:
    # Over gloo on any device, since NCCL's time-out would end the process.
    groups = [dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=6)) for _ in range(2)]
    warnings = Warnings()
    try:
        dist.all_reduce(torch.ones(1), group=groups[dist.get_rank()])
    except RuntimeError as error:
        return str(error), warnings.text
    raise AssertionError("an all-reduce has ended that one rank made alone")


def stalled_ranks(device: str) -> Outcome:
    """When two ranks wait for each other, the error or a warning before it says where each of them is."""
    said = "\n".join(text for texts in on_ranks(_wait_in_a_ring, 2, device) for text in texts)
    rows = [line for line in said.splitlines() if "all_reduce of group" in line]
    is_named = [row.split()[:2] for row in rows] == [["rank", "0"], ["rank", "1"]]
    return Outcome(is_named, "the ranks time out" + (", after a warning" if is_named else ", and nothing says where"))


class _Towers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.image, self.audio = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x: Tensor, order: tuple[str, str]) -> Tensor:
        return torch.stack([getattr(self, name)(x) for name in order])


def _run_in_opposite_orders(device: str) -> tuple[float, str]:
    warnings, model = Warnings(), _Towers().to(device)
    whole, mesh = copy.deepcopy(model), init_device_mesh(device, (2,))
    for unit in (model.image, model.audio, model):
        fully_shard(unit, mesh=mesh)
    x, order = random_tensor(2, 4, seed=0, device=device), ("audio", "image") if dist.get_rank() else ("image", "audio")
    with torch.no_grad():
        error = (model(x, order) - whole(x, order)).abs().max().item()
    return error, _heard(warnings)


def unit_order(device: str) -> Outcome:
    """Ranks that run two FSDP2 units in opposite orders get an unsharded model's outputs, or both units are named."""
    errors, said = zip(*on_ranks(_run_in_opposite_orders, 2, device), strict=True)
    is_named = "rank 0 ran image where rank 1 ran audio" in "".join(said)
    return Outcome(max(errors) < 1e-5 or is_named, f"outputs are off by {max(errors):.1e}, named: {is_named}")


def _train(device: str, added_to_batch: float, added_to_bias: float) -> tuple[Tensor, str]:
    torch.manual_seed(0)
    warnings, layers = Warnings(), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device)
    model = DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, 41):
        x = random_tensor(2, 4, seed=2 * step + dist.get_rank(), device=device)
        if (step, dist.get_rank()) == (6, 1):
            x += added_to_batch
            layers.get_parameter("1.bias").data += added_to_bias
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu(), _heard(warnings)


def parted_replicas(device: str) -> Outcome:
    """After one rank has changed a bias, DDP's ranks have equal weights again, or a warning names that bias."""
    (first, second), said = zip(*on_ranks(_train, 2, device, 0, 0.01), strict=True)
    is_named = "Parameters: 1.bias," in "".join(said)
    return Outcome(first.equal(second) or is_named, f"ranks equal: {first.equal(second)}, named: {is_named}")


def non_finite_weights(device: str) -> Outcome:
    """After a NaN in rank 1's sixth batch, the weights are finite, or a warning names that rank and step."""
    weights, said = zip(*on_ranks(_train, 2, device, math.nan, 0), strict=True)
    is_finite, is_named = bool(weights[0].isfinite().all()), "in step 6 on rank 1" in "".join(said)
    return Outcome(is_finite or is_named, f"rank 0's weights are finite: {is_finite}, named: {is_named}")
