"""The seedable sampler's seed, between ranks that restart, come late or act alone."""

import datetime
import time

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader

from safe_modules._data import seeds
from safe_modules.repro._loaders import prepared
from safe_modules.repro._logs import Warnings
from scenarios import patched, stock
from scenarios.accidents import keys_in_the_store, restart

EXAMPLES = 40


def _accelerator(device):
    seeds._PATIENCE = datetime.timedelta(seconds=1)  # So that three seconds stand for ten minutes.
    return Accelerator(cpu=device == "cpu", dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True))


def _loader(accelerator, seed):
    torch.manual_seed(seed)
    return prepared(accelerator, range(EXAMPLES), shuffle=True)


def _epoch(loader):
    return torch.cat(list(loader)).tolist()


def _restarted_with_a_new_seed(device):
    warnings = Warnings()
    for attempt in range(2):
        accelerator = _accelerator(device)
        time.sleep(0.5 * (attempt and accelerator.is_main_process))
        loader = _loader(accelerator, attempt)  # The first attempt dies before any rank has read it.
        if not attempt:
            restart()
    return _epoch(loader), warnings.text


def _after_a_preview(device):
    accelerator, warnings = _accelerator(device), Warnings()
    if accelerator.is_main_process:
        _epoch(_loader(accelerator, 1))
    dist.barrier()
    return _epoch(_loader(accelerator, 2)), warnings.text


def _after_a_preview_from_the_same_line(device):
    accelerator = _accelerator(device)
    time.sleep(0.5 * accelerator.process_index)
    return [_epoch(_loader(accelerator, seed)) for seed in ([1, 2] if accelerator.is_main_process else [2])]


def _first_rank_is_late(device):
    accelerator = _accelerator(device)
    time.sleep(3 * accelerator.is_main_process)
    return _epoch(_loader(accelerator, dist.get_rank()))


def _prepared_in_other_places(device):
    accelerator, warnings = _accelerator(device), Warnings()
    if accelerator.is_main_process:
        return _epoch(_loader(accelerator, 1)), warnings.text
    return _epoch(_loader(accelerator, 2)), warnings.text


def _ensemble(device):
    """Two members, of two ranks each."""
    member, share = divmod(dist.get_rank(), 2)
    _accelerator(device)
    torch.manual_seed(member)
    loader = DataLoader(range(EXAMPLES), shuffle=True)
    return _epoch(prepare_data_loader(loader, num_processes=2, process_index=share, use_seedable_sampler=True))


def _keys_left(device):
    accelerator, counts = _accelerator(device), []
    for seed in range(6):
        for _ in range(3):
            _epoch(_loader(accelerator, seed))
        counts.append(keys_in_the_store())
    return counts


class TestSharedSeeds:
    def test_a_restart_does_not_bring_the_old_seed_back(self, device):
        assert patched(_restarted_with_a_new_seed, 2, device) == stock(_restarted_with_a_new_seed, 2, device)

    @pytest.mark.parametrize("program", [_after_a_preview, _after_a_preview_from_the_same_line])
    def test_a_loader_that_only_rank_0_prepared_is_paired_with_no_other(self, device, program):
        assert patched(program, 2, device) == stock(program, 2, device)

    def test_the_ranks_agree_although_rank_0_is_late(self, device):
        first, second = patched(_first_rank_is_late, 2, device)
        assert sorted(first + second) == list(range(EXAMPLES))

    def test_a_loader_that_cannot_be_paired_keeps_its_seed_and_warns(self, device):
        got, expected = (launch(_prepared_in_other_places, 2, device) for launch in (patched, stock))
        assert [epoch for epoch, _ in got] == [epoch for epoch, _ in expected]
        assert ["data_seed" in warnings for _, warnings in got] == [False, True]

    def test_the_members_of_an_ensemble_keep_their_own_seeds(self, device):
        assert patched(_ensemble, 4, device) == stock(_ensemble, 4, device)

    def test_preparing_leaves_no_keys_behind(self, device):
        assert len(set(patched(_keys_left, 2, device)[0])) == 1
