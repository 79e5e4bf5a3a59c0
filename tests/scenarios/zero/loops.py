"""What scripts do around a ZeRO step: load weights, discard a batch, reuse a block, schedule and clip."""

import copy
import functools

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler

from safe_modules.fixes._repro import Warnings
from safe_modules.fixes._repro.branching import Towers
from safe_modules.fixes.zero.repro.accelerate import step as clipped_step
from safe_modules.fixes.zero.repro.deepspeed import rates
from safe_modules.fixes.zero.repro.deepspeed import train as train_checkpointed
from safe_modules.fixes.zero.repro.jobs import CONFIG, start_deepspeed
from safe_modules.fixes.zero.repro.towers import OFFLOAD, TowersJob, initialize, run, train_plain
from scenarios import fired, patched, stock

ROUTES = [("abc", "abc")] * 4
BF16 = {"bf16": {"enabled": True}}
BF16_OPTIMIZER = BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}
WITH_A_MASTER_COPY = [
    TowersJob({"stage": 1}, ROUTES),
    TowersJob({"stage": 2}, ROUTES, 2, BF16),
    TowersJob({"stage": 2, **OFFLOAD}, ROUTES),
    TowersJob({"stage": 1}, ROUTES, 1, BF16_OPTIMIZER),
]
WITH_OWN_GRADIENTS = [
    TowersJob({"stage": stage, **offload}, ROUTES, accumulation)
    for stage in (1, 2, 3)
    for offload, accumulation in (({}, 1), ({}, 2), (OFFLOAD, 1))
] + [TowersJob({"stage": 1}, ROUTES, 1, BF16_OPTIMIZER)]

SCHEDULES = {
    "cosine with restarts": functools.partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=3),
    "one cycle": functools.partial(lr_scheduler.OneCycleLR, max_lr=[1.0, 2.0, 3.0], total_steps=9),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 5)], [2]
    ),
    "DeepSpeed's warm-up": lambda optimizer: deepspeed.runtime.lr_schedules.WarmupLR(optimizer, 0, [1.0, 2.0, 3.0], 5),
}


def _each(device, function, jobs, *args):
    return [function(device, job, *args).tolist() for job in jobs], set(fired())


def _load(device, job, when, folder=None):
    model = Towers()
    weights = nn.Linear(8, 8).state_dict()
    if when == "first":
        model.towers["a"].load_state_dict(weights)
    engine = initialize(model, job)
    if when != "first":
        model.towers["a"].load_state_dict(weights)
    if folder:
        engine.save_checkpoint(folder)
        engine = initialize(Towers(), job)
        engine.load_checkpoint(folder)
    return run(engine, job)


def _swap_weights_to_evaluate(device, job):
    engine, average = initialize(Towers(), job), Towers().state_dict()
    run(engine, job)
    trained = copy.deepcopy(engine.module.state_dict())
    engine.module.load_state_dict(average)
    engine.module.load_state_dict(trained)
    return run(engine, job)


def _set_the_master_after_a_load(device, job):
    engine, weights = initialize(model := Towers(), job), nn.Linear(8, 8).state_dict()
    model.stem.load_state_dict({"weight": weights["weight"]}, strict=False)
    deepspeed.utils.safe_set_full_fp32_param(model.stem.weight, torch.eye(8, device=device))
    return run(engine, job)


def _zero_grad_before_each_step(device):
    warnings, weights = Warnings(), []
    for job in (TowersJob({"stage": stage}, ROUTES, accumulation) for stage in (2, 3) for accumulation in (1, 2)):
        engine = initialize(Towers(), job)
        for batch in range(4):
            engine.backward(engine(batch, dist.get_rank(), "abc"))
            engine.module.zero_grad()
            engine.step()
        weights.append(run(engine, job).tolist())
    return weights, warnings.text


def _discard(device, job, through):
    engine = initialize(Towers(), job)
    for _ in range(2):
        if through:
            engine.backward(engine(99, dist.get_rank(), "abc"))
            {"engine": engine, "model": engine.module, "optimizer": engine.optimizer}[through].zero_grad()
        weights = run(engine, job)
    return weights


def _zero_grad_as_a_habit(device, job):
    engine = initialize(Towers(), job)
    for batch in range(4):
        engine.zero_grad()
        engine.backward(engine(batch, dist.get_rank(), "abc"))
        engine.step()
        engine.zero_grad()
    return run(engine, job)


def _zero_grad_while_accelerate_accumulates(device):
    job, warnings = TowersJob({"stage": 2}, [], 2), Warnings()
    engine = initialize(Towers(), job)
    for batch in range(4):
        engine.set_gradient_accumulation_boundary(batch % 2 == 1)
        engine.backward(engine(batch, dist.get_rank(), "abc"))
        if batch % 2:
            engine.step()
        engine.module.zero_grad()
    return run(engine, job).tolist(), warnings.text


class _Decay:
    def __init__(self, base):
        self.base = base

    def __call__(self, step):
        return self.base**step


