"""Adafactor on DTensors."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.optimization import Adafactor

from safe_modules.fixes._repro.ranks import random_tensor, whole
from safe_modules.fixes._repro.trainer import SIZES, fsdp_settings, quiet_trainer, token_data
from scenarios import fired, patched, require_hybrid_fsdp2, stock

KINDS = {
    "torch": functools.partial(torch.optim.Adafactor, lr=0.1, weight_decay=0.1),
    "torch-foreach": functools.partial(torch.optim.Adafactor, lr=0.1, foreach=True),
    "transformers": Adafactor,
    "transformers-momentum": functools.partial(Adafactor, lr=0.1, beta1=0.9, weight_decay=0.1, relative_step=False),
}


def _build(device, kind, layout):
    """The last layer has fewer rows than there are ranks, and the others do not divide evenly."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 7), nn.Tanh(), nn.Linear(7, 1)).to(device)
    if layout == "fsdp":
        fully_shard(model, mesh=init_device_mesh(device, (dist.get_world_size(),)))
    elif layout != "plain":
        mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("outer", "inner"))
        if layout == "with tp":
            parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=mesh if layout == "hybrid" else mesh["outer"])
    return model, KINDS[kind](model.parameters())


def _train(device, kind, layout, steps=range(3), load=None, save=None):
    model, optimizer = _build(device, kind, layout)
    if load:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=load)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    hooks = []
    optimizer.register_step_post_hook(lambda *_: hooks.append(None))
    for step in steps:
        model(random_tensor(6, 8, seed=step, device=device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert len(hooks) == len(steps)
    if save:
        dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=save)
    return [whole(each).detach().cpu() for each in model.parameters()], set(fired())


def _with_trainer(device, folder, is_sharded, resume=None):
    torch.manual_seed(0)
    settings = fsdp_settings(device, 2, "FULL_STATE_DICT") if is_sharded else {}
    settings |= {"max_steps": 4, "save_steps": 2, "optim": "adafactor", "learning_rate": 0.01}
    trainer = quiet_trainer(device, folder, LlamaForCausalLM(LlamaConfig(**SIZES)), token_data(), **settings)
    trainer.train(resume)
    return [whole(each).detach().cpu() for each in trainer.model.parameters()]


class TestAdafactor:
    @pytest.mark.parametrize("kind", KINDS)
    @pytest.mark.parametrize(("layout", "size"), [("fsdp", 2), ("hybrid", 4), ("with tp", 4)])
    def test_its_steps_are_those_of_one_process(self, device, kind, layout, size):
        if layout == "hybrid":
            require_hybrid_fsdp2(device)
        ((expected, _),) = stock(_train, 1, device, kind, "plain")
        for weights, acted in patched(_train, size, device, kind, layout):
            torch.testing.assert_close(weights, expected)
            assert f"{kind.partition('-')[0]}.fsdp2-adafactor" in acted

    @pytest.mark.parametrize("kind", KINDS)
    def test_plain_parameters_keep_their_bits(self, device, kind):
        (weights, acted), (expected, _) = (launch(_train, 1, device, kind, "plain")[0] for launch in (patched, stock))
        assert all(map(torch.equal, weights, expected)) and not acted

    @pytest.mark.parametrize("kind", ["torch", "transformers-momentum"])
    def test_it_resumes_on_other_ranks(self, device, kind, tmp_path):
        ((expected, _),) = stock(_train, 1, device, kind, "plain", range(4))
        patched(_train, 2, device, kind, "fsdp", range(2), None, tmp_path)
        torch.testing.assert_close(patched(_train, 3, device, kind, "fsdp", range(2, 4), tmp_path)[0][0], expected)

    def test_trainer_trains_and_resumes_as_under_ddp(self, device, tmp_path):
        expected = stock(_with_trainer, 2, device, tmp_path / "ddp", False)[0]
        unbroken = patched(_with_trainer, 2, device, tmp_path / "fsdp", True)[0]
        resumed = patched(_with_trainer, 2, device, tmp_path / "resumed", True, str(tmp_path / "fsdp/checkpoint-2"))[0]
        torch.testing.assert_close(unbroken, expected)
        assert all(map(torch.equal, resumed, unbroken))
