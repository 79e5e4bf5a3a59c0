import itertools
import time
import weakref

import deepspeed
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import safe_modules
from safe_modules.fixes._repro.ranks import random_tensor
from safe_modules.fixes.zero.repro.jobs import CONFIG, Job, start_deepspeed, train_plain, train_zero3
from safe_modules.nn import ZeroLinear
from scenarios import fired, patched, stock

MIXES = [("weight", "bias"), ("weight",), ("bias",)]
JOBS = [
    *(Job(trains, batch_shape) for trains, batch_shape in itertools.product(MIXES, [(), (2,), (2, 1, 3)])),
    *(Job(trains, reentrant=reentrant, autocast=True) for trains in MIXES for reentrant in (None, True, False)),
    *(Job(trains, reentrant=reentrant) for trains in MIXES for reentrant in (True, False)),
]


class CastingLinear(nn.Linear):
    def forward(self, x):
        return F.linear(x.bfloat16(), self.weight.bfloat16(), self.bias.bfloat16()).float()


def _errors(device, jobs):
    expected = [train_plain(device, job) for job in jobs]  # Before DeepSpeed has replaced anything.
    return [
        float((train_zero3(device, job) - want).norm() / want.norm()) for job, want in zip(jobs, expected, strict=True)
    ]


def _updates(device, jobs):
    return [train_zero3(device, job) for job in jobs], fired()


def _partitioned(build):
    start_deepspeed()
    with deepspeed.zero.Init(config_dict_or_path=CONFIG):
        return build()


def _backward_without_engine_hooks(device):
    layer = _partitioned(lambda: ZeroLinear(4, 3))
    x = random_tensor(2, 4, seed=0, device=device).to(layer.weight.dtype).requires_grad_()
    layer.requires_grad_(False)
    # One at a time, since this runs on stock, which may have the race of deepspeed.zero-gather-handles.
    with deepspeed.zero.GatheredParameters(layer.weight), deepspeed.zero.GatheredParameters(layer.bias):
        expected = layer.weight.sum(0).expand(2, 4)
        gathered_storage = weakref.ref(layer.weight.untyped_storage())
        output = layer(x)
    deadline = time.monotonic() + 10  # A gloo thread may hold the gather's buffer a moment longer.
    while gathered_storage() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert gathered_storage() is None
    output.sum().backward()
    torch.testing.assert_close(x.grad, expected)
    assert layer.weight.numel() == 0


class _HalfCopies(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op is torch.ops.aten._to_copy.default and result.shape == (3, 4):
            self.made.append(StorageWeakRef(result.untyped_storage()))
        return result


def _copies_kept_by_autocast(device):
    layer = _partitioned(lambda: ZeroLinear(4, 3, bias=False))
    x = random_tensor(2, 4, seed=0, device=device).requires_grad_()
    with deepspeed.zero.GatheredParameters(layer.weight):
        layer.weight.data = layer.weight.data.float()
        with torch.autocast(device, torch.bfloat16), _HalfCopies() as copies:
            torch.autograd.grad(layer(x).sum(), x)
            return [not copy.expired() for copy in copies.made]


def _on_a_transposed_input(device):
    layer, x = _partitioned(lambda: ZeroLinear(512, 48, bias=False)), random_tensor(7, 3, 512, seed=0, device=device)
    with deepspeed.zero.GatheredParameters(layer.weight), torch.profiler.profile() as profiler:
        layer(x.to(layer.weight.dtype).transpose(0, 1))
    return {event.name for event in profiler.events()} & {"aten::mm", "aten::bmm"}


def _ordinary_layer(device, patch_first):
    layer = nn.Linear(16, 16, device=device, dtype=torch.bfloat16)
    x = random_tensor(2, 5, 16, seed=0, device=device, dtype=torch.bfloat16)
    expected = layer(x)
    if patch_first:
        safe_modules.patch_all()
    _partitioned(lambda: nn.Linear(4, 4))
    safe_modules.patch_all()
    assert torch.equal(layer(x), expected)
    assert torch.equal(F.linear(input=x, weight=layer.weight, bias=layer.bias), expected)
    if hasattr(torch.jit, "script"):  # torch 2.16 has no TorchScript.
        assert torch.jit.script(layer)(x).shape == expected.shape
    compiled = torch.compile(lambda x: layer(x), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x), expected)
    assert "Zero" not in type(compiled(x).grad_fn).__name__
    safe_modules.unpatch_all()
    assert "ZeroStage3" in type(layer(x).grad_fn).__name__


def _zero_operands(device):
    layer = _partitioned(lambda: nn.Linear(4, 4))
    x = torch.ones(2, 4, device=device, dtype=layer.weight.dtype)
    # One at a time, since this runs on stock, which may have the race of deepspeed.zero-gather-handles.
    with deepspeed.zero.GatheredParameters(layer.weight), deepspeed.zero.GatheredParameters(layer.bias):
        assert "ZeroStage3" in type(F.linear(x, layer.weight[:2], layer.bias[:2]).grad_fn).__name__
        assert not fired()
        torch.testing.assert_close(F.linear(x, layer.bias), x @ layer.bias)


def _recompute_really_differs(device):
    widths = iter([2, 3])
    x = torch.ones(4, device=device, requires_grad=True)
    output = torch.utils.checkpoint.checkpoint(lambda x: x[: next(widths)].sin(), x, use_reentrant=False)
    with pytest.raises(torch.utils.checkpoint.CheckpointError, match="different metadata"):
        output.sum().backward()
    assert not fired()


class TestZeroLinear:
    @pytest.mark.parametrize(("run", "linear"), [(stock, ZeroLinear), (patched, nn.Linear)], ids=["drop-in", "patched"])
    def test_every_mix_trains_as_one_process_does(self, device, run, linear):
        jobs = [job._replace(linear=linear) for job in JOBS]
        for errors in run(_errors, 2, device, jobs):
            for job, error in zip(jobs, errors, strict=True):
                assert error < (0.02 if job.autocast else 1e-5), job

    def test_healthy_run_is_unchanged(self, device):
        jobs = [
            Job(),
            Job(autocast=True),
            Job(linear=CastingLinear),
            Job(trains=("weight",), reentrant=True, autocast=True),
        ]
        (expected, _), (got, interventions) = (run(_updates, 2, device, jobs)[0] for run in (stock, patched))
        assert all(map(torch.equal, got, expected))
        assert not interventions

    def test_autocast_keeps_no_copy_of_the_drop_ins_weight(self, device):
        is_alive = stock(_copies_kept_by_autocast, 2, device)[0]
        assert len(is_alive) >= 2 and not any(is_alive)

    def test_the_drop_in_takes_the_kernel_of_nn_linear(self, device):
        assert stock(_on_a_transposed_input, 2, device)[0] == {"aten::mm"}

    def test_drop_in_frees_the_weight_and_gathers_it_for_backward(self, device):
        stock(_backward_without_engine_hooks, 2, device)

    @pytest.mark.parametrize("patch_first", [True, False])
    def test_ordinary_layers_keep_torchs_linear(self, device, patch_first):
        stock(_ordinary_layer, 1, device, patch_first)

    def test_views_of_zero_parameters_keep_deepspeeds_linear(self, device):
        patched(_zero_operands, 2, device)

    def test_a_recompute_that_really_differs_still_raises(self, device):
        patched(_recompute_really_differs, 1, device)
