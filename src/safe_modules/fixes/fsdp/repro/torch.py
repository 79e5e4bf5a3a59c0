from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch._dynamo  # Each rank would import it anew.
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard

from safe_modules.fixes._repro import Ground, Outcome, Warnings, fault_if_raises, stands_on
from safe_modules.fixes._repro.branching import Towers
from safe_modules.fixes._repro.ranks import on_ranks, random_tensor, whole


def two_layers(device: str) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(device)


def shard(model: nn.Module, **options: Any) -> Any:
    """Leaves the model whole where there is one process."""
    if dist.get_world_size() == 1:
        return model
    return FullyShardedDataParallel(model, device_id=next(model.parameters()).device, **options)


def loss_of(model: nn.Module, step: int, device: str) -> Tensor:
    x = random_tensor(12, 8, seed=step, device=device).chunk(dist.get_world_size())[dist.get_rank()]
    return (model(x) - x).square().mean()


def outputs_of(model: nn.Module, device: str) -> Tensor:
    """They stand for the weights, which no rank has whole."""
    with torch.no_grad():
        return model(torch.eye(8, device=device)).float().cpu()


class Job(NamedTuple):
    routes: Sequence[Sequence[str]]
    """For each micro-batch and rank, the letters of the towers to run."""
    accumulation: int = 1
    bf16: bool = False
    units: tuple[str, ...] = ()
    """The modules that are sharded apart from the root."""
    replicas: int = 1
    scatters_each_batch: bool = False
    """It accumulates with `set_requires_all_reduce(False)`."""


def shard_towers(device: str, job: Job) -> Any:
    model = Towers().to(device)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    if job.replicas > 1:
        mesh = init_device_mesh(device, (job.replicas, mesh.size() // job.replicas), mesh_dim_names=("copy", "shard"))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if job.bf16 else MixedPrecisionPolicy()
    for name in (*job.units, ""):
        fully_shard(model.get_submodule(name), mesh=mesh, mp_policy=policy)
    return model


def train(device: str, job: Job, sharded: bool) -> Tensor:
    """How far each weight moves."""
    model: Any = shard_towers(device, job) if sharded else Towers().to(device)
    before = torch.cat([whole(each).flatten() for each in model.parameters()])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)  # So that zeros differ from None.
    for batch, routes in enumerate(job.routes):
        is_last = (batch + 1) % job.accumulation == 0
        if sharded:
            (model.set_requires_all_reduce if job.scatters_each_batch else model.set_requires_gradient_sync)(is_last)
        shares = [dist.get_rank()] if sharded else range(len(routes))
        torch.stack([model(batch, share, routes[share]) for share in shares]).mean().backward()
        if is_last:
            optimizer.step()
            optimizer.zero_grad()
    return torch.cat([whole(each).flatten() for each in model.parameters()]) - before


def compare(device: str, job: Job) -> Outcome:
    expected = on_ranks(train, 1, device, job, False)[0]
    error = float((on_ranks(train, len(job.routes[0]), device, job, True)[0] - expected).norm() / expected.norm())
    return Outcome(error < (2e-2 if job.bf16 else 1e-5), f"updates differ from one process by {error:.1e}")


FSDP2 = Ground("FSDP2", lambda device: compare(device, Job([("abc", "abc")] * 2)), ("torch.gloo-reduce-scatter-op",))


@stands_on(FSDP2)
def fsdp2_branches(device: str) -> Outcome:
    """FSDP2 equals one process when ranks run different layers of one unit, and one that none runs stays as it is."""
    return compare(device, Job([("a", "a"), ("a", "b"), ("b", "b"), ("b", "a")]))


@stands_on(FSDP2)
@fault_if_raises("expects uniform gradient dtype")
def fsdp2_mixed_dtypes(device: str) -> Outcome:
    """With bf16 weights and float32 reduction, a layer that only a step's last micro-batch uses is trained."""
    return compare(device, Job([("a", "a"), ("ab", "ab")] * 2, accumulation=2, bf16=True))


def _norm(device: str) -> tuple[float, bool]:
    model, warnings = shard(two_layers(device)), Warnings()
    loss_of(model, 0, device).backward()
    return float(nn.utils.clip_grad_norm_(model.parameters(), 0.1)), "clip_grad_norm_" in warnings.text


def fsdp_clip_shards(device: str) -> Outcome:
    """Under FSDP1, torch's `clip_grad_norm_` takes the whole norm, or a warning names the method that does."""
    (expected, _), (got, is_told) = (on_ranks(_norm, world_size, device)[0] for world_size in (1, 2))
    figure = f"the norm is {got:.3f}, and in one process {expected:.3f}; warned: {is_told}"
    return Outcome(math.isclose(got, expected, rel_tol=1e-5) or is_told, figure)


def overflowing(device: str, at_step: int) -> torch.nn.Module:
    """Only its first layer's gradient overflows, and only at that step."""
    model, steps = two_layers(device), iter(range(1000))

    def overflow(module: object, inputs: object, output: Tensor) -> None:
        if output.requires_grad and next(steps) == at_step:
            output.register_hook(lambda gradient: gradient * torch.inf)

    model[0].register_forward_hook(overflow)
    return model


def _train_with_a_scaler(device: str) -> tuple[float, Tensor]:
    model, scaler = shard(overflowing(device, at_step=1)), torch.amp.GradScaler(device, init_scale=1024)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(4):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step, device)).backward()
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale(), outputs_of(model, device)


