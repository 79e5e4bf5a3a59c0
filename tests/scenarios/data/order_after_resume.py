"""The order of the data after a resume."""

import random
import warnings

import numpy
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import Dataset

from safe_modules.fixes._repro import Warnings
from safe_modules.fixes.data.repro import transformers as data_repros
from safe_modules.fixes.data.repro.accelerate import STOPS, batches, prepared
from scenarios import patched, stock

LOADERS = {
    "default": ({}, {}),
    "seedable": ({"use_seedable_sampler": True}, {}),
    "dispatched": ({"dispatch_batches": True}, {}),
    "own generator": ({}, {"generator": torch.Generator().manual_seed(3)}),
}


def _batches(device, name, folder, start=0):
    config, options = LOADERS[name]
    log = Warnings()
    return batches(device, folder, start, config, **options), log.text


def _resumed_without_skipping(device, folder, seedable):
    """Stops three batches into its second epoch, and then simply iterates again."""
    config, log = DataLoaderConfiguration(use_seedable_sampler=seedable), Warnings()
    for is_resumed in (False, True):
        torch.manual_seed(0)
        accelerator = Accelerator(cpu=device == "cpu", dataloader_config=config)
        loader = prepared(accelerator, range(32), shuffle=True)
        if is_resumed:
            accelerator.load_state(folder)
            optimizer = torch.optim.SGD([torch.zeros(1)])
            return [[batch.tolist() for batch in loader if not optimizer.step()] for _ in range(2)], log.text
        list(loader)
        for _ in zip(range(3), unfinished := iter(loader), strict=False):
            accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        unfinished.close()


class _Augmented(Dataset):
    """Its attributes have the names that accelerate's own objects use."""

    def __init__(self, seed, draw=int):
        self.initial_seed, self.generator, self.draw = seed, torch.Generator().manual_seed(seed or 0), draw

    def __getitem__(self, key):
        return self.draw()

    def __len__(self):
        raise NotImplementedError


def _own_attributes(device, folder, seeds):
    for seed, action in zip(seeds, ("save_state", "load_state"), strict=True):
        accelerator = Accelerator(cpu=device == "cpu")
        prepared(accelerator, dataset := _Augmented(seed), sampler=range(8))
        getattr(accelerator, action)(folder)
    return dataset.initial_seed, dataset.generator.initial_seed()


def _augmentations(device, folder, source, start):
    warnings.simplefilter("error", RuntimeWarning)
    if source == "PCG64":
        numpy.random.set_bit_generator(numpy.random.PCG64(0))
    random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
    draw = {"python": random.random, "torch": lambda: torch.rand(()).item()}.get(source, numpy.random.rand)
    accelerator = Accelerator(cpu=device == "cpu")
    loader, seen = prepared(accelerator, _Augmented(0, draw), sampler=range(24)), []
    if start:
        accelerator.load_state(folder)
    for batch in accelerator.skip_first_batches(loader, start) if start else loader:
        seen.append(batch.tolist())
        if not start and len(seen) == 9 and folder:
            accelerator.save_state(folder)
    return seen


def _seedable(device, seed, examples=16, shuffle=True):
    config = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=seed)
    accelerator = Accelerator(cpu=device == "cpu", dataloader_config=config)
    return accelerator, prepared(accelerator, range(examples), shuffle=shuffle)


def _rolled_back(device, folder):
    (accelerator, loader), epochs = _seedable(device, 0), []
    accelerator.save_state(folder)
    for _ in range(3):
        epochs.append(torch.cat(list(loader)).tolist())
        accelerator.load_state(folder)
    return epochs


def _resumed_with_another_loader(device, folder, *settings):
    _seedable(device, 0)[0].save_state(folder)
    (accelerator, loader), log = _seedable(device, *settings), Warnings()
    accelerator.load_state(folder)
    return torch.cat(list(loader)).tolist(), "another length" in log.text


