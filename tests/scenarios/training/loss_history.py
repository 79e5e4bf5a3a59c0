"""A job that turns the fixes of the loss on or off at a resume."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

import safe_modules
from safe_modules.fixes._repro import Warnings
from safe_modules.fixes._repro.trainer import quiet_trainer, token_data
from safe_modules.fixes.training._history import FILE, SCALE, WEIGHTING
from safe_modules.fixes.training.repro.transformers import causal_model, classifier
from scenarios import patched, stock

FIXTURES = Path(__file__).parents[2] / "fixtures"
OFF = {"unpatched": "all", "patched": (), "no scale": SCALE, "neither": (SCALE, WEIGHTING)}
ROWS = [torch.full((4,), 3 + number % 2) for number in range(32)]


class _Waiting(Trainer):
    def save_model(self, *args, **kwargs):
        """In older releases a rank may look for the best folder before rank 0 has made it."""
        super().save_model(*args, **kwargs)
        dist.barrier()


class _FirstBest(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        self.best = state.best_metric
        self.logged = [each["eval_loss"] for each in state.log_history if "eval_loss" in each]


def _leg(device, folder, how, steps, gets_better, also_off=(), only_looks=False):
    """Evaluates and saves at each step, and keeps one checkpoint beside the best."""
    safe_modules.patch_all(exclude=[*([OFF[how]] if isinstance(OFF[how], str) else OFF[how]), *also_off], strict=True)
    warnings = Warnings()
    data = [{"input_ids": row, "labels": row[0] - 3} for row in ROWS]
    held_out = [{**row, "labels": row["labels"] if gets_better else 1 - row["labels"]} for row in data[:7]]
    settings = {"max_steps": steps, "eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "save_total_limit": 1}
    settings |= {"load_best_model_at_end": True, "lr_scheduler_type": "reduce_lr_on_plateau", "learning_rate": 1e-3}
    extras = {"eval_dataset": held_out, "callbacks": [EarlyStoppingCallback(100)]}
    trainer = quiet_trainer(device, folder, classifier(), data, _Waiting, extras, **settings)
    trainer.add_callback(first := _FirstBest())
    trainer.train(resume_from_checkpoint=steps > 1 or None)
    if only_looks:
        return first.best, first.logged
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    return os.path.basename(trainer.state.best_model_checkpoint), scheduler.num_bad_epochs, warnings.text


def _eval_loss(device, folder, off):
    safe_modules.patch_all(exclude=off, strict=True)
    data = [{"input_ids": row, "labels": row[0] - 3} for row in ROWS[:8]]
    return quiet_trainer(device, folder, classifier(), None, per_device_eval_batch_size=3).evaluate(data)["eval_loss"]


def _right_model(device, folder):
    quiet_trainer(device, folder, causal_model(), token_data(), max_steps=1, gradient_accumulation_steps=2).train()


class TestLossHistory:
    @pytest.mark.parametrize(
        ("first", "then", "gets_better"),
        [("unpatched", "patched", False), ("patched", "no scale", True), ("patched", "neither", True)],
    )
    def test_the_best_checkpoint_stays_the_best(self, device, tmp_path, first, then, gets_better):
        stock(_leg, 2, device, tmp_path, first, 1, gets_better)
        best, bad_evaluations, warnings = stock(_leg, 2, device, tmp_path, then, 3, gets_better)[0]
        assert (best, bad_evaluations) == (("checkpoint-3", 0) if gets_better else ("checkpoint-1", 2))
        assert (tmp_path / best).is_dir()
        assert SCALE in warnings and "the loss" in warnings

    def test_a_patched_job_with_no_manifests_is_not_taken_for_an_unpatched_one(self, device, tmp_path):
        stock(_leg, 2, device, tmp_path, "patched", 1, False, ["transformers.torn-checkpoint"])
        best, _, warnings = stock(_leg, 2, device, tmp_path, "patched", 2, False, ["transformers.torn-checkpoint"])[0]
        assert best == "checkpoint-1" and "unpatched" not in warnings and "another scale" not in warnings

    def test_a_job_that_drops_safe_modules_finds_its_best_checkpoint(self, device, tmp_path):
        stock(_leg, 2, device, tmp_path, "patched", 1, True)
        assert stock(_leg, 2, device, tmp_path, "unpatched", 3, True)[0][:2] == ("checkpoint-3", 0)

    def test_the_best_is_found_in_the_log_in_the_file_and_after_a_resume(self, device, tmp_path):
        stock(_leg, 2, device, tmp_path, "patched", 1, True)
        state = json.loads((tmp_path / "checkpoint-1" / "trainer_state.json").read_text())
        assert state["best_metric"] in [each.get("eval_loss") for each in state["log_history"]]
        best, logged = stock(_leg, 2, device, tmp_path, "patched", 2, True, (), True)[0]
        assert logged == [best] != [state["best_metric"]]

    @pytest.mark.parametrize(("version", "stored"), [(1, 5.0), (2, 10.0)])
    @pytest.mark.parametrize("how", ["patched", "neither"])
    def test_each_format_is_read(self, device, tmp_path, version, stored, how):
        stock(_leg, 2, device, tmp_path, "unpatched", 1, True)
        state = json.loads((path := tmp_path / "checkpoint-1" / "trainer_state.json").read_text())
        path.write_text(json.dumps({**state, "best_metric": stored}))
        shutil.copy(FIXTURES / f"format-{version}" / FILE, tmp_path / "checkpoint-1")
        if how == "patched":
            assert stock(_leg, 2, device, tmp_path, how, 2, True, (), True)[0][0] == 5
        else:
            _, _, warnings = stock(_leg, 2, device, tmp_path, how, 2, True)[0]
            assert "5, is compared as 10," in warnings and f"written with {SCALE} on" in warnings

    def test_the_weighting_does_not_change_the_scale(self, device, tmp_path):
        unpatched, weighted = (stock(_eval_loss, 2, device, tmp_path, off)[0] for off in ("all", SCALE))
        assert weighted == pytest.approx(unpatched, rel=0.05)

    def test_a_job_whose_numbers_are_stocks_gets_no_file(self, device, tmp_path):
        patched(_right_model, 1, device, tmp_path)
        assert (tmp_path / "checkpoint-1").is_dir() and not list(tmp_path.rglob(FILE))
