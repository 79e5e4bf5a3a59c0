"""Every example once, and the smaller faults of accelerate, gloo and peft."""

import datetime
import time

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from transformers import Trainer, TrainerCallback

import safe_modules
from safe_modules.fixes._repro import Warnings
from safe_modules.fixes._repro.ranks import random_tensor
from safe_modules.fixes._repro.trainer import quiet_trainer
from safe_modules.fixes.data.repro import accelerate as data_repros
from safe_modules.fixes.data.repro.accelerate import prepared
from safe_modules.fixes.data.repro.transformers import DATA, EXAMPLES, GROUPING, Recorder, batches, pad
from safe_modules.fixes.training.repro import accelerate as training_repros
from safe_modules.fixes.training.repro import peft as peft_repros
from scenarios import fired, patched, stock
from scenarios.accidents import restart


def _with_report(device, function, *args):
    warnings = Warnings()
    return function(device, *args), fired(), warnings.text


def _evaluated(device, folder):
    trainer = quiet_trainer(device, folder, model := Recorder(), None, extras={"data_collator": pad}, **GROUPING)
    torch.manual_seed(dist.get_rank())
    trainer.evaluate(DATA)
    return [number for batch in model.seen for number in batch]


def _main_rank_looks_alone(device):
    accelerator = Accelerator(cpu=device == "cpu", dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True))
    if accelerator.is_main_process:
        next(iter(prepared(accelerator, range(10), shuffle=True)))
    return data_repros.epochs(device, True)


def _mixed_batches(device):
    accelerator = Accelerator(cpu=device == "cpu")
    examples = [{"id": n, "about": {"name": str(n)}} for n in range(3)]
    (batch,) = (accelerator.gather_for_metrics(batch) for batch in prepared(accelerator, examples))
    return batch["id"].tolist(), batch["about"], accelerator.gather_for_metrics({"sentence": "one for each rank"})


def _dicts_with_other_keys(device):
    accelerator = Accelerator(cpu=device == "cpu")
    return accelerator.gather_for_metrics({str(accelerator.process_index): ["text"]})


def _dicts_of_single_values(device):
    accelerator = Accelerator(cpu=device == "cpu")
    rank = accelerator.process_index
    ragged = accelerator.gather_for_metrics({"tokens": torch.ones(1, rank + 1)}, use_gather_object=True)
    tensors = accelerator.gather_for_metrics({"rank": torch.tensor([rank], device=accelerator.device)})
    values = accelerator.gather_for_metrics({"task": "qa", "score": rank / 2, "note": None})
    assert len(accelerator.gather_for_metrics({"text": "a", "best": None if rank else torch.ones(1)})["best"]) == 2
    return [row.tolist() for row in ragged["tokens"]], tensors["rank"].tolist(), values


class _Backwards(Trainer):
    def _get_eval_sampler(self, dataset):
        return range(len(dataset))[::-1]


def _predicted_by_a_subclass(device, folder):
    trainer = quiet_trainer(device, folder, Recorder(), None, _Backwards, {"data_collator": pad}, **GROUPING)
    return trainer.predict(DATA[:4]).predictions.tolist()


def _strided(device):
    group = dist.new_group(backend="gloo")
    views = (lambda x: x[:, 0], lambda x: x[::2, 1:], lambda x: x.t()[1:], lambda x: x)
    for view in views:
        for collective in (dist.all_reduce, lambda *a, **k: dist.broadcast(*a, src=1, **k)):
            got, expected = (random_tensor(4, 3, seed=dist.get_rank(), device=device) for _ in range(2))
            work = collective(view(got), group=group, async_op=True)
            collective(copy := view(expected).clone(memory_format=torch.contiguous_format), group=group)
            work.wait()
            view(expected).copy_(copy)
            assert torch.equal(got, expected)


def _transposed_alike(device):
    dist.all_reduce(tensor := random_tensor(64, 32, seed=dist.get_rank()).t(), group=dist.new_group(backend="gloo"))
    return tensor.tolist(), fired()


def _transposed_with_rank_0_unpatched(device):
    if dist.get_rank():
        safe_modules.patch_all()
    dist.all_reduce(tensor := torch.arange(6.0).view(2, 3).t(), group=dist.new_group(backend="gloo"))
    return tensor.tolist()


def _waited_for_with_a_timeout(device):
    group, sums = dist.new_group(backend="gloo"), []
    for tensor in (torch.ones(2, 3, 4, 4).to(memory_format=torch.channels_last), torch.ones(4, 3)[:, 0]):
        work = dist.all_reduce(tensor, group=group, async_op=True)
        assert work.wait(datetime.timedelta(seconds=60)) and work.is_completed()
        sums.append((tensor.mean().item(), work.get_future().wait()[0].mean().item()))
    return sums


def _expanded_in_a_group_of_one(device):
    dist.all_reduce(tensor := torch.ones(()).expand(4), group=dist.new_group(backend="gloo"))
    return tensor.tolist()


def _grouped_after_a_restart(device, folder):
    """Rank 0 comes to each epoch after rank 1, and the second attempt shuffles otherwise than the first."""

    class Slow(TrainerCallback):
        def on_epoch_begin(self, args, *others, **kwargs):
            time.sleep(0.5 * (args.process_index == 0))

    for seed in range(2):
        restart()
        extras, settings = {"data_collator": pad, "callbacks": [Slow]}, {"seed": seed, "save_strategy": "no"}
        quiet_trainer(
            device, folder, model := Recorder(), DATA, extras=extras, num_train_epochs=1, **settings | GROUPING
        ).train()
    return model.seen


