"""Autocast regions that span a step, and prepared models that are copied."""

import contextlib
import copy
import io
import pickle

import pytest
import torch
from accelerate import Accelerator

from safe_modules.repro._fsdp1 import loss_of, outputs_of, two_layers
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


def _compile_a_step(device):
    model = two_layers(device)
    optimizer, graphs = torch.optim.SGD(model.parameters()), []

    @torch.compile(backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    def forward(x):
        with torch.autocast(device, torch.bfloat16):
            return model(x).sum()

    for _ in range(3):
        forward(torch.ones(2, 8, device=device)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()
    return graphs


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
    getattr(model, "module", model)[0].register_forward_hook(lambda module, inputs, output: dtypes.append(output.dtype))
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

    def test_a_compiled_region_gives_the_same_graph_once(self, device):
        (graphs,) = patched(_compile_a_step, 1, device)
        assert len(graphs) == 1 and [graphs] == stock(_compile_a_step, 1, device)

    def test_a_pickled_model_keeps_its_precision_or_is_refused(self, device):
        (result,) = patched(_copy, 1, device, "pickled twice")
        assert "unwrap_model" in result if isinstance(result, str) else result == (torch.bfloat16, torch.float32)

    @pytest.mark.parametrize("how", ["unwrapped", "deep copy", "prepared twice"])
    def test_other_copies_are_as_before(self, device, how):
        assert patched(_copy, 1, device, how) == stock(_copy, 1, device, how)
