"""A pytest plugin with which torch's distributed tests run on two forked CPU ranks. `upstream_tests.py` loads it."""

import multiprocessing

import torch._dynamo  # noqa: F401  Imported once, rather than by every rank.
from torch.testing._internal import common_distributed, common_fsdp


def _fork_ranks(test):
    test._start_processes(multiprocessing.get_context("fork").Process)


common_distributed.MultiProcessTestCase._spawn_processes = _fork_ranks
common_distributed.TIMEOUT_DEFAULT = 60
common_fsdp.DEVICE_COUNT = 2
