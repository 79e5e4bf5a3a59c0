"""Finds the empty tensors that stand for ZeRO-3's parameters among those that `save_pretrained` is about to write.

It cannot gather them instead, which would hang a save that one rank makes alone.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from safe_modules._runtime.events import Reporter, listing

_save: ContextVar[tuple[Any, Any, bool]] = ContextVar("save", default=(None, None, False))
_has_engine = False
_may_have_copies = False
"""Whether parameters have been gathered since the engine last changed them. The script may then save its own copies."""


def note_use(is_a_gather: bool) -> None:
    global _has_engine, _may_have_copies
    _has_engine |= not is_a_gather  # Before there is one, gathers are those that load the model.
    _may_have_copies = is_a_gather and _has_engine


@contextlib.contextmanager
def saving(model: Any, folder: Any, is_main: bool = True) -> Iterator[None]:
    """For a rank that writes."""
    token = _save.set((model, folder, is_main))
    try:
        yield
    finally:
        _save.reset(token)


def vetted(state_dict: Mapping[str, Any], reporter: Reporter) -> Mapping[str, Any]:
    """What this rank is to write."""
    model, folder, is_main = _save.get()
    if model is None or not (names := _stand_ins(model, state_dict)):
        return state_dict
    if not is_main:  # It is often given no state dict, and rightly so.
        reporter.repaired("kept a rank that is not the main one from writing ZeRO-3's empty tensors over the model")
        return {}
    fault = f"empty tensors for {listing(names, 3)}, since ZeRO-3 has partitioned them"
    cure = (
        "on all ranks inside deepspeed.zero.GatheredParameters(list(model.parameters())), or pass "
        "state_dict=accelerator.get_state_dict(model) with is_main_process."
    )
    # Beside ZeRO's own checkpoint, a script calls it for the config, and leaves the weights to `zero_to_fp32`.
    has_the_shards = os.path.isfile(f"{folder}/latest")
    # For a quantized model, transformers passes over the state dict that it is given, so Trainer has no other way.
    if not (_may_have_copies or has_the_shards or vars(model).get("hf_quantizer")):
        raise reporter.refusal(f"save_pretrained would write {fault}. Save {cure}")
    # OpenRLHF calls it for the config, and then replaces the weights' file.
    reporter.warn(f"save_pretrained is writing {fault}. Unless you replace that file, save {cure}", topic="empty")
    return state_dict


def _stand_ins(model: Any, state_dict: Mapping[str, Any]) -> list[str]:
    """The libraries rename what they save, so stand-ins are told by their number from tensors that are really empty."""
    if not (names := _empty(state_dict.items())):
        return []
    own = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    really_empty = _empty((name, each) for name, each in own if not getattr(each, "ds_numel", 0))
    return names if len(_empty(own)) > len(really_empty) < len(names) else []


def _empty(named: Iterable[tuple[str, Any]]) -> list[str]:
    return [
        name for name, each in named if isinstance(each, Tensor) and each.shape == (0,) and each.is_floating_point()
    ]
