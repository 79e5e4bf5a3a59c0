"""Reads one call of a model: what goes in, which wrappers it passes, and what comes out."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor, nn

from safe_modules._check.observer.models import Parameter
from safe_modules._check.records import Call
from safe_modules._check.tensors import digest, digest_of, leaves, local, tensors_in
from safe_modules._probes.models import DDP, is_a, unwrapped

_MOST_EXAMPLES = 128


def read_inputs(call: Call, inputs: Any) -> None:
    values = [value for _, value in leaves(inputs) if isinstance(value, Tensor | str | int | float)]
    if tensors := [value for value in values if isinstance(value, Tensor)]:
        call.inputs = digest_of(digest(value) if isinstance(value, Tensor) else value for value in values)
        call.has_input_gradient = any(tensor.requires_grad for tensor in tensors)
        rows = [each.cpu() for each in map(local, tensors) if each.dim()]
        rows = [each[:_MOST_EXAMPLES] for each in rows if len(each) == len(rows[0])]
        call.examples = tuple(digest_of(map(digest, example)) for example in zip(*rows, strict=True))


def read_model(call: Call, module: nn.Module, parameters: list[Parameter]) -> None:
    for wrapper in {each.wrapper for each in parameters if is_a(each.wrapper, DDP)}:
        if not wrapper.require_backward_grad_sync:
            call.unsynced = "no_sync"
        elif wrapper not in module.modules() and wrapper._get_active_ddp_module() is not wrapper:
            call.unsynced = "bypassed"
    inner: Any = unwrapped(module)
    call.is_in_eval = not inner.training and any(_has_two_modes(each) and not each.training for each in inner.modules())
    if is_a(inner, "peft.peft_model.PeftModel"):
        inner = inner.get_base_model()
    # A scripted module's class refuses a plain lookup, and the forward that fx generates has no module.
    home = inspect.getattr_static(type(inner), "forward").__module__ or ""
    call.is_from_transformers = home.startswith("transformers.")


def _has_two_modes(module: nn.Module) -> bool:
    return bool(getattr(module, "track_running_stats", False) or (isinstance(module, nn.Dropout) and module.p))


def read_output(call: Call, inputs: list[Tensor], result: Any, parameters: list[Parameter]) -> None:
    outputs = (local(tensor) for _, tensor in tensors_in(result) if tensor.dim() > 1)
    if (output := next(outputs, None)) is None or not inputs:
        return
    call.keeps_rows = output.shape[:-1] == inputs[0].shape[: output.dim() - 1]
    if call.keeps_rows and any(len(each.layout.same_batch) > 1 for each in parameters):
        call.common_output = digest(output)
