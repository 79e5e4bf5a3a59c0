"""What a resume cannot make exact, what it costs, and checkpoints that others wrote."""

import shutil
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import WeightedRandomSampler
from transformers import Trainer, TrainerCallback

from safe_modules.fixes._repro import Warnings
from safe_modules.fixes._repro.trainer import Regression, quiet_trainer, regression_data, weights
from safe_modules.fixes.data import _data_order
from safe_modules.fixes.data.repro import transformers as data_repros
from safe_modules.fixes.data.repro.accelerate import prepared
from scenarios import fired, patched, stock

FIXTURES = Path(__file__).parents[2] / "fixtures" / "format-1" / "trainer"


def _resume_with_masks(device, folder):
    warnings = Warnings()
    return data_repros.train_with_draws(device, folder, True).tolist(), warnings.text


def _train_with_dropout(device, folder, step, settings):
    warnings = Warnings()
    trainer = quiet_trainer(device, folder, Regression(), regression_data(), max_steps=20, save_steps=4, **settings)
    trainer.train(resume_from_checkpoint=step and f"{folder}/checkpoint-{step}")
    return weights(trainer.model).tolist(), set(fired()), warnings.text


class _Weighted(Trainer):
    def _get_train_sampler(self, *_):
        return WeightedRandomSampler([1.0] * 32, 32, generator=torch.Generator().manual_seed(self.args.data_seed))


class _Preview(TrainerCallback):
    def on_step_end(self, args, state, control, train_dataloader, **kwargs):
        if state.global_step == 3:
            next(iter(train_dataloader))


def _train_on_weighted_samples(device, folder, step, seed):
    settings = {"max_steps": 10, "save_steps": 5, "data_seed": seed}
    trainer = quiet_trainer(
        device, folder, Regression(), regression_data(), _Weighted, {"callbacks": [_Preview()]}, **settings
    )
    trainer.train(resume_from_checkpoint=step and f"{folder}/checkpoint-{step}")
    return weights(trainer.model).tolist()


def _skip_with_another_batch(device, folder, skipped):
    accelerator, warnings = Accelerator(cpu=device == "cpu"), Warnings()
    loader = prepared(accelerator, range(64))
    if skipped:
        accelerator.load_state(folder)
        accelerator.skip_first_batches(loader, skipped)
    else:
        for _ in zip(range(3), batches := iter(loader), strict=False):
            accelerator.save_state(folder)
        batches.close()
    return warnings.text


class TestResumeTrainer:
    def test_a_checkpoint_that_stock_wrote_resumes_as_on_stock_with_one_warning(self, device, tmp_path):
        stock(data_repros.train_with_draws, 1, device, tmp_path, False)
        got, warnings = patched(_resume_with_masks, 1, device, tmp_path)[0]
        assert got == stock(_resume_with_masks, 1, device, tmp_path)[0][0]
        assert warnings.count("does not hold its epoch's random numbers") == 1 == len(warnings.splitlines())

    def test_stock_resumes_from_ours(self, device, tmp_path):
        unbroken = patched(_train_with_dropout, 2, device, tmp_path, None, {})
        assert stock(_train_with_dropout, 2, device, tmp_path, 4, {}) == unbroken

    def test_a_callback_may_preview_a_batch(self, device, tmp_path):
        unbroken = patched(_train_on_weighted_samples, 1, device, tmp_path, None, 0)
        assert patched(_train_on_weighted_samples, 1, device, tmp_path, 5, 0) == unbroken

    def test_a_samplers_new_seed_stands(self, device, tmp_path):
        unbroken = patched(_train_on_weighted_samples, 1, device, tmp_path, None, 0)
        job = _train_on_weighted_samples, 1, device, tmp_path, 5, 1
        assert patched(*job) == stock(*job) != unbroken

    def test_a_short_last_window_resumes_exactly_or_with_a_warning(self, device, tmp_path):
        settings = {"gradient_accumulation_steps": 3}
        unbroken = patched(_train_with_dropout, 1, device, tmp_path, None, settings)[0][0]
        resumed, _, warnings = patched(_train_with_dropout, 1, device, tmp_path, 4, settings)[0]
        assert (resumed == unbroken) != ("takes no step" in warnings)

    @pytest.mark.parametrize("workers", [0, 1])
    def test_a_resume_that_draws_nothing_needs_no_repair(self, device, tmp_path, workers):
        settings = {"dataloader_num_workers": workers, "dataloader_pin_memory": False}
        unbroken = patched(_train_with_dropout, 2, device, tmp_path, None, settings)
        for step in (4, 8):  # Inside an epoch, and at its end.
            assert patched(_train_with_dropout, 2, device, tmp_path, step, settings) == unbroken

    @pytest.mark.parametrize("saved_by", [patched, stock])
    @pytest.mark.parametrize(
        ("world_size", "settings", "words"),
        [
            (1, {}, ["repeats about 6 examples", "gradient_accumulation_steps 4"]),
            (2, {"gradient_accumulation_steps": 2}, ["skips about 12 examples", "gradient_accumulation_steps 2"]),
        ],
    )
    def test_another_global_batch_gets_a_warning(self, device, tmp_path, saved_by, world_size, settings, words):
        saved_by(data_repros.train_at_a_batch_size, 2, device, tmp_path, False, {})
        _, warnings = patched(data_repros.train_at_a_batch_size, world_size, device, tmp_path, True, settings)[0]
        assert [warnings.count(each) for each in words] == [1, 1], warnings

    @pytest.mark.parametrize("settings", [{"gradient_accumulation_steps": 2}, {"ignore_data_skip": True}], ids=str)
    def test_the_same_global_batch_on_fewer_ranks_gets_none(self, device, tmp_path, settings):
        patched(data_repros.train_at_a_batch_size, 2, device, tmp_path, False, {})
        assert (
            "global batch" not in patched(data_repros.train_at_a_batch_size, 1, device, tmp_path, True, settings)[0][1]
        )

    @pytest.mark.parametrize(("skipped", "warned"), [(3, 1), (6, 0)])
    def test_a_loop_that_skips_by_the_old_global_batch_gets_a_warning(self, device, tmp_path, skipped, warned):
        patched(_skip_with_another_batch, 2, device, tmp_path, 0)
        assert patched(_skip_with_another_batch, 1, device, tmp_path, skipped)[0].count("repeats 6 examples") == warned

    def test_stored_files_of_format_1_open(self, device, tmp_path):
        stock(data_repros.train_at_a_batch_size, 1, device, tmp_path, False, {})
        shutil.copytree(FIXTURES, tmp_path / "checkpoint-3", dirs_exist_ok=True)
        (saved,) = _data_order.read(FIXTURES, 0)
        assert (saved["global_batch"], saved["ranks"], saved["unfinished"]["batches"]) == (4, 2, 3)
        assert (
            "the global batch was 4" in patched(data_repros.train_at_a_batch_size, 1, device, tmp_path, True, {})[0][1]
        )