class TestResumeData:
    def test_rolling_a_running_job_back_does_not_repeat_its_shuffle(self, device, tmp_path):
        assert patched(_rolled_back, 1, device, tmp_path / "a") == stock(_rolled_back, 1, device, tmp_path / "b")

    @pytest.mark.parametrize("settings", [(1,), (0, 6, False)], ids=["a new data_seed", "only a test loader"])
    def test_a_loader_that_the_program_has_changed_is_as_on_stock(self, device, tmp_path, settings):
        expected = stock(_resumed_with_another_loader, 1, device, tmp_path / "stock", *settings)
        assert patched(_resumed_with_another_loader, 1, device, tmp_path / "patched", *settings) == expected

    @pytest.mark.parametrize(("world_size", "seedable"), [(1, False), (2, False), (2, True)])
    def test_a_loop_that_skips_nothing_gets_stocks_order_and_a_warning(self, device, tmp_path, world_size, seedable):
        expected = stock(_resumed_without_skipping, world_size, device, tmp_path / "stock", seedable)
        got = patched(_resumed_without_skipping, world_size, device, tmp_path / "patched", seedable)
        assert [epochs for epochs, _ in got] == [epochs for epochs, _ in expected]
        assert got[0][1].count("skip_first_batches(loader, 3)") == 1

    @pytest.mark.parametrize("seeds", [(None, None), (1, 2)])
    def test_a_datasets_own_attributes_are_left_alone(self, device, tmp_path, seeds):
        assert patched(_own_attributes, 1, device, tmp_path, seeds) == [(seeds[1], seeds[1] or 0)]

    @pytest.mark.parametrize("source", ["python", "numpy", "torch"])
    def test_the_batch_that_was_read_ahead_gets_the_same_augmentation(self, device, tmp_path, source):
        unbroken = patched(_augmentations, 1, device, tmp_path, source, 0)[0]
        assert patched(_augmentations, 1, device, tmp_path, source, 9)[0] == unbroken[9:]

    def test_another_numpy_generator_gives_no_warning(self, device):
        assert patched(_augmentations, 1, device, None, "PCG64", 0) == stock(
            _augmentations, 1, device, None, "PCG64", 0
        )

    @pytest.mark.parametrize("world_size", [1, 2])
    @pytest.mark.parametrize("name", LOADERS)
    def test_accelerate(self, device, tmp_path, name, world_size):
        unbroken = stock(_batches, world_size, device, name, None)
        assert patched(_batches, world_size, device, name, tmp_path) == unbroken
        for stop in STOPS:
            resumed = patched(_batches, world_size, device, name, tmp_path, stop)
            assert [seen for seen, _ in resumed] == [seen[stop:] for seen, _ in unbroken]

    @pytest.mark.parametrize("overwrites", [False, True])
    def test_a_checkpoint_that_stock_wrote_warns_once(self, device, tmp_path, overwrites):
        if overwrites:
            patched(batches, 1, device, tmp_path / "old")
            (tmp_path / "old" / "4").rename(tmp_path / "6")
        stock(batches, 1, device, tmp_path)
        _, log = patched(_batches, 1, device, "default", tmp_path, 6)[0]
        assert log.count("does not hold the data loaders' epoch and shuffle") == 1

    @pytest.mark.parametrize(("world_size", "accumulation"), [(1, 1), (1, 4), (2, 1)])
    def test_trainer_on_a_dataset_with_no_length(self, device, tmp_path, world_size, accumulation):
        settings = {"save_steps": 1, "gradient_accumulation_steps": accumulation}
        unbroken = stock(data_repros.train_on_a_stream, world_size, device, tmp_path, None, settings)[0]
        for step in (2, 6, 7):  # In the first pass, at the end of one, and in a later one.
            settings["save_steps"] = 100
            assert torch.equal(
                patched(data_repros.train_on_a_stream, world_size, device, tmp_path, step, settings)[0], unbroken
            )
