"""Epochs that a sampler or a dataset never hears of, and streams that are padded or divided twice."""

import os
import pickle
import types

import numpy
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader, DistributedSampler

from safe_modules.fixes._repro import Warnings
from safe_modules.fixes.data.repro.accelerate import Epochs, Numbers, gathered, prepared, read
from scenarios import fired, patched, stock


def _sample(device, habit):
    sampler, warnings, orders = DistributedSampler(range(16), shuffle=habit != "does not shuffle"), Warnings(), []
    loader = DataLoader(range(16), sampler=sampler)
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    if habit == "peeks, and makes one pass":
        next(iter(loader))
    for epoch in range(1 if habit.startswith("peeks") else 3):
        if habit == "calls set_epoch":
            sampler.set_epoch(epoch // 2)
        sampler.epoch += habit == "sets the attribute"
        with torch.set_grad_enabled(habit != "evaluates"):
            orders.append([int(batch) for batch in loader if habit == "validates" or not optimizer.step()])
        optimizer.step()
    return orders, warnings.text


def _dataset_epochs(device, dispatches, own_offset):
    config, dataset, seen = DataLoaderConfiguration(False, dispatches, use_seedable_sampler=True), Epochs(), []
    accelerator = Accelerator(cpu=device == "cpu", dataloader_config=config)
    loader = prepared(accelerator, dataset, shuffle=True)
    for epoch in range(3):
        if own_offset:
            dataset.set_epoch(epoch + own_offset)
        seen.append({int(batch.max()) for batch in loader})
    return seen, set(fired())


class _Resampled(Epochs):
    def __init__(self):
        self.calls = []

    def set_epoch(self, epoch):
        self.calls.append(epoch)


class _WithATotal(_Resampled):
    def set_epoch(self, epoch, total):
        super().set_epoch(epoch / total)


def _calls_by_the_script(device, kind, arguments):
    config, dataset = DataLoaderConfiguration(use_seedable_sampler=True), kind()
    loader = prepared(Accelerator(cpu=device == "cpu", dataloader_config=config), dataset, shuffle=True)
    for epoch in range(3):
        loader.set_epoch(epoch)
        dataset.set_epoch(epoch, *arguments)
        list(loader)
    return dataset.calls, fired()


class _Slices(Epochs):
    def __init__(self):
        self.source = Epochs()

    def set_epoch(self, epoch):
        self.source.set_epoch(epoch)

    def __getitem__(self, index):
        return self.source[index]


class _WithAHelper(Epochs):
    def __init__(self):
        self.shared = types.SimpleNamespace(value=0)

    def set_epoch(self, epoch):
        self.shared.value = epoch

    def __getitem__(self, index):
        return self.shared.value


class _ShuffledInPlace(Epochs):
    def __init__(self):
        self.order = numpy.arange(len(self))

    def set_epoch(self, epoch):
        numpy.random.default_rng(epoch).shuffle(self.order)

    def __getitem__(self, index):
        return self.order[index]


def _told_by_the_script(device, kind, first):
    config, dataset, seen = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0), kind(), []
    loader = prepared(Accelerator(cpu=device == "cpu", dataloader_config=config), dataset, shuffle=True)
    for epoch in range(first, first + 3):
        dataset.set_epoch(epoch)
        seen.append([batch.tolist() for batch in loader])
    return seen


def _told_before_prepare(device, kind):
    config, dataset, method = DataLoaderConfiguration(use_seedable_sampler=True), kind(), kind.set_epoch
    dataset.set_epoch(3)
    loader = prepared(Accelerator(cpu=device == "cpu", dataloader_config=config), dataset, shuffle=True)
    return [{int(batch.max()) for batch in loader} for _ in range(2)], kind.set_epoch is method, list(vars(dataset))


