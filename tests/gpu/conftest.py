"""The scenarios on CUDA; with `--simulated` on the device of tests/simulated; with `--rehearse` on the CPU."""

import multiprocessing
import os
import sys

import pytest
import torch

from collection import missing_library
from safe_modules.fixes._repro.ranks import START_METHODS
from simulated import DEVICE

# Ranks are forked from a server that has the imports behind it. Without this, an import that only asks whether there
# is a GPU would start CUDA in that server, and no fork could use it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"


def pytest_collection_finish(session):
    loaded = [name for name in sys.modules if name.startswith(("scenarios.", "gpu.steps")) or ".repro." in name]
    multiprocessing.set_forkserver_preload(["gpu.rank_server"])
    os.environ["MODULES_FOR_THE_RANKS"] = " ".join(loaded)


def pytest_runtest_setup(item):
    if not (item.config.getoption("simulated") or item.config.getoption("rehearse") or torch.cuda.is_available()):
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A library may be imported late, as on a rank. The simulated device's stack has them all."""
    report = yield
    if report.failed and not item.config.getoption("simulated"):
        error = f"{call.excinfo.typename}: {call.excinfo.value}"
        library, lack = missing_library(error), error.partition("CannotRun: ")[2].partition("\n")[0]
        if reason := f"needs {library}, which is not installed" if library else lack:
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, f"Skipped: {reason}")
    return report


@pytest.fixture
def device(request):
    if request.config.getoption("simulated"):
        return DEVICE
    name = "cpu" if request.config.getoption("rehearse") else "cuda"
    monkeypatch = request.getfixturevalue("monkeypatch")
    # The server's transformers believes that there is no torchao.
    monkeypatch.setitem(START_METHODS, name, "spawn" if "torchao" in request.node.name else "forkserver")
    monkeypatch.setenv("DS_ACCELERATOR", name)
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath / "tests"), prepend=os.pathsep)  # For the server.
    return name
