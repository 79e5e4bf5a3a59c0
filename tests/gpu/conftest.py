import pytest
import torch


def pytest_runtest_setup(item):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cuda")
    return "cuda"
