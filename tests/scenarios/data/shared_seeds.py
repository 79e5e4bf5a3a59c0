"""The seedable sampler's seed, between ranks that restart, come late or act alone."""

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

from safe_modules.fixes._repro import Warnings
from safe_modules.fixes.data.repro.accelerate import prepared
from scenarios import patched, stock
from scenarios.accidents import keys_in_the_store, restart, stop_the_watchers

EXAMPLES = 40


def _accelerator(device):
    return Accelerator(cpu=device == "cpu", dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True))


def _loader(accelerator, seed):
    torch.manual_seed(seed)
    return prepared(accelerator, range(EXAMPLES), shuffle=True)


def _epoch(loader):
    """The ranks meet in each step, as they do to average gradients."""
    return [example for batch in loader for example in batch.tolist() if not dist.barrier()]


def _restarted_with_a_new_seed(device):
    warnings = Warnings()
    for attempt in range(2):
        restart()
        epoch = _epoch(_loader(_accelerator(device), attempt))
    return epoch, warnings.text


def _after_a_preview(device):
    accelerator, warnings = _accelerator(device), Warnings()
    if accelerator.is_main_process:
        list(_loader(accelerator, 1))
    dist.barrier()
    return _epoch(_loader(accelerator, 2)), warnings.text


def _seeded_by_hand(device):
    accelerator, warnings = _accelerator(device), Warnings()
    return _epoch(_loader(accelerator, dist.get_rank())), warnings.text


def _ensemble(device):
    """Two members, of two ranks each."""
    member, share = divmod(dist.get_rank(), 2)
    _accelerator(device)
    set_seed(member, device_specific=True)
    loader = DataLoader(range(EXAMPLES), shuffle=True)
    return _epoch(prepare_data_loader(loader, num_processes=2, process_index=share, use_seedable_sampler=True))


def _keys_left(device):
    stop_the_watchers()
    accelerator, counts = _accelerator(device), []
    for seed in range(6):
        _epoch(_loader(accelerator, seed))
        counts.append(keys_in_the_store())
    return counts


class TestSharedSeeds:
    @pytest.mark.parametrize("program", [_restarted_with_a_new_seed, _after_a_preview])
    def test_ranks_that_agree_keep_their_seed_and_are_not_warned(self, device, program):
        assert patched(program, 2, device) == stock(program, 2, device)

    def test_ranks_that_seed_themselves_keep_their_seeds_and_are_warned(self, device):
        got, expected = (launch(_seeded_by_hand, 2, device) for launch in (patched, stock))
        assert [epoch for epoch, _ in got] == [epoch for epoch, _ in expected]
        assert [warnings.count("data_seed") for _, warnings in got] == [1, 1]

    def test_the_members_of_an_ensemble_keep_their_own_seeds(self, device):
        assert patched(_ensemble, 4, device) == stock(_ensemble, 4, device)

    def test_preparing_leaves_no_keys_behind(self, device):
        assert len(set(patched(_keys_left, 2, device)[0])) == 1
