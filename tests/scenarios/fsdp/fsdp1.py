"""Clipping and loss scaling on FSDP1's shards."""

import itertools
import math
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from safe_modules.fixes._repro import Warnings
from safe_modules.fixes.fsdp.repro.accelerate import prepare
from safe_modules.fixes.fsdp.repro.torch import loss_of, outputs_of, overflowing, shard, two_layers
from scenarios import fired, patched, stock


class Scaling(NamedTuple):
    use_orig_params: bool
    unscales_first: bool
    fused: bool
    overflows_at: int = 1
    sharded_scaler: bool = False


SCALINGS = [Scaling(*settings) for settings in itertools.product((False, True), repeat=3)]

SUBSETS = {
    "trainable": lambda model: (each for each in model.parameters() if each.requires_grad),
    "weights": lambda model: [each for name, each in model.named_parameters() if name.endswith("weight")],
}


def _scale(device, scaling):
    model = shard(overflowing(device, scaling.overflows_at), use_orig_params=scaling.use_orig_params)
    scaler = (ShardedGradScaler if scaling.sharded_scaler else torch.amp.GradScaler)(device, init_scale=1024)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, fused=scaling.fused or None)
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step, device)).backward()
        if scaling.unscales_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale(), outputs_of(model, device).tolist()


def _scale_each(device, scalings):
    return [_scale(device, scaling) for scaling in scalings], fired()


def _scale_where_there_are_gradients(device, habit):
    model, warnings = two_layers(device), Warnings()
    model[2].requires_grad_(habit != "frozen")
    model = shard(model, use_orig_params=True)
    trained = list(model[0].parameters())
    if habit == "own shards":
        trained = [each for each in model.parameters() if each.numel()]
    optimizer, scaler = torch.optim.SGD(trained, lr=0.5), torch.amp.GradScaler(device, init_scale=1024)
    for step in range(2):
        model.zero_grad()
        scaler.scale(loss_of(model, step, device)).backward()
        if any(each.grad is not None for each in trained):
            scaler.step(optimizer)
            scaler.update()
    return outputs_of(model, device).tolist(), warnings.text


def _scale_a_whole_model_on_rank_0(device):
    sharded = shard(two_layers(device))
    loss_of(sharded, 0, device).backward()
    if dist.get_rank() == 0:
        probe, scaler = nn.Linear(8, 8).to(device), torch.amp.GradScaler(device)
        scaler.scale(loss_of(probe, 0, device)).backward()
        scaler.step(torch.optim.SGD(probe.parameters()))
    return outputs_of(sharded, device).tolist()


def _clip(device, subsets, norm_type):
    (accelerator, model, optimizer), norms = prepare(device), []
    for step, subset in enumerate(subsets):
        optimizer.zero_grad()
        accelerator.backward(loss_of(model, step, device))
        parameters = model.parameters() if subset == "all" else SUBSETS[subset](model)
        norms.append(float(accelerator.clip_grad_norm_(parameters, 0.02, norm_type)))
        optimizer.step()
    return norms, outputs_of(model, device).tolist(), fired()


def _read_a_norm_on_rank_0(device, max_norm):
    accelerator, model, _ = prepare(device)
    accelerator.backward(loss_of(model, 0, device))
    if dist.get_rank() == 0:
        accelerator.clip_grad_norm_(SUBSETS["trainable"](model), max_norm)
    return outputs_of(model, device).tolist()


def _clip_those_on_one_rank(device, habit):
    accelerator, model, optimizer = prepare(device, frozen="2")
    outside = [nn.Parameter(torch.ones((), device=device))] if "outside" in habit else []
    accelerator.backward(loss_of(model, 0, device) * math.prod(outside))
    if parameters := [each for each in (*model.parameters(), *outside) if each.grad is not None]:
        accelerator.clip_grad_norm_(parameters, 100.0 if outside else 0.01)
    optimizer.step()
    return outputs_of(model, device).tolist()


def _clip_a_layer_where_it_has_gradients(device, is_filtered):
    accelerator, model, optimizer = prepare(device)
    accelerator.backward(loss_of(model, 0, device))
    if with_gradients := [each for each in model[2].parameters() if each.grad is not None]:
        accelerator.clip_grad_norm_(with_gradients if is_filtered else model[2].parameters(), 0.01)
    optimizer.step()
    return outputs_of(model, device).tolist()


