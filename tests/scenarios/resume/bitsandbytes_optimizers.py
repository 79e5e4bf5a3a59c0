"""The optimizers of bitsandbytes, whose state dicts are not laid out like their state."""

import bitsandbytes
import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from safe_modules.checkpoint import load_optimizer
from safe_modules.fixes._repro import Warnings
from safe_modules.fixes._repro.ranks import random_tensor
from safe_modules.testing import enable_cpu_fsdp
from scenarios import patched, stock


def _model(device, width=64):
    """The first weight is large enough for 8 bits, and the embedding is kept in 32, as Trainer keeps it."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.Linear(128, width)).to(device)
    bitsandbytes.optim.GlobalOptimManager.get_instance().register_module_override(
        model[1], "weight", {"optim_bits": 32}
    )
    return model


def _train(device, model, optimizer, steps):
    for step in steps:
        model(random_tensor(4, 64, seed=step, device=device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def _resumes_exactly(device, folder, kind, how):
    model, resumed = _model(device), _model(device)
    optimizer, fresh = (getattr(bitsandbytes.optim, kind)(each.parameters(), lr=0.01) for each in (model, resumed))
    _train(device, model, optimizer, range(2))
    resumed.load_state_dict(model.state_dict())
    saved = optimizer.state_dict() if how == "by number" else get_optimizer_state_dict(model, optimizer)
    dcp.save({"optimizer": saved}, checkpoint_id=folder)
    if how == "drop-in":
        narrow = _model(device, 32)
        with pytest.raises(ValueError, match=r"1\.weight: state1 was saved with shape"):
            load_optimizer(narrow, type(fresh)(narrow.parameters()), folder)
        load_optimizer(resumed, fresh, folder)
    elif how == "by number":
        dcp.load(state := {"optimizer": fresh.state_dict()}, checkpoint_id=folder)
        fresh.load_state_dict(state["optimizer"])
    else:
        dcp.load(state := {"optimizer": get_optimizer_state_dict(resumed, fresh)}, checkpoint_id=folder)
        set_optimizer_state_dict(resumed, fresh, state["optimizer"])
    return _train(device, resumed, fresh, range(2, 4)).equal(_train(device, model, optimizer, range(2, 4)))


def _only_the_settings(device, folder):
    model = _model(device)
    optimizer, fresh = (bitsandbytes.optim.AdamW8bit(model.parameters(), lr=rate) for rate in (0.01, 0.5))
    _train(device, model, optimizer, range(1))
    dcp.save({"optimizer": optimizer.state_dict()}, checkpoint_id=folder)
    wanted = {"state": {}, "param_groups": fresh.state_dict()["param_groups"]}
    dcp.load({"optimizer": wanted}, checkpoint_id=folder)
    return wanted["state"], wanted["param_groups"][0]["lr"]


def _under_fsdp1(device, folder, state_dict_type):
    if device == "cpu":
        enable_cpu_fsdp()
    plugin = FullyShardedDataParallelPlugin(fsdp_version=1, state_dict_type=state_dict_type, use_orig_params=False)
    accelerator, warnings = Accelerator(fsdp_plugin=plugin), Warnings()
    model = accelerator.prepare(nn.Linear(64, 256))
    _train(device, model, accelerator.prepare(bitsandbytes.optim.AdamW8bit(model.parameters())), range(1))
    accelerator.save_state(folder)
    assert "will not load: bitsandbytes" in warnings.text
    accelerator.wait_for_everyone()
    with pytest.raises(ValueError, match="cannot be restored: bitsandbytes"):
        accelerator.load_state(folder)


class TestBitsandbytes:
    @pytest.mark.parametrize("kind", ["AdamW8bit", "PagedAdamW32bit", "Lion8bit"])
    @pytest.mark.parametrize(("run", "how"), [(patched, "by number"), (patched, "by name"), (stock, "drop-in")])
    def test_a_distributed_checkpoint_resumes_exactly(self, device, tmp_path, kind, run, how):
        assert run(_resumes_exactly, 2, device, tmp_path, kind, how) == [True, True]

    @pytest.mark.parametrize("state_dict_type", ["SHARDED_STATE_DICT", "FULL_STATE_DICT"])
    def test_under_fsdp1_the_save_warns_and_the_load_says_why_it_cannot(self, device, tmp_path, state_dict_type):
        patched(_under_fsdp1, 2, device, tmp_path, state_dict_type)

    def test_a_load_of_the_settings_alone_stays_partial(self, device, tmp_path):
        assert patched(_only_the_settings, 1, device, tmp_path) == [({}, 0.01)]
