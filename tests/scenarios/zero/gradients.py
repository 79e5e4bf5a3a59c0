"""ZeRO's gradients when layers are skipped, on some ranks or on all."""

import random

import deepspeed
import pytest
import torch
import torch.distributed as dist

import safe_modules
from safe_modules.fixes._repro import Warnings
from safe_modules.fixes._repro.branching import Towers
from safe_modules.fixes.zero.repro.deepspeed import early_writes
from safe_modules.fixes.zero.repro.towers import OFFLOAD, TowersJob, initialize, run, train_plain, train_zero
from scenarios import fired, patched, recorded_collectives, stock

SMALL = {"reduce_bucket_size": 100}
SETUPS = {
    "stage 1": {"stage": 1},
    "stage 1, overlapped": {"stage": 1, "overlap_comm": True, **SMALL},
    "stage 2": {"stage": 2, **SMALL},
    "stage 2, overlapped": {"stage": 2, "overlap_comm": True, **SMALL},
    "stage 2, weights larger than a bucket": {"stage": 2, "reduce_bucket_size": 40},
    "stage 2, offloaded": {"stage": 2, **OFFLOAD, **SMALL},
}
if not deepspeed.__version__.startswith("0.17."):  # Its path for these knows no CPU tensor, and reduces nothing.
    SETUPS["stage 2, not contiguous"] = {"stage": 2, "contiguous_gradients": False, **SMALL}


def _routes(world_size, first, together=False):
    chance = random.Random(0)
    choices = ["", "a", "b", "c", "ab", "ba", "cba", "abc"]
    later = [
        [chance.choice(choices)] * world_size if together else chance.choices(choices, k=world_size) for _ in range(9)
    ]
    return [first] * 3 + later


def _errors(device, jobs):
    return [float((train_zero(device, job) - train_plain(device, job)).abs().max()) for job in jobs]


def _weights(device, jobs):
    return [train_zero(device, job).tolist() for job in jobs], fired()


def _second_step(device, job):
    engine = initialize(Towers(), job)
    run(engine, job)
    with recorded_collectives() as names:
        engine.module.stem.weight.register_hook(lambda _: dist.barrier())  # Marks the end of the backward pass.
        run(engine, job)
    return names


def _frozen_on_one_rank(device, job):
    engine = initialize(Towers(), job)
    run(engine, job)
    engine.module.towers["b"].requires_grad_(dist.get_rank() == 0)
    return run(engine, job)


def _with_rank_0_unpatched(device, job):
    warnings = Warnings()
    if dist.get_rank():
        safe_modules.patch_all()
    return train_zero(device, job), warnings.text


def _frozen_on_all_ranks(device, job):
    engine = initialize(Towers(), job)
    run(engine, job)
    engine.module.towers["b"].requires_grad_(False)
    return run(engine, job).tolist()


def _thaw(device, stage, how):
    job, model, warnings = TowersJob({"stage": stage}, [("a", "a")] * 2), Towers(), Warnings("DeepSpeed")
    model.towers.requires_grad_(False)
    engine = initialize(model, job)
    thawed = model.towers["b" if how == "unused" else "a"].requires_grad_()
    other = torch.optim.SGD(thawed.parameters()) if how == "owned" else None
    run(engine, job)
    return warnings.text, other is None


class TestZeroGradients:
    @pytest.mark.parametrize("world_size", [2, 3])
    @pytest.mark.parametrize("name", SETUPS)
    def test_ranks_on_different_branches(self, device, name, world_size):
        firsts = (["abc"] * world_size, ["a"] * world_size, ["a", "b", "cb"][:world_size])
        jobs = [TowersJob(SETUPS[name], _routes(world_size, first), steps) for first in firsts for steps in (1, 3)]
        for errors in patched(_errors, world_size, device, jobs):
            assert all(error < 1e-6 for error in errors), errors

    @pytest.mark.parametrize("zero", [{"stage": 3}, {"stage": 3, **OFFLOAD}, {"stage": 1, **OFFLOAD}], ids=str)
    def test_all_ranks_skip_a_layer(self, device, zero):
        zero = {**zero, "stage3_prefetch_bucket_size": 0}
        config = {"gradient_clipping": 100.0}
        jobs = [TowersJob(zero, _routes(2, ["abc"] * 2, together=True), steps, config) for steps in (1, 3)]
        for errors in patched(_errors, 2, device, jobs):
            assert all(error < 1e-6 for error in errors), errors

    @pytest.mark.parametrize("setups", [list(SETUPS.values()), [{"stage": 3}]], ids=["stages 1 and 2", "stage 3"])
    def test_runs_that_were_right_keep_their_bits(self, device, setups):
        """On three ranks, where a sum's rounding depends on its place in the bucket."""
        jobs = [TowersJob(zero, [[route] * 3] * 4, 2) for zero in setups for route in ("cab", "ca")]
        jobs += [TowersJob(zero, [["abc"] * 3] * 4, 2, {"bf16": {"enabled": True}}) for zero in setups[:3]]
        assert patched(_weights, 3, device, jobs) == stock(_weights, 3, device, jobs)

    def test_a_healthy_step_overlaps_and_sends_nothing_more(self, device):
        job = TowersJob(SETUPS["stage 2, overlapped"], [("abc", "abc")])
        names = patched(_second_step, 2, device, job)[0]
        assert names == stock(_second_step, 2, device, job)[0]
        assert names.index("c10d::barrier") > 1

    @pytest.mark.parametrize("bucket_size", [70, 80, 150])
    def test_ranks_that_differ_refill_no_buffer_that_is_being_reduced(self, device, bucket_size):
        assert patched(early_writes, 2, device, ("acb", "cab"), bucket_size) == [0, 0]

    def test_a_rank_without_the_fix_turns_it_off_for_all(self, device):
        job = TowersJob(SETUPS["stage 2"], [("abc", "abc")] * 2)
        (weights, _), (_, warnings) = stock(_with_rank_0_unpatched, 2, device, job)
        assert torch.equal(weights, stock(train_zero, 2, device, job)[0]) and "not on in rank 0" in warnings

    @pytest.mark.parametrize("name", ["stage 1", "stage 2"])
    def test_a_layer_that_all_ranks_freeze(self, device, name):
        job = TowersJob(SETUPS[name], [("abc", "abc")] * 2)
        assert patched(_frozen_on_all_ranks, 2, device, job) == stock(_frozen_on_all_ranks, 2, device, job)

    def test_a_layer_that_one_rank_freezes_keeps_the_ranks_in_step(self, device):
        first, second = patched(_frozen_on_one_rank, 2, device, TowersJob(SETUPS["stage 2"], [("abc", "abc")] * 2))
        assert torch.equal(first, second)

    @pytest.mark.parametrize("stage", [1, 3])
    def test_an_unfrozen_parameter_is_named_once(self, device, stage):
        warnings, _ = patched(_thaw, 2, device, stage, "orphan")[0]
        assert warnings.count("towers.a.weight, towers.a.bias had a gradient") == 1

    @pytest.mark.parametrize(("stage", "how"), [(2, "unused"), (2, "owned"), (0, "orphan")])
    def test_other_thawing_is_no_fault(self, device, stage, how):
        warnings, _ = patched(_thaw, 2, device, stage, how)[0]
        assert "safe_modules" not in warnings and "towers" not in warnings
