"""A launcher of our own, with as much of the interface of DeepSpeed's `unit.common` as the diffs' tests use.

It forks `world_size` ranks on the CPU for each call. An error in any rank fails the test. A rank cannot skip it.
"""

import functools
import os
import tempfile

import deepspeed
import pytest
import torch.multiprocessing


def _rank(rank, world_size, store, call):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_SIZE=str(world_size))
    deepspeed.init_distributed(auto_mpi_discovery=False, init_method=store, rank=rank, world_size=world_size)
    call()
    deepspeed.comm.barrier()


def _on_ranks(function, world_size):
    @functools.wraps(function)  # pytest reads the names of the fixtures from its signature.
    def launch(*args, **kwargs):
        with tempfile.TemporaryDirectory() as folder:
            arguments = (world_size, f"file://{folder}/store", functools.partial(function, *args, **kwargs))
            torch.multiprocessing.start_processes(_rank, arguments, nprocs=world_size, start_method="fork")

    return launch


class DistributedTest:
    world_size = 2

    def __init_subclass__(cls):
        for name in [name for name in vars(cls) if name.startswith("test")]:
            setattr(cls, name, _on_ranks(getattr(cls, name), cls.world_size))


class _BecomesAFixture(type):
    def __new__(cls, name, bases, namespace):
        made = super().__new__(cls, name, bases, namespace)
        return pytest.fixture(_on_ranks(made().run, made.world_size), name=name) if bases else made


class DistributedFixture(metaclass=_BecomesAFixture):
    """A subclass is a fixture of that name, which calls its `run` on each rank."""

    world_size = 2