def _factors_after_a_resume(device):
    def start():
        model = nn.Linear(4, 4).to(device)
        optimizer = torch.optim.SGD([{"params": []}, {"params": [model.weight]}, {"params": [model.bias]}], lr=1.0)
        scheduler = lr_scheduler.LambdaLR(optimizer, [_Decay(0.0), _Decay(0.5), _Decay(0.25)])
        deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
        return scheduler

    start_deepspeed()
    first, resumed = start(), start()
    first.step()
    resumed.load_state_dict(first.state_dict())
    resumed.step()
    return resumed.get_last_lr()[-2:]


def _all_rates(device, stage):
    return {name: rates(device, stage, schedule) for name, schedule in SCHEDULES.items()}


class TestZeroLoadedWeights:
    def test_they_are_trained_from(self, device, tmp_path):
        expected, _ = stock(_each, 2, device, _load, WITH_A_MASTER_COPY, "first")[0]
        assert patched(_each, 2, device, _load, WITH_A_MASTER_COPY, "later")[0][0] == expected
        assert patched(_each, 2, device, _load, WITH_A_MASTER_COPY, "later", tmp_path)[0][0] == expected

    def test_a_swap_for_evaluation_keeps_the_masters_bits(self, device):
        job = _each, 2, device, _swap_weights_to_evaluate, WITH_A_MASTER_COPY
        assert patched(*job) == stock(*job)

    def test_a_later_write_to_the_master_stands(self, device):
        job = _each, 2, device, _set_the_master_after_a_load, WITH_A_MASTER_COPY[:2]
        assert patched(*job) == stock(*job)


class TestZeroDiscardedBatch:
    @pytest.mark.parametrize("through", ["engine", "model", "optimizer"])
    def test_it_leaves_no_trace(self, device, through):
        expected, _ = stock(_each, 2, device, _discard, WITH_OWN_GRADIENTS, None)[0]
        assert patched(_each, 2, device, _discard, WITH_OWN_GRADIENTS, through)[0][0] == expected

    def test_a_step_that_follows_it_is_as_before_with_a_warning(self, device):
        weights, warnings = patched(_zero_grad_before_each_step, 2, device)[0]
        assert weights == stock(_zero_grad_before_each_step, 2, device)[0][0]
        assert warnings.count("leave out its step") == 1

    def test_zero_grad_around_each_engine_step_discards_nothing(self, device):
        job = _each, 2, device, _zero_grad_as_a_habit, [TowersJob({"stage": stage}, [], 2) for stage in (2, 3)]
        assert patched(*job) == stock(*job)

    def test_where_it_may_be_a_habit_it_gets_a_warning(self, device):
        weights, warnings = patched(_zero_grad_while_accelerate_accumulates, 2, device)[0]
        assert weights == stock(_zero_grad_while_accelerate_accumulates, 2, device)[0][0]
        assert warnings.count("skip its backward") == 1


class TestZeroReusedBlock:
    @pytest.mark.parametrize("stage", [2, 3])
    @pytest.mark.parametrize("options", [{}, {"overlap_comm": True}, OFFLOAD], ids=["plain", "overlapped", "offloaded"])
    def test_it_is_trained_as_in_one_process(self, device, stage, options):
        routes = [(route, route) for route in ("abca", "abca", "aaba", "abc")]
        zero = {"stage": stage, "stage3_prefetch_bucket_size": 0, **options}
        jobs = [
            TowersJob(zero | {"reduce_bucket_size": size}, routes, steps) for size in (100, 10_000) for steps in (1, 2)
        ]
        got, expected = patched(_each, 2, device, train_checkpointed, jobs), stock(_each, 1, device, train_plain, jobs)
        torch.testing.assert_close(torch.tensor(got[0][0]), torch.tensor(expected[0][0]), rtol=0, atol=1e-6)

    def test_blocks_that_run_once_keep_their_bits(self, device):
        jobs = [TowersJob({"stage": stage, "reduce_bucket_size": 100}, [["abc"] * 3] * 4, 2) for stage in (1, 2, 3)]
        assert patched(_each, 3, device, train_checkpointed, jobs) == stock(_each, 3, device, train_checkpointed, jobs)


class TestZeroSettings:
    @pytest.mark.parametrize("stage", [1, 3])
    def test_each_group_keeps_its_schedule_beside_an_empty_one(self, device, stage):
        assert patched(_all_rates, 2, device, stage)[0] == stock(_all_rates, 1, device, None)[0]

    def test_and_after_a_resume(self, device):
        assert patched(_factors_after_a_resume, 2, device)[0] == [0.5**2, 0.25**2]

    @pytest.mark.parametrize("configured", [0.0, 1.0])
    def test_a_clip_that_is_ignored_gets_a_warning_and_nothing_changes(self, device, configured):
        norm, warnings = patched(clipped_step, 2, device, configured, 0.05)[0]
        assert norm > 0.5 and warnings.count("gradient_clipping") >= 1 == len(warnings.splitlines())

    @pytest.mark.parametrize(("configured", "max_norm"), [(0.05, 0.05), (0.0, float("inf"))])
    def test_a_clip_that_the_config_makes_gets_none(self, device, configured, max_norm):
        assert patched(clipped_step, 2, device, configured, max_norm)[0][1] == ""
