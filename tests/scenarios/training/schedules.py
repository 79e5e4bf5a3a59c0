"""Early stopping, plateau schedules, frozen adapters, and a Trainer with a loss of its own."""

import contextlib
import gc
import weakref

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from peft import LoraConfig, get_peft_model
from torch.utils.checkpoint import checkpoint
from transformers import EarlyStoppingCallback, Trainer

import safe_modules
from safe_modules.fixes._repro import Warnings
from safe_modules.fixes._repro.trainer import Regression, quiet_trainer, regression_data
from safe_modules.fixes.fsdp.repro.torch import two_layers
from safe_modules.fixes.training import _adapter_history
from safe_modules.fixes.training.repro.accelerate import rates
from safe_modules.fixes.training.repro.transformers import last_step
from scenarios import fired, patched, stock


class _PatientAtFirst(EarlyStoppingCallback):
    def on_evaluate(self, args, state, control, **kwargs):
        super().on_evaluate(args, state, control, **kwargs)
        control.should_training_stop &= state.global_step >= 6


def _stop_with(device, folder, step, callback, settings):
    settings = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "metric_for_best_model": "loss", **settings}
    extras = {"eval_dataset": regression_data()[:2], "callbacks": [callback]}
    trainer = quiet_trainer(device, folder, Regression(), regression_data(), extras=extras, learning_rate=0, **settings)
    return trainer.train(resume_from_checkpoint=step and f"{folder}/checkpoint-{step}").global_step


def _second_stage(device, folder, change):
    """The steps at which the first stage and the second stop."""

    def build(folder, max_steps):
        settings = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "metric_for_best_model": "loss"}
        settings |= {"learning_rate": 0, "max_steps": max_steps}
        extras = {"eval_dataset": regression_data()[:2], "callbacks": [EarlyStoppingCallback(2)]}
        return quiet_trainer(device, folder, Regression(), regression_data(), extras=extras, **settings)

    trainer = build(folder / "first", 8)
    first = trainer.train().global_step
    if change != "the same Trainer":
        trainer = build(folder / "first", 12) if change == "more steps" else build(folder / "second", 8)
    return first, trainer.train(resume_from_checkpoint=f"{folder}/first/checkpoint-{first}").global_step


def _plateau(optimizer, patience):
    return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=patience)


def _first_cuts(device):
    """For each way to give a patience, the evaluation at which the rate is first cut."""
    accelerator, warnings, cuts = Accelerator(cpu=device == "cpu"), Warnings(), {}
    ranks = accelerator.num_processes
    patiences = {"multiplied": 3 * ranks, "ten": 5 * ranks, "exact": 4 * ranks - 1, "default": None}
    for name, patience in (patiences | {"handed on": 4 * ranks - 1, "set later": 3}).items():
        optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=1.0)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **{"patience": patience} if patience else {})
        plateau = _plateau(optimizer, patience) if name in ("handed on", "set later") else plateau
        plateau.patience += 4 * (name == "set later")
        _, scheduler = accelerator.prepare(optimizer, plateau)
        while optimizer.param_groups[0]["lr"] == 1:
            scheduler.step(1.0)
            cuts[name] = cuts.get(name, 0) + 1
    return cuts, warnings.text


def _decorate_with_disable_adapter(device):
    model = get_peft_model(two_layers(device), LoraConfig(r=2, target_modules=["0"]))
    is_enabled = model.disable_adapter()(lambda: model.get_model_status().enabled)
    return [is_enabled(), is_enabled(), model.get_model_status().enabled]


def _switches_kept_by_a_running_loss(device):
    """Also whether a graph that is retained is recomputed with its adapter both times."""
    model = get_peft_model(two_layers(device), LoraConfig(r=2, target_modules=["0"], init_lora_weights=False))
    inputs, total = torch.ones(model.base_model.model[0].in_features, device=device, requires_grad=True), 0
    for _ in range(5):
        loss = checkpoint(model, inputs, use_reentrant=True).sum()
        with model.disable_adapter():
            gradients = []
            for retains in (True, False):
                inputs.grad = None
                loss.backward(retain_graph=retains)
                gradients.append(inputs.grad)
        total += loss
    return len(_adapter_history._eras), torch.equal(*gradients)


def _is_another_model_freed(device):
    """While a checkpointed loss that has had no backward is kept."""
    model, other = (get_peft_model(two_layers(device), LoraConfig(r=2, target_modules=["0"])) for _ in range(2))
    inputs = torch.ones(model.base_model.model[0].in_features, device=device, requires_grad=True)
    loss, layer = checkpoint(model, inputs, use_reentrant=True), weakref.ref(other.base_model.model[0])
    with other.disable_adapter():
        pass
    del other
    gc.collect()
    return layer() is None and loss.requires_grad


def _step_a_linear_schedule(device):
    optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=1.0)
    _, scheduler = Accelerator(cpu=device == "cpu").prepare(optimizer, torch.optim.lr_scheduler.LinearLR(optimizer))
    scheduler.step()
    return scheduler.get_last_lr(), fired()