def _gather_several_rows_each(device):
    accelerator = Accelerator(cpu=device == "cpu", dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
    with torch.inference_mode():
        loader = prepared(accelerator, Numbers(7))
    return [accelerator.gather_for_metrics(batch.repeat_interleave(3)).tolist() for batch in loader]


def _descriptors_of_many_loaders(device):
    accelerator = Accelerator(cpu=device == "cpu", dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
    before = len(os.listdir("/proc/self/fd"))
    loaders = [prepared(accelerator, Numbers(7), num_workers=1) for _ in range(20)]
    return len(os.listdir("/proc/self/fd")) - before, list(pickle.loads(pickle.dumps(loaders[0].dataset)))


def _gather_each(device, counts, workers, split_batches):
    warnings = Warnings()
    return [gathered(device, count, workers, split_batches) for count in counts], warnings.text


class TestEpochs:
    def test_a_sampler_that_repeats_itself_gets_one_warning_and_nothing_changes(self, device):
        orders, warnings = patched(_sample, 2, device, "forgets")[0]
        assert orders == stock(_sample, 2, device, "forgets")[0][0] and warnings.count("set_epoch") == 1

    @pytest.mark.parametrize(
        "habit",
        [
            "calls set_epoch",
            "sets the attribute",
            "evaluates",
            "validates",
            "does not shuffle",
            "peeks, and makes one pass",
        ],
    )
    def test_other_samplers_get_none(self, device, habit):
        assert patched(_sample, 2, device, habit)[0][1] == ""

    @pytest.mark.parametrize("dispatches", [False, True])
    def test_a_dataset_is_told_its_epoch(self, device, dispatches):
        assert patched(_dataset_epochs, 2, device, dispatches, 0)[0][0] == [{0}, {1}, {2}]

    def test_telling_it_is_counted(self, device):
        assert patched(_dataset_epochs, 2, device, False, 0)[0][1] == {"accelerate.dataset-epoch"}

    def test_a_script_that_tells_it_keeps_its_own_numbers(self, device):
        assert patched(_dataset_epochs, 2, device, False, 5)[0] == ([{5}, {6}, {7}], set())

    @pytest.mark.parametrize(("kind", "arguments"), [(_Resampled, ()), (_WithATotal, (3,))])
    def test_and_gets_no_further_calls(self, device, kind, arguments):
        job = _calls_by_the_script, 2, device, kind, arguments
        assert patched(*job) == stock(*job)

    @pytest.mark.parametrize(("kind", "first"), [(_WithAHelper, 1), (_ShuffledInPlace, 0)])
    def test_nor_does_one_whose_epoch_is_no_attribute(self, device, kind, first):
        job = _told_by_the_script, 2, device, kind, first
        assert patched(*job) == stock(*job)

    @pytest.mark.parametrize("kind", [Epochs, _Slices])
    def test_a_dataset_that_was_told_before_prepare_is_left_as_it_is(self, device, kind):
        assert patched(_told_before_prepare, 2, device, kind) == stock(_told_before_prepare, 2, device, kind)

    def test_several_rows_for_each_example_are_gathered_as_before(self, device):
        assert patched(_gather_several_rows_each, 2, device) == stock(_gather_several_rows_each, 2, device)

    def test_counting_rows_leaks_no_file_and_lets_a_stream_be_pickled(self, device):
        opened, rows = patched(_descriptors_of_many_loaders, 2, device)[0]
        assert opened <= 2 and rows == [0, 1, 4, 5]

    @pytest.mark.parametrize(("world_size", "workers", "split_batches"), [(2, 0, False), (3, 1, False), (2, 0, True)])
    def test_a_streams_padding_stays_out_of_the_metrics(self, device, world_size, workers, split_batches):
        counts = [1, 5, 7, 12]
        for rows, _ in patched(_gather_each, world_size, device, counts, workers, split_batches):
            assert rows == [list(range(count)) for count in counts]

    @pytest.mark.parametrize(("count", "warned"), [(5, 1), (8, 0)])
    def test_several_workers_padding_gets_a_warning(self, device, count, warned):
        rows, warnings = patched(_gather_each, 2, device, [count], 2, False)[0]
        assert rows == stock(_gather_each, 2, device, [count], 2, False)[0][0]
        assert warnings.count("at most one worker") == warned

    @pytest.mark.parametrize("dispatches", [False, True])
    def test_a_stream_that_is_divided_twice_gets_a_warning(self, device, dispatches):
        rows, warnings = patched(read, 2, device, 2, dispatches)[0]
        assert len(rows) == 4 and warnings.count("split_dataset_by_node") == 1

    def test_a_stream_that_is_divided_once_gets_none(self, device):
        assert [(len(rows), warnings) for rows, warnings in patched(read, 2, device, 1)] == [(8, ""), (8, "")]
