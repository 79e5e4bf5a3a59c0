import pytest
import torch


@pytest.fixture
def device(request, monkeypatch):
    if request.config.getoption("simulated"):
        from simulated import DEVICE

        return DEVICE
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    monkeypatch.setenv("DS_ACCELERATOR", "cuda")
    return "cuda"
