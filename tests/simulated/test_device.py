"""The simulated device and its group catch what a GPU and NCCL would. Backward runs in ranks, so that forks work."""

import io
import threading

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from deepspeed.accelerator import get_accelerator
from torch import nn
from transformers import TrainingArguments

from safe_modules.fixes._repro.ranks import on_ranks, random_tensor
from safe_modules.fixes.ddp._gloo import is_on_gloo
from safe_modules.testing import RankFailure
from simulated import DEVICE


def ones(*shape, device=DEVICE):
    return torch.ones(shape, device=device)


def _fused_step_with_its_count_on_the_cpu():
    parameter = nn.Parameter(ones(2))
    parameter.grad, optimizer = ones(2), torch.optim.AdamW([parameter], fused=True)
    optimizer.step()
    optimizer.state[parameter]["step"] = optimizer.state[parameter]["step"].cpu()
    optimizer.step()


MIXED = {
    "sum": lambda: ones(2) + torch.ones(2),
    "product": lambda: torch.ones(2, 2) @ ones(2, 2),
    "list": lambda: torch.cat([ones(2), torch.ones(2)]),
    "into a number on the CPU": lambda: torch.ones(()).add_(ones()),
    "two devices": lambda: ones(2) + ones(2, device=f"{DEVICE}:1"),
    "embedding": lambda: nn.Embedding(2, 2, device=DEVICE)(torch.tensor([0])),
    "fused step": _fused_step_with_its_count_on_the_cpu,
}


@pytest.mark.parametrize("mistake", MIXED)
def test_mixed_devices_are_refused(mistake):
    with pytest.raises(RuntimeError, match="same device"):
        MIXED[mistake]()


def test_numbers_and_indices_may_come_from_the_cpu():
    assert (torch.arange(3, device=DEVICE) * torch.tensor(2))[torch.tensor([2, 1])].tolist() == [4, 2]


def test_memory_is_apart_from_the_hosts():
    tensor = ones(2)
    tensor.cpu().zero_()
    tensor[:1].add_(1)
    assert tensor.tolist() == [2, 1]
    with pytest.raises(TypeError, match="numpy"):
        tensor.numpy()
    assert tensor.cpu().pin_memory().is_pinned() and not tensor.cpu().is_pinned()


def test_a_storage_is_freed_and_refilled_as_fsdp_does():
    view = (tensor := ones(4))[2:]
    tensor.untyped_storage().resize_(0)
    assert view.untyped_storage().size() == 0
    tensor.untyped_storage().resize_(16)
    tensor.fill_(3)
    assert view.tolist() == [3, 3]


