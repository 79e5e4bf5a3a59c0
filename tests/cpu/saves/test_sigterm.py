"""Trainer's save on SIGTERM holds all of its step's work, and is never lost by waiting for that."""

import contextlib
import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback

from safe_modules.fixes._repro.trainer import Regression, quiet_trainer, regression_data, weights
from safe_modules.fixes.saves.repro import die
from safe_modules.fixes.saves.repro.transformers import HAS_SAVES_ON_A_SIGNAL, preempt, train
from safe_modules.testing import RankFailure
from scenarios import patched, stock

pytestmark = pytest.mark.skipif(not HAS_SAVES_ON_A_SIGNAL, reason="this transformers does not save on a signal")


def test_a_signal_to_one_rank_stops_all_at_an_exact_checkpoint(tmp_path):
    (_, unbroken), _ = stock(train, 2, "cpu", str(tmp_path / "unbroken"), (), False)
    assert [step for step, _ in patched(train, 2, "cpu", str(tmp_path), (1,), False)] == [2, 2]
    assert not (tmp_path / "checkpoint-2" / "checkpoint-is-incomplete.txt").exists()
    assert torch.equal(patched(train, 2, "cpu", str(tmp_path), (), True)[0][1], unbroken)


def _saved(folder):
    return sorted(path.parent.name for path in Path(folder).glob("*/trainer_state.json"))


