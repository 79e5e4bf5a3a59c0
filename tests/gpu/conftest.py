"""The scenarios on CUDA, or with `--simulated` on the device of tests/simulated."""

import pytest
import torch

from simulated import DEVICE


def pytest_runtest_setup(item):
    if not item.config.getoption("simulated") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def device(request):
    if request.config.getoption("simulated"):
        return DEVICE
    request.getfixturevalue("monkeypatch").setenv("DS_ACCELERATOR", "cuda")
    return "cuda"