def test_a_saved_tensor_remembers_its_device():
    torch.save(ones(2, device=f"{DEVICE}:1"), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert (loaded.device, loaded.tolist()) == (torch.device(DEVICE, 1), [1, 1])


def test_random_numbers_are_apart_from_the_cpus():
    module = torch.get_device_module(DEVICE)
    torch.manual_seed(0)
    host_state, state = torch.get_rng_state(), module.get_rng_state()
    first, second = (nn.functional.dropout(ones(64)).tolist() for _ in range(2))
    assert first != second and torch.equal(torch.get_rng_state(), host_state)
    module.set_rng_state(state)
    assert nn.functional.dropout(ones(64)).tolist() == first
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(2, device=DEVICE, generator=torch.Generator())


def test_autocast_follows_cudas_lists_and_only_its_own_region():
    with torch.autocast(DEVICE, torch.bfloat16):
        product = ones(2, 2) @ ones(2, 2)
        assert (product.dtype, product.softmax(0).dtype) == (torch.bfloat16, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        assert (ones(2, 2) @ ones(2, 2)).dtype == torch.float32


def _gradients(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 2)).to(device)
    model(random_tensor(3, 2, 5, seed=0, device=device)).square().mean().backward()
    return [parameter.grad.tolist() for parameter in model.parameters()]


def test_the_bits_are_the_cpus():
    assert on_ranks(_gradients, 1, DEVICE) == on_ranks(_gradients, 1, "cpu")


def _backward_is_on_this_thread(device):
    threads, tensor = [], ones(2, device=device).requires_grad_()
    tensor.register_hook(lambda _: threads.append(threading.get_ident()))
    tensor.sum().backward()
    return threads == [threading.get_ident()]


def test_backward_runs_on_another_thread():
    assert [on_ranks(_backward_is_on_this_thread, 1, device) for device in (DEVICE, "cpu")] == [[False], [True]]


def _failing_backward(device):
    tensor = ones(2).requires_grad_()
    tensor.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tensor.sum().backward()
    return _gradients(device)


def test_an_error_in_backward_is_raised_and_the_process_goes_on():
    assert on_ranks(_failing_backward, 1, DEVICE) == on_ranks(_gradients, 1, DEVICE)


def _collectives(device):
    rank, group = dist.get_rank(), dist.group.WORLD
    mine = torch.tensor([1.0, 2.0], device=device) + 10 * rank
    dist.all_reduce(total := mine.clone(), async_op=True).get_future().wait()
    dist.broadcast(last := mine.clone(), 1)
    dist.all_gather(gathered := [ones(2), ones(2)], mine)
    dist.reduce_scatter(share := ones(1), list(mine.split(1)))
    dist.all_to_all_single(swapped := ones(2), mine)
    dist.recv(sent := ones(2), 0) if rank else dist.send(sent := mine, 1)
    assert (mine.device.index, group._get_sequence_number_for_group(), is_on_gloo(group, mine)) == (rank, 5, False)
    dist.all_gather_object(names := [None, None], str(rank))
    return [tensor.tolist() for tensor in (total, last, torch.cat(gathered), share, swapped, sent)], names


def test_collectives():
    assert on_ranks(_collectives, 2, DEVICE) == [
        ([[12, 14], [11, 12], [1, 2, 11, 12], [12], [1, 11], [1, 2]], ["0", "1"]),
        ([[12, 14], [11, 12], [1, 2, 11, 12], [14], [2, 12], [1, 2]], ["0", "1"]),
    ]


REFUSED = {
    "a CPU tensor": (lambda rank: dist.all_reduce(torch.ones(2)), "No backend type associated with device type cpu"),
    "a CPU output": (lambda rank: dist.all_gather([torch.ones(2)] * 2, ones(2)), "given a tensor on cpu"),
    "another rank's device": (lambda rank: dist.all_reduce(ones(2, device=f"{DEVICE}:{1 - rank}")), "given a tensor"),
    "gaps": (lambda rank: dist.all_reduce(ones(2, 2)[:, 0]), "non-overlapping and dense"),
    "other sizes": (lambda rank: dist.all_reduce(ones(2 + rank)), "NCCL would hang"),
    "other dtypes": (lambda rank: dist.all_reduce(ones(2).int() if rank else ones(2)), "NCCL would hang"),
    "other roots": (lambda rank: dist.broadcast(ones(2), rank), "NCCL would hang"),
    "other collectives": (lambda rank: dist.barrier() if rank else dist.all_reduce(ones(1)), "NCCL would hang"),
}


def _make_mistake(device, mistake):
    REFUSED[mistake][0](dist.get_rank())


@pytest.mark.parametrize("mistake", REFUSED)
def test_the_group_refuses_on_every_rank(mistake):
    with pytest.raises(RankFailure) as failure:
        on_ranks(_make_mistake, 2, DEVICE, mistake)
    assert [REFUSED[mistake][1] in error for error in failure.value.errors.values()] == [True, True]


def _devices_chosen(device, folder):
    chosen = Accelerator().device, TrainingArguments(folder).device, get_accelerator().current_device_name()
    return set(map(str, chosen))


def test_the_libraries_choose_it(tmp_path):
    assert on_ranks(_devices_chosen, 2, DEVICE, tmp_path) == [{f"{DEVICE}:0"}, {f"{DEVICE}:1"}]


def test_ranks_share_one_device_if_there_are_too_few(tmp_path, monkeypatch):
    """As on a machine with a single GPU."""
    monkeypatch.setattr(torch.get_device_module(DEVICE), "device_count", lambda: 1)
    assert on_ranks(_devices_chosen, 2, DEVICE, tmp_path) == [{f"{DEVICE}:0"}] * 2