def _trainer(device, folder, kind=Trainer, signalled_in=None, callbacks=(), **settings):
    """Its epochs have four steps on two ranks. The last rank gets the signal."""

    class Scheduler(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step + 1 == signalled_in and args.process_index == args.world_size - 1:
                preempt(trainer)

    settings = {"max_steps": 10, "per_device_train_batch_size": 4, "save_strategy": "no", "logging_steps": 1} | settings
    extras = {"eval_dataset": regression_data()[:4], "callbacks": [Scheduler(), *callbacks]}
    trainer = quiet_trainer(
        device, str(folder), Regression(), regression_data(), kind, extras, enable_jit_checkpoint=True, **settings
    )
    return trainer


class _Pruning(TrainerCallback):
    def on_step_end(self, *args, model, **kwargs):
        model.layers[0].weight.data[:, 0] = 0


class _Shrinking(TrainerCallback):
    def on_epoch_end(self, *args, model, **kwargs):
        model.layers[0].weight.data *= 0.9


class _SavingNever(TrainerCallback):
    def on_evaluate(self, args, state, control, **kwargs):
        control.should_save = False


class _OwnEvaluation(Trainer):
    def _maybe_log_save_evaluate(self, *args, **kwargs):
        self.model.layers[0].bias.data *= 0.9


PLATEAU = {
    "lr_scheduler_type": "reduce_lr_on_plateau",
    "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9, "factor": 0.5},
    "metric_for_best_model": "loss",
}
BY_STEPS = {"eval_strategy": "steps", "eval_steps": 2}
# The step of the signal, and the job.
JOBS = {
    "a callback that prunes": (3, {"callbacks": [_Pruning()]}),
    "a callback at the epoch's end": (4, {"callbacks": [_Shrinking()]}),
    "an evaluation in the step": (6, PLATEAU | BY_STEPS),
    "an evaluation in the epoch's last step": (4, PLATEAU | BY_STEPS),
    "an evaluation at the epoch's end": (4, PLATEAU | {"eval_strategy": "epoch"}),
    "a regular save": (6, PLATEAU | BY_STEPS | {"save_strategy": "steps", "save_steps": 6}),
    "a cancelled save": (6, BY_STEPS | {"save_strategy": "steps", "save_steps": 6, "callbacks": [_SavingNever()]}),
    "a subclass's own evaluation": (3, {"kind": _OwnEvaluation}),
}


def _run(device, folder, name, signalled_in, resume):
    trainer = _trainer(device, folder, signalled_in=signalled_in, learning_rate=0.01, **JOBS[name][1])
    trainer.train(resume_from_checkpoint=resume)
    assert "_maybe_log_save_evaluate" not in vars(trainer)
    logged = [
        (entry["step"], key) for entry in trainer.state.log_history for key in ("loss", "eval_loss") if key in entry
    ]
    return trainer.state.global_step, logged, weights(trainer.model).tolist()


@pytest.mark.parametrize("name", JOBS)
def test_a_resume_lacks_nothing_of_the_saved_step(tmp_path, name):
    step = JOBS[name][0]
    unbroken = stock(_run, 2, "cpu", tmp_path / "unbroken", name, None, False)
    assert [last for last, *_ in patched(_run, 2, "cpu", tmp_path, name, step, False)] == [step, step]
    assert _saved(tmp_path) == [f"checkpoint-{step}"]
    assert patched(_run, 2, "cpu", tmp_path, name, None, True) == unbroken


def _keeping_the_best(device, folder):
    uploaded = []

    class Uploading(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            uploaded.append(state.global_step)

    settings = BY_STEPS | {"save_strategy": "steps", "save_steps": 2, "load_best_model_at_end": True}
    trainer = _trainer(device, folder, signalled_in=4, callbacks=[Uploading()], learning_rate=0.01, **settings)
    trainer.train()
    return uploaded, Path(trainer.state.best_model_checkpoint).name


@pytest.mark.parametrize("launch", [stock, patched])
def test_a_regular_save_that_is_due_is_made(tmp_path, launch):
    assert launch(_keeping_the_best, 1, "cpu", tmp_path) == [([2, 4], "checkpoint-4")]


def _uploads_when_stopping(device, folder):
    uploaded = []

    class Uploading(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = control.should_training_stop

        def on_save(self, args, state, control, **kwargs):
            uploaded.append(state.global_step)

    _trainer(device, folder, signalled_in=3, callbacks=[Uploading()]).train()
    return uploaded


@pytest.mark.parametrize("launch", [stock, patched])
def test_a_callback_sees_that_training_stops(tmp_path, launch):
    assert launch(_uploads_when_stopping, 1, "cpu", tmp_path) == [[3]]


def _raises_when_stopping(device, folder, step):
    class Requeueing(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if control.should_training_stop and state.global_step == step:
                raise InterruptedError

    trainer = _trainer(device, folder, signalled_in=step, callbacks=[Requeueing()])
    with pytest.raises(InterruptedError):
        trainer.train()
    dist.barrier()
    return _saved(folder), trainer.train(resume_from_checkpoint=True).global_step


@pytest.mark.parametrize("step", [3, 4])
def test_a_callback_that_then_raises_leaves_a_checkpoint_and_a_trainer_that_resumes(tmp_path, step):
    assert patched(_raises_when_stopping, 2, "cpu", tmp_path, step) == [([f"checkpoint-{step}"], 10)] * 2


def _raises_on_one_rank(device, folder):
    class Uploading(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if control.should_training_stop and args.process_index == 0:
                raise InterruptedError("the upload failed")

    _trainer(device, folder, signalled_in=3, callbacks=[Uploading()]).train()


def test_a_rank_that_raises_alone_does_not_wait_in_the_save(tmp_path):
    with pytest.raises(RankFailure, match="the upload failed"):
        patched(_raises_on_one_rank, 2, "cpu", tmp_path)


def _killed_in_an_evaluation(device, folder):
    class Killed(Trainer):
        def evaluate(self, *args, **kwargs):
            die()

    _trainer(device, folder, Killed, signalled_in=2, **BY_STEPS).train()


def test_the_save_does_not_wait_for_an_evaluation(tmp_path):
    with pytest.raises(RankFailure):
        patched(_killed_in_an_evaluation, 1, "cpu", tmp_path)
    assert json.loads((tmp_path / "checkpoint-2" / "trainer_state.json").read_text())["global_step"] == 2


def _own_loop(device, folder, method, events, is_signalled=True):
    """Rank 0 alone tells the callbacks, and only of `events`. The signal comes before the third of six steps."""

    def loop(trainer, *args, **kwargs):
        def stops_at(event):
            if event in events and trainer.args.process_index == 0:
                getattr(trainer.callback_handler, event)(trainer.args, trainer.state, trainer.control)
            return trainer.control.should_training_stop

        trainer.create_optimizer_and_scheduler(10)
        trainer.state.max_steps = 10
        for step in range(6):
            if step == 2 and is_signalled:
                preempt(trainer)
            if stops_at("on_step_begin") or stops_at("on_pre_optimizer_step"):
                break
            dist.all_reduce(torch.ones(1))  # As of the gradients.
            trainer.state.global_step += 1
            if stops_at("on_step_end"):
                break
        return trainer.state.global_step

    return _trainer(device, folder, type("OwnLoop", (Trainer,), {method: loop})).train()


@pytest.mark.parametrize("launch", [stock, patched])
@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step"])
def test_a_loop_of_the_scripts_own_saves_as_it_does_unpatched(tmp_path, event, launch):
    assert launch(_own_loop, 1, "cpu", tmp_path, "train", [event]) == [2]
    assert _saved(tmp_path) == ["checkpoint-2"]


def test_such_a_loop_may_call_the_callbacks_on_one_rank(tmp_path):
    assert patched(_own_loop, 2, "cpu", tmp_path, "train", ["on_step_begin", "on_step_end"], False) == [6, 6]


@pytest.mark.parametrize("events", [["on_step_begin"], ["on_step_begin", "on_step_end"]])
def test_an_inner_loop_that_leaves_out_the_steps_work_saves_all_the_same(tmp_path, events):
    assert patched(_own_loop, 1, "cpu", tmp_path, "_inner_training_loop", events) == [3]
    assert _saved(tmp_path) == ["checkpoint-3"]


def _exits_after_the_save(device, folder):
    from transformers.trainer_jit_checkpoint import JITCheckpointCallback

    class Requeueing(JITCheckpointCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            was_signalled = self.jit_manager.is_checkpoint_requested
            super().on_pre_optimizer_step(*args, **kwargs)
            if was_signalled:
                sys.exit(143)

    trainer, callback = _trainer(device, folder, signalled_in=3), Requeueing()
    trainer.remove_callback(JITCheckpointCallback)
    callback.set_trainer(trainer)
    trainer.callback_handler.callbacks.insert(0, callback)
    with contextlib.suppress(SystemExit):
        trainer.train()


@pytest.mark.parametrize("launch", [stock, patched])
def test_a_subclass_of_the_callback_may_exit_after_its_save(tmp_path, launch):
    launch(_exits_after_the_save, 1, "cpu", tmp_path)
    assert _saved(tmp_path) == ["checkpoint-2"]