class _Passing(dist.ProcessGroup):
    def allreduce(self, *args):
        return super().allreduce(*args)


def _through_a_subclass(device):
    group, cpu = _Passing(dist.get_rank(), 2), torch.device("cpu")
    gloo = dist.new_group(backend="gloo")._get_backend(cpu)
    group._register_backend(cpu, dist.ProcessGroup.BackendType.GLOO, gloo)
    # Kept, or gloo's thread frees it: that takes the GIL under a lock, for which the next call waits with the GIL held.
    summing = group.allreduce([total := torch.ones(1)], dist.AllreduceOptions())
    summing.wait()
    group.broadcast([first := torch.tensor([dist.get_rank()])], dist.BroadcastOptions()).wait()
    return total.item(), first.item()


class TestLoaders:
    @pytest.mark.parametrize("world_size", [1, 2])
    def test_length_grouping_resumes_with_the_unbroken_batches(self, device, tmp_path, world_size):
        unbroken = patched(batches, world_size, device, tmp_path)
        for start in (6, 24, 30):
            assert patched(batches, world_size, device, tmp_path, start) == [seen[start:] for seen in unbroken]

    def test_ranks_that_agree_keep_their_order_and_old_checkpoints_warn(self, device, tmp_path):
        expected = stock(_with_report, 2, device, batches, tmp_path / "stock", 0, False)
        assert patched(_with_report, 2, device, batches, tmp_path / "patched", 0, False) == expected
        _, _, warnings = patched(_with_report, 2, device, batches, tmp_path / "stock", 18)[0]
        assert "does not hold its epoch's shuffle" in warnings

    def test_a_grouped_evaluation_sees_every_example(self, device, tmp_path):
        first, second = patched(_evaluated, 2, device, tmp_path)
        assert sorted(first + second) == list(range(EXAMPLES))

    def test_the_seedable_sampler_follows_rank_0_which_may_act_alone(self, device):
        expected = stock(_with_report, 2, device, data_repros.epochs, False)
        assert patched(_with_report, 2, device, data_repros.epochs, False) == expected
        assert patched(_main_rank_looks_alone, 2, device) == [epochs for epochs, _, _ in expected]

    def test_no_warning_for_full_windows_or_an_unsharded_sampler(self, device):
        assert patched(training_repros.last_gradient, 1, device, 8) == [(1, "")]
        assert patched(data_repros.epoch, 2, device, 1) == stock(data_repros.epoch, 2, device, 1)

    def test_gathering_dicts(self, device):
        expected = [0, 1, 2], {"name": ["0", "1", "2"]}, {"sentence": ["one for each rank"] * 2}
        assert patched(_mixed_batches, 2, device) == [expected] * 2

    def test_dicts_whose_keys_differ_are_gathered_as_before(self, device):
        assert patched(_dicts_with_other_keys, 2, device) == stock(_dicts_with_other_keys, 2, device)

    def test_gathering_dicts_of_single_values_and_ragged_tensors(self, device):
        values = {"task": ["qa", "qa"], "score": [0, 0.5], "note": [None, None]}
        assert patched(_dicts_of_single_values, 2, device) == [([[1], [1, 1]], [0, 1], values)] * 2

    def test_predictions_keep_the_sampler_of_a_subclass(self, device, tmp_path):
        assert patched(_predicted_by_a_subclass, 1, device, tmp_path) == [[3, 2, 1, 0]]

    def test_a_process_group_written_in_python_still_works(self, device):
        assert patched(_through_a_subclass, 2, device) == stock(_through_a_subclass, 2, device) == [(2, 0)] * 2

    def test_asynchronous_work_on_a_copy_has_the_interface_of_any_other(self, device):
        assert patched(_waited_for_with_a_timeout, 2, device) == [[(2, 2), (2, 2)]] * 2

    def test_length_grouping_reads_no_shuffle_from_before_a_restart(self, device, tmp_path):
        assert patched(_grouped_after_a_restart, 2, device, tmp_path) == stock(
            _grouped_after_a_restart, 2, device, tmp_path
        )

    def test_a_group_of_one_sends_nothing_through_a_copy(self, device):
        assert patched(_expanded_in_a_group_of_one, 1, device) == [[1] * 4]

    def test_strided_collectives(self, device):
        patched(_strided, 3, device)
        assert patched(_transposed_alike, 3, device) == stock(_transposed_alike, 3, device)

    def test_a_transposed_tensor_is_right_although_a_rank_lacks_the_fix(self, device):
        assert stock(_transposed_with_rank_0_unpatched, 2, device) == [[[0, 6], [2, 8], [4, 10]]] * 2

    @pytest.mark.parametrize("reentrant", [True, False])
    def test_a_block_that_selects_its_own_adapter_is_unchanged(self, device, reentrant):
        got, interventions, _ = patched(_with_report, 1, device, peft_repros.gradients, reentrant, True)[0]
        assert torch.equal(got, stock(peft_repros.gradients, 1, device, reentrant, True)[0]) and not interventions
