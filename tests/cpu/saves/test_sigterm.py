"""Trainer's save on SIGTERM, in its own loop and in a script's."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from safe_modules.fixes._repro.trainer import Regression, quiet_trainer, regression_data
from safe_modules.fixes.saves.repro.transformers import HAS_SAVES_ON_A_SIGNAL, preempt, train
from scenarios import patched, stock

pytestmark = pytest.mark.skipif(not HAS_SAVES_ON_A_SIGNAL, reason="this transformers does not save on a signal")


def test_a_signal_to_one_rank_stops_all_at_an_exact_checkpoint(tmp_path):
    (_, unbroken), _ = stock(train, 2, "cpu", str(tmp_path / "unbroken"), (), False)
    assert [step for step, _ in patched(train, 2, "cpu", str(tmp_path), (1,), False)] == [2, 2]
    assert not (tmp_path / "checkpoint-2" / "checkpoint-is-incomplete.txt").exists()
    assert torch.equal(patched(train, 2, "cpu", str(tmp_path), (), True)[0][1], unbroken)


def _own_loop(device, folder, events, signalled_ranks):
    """Tells the callbacks of `events` alone. The signal comes before the third of six steps."""
    trainer = quiet_trainer(
        device, str(folder), Regression(), regression_data(), enable_jit_checkpoint=True, save_strategy="no"
    )
    trainer.create_optimizer_and_scheduler(6)
    trainer.state.max_steps = 6

    def stops_at(event):
        if event in events:
            getattr(trainer.callback_handler, event)(trainer.args, trainer.state, trainer.control)
        return trainer.control.should_training_stop

    for step in range(6):
        if step == 2 and trainer.args.process_index in signalled_ranks:
            preempt(trainer)
        if stops_at("on_step_begin") or stops_at("on_pre_optimizer_step"):
            break
        dist.all_reduce(torch.ones(1))  # As of the gradients.
        trainer.state.global_step += 1
        if stops_at("on_step_end"):
            break
    return trainer.state.global_step


def _saved(folder):
    return [path.parent.name for path in Path(folder).glob("*/trainer_state.json")]


@pytest.mark.parametrize("launch", [stock, patched])
@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step"])
def test_a_loop_that_reports_no_steps_end_still_saves(tmp_path, event, launch):
    assert launch(_own_loop, 1, "cpu", tmp_path, [event], [0]) == [2]
    assert _saved(tmp_path) == ["checkpoint-2"]


def test_a_loop_that_reports_its_steps_ends_saves_on_all_ranks_at_one(tmp_path):
    assert patched(_own_loop, 2, "cpu", tmp_path, ["on_step_begin", "on_step_end"], [1]) == [3, 3]
    assert _saved(tmp_path) == ["checkpoint-3"]
