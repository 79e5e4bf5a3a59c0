"""Autocast regions that span a step, and prepared models that are copied."""

import contextlib
import copy
import io
import pickle
import sys
import types

import pytest
import torch
from accelerate import Accelerator

from safe_modules.fixes.fsdp.repro.torch import loss_of, outputs_of, two_layers
from scenarios import fired, patched, stock


def _train(device, spans):
    """`spans` is what the outermost region lies around."""
    model = two_layers(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)

    def region(*names, **options):
        return torch.autocast(device, torch.bfloat16, **options) if spans in names else contextlib.nullcontext()

    with region("the loop", "the loop, and is off for the step"), region("the loop, and is off", enabled=False):
        for step in range(3):
            with region("each step"):
                with torch.autocast(device, torch.bfloat16):
                    loss = loss_of(model, step, device)
                optimizer.zero_grad()
                loss.backward()
                with region("the loop, and is off for the step", enabled=False):
                    optimizer.step()
    return outputs_of(model, device).tolist(), set(fired())


def _train_on_perturbed_inputs(device):
    model, x = two_layers(device), torch.eye(8, device=device)
    perturbation = torch.zeros_like(x, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        loss = loss_of(model, 0, device)
        for _ in range(2):
            (perturbation.grad,) = torch.autograd.grad(model(x + perturbation).sum(), perturbation)
            torch.optim.SGD([perturbation], lr=0.1).step()
        loss = loss + model(x + perturbation).square().mean()
    loss.backward()
    return [each.grad.tolist() for each in model.parameters()], fired()


def _compile_a_step(device):
    model, graphs = two_layers(device), []
    compiled = torch.compile(backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)

    @compiled
    def forward(x):
        with torch.autocast(device, torch.bfloat16):
            return model(x).sum()

    @compiled
    def clip():
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    for step in range(3):
        forward(torch.ones(2, 8, device=device)).backward()
        clip()
        sys.modules[f"imported_at_step_{step}"] = types.ModuleType("late")
    return graphs


def _prepare_with_a_pickled_backbone(device):
    accelerator = Accelerator(cpu=device == "cpu", mixed_precision="bf16")
    backbone, dtypes = two_layers(device), []
    accelerator.prepare_model(backbone, evaluation_mode=True)
    with contextlib.suppress(pickle.PicklingError):
        backbone = _saved_and_loaded(backbone)
    model = accelerator.prepare_model(torch.nn.Sequential(backbone, torch.nn.Tanh()), evaluation_mode=True)
    backbone.register_forward_hook(lambda module, inputs, output: dtypes.append(output.dtype))
    model(torch.ones(2, 8, device=device))
    return dtypes


def _saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def _copy(device, how):
    """Returns the dtype that the first layer computes in, and the output's."""
    accelerator = Accelerator(cpu=device == "cpu", mixed_precision="bf16")
    model, dtypes = accelerator.prepare(two_layers(device)), []
    if how == "unwrapped":
        model = _saved_and_loaded(accelerator.unwrap_model(model, keep_fp32_wrapper=False))
    elif how == "deep copy":
        model = accelerator.prepare(copy.deepcopy(model))
    elif how == "prepared twice":
        model = accelerator.prepare(model)
    else:
        try:
            model = accelerator.prepare(_saved_and_loaded(accelerator.prepare(_saved_and_loaded(model))))
        except pickle.PicklingError as error:
            return str(error)
    first = next(each for each in model.modules() if isinstance(each, torch.nn.Linear))
    first.register_forward_hook(lambda module, inputs, output: dtypes.append(output.dtype))
    output = model(torch.ones(2, 8, device=device))
    return dtypes[0], output.dtype


class TestAutocast:
    @pytest.mark.parametrize("spans", ["the loop", "the loop, and is off for the step", "the loop, and is off"])
    def test_a_region_around_the_loop_sees_each_steps_weights(self, device, spans):
        ((expected, _),) = stock(_train, 1, device, "each forward")
        assert stock(_train, 1, device, spans)[0][0] != expected
        assert patched(_train, 1, device, spans)[0][0] == expected

    def test_that_repair_is_counted(self, device):
        assert patched(_train, 1, device, "the loop")[0][1] == {"torch.autocast-stale-weights"}

    @pytest.mark.parametrize("spans", ["each forward", "each step"])
    def test_a_region_that_ends_with_its_step_is_no_fault(self, device, spans):
        assert patched(_train, 1, device, spans) == stock(_train, 1, device, spans)

    def test_nor_is_a_step_on_an_input(self, device):
        assert patched(_train_on_perturbed_inputs, 1, device) == stock(_train_on_perturbed_inputs, 1, device)

    @pytest.mark.skipif(torch.__version__ < "2.8", reason="torch 2.7 cannot compile it unpatched either")
    def test_a_region_and_a_clip_compile_as_before_and_once(self, device):
        (graphs,) = patched(_compile_a_step, 1, device)
        assert len(graphs) == 2 and [graphs] == stock(_compile_a_step, 1, device)

    def test_a_pickled_model_keeps_its_precision_or_is_refused(self, device):
        (result,) = patched(_copy, 1, device, "pickled twice")
        assert "unwrap_model" in result if isinstance(result, str) else result == (torch.bfloat16, torch.float32)

    @pytest.mark.parametrize("how", ["unwrapped", "deep copy", "prepared twice"])
    def test_other_copies_are_as_before(self, device, how):
        assert patched(_copy, 1, device, how) == stock(_copy, 1, device, how)

    def test_a_pickled_backbone_runs_in_its_new_owners_region(self, device):
        job = _prepare_with_a_pickled_backbone, 1, device
        assert patched(*job) == stock(*job)
