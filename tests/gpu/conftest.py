"""The scenarios on CUDA, or with `--simulated` on the device of tests/simulated."""

import multiprocessing
import os
import sys

import pytest
import torch

from simulated import DEVICE

# Ranks are forked from a server that has the imports behind it. Without this, an import that only asks whether there
# is a GPU would start CUDA in that server, and no fork could use it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"


def pytest_collection_finish(session):
    scenarios = [name for name in sys.modules if name.startswith("scenarios.")]
    multiprocessing.set_forkserver_preload([*scenarios, "gpu.rank_server"])


def pytest_runtest_setup(item):
    if not item.config.getoption("simulated") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def device(request):
    if request.config.getoption("simulated"):
        return DEVICE
    monkeypatch = request.getfixturevalue("monkeypatch")
    monkeypatch.setenv("DS_ACCELERATOR", "cuda")
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath / "tests"), prepend=os.pathsep)  # For the server.
    return "cuda"