def _clip_with_torch(device, how):
    strategy = ShardingStrategy.NO_SHARD if how == "not sharded" else ShardingStrategy.FULL_SHARD
    model, warnings = shard(two_layers(device), sharding_strategy=strategy, use_orig_params=True), Warnings()
    loss_of(model, 0, device).backward()
    if how == "summoned":
        with FullyShardedDataParallel.summon_full_params(model, with_grads=True):
            norms = [nn.utils.clip_grad_norm_(model.parameters(), 0.1)]
    elif how == "by FSDP's method":
        norms = [model.clip_grad_norm_(0.1)]
    else:
        norms = [nn.utils.clip_grad_norm_(model.parameters(), 0.1) for _ in range(2)]
    return list(map(float, norms)), warnings.text


def _assert_close(got, expected):
    torch.testing.assert_close(torch.tensor(got), torch.tensor(expected), rtol=1e-5, atol=1e-6)


class TestFsdp1Scaler:
    @pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
    @pytest.mark.parametrize("world_size", [2, 3])
    def test_an_overflow_in_one_shard_skips_the_step_on_all(self, device, world_size, fused):
        scalings = [each for each in SCALINGS if each.fused == fused]
        ((expected, _),) = stock(_scale_each, 1, device, scalings)
        for results, _ in patched(_scale_each, world_size, device, scalings):
            assert [scale for scale, _ in results] == [512] * len(scalings)
            _assert_close([outputs for _, outputs in results], [outputs for _, outputs in expected])

    def test_scaled_runs_that_were_right_keep_their_bits(self, device):
        scalings = [each._replace(overflows_at=-1) for each in SCALINGS if not each.fused]
        scalings += [Scaling(True, unscales_first, False, sharded_scaler=True) for unscales_first in (False, True)]
        assert patched(_scale_each, 2, device, scalings) == stock(_scale_each, 2, device, scalings)

    @pytest.mark.parametrize(("habit", "world_size"), [("frozen", 2), ("not in the optimizer", 3), ("own shards", 3)])
    def test_a_rank_with_no_gradient_may_leave_out_the_step(self, device, habit, world_size):
        job = _scale_where_there_are_gradients, world_size, device, habit
        outputs, warnings = patched(*job)[0]
        assert outputs == stock(*job)[0][0] and "ShardedGradScaler" in warnings

    def test_an_optimizer_with_no_shards_may_step_on_one_rank(self, device):
        assert patched(_scale_a_whole_model_on_rank_0, 2, device) == stock(_scale_a_whole_model_on_rank_0, 2, device)


class TestFsdp1Clipping:
    @pytest.mark.parametrize("norm_type", [1, 2, math.inf])
    def test_accelerate_clips_a_subset_as_one_process(self, device, norm_type):
        ((norms, outputs, _),) = stock(_clip, 1, device, list(SUBSETS), norm_type)
        for got_norms, got_outputs, _ in patched(_clip, 2, device, list(SUBSETS), norm_type):
            _assert_close(got_norms, norms)
            _assert_close(got_outputs, outputs)

    def test_accelerate_clips_all_parameters_as_before(self, device):
        assert patched(_clip, 2, device, ["all"] * 2, 2) == stock(_clip, 2, device, ["all"] * 2, 2)

    @pytest.mark.parametrize("max_norm", [math.inf, 1e9])
    def test_accelerate_lets_one_rank_read_a_norm(self, device, max_norm):
        job = _read_a_norm_on_rank_0, 2, device, max_norm
        assert patched(*job) == stock(*job)

    @pytest.mark.parametrize("habit", ["only if there are any", "with a parameter outside the model"])
    def test_accelerate_clips_gradients_that_lie_on_one_rank_as_before(self, device, habit):
        job = _clip_those_on_one_rank, 2, device, habit
        assert patched(*job) == stock(*job)

    @pytest.mark.parametrize(("is_filtered", "world_size"), [(False, 2), (True, 3)])
    def test_a_rank_with_no_gradient_may_leave_out_accelerates_clip(self, device, is_filtered, world_size):
        job = _clip_a_layer_where_it_has_gradients, world_size, device, is_filtered
        assert patched(*job) == stock(*job)

    def test_torchs_function_warns_once_and_changes_nothing(self, device):
        norms, warnings = patched(_clip_with_torch, 2, device, "on shards")[0]
        assert norms == stock(_clip_with_torch, 2, device, "on shards")[0][0]
        assert warnings.count("model.clip_grad_norm_") == 1

    @pytest.mark.parametrize("how", ["not sharded", "summoned", "by FSDP's method"])
    def test_a_whole_gradient_gets_no_warning(self, device, how):
        assert patched(_clip_with_torch, 2, device, how)[0][1] == ""
