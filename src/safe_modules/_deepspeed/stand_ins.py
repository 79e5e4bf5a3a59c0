"""Finds the empty tensors that stand for ZeRO-3's parameters among those that `save_pretrained` is about to write."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from safe_modules._runtime.events import Reporter, listing

_model: ContextVar[Any] = ContextVar("model", default=None)


@contextlib.contextmanager
def saving(model: Any) -> Iterator[None]:
    """For a rank that writes. The others are often given no state dict, and rightly so."""
    token = _model.set(model)
    try:
        yield
    finally:
        _model.reset(token)


def refuse_stand_ins(state_dict: Mapping[str, Any], reporter: Reporter) -> None:
    """The libraries rename what they save, so stand-ins are told by their number from tensors that are really empty."""
    if (model := _model.get()) is None or not (names := _empty(state_dict.items())):
        return
    own = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    really_empty = _empty((name, each) for name, each in own if not getattr(each, "ds_numel", 0))
    if len(_empty(own)) > len(really_empty) < len(names):
        raise reporter.refusal(
            f"save_pretrained would write empty tensors for {listing(names, 3)}, since ZeRO-3 has partitioned them. "
            "Save on all ranks inside deepspeed.zero.GatheredParameters(list(model.parameters())), or pass "
            "state_dict=accelerator.get_state_dict(model) with is_main_process."
        )


def _empty(named: Iterable[tuple[str, Any]]) -> list[str]:
    return [
        name for name, each in named if isinstance(each, Tensor) and each.shape == (0,) and each.is_floating_point()
    ]
