"""`F.linear` on ordinary tensors gives after `zero.Init` what it gave before."""

from __future__ import annotations

from collections.abc import Sequence

import deepspeed
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from safe_modules.repro import Outcome
from safe_modules.repro._ranks import on_ranks, random_tensor
from safe_modules.repro._zero import CONFIG, start_deepspeed

MATRIX = [(2, 4), (3, 4), (3,)]


def _operands(shapes: Sequence[tuple[int, ...]], device: str, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    return [random_tensor(*s, seed=n, device=device, dtype=dtype).requires_grad_() for n, s in enumerate(shapes)]


def _loss(*operands: Tensor) -> Tensor:
    return F.linear(*operands).abs().pow(3).sum()


def _gradients(operands: list[Tensor]) -> Tensor:
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(_loss(*operands), operands)])


def _traced(device: str) -> Tensor:
    return torch.fx.symbolic_trace(lambda x, weight, bias: F.linear(x, weight, bias))(*_operands(MATRIX, device))


CALLS = {
    "unbatched": lambda device: _gradients(_operands([(4,), (3, 4), (3,)], device)),
    "vector weight": lambda device: _gradients(_operands([(2, 4), (4,)], device)),
    "complex": lambda device: _gradients(_operands(MATRIX, device, torch.complex64)),
    "hessian": lambda device: torch.func.hessian(_loss)(*_operands(MATRIX, device)),
    "fx": _traced,
}


def _changed_calls(device: str) -> list[str]:
    before = {name: call(device) for name, call in CALLS.items()}
    start_deepspeed()
    with deepspeed.zero.Init(config_dict_or_path=CONFIG):
        nn.Linear(4, 4)
    changed = []
    for name, call in CALLS.items():
        try:
            if not torch.allclose(call(device), before[name], rtol=1e-5, atol=1e-6):
                changed.append(f"{name} is silently wrong")
        except (RuntimeError, torch.fx.proxy.TraceError):
            changed.append(f"{name} raises")
    return changed


def check(device: str) -> Outcome:
    changed = on_ranks(_changed_calls, 2, device)[0]
    return Outcome(not changed, "; ".join([f"{len(CALLS) - len(changed)} of {len(CALLS)} calls unchanged", *changed]))