def fsdp_scaler(device: str) -> Outcome:
    """Under FSDP1, an overflow in one shard makes a plain `GradScaler` skip the step on all ranks."""
    ((scale, expected),), ((first, got), (second, _)) = (
        on_ranks(_train_with_a_scaler, size, device) for size in (1, 2)
    )
    gap = float((got - expected).abs().max())
    figure = f"scales {first:g} and {second:g}, in one process {scale:g}; outputs differ by {gap:.1e}"
    return Outcome(first == second == scale and gap < 1e-5, figure)


def _train_with_an_early_optimizer(device: str) -> Outcome:
    model, x = nn.Linear(4, 4).to(device), random_tensor(2, 4, seed=0, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    fully_shard(model, mesh=init_device_mesh(device, (2,)))
    before = model(x).square().mean()
    before.backward()
    try:
        optimizer.step()
    except RuntimeError as error:
        if "shard" not in str(error):
            raise
        return Outcome(True, "refused at the first step")
    after = model(x).square().mean()
    return Outcome(bool(after < before), f"a step takes the loss from {before:.3f} to {after:.3f}")


def optimizer_before_sharding(device: str) -> Outcome:
    """An optimizer that was built before `fully_shard` trains the model, or an error says why it cannot."""
    return on_ranks(_train_with_an_early_optimizer, 2, device)[0]


def _averages_outputs(device: str, version: int) -> Tensor:
    model = two_layers(device)
    average = copy.deepcopy(model).requires_grad_(False)
    if version == 1:
        model, average = shard(model), shard(average)
    elif dist.get_world_size() > 1:
        for each in (model, average):
            fully_shard(each, mesh=init_device_mesh(device, (2,)))
    pairs = list(zip(average.parameters(), model.parameters(), strict=True))
    outputs_of(average, device)
    with torch.no_grad():
        for slow, fast in pairs:
            slow.lerp_(fast * 2, 0.5)
    return outputs_of(average, device)


def fsdp_stale_weights(device: str) -> Outcome:
    """A moving average that is updated between two forwards gives one process's outputs, under FSDP1 and FSDP2."""
    (expected,) = on_ranks(_averages_outputs, 1, device, 1)
    errors = [float((on_ranks(_averages_outputs, 2, device, each)[0] - expected).abs().max()) for each in (1, 2)]
    return Outcome(max(errors) < 1e-6, "its outputs are off by {:.1e} and {:.1e}".format(*errors))


def _train_with_adafactor(device: str) -> tuple[Tensor, str]:
    warnings, model = Warnings(), shard(two_layers(device), use_orig_params=True)
    optimizer = torch.optim.Adafactor([each for each in model.parameters() if each.numel()], lr=0.1)
    loss_of(model, 0, device).backward()
    optimizer.step()
    return outputs_of(model, device), warnings.text


def fsdp_flat_optimizer(device: str) -> Outcome:
    """Adafactor's step under FSDP1 is that of one process, or a warning names Adafactor."""
    (expected, _), (got, said) = (on_ranks(_train_with_adafactor, size, device)[0] for size in (1, 2))
    error, is_named = float((got - expected).abs().max()), "Adafactor" in said
    return Outcome(error < 1e-5 or is_named, f"outputs are off by {error:.1e}, named: {is_named}")


def _train_under_fsdp2(device: str, kind: Callable[..., torch.optim.Optimizer]) -> Tensor:
    model = two_layers(device)
    if dist.get_world_size() > 1:
        fully_shard(model, mesh=init_device_mesh(device, (2,)))
    optimizer = kind(model.parameters(), lr=0.1)
    for step in range(2):
        loss_of(model, step, device).backward()
        optimizer.step()
        optimizer.zero_grad()
    return outputs_of(model, device)


def steps_as_in_one_process(device: str, kind: Callable[..., torch.optim.Optimizer]) -> Outcome:
    expected, got = (on_ranks(_train_under_fsdp2, size, device, kind)[0] for size in (1, 2))
    error = float((got - expected).abs().max())
    return Outcome(error < 1e-5, f"outputs are off by {error:.1e}")


@stands_on(FSDP2)
@fault_if_raises("in-place operations that require placement changes")
def fsdp2_adafactor(device: str) -> Outcome:
    """Adafactor's steps under FSDP2 are those of one process."""
    return steps_as_in_one_process(device, torch.optim.Adafactor)
