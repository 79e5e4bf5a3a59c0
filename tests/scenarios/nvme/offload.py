"""ZeRO-Infinity, through the real async_io op."""

import re

import deepspeed
import pytest
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from safe_modules.fixes._repro import Warnings
from safe_modules.fixes.nvme.repro.deepspeed import (
    ALL_ON_DISK,
    CPU,
    NVME,
    WIDTH,
    Blocks,
    Job,
    initialize,
    run,
    train,
    train_plain,
)
from safe_modules.fixes.zero.repro.jobs import start_deepspeed
from safe_modules.testing import RankFailure
from scenarios import fired, patched, require_nvme, stock

RESUMED = {
    "optimizer": Job({"offload_optimizer": NVME}),
    "parameters": Job({"offload_optimizer": CPU, "offload_param": ALL_ON_DISK}),
    "both, bf16": Job({"offload_optimizer": NVME, "offload_param": ALL_ON_DISK}, config={"bf16": {"enabled": True}}),
    "pipelined": Job(
        {"offload_optimizer": {**NVME, "pipeline_read": True, "pipeline_write": True, "buffer_count": 12}}
    ),
}
# DeepSpeed#1858's settings, with sizes such that some parameters fit in max_in_cpu and the rest do not.
FOUNDING = Job(
    {
        "offload_optimizer": {**NVME, "pin_memory": True, "buffer_count": 4, "fast_init": False},
        "offload_param": {**NVME, "pin_memory": True, "buffer_count": 5, "buffer_size": 1e6, "max_in_cpu": 6e5},
        "overlap_comm": True,
        "contiguous_gradients": True,
        "stage3_param_persistence_threshold": 1e4,
        "stage3_max_live_parameters": 1e9,
        "stage3_max_reuse_distance": 1e9,
    }
)
FROZEN = Job({"offload_optimizer": CPU, "offload_param": {**ALL_ON_DISK, "max_in_cpu": 10_000}}, ["012"], "012")


def _train_and_report(device, job, folder):
    return train(device, job, folder), fired()


def _resume_in_the_same_process(device, job, folder):
    train(device, job, folder, 0, 2)
    engine = initialize(job, folder, seed=1)
    run(device, engine, job, range(1))
    engine.load_checkpoint(folder / "checkpoint")
    return run(device, engine, job, range(2, 4))


def _load_and_warn(device, job, folder):
    warnings, engine = Warnings("DeepSpeed"), initialize(job, folder)
    engine.load_checkpoint(f"{folder}/checkpoint")
    return run(device, engine, job, range(0)), warnings.text


