"""Gradients that DDP never hears of, and right programs that look the same."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safe_modules.fixes._repro import Warnings
from safe_modules.fixes.fsdp.repro.torch import loss_of, outputs_of, two_layers
from scenarios import patched, stock


class _LoggingSGD(torch.optim.SGD):
    def step(self):
        super().step()
        self.weight_norm = self.param_groups[0]["params"][0].norm()


def _train(device, habit):
    model, warnings = two_layers(device), Warnings()
    model[0].requires_grad_(not habit.startswith(("unfreezes", "keeps a layer frozen")))
    ddp = DistributedDataParallel(model)
    if habit.startswith("unfreezes"):
        model.requires_grad_()
        ddp = DistributedDataParallel(model) if habit.endswith("again") else ddp
    outside = nn.Parameter(torch.ones((), device=device))
    optimizer = torch.optim.SGD([*model.parameters(), outside], lr=0.1)
    if habit == "has an optimizer that calls its base":
        optimizer = _LoggingSGD(model.parameters(), lr=0.1)
    for step in range(12 if habit.endswith("ramps its loss up") else 4):
        is_inner = habit == "calls the inner module" or (habit == "turns to the inner module" and step > 1)
        if habit == "accumulates through the inner module":
            loss_of(model, 9, device).backward()
        with ddp.no_sync() if habit == "averages by hand" else contextlib.nullcontext():
            loss = loss_of(model if is_inner else ddp, step, device)
            loss = loss * 0 if habit.endswith("ramps its loss up") and step < 10 else loss
            (loss * outside if habit == "has a parameter outside the model" else loss).backward()
        for parameter in model.parameters() if habit == "averages by hand" else ():
            dist.all_reduce(parameter.grad)
        for _ in range(2 if habit == "steps twice" else 1):
            optimizer.step()
        optimizer.zero_grad()
        if habit == "evaluates the inner module":
            loss_of(model, 9, device)
    return outputs_of(model, device).tolist(), warnings.text


class TestDdpWarnings:
    @pytest.mark.parametrize(
        ("habit", "words"),
        [
            ("calls the inner module", "call the DDP model"),
            ("turns to the inner module", "call the DDP model"),
            ("unfreezes", "gradients of 0.weight, 0.bias"),
            ("unfreezes, and ramps its loss up", "gradients of 0.weight, 0.bias"),
        ],
    )
    def test_ranks_that_drift_get_one_warning_and_nothing_changes(self, device, habit, words):
        (first, warnings), (second, _) = patched(_train, 2, device, habit)
        assert [first, second] == [outputs for outputs, _ in stock(_train, 2, device, habit)]
        assert first != second and warnings.count(words) == 1 == len(warnings.splitlines())

    @pytest.mark.parametrize(
        "habit",
        [
            "unfreezes, and wraps again",
            "keeps a layer frozen",
            "accumulates through the inner module",
            "evaluates the inner module",
            "averages by hand",
            "has a parameter outside the model",
            "steps twice",
            "has an optimizer that calls its base",
        ],
    )
    def test_a_right_program_gets_none(self, device, habit):
        assert [warnings for _, warnings in patched(_train, 2, device, habit)] == ["", ""]
