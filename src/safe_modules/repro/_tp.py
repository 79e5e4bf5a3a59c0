"""Compares what two tensor-parallel ranks compute with what one process does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from safe_modules.repro import Outcome, fault_named
from safe_modules.repro._ranks import on_ranks
from safe_modules.testing import RankFailure

TOKENS = torch.randint(32, (2, 2, 5), generator=torch.Generator().manual_seed(0))


def whole(tensor: Tensor) -> Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu().clone()


def gradients(model: nn.Module) -> dict[str, Tensor]:
    return {f"gradient of {name}": whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def compare(run: Callable[..., dict[str, Tensor]], device: str, known_error: str | None, *args: Any) -> Outcome:
    """`run(device, sharded, *args)` returns named tensors."""
    expected = on_ranks(run, 1, device, False, *args)[0]
    try:
        results = on_ranks(run, 2, device, True, *args)
    except RankFailure as failure:
        return fault_named(known_error, failure)
    if missing := sorted(expected.keys() - results[0].keys()):
        return Outcome(False, f"{missing[0]} is missing")
    gap, name = max((float((got[n] - expected[n]).abs().max().nan_to_num(1e9)), n) for got in results for n in expected)
    return Outcome(gap < 1e-4, f"largest gap to one process: {gap:.1e}, in {name}")
