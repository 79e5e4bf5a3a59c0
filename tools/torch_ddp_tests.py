"""The DDP tests that torch ships, as a pytest module. `upstream_tests.py` runs it."""

import multiprocessing

import torch._dynamo  # noqa: F401  Imported once, rather than by every rank.
from torch.testing._internal.distributed import distributed_test


class TestGloo(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)
