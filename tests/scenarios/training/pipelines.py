"""Gradient accumulation over several calls of a pipeline schedule."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import mse_loss

from safe_modules.fixes._repro.ranks import random_tensor, whole
from scenarios import fired, patched, stock

SCHEDULES = [
    "ScheduleGPipe",
    "Schedule1F1B",
    "ScheduleInterleaved1F1B",
    "ScheduleLoopedBFS",
    "ScheduleInterleavedZeroBubble",
]


def _train(device, name, between="accumulate", micro_batches=4, wrapping=None):
    """This rank's gradients, those of one process, and what fired."""
    kind, replicas = getattr(pipelining, name), 2 if wrapping else 1
    mesh = init_device_mesh(device, (replicas, 2), mesh_dim_names=("data", "pipe"))
    rank, is_looped = dist.get_rank() % 2, not issubclass(kind, pipelining.schedules.PipelineScheduleSingle)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2 + 2 * is_looped))).to(device)
    own, batches = model[rank::2], random_tensor(3, 12, 4, seed=0, device=device)
    counted = batches[-1:] if between.startswith("zero") else batches
    expected = torch.autograd.grad(sum(mse_loss(model(x), x) for x in counted), list(own.parameters()))
    for part in own if wrapping else ():
        fully_shard(part, mesh=mesh["data"])
    stages = [
        pipelining.PipelineStage(part, 2 * number + rank, len(model), batches.device, group=mesh["pipe"].get_group())
        for number, part in enumerate(own)
    ]
    schedule = kind(stages if is_looped else stages[0], micro_batches, mse_loss)
    for x in batches:
        if between in ("zero", "zero in place"):
            own.zero_grad(set_to_none=between == "zero")
        for gradient in (each.grad for each in own.parameters() if each.grad is not None):
            if between == "zero through data":
                gradient.data.zero_()
            elif between == "undo by hand":
                gradient.mul_(micro_batches)
            elif between == "undo through data":
                gradient.data.mul_(micro_batches)
        if between == "undo by the stage":
            stages[0].scale_grads(1 / micro_batches)
        schedule.step(target=x) if rank else schedule.step(x)
        if between == "evaluate":
            with torch.no_grad():
                schedule.eval(target=x) if rank else schedule.eval(x)
    return [whole(each.grad) for each in own.parameters()], [each.cpu() for each in expected], set(fired())


class TestPipelineAccumulation:
    @pytest.mark.parametrize(("name", "micro_batches"), [*((each, 4) for each in SCHEDULES), ("Schedule1F1B", 3)])
    def test_the_gradient_is_that_of_one_process(self, device, name, micro_batches):
        if name != "ScheduleGPipe" and torch.__version__ < "2.8":
            pytest.skip("over gloo, this schedule of torch 2.7 hangs unpatched too")
        for got, expected, acted in patched(_train, 2, device, name, "accumulate", micro_batches):
            torch.testing.assert_close(got, expected)
            assert acted == {"torch.pipeline-accumulation"}

    def test_with_fsdp2_in_each_stage(self, device):
        for got, expected, _ in patched(_train, 4, device, "ScheduleGPipe", "accumulate", 4, "fsdp2"):
            torch.testing.assert_close(got, expected)

    @pytest.mark.skipif(not hasattr(pipelining.ScheduleGPipe, "eval"), reason="this torch's schedules have no eval")
    def test_an_evaluation_in_between(self, device):
        for got, expected, _ in patched(_train, 2, device, "ScheduleGPipe", "evaluate"):
            torch.testing.assert_close(got, expected)

    @pytest.mark.parametrize(
        "between",
        ["zero", "zero in place", "zero through data", "undo by hand", "undo through data", "undo by the stage"],
    )
    def test_a_script_that_was_right_keeps_its_bits(self, device, between):
        before, after = (launch(_train, 2, device, "ScheduleGPipe", between, 3) for launch in (stock, patched))
        for (expected, reference, _), (got, _, acted) in zip(before, after, strict=True):
            torch.testing.assert_close(expected, reference)
            assert all(map(torch.equal, got, expected)) and not acted