def _set_and_freeze(device, folder):
    job = Job({"offload_param": ALL_ON_DISK})
    engine = initialize(job, folder)
    run(device, engine, job, range(1))
    weight = engine.module.blocks[1].weight
    deepspeed.utils.safe_set_local_fp32_param(weight, torch.zeros(WIDTH**2 // 2, device=device))
    weight.requires_grad_(False)
    run(device, engine, job, range(1, 2))
    return float(deepspeed.utils.safe_get_full_fp32_param(weight.requires_grad_()).abs().max())


def _grow_within_zero_init(device, folder):
    start_deepspeed()
    offload = {**ALL_ON_DISK, "nvme_path": str(folder), "buffer_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3, "offload_param": offload}}
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, 3 * WIDTH))
    with pytest.raises(ValueError, match=rf"buffer_size is 1000.* 1\.weight .* at least {3 * WIDTH**2 // 2}"):
        deepspeed.initialize(model=model, config=config)


def _advice(device, job, folder):
    warnings = Warnings()
    initialize(job, folder)
    return warnings.text


def _gather_all(device, job, folder):
    engine = initialize(job, folder)
    with pytest.raises(AssertionError, match="buffer_count from 2 to at least 3"):
        deepspeed.zero.GatheredParameters(list(engine.module.parameters())).__enter__()


def _with_buffers(count, **zero):
    return Job({"offload_optimizer": CPU, "offload_param": {**ALL_ON_DISK, "buffer_count": count}, **zero})


class TestZeroNvme:
    @pytest.fixture(autouse=True)
    def async_io(self, device):
        require_nvme(device)

    @pytest.mark.parametrize("job", RESUMED.values(), ids=RESUMED)
    def test_resume_from_what_stock_wrote(self, device, tmp_path, job):
        unbroken = stock(train, 2, device, job, tmp_path)[0]
        stock(train, 2, device, job, tmp_path, 0, 2)
        assert torch.equal(patched(train, 2, device, job, tmp_path, 2)[0], unbroken)

    def test_resume_into_a_second_engine_that_has_stepped(self, device, tmp_path):
        job = RESUMED["optimizer"]
        unbroken = stock(train, 2, device, job, tmp_path)[0]
        assert torch.equal(patched(_resume_in_the_same_process, 2, device, job, tmp_path)[0], unbroken)

    def test_a_missing_swap_file_stops_every_rank(self, device, tmp_path):
        stock(train, 2, device, RESUMED["optimizer"], tmp_path, 0, 1)
        (lost := next(tmp_path.glob("checkpoint/*/offloaded_tensors/*1/exp_avg_sq*"))).unlink()
        with pytest.raises(RankFailure) as failure:
            patched(train, 2, device, RESUMED["optimizer"], tmp_path, 1)
        assert [f"{lost} is missing" in error for error in failure.value.errors.values()] == [True, True]

    def test_the_founding_config_trains_from_disk_and_is_unchanged(self, device, tmp_path):
        weights, interventions = patched(_train_and_report, 2, device, FOUNDING, tmp_path)[0]
        for pattern in ("*params/rank0/*_param", "optimizer/rank0/exp_avg-*"):
            sizes = [path.stat().st_size for path in tmp_path.glob(f"disk*/zero_stage_3/{pattern}.tensor.swp")]
            assert len(sizes) == 3 and min(sizes) >= 2 * WIDTH**2
        start, expected = stock(train_plain, 1, device, FOUNDING)[0]
        assert (weights - expected).norm() < 1e-3 * (expected - start).norm()
        assert torch.equal(weights, stock(train, 2, device, FOUNDING, tmp_path)[0]) and not interventions

    def test_frozen_weights_reach_zero_to_fp32(self, device, tmp_path):
        patched(train, 2, device, FROZEN, tmp_path, 0, 1)
        converted = get_fp32_state_dict_from_zero_checkpoint(tmp_path / "checkpoint")
        assert torch.equal(converted["blocks.1.weight"], Blocks(FROZEN).blocks[1].weight)

    def test_stand_ins_that_stock_saved_are_not_loaded_as_weights(self, device, tmp_path):
        saved = stock(train, 2, device, FROZEN, tmp_path, 0, 1)[0]
        in_memory = FROZEN._replace(zero={"offload_optimizer": CPU})
        loaded, warnings = patched(_load_and_warn, 2, device, in_memory, tmp_path)[0]
        assert torch.equal(loaded, saved) and "lacks the frozen parameters" in warnings

    def test_setting_and_freezing_a_partition_on_disk(self, device, tmp_path):
        with pytest.raises(RankFailure, match="Number of elements do not match"):
            stock(_set_and_freeze, 2, device, tmp_path)
        assert max(patched(_set_and_freeze, 2, device, tmp_path)) < 1e-3  # Adam's momentum still moves it.

    def test_small_buffers_name_the_largest_partition(self, device, tmp_path):
        patched(_grow_within_zero_init, 2, device, tmp_path)

    def test_too_few_buffers_get_a_warning_and_the_advice_works(self, device, tmp_path):
        with pytest.raises(RankFailure, match="Not enough buffers"):
            stock(train, 2, device, _with_buffers(2), tmp_path)
        first, second = patched(_advice, 2, device, _with_buffers(2), tmp_path)
        assert first == second.replace("] rank 1", "] rank 0")
        patched(train, 2, device, _with_buffers(int(re.search(r"Set it to (\d+)", first)[1])), tmp_path)
        one_layer = _with_buffers(2)._replace(routes=("0",) * 3)
        assert torch.equal(*(launch(train, 2, device, one_layer, tmp_path)[0] for launch in (stock, patched)))
        frugal = _with_buffers(2, stage3_max_reuse_distance=0)
        patched(train, 2, device, frugal, tmp_path)
        patched(_gather_all, 2, device, frugal, tmp_path)