def _trainable_around_a_block(device, habit):
    model = get_peft_model(two_layers(device), LoraConfig(r=2, target_modules=["0", "2"]))
    model.add_adapter("other", LoraConfig(r=2, target_modules=["0"]))
    for name, parameter in model.named_parameters():
        if habit in ("freezes", "raises", "nests") and "lora_A" in name:
            parameter.requires_grad_(False)
        if habit == "trains both" and "lora" in name:
            parameter.requires_grad_()

    def trainable():
        return [name for name, each in model.named_parameters() if each.requires_grad]

    before = trainable()
    inner = model.disable_adapter if habit == "nests" else contextlib.nullcontext
    with contextlib.suppress(KeyError), model.disable_adapter(), inner():
        if habit == "switches inside":
            model.set_adapter("other")
        if habit == "raises":
            raise KeyError
    return before, trainable(), set(fired())


class _WithItsOwnLoss(Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


def _status_of_eval_loss(device, folder, kind):
    quiet_trainer(device, folder, Regression(), None, kind).evaluate(regression_data()[:3])
    return next(each[1:] for each in safe_modules.status() if each.id == "transformers.uneven-eval-loss")


class TestSchedules:
    @pytest.mark.parametrize("patiences", [(3,), (5, 3)], ids=["one callback", "two callbacks"])
    @pytest.mark.parametrize("step", [2, 4], ids=["while it counts", "after it has stopped"])
    def test_early_stopping_stops_where_it_would_have(self, device, tmp_path, step, patiences):
        assert stock(last_step, 2, device, tmp_path, None, patiences) == [4, 4]
        assert patched(last_step, 2, device, tmp_path, step, patiences) == [4, 4]

    @pytest.mark.parametrize(
        ("callback", "settings"),
        [(EarlyStoppingCallback(5), {"eval_on_start": True}), (_PatientAtFirst(1), {})],
        ids=["evaluated at the start", "a subclass that waits"],
    )
    def test_early_stopping_does_not_end_a_resumed_run_too_soon(self, device, tmp_path, callback, settings):
        unbroken = stock(_stop_with, 1, device, tmp_path, None, callback, settings)
        assert patched(_stop_with, 1, device, tmp_path, 3, callback, settings) == unbroken

    def test_early_stopping_takes_a_new_patience(self, device, tmp_path):
        stock(last_step, 1, device, tmp_path, None)
        assert patched(last_step, 1, device, tmp_path, 4, (5,)) == [6]

    @pytest.mark.parametrize(
        "options",
        [{}, {"step_scheduler_with_optimizer": False}, {"dataloader_config": DataLoaderConfiguration(True)}],
        ids=["default", "stepped by hand", "split batches"],
    )
    def test_a_plateau_schedule_is_that_of_one_process(self, device, options):
        assert patched(rates, 3, device, options) == [[1.0] * 5 + [0.5]] * 3

    def test_a_patience_that_allows_for_the_ranks_is_left_alone(self, device):
        before, after = (launch(_first_cuts, 2, device)[0][0] for launch in (stock, patched))
        del before["default"], after["default"]
        assert after == before

    def test_the_default_patience_is_repaired_and_others_are_warned_of(self, device):
        cuts, warnings = patched(_first_cuts, 2, device)[0]
        assert cuts["default"] == 12 and "step_scheduler_with_optimizer=False" in warnings

    @pytest.mark.parametrize("change", ["more steps", "another folder", "the same Trainer"])
    def test_a_second_stage_trains_after_an_early_stop(self, device, tmp_path, change):
        expected = stock(_second_stage, 1, device, tmp_path / "stock", change)
        assert patched(_second_stage, 1, device, tmp_path / "patched", change) == expected

    def test_a_kept_loss_holds_no_other_models_layers(self, device):
        assert patched(_is_another_model_freed, 1, device) == [True]

    def test_other_schedules_step_as_before(self, device):
        assert patched(_step_a_linear_schedule, 2, device) == stock(_step_a_linear_schedule, 2, device)

    @pytest.mark.parametrize("habit", ["freezes", "trains both", "raises", "nests"])
    def test_disable_adapter_leaves_trainable_what_was(self, device, habit):
        before, after, _ = patched(_trainable_around_a_block, 1, device, habit)[0]
        assert after == before

    @pytest.mark.parametrize("habit", ["plain", "switches inside"])
    def test_disable_adapter_is_otherwise_as_before(self, device, habit):
        job = _trainable_around_a_block, 1, device, habit
        assert patched(*job) == stock(*job)

    def test_a_running_loss_keeps_no_history_of_adapters(self, device):
        assert patched(_switches_kept_by_a_running_loss, 1, device) == [(0, True)]

    def test_disable_adapter_works_as_a_decorator(self, device):
        assert patched(_decorate_with_disable_adapter, 1, device) == [[False, False, True]]

    def test_status_says_where_eval_loss_is_left_alone(self, device, tmp_path):
        state, count, detail = patched(_status_of_eval_loss, 1, device, tmp_path, _WithItsOwnLoss)[0]
        assert (state, count) == ("active", 0) and detail.startswith("off for _WithItsOwnLoss")
        assert patched(_status_of_eval_loss, 1, device, tmp_path, Trainer)[0][2] == ""
