"""The order of the data after a resume."""

import pytest
import torch

from safe_modules.repro._logs import Warnings
from safe_modules.repro.accelerate.data_order import STOPS, batches
from safe_modules.repro.transformers import iterable_position
from scenarios import patched, stock

LOADERS = {
    "default": ({}, {}),
    "seedable": ({"use_seedable_sampler": True}, {}),
    "dispatched": ({"dispatch_batches": True}, {}),
    "own generator": ({}, {"generator": torch.Generator().manual_seed(3)}),
}


def _batches(device, name, folder, start=0):
    config, options = LOADERS[name]
    warnings = Warnings()
    return batches(device, folder, start, config, **options), warnings.text


class TestResumeData:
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
        _, warnings = patched(_batches, 1, device, "default", tmp_path, 6)[0]
        assert warnings.count("does not hold the data loaders' epoch and shuffle") == 1

    @pytest.mark.parametrize(("world_size", "accumulation"), [(1, 1), (1, 4), (2, 1)])
    def test_trainer_on_a_dataset_with_no_length(self, device, tmp_path, world_size, accumulation):
        settings = {"save_steps": 1, "gradient_accumulation_steps": accumulation}
        unbroken = stock(iterable_position.train, world_size, device, tmp_path, None, settings)[0]
        for step in (2, 6, 7):  # In the first pass, at the end of one, and in a later one.
            settings["save_steps"] = 100
            assert torch.equal(
                patched(iterable_position.train, world_size, device, tmp_path, step, settings)[0], unbroken
            )
