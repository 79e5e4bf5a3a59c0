"""Optimizers under ZeRO: a resume from a universal checkpoint, and those that work by layer or by matrix."""

import importlib.util

import deepspeed
import pytest
import torch

from safe_modules.engine.upstream import release_numbers
from safe_modules.fixes.zero.repro.deepspeed import convert, moved_by_muon, train_in_groups, train_with
from scenarios import fired, patched, stock

CONVERTS_GROUPS = release_numbers(deepspeed.__version__) >= (0, 18)


def _resume(device, *args):
    return train_in_groups(device, *args), fired()


class TestUniversalCheckpoints:
    @pytest.mark.parametrize(("stage", "size"), [(3, 1), (3, 4), (2, 1), (2, 4)])
    def test_two_ranks_are_resumed_by_one_and_by_four(self, device, tmp_path, stage, size):
        """The route that the error of `deepspeed.zero-world-size` recommends."""
        is_split = CONVERTS_GROUPS or stage < 3
        expected = patched(train_in_groups, 2, device, str(tmp_path), False, stage, is_split)[0]
        patched(convert, 1, "cpu", str(tmp_path))
        for weights in patched(train_in_groups, size, device, str(tmp_path), True, stage, is_split):
            torch.testing.assert_close(weights, expected, rtol=0, atol=1e-6)

    def test_one_group_keeps_its_bits(self, device, tmp_path):
        stock(train_in_groups, 2, device, str(tmp_path), False, 3, False)
        stock(convert, 1, "cpu", str(tmp_path))
        (expected, _), (weights, acted) = (
            run(_resume, 1, device, str(tmp_path), True, 3, False)[0] for run in (stock, patched)
        )
        assert weights.equal(expected) and not acted


class TestOptimizersUnderZero:
    @pytest.mark.parametrize("stage", range(4))
    def test_adafactor_is_warned_of_just_where_it_differs_from_one_process(self, device, stage):
        ((expected, _),) = stock(train_with, 1, device, 0, torch.optim.Adafactor)
        weights, said = patched(train_with, 2, device, stage, torch.optim.Adafactor)[0]
        assert ("Adafactor works by layer" in said) == (stage > 0) != torch.allclose(weights, expected, atol=1e-5)

    def test_adam_is_not(self, device):
        assert not patched(train_with, 2, device, 2, torch.optim.Adam)[0][1]

    @pytest.mark.skipif(not importlib.util.find_spec("deepspeed.runtime.zero.muon"), reason="this release has no Muon")
    @pytest.mark.parametrize(("stage", "clip"), [(0, 1.0), (1, 1.0), (2, 0.0), (2, 100.0), (3, 1.0)])
    def test_muon_is_warned_of_just_where_the_clip_shrinks_its_step(self, device, stage, clip):
        ((expected, _),) = stock(moved_by_muon, 1, device, 0, 0.0)
        moved, said = patched(moved_by_muon, 2, device, stage, clip)[0]
        assert ("clips Muon's orthogonalized update" in said) == (moved < 0.9 * expected) == (stage > 0 and clip == 1)
        assert "by layer" not in said
